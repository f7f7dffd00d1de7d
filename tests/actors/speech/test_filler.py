"""An overdue filler and the reply to a follow-up turn."""

from cueline.events import SpeechStarted
from cueline.simulator import parse_scenario, simulate
from tests.support.paths import SCENARIO_DIRECTORY
from tests.support.scenarios import (
    CALL_BOOK_RULE,
    REPORT_BOOKING_RULE,
    build_utterance,
    filter_events,
    get_word_start_ms,
    run_scenario,
)

BOOKING_REQUEST = build_utterance(0, "Book it for Tuesday.")
FIRST_TURN_END_MS = 1500
NO_DEAD_AIR_DEADLINE_MS = 5000
GRACE_PERIOD_MS = 700


def run_with_slow_follow_up_replies(*follow_ups):
    """Start a long write with no preamble, and delay every later LLM response beyond the filler."""
    return run_scenario(
        BOOKING_REQUEST,
        *follow_ups,
        tools={"book": {"takes": 9000}},
        model=[REPORT_BOOKING_RULE, {"if_caller": "hello", "say": "Still here."}, CALL_BOOK_RULE],
        fault=[{"in": "llm", "kind": "slow", "delay": 2600, "from": 2500}],
    )


def test_overdue_filler_does_not_delay_reply_during_silent_write():
    source = (SCENARIO_DIRECTORY / "question-during-silent-write.toml").read_text()
    result = simulate(parse_scenario(source))
    result_without_filler = simulate(parse_scenario(f"{source}[settings]\nfiller_ms = 60000"))
    first_utterance = filter_events(result, SpeechStarted)[0]
    assert first_utterance.kind == "reply"
    assert first_utterance == filter_events(result_without_filler, SpeechStarted)[0]


def test_filler_plays_after_grace_period_if_reply_is_slow():
    result = run_with_slow_follow_up_replies(build_utterance(4000, "Hello?"))
    follow_up_end_ms = 4600
    assert get_word_start_ms(result, "One") == follow_up_end_ms + GRACE_PERIOD_MS


def test_second_follow_up_gets_no_grace_period():
    result = run_with_slow_follow_up_replies(build_utterance(2500, "Hello?"), build_utterance(4000, "Hello?"))
    second_follow_up_end_ms = 4600
    assert get_word_start_ms(result, "One") == second_follow_up_end_ms


def test_grace_period_ends_at_no_dead_air_deadline():
    result = run_with_slow_follow_up_replies(build_utterance(4000, "Hello, is anybody there with me?"))
    assert get_word_start_ms(result, "One") == FIRST_TURN_END_MS + NO_DEAD_AIR_DEADLINE_MS
