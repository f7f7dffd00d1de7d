"""The base classes of all messages, and the timer messages."""

import msgspec


class Message(msgspec.Struct, frozen=True, tag=True, gc=False):
    """An immutable struct, tagged with its class name. It cannot form a cycle, so the GC skips it."""


class Value(msgspec.Struct, frozen=True, gc=False):
    """An immutable, untagged struct that is a field of a message."""


class TimerSet(Message, frozen=True):
    """An actor has rescheduled its timer. This is only recorded in traces, and never delivered."""

    deadline_ms: int | None
    """The new deadline in milliseconds, or None if the timer was cancelled."""


class TimerFired(Message, frozen=True):
    """An actor's timer has fired."""

    actor_name: str
    deadline_ms: int | None
