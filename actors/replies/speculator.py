"""The Speculator: starts drafts before the turn has ended, and commits them just before they take effect."""

from collections.abc import Sequence
from typing import assert_never

from cueline.actors.agreement import is_plain_yes
from cueline.actors.dependencies import ActorDependencies
from cueline.actors.replies.commit import (
    are_reads_due,
    are_writes_due,
    build_commit_entry,
    build_commit_query,
)
from cueline.actors.replies.conversation import Conversation
from cueline.actors.replies.draft import Draft, DraftEvent, DraftMessage, DraftState
from cueline.actors.replies.generator import DraftGenerator
from cueline.actors.replies.history import UNREPORTED_STATUSES, AgentMessage
from cueline.actors.replies.on_enter import OnEnterGate
from cueline.actors.replies.tool_steps import ToolStepCounter
from cueline.actors.text import join_words, normalize_words
from cueline.actors.tools.result_text import REPLY_OUTDATED, describe_drop
from cueline.messages.agent import AgentChanged, AgentConfig, AgentConfigChanged, OnEnterCompleted
from cueline.messages.chat import ToolCall
from cueline.messages.journal import ActorsStarted, JournalEntry
from cueline.messages.replies import (
    CommitGranted,
    CommitStale,
    DraftDropped,
    DraftStarted,
    DropReason,
    GenerationEnded,
    ReplyRequested,
    ToolCallsAdmitted,
)
from cueline.messages.session import Closing, EndCallPendingChanged, Gates, Interrupted, StateChanged
from cueline.messages.speech import (
    CancelUtterance,
    PlayoutOffered,
    ReplyTruncated,
    Say,
    SpeechEnded,
    SpeechStarted,
    StartPlayout,
    StopAfterSentence,
)
from cueline.messages.tool_input import InputRequested
from cueline.messages.tools import CallChanged, SpeculativeReadsCompleted, ToolCallRecord
from cueline.messages.turns import Acknowledged, CallerWords, TurnAmended, TurnCommitted
from cueline.runtime.actor import Actor
from cueline.runtime.dispatcher import Dispatcher

AcceptedMessage = (
    DraftMessage
    | CallerWords
    | TurnAmended
    | Acknowledged
    | Gates
    | CallChanged
    | PlayoutOffered
    | ReplyRequested
    | Say
    | SpeechStarted
    | ReplyTruncated
    | SpeechEnded
    | AgentChanged
    | AgentConfigChanged
    | OnEnterCompleted
    | EndCallPendingChanged
    | InputRequested
    | ActorsStarted
    | Interrupted
    | Closing
)


class Speculator(Actor[AcceptedMessage]):
    """Owns the conversation, and decides when to start, drop and commit its one draft."""

    def __init__(self, dispatcher: Dispatcher, dependencies: ActorDependencies, agent: AgentConfig) -> None:
        super().__init__(dispatcher)
        self._agent = agent
        self._conversation = Conversation()
        self._tool_steps = ToolStepCounter()
        self._generator = DraftGenerator(
            self,
            models=dependencies.models,
            agent=agent,
            conversation=self._conversation,
            tool_steps=self._tool_steps,
        )
        self._on_enter_gate = OnEnterGate()
        self._gates = Gates()
        self._epoch = 0
        self._ledger_version = 0
        self._draft: Draft | None = None
        self._draft_count = 0
        self._turn_draft_count = 0
        self._verbatim_config_number = 0
        """The configuration that last spoke verbatim text, such as a confirmation prompt."""
        self._interrupted_reply_id = ""
        """The last reply that was dropped during playout. Its tool calls may still arrive."""
        self._published_state: StateChanged | None = StateChanged()
        self._is_closed = False

    def receive(self, message: AcceptedMessage) -> None:
        """Record `message`, and drop the draft if `message` invalidates it."""
        if isinstance(message, DraftMessage):
            self._on_draft_message(message)
            return
        conversation = self._conversation
        match message:
            case CallerWords():
                self._on_turn_changed(message)
            case Gates():
                self._gates = message
            case PlayoutOffered(utterance_id):
                if self._draft and self._draft.id == utterance_id:
                    self._send_commit_query(self._draft)
            case CallChanged():
                self._on_tool_call_changed(message)
            case SpeechStarted():
                self._on_speech_started(message)
            case SpeechEnded():
                self._on_speech_ended(message)
            case Interrupted(epoch):
                conversation.apply_entry(message)
                self._epoch = epoch
                self._tool_steps.reset()
                self._drop_draft("interrupted")
            case ReplyTruncated():
                conversation.apply_entry(message)
                self._drop_draft("stale")
            case TurnAmended(turn_id):
                conversation.apply_entry(message)
                if turn_id != conversation.turn_id:  # The draft's request omitted text that is now final.
                    self._drop_uncommitted_draft("new words")
            case Acknowledged() | InputRequested() | AgentChanged():
                conversation.apply_entry(message)
            case Say(utterance_id, text):
                conversation.queued_messages[utterance_id] = AgentMessage("say", text)
                self._drop_uncommitted_draft("superseded")
            case ReplyRequested():
                conversation.apply_entry(message)
                if not message.continues_tool_loop:
                    self._tool_steps.reset()
                self._drop_uncommitted_draft("superseded")
            case AgentConfigChanged():
                self._on_agent_changed(message)
            case OnEnterCompleted(config_number):
                if config_number == self._on_enter_gate.config_number:
                    self._on_enter_gate = OnEnterGate()
            case EndCallPendingChanged():  # The `on_enter` hook may be waiting for the session to end.
                self._on_enter_gate = OnEnterGate()
            case ActorsStarted():
                self._restore_state(message)
            case Closing():
                self._is_closed = True
                self._drop_draft("closing")
            case _:
                assert_never(message)

    def advance(self) -> None:
        """Start a draft if a reply is due, commit tool calls that are due, and publish the agent's state."""
        if self._is_closed:
            return
        conversation = self._conversation
        now_ms = self.now()
        orphan_deadline_ms = conversation.schedule_orphaned_reports(now_ms)
        has_speech = bool(conversation.playing_messages or conversation.queued_messages)
        on_enter_deadline_ms = self._on_enter_gate.update_deadline(now_ms, has_speech=has_speech)
        is_awaiting_on_enter = now_ms < on_enter_deadline_ms
        if self._draft is None:
            if not is_awaiting_on_enter and self._should_start_draft():
                self._start_draft()
            elif self._generator.needs_prewarm:
                self._generator.prewarm_prompt_cache()
        draft = self._draft
        if draft and draft.tool_calls and self._are_tool_calls_due(draft):
            self._send_commit_query(draft)
        self.schedule_timer(conversation.report_retry_at_ms, on_enter_deadline_ms, orphan_deadline_ms)
        state = conversation.get_agent_state(is_drafting=draft is not None or is_awaiting_on_enter)
        if state != self._published_state:
            self._published_state = state
            self.send(state)

    # Message handlers

    def _on_draft_message(self, message: DraftMessage) -> None:
        if isinstance(message, SpeculativeReadsCompleted):
            self._generator.last_reads.record_results(message)
        draft = self._draft
        if not (draft and draft.accept_message(message)):
            if isinstance(message, GenerationEnded) and message.draft_id == self._interrupted_reply_id:
                self._on_late_tool_calls(message.tool_calls)
        elif isinstance(message, CommitGranted):
            self._on_commit_granted(draft, message)
        elif isinstance(message, CommitStale):
            if draft.is_playing and draft.allows_tool_calls:
                self._conversation.needs_reply = True
            self._drop_draft("stale")
        else:
            self._generator.handle_message(draft, message)
            if draft.state is DraftState.PLAYING_COMPLETE and not draft.tool_calls:
                self._draft = None

    def _on_late_tool_calls(self, tool_calls: Sequence[ToolCall]) -> None:
        if tool_calls:
            self._drop_uncommitted_draft("stale")  # The next request must show these tool calls.
            self._record_dropped_tool_calls(self._generator.assign_tool_call_ids(tool_calls))

    def _on_turn_changed(self, transcript: CallerWords) -> None:
        if transcript.turn != self._conversation.turn_id:
            self._turn_draft_count = 0
        self._conversation.set_pending_turn(transcript)
        if self._draft and self._draft.user_words != normalize_words(transcript.text):
            self._drop_draft("new words")

    def _on_tool_call_changed(self, change: CallChanged) -> None:
        self._ledger_version = change.version
        is_new_result = self._conversation.history.update_record(change.record)
        if is_new_result:
            self._conversation.handoff_report.record_result(change.record)
            # The LLM may now repeat a tool call that was refused while this one ran.
            self._tool_steps.consecutive_refusal_count = 0
            for utterance_id, agent_message in self._conversation.playing_messages.items():
                if change.record.call.id in agent_message.uncertain_tool_call_ids:
                    self.send(StopAfterSentence(utterance_id))
        if self._draft and self._draft.ledger_version != change.version:
            self._drop_uncommitted_draft("stale")  # The ToolExecutor would reject its commit.

    def _on_speech_started(self, started: SpeechStarted) -> None:
        self._conversation.apply_entry(started)
        if started.kind != "reply":
            self._commit_turn()
        if started.kind == "say":
            self._generator.needs_prewarm = True

    def _on_speech_ended(self, ended: SpeechEnded) -> None:
        self._conversation.apply_entry(ended, self.now())
        if ended.ending == "finished":  # The draft is kept, since its tool calls may still arrive.
            if ended.utterance == self._tool_steps.final_reply_id:
                self._tool_steps.reset()
        elif self._draft and self._draft.id == ended.utterance:
            self._drop_draft("superseded")
        elif ended.ending == "failed" and self._conversation.report_retry_at_ms > self.now():
            self._drop_uncommitted_draft("stale")  # It lacks the results that must be reported again.

    def _on_agent_changed(self, change: AgentConfigChanged) -> None:
        agent = change.config
        self._agent = agent
        self._generator.set_agent(agent)
        self._tool_steps.record_agent_change()
        if change.is_on_enter_running:
            self._on_enter_gate = OnEnterGate(
                config_number=agent.number, timeout_ms=agent.settings.prepare_ms
            )
        else:
            self._on_enter_gate = OnEnterGate()
        self._drop_uncommitted_draft("stale")

    def _restore_state(self, started: ActorsStarted) -> None:
        for entry in started.entries:
            self._conversation.apply_entry(entry)
        self._epoch = started.epoch
        self._ledger_version = started.ledger_version
        self._draft_count = started.draft_count
        if started.is_after_crash:
            self._published_state = None

    # Starting and dropping drafts

    def _should_start_draft(self) -> bool:
        conversation = self._conversation
        turn = conversation.pending_turn
        if turn is None:
            is_backoff_over = self.now() >= conversation.report_retry_at_ms
            return conversation.needs_reply or (is_backoff_over and conversation.is_reply_due)
        may_speculate = self._turn_draft_count < self._agent.settings.max_drafts
        return turn.stage == "ended" or (turn.stage == "paused" and may_speculate)

    def _start_draft(self) -> None:
        history = self._conversation.history
        self._draft_count += 1
        self._turn_draft_count += 1
        verbatim_batches = self._conversation.get_next_verbatim_batches()
        verbatim_texts: dict[str, str] = {}
        for batch in verbatim_batches:
            verbatim_texts.update(batch.pending_verbatim_texts)
        reported_batches = verbatim_batches or [
            batch for batch in history.get_batches(*UNREPORTED_STATUSES) if not batch.has_pending_prompt
        ]
        draft = Draft(
            id=f"reply-{self._draft_count}",
            epoch=self._epoch,
            ledger_version=self._ledger_version,
            config_number=self._agent.number,
            user_words=normalize_words(self._conversation.turn_text),
            reported_batches=reported_batches,
            uncertain_tool_call_ids=frozenset() if verbatim_batches else history.get_uncertain_ids(),
            verbatim_tool_call_ids=tuple(verbatim_texts),
        )
        self._draft = draft
        self.send(DraftStarted(draft.id))
        if verbatim_batches:
            self._generator.append_text(draft, join_words(verbatim_texts.values()))
            self._generator.end_generation(draft)
        elif confirmed_tool_calls := self._get_confirmed_tool_calls():
            self._generator.end_generation(draft, confirmed_tool_calls)
        else:
            self._generator.start_generation(draft)

    def _get_confirmed_tool_calls(self) -> tuple[ToolCall, ...]:
        """Return the tool calls that a plain yes confirms, so that no LLM request is needed.

        The ToolExecutor still decides whether the confirmation is valid.
        """
        conversation = self._conversation
        if self._tool_steps.has_steps or any(conversation.reply_instructions):
            return ()
        if self._verbatim_config_number != self._agent.number:
            return ()
        tool_calls = conversation.history.get_unconfirmed_tool_calls()
        if tool_calls and is_plain_yes(conversation.turn_text, self._agent.settings.language):
            return tool_calls
        return ()

    def _drop_uncommitted_draft(self, reason: DropReason) -> None:
        if self._draft and not self._draft.is_playing:
            self._drop_draft(reason)

    def _drop_draft(self, reason: DropReason) -> None:
        draft = self._draft
        if draft is None:
            return
        self._draft = None
        draft.cancel_tasks()
        if not draft.is_playing:
            self.send(CancelUtterance(draft.id))
            self.send(
                DraftDropped(reason, requests=draft.request_count, characters=len(draft.text), draft=draft.id)
            )
        elif draft.tool_calls:
            self._record_dropped_tool_calls(draft.tool_calls)
        else:
            self._interrupted_reply_id = draft.id

    def _record_dropped_tool_calls(self, tool_calls: Sequence[ToolCall]) -> None:
        """The preamble of `tool_calls` has played, so the history must show that they did not run."""
        reason = describe_drop(REPLY_OUTDATED)
        records = tuple(
            ToolCallRecord(tool_call, "dropped", reason, verbatim_text="") for tool_call in tool_calls
        )
        self._record_entry(ToolCallsAdmitted(records))
        for record in records:
            self.send(CallChanged(record, self._ledger_version))

    # Committing

    def _are_tool_calls_due(self, draft: Draft) -> bool:
        if draft.has_text:
            return draft.is_playing  # Until then, the tool calls wait for the playout of their preamble.
        if self._generator.are_speculative_reads(draft.tool_calls):
            is_turn_committed = self._conversation.pending_turn is None
            return are_reads_due(draft, self._gates, is_turn_committed=is_turn_committed)
        return are_writes_due(self._gates)

    def _send_commit_query(self, draft: Draft) -> None:
        evicted_tool_call_ids = self._generator.context_window.evicted_tool_call_ids
        self.send(build_commit_query(draft, self._conversation, evicted_tool_call_ids))

    def _on_commit_granted(self, draft: Draft, grant: CommitGranted) -> None:
        self._ledger_version = grant.ledger_version
        draft.ledger_version = grant.ledger_version
        if not draft.is_playing:
            self._commit_draft(draft)
        if draft.tool_calls:
            self._record_entry(ToolCallsAdmitted(grant.admitted_records))
            self._tool_steps.record_step(grant.admitted_records)
        if not draft.is_generating:
            self._draft = None

    def _commit_draft(self, draft: Draft) -> None:
        self._commit_turn()
        self._generator.last_reads.clear()
        draft.cancel_prefetch()
        self._record_entry(build_commit_entry(draft))
        self._tool_steps.record_read_steps(len(draft.read_batches))
        if draft.verbatim_tool_call_ids:
            self._generator.needs_prewarm = True
            self._verbatim_config_number = draft.config_number
        if draft.has_text:
            draft.process_event(DraftEvent.PLAYOUT_STARTED)
            reply = self._conversation.playing_messages[draft.id]
            reply.text = draft.text
            reply.uncertain_tool_call_ids = draft.uncertain_tool_call_ids
            self.send(StartPlayout(draft.id))

    def _commit_turn(self) -> None:
        if turn := self._conversation.pending_turn:
            self._record_entry(TurnCommitted(turn.turn, turn.text, turn.final_text))

    def _record_entry(self, entry: JournalEntry) -> None:
        """Apply `entry` to the conversation and send it, so that it reaches the journal."""
        self._conversation.apply_entry(entry)
        self.send(entry)
