"""A clinic agent with one slow write, an in-memory journal, and fault injection for a running session."""

import asyncio
import json

from cueline import Agent, ToolContext, events, tool
from cueline.messages.tools import ToolIntentDeclared

BOOKING_SECONDS = 2


class Clinic:
    """An agent whose `book` tool records the idempotency keys that it starts with and the days it books."""

    def __init__(self):
        self.idempotency_keys = []
        self.booked_days = []
        self.agent = Agent(greeting="Hello.", tools=[self.book])

    @tool
    async def book(self, ctx: ToolContext, day: str) -> str:
        self.idempotency_keys.append(ctx.idempotency_key)
        await asyncio.sleep(BOOKING_SECONDS)
        self.booked_days.append(day)
        return f"Booked {day}."


class MemoryJournal:
    """A journal in a list.

    Set `intent_delay_seconds` to delay each append of a tool intent, and `error` to fail every append.
    """

    def __init__(self, rows=()):
        self.rows = list(rows)
        self.intent_delay_seconds = 0
        self.error = None

    async def read(self, call_id, start=0):
        return self.rows[start:]

    async def append(self, call_id, entries):
        intent_tag = json.dumps(ToolIntentDeclared.__name__).encode()
        if any(intent_tag in entry for entry in entries):
            await asyncio.sleep(self.intent_delay_seconds)
        if self.error:
            raise self.error
        self.rows += entries
        return len(self.rows)

    def take_snapshot(self):
        """Return a copy with the rows that would survive if the process were killed now."""
        return MemoryJournal(self.rows)

    def get_entries(self, tag):
        """Return the decoded entries whose tag is `tag`."""
        decoded_entries = [json.loads(row)["entry"] for row in self.rows]
        return [entry for entry in decoded_entries if entry["type"] == tag]


async def read_events(session, event_type):
    """Return the events of `event_type`. The session must have closed."""
    return [event async for event in session.events() if isinstance(event, event_type)]


async def read_errors(session):
    """Return the source and message of each `ErrorOccurred`. The session must have closed."""
    return [(error.source, error.message) for error in await read_events(session, events.ErrorOccurred)]


def get_history_tool_outputs(session):
    """Return the content of each tool message in the history."""
    return [message.content for message in session.history if message.role == "tool"]


def inject_crash(session, actor_name, message_type, crash_count=1):
    """Make an actor of a running session raise on its next messages of `message_type`, across restarts."""
    remaining_crash_count = crash_count

    def instrument_actor(actor):
        original_receive = actor.receive

        def receive_or_raise(message):
            nonlocal remaining_crash_count
            if isinstance(message, message_type) and remaining_crash_count > 0:
                remaining_crash_count -= 1
                raise RuntimeError("a bug")
            original_receive(message)

        if type(actor).__name__ == actor_name:
            actor.receive = receive_or_raise

    runtime = session._get_runtime()
    runtime._supervisor._instrument = instrument_actor
    for actor in runtime.dispatcher.actors:
        instrument_actor(actor)
