"""Writes and confirmations need a final transcript of all of the caller's speech. No timeout replaces it."""

import pytest

from cueline.events import CallChanged, TurnAmended
from tests.support.scenarios import (
    build_noise,
    build_utterance,
    filter_events,
    get_word_start_ms,
    run_scenario,
)

PLEASE_REPEAT = "say it again"
PAYMENT_RULES = [
    {"if_caller": "fifteen", "call": [{"tool": "pay", "args": {"amount": 15}}], "then": "Sent fifteen."},
    {"if_caller": "fifty", "call": [{"tool": "pay", "args": {"amount": 50}}], "then": "Sent fifty."},
]
PAY_FIFTY = build_utterance(500, "Pay fifty dollars.")
FINALS_ONLY = {"interim_after": "never"}


def run_payment(*utterances, model=PAYMENT_RULES, tool_options=None, **scenario_keys):
    """Simulate a session with a `pay` tool. Return the result and the paid amounts."""
    result = run_scenario(*utterances, tools={"pay": tool_options or {}}, model=model, **scenario_keys)
    return result, [run.args["amount"] for run in result.runs]


@pytest.mark.parametrize("segments", [False, True])
@pytest.mark.parametrize("final_after", [900, 2100, 3500, 5000, 9000])
def test_write_uses_the_final_however_late_it_is(final_after, segments):
    misrecognized_utterance = build_utterance(
        500, "Pay fifteen dollars.", interim="pay fifty dollars", final_after=final_after
    )
    result, amounts = run_payment(misrecognized_utterance, segments=segments)
    assert amounts == [15]
    assert ("didn't catch" in result.transcript) == (final_after > 6000)


def test_write_runs_when_an_overdue_final_confirms_the_interim():
    result, amounts = run_payment(build_utterance(500, "Pay fifty dollars.", final_after=9000))
    assert amounts == [50]
    assert result.runs[0].start >= 1400 + 9000


@pytest.mark.parametrize("preamble", ["", "Sending it now."])
def test_lost_final_refuses_the_write_and_asks_the_caller_to_repeat(preamble):
    model = [{**PAYMENT_RULES[1], "say": preamble}]
    utterance_without_final = build_utterance(500, "Pay fifty dollars.", final_after="never")
    result, amounts = run_payment(
        utterance_without_final, build_utterance(14_000, "Pay fifty dollars."), model=model
    )
    assert amounts == [50]
    assert result.runs[0].start > 14_000
    assert result.transcript.count(PLEASE_REPEAT) == 1
    assert "refused" in [change.record.state for change in filter_events(result, CallChanged)]


def test_later_request_omits_a_transcript_without_a_final():
    utterance_without_final = build_utterance(500, "Pay fifty dollars.", final_after="never")
    result = run_scenario(
        utterance_without_final, build_utterance(8000, "To the gas company."), model=[{"say": "To whom?"}]
    )
    assert "fifty" not in repr(result.requests[-1].request)
    assert result.history[0].content == "pay fifty dollars"


def test_later_request_hides_the_arguments_of_a_write_that_was_refused_on_an_interim():
    utterance_without_final = build_utterance(500, "Pay fifty dollars.", final_after="never")
    result, _ = run_payment(utterance_without_final, build_utterance(14_000, "I said, pay it."))
    messages = result.requests[-1].request.messages
    assert [tool_call.arguments for message in messages for tool_call in message.calls] == ["{}"]


@pytest.mark.parametrize("correction_ms", [400, 2500, 9000])
@pytest.mark.parametrize("final_after", [150, 1500, 5000])
@pytest.mark.parametrize("gap_ms", [250, 600])
def test_write_waits_for_a_correction_from_a_finals_only_stt(correction_ms, final_after, gap_ms):
    first_utterance = build_utterance(500, "Pay fifty dollars.", final_after=final_after, **FINALS_ONLY)
    correction = build_utterance(
        1400 + gap_ms, "No, fifteen.", lasts=correction_ms, final_after=5000, **FINALS_ONLY
    )
    assert run_payment(first_utterance, correction, segments=False)[1] == [15]


@pytest.mark.parametrize("answer", ["Yes, but make it fifteen.", "Yes, actually fifteen.", "Yes?"])
@pytest.mark.parametrize("final_after", [150, 1200, 4000])
def test_confirmation_counts_only_on_the_final(answer, final_after):
    answer_utterance = build_utterance(
        6000, answer, lasts=1500, interim="yes", interim_words=1, final_after=final_after
    )
    assert (
        run_payment(PAY_FIFTY, answer_utterance, tool_options={"confirm": "I'll pay {amount} dollars."})[1]
        == []
    )


def test_noise_with_an_empty_final_delays_a_write_only_until_that_final():
    result, _ = run_payment(PAY_FIFTY, build_noise(1900, 3000))
    assert [run.start for run in result.runs] == [4900 + 150]


def test_audio_without_a_transcript_refuses_the_write():
    result, amounts = run_payment(PAY_FIFTY, {**build_noise(1900), "final_after": "never"})
    assert amounts == []
    assert PLEASE_REPEAT in result.transcript


def test_endless_untranscribed_noise_ends_in_a_request_to_repeat():
    noise_bursts = [{**build_noise(1900 + 1000 * index), "final_after": "never"} for index in range(50)]
    result, amounts = run_payment(PAY_FIFTY, *noise_bursts, hang_up_at=60_000)
    assert amounts == []
    assert get_word_start_ms(result, "Sorry") < 35_000


@pytest.mark.parametrize("interim_after", [100, "never"])
def test_untranscribed_noise_before_the_turn_does_not_delay_the_write(interim_after):
    noise = {**build_noise(500, 200), "final_after": "never"}
    result, _ = run_payment(noise, build_utterance(2000, "Pay fifty dollars.", interim_after=interim_after))
    assert [run.start for run in result.runs] == [2900 + 700]


def test_typed_text_replaces_earlier_untranscribed_noise():
    noise = {**build_noise(500, 400), "final_after": "never"}
    result, _ = run_payment(noise, app=[{"at": 1500, "text": "Pay fifty."}])
    assert [run.start for run in result.runs] == [1800]


def test_crash_preserves_an_untranscribed_correction():
    correction = build_utterance(1800, "No, fifteen.", final_after=4500, **FINALS_ONLY)
    crash = {"actor": "SpeechQueue", "step": "advance", "from": 2600}
    assert run_payment(PAY_FIFTY, correction, crash=[crash])[1] == [15]


@pytest.mark.parametrize(("final_after", "expected_start_ms"), [(900, 1700 + 900), ("never", 1800 + 2000)])
def test_reply_waits_for_a_final_that_is_due(final_after, expected_start_ms):
    result = run_scenario(build_utterance(500, "When are you open?", final_after=final_after))
    assert get_word_start_ms(result, "Go") == expected_start_ms
    assert len(result.requests) == 1


def test_overdue_final_amends_the_turn():
    result = run_scenario(build_utterance(500, "Open on Sunday?", interim="open on monday", final_after=3000))
    assert filter_events(result, TurnAmended) == [TurnAmended(1, "Open on Sunday?", needs_new_reply=True)]
