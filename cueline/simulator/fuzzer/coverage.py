"""Counts the faults and the features that occurred in a session, as opposed to those that were scripted."""

from collections import Counter
from collections.abc import Callable, Iterator

from cueline.simulator.checker.analysis.text import tokenize
from cueline.simulator.checker.record import SessionRecord, TranscriptEvent
from cueline.simulator.fuzzer.input_counts import (
    INPUT_KINDS,
    count_inputs,
    get_close_time_ms,
    list_own_transcripts,
)
from cueline.simulator.runner import Result
from cueline.simulator.scenario import FAULT_KINDS, Scenario

_LATE_FINAL_MS = 500


def count_faults(scenario: Scenario, result: Result) -> Counter[str]:
    """Return how often each of `FAULT_NAMES` occurred in `result`, which is a run of `scenario`."""
    record = result.record
    counts = Counter(
        "actor_crash" if fault.component == "actor" else f"{fault.component}_{fault.kind}"
        for fault in record.faults
    )
    counts.update(count_inputs(record))
    counts.update(_iter_utterance_faults(scenario, result))
    for name, count_occurrences in _FAULT_COUNTERS.items():
        counts[name] += count_occurrences(scenario, record)
    return counts


def _iter_utterance_faults(scenario: Scenario, result: Result) -> Iterator[str]:
    record = result.record
    close_time_ms = get_close_time_ms(record)
    utterances = sorted(scenario.caller, key=lambda utterance: utterance.at)
    for utterance, speech in zip(utterances, record.speech_intervals, strict=True):
        if utterance.end_ms >= close_time_ms:
            continue
        transcripts = list_own_transcripts(record, speech)
        final = next((transcript for transcript in transcripts if transcript.is_final), None)
        if not utterance.says:
            yield "noise"
        if any(word.start < utterance.end_ms and utterance.at < word.end for word in result.heard):
            yield "overlap"
        if utterance.says and final is None:
            yield "lost_transcript"
        if final and final.time_ms > utterance.end_ms + _LATE_FINAL_MS:
            yield "late_transcript"
        if final and len(transcripts) > 1 and not _is_prefix(transcripts[-2], final):
            yield "changed_transcript"
        if transcripts and not scenario.segments:
            yield "unnumbered_transcript"


def _is_prefix(interim: TranscriptEvent, final: TranscriptEvent) -> bool:
    interim_tokens = tokenize(interim.text)
    return tokenize(final.text)[: len(interim_tokens)] == interim_tokens


def _count_disallowed_tool_calls(_: Scenario, record: SessionRecord) -> int:
    """Count the tool calls whose request disabled tools, or already contained an identical tool call."""
    tool_call_count = 0
    for attempt in record.requests:
        if not attempt.tool_calls:
            continue
        earlier_tool_calls = {
            (tool_call.name, tool_call.arguments)
            for message in attempt.request.messages
            for tool_call in message.calls
        }
        for tool_call in attempt.tool_calls:
            if not attempt.request.may_call or (tool_call.name, tool_call.arguments) in earlier_tool_calls:
                tool_call_count += 1
    return tool_call_count


def _count_malformed_tool_calls(_: Scenario, record: SessionRecord) -> int:
    return sum(
        1
        for attempt in record.requests
        for tool_call, arguments in zip(attempt.tool_calls, attempt.arguments, strict=True)
        if arguments is None and tool_call.name != "stop_tool"
    )


def _count_tool_timeouts(_: Scenario, record: SessionRecord) -> int:
    return sum(1 for run in record.runs if run.result_ms == run.deadline_ms <= record.hang_up_ms)


def _count_tool_errors(_: Scenario, record: SessionRecord) -> int:
    return sum(1 for run in record.runs if run.ending in ("raised", "declined"))


def _count_ignored_cancellations(_: Scenario, record: SessionRecord) -> int:
    return sum(1 for run in record.runs if run.cancelled_ms is not None and run.ending != "cancelled")


def _count_hang_ups_during_activity(_: Scenario, record: SessionRecord) -> int:
    """Return 1 if the caller hung up during a tool run, an LLM request or speech, and otherwise 0."""
    spans = [(run.start, run.end) for run in record.runs]
    spans += ((attempt.start, attempt.end) for attempt in record.requests)
    spans += ((speech.start_ms, speech.end_ms) for speech in record.speech_intervals)
    if record.transport_calls and not record.transport_calls[-1].speech:
        last_clear_ms = record.transport_calls[-1].timestamp_ms
        spans.append((last_clear_ms, last_clear_ms))
    for start_ms, end_ms in spans:
        if start_ms <= record.hang_up_ms and (end_ms is None or record.hang_up_ms <= end_ms):
            return 1
    return 0


def _count_shuffled_instants(scenario: Scenario, record: SessionRecord) -> int:
    """Count the times at which several event sources coincided, if the scenario shuffles their order."""
    if scenario.order is None:
        return 0
    times_by_source = (
        {transcript.time_ms for transcript in record.transcripts},
        {api_call.time_ms for api_call in record.api_calls if api_call.time_ms and not api_call.run},
        {run.end for run in record.runs if run.end != run.start},
        {attempt.end for attempt in record.requests if attempt.is_finished},
        {transport_call.timestamp_ms for transport_call in record.transport_calls if transport_call.speech},
        {record.hang_up_ms},
    )
    source_counts = Counter(time_ms for times in times_by_source for time_ms in times)
    return sum(1 for source_count in source_counts.values() if source_count > 1)


_FAULT_COUNTERS: dict[str, Callable[[Scenario, SessionRecord], int]] = {
    "stubborn_call": _count_disallowed_tool_calls,
    "malformed_call": _count_malformed_tool_calls,
    "tool_hang": _count_tool_timeouts,
    "tool_error": _count_tool_errors,
    "tool_ignored_cancel": _count_ignored_cancellations,
    "hang_up": _count_hang_ups_during_activity,
    "same_instant": _count_shuffled_instants,
}

FEATURE_PREDICATES: dict[str, Callable[[SessionRecord], bool]] = {
    "handoff": lambda record: any(activation.is_handoff for activation in record.activations),
    "update": lambda record: bool(record.get_api_calls("update")),
    "sub_dialogue": lambda record: any(wait.agent for wait in record.input_waits),
    "confirmed_write": lambda record: any(run.tool.confirm for run in record.runs),
    "agent_hang_up": lambda record: any(not attempt.transfer_target for attempt in record.end_attempts),
    "transfer": lambda record: record.transferred_to is not None,
    "keys": lambda record: bool(record.key_presses),
    "keys_for_a_tool": lambda record: any(wait.digits for wait in record.input_waits),
    "idle_caller": lambda record: any(event.reason == "idle" for _, event in record.close_events),
    "bounded_context": lambda record: any(attempt.is_truncated for attempt in record.requests),
    "shaped_speech": lambda record: any(
        transform.input_text != transform.output_text for transform in record.text_transforms
    ),
}
"""By feature name, a function that returns whether a session used the feature."""

FAULT_NAMES = (
    "overlap",
    "noise",
    "late_transcript",
    "lost_transcript",
    "changed_transcript",
    "unnumbered_transcript",
    *_FAULT_COUNTERS,
    *INPUT_KINDS,
    *(f"{component}_{kind}" for component, kinds in FAULT_KINDS.items() for kind in kinds),
    "actor_crash",
)
"""The keys of `count_faults`, in the order of the report."""
