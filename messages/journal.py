"""The journal's entry types, and the message that starts the actors from a journal.

Applications store these entries, so a change to one requires a new format version.
"""

from typing import Literal

from cueline.messages.agent import AgentChanged, AgentConfig, AgentStackState, HandoffRequested
from cueline.messages.base import Message, Value
from cueline.messages.chat import ChatMessage
from cueline.messages.end_call import EndCallAttemptEnded, EndCallRequested, EndCallStateChanged
from cueline.messages.replies import ReplyCommitted, ReplyRequested, ToolCallsAdmitted
from cueline.messages.session import Interrupted
from cueline.messages.speech import ReplyTruncated, SentencePlayed, SpeechEnded, SpeechStarted
from cueline.messages.tool_input import InputProgressed, InputRequested, InputResolved
from cueline.messages.tools import CallChanged, ToolEnded, ToolIntentDeclared
from cueline.messages.turns import (
    Acknowledged,
    TranscriptSnapshot,
    TurnAmended,
    TurnCommitted,
    UncommittedTranscriptSaved,
)


class SessionOpened(Message, frozen=True):
    """A session has opened the journal. Only the first session of a call id stores the initial `history`."""

    history: tuple[ChatMessage, ...] = ()


class ActorsRestarted(Message, frozen=True):
    """The session's actors have been replaced."""


class PrivateInputRequested(Message, frozen=True):
    """A tool has asked for private DTMF input, so later input is private by default. Since format 2."""


class ToolReference(Value, frozen=True):
    """Where a later session finds a tool again."""

    name: str
    source: Literal["agent", "instance", "module", "unknown"]
    """`agent`: the agent declares it. `instance` and `module`: it is the `attribute` of `owner`."""
    owner: str = ""
    """The name of a module, or of a declared tool that is a method of the instance."""
    attribute: str = ""


class AgentUpdated(Message, frozen=True):
    """`Session.update` has changed an agent. A field that is None is unchanged. Since format 2."""

    agent_key: str
    instructions: str | None = None
    tools: tuple[ToolReference, ...] | None = None
    is_revocation: bool = False
    """If true, tools that are not in `tools` are removed and none is added."""


ControlEntry = EndCallRequested | EndCallStateChanged | EndCallAttemptEnded | InputProgressed | InputResolved
"""Entries that only the ToolExecutor reads back. Since format 2."""

JournalEntry = (
    SessionOpened
    | ControlEntry
    | InputRequested
    | ActorsRestarted
    | AgentUpdated
    | PrivateInputRequested
    | AgentChanged
    | TurnCommitted
    | UncommittedTranscriptSaved
    | TurnAmended
    | Acknowledged
    | Interrupted
    | ReplyRequested
    | ReplyCommitted
    | ToolCallsAdmitted
    | ToolIntentDeclared
    | CallChanged
    | SpeechStarted
    | SentencePlayed
    | ReplyTruncated
    | SpeechEnded
)


class ToolTaskSnapshot(Value, frozen=True):
    """A snapshot of the task of a write that this session has started."""

    execution_id: int
    started_at_ms: int
    is_awaiting_input: bool
    ended: ToolEnded | None


class ActorsStarted(Message, frozen=True):
    """The first message that the actors receive: in a new session, after a resume and after a crash."""

    config: AgentConfig
    entries: tuple[JournalEntry, ...]
    actor_names: tuple[str, ...]
    is_journal_durable: bool
    write_tasks: dict[str, ToolTaskSnapshot]
    """By tool call id."""
    abandoned_execution_ids: tuple[int, ...]
    """The execution ids of the reads that a crash cancelled."""
    transcript_snapshot: TranscriptSnapshot
    execution_count: int
    draft_count: int
    """The counts of tool executions and of drafts so far, so that no id is used twice."""
    agent_stack: AgentStackState | None = None
    """None only in a trace of format 1, which has the agent stack's decisions as inputs."""
    pending_handoffs: tuple[HandoffRequested, ...] = ()
    """The application's requests that `agent_stack` does not reflect yet."""
    recent_say_ids: tuple[str, ...] = ()
    """The last `Say` messages before a crash, so that a step that is redone does not repeat one."""
    is_closing: bool = False
    """True if the crash came after `Closing`, which is sent again next."""
    is_on_enter_running: bool = False
    """True if the active agent's `on_enter` hook started before a crash and has not returned."""

    @property
    def is_after_crash(self) -> bool:
        """True if these actors replace ones that crashed."""
        return isinstance(self.entries[-1], ActorsRestarted)

    @property
    def epoch(self) -> int:
        """The epoch of the last interruption, or 0."""
        epochs = (entry.epoch for entry in reversed(self.entries) if isinstance(entry, Interrupted))
        return next(epochs, 0)

    @property
    def ledger_version(self) -> int:
        """The latest ledger version, or 0."""
        return max((entry.version for entry in self.entries if isinstance(entry, CallChanged)), default=0)

    @property
    def last_turn_id(self) -> int:
        """The id of the last turn that entered the history, or 0."""
        turn_ids = (
            entry.turn
            for entry in self.entries
            if isinstance(entry, TurnCommitted | UncommittedTranscriptSaved)
        )
        return max(turn_ids, default=0)

    @property
    def session_entries(self) -> tuple[JournalEntry, ...]:
        """The entries since this session opened the journal."""
        indexes = (index for index, entry in enumerate(self.entries) if isinstance(entry, SessionOpened))
        return self.entries[max(indexes, default=0) :]
