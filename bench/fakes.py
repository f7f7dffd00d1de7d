"""Configures the shared fakes to use almost no CPU or memory, so that a benchmark measures Cueline only."""

from typing import Any

from cueline import Agent, Request, Session
from cueline.messages.audio import INPUT_SAMPLE_RATE
from cueline.providers.energy import EnergyVAD
from cueline.simulator.fakes import FakeLLM, FakeTransport, FakeTTS, build_tool_call
from cueline.simulator.fakes.providers import Response

_WORD_DURATION_MS = 200


class SlotBookingLLM(FakeLLM):
    """Calls the tool `book` for "book SLOT." and `check` for "check SLOT.", even as a duplicate."""

    def get_response(self, request: Request) -> Response:
        """Return a tool call if the last message is one of the two commands, and otherwise a fixed reply."""
        last_message = next(
            (message for message in reversed(request.messages) if message.role != "system"), None
        )
        if request.may_call and last_message and last_message.role == "user":
            command, _, slot = last_message.content.rstrip(".").partition(" ")
            if command in ("book", "check"):
                return build_tool_call(command, slot=slot)
        return ["That ", "is ", "all ", "in ", "order. ", "What ", "else?"]


def create_tts(*, character_duration_ms: int) -> FakeTTS:
    """Return a TTS that stores nothing and needs no resampling."""
    return FakeTTS(
        character_duration_ms=character_duration_ms, sample_rate=INPUT_SAMPLE_RATE, record_texts=False
    )


def create_session(
    agent: Agent, llm: SlotBookingLLM, tts: FakeTTS, **options: Any
) -> tuple[Session, FakeTransport]:
    """Return a session that has not started, and its transport. `options` are passed to `Session`."""
    transport = FakeTransport(word_duration_ms=_WORD_DURATION_MS, record_playout=False)
    session = Session(agent, transport, stt=transport.stt, llm=llm, tts=tts, vad=EnergyVAD(), **options)
    return session, transport
