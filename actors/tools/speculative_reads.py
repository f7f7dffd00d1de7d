"""Read-only tool calls that run for an uncommitted draft, and are published only on commit."""

from collections.abc import Callable

from cueline.actors.tools.ledger import ToolExecution, get_record
from cueline.messages.tools import SpeculativeReadsCompleted, SpeculativeReadsNeedCommit, ToolCallRecord


class SpeculativeReads:
    """Caches the reads of the open turn, and tracks the tool step that the current draft waits for."""

    def __init__(self) -> None:
        self._executions: list[ToolExecution] = []
        self._draft_id = ""
        self._current_step: list[ToolExecution | ToolCallRecord] = []
        self._is_commit_requested = False
        self._completed_records: list[ToolCallRecord] = []
        """The records of the tool steps that the current draft has completed."""

    def reuse_read(self, new: ToolExecution) -> ToolExecution | None:
        """Reassign to the draft of `new` an equal read that an earlier draft of the same turn started."""
        for cached in self._executions:
            is_equal = cached.deduplication_key == new.deduplication_key and cached.turn_id == new.turn_id
            is_valid = cached.visibility == "speculative" and cached.state in ("running", "done")
            if is_equal and is_valid and cached.draft_id != new.draft_id:
                cached.draft_id = new.draft_id
                cached.tool_call = new.tool_call
                return cached
        return None

    def add(self, execution: ToolExecution) -> None:
        """Cache `execution` for later drafts of its turn."""
        self._executions.append(execution)

    def start_step(self, draft_id: str, admissions: list[ToolExecution | ToolCallRecord]) -> None:
        """Set the reads whose results the draft `draft_id` waits for."""
        if draft_id != self._draft_id:
            self._completed_records = []
        self._draft_id = draft_id
        self._current_step = admissions
        self._is_commit_requested = False

    def pop_completed_records(self, draft_id: str) -> list[ToolCallRecord]:
        """Clear the completed records, and return them if they belong to `draft_id`."""
        records = self._completed_records
        self._completed_records = []
        return records if draft_id == self._draft_id else []

    def invalidate(self) -> None:
        """Prevent the reuse of every cached read."""
        for execution in self._executions:
            execution.visibility = "outdated"

    def pop_matching(self, new: ToolExecution) -> ToolExecution | None:
        """Remove and return the read that already serves the tool call of `new`, or one that can."""
        matches = (cached for cached in self._executions if cached.tool_call.id == new.tool_call.id)
        execution = next(matches, None) or self.reuse_read(new)
        if execution:
            self._executions.remove(execution)
        return execution

    def pop_all(self, *, except_turn_id: int | None = None) -> list[ToolExecution]:
        """End the current step, and remove and return the cached reads of all other turns."""
        removed = [cached for cached in self._executions if cached.turn_id != except_turn_id]
        self._executions = [cached for cached in self._executions if cached.turn_id == except_turn_id]
        self._current_step = []
        return removed

    def poll_step(
        self, is_filler_due: Callable[[ToolExecution], bool]
    ) -> SpeculativeReadsCompleted | SpeculativeReadsNeedCommit | None:
        """Return the message that the Speculator is due about the current step, if any."""
        if not self._current_step:
            return None
        executions = [admission for admission in self._current_step if isinstance(admission, ToolExecution)]
        has_speech = any(map(_affects_speech, executions))
        if not has_speech and not any(execution.is_in_flight for execution in executions):
            records = tuple(map(get_record, self._current_step))
            self._current_step = []
            self._completed_records += records
            return SpeculativeReadsCompleted(self._draft_id, records)
        if not self._is_commit_requested and (has_speech or any(map(is_filler_due, executions))):
            self._is_commit_requested = True
            return SpeculativeReadsNeedCommit(self._draft_id)
        return None


def _affects_speech(execution: ToolExecution) -> bool:
    return (
        bool(execution.deferred_says or execution.reply_instructions) or execution.verbatim_text is not None
    )
