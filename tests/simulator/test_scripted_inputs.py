"""The scenario keys that script the STT, the transport, the model's stream and tool results."""

import json

import msgspec
import pytest

from cueline.simulator import Scenario, ScenarioError, parse_scenario, simulate
from tests.support.scenarios import build_utterance, run_scenario


def run_unchecked(*utterances, **scenario_keys):
    return simulate(msgspec.convert({"caller": utterances, **scenario_keys}, Scenario))


def get_finals(result):
    finals = [transcript for transcript in result.record.transcripts if transcript.is_final]
    return [(final.time_ms, final.text, len(final.resent_intervals)) for final in finals]


def test_interims_stop_at_interim_words():
    result = run_unchecked(build_utterance(0, "Yes, but make it fifteen.", interim_words=1))
    interims = [transcript for transcript in result.record.transcripts if not transcript.is_final]
    assert {interim.text for interim in interims} == {"yes"}
    assert interims[0].time_ms == 500
    assert result.record.speech_intervals[0].text == "Yes, but make it fifteen."


@pytest.mark.parametrize("new_segment", [False, True])
def test_resend_repeats_latest_finals(new_segment):
    resend = {"after": 100, "utterances": 2, "new_segment": new_segment}
    result = run_unchecked(
        build_utterance(0, "Code"),
        build_utterance(400, "six two.", resend=resend),
        build_utterance(5000, "Thanks."),
    )
    assert get_finals(result) == [
        (450, "Code", 0),
        (1150, "six two.", 0),
        (1250, "Code six two.", 2),
        (5450, "Thanks.", 0),
    ]
    assert result.turns[-1] == "Thanks."


@pytest.mark.parametrize(("text", "resent_count"), [("Six two.", 1), ("Code six two", 2), ("Two.", 0)])
def test_utterance_without_audio_is_resent_final_only_if_text_matches(text, resent_count):
    result = run_unchecked(
        build_utterance(0, "Code"), build_utterance(400, "six two."), build_utterance(2000, text, lasts=0)
    )
    assert get_finals(result)[-1] == (2150, text, resent_count)
    assert result.record.speech_intervals[-1].text == ("" if resent_count else text)


def test_muted_utterance_ends_later_because_no_silent_frame_follows():
    def get_reply_start_ms(mutes):
        return run_scenario(build_utterance(0, "When are you open?", mutes=mutes)).heard[0].start

    assert get_reply_start_ms(mutes=False) < get_reply_start_ms(mutes=True) < 3000


def test_unresponsive_stream_withholds_transcripts_after_fault_window():
    fault = {"in": "stt", "kind": "unresponsive", "to": 100}
    result = run_unchecked(build_utterance(500, "When are you open today?"), fault=[fault])
    [injected_fault] = result.record.get_faults("stt")
    assert injected_fault.end_ms > 2150
    assert all(transcript.time_ms >= injected_fault.end_ms for transcript in result.record.transcripts)


@pytest.mark.parametrize(("fallback_stt", "expected_turns"), [(False, []), (True, ["Hello there."])])
def test_fallback_stt_has_no_faults(fallback_stt, expected_turns):
    fault = {"in": "stt", "kind": "error"}
    assert (
        run_unchecked(build_utterance(500, "Hello there."), fault=[fault], fallback_stt=fallback_stt).turns
        == expected_turns
    )


@pytest.mark.parametrize("kind", ["whitespace", "punctuation", "endless_calls"])
def test_stream_without_progress_never_finishes(kind):
    fault = {"in": "llm", "kind": kind}
    request = run_unchecked(build_utterance(0, "Hello."), fault=[fault], tools={"book": {}}).requests[-1]
    assert not request.is_finished
    assert not any(map(str.isalnum, request.text))
    assert len(request.tool_calls if kind == "endless_calls" else request.text) > 5


def test_quote_is_last_match_in_caller_messages():
    rule = {"quote": "fift(een|y)", "call": [{"tool": "pay", "args": {"amount": "{quote}"}}], "then": "Paid."}
    result = run_scenario(
        build_utterance(0, "Hello."),
        build_utterance(3000, "Fifty, no, Fifteen."),
        tools={"pay": {}},
        model=[rule],
    )
    assert [run.args for run in result.runs] == [{"amount": "fifteen"}]
    assert result.transcript == "Go on. Paid."
    assert "fifteen" in result.record.quoted_values


def test_retry_refused_repeats_duplicate_with_again():
    model = [{"retry_refused": True}, {"call": [{"tool": "add", "args": {"item": "tea"}}], "then": "Added."}]
    result = run_scenario(
        build_utterance(0, "Tea."), build_utterance(4000, "More tea."), tools={"add": {}}, model=model
    )
    assert len(result.runs) == 2
    last_tool_call = [tool_call for request in result.requests for tool_call in request.tool_calls][-1]
    assert json.loads(last_tool_call.arguments) == {"item": "tea", "again": True}


def test_delta_chars_sets_number_of_deltas():
    request = run_scenario(
        build_utterance(0, "Hi."), model=[{"say": "Good morning.", "delta_chars": 2}]
    ).requests[-1]
    assert (request.text, request.end - request.start) == ("Good morning.", 300 + 6 * 20)


@pytest.mark.parametrize(
    ("keys", "is_expected"),
    [
        ({"result_chars": 5000}, lambda value: len(value) == 5000 and value.startswith("Done.")),
        ({"result_defect": "lone_surrogate"}, lambda value: value == "Done.\ud83d"),
        ({"result_defect": "unserializable"}, lambda value: type(value) is object),
    ],
)
def test_result_keys_change_return_value(keys, is_expected):
    model = [{"call": [{"tool": "book"}], "then": "Booked."}]
    result = run_unchecked(
        build_utterance(0, "Book."), tools={"book": {"returns": "Done.", **keys}}, model=model
    )
    assert is_expected(result.runs[0].result)


def test_history_snapshots_grow_logarithmically():
    utterances = [build_utterance(index * 2000, f"Line {index}.") for index in range(120)]
    assert len(run_scenario(*utterances, hang_up_at=245_000).record.history_snapshots) == 50 + 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('caller = [{ says = "Hi.", final_after = "never", resend = {} }]', "`resend` needs a final"),
        ("tools.book.result_chars = 10", "`result_chars` needs a string"),
        ('model = [{ quote = "(" }]', "`quote` is not a regular expression"),
        ('model = [{ retry_refused = true, then = "Done." }]', "`retry_refused` cannot be combined"),
        ('fault = [{ in = "tts", kind = "whitespace" }]', "can only be"),
    ],
)
def test_invalid_key_error_names_key(text, message):
    with pytest.raises(ScenarioError, match=message):
        parse_scenario(text)
