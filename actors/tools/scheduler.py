"""Starts admitted tool calls when they are allowed to start, and records their results."""

from collections.abc import Callable, Iterable

import msgspec

from cueline.actors.dependencies import ToolRunner
from cueline.actors.tools import result_text
from cueline.actors.tools.ledger import ExecutionState, ToolExecution
from cueline.actors.tools.speculative_reads import SpeculativeReads
from cueline.messages.base import Message
from cueline.messages.chat import ToolCall
from cueline.messages.speech import CancelUtterance, SayFiller, SpeechEnded
from cueline.messages.tools import (
    STOP_TOOL_NAME,
    CallChanged,
    ToolCallState,
    ToolEnded,
    ToolInputWaitChanged,
    ToolIntentDeclared,
    ToolStarted,
)

_STOP_TIMEOUT_MS = 2000


class ToolScheduler:
    """Owns the ledger and the active executions.

    `verify_confirmation` is called before a write that requires confirmation starts. If it returns false,
    it has taken the execution out of the queue.
    """

    def __init__(
        self,
        runner: ToolRunner,
        send: Callable[[Message], None],
        verify_confirmation: Callable[[ToolExecution], bool],
        filler_delay_ms: int,
    ) -> None:
        self._runner = runner
        self._send = send
        self._verify_confirmation = verify_confirmation
        self.filler_delay_ms = filler_delay_ms
        self.ledger: list[ToolExecution] = []
        """The committed tool calls that have side effects."""
        self.active: dict[int, ToolExecution] = {}
        """The executions that are queued or have a running task, by id."""
        self.speculative_reads = SpeculativeReads()
        self.discarded_ids: set[int] = set()
        self.ledger_version = 0
        self.is_journal_durable = False

    def advance_executions(self, now_ms: int, *, are_writes_allowed: bool) -> list[int | None]:
        """Start and time out the executions that are due, and return the next deadline of each."""
        while True:
            initial_version = self.ledger_version
            deadlines = [
                self._advance_execution(execution, now_ms, are_writes_allowed=are_writes_allowed)
                for execution in list(self.active.values())
            ]
            # One execution's timeout may unblock another that this pass has already skipped.
            if self.ledger_version == initial_version:
                return deadlines

    def get_queued(self) -> list[ToolExecution]:
        """Return the active executions that have not started."""
        return [execution for execution in self.active.values() if execution.public_state == "queued"]

    def is_filler_due(self, execution: ToolExecution, now_ms: int) -> bool:
        """Return whether `execution` has run long enough for its unspoken filler to be played."""
        if execution.pending_filler is None or execution.started_at_ms is None:
            return False
        return execution.is_in_flight and now_ms >= execution.started_at_ms + self.filler_delay_ms

    def handle_intent_stored(self, tool_call_id: str, *, succeeded: bool) -> None:
        """Allow the write to start, or fail it if its intent could not be stored."""
        for execution in self.get_queued():
            if execution.tool_call.id == tool_call_id and execution.state == "storing_intent":
                execution.transition_to("intent_stored")
                if not succeeded:
                    self.finish(execution, "failed", result_text.NOT_STORED)

    def handle_tool_ended(self, ended: ToolEnded) -> None:
        """Record the result of a tool task, unless its execution has been abandoned."""
        execution = self.active.pop(ended.execution_id, None)
        if execution is None:
            return
        execution.verbatim_text = ended.verbatim_text
        state, output = _classify_result(execution, ended)
        if state != "unknown" or execution.state != "unknown":
            self.record_result(execution, state, output)

    def set_awaiting_input(self, execution: ToolExecution, now_ms: int, *, is_awaiting: bool) -> None:
        """Move a running execution into or out of `awaiting_input`, where its timeout and filler pause."""
        expected_state = "running" if is_awaiting else "awaiting_input"
        if execution.state != expected_state or execution.started_at_ms is None:
            return
        if is_awaiting:
            execution.transition_to("awaiting_input")
            execution.input_wait_start_ms = now_ms
        else:
            execution.transition_to("running")
            execution.started_at_ms += now_ms - execution.input_wait_start_ms
        execution.pending_filler = execution.tool.filler
        self._send(ToolInputWaitChanged(execution.id, is_awaiting, execution.started_at_ms))
        self.publish(execution)
        self._send(CancelUtterance(_get_filler_id(execution)))

    def drop(self, executions: Iterable[ToolExecution], cause: str) -> None:
        """Drop queued `executions`. The model reads `cause`, but they get no reply."""
        for execution in executions:
            execution.verbatim_text = ""
            self.finish(execution, "dropped", result_text.describe_drop(cause))

    def discard(self, execution: ToolExecution) -> None:
        """Abandon a speculative read, and end the speech that it requested as unplayed."""
        self.discarded_ids.add(execution.id)
        self.abandon(execution)
        for say in execution.deferred_says:
            self._send(SpeechEnded.for_dropped_say(say.utterance_id))

    def abandon(self, execution: ToolExecution) -> None:
        """Deactivate `execution`, and cancel its task if it has one."""
        if self.active.pop(execution.id, None) and execution.public_state != "queued":
            self._runner.cancel_task(execution.id)

    def finish(self, execution: ToolExecution, state: ExecutionState, output: str) -> None:
        """Abandon `execution`, and record `state` and `output` as its result."""
        self.abandon(execution)
        self.record_result(execution, state, output)

    def record_result(self, execution: ToolExecution, state: ExecutionState, output: str) -> None:
        """Set the result of `execution`. If that is committed, publish it under a new ledger version."""
        execution.transition_to(state)
        execution.output = output
        self.publish_result(execution)

    def publish_result(self, execution: ToolExecution) -> None:
        """Invalidate the drafts and speculative reads that did not see the result of `execution`."""
        if not execution.is_read:
            self.speculative_reads.invalidate()
        if execution.is_committed:
            self.ledger_version += 1
            self.publish(execution)
            if execution.tool.filler:
                self._send(CancelUtterance(_get_filler_id(execution)))

    def publish(self, execution: ToolExecution) -> None:
        """Send the record of `execution`, if it is committed."""
        if execution.is_committed:
            self._send(CallChanged(execution.to_record(), self.ledger_version))

    def declare_intent(self, execution: ToolExecution) -> None:
        """Journal that the write `execution` is about to start. `JournalWriter` sends `IntentStored`."""
        execution.transition_to("storing_intent" if self.is_journal_durable else "intent_stored")
        self._send(
            ToolIntentDeclared(
                tool_call_id=execution.tool_call.id,
                tool=execution.tool,
                deduplication_key=execution.deduplication_key,
                turn_id=execution.turn_id,
            )
        )

    def _advance_execution(
        self, execution: ToolExecution, now_ms: int, *, are_writes_allowed: bool
    ) -> int | None:
        is_blocked = bool(execution.blocking_utterance_ids) or execution.hold_deadline_ms is not None
        is_startable = execution.public_state == "queued" and not is_blocked
        if is_startable and (execution.is_read or (are_writes_allowed and self._prepare_write(execution))):
            self._start_execution(execution, now_ms)
        started_at_ms = execution.started_at_ms
        if execution.state != "running" or started_at_ms is None:
            return None
        if execution.tool.name == STOP_TOOL_NAME:
            return self._advance_stop_tool(execution, now_ms, started_at_ms + _STOP_TIMEOUT_MS)
        deadline_ms = started_at_ms + execution.tool.timeout_ms
        if now_ms >= deadline_ms:
            self._time_out(execution)
            return None
        if execution.pending_filler and execution.is_committed and self.is_filler_due(execution, now_ms):
            self._send(SayFiller(_get_filler_id(execution), execution.pending_filler))
            execution.pending_filler = None
        filler_at_ms = started_at_ms + self.filler_delay_ms
        if execution.pending_filler and filler_at_ms > now_ms:
            return min(deadline_ms, filler_at_ms)
        return deadline_ms

    def _prepare_write(self, execution: ToolExecution) -> bool:
        """Verify the confirmation and declare the intent. Return whether the write may start now."""
        if execution.requires_confirmation and (
            self._has_blocking_write() or not self._verify_confirmation(execution)
        ):
            return False
        if execution.state == "queued":
            self.declare_intent(execution)
        return execution.state == "intent_stored"

    def _has_blocking_write(self) -> bool:
        """A total must not be confirmed, or paid, while another write is still adding an item to it."""
        for execution in self.active.values():
            if execution.is_read:
                continue
            is_queued = execution.public_state == "queued"
            if execution.state == "running" or (is_queued and not execution.requires_confirmation):
                return True
        return False

    def _start_execution(self, execution: ToolExecution, now_ms: int) -> None:
        execution.transition_to("running")
        execution.started_at_ms = now_ms
        if not execution.is_read:
            self.speculative_reads.invalidate()
        if execution.tool.name == STOP_TOOL_NAME:
            self._cancel_stop_targets(execution)
        else:
            self._send(ToolStarted(execution.id, execution.tool_call, execution.draft_id))
            self._runner.start_task(
                execution.id,
                execution.config_number,
                execution.tool_call,
                execution.arguments,
                self._get_idempotency_seed(execution),
            )
        self.publish(execution)

    def _get_idempotency_seed(self, execution: ToolExecution) -> str:
        """A change to this format would give a resumed session new idempotency keys."""
        earlier_attempts = [
            other
            for other in self.ledger
            if other is not execution and other.has_started and other.may_equal(execution)
        ]
        return f"{execution.deduplication_key}#{len(earlier_attempts) + 1}"

    def _cancel_stop_targets(self, stop_execution: ToolExecution) -> None:
        target_name = _parse_stop_target(stop_execution.tool_call)
        for target in self.active.values():
            if target.tool.name == target_name and target.tool.cancellable and target.has_started:
                stop_execution.stop_targets.append(target)
                target.is_stop_requested = True
                self._runner.cancel_task(target.id)

    def _advance_stop_tool(self, execution: ToolExecution, now_ms: int, deadline_ms: int) -> int | None:
        """The stop tool finishes with its targets, so that one reply reports all their results."""
        if now_ms < deadline_ms and any(target.id in self.active for target in execution.stop_targets):
            return deadline_ms
        target_name = _parse_stop_target(execution.tool_call)
        self.finish(execution, "done", result_text.describe_stop(target_name, len(execution.stop_targets)))
        return None

    def _time_out(self, execution: ToolExecution) -> None:
        if execution.is_read:
            self.finish(execution, "failed", result_text.READ_TIMED_OUT)
        else:  # the task keeps running, and its late result replaces this one
            self.record_result(execution, "unknown", result_text.describe_unknown("it timed out"))


def _get_filler_id(execution: ToolExecution) -> str:
    return f"filler-{execution.tool_call.id}"


def _parse_stop_target(tool_call: ToolCall) -> str:
    return str(msgspec.json.decode(tool_call.arguments)["name"])


def _classify_result(execution: ToolExecution, ended: ToolEnded) -> tuple[ToolCallState, str]:
    """Only a `ToolError` shows that a write had no effect."""
    if ended.exit_status == "returned":
        return "done", ended.output
    if ended.exit_status == "declined":
        return "failed", result_text.describe_failure(ended.output)
    if ended.exit_status == "cancelled" and (execution.is_stop_requested or execution.is_read):
        return "cancelled", result_text.CANCELLED
    if execution.is_read:
        return "failed", result_text.READ_FAILED
    cause = ended.output if ended.exit_status == "raised" else result_text.RAISED
    return "unknown", result_text.describe_unknown(cause)
