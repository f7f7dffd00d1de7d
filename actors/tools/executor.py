"""The ToolExecutor: admits drafts against the ledger, starts tool calls, and applies their effects."""

from collections.abc import Sequence
from typing import assert_never

from cueline.actors.agreement import is_confirmation
from cueline.actors.dependencies import ActorDependencies
from cueline.actors.tools import result_text
from cueline.actors.tools.admission import ToolCallAdmission
from cueline.actors.tools.agent_stack import AgentStack
from cueline.actors.tools.confirmation import Confirmations
from cueline.actors.tools.effects import apply_end_call_effect, apply_handoff_effect
from cueline.actors.tools.end_call import EndCallController
from cueline.actors.tools.idle_timer import IdleTimer
from cueline.actors.tools.input_requests import InputRequests
from cueline.actors.tools.ledger import ToolExecution
from cueline.actors.tools.on_enter_hold import OnEnterHold
from cueline.actors.tools.recovery import RestoredLedger, iter_history_writes
from cueline.actors.tools.scheduler import ToolScheduler
from cueline.actors.tools.transfer import TransferLedger
from cueline.messages.agent import AgentConfig, AgentConfigChanged, HandoffRequested, OnEnterCompleted
from cueline.messages.base import Message
from cueline.messages.chat import ChatMessage
from cueline.messages.end_call import EndCallAttemptEnded, EndCallEffect, EndCallRequested
from cueline.messages.journal import ActorsStarted, AgentUpdated
from cueline.messages.replies import (
    CommitQuery,
    CommitStale,
    ReplyCommitted,
    ReplyRequested,
    ToolCallsAdmitted,
)
from cueline.messages.session import Closing, Gates, Interrupted, StateChanged, ToolCallsDrained
from cueline.messages.speech import ReplyTruncated, Say, SpeechEnded, SpeechStarted, TransportLagDetected
from cueline.messages.tool_input import InputProgressed, InputRequested, InputResolved
from cueline.messages.tools import (
    CallChanged,
    HandoffEffect,
    IntentStored,
    RunSpeculativeReads,
    ToolCallRecord,
    ToolEnded,
    ToolProgressed,
    ToolReplyRequested,
    ToolResultRecovered,
    ToolSpeechRequested,
)
from cueline.messages.turns import KeyPressed, TextTyped, TurnAmended, UserSpeechStarted, UserSpeechStopped
from cueline.runtime.actor import Actor
from cueline.runtime.dispatcher import Dispatcher

_ToolMessage = (
    ToolEnded | ToolSpeechRequested | ToolReplyRequested | ToolProgressed | IntentStored | ToolResultRecovered
)
_UserMessage = UserSpeechStarted | UserSpeechStopped | TextTyped | KeyPressed | TurnAmended | Interrupted
_SpeechMessage = ReplyCommitted | SpeechStarted | SpeechEnded | ReplyTruncated | TransportLagDetected
_TimeoutInput = StateChanged | KeyPressed
"""These only move timeouts, so they need no `advance` before the next deadline."""
_ControlMessage = (
    InputRequested
    | InputProgressed
    | InputResolved
    | EndCallRequested
    | EndCallAttemptEnded
    | HandoffRequested
    | AgentUpdated
    | AgentConfigChanged
    | OnEnterCompleted
    | ActorsStarted
    | Closing
)
AcceptedMessage = (
    Gates
    | StateChanged
    | CommitQuery
    | RunSpeculativeReads
    | ToolCallsAdmitted
    | _ToolMessage
    | _UserMessage
    | _SpeechMessage
    | _ControlMessage
)


class ToolExecutor(Actor[AcceptedMessage]):
    """Owns all in-flight tool state, the agent stack and the decision to hang up or transfer."""

    def __init__(self, dispatcher: Dispatcher, dependencies: ActorDependencies, config: AgentConfig) -> None:
        super().__init__(dispatcher)
        send = self._send_message
        self._config = config
        self._runner = dependencies.tool_runner
        self._scheduler = ToolScheduler(
            self._runner, send, self._verify_confirmation, config.settings.tool_filler_ms
        )
        self._input_requests = InputRequests(send, self._scheduler)
        self._confirmations = Confirmations(send, self._scheduler, self._input_requests)
        self._admission = ToolCallAdmission(send, self._runner, self._scheduler, self._confirmations, config)
        self._agent_stack = AgentStack(send, dependencies.agent_host, self._input_requests)
        self._on_enter_hold = OnEnterHold(self._scheduler)
        self._transfers = TransferLedger(self._scheduler)
        self._idle_timer = IdleTimer(send, config.settings)
        self._end_call = EndCallController(send, self._transfers, self._idle_timer, self._input_requests)
        self._initial_history: Sequence[ChatMessage] = ()
        self._epoch = 0
        self._gates = Gates()
        self._has_asked_to_repeat = False
        self._awaits_overdue_final = False
        """True if a write was refused and the user has been silent since, so any final is the missing one."""
        self._close_deadline_ms: int | None = None
        self._is_advance_required = False

    def receive(self, message: AcceptedMessage) -> None:
        """Record `message`, and pass it to the component that it concerns."""
        self._end_call.last_message_ms = self.now()
        if isinstance(message, Gates):
            self._gates = message
            self._end_call.gates = message
            self._confirmations.handle_gates(message)
        elif isinstance(message, StateChanged):
            self._end_call.handle_state_changed(message.state, self.now())
            self._input_requests.handle_state_changed(message.state, self.now())
        elif isinstance(message, CommitQuery):
            self._commit(message)
        elif isinstance(message, RunSpeculativeReads):
            self._admission.admit_speculative_reads(message)
        elif isinstance(message, ToolCallsAdmitted):
            self._end_call.turn_context.record_message(message)
        elif isinstance(message, _SpeechMessage):
            self._receive_speech_message(message)
        elif isinstance(message, _UserMessage):
            self._receive_user_message(message)
        elif isinstance(message, _ToolMessage):
            self._receive_tool_message(message)
        else:
            self._receive_control_message(message)
        if not isinstance(message, _TimeoutInput):
            self._is_advance_required = True
        elif not self._is_advance_required:
            self._defer_advance()

    def advance(self) -> None:
        """Start and time out whatever is due, and set the timer for the next deadline."""
        now_ms = self.now()
        scheduler = self._scheduler
        self._is_advance_required = False
        if self._gates.allows_speech and self._gates.input_status == "lost":
            self._refuse_queued_writes()
        elif self._awaits_overdue_final and self._gates.input_status == "settled":
            self._has_asked_to_repeat = False
            self._awaits_overdue_final = False
            self.send(ReplyRequested(result_text.INPUT_ARRIVED))
        deadlines: list[int | None] = []
        if scheduler.active:
            deadlines.append(self._on_enter_hold.advance(self._config.number, now_ms))
            deadlines += scheduler.advance_executions(now_ms, are_writes_allowed=self._gates.allows_writes)
        if update := scheduler.speculative_reads.poll_step(self._is_filler_due):
            self.send(update)
        if self._input_requests:
            deadlines.append(self._input_requests.advance(now_ms))
        deadlines.append(self._end_call.advance(now_ms))
        if self._close_deadline_ms is not None:
            deadlines.append(self._drain_writes(self._close_deadline_ms))
        self.schedule_timer(*deadlines)

    def _send_message(self, message: Message) -> None:
        if isinstance(message, CallChanged):
            self._end_call.turn_context.record_message(message)
            self._end_call.last_message_ms = self.now()
        self.send(message)

    def _defer_advance(self) -> None:
        deadlines = (self._end_call.get_deadline(), self._input_requests.get_deadline())
        earliest_ms = min((deadline_ms for deadline_ms in deadlines if deadline_ms is not None), default=None)
        if earliest_ms is None or earliest_ms > self.now():
            self.defer_advance(earliest_ms)

    def _is_filler_due(self, execution: ToolExecution) -> bool:
        return self._scheduler.is_filler_due(execution, self.now())

    def _verify_confirmation(self, execution: ToolExecution) -> bool:
        return self._admission.verify_confirmation(execution)

    def _commit(self, query: CommitQuery) -> None:
        """Compare the draft's view with the current state, and admit its tool calls in the same step."""
        is_fresh = (
            query.epoch == self._epoch
            and query.ledger_version == self._scheduler.ledger_version
            and query.config_number == self._config.number
        )
        if is_fresh and self._close_deadline_ms is None:
            earlier_execution_ids = set(self._scheduler.active)
            self._admission.grant_commit(query)
            self._on_enter_hold.hold_new_writes(earlier_execution_ids, self.now())
        else:
            self.send(CommitStale(query.draft_id))

    # Tool tasks

    def _receive_tool_message(self, message: _ToolMessage) -> None:
        scheduler = self._scheduler
        match message:
            case ToolEnded():
                self._record_tool_result(message)
            case IntentStored(tool_call_id, succeeded):
                scheduler.handle_intent_stored(tool_call_id, succeeded=succeeded)
                self._end_call.handle_intent_stored(message)
            case ToolSpeechRequested(execution_id, say):
                self._forward_tool_speech(execution_id, say)
            case ToolReplyRequested(execution_id, instructions):
                if execution := scheduler.active.get(execution_id):
                    execution.reply_instructions = f"{execution.reply_instructions}\n{instructions}".strip()
                    scheduler.publish(execution)
                elif execution_id not in scheduler.discarded_ids:
                    self.send(ReplyRequested(instructions))
            case ToolProgressed(execution_id, progress):
                execution = scheduler.active.get(execution_id)
                if execution and execution.public_state == "running":
                    execution.output = progress
                    scheduler.publish(execution)
            case ToolResultRecovered(record):
                for execution in scheduler.ledger:
                    is_unknown = execution.tool_call.id == record.call.id and execution.state == "unknown"
                    if is_unknown and record.state != "unknown":
                        execution.load_record(record)
                        scheduler.publish_result(execution)
            case _:
                assert_never(message)

    def _record_tool_result(self, ended: ToolEnded) -> None:
        execution = self._scheduler.active.get(ended.execution_id)
        if execution is None:
            return
        if isinstance(ended.effect, HandoffEffect):
            ended = apply_handoff_effect(ended, ended.effect, self._agent_stack)
        elif isinstance(ended.effect, EndCallEffect):
            ended = apply_end_call_effect(ended, ended.effect, execution.tool_call.id, self._end_call)
        self._scheduler.handle_tool_ended(ended)

    def _forward_tool_speech(self, execution_id: int, say: Say) -> None:
        execution = self._scheduler.active.get(execution_id)
        if execution_id in self._scheduler.discarded_ids:
            self.send(SpeechEnded.for_dropped_say(say.utterance_id))
        elif execution and not execution.is_committed:
            execution.deferred_says.append(say)
        else:
            self.send(say)
        if execution:
            execution.pending_filler = None

    # User input

    def _receive_user_message(self, message: _UserMessage) -> None:
        match message:
            case UserSpeechStarted():
                self._awaits_overdue_final = False
                self._confirmations.handle_voice_activity(is_active=True)
                self._idle_timer.handle_voice_started()
            case UserSpeechStopped(stopped_at_ms):
                self._awaits_overdue_final = False
                self._confirmations.handle_voice_activity(is_active=False)
                self._idle_timer.handle_voice_stopped(stopped_at_ms)
            case TextTyped():
                self._confirmations.handle_typed_text()
            case KeyPressed():
                self._idle_timer.handle_user_input(self.now())
            case TurnAmended():
                self._revoke_amended_confirmations(message)
            case Interrupted():
                self._handle_interruption(message)
            case _:
                assert_never(message)

    def _handle_interruption(self, interrupted: Interrupted) -> None:
        self._epoch = interrupted.epoch
        self._has_asked_to_repeat = False
        self._awaits_overdue_final = False
        self._scheduler.drop(self._scheduler.get_queued(), result_text.INTERRUPTED)
        if interrupted.cause == "application":  # no draft may follow that would reuse or discard them
            for execution in self._scheduler.speculative_reads.pop_all():
                self._scheduler.discard(execution)
        if interrupted.cause == "correction":
            for execution in self._scheduler.ledger:
                execution.is_transcript_corrected = True
        self._confirmations.handle_interruption(is_new_turn=interrupted.cause == "caller")
        self._end_call.handle_interruption(interrupted, self.now())

    def _refuse_queued_writes(self) -> None:
        """The transcript has timed out, and a timeout never starts a write."""
        writes = [execution for execution in self._scheduler.get_queued() if not execution.is_read]
        for execution in writes:
            execution.verbatim_text = ""
            self._scheduler.finish(execution, "refused", result_text.INPUT_LOST)
        if writes and not self._has_asked_to_repeat:
            self._has_asked_to_repeat = True
            self._awaits_overdue_final = True
            self.send(Say(f"repeat-{writes[0].tool_call.id}", self._config.settings.language.please_repeat))

    def _revoke_amended_confirmations(self, amended: TurnAmended) -> None:
        """A final with the interim's words may still differ in its punctuation, as in "Yes?"."""
        for execution in self._scheduler.active.values():
            if execution.turn_id == amended.turn and not is_confirmation(
                amended.text, self._config.settings.language
            ):
                execution.confirmed_prompt = None

    # The agent's speech

    def _receive_speech_message(self, message: _SpeechMessage) -> None:
        match message:
            case ReplyCommitted():
                self._confirmations.handle_reply_committed(message.draft_id, message.verbatim_tool_call_ids)
                self._end_call.turn_context.record_message(message)
            case SpeechStarted(utterance_id):
                self._admission.playing_utterance_ids.add(utterance_id)
                self._confirmations.handle_speech_started(message)
                self._end_call.turn_context.record_message(message)
                self._idle_timer.handle_speech_started(utterance_id)
            case SpeechEnded():
                self._unblock_executions(message)
                self._confirmations.handle_speech_ended(message)
                self._end_call.handle_speech_ended(message, self.now())
            case ReplyTruncated(utterance_id):
                self._scheduler.drop(self._get_blocked_by(utterance_id), result_text.PREAMBLE_NOT_PLAYED)
            case TransportLagDetected():
                self._confirmations.invalidate()
            case _:
                assert_never(message)

    def _get_blocked_by(self, utterance_id: str) -> list[ToolExecution]:
        queued = self._scheduler.get_queued()
        return [execution for execution in queued if utterance_id in execution.blocking_utterance_ids]

    def _unblock_executions(self, ended: SpeechEnded) -> None:
        """A tool call requires its own preamble to be played in full. Other speech only has to end."""
        self._admission.playing_utterance_ids.discard(ended.utterance)
        for execution in self._get_blocked_by(ended.utterance):
            execution.blocking_utterance_ids.discard(ended.utterance)
            if ended.ending != "finished" and execution.draft_id == ended.utterance:
                self._scheduler.drop([execution], result_text.PREAMBLE_NOT_PLAYED)

    # Agents, input requests and the session's lifecycle

    def _receive_control_message(self, message: _ControlMessage) -> None:
        match message:
            case InputRequested() | InputProgressed() | InputResolved():
                sub_agent_ids = self._input_requests.get_sub_agent_ids()
                self._input_requests.handle_message(message, self.now())
                if isinstance(message, InputRequested):
                    self._input_requests.acknowledge_wait(message, self._config.settings.language.filler)
                if self._input_requests.get_sub_agent_ids() != sub_agent_ids:
                    self._agent_stack.reconcile()
            case EndCallRequested():
                self._end_call.submit_request(message)
            case EndCallAttemptEnded():
                self._end_call.handle_attempt_ended(message)
            case HandoffRequested():
                self._agent_stack.handle_request(message)
            case AgentUpdated():
                self._agent_stack.reconcile()
            case AgentConfigChanged(config, is_on_enter_running):
                self._set_config(config)
                self._on_enter_hold.is_hook_running = is_on_enter_running
            case OnEnterCompleted(config_number):
                if config_number == self._config.number:
                    self._on_enter_hold.is_hook_running = False
            case ActorsStarted():
                self._restore(message)
            case Closing(deadline_ms):
                self._close(deadline_ms)
            case _:
                assert_never(message)

    def _set_config(self, config: AgentConfig) -> None:
        self._config = config
        self._admission.config = config
        self._idle_timer.settings = config.settings
        self._scheduler.filler_delay_ms = config.settings.tool_filler_ms
        self._scheduler.speculative_reads.invalidate()
        self._load_history_writes()

    def _restore(self, started: ActorsStarted) -> None:
        now_ms = self.now()
        restored = RestoredLedger(started)
        self._epoch = started.epoch
        self._on_enter_hold.is_hook_running = started.is_on_enter_running
        if started.is_closing:
            self._agent_stack.close()
        self._admission.last_execution_id = started.execution_count
        unrecorded_results = restored.load_into(self._scheduler, now_ms)
        self._initial_history = restored.initial_history
        self._load_history_writes()
        confirmation_requests = self._input_requests.restore(started.entries, now_ms)
        self._confirmations.restore(started, confirmation_requests, restored.records)
        self._end_call.restore(started, now_ms)
        self._agent_stack.restore(started)
        for ended in unrecorded_results:
            self._record_tool_result(ended)
        for execution in self._scheduler.active.values():  # the crash may have preceded its last record
            self._scheduler.publish(execution)
        self._input_requests.reconcile(now_ms)
        self._agent_stack.reconcile()
        for record in restored.lost_records:
            self._scheduler.ledger_version += 1
            reason = result_text.describe_drop(result_text.SESSION_RESTARTED)
            dropped = ToolCallRecord(record.call, "dropped", reason, verbatim_text="")
            self._send_message(CallChanged(dropped, self._scheduler.ledger_version))
        if restored.needs_reply:
            self.send(ReplyRequested())

    def _load_history_writes(self) -> None:
        """Only an agent that has a tool can validate its arguments, so this runs for each new agent."""
        ledger = self._scheduler.ledger
        if self._initial_history:
            known_ids = {execution.tool_call.id for execution in ledger}
            ledger[:0] = iter_history_writes(self._initial_history, self._config, self._runner, known_ids)

    def _close(self, deadline_ms: int) -> None:
        scheduler = self._scheduler
        self._close_deadline_ms = deadline_ms
        self._confirmations.close()
        self._agent_stack.close()
        self._end_call.close()
        scheduler.drop(scheduler.get_queued(), result_text.SESSION_CLOSED)
        for execution in scheduler.speculative_reads.pop_all():
            scheduler.discard(execution)
        for execution in list(scheduler.active.values()):
            if execution.is_read:
                scheduler.finish(execution, "cancelled", result_text.CANCELLED)

    def _drain_writes(self, deadline_ms: int) -> int | None:
        """Send `ToolCallsDrained` once no write is running. Until then, return `deadline_ms`.

        A transfer counts too: the connection often drops before the transport confirms it.
        """
        scheduler = self._scheduler
        if self.now() >= deadline_ms:
            self._end_call.abandon_attempt()
            for execution in list(scheduler.active.values()):
                scheduler.abandon(execution)
                if execution.public_state == "running":
                    output = result_text.describe_unknown("the call ended first")
                    scheduler.record_result(execution, "unknown", output)
        if scheduler.active or self._end_call.is_executing:
            return deadline_ms
        self.send(ToolCallsDrained())
        return None
