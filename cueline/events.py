"""The messages that an application receives from `Session.events()`."""

from cueline.messages.agent import AgentChanged
from cueline.messages.replies import DraftDropped, ReplyTimed
from cueline.messages.session import Closed, ErrorOccurred, Interrupted, LoopBlocked, Resumed, StateChanged
from cueline.messages.speech import SpeechEnded, SpeechProgressed, SpeechStarted
from cueline.messages.tools import CallChanged
from cueline.messages.turns import (
    Acknowledged,
    CallerWords,
    InputDiscarded,
    KeyPressed,
    TurnAmended,
    TurnCommitted,
)

__all__ = [
    "Acknowledged",
    "AgentChanged",
    "CallChanged",
    "CallerWords",
    "Closed",
    "DraftDropped",
    "ErrorOccurred",
    "Event",
    "InputDiscarded",
    "Interrupted",
    "KeyPressed",
    "LoopBlocked",
    "ReplyTimed",
    "Resumed",
    "SpeechEnded",
    "SpeechProgressed",
    "SpeechStarted",
    "StateChanged",
    "TurnAmended",
    "TurnCommitted",
]

ActorEvent = (
    CallerWords
    | TurnCommitted
    | TurnAmended
    | Acknowledged
    | InputDiscarded
    | KeyPressed
    | Interrupted
    | AgentChanged
    | DraftDropped
    | CallChanged
    | SpeechStarted
    | SpeechProgressed
    | SpeechEnded
    | StateChanged
    | ErrorOccurred
    | LoopBlocked
    | Resumed
)
"""The events that pass through the session's dispatcher."""
Event = ActorEvent | ReplyTimed | Closed
