"""Part of `no lost input`: each committed tool call runs, or is refused with a reported reason."""

import math
from collections.abc import Iterator

from cueline.messages.replies import DraftDropped
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Timeline
from cueline.simulator.checker.analysis.requests import Generation
from cueline.simulator.checker.tolerances import CRASH_IN_COMMIT

_NOT_RUN_STATES = ("refused", "unconfirmed", "failed", "dropped")


def check_lost_tool_calls(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each tool call that is missing from the history or the events, or that differs between them."""
    yield from _check_tool_messages(analysis)
    yield from _check_tool_events(analysis)


def _check_tool_messages(analysis: CallAnalysis) -> Iterator[str]:
    for tool_call in analysis.tool_calls.admitted:
        message = analysis.tool_calls.get_stored_message(tool_call)
        _, last_change = tool_call.state_changes[-1]
        description = f"the call of {tool_call.name} at {tool_call.admitted_ms} ms"
        if message is None:
            if tool_call.run is None and not _has_crashed_in_commit(analysis, tool_call.admitted_ms):
                yield f"{description} did not run, and has no tool message in the history"
        elif last_change.state in _NOT_RUN_STATES and not (last_change.output and message.content):
            yield f"{description} has the state {last_change.state}, but no reason"
        elif message.status != last_change.status:
            yield f"{description} is stored as {message.status}, but its last event was {last_change.state}"


def _check_tool_events(analysis: CallAnalysis) -> Iterator[str]:
    drop_events = analysis.index_events(DraftDropped)
    for generation, batch in analysis.tool_calls.by_generation.items():
        unreported = next((tool_call for tool_call in batch if not tool_call.state_changes), None)
        if unreported is None or not _was_committed(analysis, generation, drop_events):
            continue
        if not _has_crashed_in_commit(analysis, min(tool_call.admitted_ms for tool_call in batch)):
            description = f"the call of {unreported.name} at {generation.end_ms} ms"
            yield f"{description} neither ran nor was refused with an event"


def _has_crashed_in_commit(analysis: CallAnalysis, commit_ms: float) -> bool:
    crash_ms = analysis.crashes.get_next_time(commit_ms)
    return crash_ms < math.inf and analysis.usage.allow(CRASH_IN_COMMIT, crash_ms - commit_ms)


def _was_committed(
    analysis: CallAnalysis, generation: Generation, drop_events: Timeline[tuple[int, DraftDropped]]
) -> bool:
    batch = analysis.tool_calls.by_generation[generation]
    if any(
        tool_call.state_changes or analysis.tool_calls.get_stored_message(tool_call) for tool_call in batch
    ):
        return True
    start_ms = generation.start_ms
    if reply := analysis.speech.reply_by_generation.get(generation):
        stopped_ms = min(analysis.end_ms, next(analysis.crashes.iter_near(start_ms), math.inf))
        is_interrupted = analysis.may_be_interrupted(reply.start_ms, generation.end_ms)
        return not is_interrupted and analysis.usage.is_before(generation.end_ms, stopped_ms)
    # A draft with a write and no text is either committed or dropped, and a drop has an event.
    has_write = generation.allows_tool_calls and any(tool_call.has_side_effects for tool_call in batch)
    next_start_ms = analysis.generations.get_time_after(generation.end_ms)
    is_prefetch = len([*analysis.generations.iter_between(start_ms, start_ms)]) > 1
    return (
        has_write
        and not is_prefetch
        and analysis.usage.is_before(next_start_ms, analysis.end_ms)
        and not drop_events.has_near(start_ms, next_start_ms)
        and not analysis.crashes.has_near(start_ms, next_start_ms)
    )
