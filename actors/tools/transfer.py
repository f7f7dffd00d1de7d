"""Records each transfer as a write in the ledger."""

import msgspec

from cueline.actors.tools import result_text
from cueline.actors.tools.ledger import ToolExecution
from cueline.actors.tools.scheduler import ToolScheduler
from cueline.messages.chat import ToolCall
from cueline.messages.end_call import TRANSFER_TOOL_NAME
from cueline.messages.tools import ToolCallState, ToolInfo

TRANSFER_TIMEOUT_MS = 60_000
_TRANSFER_TOOL = ToolInfo(TRANSFER_TOOL_NAME, "repeatable", TRANSFER_TIMEOUT_MS)


class TransferLedger:
    """At most one transfer is in flight. Each method is idempotent, since a crash may repeat it."""

    def __init__(self, scheduler: ToolScheduler) -> None:
        self._scheduler = scheduler

    @property
    def is_storing_intent(self) -> bool:
        """True if the journal has not answered for the intent of the transfer in flight."""
        execution = self._find_in_flight()
        return execution is not None and execution.state == "storing_intent"

    def declare_intent(self, target: str) -> None:
        """Add a transfer to `target` to the ledger and to the journal."""
        if self._find_in_flight():
            self.repeat_intent()
            return
        arguments = msgspec.json.encode({"to": target}).decode()
        tool_call_id = f"transfer-{len(self._get_executions()) + 1}"
        execution = ToolExecution(
            tool_call=ToolCall(TRANSFER_TOOL_NAME, arguments, id=tool_call_id),
            tool=_TRANSFER_TOOL,
            deduplication_key=TRANSFER_TOOL_NAME + arguments,
            visibility="committed",
        )
        self._scheduler.ledger.append(execution)
        self._scheduler.publish(execution)
        self._scheduler.declare_intent(execution)

    def repeat_intent(self) -> None:
        """Declare the intent again if a crash has lost the journal's answer for it."""
        execution = self._find_in_flight()
        if execution and execution.state == "queued":
            self._scheduler.declare_intent(execution)

    def handle_intent_stored(self, tool_call_id: str) -> bool:
        """Stop waiting for the journal. Return whether the transfer was waiting for `tool_call_id`."""
        execution = self._find_in_flight()
        if execution and execution.tool_call.id == tool_call_id and execution.state == "storing_intent":
            execution.transition_to("intent_stored")
            return True
        return False

    def record_start(self) -> None:
        """Record that the transport is being called."""
        execution = self._find_in_flight()
        if execution and execution.state != "running":
            self.handle_intent_stored(execution.tool_call.id)
            execution.transition_to("running")
            self._scheduler.publish(execution)

    def record_result(self, state: ToolCallState, output: str) -> None:
        """Record the result of the transfer in flight, if there is one."""
        if execution := self._find_in_flight():
            self._scheduler.record_result(execution, state, output)

    def record_cancellation(self) -> None:
        """Record that the transport was not called for the transfer in flight, if there is one."""
        if execution := self._find_in_flight():
            # After a crash, the start may be recorded although the transport was never called.
            state: ToolCallState = "cancelled" if execution.has_started else "dropped"
            self._scheduler.record_result(execution, state, result_text.CANCELLED)

    def _get_executions(self) -> list[ToolExecution]:
        return [
            execution for execution in self._scheduler.ledger if execution.tool.name == TRANSFER_TOOL_NAME
        ]

    def _find_in_flight(self) -> ToolExecution | None:
        return next((execution for execution in self._get_executions() if execution.is_in_flight), None)
