"""Delays an agent's writes while its `on_enter` hook runs, since the hook may still revoke their tools."""

from collections.abc import Container

from cueline.actors.tools import result_text
from cueline.actors.tools.scheduler import ToolScheduler

_HOLD_TIMEOUT_MS = 10_000
"""The hook may itself be waiting for the reply that made the tool call."""


class OnEnterHold:
    """Holds the writes that are admitted during the hook. The timeout fails them, and never starts them."""

    def __init__(self, scheduler: ToolScheduler) -> None:
        self._scheduler = scheduler
        self.is_hook_running = False
        """Whether the active agent's hook is running."""

    def hold_new_writes(self, earlier_execution_ids: Container[int], now_ms: int) -> None:
        """Hold the queued writes that are not in `earlier_execution_ids`, if the hook is running."""
        if not self.is_hook_running:
            return
        for execution in self._scheduler.get_queued():
            if not execution.is_read and execution.id not in earlier_execution_ids:
                execution.hold_deadline_ms = now_ms + _HOLD_TIMEOUT_MS

    def advance(self, config_number: int, now_ms: int) -> int | None:
        """Release or fail held writes under the active `config_number`, and return the next deadline."""
        deadlines_ms = []
        for execution in self._scheduler.get_queued():
            deadline_ms = execution.hold_deadline_ms
            if deadline_ms is None:
                continue
            if self.is_hook_running and now_ms < deadline_ms:
                deadlines_ms.append(deadline_ms)
            elif not self.is_hook_running and execution.config_number == config_number:
                execution.hold_deadline_ms = None
            else:
                reason = result_text.AGENT_NOT_READY if self.is_hook_running else result_text.AGENT_UPDATED
                self._scheduler.finish(execution, "failed", result_text.describe_failure(reason))
                self._scheduler.ledger.remove(execution)  # with no intent, it must not count as an attempt
        return min(deadlines_ms, default=None)
