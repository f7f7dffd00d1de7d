"""Playout order, interruptions, fillers and provider failures, on scenarios."""

from itertools import pairwise, product

import pytest

from cueline.events import ErrorOccurred, SpeechStarted
from tests.support.scenarios import (
    CALL_BOOK_RULE,
    OPENING_HOURS_REPLY,
    REPORT_BOOKING_RULE,
    build_utterance,
    filter_events,
    get_word_start_ms,
    run_scenario,
)

OPENING_HOURS_QUESTION = build_utterance(500, "When are you open?")
BOOKING_REQUEST = build_utterance(500, "Book me for Tuesday.")
OPENING_HOURS_RULES = [{"if_caller": "open", "say": OPENING_HOURS_REPLY}]
ERROR_PHRASE = "having trouble"


def test_history_contains_only_played_words():
    result = run_scenario(OPENING_HOURS_QUESTION, build_utterance(3400, "Stop."), model=OPENING_HOURS_RULES)
    assert result.history[1].content == "We open at nine on"


def test_markup_is_not_spoken():
    result = run_scenario(OPENING_HOURS_QUESTION, model=[{"say": "**Sure** 😀, it is $3.50 with `Dr. Lee`."}])
    assert result.transcript.replace(" ,", ",") == "Sure, it is $3.50 with Dr. Lee."


def test_speech_started_reports_reply_delay():
    result = run_scenario(OPENING_HOURS_QUESTION, model=OPENING_HOURS_RULES)
    assert [event.delay_ms for event in filter_events(result, SpeechStarted)] == [
        result.heard[0].start - 1700
    ]


def test_says_play_in_order_after_playing_reply():
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        model=OPENING_HOURS_RULES,
        app=[{"at": 3000, "say": "First."}, {"at": 3001, "say": "Second."}],
    )
    assert result.transcript == f"{OPENING_HOURS_REPLY} First. Second."


def test_interruption_drops_only_interruptible_queued_says():
    notice = "This call is recorded for training and for quality."
    result = run_scenario(
        build_utterance(1000, "Hello, anyone there?"),
        app=[
            {"at": 0, "say": notice, "interruptible": False},
            {"at": 1, "say": "Dropped."},
            {"at": 2, "say": "Kept.", "interruptible": False},
        ],
    )
    assert result.transcript == f"{notice} Kept. Go on."
    assert not any(word.cut for word in result.heard)


def test_say_plays_immediately_after_application_interrupt():
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        model=OPENING_HOURS_RULES,
        app=[{"at": 3000, "interrupt": True, "say": "Fire drill."}],
    )
    assert result.transcript == "We open Fire drill."


def test_reply_instructions_apply_to_open_turn():
    model = [{"if_instructed": "brief", "say": "Nine."}, *OPENING_HOURS_RULES]
    assert (
        run_scenario(OPENING_HOURS_QUESTION, model=model, app=[{"at": 1900, "reply": "Be brief."}]).transcript
        == "Nine."
    )


def test_requested_reply_needs_no_turn():
    model = [{"if_instructed": "greet", "say": "Good morning."}]
    result = run_scenario(build_utterance(5000, "Hi."), model=model, app=[{"at": 0, "reply": "Greet them."}])
    assert result.transcript == "Good morning. Go on."


@pytest.mark.parametrize(
    ("duration_ms", "preamble", "expects_filler"),
    [(2000, "", True), (300, "", False), (2000, "Sure.", False)],
)
def test_tool_filler_plays_only_for_slow_tool_without_preamble(duration_ms, preamble, expects_filler):
    tools = {"book": {"takes": duration_ms, "filler": "Hold on."}}
    result = run_scenario(
        BOOKING_REQUEST, tools=tools, model=[REPORT_BOOKING_RULE, {**CALL_BOOK_RULE, "say": preamble}]
    )
    assert ("Hold on." in result.transcript) == expects_filler


def test_tool_filler_plays_for_slow_read():
    tools = {"book": {"takes": 2500, "filler": "Hold on.", "read_only": True}}
    result = run_scenario(
        BOOKING_REQUEST,
        tools=tools,
        model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE],
        expect={"runs": {"book": 1}},
    )
    assert result.transcript == "Hold on. You are booked, code zebra."


def test_openers_play_in_rotation_before_reply():
    result = run_scenario(
        OPENING_HOURS_QUESTION, build_utterance(5000, "And then?"), settings={"openers": ["Right.", "Well."]}
    )
    assert result.transcript == "Right. Go on. Well. Go on."
    assert get_word_start_ms(result, "Right") == 2000


def test_llm_stall_flushes_text_without_repetition():
    fault = {"in": "llm", "kind": "stall", "to": 2000, "after": 4}
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        model=OPENING_HOURS_RULES,
        fault=[fault],
        expect={"heard_by": {"we open": 3000}},
    )
    assert result.transcript == OPENING_HOURS_REPLY


# An LLM stream that ends early without an error is indistinguishable from a short reply.
TRANSIENT_FAULTS = [
    fault
    for fault in product(["llm", "tts"], ["stall", "error", "empty"], [0, 3])
    if fault != ("llm", "empty", 3)
]


@pytest.mark.parametrize(("provider", "fault_kind", "chunk_count"), TRANSIENT_FAULTS)
def test_transient_fault_is_retried_without_lost_or_repeated_words(provider, fault_kind, chunk_count):
    fault = {"in": provider, "kind": fault_kind, "from": 1700, "to": 2300, "after": chunk_count}
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        model=OPENING_HOURS_RULES,
        fault=[fault],
        expect={"heard_once": [OPENING_HOURS_REPLY], "never_heard": [ERROR_PHRASE]},
    )
    assert filter_events(result, ErrorOccurred) == []


@pytest.mark.parametrize("fault_kind", ["stall", "error", "empty"])
@pytest.mark.parametrize("provider", ["llm", "tts"])
def test_persistent_fault_plays_error_phrase(provider, fault_kind):
    fault = {"in": provider, "kind": fault_kind, "from": 1000}
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        model=OPENING_HOURS_RULES,
        fault=[fault],
        expect={"heard_once": [ERROR_PHRASE], "sound": [[1700, 7000]]},
    )
    assert [event.source for event in filter_events(result, ErrorOccurred)] == [provider]


def test_total_tts_failure_emits_error_event():
    result = run_scenario(
        OPENING_HOURS_QUESTION, model=OPENING_HOURS_RULES, fault=[{"in": "tts", "kind": "error"}]
    )
    assert result.heard == []
    assert {event.source for event in filter_events(result, ErrorOccurred)} == {"tts"}
    assert [message.role for message in result.history] == ["user"]


def test_failed_tool_result_report_is_retried_automatically():
    run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"takes": 500}},
        model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE],
        fault=[{"in": "llm", "kind": "error", "from": 2500, "to": 5000}],
        expect={"heard_in_order": [ERROR_PHRASE, "zebra"], "heard_once": ["zebra"]},
    )


def test_long_outage_plays_error_phrase_once_and_then_reports_result():
    run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"takes": 500}},
        model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE],
        fault=[{"in": "llm", "kind": "error", "from": 2500, "to": 20_000}],
        hang_up_at=60_000,
        expect={"heard_once": [ERROR_PHRASE, "zebra"]},
    )


def test_stall_during_reply_plays_filler():
    faults = [{"in": "llm", "kind": "stall", "to": 2000, "after": 2}, {"in": "llm", "kind": "stall"}]
    result = run_scenario(OPENING_HOURS_QUESTION, model=[{"say": "Sure, we open at nine."}], fault=faults)
    assert max(next_word.start - word.end for word, next_word in pairwise(result.heard)) < 9000
    assert result.transcript.startswith("Sure, Thanks for waiting.")
