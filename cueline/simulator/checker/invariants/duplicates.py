"""Part of `writes once`: a suspected duplicate runs only with `again`, and each refusal has a valid cause."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from cueline.messages.turns import TurnAmended
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import index_times
from cueline.simulator.checker.analysis.tool_calls import RequestedToolCall

_STATUSES_BY_END_REASON = {
    "returned": {"done"},
    "declined": {"failed"},
    "cancelled": {"cancelled", "unknown"},
}


class _Conflict(StrEnum):
    """Why a tool call is a suspected duplicate of an earlier one. Each value is part of a message."""

    IDENTICAL_RUNNING = "an identical tool call was running"
    OTHER_RUNNING = "another call of the tool was running"
    UNKNOWN_RESULT = "the result of an earlier tool call was unknown"
    CORRECTED_INPUT = "an earlier tool call had run on a transcript that was corrected"
    IDENTICAL_MADE = "an identical tool call had already been made"


@dataclass
class _ToolLog:
    """The earlier tool calls of one tool."""

    by_key: defaultdict[str, list[RequestedToolCall]] = field(default_factory=lambda: defaultdict(list))
    """The tool calls that were not refused, by their case-insensitive key."""
    unresolved: list[RequestedToolCall] = field(default_factory=list)
    """The tool calls that may be running or unknown, or may belong to the current turn."""
    refused: list[RequestedToolCall] = field(default_factory=list)

    def get_identical(self, tool_call: RequestedToolCall) -> list[RequestedToolCall]:
        """Return the mutable list of logged tool calls that have the key of `tool_call`."""
        return self.by_key[_make_caseless_key(tool_call)]


def check_duplicates(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each duplicate tool call that ran, and each refusal with no valid cause."""
    checker = _DuplicateChecker(analysis)
    for tool_call in analysis.tool_calls.admitted:
        is_valid = tool_call.arguments is not None and tool_call.generation.allows_tool_calls
        if tool_call.has_side_effects and is_valid:
            yield from checker.check_tool_call(tool_call)


def _make_caseless_key(tool_call: RequestedToolCall) -> str:
    return repr(tool_call.key).casefold()


class _DuplicateChecker:
    def __init__(self, analysis: CallAnalysis) -> None:
        self._analysis = analysis
        self._usage = analysis.usage
        self._requests = analysis.tool_calls.requests
        self._logs = defaultdict[str, _ToolLog](_ToolLog)
        amendments = analysis.index_events(TurnAmended)
        correction_times = (time_ms for time_ms, event in amendments if event.needs_new_reply)
        self._correction_times = index_times(self._usage, correction_times)
        refused = (tool_call for tool_call in analysis.tool_calls.admitted if tool_call.is_refused)
        self._refusal_times = index_times(self._usage, (tool_call.admitted_ms for tool_call in refused))

    def check_tool_call(self, tool_call: RequestedToolCall) -> Iterator[str]:
        """Check `tool_call` against the earlier ones, and log it. Pass tool calls in admission order."""
        log = self._logs[tool_call.name]
        if tool_call.run:
            yield from self._check_run(tool_call, log)
        if tool_call.is_refused:
            yield from self._check_refusal_cause(tool_call, log)
            yield from self._check_request_after_refusal(tool_call)
            log.refused.append(tool_call)
            return
        turn_ms = self._analysis.user.get_last_turn_time(tool_call.admitted_ms)
        log.unresolved = [
            earlier
            for earlier in (*log.unresolved, tool_call)
            if earlier.admitted_ms >= turn_ms - self._usage.tie_ms
            or self._get_statuses(earlier, tool_call.admitted_ms) & {"running", "unknown"}
        ]
        log.get_identical(tool_call).append(tool_call)

    def _get_statuses(self, tool_call: RequestedToolCall, time_ms: float) -> set[str]:
        """Return each status that `tool_call` may have had at `time_ms`, based on its observed run."""
        usage = self._usage
        run = tool_call.run
        statuses = set()
        if run is None:
            statuses.add("not_run")
            stored_message = self._analysis.tool_calls.get_stored_message(tool_call)
            if stored_message and stored_message.status == "unknown":
                statuses.add("unknown")
            end_times = (change_ms for change_ms, change in tool_call.state_changes if not change.in_flight)
            if not usage.is_before(next(end_times, time_ms), time_ms):
                statuses.add("running")
            return statuses
        if not usage.is_before(run.result_ms, time_ms):
            statuses.add("running")
        if usage.is_before(time_ms, run.result_ms):
            return statuses
        if run.end is None or (run.result_ms < run.end and not usage.is_before(run.end, time_ms)):
            statuses.add("unknown")
        if run.end is not None and not usage.is_before(time_ms, run.end):
            statuses |= _STATUSES_BY_END_REASON.get(run.ending or "", {"unknown"})
        return statuses

    def _iter_conflicts(
        self, tool_call: RequestedToolCall, log: _ToolLog, *, only_certain: bool
    ) -> Iterator[tuple[RequestedToolCall, _Conflict]]:
        """Yield each earlier tool call that `tool_call` may duplicate, with the reason.

        With `only_certain`, a tool call whose status is ambiguous is excluded; otherwise it is included.
        """
        assert tool_call.tool
        time_ms = tool_call.admitted_ms
        key = _make_caseless_key(tool_call)

        def has_status(earlier: RequestedToolCall, *expected_statuses: str) -> bool:
            statuses = self._get_statuses(earlier, time_ms)
            if only_certain:
                return earlier.run is not None and statuses.issubset(expected_statuses)
            return not statuses.isdisjoint(expected_statuses)

        for earlier in log.unresolved:
            if earlier.batch is tool_call.batch:
                continue
            if has_status(earlier, "running") and _make_caseless_key(earlier) == key:
                yield earlier, _Conflict.IDENTICAL_RUNNING
            elif tool_call.tool.kind == "repeatable":
                continue
            elif has_status(earlier, "running"):
                yield earlier, _Conflict.OTHER_RUNNING
            elif has_status(earlier, "running", "unknown"):
                yield earlier, _Conflict.UNKNOWN_RESULT
            elif has_status(earlier, "done") and self._was_input_corrected(earlier, tool_call):
                yield earlier, _Conflict.CORRECTED_INPUT
        if tool_call.tool.kind != "write":
            return
        for earlier in reversed(log.get_identical(tool_call)):
            if has_status(earlier, "running", "done", "unknown"):
                yield earlier, _Conflict.IDENTICAL_MADE
                if only_certain or self._get_statuses(earlier, time_ms) == {"done"}:
                    return

    def _was_input_corrected(self, earlier: RequestedToolCall, tool_call: RequestedToolCall) -> bool:
        next_turn_ms = self._analysis.user.turns.get_time_after(earlier.admitted_ms + self._usage.tie_ms)
        correction_ms = self._correction_times.get_time_after(earlier.admitted_ms)
        return correction_ms <= tool_call.admitted_ms < next_turn_ms

    def _was_visible(self, earlier: RequestedToolCall, tool_call: RequestedToolCall) -> bool:
        """Return whether `earlier` was in the request or reply of `tool_call`, or the user confirmed it."""
        if earlier.batch is tool_call.batch or tool_call.unconfirmed_original:
            return True
        return self._requests.get_tool_message(earlier.id, tool_call.generation) is not None

    def _check_run(self, tool_call: RequestedToolCall, log: _ToolLog) -> Iterator[str]:
        assert tool_call.run
        description = f"{tool_call.name} ran at {tool_call.run.start} ms with {tool_call.arguments}"
        for earlier, conflict in self._iter_conflicts(tool_call, log, only_certain=True):
            if not tool_call.has_again_flag:
                yield f"{description} and no `again`, although {conflict}"
                return
            if conflict is _Conflict.IDENTICAL_RUNNING and tool_call.run.tool.kind == "write":
                yield f"{description}, while {conflict}"
                return
            refusal_messages = (
                self._requests.get_tool_message(refused.id, tool_call.generation)
                for refused in reversed(log.refused)
                if refused.admitted_ms >= earlier.admitted_ms
            )
            if not (self._was_visible(earlier, tool_call) or any(refusal_messages)):
                yield f"{description}, although {conflict} and the LLM request did not show that"
                return

    def _check_refusal_cause(self, tool_call: RequestedToolCall, log: _ToolLog) -> Iterator[str]:
        assert tool_call.tool
        has_cause = any(
            not tool_call.has_again_flag
            or (conflict is _Conflict.IDENTICAL_RUNNING and tool_call.tool.kind == "write")
            or not self._was_visible(earlier, tool_call)
            or (
                tool_call.unconfirmed_original is not None
                and self._analysis.may_exceed_context(tool_call.admitted_ms)
            )
            for earlier, conflict in self._iter_conflicts(tool_call, log, only_certain=False)
        )
        identical = log.get_identical(tool_call)
        awaits_confirmation = bool(identical) and identical[-1].last_state == "unconfirmed"
        if not (has_cause or awaits_confirmation):
            yield f"{_describe_refusal(tool_call)}, although it was not a duplicate or had a valid `again`"

    def _check_request_after_refusal(self, tool_call: RequestedToolCall) -> Iterator[str]:
        """docs/tools.md: tool calls are disabled only after a second refusal with no new user input."""
        turn_ms = self._analysis.user.get_last_turn_time(tool_call.admitted_ms)
        if self._refusal_times.get_next_time(turn_ms - self._usage.tie_ms) < tool_call.admitted_ms:
            return
        versions = self._requests.iter_versions(tool_call.id, tool_call.generation.index + 1)
        next_generation = next((generation for message, generation, _ in versions if message), None)
        if next_generation is None or next_generation.allows_tool_calls:
            return
        request_ms = next_generation.start_ms
        if self._refusal_times.get_time_after(tool_call.admitted_ms) > request_ms:
            yield f"{_describe_refusal(tool_call)}, and the request at {request_ms} ms disabled tool calls"


def _describe_refusal(tool_call: RequestedToolCall) -> str:
    return f"{tool_call.name} was refused at {tool_call.admitted_ms} ms with {tool_call.arguments}"
