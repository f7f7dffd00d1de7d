"""The items that each lane draws for a session."""

import dataclasses

import msgspec
import pytest

from cueline import events
from cueline.simulator.fuzzer.generator import generate_scenario
from cueline.timeline.render import build_chart
from cueline.trace import read_trace
from tests.support.scenarios import BOOK_TOOL_CALL, OPENING_HOURS_REPLY, build_noise, build_utterance
from tests.support.scripted_session import (
    BOOK_UTTERANCE,
    BOOKED_RULE,
    CRASH_ON_FIRST_AUDIO,
    GREETING_RULE,
    HELLO_UTTERANCE,
    build_utterance_without_interims,
    simulate_session,
)
from tests.timeline.traces import record_booking_trace, record_trace, truncate_trace

BOOKING_RULES = [BOOKED_RULE, {"call": [BOOK_TOOL_CALL]}]
READ_ONLY_TOOLS = {"book": {"read_only": True, "takes": 100}}


def get_track_items(trace_path, track):
    return [item for item in build_chart(read_trace(trace_path)).items if item.track == track]


def get_labels(trace_path, track):
    return [item.label for item in get_track_items(trace_path, track)]


def test_booking_is_drawn_on_every_lane(tmp_path):
    trace = record_booking_trace(tmp_path)
    expected_speech = ["Anything free on Tuesday?", "Three, please. Book it.", "hung up"]
    assert get_labels(trace, "user_speech") == expected_speech
    assert get_labels(trace, "turn_events") == ["interrupted by the caller"]
    assert get_labels(trace, "dropped_drafts") == ["dropped: new words"]
    expected_drafts = ["used: book()", "used: You're booked for Tuesday at three."]
    assert get_labels(trace, "committed_drafts")[1:] == expected_drafts
    assert [(bar.label, bar.end_ms - bar.start_ms) for bar in get_track_items(trace, "tool_calls")] == [
        ("free_slots: done", 450),
        ("book: done", 1400),
    ]
    assert get_labels(trace, "utterances") == ["reply: cut", "filler", "reply"]
    assert get_labels(trace, "playout")[0] == "We have three o'clock, four … (cut)"


def test_delay_phases_are_in_chronological_order(tmp_path):
    trace = record_trace(tmp_path, BOOK_UTTERANCE, tools={"book": {"takes": 1500}}, model=BOOKING_RULES)
    [delay] = get_track_items(trace, "delays")
    assert [(start_ms, color.removeprefix("part-")) for start_ms, color in delay.phases] == [
        (1100, "transcript"),
        (1250, "llm"),
        (1550, "turn_end"),
        (1800, "tools"),
        (3300, "llm"),
        (3620, "tts"),
    ]
    assert delay.end_ms == 3770
    assert delay.label == "2,670 ms"


def test_noise_has_no_transcript_and_pauses_playout(tmp_path):
    trace = record_trace(tmp_path, HELLO_UTTERANCE, build_noise(2500), model=[{"say": OPENING_HOURS_REPLY}])
    assert get_labels(trace, "user_speech")[:2] == ["Hello there.", "no words"]
    assert [color for _, color in get_track_items(trace, "playout")[0].phases] == ["waiting", ""]
    assert get_labels(trace, "turn_events") == []


@pytest.mark.parametrize(
    ("text", "reason", "expected_label"),
    [("Mm-hm.", "backchannel", "discarded as backchannel: Mm-hm."), ("", "noise", "discarded as noise")],
)
def test_discarded_input_is_marked_in_user_lane(tmp_path, text, reason, expected_label):
    trace = record_trace(tmp_path, HELLO_UTTERANCE, model=[{"say": OPENING_HOURS_REPLY}])
    line = msgspec.json.encode([2500, "TurnDetector", events.InputDiscarded(text, reason)])
    trace.write_bytes(trace.read_bytes() + line + b"\n")
    markers = get_track_items(trace, "user_input")
    assert [(marker.start_ms, marker.label) for marker in markers] == [(2500, expected_label)]


def test_unused_speculative_read_is_labelled_unused(tmp_path):
    rules = [{"if_caller": "never mind", **GREETING_RULE}, *BOOKING_RULES]
    caller = [
        build_utterance_without_interims(500, "Book it and"),
        build_utterance_without_interims(2600, "never mind."),
    ]
    trace = record_trace(tmp_path, *caller, tools=READ_ONLY_TOOLS, model=rules)
    assert get_labels(trace, "tool_calls") == ["book: read for a draft, unused"]


def test_speculative_read_reused_by_later_draft_is_one_bar(tmp_path):
    caller = [
        build_utterance_without_interims(500, "Book it and"),
        build_utterance_without_interims(2600, "thank you kindly."),
    ]
    trace = record_trace(tmp_path, *caller, tools=READ_ONLY_TOOLS, model=BOOKING_RULES)
    assert get_labels(trace, "tool_calls") == ["book: done"]


def test_write_that_completes_after_timeout_is_one_error_bar(tmp_path):
    tools = {"book": {"takes": 3000, "timeout": 1000}}
    [bar] = get_track_items(
        record_trace(tmp_path, BOOK_UTTERANCE, tools=tools, model=BOOKING_RULES), "tool_calls"
    )
    assert bar.label == "book: done, late"
    assert bar.is_error
    assert bar.end_ms - bar.start_ms == 3000
    assert bar.phases[-1] == (bar.start_ms + 1000, "error")


def test_crash_is_drawn_once_and_drops_draft(tmp_path):
    trace = record_trace(tmp_path, HELLO_UTTERANCE, model=[GREETING_RULE], crash=[CRASH_ON_FIRST_AUDIO])
    [marker] = get_track_items(trace, "session_events")
    assert marker.label.startswith("SpeechQueue crashed: ")
    assert get_labels(trace, "dropped_drafts") == ["dropped: crash"]


def test_tool_call_lost_in_crash_before_start_is_drawn_as_dropped(tmp_path):
    crash = {"actor": "ToolExecutor", "step": "send", "message": events.CallChanged.__name__, "after": True}
    trace = record_trace(tmp_path, BOOK_UTTERANCE, tools={"book": {}}, model=BOOKING_RULES, crash=[crash])
    bars = get_track_items(trace, "tool_calls")
    assert not any(bar.is_unfinished for bar in bars)
    assert [bar.color for bar in bars] == ["dropped", "tool"]


def test_handoff_starts_new_agent_bar(tmp_path):
    trace = record_trace(tmp_path, agents={"billing": {}}, app=[{"at": 2000, "hand_off": "billing"}])
    assert [(bar.label, bar.start_ms, bar.end_ms) for bar in get_track_items(trace, "agents")] == [
        ("main", 0, 2000),
        ("billing", 2000, 12_000),
    ]
    assert get_labels(trace, "session_events") == ["handed to billing"]


def test_dtmf_and_typed_text_are_drawn_as_user_input(tmp_path):
    trace = record_trace(
        tmp_path, keys=[{"at": 500, "press": "12#"}], app=[{"at": 5000, "text": "Hi"}], model=[GREETING_RULE]
    )
    assert get_labels(trace, "user_input") == ["pressed 12#", "typed: Hi"]


def test_late_final_transcript_labels_its_own_speech_bar(tmp_path):
    utterance = build_utterance(500, "Hello there.", interim="yellow bear", final_after=1500)
    trace = record_trace(tmp_path, utterance, build_noise(2000), model=[GREETING_RULE])
    assert get_labels(trace, "user_speech")[:2] == ["Hello there.", "no words"]


def test_bar_open_at_end_of_truncated_trace_is_unfinished(tmp_path):
    trace = truncate_trace(record_booking_trace(tmp_path), b'"state":"running"')
    [_, bar] = get_track_items(trace, "tool_calls")
    assert bar.label == "book: running"
    assert bar.is_unfinished


def test_trace_truncated_at_any_line_gives_valid_intervals(tmp_path):
    recording = read_trace(record_booking_trace(tmp_path))
    for line_count in range(0, len(recording.lines), 3):
        chart = build_chart(dataclasses.replace(recording, lines=recording.lines[:line_count]))
        assert all(item.start_ms <= item.end_ms <= chart.time_ms for item in chart.items)


@pytest.mark.parametrize("seed", range(15))
def test_chart_of_fuzzed_session_matches_its_events(tmp_path, seed):
    trace = tmp_path / "call.jsonl"
    session_events = simulate_session(generate_scenario(seed), trace=trace)
    items = build_chart(read_trace(trace)).items

    timings = [event for event in session_events if isinstance(event, events.ReplyTimed)]
    for bar, timing in zip([item for item in items if item.track == "delays"], timings, strict=True):
        drawn_parts = dict.fromkeys(timing.parts, 0)
        boundaries_ms = [*(start_ms for start_ms, _ in bar.phases), bar.end_ms]
        for (start_ms, color), end_ms in zip(bar.phases, boundaries_ms[1:], strict=True):
            drawn_parts[color.removeprefix("part-")] += end_ms - start_ms
        assert drawn_parts == timing.parts
        assert bar.end_ms - bar.start_ms == timing.delay_ms

    drawn_drops = [
        (item.reply_id, item.short_label)
        for item in items
        if item.track == "dropped_drafts" and item.short_label != "crash"
    ]
    drop_events = [event for event in session_events if isinstance(event, events.DraftDropped)]
    assert drawn_drops == [(event.draft, event.reason) for event in drop_events]
    assert [item for item in items if item.is_unfinished] == []
