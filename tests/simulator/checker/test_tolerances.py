"""Each tolerance is documented, counted and bounded, and the runtime's own events cannot trigger one."""

import json
import re
import sys

import msgspec
import pytest
from msgspec.structs import replace

from cueline.actors.replies.conversation import Conversation
from cueline.actors.replies.speculator import Speculator
from cueline.actors.speech.filler import FillerTimer
from cueline.actors.speech.output import AudioOutput
from cueline.actors.speech.queue import SpeechQueue
from cueline.actors.tools.end_call import EndCallController
from cueline.actors.turns.turn_builder import TurnBuilder
from cueline.messages.session import ErrorOccurred, Interrupted
from cueline.messages.speech import PlayAudio
from cueline.messages.tools import CallChanged
from cueline.messages.turns import TurnCommitted
from cueline.simulator import Scenario, fuzz, simulate
from cueline.simulator.checker import check_record
from cueline.simulator.checker.tolerances import ECHO, TIE, TOLERANCES, ToleranceUsage
from tests.support.commands import run_cli
from tests.support.mutations import add_method_hook, ignore_message_type, rewrite_sent_messages
from tests.support.paths import REPOSITORY_ROOT
from tests.support.scenarios import (
    CALL_BOOK_RULE,
    OPENING_HOURS_REPLY,
    REPORT_BOOKING_RULE,
    build_utterance,
    run_scenario,
)

GUARANTEES_PATH = REPOSITORY_ROOT / "docs" / "guarantees.md"


def find_violations(*utterances, **fields):
    return "\n".join(simulate(msgspec.convert({"caller": utterances, **fields}, Scenario)).violations)


def test_documented_table_matches_the_code():
    section = GUARANTEES_PATH.read_text().partition("## Tolerances")[2]
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) ms \| (.*) \|$", section, re.MULTILINE)
    assert rows == [
        (tolerance.name, f"{tolerance.bound_ms:,}", tolerance.description) for tolerance in TOLERANCES
    ]


def test_usage_counts_only_what_is_within_the_bound():
    usage = ToleranceUsage(TIE)
    assert usage.allow(ECHO, ECHO.bound_ms)
    assert not usage.allow(ECHO, ECHO.bound_ms + 1)
    assert usage.is_before(0, 2)
    assert not usage.is_before(0, 1)
    assert usage.counts == {"echo": 1, "tie": 1}


def test_result_counts_only_the_tolerances_that_were_applied():
    model = [{"say": OPENING_HOURS_REPLY}]
    assert run_scenario(build_utterance(0, "Hours?"), model=model).tolerances == {}
    assert set(
        run_scenario(
            build_utterance(0, "Hours?"), build_utterance(1500, "open at nine"), model=model
        ).tolerances
    ) == {"echo"}


def test_fuzzer_reports_each_tolerance(tmp_path):
    report = fuzz(seeds=10)
    assert list(report.tolerances) == [tolerance.name for tolerance in TOLERANCES]
    assert report.tolerances.total() > 0
    arguments = ("fuzz", "--seeds", 10, "--out", tmp_path)
    assert json.loads(run_cli(*arguments, "--json").stdout)["tolerances"] == report.tolerances
    assert "Tolerances that the checker applied: " in run_cli(*arguments).stdout


@pytest.mark.parametrize("result", ["In progress at the kitchen.", "NOT run by us.", "Failed: nothing."])
def test_result_that_starts_like_a_status_is_no_violation(result):
    tools = {"book": {"returns": result}}
    assert (
        run_scenario(build_utterance(0, "Book it."), tools=tools, model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE])
        .history[2]
        .status
        == "done"
    )


def test_uncleared_filler_is_reported_despite_earlier_uninterruptible_speech(monkeypatch):
    ignore_message_type(monkeypatch, AudioOutput, Interrupted)
    monkeypatch.setattr(SpeechQueue, "_interrupt_utterances", lambda *_, **__: None)
    violations = find_violations(
        build_utterance(3000, "Book it."),
        app=[{"at": 0, "say": "Recorded.", "interruptible": False}, {"at": 7100, "interrupt": True}],
        tools={"book": {"takes": 6000}},
        model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE],
    )
    assert "clean cut: 'One moment.'" in violations


def test_missing_hang_up_is_reported_despite_tts_fault_on_other_text(monkeypatch):
    monkeypatch.setattr(EndCallController, "get_deadline", lambda _: None)
    violations = find_violations(
        app=[{"at": 1000, "hang_up": True, "goodbye": "Bye now."}, {"at": 2000, "say": "Notice."}],
        fault=[{"in": "tts", "kind": "error", "from": 2000, "to": 2100}],
    )
    assert "ending: a hang-up or transfer was pending" in violations


def test_silence_is_reported_despite_error_event_without_provider_failure(monkeypatch):
    def report_error(speculator, message):
        if isinstance(message, CallChanged):
            speculator.send(ErrorOccurred("tts", "no provider failed"))

    add_method_hook(monkeypatch, Speculator, "receive", report_error)
    monkeypatch.setattr(Conversation, "is_reply_due", property(lambda self: self.pending_turn is not None))
    monkeypatch.setattr(FillerTimer, "deadline_ms", None)
    violations = find_violations(
        build_utterance(0, "Book it."),
        tools={"book": {}},
        model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE],
        hang_up_at=12_000,
    )
    assert "told once: the result of book was unreported" in violations
    assert "no dead air: " in violations


@pytest.mark.parametrize(
    ("reply", "faults"),
    [
        (f"One moment. {OPENING_HOURS_REPLY}", []),
        (OPENING_HOURS_REPLY, [{"in": "output", "kind": "stall", "from": 900, "to": 1100}]),
    ],
    ids=["builtin_phrase", "output_lag"],
)
def test_skipped_word_is_reported_despite_builtin_phrase_or_output_lag(monkeypatch, reply, faults):
    def drop_word(play):
        return None if any(word.text == "Saturdays" for word in play.speech.words) else play

    rewrite_sent_messages(monkeypatch, SpeechQueue, PlayAudio, drop_word)
    assert "skipped to" in find_violations(build_utterance(0, "Hours?"), model=[{"say": reply}], fault=faults)


def test_lost_transcript_text_is_reported_without_segment_numbers(monkeypatch):
    rewrite_sent_messages(monkeypatch, Speculator, TurnCommitted, lambda event: replace(event, text="Book"))
    violations = find_violations(build_utterance(0, "Book Tuesday."), segments=False)
    assert "no lost input: the caller's 'Book Tuesday.'" in violations


def test_objection_discarded_as_backchannel_is_reported(monkeypatch):
    monkeypatch.setattr(
        TurnBuilder,
        "_classify_segment",
        lambda _, segment, **__: "turn" if "our" in segment.text else "backchannel",
    )
    violations = find_violations(
        build_utterance(0, "Hours?"), build_utterance(2000, "No."), model=[{"say": OPENING_HOURS_REPLY}]
    )
    assert "wrongly discarded as backchannel" in violations


@pytest.mark.parametrize(
    "replacement",
    ['<break time="1s"/> nine', 'nine <break time="1s"/>', "<emphasis>nine</emphasis>", "[sighs] nine"],
)
@pytest.mark.parametrize("reply", ["We open at nine today. Goodbye.", "We open at nine"])
def test_tag_from_a_shape_hook_is_no_violation(replacement, reply):
    agents = {"main": {"shape": {"nine": replacement}}}
    assert (
        "We open at nine"
        in run_scenario(build_utterance(0, "Hours?"), agents=agents, model=[{"say": reply}]).transcript
    )


def count_checker_lines(cycle_count):
    """Each cycle has a read, a barge-in, a backchannel, a confirmed write and DTMF input."""
    texts_by_offset = {0: "Hours {}?", 2500: "Book {}.", 7000: "Yes.", 10_000: "Hours {}?", 12_500: "Mm-hm."}
    start_times = range(0, 25_000 * cycle_count, 25_000)
    result = run_scenario(
        *(
            build_utterance(start_ms + offset_ms, text.format(start_ms))
            for start_ms in start_times
            for offset_ms, text in texts_by_offset.items()
        ),
        keys=[{"at": start_ms + 20_000, "press": "12#"} for start_ms in start_times],
        hang_up_at=start_times.stop,
        journal=True,
        tools={"book": {"repeatable": True, "confirm": "Book it?"}, "look": {"read_only": True}},
        model=[
            {"if_caller": "hours", "call": [{"tool": "look"}], "then": OPENING_HOURS_REPLY},
            {"if_result": "book", "say": "Booked."},
            {"if_caller": "book", "call": [{"tool": "book"}]},
        ],
    )
    assert sum(run.tool.name == "book" for run in result.runs) == cycle_count
    line_count = 0

    def count_event(*_):
        nonlocal line_count
        line_count += 1
        return count_event

    previous_trace = sys.gettrace()
    sys.settrace(count_event)
    try:
        check_record(result.record)
    finally:
        sys.settrace(previous_trace)
    return line_count


def test_checker_work_is_linear_in_the_number_of_turns():
    assert count_checker_lines(40) < 4.2 * count_checker_lines(10)
