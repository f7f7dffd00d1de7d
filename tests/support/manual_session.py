"""Helpers for tests that drive a session manually, with fake providers."""

import functools
from contextlib import asynccontextmanager

from cueline import Agent, Session, ToolCall
from cueline.providers.energy import EnergyVAD
from cueline.simulator import run_virtual
from cueline.simulator.fakes import (
    FakeLLM,
    FakeTransport,
    FakeTTS,
)


class WorkToolLLM(FakeLLM):
    """Calls the tool `work` after a user message if the request has tools, and otherwise replies."""

    def get_response(self, request):
        if request.tools and request.messages[-1].role == "user":
            return ToolCall("work")
        return "All done."


@asynccontextmanager
async def open_session(agent=None, transport=None, **options):
    """Yield a running session and its `FakeTransport`. `options` override the arguments of `Session`."""
    transport = transport or FakeTransport()
    default_options = {"stt": transport.stt, "llm": WorkToolLLM(), "tts": FakeTTS(), "vad": EnergyVAD()}
    async with Session(agent or Agent(), transport, **default_options | options) as session:
        yield session, transport


async def run_text_turn(session, text="Do it."):
    """Send `text` as the user's turn, and wait until the session is idle."""
    session.send_text(text)
    await session.wait_idle()


def use_virtual_time(test):
    """Decorate an async test, which may take fixtures, so that it runs on virtual time."""

    @functools.wraps(test)
    def run_test(*args, **kwargs):
        return run_virtual(test(*args, **kwargs))

    return run_test


def collect_events(session, event_type):
    """Return a list to which every later event of `event_type` is appended."""
    collected_events = []

    def record_event(event):
        if isinstance(event, event_type):
            collected_events.append(event)

    session.watch(record_event)
    return collected_events
