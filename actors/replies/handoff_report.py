"""Tracks the handoff whose result only the new agent's greeting reports."""

from cueline.actors.replies.history import History, ToolCallBatch
from cueline.messages.agent import GREETING_ID_PREFIX
from cueline.messages.tools import ToolCallRecord


class HandoffReport:
    """If the caller interrupts before the greeting starts, the next reply must report the handoff instead."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._is_result_next = False
        self._batch: ToolCallBatch | None = None

    def record_handoff(self) -> None:
        """Expect the result of the tool call, which the ToolExecutor sends directly after `AgentChanged`."""
        self._is_result_next = True
        self._batch = None

    def record_result(self, record: ToolCallRecord) -> None:
        """Keep the batch of `record` if that is the result of the handoff and gets no reply."""
        if self._is_result_next and record.state == "done" and record.verbatim_text == "":
            self._batch = self._history.get_batch(record.call.id)
        self._is_result_next = False

    def record_speech(self, utterance_id: str) -> None:
        """Stop tracking once the greeting has started, or has been dropped for another reason."""
        if utterance_id.startswith(GREETING_ID_PREFIX):
            self._is_result_next = False
            self._batch = None

    def record_interruption(self) -> None:
        """Mark the batch as unreported, since the interruption drops its greeting."""
        batch = self._batch
        self._is_result_next = False
        self._batch = None
        if batch and batch.status == "reported":
            self._history.reopen_batch(batch, "interrupted")
