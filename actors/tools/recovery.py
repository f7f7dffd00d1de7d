"""Rebuilds the ledger from the journal, so that no write is repeated after a crash or a resume."""

from collections.abc import Container, Iterator, Sequence

from cueline.actors.dependencies import ToolRunner
from cueline.actors.tools import result_text
from cueline.actors.tools.ledger import ToolExecution
from cueline.actors.tools.scheduler import ToolScheduler
from cueline.messages.agent import AgentConfig
from cueline.messages.chat import ChatMessage, ToolCall
from cueline.messages.end_call import TRANSFER_TOOL_NAME
from cueline.messages.journal import ActorsStarted, JournalEntry, SessionOpened, ToolTaskSnapshot
from cueline.messages.replies import ToolCallsAdmitted
from cueline.messages.session import Interrupted
from cueline.messages.tools import CallChanged, ToolCallRecord, ToolEnded, ToolIntentDeclared


class RestoredLedger:
    """The tool calls of a journal, sorted into those that may have had an effect and those that had none."""

    def __init__(self, started: ActorsStarted) -> None:
        self.records: dict[str, ToolCallRecord] = {}
        """The latest record of each tool call, by its id."""
        self.initial_history: list[ChatMessage] = []
        self.lost_records: list[ToolCallRecord] = []
        """Tool calls that were in flight and have had no effect, so that the model can make them again."""
        self._started = started
        self._executions: dict[str, ToolExecution] = {}
        self._interrupted_ids: set[str] = set()
        for entry in started.entries:
            self._apply_entry(entry)
        for record in self.records.values():
            self._classify_record(record)

    @property
    def needs_reply(self) -> bool:
        """True if a lost tool call had not been dropped by an interruption."""
        return any(
            record.state == "running" or record.call.id not in self._interrupted_ids
            for record in self.lost_records
        )

    def load_into(self, scheduler: ToolScheduler, now_ms: int) -> list[ToolEnded]:
        """Fill `scheduler`, adopt the running writes, and return the results that are not recorded yet."""
        started = self._started
        scheduler.ledger = list(self._executions.values())
        scheduler.ledger_version = started.ledger_version
        scheduler.is_journal_durable = started.is_journal_durable
        scheduler.discarded_ids = set(started.abandoned_execution_ids)
        unrecorded_results = []
        for execution in scheduler.ledger:
            task = started.write_tasks.get(execution.tool_call.id)
            if task and (execution.is_in_flight or execution.state == "unknown"):
                _adopt_task(execution, task, now_ms)
                scheduler.active[execution.id] = execution
                if task.ended:
                    unrecorded_results.append(task.ended)
            elif execution.is_in_flight and execution.is_inherited:
                execution.state = "running"  # its intent was stored, so it may have started
                output = result_text.describe_unknown("the call broke off while it ran")
                scheduler.record_result(execution, "unknown", output)
        return unrecorded_results

    def _apply_entry(self, entry: JournalEntry) -> None:
        match entry:
            case ToolCallsAdmitted(records):
                self.records.update((record.call.id, record) for record in records)
            case CallChanged(record) if record.call.id in self.records or record.state == "queued":
                self.records[record.call.id] = record
            case ToolIntentDeclared(tool_call_id, tool, deduplication_key, turn_id):
                self._executions[tool_call_id] = ToolExecution(
                    tool_call=self.records[tool_call_id].call,
                    tool=tool,
                    deduplication_key=deduplication_key,
                    turn_id=turn_id,
                    visibility="committed",
                )
            case Interrupted(_, cause):
                queued = (record for record in self.records.values() if record.state == "queued")
                self._interrupted_ids.update(record.call.id for record in queued)
                if cause == "correction":
                    for execution in self._executions.values():
                        execution.is_transcript_corrected = True
            case SessionOpened(history):
                self.initial_history += history
                for execution in self._executions.values():
                    execution.is_inherited = True

    def _classify_record(self, record: ToolCallRecord) -> None:
        execution = self._executions.get(record.call.id)
        is_transfer = record.call.name == TRANSFER_TOOL_NAME  # the EndCallController continues it
        has_task = is_transfer or record.call.id in self._started.write_tasks
        if execution and (execution.is_inherited or has_task or not record.in_flight):
            execution.load_record(record)
        elif record.in_flight and not is_transfer:
            self.lost_records.append(record)
            self._executions.pop(record.call.id, None)


def _adopt_task(execution: ToolExecution, task: ToolTaskSnapshot, now_ms: int) -> None:
    execution.id = task.execution_id
    execution.started_at_ms = task.started_at_ms
    execution.input_wait_start_ms = now_ms
    if execution.state != "unknown":
        execution.state = "awaiting_input" if task.is_awaiting_input else "running"


def iter_history_writes(
    history: Sequence[ChatMessage], config: AgentConfig, runner: ToolRunner, known_ids: Container[str]
) -> Iterator[ToolExecution]:
    """Yield the writes in `history` that an agent with `config` could repeat, except for `known_ids`."""
    # These turn ids end at 0, so that they precede the session's own.
    turn_id = -len([message for message in history if message.role == "user"])
    tool_calls: dict[str, ToolCall] = {}
    for message in history:
        if message.role == "user":
            turn_id += 1
        tool_calls.update((tool_call.id, tool_call) for tool_call in message.calls)
        tool_call = tool_calls.get(message.call_id) if message.role == "tool" else None
        if tool_call is None or tool_call.id in known_ids:
            continue
        tool = config.tools.get(tool_call.name)
        if tool is None or tool.kind == "read" or message.status is None or message.status == "not_run":
            continue
        validation = runner.validate_tool_call(config.number, tool_call)
        execution = ToolExecution(
            tool_call=tool_call,
            tool=tool,
            deduplication_key=validation.deduplication_key,
            turn_id=turn_id,
            state="unknown" if message.status == "running" else message.status,
            output=message.content,
            is_inherited=validation.validation_error is not None,
        )
        # If arguments that are known fail validation, the tool has changed and no tool call can repeat them.
        if validation.validation_error is None or execution.has_withheld_arguments:
            yield execution
