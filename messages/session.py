"""Messages about the session's lifecycle, its state and interruptions."""

from typing import Literal

from cueline.messages.base import Message

AgentState = Literal["idle", "listening", "thinking", "working", "speaking"]
InputStatus = Literal["settled", "due", "lost"]
"""Whether the caller's speech has its final transcript, still awaits it, or has timed out without it."""
CloseReason = Literal["hang-up", "application", "idle", "transferred", "superseded", "error"]


class Interrupted(Message, frozen=True):
    """The broadcast that opens a new epoch. Each actor drops the work that it has queued.

    Every new turn causes one, even if the agent is silent.
    """

    epoch: int
    cause: Literal["caller", "correction", "application"]


class InterruptRequested(Message, frozen=True):
    """Asks the TurnDetector to broadcast an `Interrupted` with the cause `application`."""


class Gates(Message, frozen=True):
    """What the user's speech and its transcript currently allow."""

    allows_speech: bool = True
    """An utterance may start."""
    allows_playback: bool = True
    """An utterance that has started may continue."""
    allows_writes: bool = True
    """A write may start."""
    allows_replies: bool = True
    """A reply may start, if `allows_speech` is true too. It is false while the turn's final is still due."""
    input_status: InputStatus = "settled"


class StateChanged(Message, frozen=True):
    """The agent's state has changed. `working` means that it is waiting for a tool."""

    state: AgentState = "idle"
    tools_running: bool = False


class ErrorOccurred(Message, frozen=True):
    """`source` has failed, after any retries. `message` is for the application, never for the caller."""

    source: Literal[
        "stt", "llm", "tts", "turn model", "hook", "tool", "transport", "journal", "trace", "runtime"
    ]
    message: str


class LoopBlocked(Message, frozen=True):
    """The tool or hook `culprit` blocked the event loop, and every session on it, for `duration_ms`."""

    culprit: str
    duration_ms: int


class Resumed(Message, frozen=True):
    """The call continues from its journal: in this session after a `crash`, or after an earlier `session`."""

    after: Literal["crash", "session"]


class EndCallPendingChanged(Message, frozen=True):
    """`is_pending` is true while a request to hang up or transfer is active."""

    is_pending: bool


class TransportDisconnected(Message, frozen=True):
    """The transport's input has ended."""


class Closing(Message, frozen=True):
    """The broadcast that ends the session. Only started writes continue, until the deadline `deadline_ms`."""

    deadline_ms: int


class ToolCallsDrained(Message, frozen=True):
    """Sent after `Closing`, once every tool call has its result."""


class Closed(Message, frozen=True):
    """The last event of a session."""

    reason: CloseReason
