"""Joins the LLM's tool calls to their ids, their events and their runs."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cueline.messages.chat import ChatMessage, ToolCall
from cueline.messages.replies import DraftDropped
from cueline.messages.tools import CallChanged, ToolCallRecord
from cueline.simulator.checker.analysis.intervals import Timeline
from cueline.simulator.checker.analysis.requests import Generation, RequestIndex, index_tool_messages
from cueline.simulator.checker.record import ObservedToolRun, SessionRecord, ToolDeclaration
from cueline.simulator.checker.tolerances import ToleranceUsage

ToolCallKey = tuple[str, str]
"""A tool's name, and its arguments as canonical JSON."""
_StateChanges = list[tuple[int, ToolCallRecord]]


@dataclass(eq=False, kw_only=True)
class RequestedToolCall:
    """One tool call that the LLM requested, with everything that was observed about it."""

    llm_output: ToolCall
    """The tool call as the LLM emitted it."""
    tool: ToolDeclaration | None
    arguments: dict[str, Any] | None
    """None if the arguments are invalid, or if the agent has no such tool."""
    generation: Generation
    batch: list[RequestedToolCall]
    """The tool calls of the same reply, including this one."""
    id: str | None = None
    """None if it appeared in no event and no request."""
    state_changes: _StateChanges = field(default_factory=list)
    """The time and the record of each of its `CallChanged` events."""
    run: ObservedToolRun | None = None
    unconfirmed_original: RequestedToolCall | None = None
    """The unconfirmed tool call that the user's agreement reissued as this one, with no LLM request."""
    confirmed_by: RequestedToolCall | None = None
    """The inverse of `unconfirmed_original`."""

    @property
    def name(self) -> str:
        """The name of the tool."""
        return self.llm_output.name

    @property
    def key(self) -> ToolCallKey:
        """A key that is equal for tool calls with the same name and arguments."""
        return make_tool_call_key(self.name, self.arguments)

    @property
    def has_side_effects(self) -> bool:
        """Whether the tool exists and is not read-only."""
        return self.tool is not None and self.tool.kind != "read"

    @property
    def admitted_ms(self) -> float:
        """The time of its first event, or infinity if it has none."""
        return self.state_changes[0][0] if self.state_changes else math.inf

    @property
    def requested_ms(self) -> float:
        """The time after which an interruption must drop it."""
        return self.admitted_ms if self.unconfirmed_original else self.generation.start_ms

    @property
    def emitted_ms(self) -> float:
        """When the LLM had finished emitting it, or when the user's agreement reissued it."""
        return self.admitted_ms if self.unconfirmed_original else self.generation.end_ms

    @property
    def last_state(self) -> str | None:
        """The state in its last event, or None if it has no event."""
        return self.state_changes[-1][1].state if self.state_changes else None

    @property
    def is_refused(self) -> bool:
        """Whether it was refused at its commit, and so was never queued."""
        return bool(self.state_changes) and self.state_changes[0][1].state == "refused"

    @property
    def has_again_flag(self) -> bool:
        """Whether the LLM set the `again` argument, which overrides duplicate detection."""
        return json.loads(self.llm_output.arguments.strip() or "{}", object_hook=_has_again_flag) is True


def _has_again_flag(fields: dict[str, Any]) -> bool:
    return fields.get("again") in (True, "true")


def make_tool_call_key(name: str, arguments: dict[str, Any] | None) -> ToolCallKey:
    """Return a key that is equal for tool calls with the same `name` and equivalent `arguments`."""
    normalized_arguments = json.loads(json.dumps(arguments), parse_float=_normalize_number)
    return name, json.dumps(normalized_arguments, sort_keys=True)


def _normalize_number(text: str) -> float:
    """2.0 is the same argument as 2."""
    number = float(text)
    return int(number) if number.is_integer() else number


class ToolCallIndex:
    """The tool calls of one session, by generation, by id and by run."""

    def __init__(self, record: SessionRecord, usage: ToleranceUsage, crashes: Timeline[float]) -> None:
        self._usage = usage
        self._crashes = crashes
        self.requests = RequestIndex(record.requests)
        self.generations = self.requests.generations
        self.by_generation = {generation: _list_tool_calls(generation) for generation in self.generations}
        self.stored_messages = index_tool_messages(record.history)
        """The tool messages in the final history, by tool call id."""
        self.by_id: dict[str, RequestedToolCall] = {}
        self.side_effect_runs = [run for run in record.runs if run.tool.kind != "read"]
        self.by_run: dict[ObservedToolRun, RequestedToolCall] = {}
        """The tool call that caused each run with side effects."""
        by_name = defaultdict[str, list[RequestedToolCall]](list)
        for batch in self.by_generation.values():
            for tool_call in reversed(batch):
                by_name[tool_call.name].append(tool_call)
        self._by_name = {
            name: Timeline(usage, tool_calls, lambda tool_call: tool_call.generation.start_ms)
            for name, tool_calls in by_name.items()
        }
        self._drop_times: dict[str, int] = {}
        """By id, the time of the last `DraftDropped` before the tool call's first event."""
        self._confirmed_batches = defaultdict[float, list[RequestedToolCall]](list)
        self._assign_ids(record)
        self._assign_runs()
        admitted = (tool_call for tool_call in self.by_id.values() if tool_call.state_changes)
        self.admitted = sorted(admitted, key=lambda tool_call: tool_call.admitted_ms)
        """The tool calls that have an event, in the order of their first events."""

    def get_tool_message(self, run: ObservedToolRun, generation: Generation) -> ChatMessage | None:
        """Return the tool message for `run` in the request of `generation`, if it has one."""
        tool_call = self.by_run.get(run)
        return self.requests.get_tool_message(tool_call.id, generation) if tool_call else None

    def get_stored_message(self, tool_call: RequestedToolCall) -> ChatMessage | None:
        """Return the tool message for `tool_call` in the final history, if it has one."""
        return self.stored_messages.get(tool_call.id or "")

    def _assign_ids(self, record: SessionRecord) -> None:
        changes_by_id = self._group_state_changes(record)
        observed_calls = {tool_call_id: changes[0][1].call for tool_call_id, changes in changes_by_id.items()}
        # Events redact the arguments of sensitive tools, so the history takes precedence.
        observed_calls |= {stored.id: stored for message in record.history for stored in message.calls}
        occurrences = []
        for tool_call_id, observed_call in observed_calls.items():
            changes = changes_by_id.get(tool_call_id, [])
            occurrences.append((self._find_first_occurrence(observed_call, changes), observed_call, changes))
        occurrences.sort(key=lambda occurrence: occurrence[0])
        for (time_ms, generation_count), observed_call, changes in occurrences:
            if tool_call := self._find_origin(observed_call, time_ms, generation_count):
                tool_call.id = observed_call.id
                tool_call.state_changes = changes
                self.by_id[observed_call.id] = tool_call

    def _group_state_changes(self, record: SessionRecord) -> dict[str, _StateChanges]:
        changes_by_id = defaultdict[str, _StateChanges](list)
        last_drop_ms = 0
        for time_ms, event in record.events:
            if isinstance(event, DraftDropped):
                last_drop_ms = time_ms
            elif isinstance(event, CallChanged):
                tool_call_id = event.record.call.id
                changes = changes_by_id[tool_call_id]
                if changes and self._is_id_reused(changes, event.record.state, time_ms):
                    changes.clear()
                if not changes:
                    self._drop_times[tool_call_id] = last_drop_ms
                changes.append((time_ms, event.record))
        return changes_by_id

    def _is_id_reused(self, changes: _StateChanges, new_state: str, time_ms: int) -> bool:
        """An id can be reused if the actors crashed before the journal stored its first tool call."""
        first_ms, _ = changes[0]
        return (
            new_state not in ("running", "dropped")
            and (new_state == "queued" or time_ms > first_ms)
            and self._crashes.has_near(first_ms, first_ms)
            and all(change.state != "running" for _, change in changes)
        )

    def _find_first_occurrence(self, observed_call: ToolCall, changes: _StateChanges) -> tuple[float, int]:
        """Return when the id first appeared, and how many generations may have emitted its tool call.

        A speculative read is in a request before it is in an event. The id of a dropped read may be reused.
        """
        admitted_ms = changes[0][0] if changes else math.inf
        last_crash_ms = next(self._crashes.iter_backward(admitted_ms), -1) if changes else -1
        for tool_message, generation, _ in self.requests.iter_versions(observed_call.id, 0):
            if tool_message is None or not last_crash_ms <= generation.start_ms < admitted_ms:
                continue
            if any(observed_call in message.calls for message in reversed(generation.messages)):
                return self._get_emission_deadline(generation), generation.index
        return admitted_ms, len(self.generations)

    def _get_emission_deadline(self, generation: Generation) -> float:
        """Return the time by which the LLM had emitted the tool calls in the request of `generation`.

        A prefetched request starts together with the previous one, and predicts that one's tool calls.
        """
        if generation.index > 0:
            previous = self.generations[generation.index - 1]
            if previous.start_ms == generation.start_ms:
                return max(generation.start_ms, previous.end_ms)
        return generation.start_ms

    def _find_origin(
        self, observed_call: ToolCall, time_ms: float, generation_count: int
    ) -> RequestedToolCall | None:
        """Return the latest matching tool call with no id, or else one that matches by name only."""
        fallback = None
        for candidate in self._iter_candidates(observed_call.name, time_ms, generation_count):
            if candidate.llm_output.arguments != observed_call.arguments:
                if fallback is None and not candidate.id:
                    fallback = candidate
            elif candidate.id is None:
                drop_ms = self._drop_times.get(observed_call.id, 0)
                is_dropped = candidate.generation.start_ms < drop_ms <= time_ms
                # The user's agreement reissues a tool call with no LLM request, so keep searching.
                if not (is_dropped and candidate.tool and candidate.tool.confirm):
                    return candidate
                fallback = fallback or candidate
            elif candidate.last_state == "unconfirmed" and candidate.admitted_ms < time_ms:
                return self._add_confirmed_call(candidate, time_ms)
        return fallback

    def _iter_candidates(
        self, name: str, time_ms: float, generation_count: int
    ) -> Iterator[RequestedToolCall]:
        if name not in self._by_name:
            return
        for tool_call in self._by_name[name].iter_backward(time_ms):
            generation = tool_call.generation
            if generation.index < generation_count and not self._usage.is_before(time_ms, generation.end_ms):
                latest = tool_call
                while latest.confirmed_by:
                    latest = latest.confirmed_by
                yield latest

    def _add_confirmed_call(self, unconfirmed: RequestedToolCall, time_ms: float) -> RequestedToolCall:
        batch = self._confirmed_batches[time_ms]
        confirmed = RequestedToolCall(
            llm_output=unconfirmed.llm_output,
            tool=unconfirmed.tool,
            arguments=unconfirmed.arguments,
            generation=unconfirmed.generation,
            batch=batch,
            unconfirmed_original=unconfirmed,
        )
        batch.append(confirmed)
        unconfirmed.confirmed_by = confirmed
        return confirmed

    def _assign_runs(self) -> None:
        by_key = defaultdict[ToolCallKey, list[RequestedToolCall]](list)
        for batch in (*self.by_generation.values(), *self._confirmed_batches.values()):
            for tool_call in reversed(batch):
                by_key[tool_call.key].append(tool_call)
        timelines = {
            key: Timeline(self._usage, tool_calls, lambda tool_call: tool_call.emitted_ms)
            for key, tool_calls in by_key.items()
        }
        for run in self.side_effect_runs:
            candidates = timelines.get(make_tool_call_key(run.tool.name, run.args))
            origin = self._find_run_origin(run, candidates) if candidates else None
            if origin:
                origin.run = run
                self.by_run[run] = origin

    def _find_run_origin(
        self, run: ObservedToolRun, candidates: Timeline[RequestedToolCall]
    ) -> RequestedToolCall | None:
        """Return the latest of `candidates` with no run, preferring one that was reported as started.

        Tool calls of different replies that start at the same time run in the order of their replies.
        """
        fallback = None
        started: RequestedToolCall | None = None
        for candidate in candidates.iter_backward(run.start + self._usage.tie_ms):
            if started and candidate.run is not None:
                break
            if candidate.run is not None or candidate.confirmed_by is not None:
                continue
            if started is None and self._may_have_started(candidate, run):
                started = candidate
            elif started is None:
                fallback = fallback or candidate
            elif candidate.emitted_ms < started.emitted_ms and _was_started_at(candidate, run.start):
                started = candidate
        return started or fallback

    def _may_have_started(self, tool_call: RequestedToolCall, run: ObservedToolRun) -> bool:
        for time_ms, change in tool_call.state_changes:
            if change.state == "running":
                return self._usage.may_be_inside(time_ms, run.start, time_ms)
        stored_message = self.get_stored_message(tool_call)
        if stored_message is None or stored_message.status == "not_run":
            return False
        return self._crashes.has_near(run.start, run.start)


def _list_tool_calls(generation: Generation) -> list[RequestedToolCall]:
    """Only a stream that ended normally has tool calls."""
    attempt = generation.attempts[-1]
    batch: list[RequestedToolCall] = []
    if attempt.is_finished:
        for llm_output, tool, arguments in zip(
            attempt.tool_calls, attempt.tools, attempt.arguments, strict=True
        ):
            tool_call = RequestedToolCall(
                llm_output=llm_output, tool=tool, arguments=arguments, generation=generation, batch=batch
            )
            batch.append(tool_call)
    return batch


def _was_started_at(tool_call: RequestedToolCall, start_ms: int) -> bool:
    return any(
        time_ms == start_ms and change.state == "running" for time_ms, change in tool_call.state_changes
    )
