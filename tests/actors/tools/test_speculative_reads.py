"""Read-only tool calls that run before their turn has ended."""

from cueline.events import CallChanged
from tests.support.scenarios import (
    CALL_BOOK_RULE,
    build_utterance,
    filter_events,
    get_word_start_ms,
    run_scenario,
)

BOOKING_REQUEST = build_utterance(500, "Book me for Tuesday.")
LOOKUP_TOOL_CALL = {"tool": "look", "args": {"day": "Tuesday"}}


def test_speculative_read_of_a_dropped_draft_has_no_visible_effect():
    result = run_scenario(
        build_utterance(500, "Look up Tuesday and"),
        build_utterance(3000, "no, forget it."),
        tools={"look": {"read_only": True, "takes": 5000, "says": "Looking.", "filler": "Hold on."}},
        model=[{"if_caller": "forget", "say": "Forgotten."}, {"call": [LOOKUP_TOOL_CALL]}],
    )
    assert result.transcript == "Forgotten."
    assert [run.ending for run in result.runs] == ["cancelled"]
    assert [message.role for message in result.history] == ["user", "assistant"]
    assert filter_events(result, CallChanged) == []


def test_speech_of_a_speculative_read_is_deferred_until_the_turn_ends():
    run_scenario(
        build_utterance(500, "Look up Tuesday and"),
        tools={"look": {"read_only": True, "takes": 100, "says": "Looking."}},
        model=[{"if_outcome": "look", "say": "Found."}, {"call": [LOOKUP_TOOL_CALL]}],
        expect={"silent": [[0, 3700]], "heard_in_order": ["looking", "found"], "runs": {"look": 1}},
    )


def test_speculative_read_is_not_reused_across_a_write():
    run_scenario(
        BOOKING_REQUEST,
        build_utterance(3000, "What is left and"),
        tools={"book": {"ends_at": 5200}, "look": {"read_only": True, "takes": 100}},
        model=[
            {"if_outcome": "look", "say": "Two left."},
            {"if_caller": "left", "call": [LOOKUP_TOOL_CALL]},
            CALL_BOOK_RULE,
        ],
        expect={"runs": {"look": 2}, "heard_once": ["two left"]},
    )


def test_slow_read_survives_a_question_after_a_filler_has_committed_its_turn():
    run_scenario(
        build_utterance(500, "Look up Tuesday."),
        build_utterance(6000, "Is parking free?"),
        tools={"look": {"read_only": True, "takes": 9000}},
        model=[
            {"if_outcome": "look", "say": "Found it."},
            {"if_running": "look", "say": "Yes."},
            {"call": [LOOKUP_TOOL_CALL]},
        ],
        expect={"runs": {"look": 1}, "heard_in_order": ["one moment", "yes", "found it"]},
    )


def run_lookup_with_continued_turn(second_day):
    return run_scenario(
        build_utterance(500, "What is free on Tuesday?"),
        build_utterance(2600, "If you can check that."),
        tools={"look": {"read_only": True, "takes": 100, "returns": "{n} free"}},
        model=[
            {"if_output": "2 free", "say": "Second answer, here."},
            {"if_outcome": "look", "say": "First answer, here."},
            {"if_caller": "check", "call": [{"tool": "look", "args": {"day": second_day}}]},
            {"call": [{"tool": "look", "args": {"day": "Tuesday"}}]},
        ],
    )


def test_repeated_speculative_read_reuses_the_prefetched_reply():
    result = run_lookup_with_continued_turn("Tuesday")
    assert result.transcript == "First answer, here."
    assert len(result.runs) == 1
    assert get_word_start_ms(result, "First") == 4100 + 100 + 320 + 150


def test_prefetched_reply_is_discarded_if_the_read_arguments_change():
    assert run_lookup_with_continued_turn("Wednesday").transcript == "Second answer, here."
