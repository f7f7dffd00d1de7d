"""Limits how many consecutive LLM responses may consist of tool calls."""

from collections.abc import Sequence

from cueline.messages.tools import ToolCallRecord

_MAX_CONSECUTIVE_REFUSALS = 1
"""After one refused step, the LLM may still repeat the tool call with `again`."""


class ToolStepCounter:
    """Counts the tool steps since the caller last spoke or was last answered."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start a new tool loop."""
        self._step_count = 0
        self._last_step_had_refusal = False
        self.consecutive_refusal_count = 0
        """Steps in which every tool call was refused. They do not count towards `max_rounds`."""
        self.final_reply_id: str | None = None
        """The reply that ends the tool loop once it has played. A failed reply does not reset the count."""

    @property
    def has_steps(self) -> bool:
        """Whether the LLM has made a tool call in this tool loop."""
        return self._step_count > 0 or self.consecutive_refusal_count > 0

    def record_step(self, admitted_records: Sequence[ToolCallRecord]) -> None:
        """Count one committed step of tool calls."""
        refusal_count = sum(1 for record in admitted_records if record.state == "refused")
        self._last_step_had_refusal = refusal_count > 0
        if refusal_count == len(admitted_records):
            self.consecutive_refusal_count += 1
        else:
            self._step_count += 1
            self.consecutive_refusal_count = 0

    def record_read_steps(self, step_count: int) -> None:
        """Count `step_count` steps of speculative reads, which are never refused."""
        if step_count:
            self._step_count += step_count
            self._last_step_had_refusal = False

    def record_agent_change(self) -> None:
        """Reset all but the step count, so that two agents cannot hand off to each other forever."""
        self.consecutive_refusal_count = 0
        self.final_reply_id = None

    def allows_tool_calls(self, max_steps: int, draft_step_count: int) -> bool:
        """Return whether another step is allowed after `draft_step_count` uncommitted steps.

        A refusal in the last allowed step adds one step, so that the LLM can react to it.
        """
        if self.consecutive_refusal_count > _MAX_CONSECUTIVE_REFUSALS:
            return False
        follows_refusal = self._last_step_had_refusal and not draft_step_count
        step_limit = max_steps + 1 if follows_refusal else max_steps
        return self._step_count + draft_step_count < step_limit
