"""The Speculator's state: the history, the messages that are about to enter it, and what needs a reply.

Durable state changes only through `apply_entry`, so a session's journal reproduces the conversation.
"""

from collections.abc import Iterable, Sequence
from typing import Self, assert_never

from cueline.actors.replies.chat_context import CORRECTION_INSTRUCTION
from cueline.actors.replies.handoff_report import HandoffReport
from cueline.actors.replies.history import (
    AgentMessage,
    History,
    HistoryEntry,
    ToolCallBatch,
    UserMessage,
    insert_before_unreported,
)
from cueline.actors.text import join_words
from cueline.messages import journal
from cueline.messages.agent import AgentChanged
from cueline.messages.journal import ActorsRestarted, SessionOpened
from cueline.messages.replies import ReplyCommitted, ReplyRequested, ToolCallsAdmitted
from cueline.messages.session import AgentState, Interrupted, StateChanged
from cueline.messages.speech import ReplyTruncated, SentencePlayed, SpeechEnded, SpeechStarted
from cueline.messages.tool_input import InputRequested
from cueline.messages.tools import CallChanged, ToolIntentDeclared
from cueline.messages.turns import (
    Acknowledged,
    CallerWords,
    TurnAmended,
    TurnCommitted,
    UncommittedTranscriptSaved,
)

_REPORT_RETRY_DELAYS_MS = (1000, 2000, 4000, 8000, 16_000)
_ORPHANED_REPORT_DELAY_MS = 2000


class Conversation:
    """The history of one session, with the turn and the utterances that are still in progress."""

    def __init__(self) -> None:
        self.history = History()
        self.handoff_report = HandoffReport(self.history)
        self.pending_turn: CallerWords | None = None
        """The caller's transcript, until it is committed."""
        self.turn_id = 0
        self.turn_text = ""
        """The transcript of the latest turn, committed or not."""
        self.needs_reply = False
        """Whether a committed turn or a requested reply has not been answered."""
        self.reply_instructions: list[str] = []
        self.queued_messages: dict[str, AgentMessage] = {}
        """The `say()` utterances that have not started, by utterance ID."""
        self.playing_messages: dict[str, AgentMessage] = {}
        """The utterances that have started and not ended, by utterance ID."""
        self.report_retry_at_ms = 0
        """When to retry the report of a tool result after a provider failure."""
        self._failed_report_count = 0
        self._orphan_deadline_ms: int | None = None
        self._open_turn_messages: list[UserMessage] = []
        """The message of the uncommitted turn, followed by the backchannels that came after it."""
        self._is_open_turn_in_history = False

    @classmethod
    def from_entries(cls, entries: Iterable[journal.JournalEntry]) -> Self:
        """Return the conversation that the journal `entries` describe."""
        conversation = cls()
        for entry in entries:
            conversation.apply_entry(entry)
        return conversation

    def apply_entry(self, entry: journal.JournalEntry, now_ms: int = 0) -> None:
        """Update the conversation with one journal entry. `now_ms` only schedules report retries."""
        match entry:
            case CallChanged(record):
                is_new_result = self.history.update_record(record)
                if is_new_result:
                    self.handoff_report.record_result(record)
                if is_new_result and record.state == "done":
                    self._failed_report_count = 0  # Each result gets its own retries.
            case SentencePlayed(words):
                if self.playing_messages:
                    latest_message = next(reversed(self.playing_messages.values()))
                    latest_message.played_sentences.append(join_words(words))
            case AgentChanged():
                self.handoff_report.record_handoff()
            case SpeechStarted(utterance_id):
                self.handoff_report.record_speech(utterance_id)
                self._on_speech_started(entry)
            case SpeechEnded(utterance_id):
                self.handoff_report.record_speech(utterance_id)
                self._on_speech_ended(entry, now_ms)
            case Interrupted():
                self._on_interrupted(entry)
            case TurnCommitted() | UncommittedTranscriptSaved():
                self._on_turn_committed(entry)
            case ReplyCommitted():
                self._on_reply_committed(entry)
            case ToolCallsAdmitted(records):
                if records:
                    self.history.add_batch(ToolCallBatch.from_records(records))
                else:
                    self.needs_reply = True
            case ReplyTruncated(utterance_id, text):
                self._truncate_reply(self.playing_messages[utterance_id], text)
            case TurnAmended():
                self._on_turn_amended(entry)
            case Acknowledged(text):
                if self._open_turn_messages:
                    self._open_turn_messages.append(UserMessage(text))
                else:
                    self.history.add_before_unreported(UserMessage(text))
            case ReplyRequested(instructions):
                self.needs_reply = True
                self.reply_instructions.append(instructions)
                self._failed_report_count = 0
            case SessionOpened(initial_history):
                self.history.add_initial_messages(initial_history)
                self.history.hide_interim_transcript()
                self._abort_playout()
            case ActorsRestarted():
                self._abort_playout()
            case ToolIntentDeclared() | journal.PrivateInputRequested() | journal.AgentUpdated():
                pass
            case InputRequested(_, kind, tool_call_id):
                if kind == "confirmation":
                    self.history.repeat_prompt(tool_call_id)
            case _:
                if not isinstance(entry, journal.ControlEntry):
                    assert_never(entry)

    def set_pending_turn(self, transcript: CallerWords) -> None:
        """Record the latest transcript of the uncommitted turn."""
        self.pending_turn = transcript
        self.turn_id = transcript.turn
        self.turn_text = transcript.text

    @property
    def is_reply_due(self) -> bool:
        """Whether a turn, a requested reply or a tool result is waiting for a reply."""
        return self.pending_turn is not None or self.needs_reply or bool(self.history.get_batches("due"))

    def schedule_orphaned_reports(self, now_ms: int) -> int | None:
        """Make orphaned batches due if no other reply has reported them in time.

        Return the deadline, or None if no batch is orphaned.
        """
        orphaned_batches = [batch for batch in self.history.open_batches if batch.is_orphaned]
        if not orphaned_batches:
            self._orphan_deadline_ms = None
        elif self._orphan_deadline_ms is None:
            self._orphan_deadline_ms = now_ms + _ORPHANED_REPORT_DELAY_MS
        elif now_ms >= self._orphan_deadline_ms:
            self._orphan_deadline_ms = None
            self.history.set_status(orphaned_batches, "due")
        return self._orphan_deadline_ms

    def get_next_verbatim_batches(self) -> list[ToolCallBatch]:
        """Return the batches whose verbatim text is spoken next.

        Verbatim text precedes the LLM's reply. A confirmation prompt comes last, so that a yes answers it.
        """
        batches = self.history.get_batches("due")
        batches_without_prompt = [batch for batch in batches if not batch.has_pending_prompt]
        if batches_without_prompt or self.needs_reply:
            batches = batches_without_prompt
        return [batch for batch in batches if batch.pending_verbatim_texts]

    def get_agent_state(self, *, is_drafting: bool) -> StateChanged:
        """Return the agent's state as the application sees it."""
        has_running_tools = any(batch.has_active_tool for batch in self.history.get_batches("running"))
        state: AgentState
        if self.playing_messages:
            state = "speaking"
        elif self.pending_turn and self.pending_turn.stage != "ended":
            state = "listening"
        elif is_drafting or self.queued_messages or self.is_reply_due:
            state = "thinking"
        elif has_running_tools:
            state = "working"
        else:
            state = "idle"
        return StateChanged(state, has_running_tools)

    def get_request_entries(
        self, start_index: int, read_batches: Sequence[ToolCallBatch]
    ) -> list[HistoryEntry]:
        """Return the history from `start_index`, with queued speech, the pending turn and `read_batches`."""
        entries = self.history.entries[start_index:]
        for agent_message in self.queued_messages.values():
            insert_before_unreported(entries, agent_message)
        if self.pending_turn:
            entries.append(UserMessage(self.pending_turn.text))
        return [*entries, *read_batches]

    def get_instructions(self, reported_batches: Sequence[ToolCallBatch]) -> list[str]:
        """Return the instructions for the next reply, including those of the tools that it reports."""
        records = (record for batch in reported_batches for record in batch.records.values())
        return [*self.reply_instructions, *(record.reply_instructions for record in records)]

    def _open_turn(self) -> UserMessage:
        """Return the message of the uncommitted turn, which is created if there is none."""
        if not self._open_turn_messages:
            self._open_turn_messages.append(UserMessage(""))
        return self._open_turn_messages[0]

    def _add_open_turn_to_history(self) -> None:
        if self._open_turn_messages and not self._is_open_turn_in_history:
            self.history.entries += self._open_turn_messages
            del self._open_turn_messages[1:]
            self._is_open_turn_in_history = True

    def _close_turn(self) -> None:
        self._add_open_turn_to_history()
        self._open_turn_messages = []
        self._is_open_turn_in_history = False

    def _on_interrupted(self, interruption: Interrupted) -> None:
        self.needs_reply = False
        self.reply_instructions = []
        self.report_retry_at_ms = 0
        self._failed_report_count = 0
        self.history.drop_pending_prompts()
        self.handoff_report.record_interruption()
        for agent_message in self.playing_messages.values():
            agent_message.is_interrupted = True
        if interruption.cause == "caller":
            self.history.hide_interim_transcript()
            self._open_turn()

    def _on_turn_committed(self, turn: TurnCommitted | UncommittedTranscriptSaved) -> None:
        user_message = self._open_turn()
        user_message.text = turn.text
        user_message.turn_id = turn.turn
        user_message.final_text = turn.final_text
        self._close_turn()
        self.pending_turn = None
        self.turn_id = turn.turn
        self.turn_text = turn.text
        self.needs_reply = True

    def _on_turn_amended(self, amendment: TurnAmended) -> None:
        self.history.amend_turn(amendment.turn, amendment.text, amendment.final_text)
        if amendment.needs_new_reply:
            self.needs_reply = True
            self.reply_instructions = [CORRECTION_INSTRUCTION]
        if amendment.turn == self.turn_id:
            self.turn_text = amendment.text

    def _on_reply_committed(self, reply: ReplyCommitted) -> None:
        history = self.history
        read_batches = [ToolCallBatch.from_records(records) for records in reply.read_steps]
        for batch in read_batches:
            history.add_batch(batch)
        reported_batches = [*map(history.get_batch, reply.reported_tool_call_ids), *read_batches]
        if reply.verbatim_tool_call_ids:
            reported_batches = history.consume_verbatim_texts(reported_batches)
        else:
            self.needs_reply = False
            if reply.has_text:
                self.reply_instructions = []
        if reply.has_text:
            agent_message = AgentMessage(
                "reply",
                reported_batches=reported_batches,
                verbatim_tool_call_ids=reply.verbatim_tool_call_ids,
            )
            self.playing_messages[reply.draft_id] = agent_message
            history.entries.append(agent_message)
            history.set_status(reported_batches, "reporting")
        else:
            history.set_status([batch for batch in reported_batches if batch.status == "due"], "deferred")

    def _on_speech_started(self, started: SpeechStarted) -> None:
        if started.kind == "reply":  # A reply enters the history when it is committed.
            return
        # A `say()` or a filler commits the open turn as it starts, and follows that turn in the history.
        self._add_open_turn_to_history()
        agent_message = self.queued_messages.pop(started.utterance, AgentMessage(started.kind))
        self.playing_messages[started.utterance] = agent_message
        self.history.add_before_unreported(agent_message)

    def _on_speech_ended(self, ended: SpeechEnded, now_ms: int) -> None:
        self.queued_messages.pop(ended.utterance, None)
        agent_message = self.playing_messages.pop(ended.utterance, None)
        if agent_message is None:
            return
        agent_message.text = ended.heard
        agent_message.has_ended = True
        batches = agent_message.reporting_batches
        may_retry = self._failed_report_count < len(_REPORT_RETRY_DELAYS_MS)
        if batches and ended.ending == "failed" and may_retry:
            self.report_retry_at_ms = now_ms + _REPORT_RETRY_DELAYS_MS[self._failed_report_count]
            self._failed_report_count += 1
            self._requeue_reports(agent_message)
        elif batches and ended.ending == "finished":
            self._failed_report_count = 0
            self.history.set_status(batches, "reported")
        else:
            self.history.set_status(batches, "interrupted")

    def _truncate_reply(self, reply: AgentMessage, text: str) -> None:
        self.history.set_status(reply.reporting_batches, "truncated")
        reply.text = text
        reply.reported_batches = []
        reply.uncertain_tool_call_ids = frozenset()
        self.needs_reply = True

    def _requeue_reports(self, reply: AgentMessage) -> None:
        for batch in self.history.open_batches:
            batch.consumed_verbatim_ids.difference_update(reply.verbatim_tool_call_ids)
        self.history.set_status(reply.reporting_batches, "due")

    def _abort_playout(self) -> None:
        """End the utterances of actors that have stopped. Replies that were not interrupted are redone."""
        self._close_turn()
        self.report_retry_at_ms = 0
        for utterance_id, agent_message in list(self.playing_messages.items()):
            played_text = join_words(agent_message.played_sentences)
            if agent_message.kind == "reply" and not agent_message.is_interrupted:
                if agent_message.verbatim_tool_call_ids:
                    self._requeue_reports(agent_message)
                elif played_text:
                    self._truncate_reply(agent_message, played_text)
                else:
                    self._requeue_reports(agent_message)
                    self.needs_reply = True
            ended = SpeechEnded(utterance_id, agent_message.kind, heard=played_text, ending="cut")
            self._on_speech_ended(ended, now_ms=0)
