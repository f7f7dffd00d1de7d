"""Validates the model's tool calls, and turns each into an execution or a rejection."""

from collections.abc import Callable, Sequence

from cueline.actors.dependencies import ToolRunner
from cueline.actors.tools import result_text
from cueline.actors.tools.confirmation import Confirmations
from cueline.actors.tools.duplicates import Suspect, describe_refusal, find_suspects
from cueline.actors.tools.ledger import ToolExecution, get_record
from cueline.actors.tools.scheduler import ToolScheduler
from cueline.messages.agent import AgentConfig
from cueline.messages.base import Message
from cueline.messages.chat import ToolCall
from cueline.messages.replies import CommitGranted, CommitQuery
from cueline.messages.tools import CallChanged, RunSpeculativeReads, ToolCallRecord


class ToolCallAdmission:
    """Applies the rules that decide whether a tool call may run: validation, duplicates and confirmation."""

    def __init__(
        self,
        send: Callable[[Message], None],
        runner: ToolRunner,
        scheduler: ToolScheduler,
        confirmations: Confirmations,
        config: AgentConfig,
    ) -> None:
        self._send = send
        self._runner = runner
        self._scheduler = scheduler
        self._confirmations = confirmations
        self.config = config
        self.last_execution_id = 0
        self.playing_utterance_ids: set[str] = set()

    def grant_commit(self, query: CommitQuery) -> None:
        """Admit the tool calls of a draft that is not stale, send `CommitGranted`, and publish its reads."""
        scheduler = self._scheduler
        admissions = [self._admit_tool_call(tool_call, query) for tool_call in query.tool_calls]
        records = tuple(map(get_record, admissions))
        if records:
            scheduler.ledger_version += 1
        self._send(CommitGranted(query.draft_id, scheduler.ledger_version, records))
        for execution in scheduler.speculative_reads.pop_all():
            if execution.draft_id != query.draft_id or execution.is_in_flight:
                scheduler.discard(execution)
        for record in scheduler.speculative_reads.pop_completed_records(query.draft_id):
            if record.call not in query.tool_calls:
                self._send(CallChanged(record, scheduler.ledger_version))
        for admission, record in zip(admissions, records, strict=True):
            self._send(CallChanged(record, scheduler.ledger_version))
            while isinstance(admission, ToolExecution) and admission.deferred_says:
                self._send(admission.deferred_says.pop(0))

    def admit_speculative_reads(self, request: RunSpeculativeReads) -> None:
        """Queue the reads of an uncommitted draft, reusing those of earlier drafts of the same turn."""
        reads = self._scheduler.speculative_reads
        for outdated in reads.pop_all(except_turn_id=request.turn_id):
            self._scheduler.discard(outdated)
        admissions: list[ToolExecution | ToolCallRecord] = []
        for tool_call in request.tool_calls:
            execution = self._create_execution(tool_call, request.draft_id, request.turn_id)
            if isinstance(execution, ToolCallRecord):
                admissions.append(execution)
            elif cached := reads.reuse_read(execution):
                admissions.append(cached)
            else:
                assert execution.tool.can_run_speculatively
                self._scheduler.active[execution.id] = execution
                reads.add(execution)
                admissions.append(execution)
        reads.start_step(request.draft_id, admissions)

    def verify_confirmation(self, execution: ToolExecution) -> bool:
        """Return whether the user has agreed to the current prompt. If not, request that or fail `execution`.

        The prompt may depend on state that other tool calls change, so it is computed just before the start.
        """
        scheduler = self._scheduler
        has_declared_intent = execution.state != "queued"
        validation = self._runner.validate_tool_call(execution.config_number, execution.tool_call)
        error = validation.validation_error or validation.prompt_error
        if execution.tool.name not in self.config.tools:  # no agent could act on the user's agreement
            scheduler.finish(execution, "failed", result_text.describe_failure(result_text.TOOL_REMOVED))
        elif error is not None or not validation.confirmation_prompt:
            scheduler.finish(execution, "failed", result_text.describe_failure(error or ""))
        elif validation.confirmation_prompt != execution.confirmed_prompt:
            self._confirmations.request(
                execution, validation.confirmation_prompt, self.config.settings.language
            )
        else:
            return True
        if not has_declared_intent:  # a restored ledger would not have it, so it must not count as an attempt
            scheduler.ledger.remove(execution)
        return False

    def _admit_tool_call(self, tool_call: ToolCall, query: CommitQuery) -> ToolExecution | ToolCallRecord:
        scheduler = self._scheduler
        if not query.allows_tool_calls:
            return ToolCallRecord(tool_call, "refused", result_text.STEP_LIMIT_REACHED, verbatim_text="")
        execution = self._create_execution(tool_call, query.draft_id, query.turn_id)
        if isinstance(execution, ToolCallRecord):
            return execution
        if suspects := find_suspects(execution, scheduler.ledger, query.evicted_tool_call_ids):
            return self._refuse_duplicate(execution, suspects)
        if execution.requires_confirmation:
            if self._confirmations.is_awaiting_answer(execution):
                return ToolCallRecord(tool_call, "refused", result_text.AWAITS_ANSWER)
            execution.confirmed_prompt = self._confirmations.pop_confirmed_prompt(
                execution, query.user_transcript, self.config.settings.language
            )
        if speculative_read := scheduler.speculative_reads.pop_matching(execution):
            execution = speculative_read
        else:
            scheduler.active[execution.id] = execution
        execution.visibility = "committed"
        if not execution.is_read:
            scheduler.ledger.append(execution)
        if execution.tool.after_speech:
            execution.blocking_utterance_ids = set(self.playing_utterance_ids)
            if query.starts_playout:
                execution.blocking_utterance_ids.add(query.draft_id)
        if query.has_text or self.playing_utterance_ids:
            execution.pending_filler = None
        return execution

    def _refuse_duplicate(self, duplicate: ToolExecution, suspects: Sequence[Suspect]) -> ToolCallRecord:
        for suspect in suspects:
            earlier = suspect.earlier
            earlier.refused_duplicate = duplicate
            if suspect.cause == "same in flight" and duplicate.tool.kind == "write":
                # The earlier tool call's result then reminds the model of the refused one.
                earlier.duplicate_arguments = (duplicate.tool_call.arguments,)
                self._scheduler.publish(earlier)
        return ToolCallRecord(duplicate.tool_call, "refused", describe_refusal(duplicate, suspects))

    def _create_execution(
        self, tool_call: ToolCall, draft_id: str, turn_id: int
    ) -> ToolExecution | ToolCallRecord:
        """Return a failed record if the tool does not exist or the arguments are invalid."""
        config = self.config
        tool = config.tools.get(tool_call.name)
        if tool is None:
            return ToolCallRecord(
                tool_call, "failed", result_text.describe_missing_tool(tool_call.name, config.tools)
            )
        validation = self._runner.validate_tool_call(config.number, tool_call)
        if validation.validation_error is not None:
            return ToolCallRecord(
                tool_call, "failed", result_text.describe_invalid_arguments(validation.validation_error)
            )
        self.last_execution_id += 1
        return ToolExecution(
            id=self.last_execution_id,
            tool_call=tool_call,
            tool=tool,
            deduplication_key=validation.deduplication_key,
            draft_id=draft_id,
            turn_id=turn_id,
            config_number=config.number,
            arguments=validation.arguments,
            has_again_flag=validation.has_again_flag,
            requires_confirmation=validation.confirmation_prompt is not None,
            pending_filler=tool.filler,
        )
