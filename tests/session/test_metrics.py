"""`ReplyTimed`, compared with durations that are calculated from each scenario.

A scripted caller takes 300 ms per word, and the final transcript comes 150 ms after the last word. The LLM
yields its first token after 300 ms, and another every 20 ms. The TTS yields its first audio after 150 ms,
with 60 ms of audio per character. A complete sentence ends the turn after 300 ms of silence, and a write may
start after 700 ms. A pause is detected after 60 ms.
"""

import asyncio

import pytest

from cueline import Agent, events
from cueline.simulator import load_scenario, simulate
from tests.support.paths import SCENARIO_DIRECTORY
from tests.support.scenarios import BOOK_TOOL_CALL, build_noise, build_utterance
from tests.support.scripted_session import (
    BOOK_UTTERANCE,
    BOOKED_RULE,
    CRASH_ON_FIRST_AUDIO,
    GREETING_RULE,
    HELLO_UTTERANCE,
    build_utterance_without_interims,
    run_scripted_session,
)


def get_delay_parts(*caller, **script):
    timings = [
        event for event in run_scripted_session(*caller, **script) if isinstance(event, events.ReplyTimed)
    ]
    assert all(sum(timing.parts.values()) == timing.delay_ms for timing in timings)
    return [
        (timing.since, {part: duration_ms for part, duration_ms in timing.parts.items() if duration_ms})
        for timing in timings
    ]


def test_simple_turn_has_transcript_llm_and_tts_parts():
    assert get_delay_parts(HELLO_UTTERANCE, model=[GREETING_RULE]) == [
        ("turn", {"transcript": 150, "llm": 320, "tts": 150})
    ]


def test_draft_starts_on_interim_if_final_is_slow():
    utterance = build_utterance(500, "Hello there.", final_after=1500)
    assert get_delay_parts(utterance, model=[GREETING_RULE]) == [
        ("turn", {"transcript": 100, "llm": 320, "tts": 150, "turn_end": 1500 - 570})
    ]


def test_prompt_interim_shortens_transcript_part_from_second_turn():
    turns = [
        build_utterance(start_ms, "Hello there.", interim_after=0, final_after=1500)
        for start_ms in (500, 5000)
    ]
    assert [parts["transcript"] for _, parts in get_delay_parts(*turns, model=[GREETING_RULE])] == [200, 60]


def test_ready_audio_waits_for_endpointing():
    assert get_delay_parts(build_utterance_without_interims(500, "Hello and"), model=[GREETING_RULE]) == [
        ("turn", {"transcript": 150, "llm": 320, "tts": 150, "turn_end": 2000 - 620})
    ]


def test_prepare_hook_is_its_own_part():
    async def prepare(*_):
        await asyncio.sleep(0.4)

    assert get_delay_parts(HELLO_UTTERANCE, model=[GREETING_RULE], agent=Agent(prepare=prepare)) == [
        ("turn", {"transcript": 150, "prepare": 400, "llm": 320, "tts": 150})
    ]


def test_speculative_read_counts_as_tools_part():
    tools = {"book": {"takes": 500, "read_only": True}}
    assert get_delay_parts(BOOK_UTTERANCE, tools=tools, model=[BOOKED_RULE, {"call": [BOOK_TOOL_CALL]}]) == [
        ("turn", {"transcript": 150, "llm": 300 + 320, "tools": 500, "tts": 150})
    ]


@pytest.mark.parametrize("later_input", [(), (build_noise(2000),)], ids=["silence", "noise"])
def test_write_delay_includes_write_gate_and_both_llm_requests(later_input):
    tools = {"book": {"takes": 1500}}
    assert get_delay_parts(
        BOOK_UTTERANCE, *later_input, tools=tools, model=[BOOKED_RULE, {"call": [BOOK_TOOL_CALL]}]
    ) == [("turn", {"transcript": 150, "llm": 300 + 320, "turn_end": 700 - 450, "tools": 1500, "tts": 150})]


def test_verbatim_result_needs_no_second_llm_request():
    tools = {"book": {"takes": 500, "verbatim": "All booked."}}
    assert get_delay_parts(BOOK_UTTERANCE, tools=tools, model=[{"call": [BOOK_TOOL_CALL]}]) == [
        ("turn", {"transcript": 150, "llm": 300, "turn_end": 250, "tools": 500, "tts": 150})
    ]


def test_reply_after_preamble_is_timed_from_tool_result():
    rules = [BOOKED_RULE, {"say": "Booking it.", "call": [BOOK_TOOL_CALL]}]
    assert get_delay_parts(BOOK_UTTERANCE, tools={"book": {"takes": 2000}}, model=rules) == [
        ("turn", {"transcript": 150, "llm": 320, "tts": 150}),
        ("outcome", {"llm": 320, "tts": 150}),
    ]


def test_read_that_ends_before_preamble_starts_next_delay():
    """The read's result is reported with the preamble's commit. It starts the next delay, not this one."""
    rules = [BOOKED_RULE, {"say": "Booking it.", "call": [BOOK_TOOL_CALL]}]
    timings = get_delay_parts(
        tools={"book": {"takes": 10, "read_only": True}},
        model=rules,
        set_up=lambda session, clock: clock.call_at(1000, session.reply),
    )
    assert timings == [
        ("request", {"llm": 320, "tts": 150}),
        ("outcome", {"llm": 320, "tts": 150, "floor": 11 * 60 - 470}),
    ]


def test_wait_for_other_utterance_counts_as_floor_part():
    greeting = "Welcome to the clinic."  # 22 characters, from 150 ms
    timings = get_delay_parts(
        greeting=greeting,
        model=[GREETING_RULE],
        set_up=lambda session, clock: clock.call_at(200, session.reply),
    )
    assert timings == [("request", {"llm": 320, "tts": 150, "floor": 150 + 22 * 60 - 670})]


def test_draft_for_incorrect_interim_counts_as_dropped_part():
    utterance = build_utterance(500, "Hello there.", interim="yellow bear", final_after=400)
    assert get_delay_parts(utterance, model=[GREETING_RULE]) == [
        ("turn", {"transcript": 100, "dropped": 400 - 100, "llm": 320, "tts": 150})
    ]


def test_draft_started_before_last_word_is_not_counted_as_dropped():
    assert get_delay_parts(
        build_utterance_without_interims(500, "Hello and"),
        build_utterance_without_interims(1600, "good day."),
        model=[GREETING_RULE],
    ) == [("turn", {"transcript": 150, "llm": 320, "tts": 150})]


def test_late_transcript_is_not_attributed_to_background_tool():
    rules = [{"if_caller": "hello", **GREETING_RULE}, {"say": "Booking it.", "call": [BOOK_TOOL_CALL]}]
    late_utterance = build_utterance_without_interims(4000, "Hello there.", final_after=1000)
    timings = get_delay_parts(
        BOOK_UTTERANCE, late_utterance, tools={"book": {"takes": "forever"}}, model=rules
    )
    assert timings[1] == ("turn", {"transcript": 1000, "llm": 320, "tts": 150})


def test_dropped_tool_call_starts_no_delay():
    def schedule_actions(session, clock):
        clock.call_at(2000, session.interrupt)
        clock.call_at(8000, lambda: session.reply("Greet them."))

    rules = [{"if_instructed": "greet", **GREETING_RULE}, {"say": "Booking it.", "call": [BOOK_TOOL_CALL]}]
    timings = get_delay_parts(
        BOOK_UTTERANCE, tools={"book": {"after_speech": True}}, model=rules, set_up=schedule_actions
    )
    assert timings[1:] == [("request", {"llm": 320, "tts": 150})]


def test_llm_timeout_counts_as_llm_part():
    timings = get_delay_parts(
        HELLO_UTTERANCE,
        fault=[{"in": "llm", "kind": "stall"}],
        settings={"attempts": 1, "first_token_ms": 1000},
    )
    assert timings[0] == ("turn", {"transcript": 150, "llm": 1000})  # the error phrase has cached audio


def test_crash_does_not_reset_delay():
    """The crash drops the draft at its first audio. The filler starts 150 ms later."""
    [(origin, parts)] = get_delay_parts(HELLO_UTTERANCE, model=[GREETING_RULE], crash=[CRASH_ON_FIRST_AUDIO])
    assert origin == "turn"
    assert parts["transcript"] == 150
    assert parts["dropped"] == 470
    assert parts["llm"] == 320
    assert parts["tts"] == 150


@pytest.mark.parametrize("path", sorted(SCENARIO_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_every_reply_has_one_timing_that_matches_its_start_event(path):
    session_events = simulate(load_scenario(path)).events
    start_events = [
        event for event in session_events if isinstance(event, events.SpeechStarted) and event.kind == "reply"
    ]
    timings = [event for event in session_events if isinstance(event, events.ReplyTimed)]
    for start, timing in zip(start_events, timings, strict=True):
        assert start.utterance == timing.utterance
        expected_delay_ms = timing.delay_ms if timing.since == "turn" else None
        assert start.delay_ms == expected_delay_ms or (start.delay_ms is None and load_scenario(path).crash)
        assert sum(timing.parts.values()) == timing.delay_ms
        assert min(timing.parts.values()) >= 0


def test_confirmed_write_waits_for_turn_end_and_has_no_prepare_part():
    delay_parts = get_delay_parts(
        BOOK_UTTERANCE,
        build_utterance(8000, "Yes."),
        model=[BOOKED_RULE, {"call": [BOOK_TOOL_CALL]}],
        tools={"book": {"confirm": "Shall I book it?", "takes": 300, "returns": "zebra"}},
    )
    _, report_parts = delay_parts[-1]
    assert "prepare" not in report_parts
    assert report_parts["transcript"] + report_parts["turn_end"] == 700
    assert report_parts["tools"] == 300
