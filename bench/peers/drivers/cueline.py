"""Runs Cueline with its default settings, through its public interface."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Self

from bench.mailboxes import DispatcherActorGroup
from bench.peers.harness.providers import INSTRUCTIONS, OPENERS, TOOL_ARGUMENTS
from bench.peers.harness.script import LOOKUP_TOOL, WRITE_TOOL
from bench.peers.harness.session import HarnessSession, RuntimeDriver, SessionControls
from bench.peers.harness.transport import AGENT_SAMPLE_RATE, ends_in_speech
from cueline import (
    Agent,
    Request,
    Session,
    Settings,
    Speech,
    Tool,
    ToolCall,
    ToolContext,
    Transcript,
    Transport,
    tool,
)

_current_harness = ContextVar[HarnessSession]("harness")


@tool(read_only=True)
async def look_up(ctx: ToolContext, request: str) -> str:
    """Look something up."""
    harness: HarnessSession = ctx.userdata
    return await harness.run_tool(LOOKUP_TOOL)


@tool
async def book(ctx: ToolContext, request: str) -> str:
    """Make or change a booking."""
    harness: HarnessSession = ctx.userdata
    return await harness.run_tool(WRITE_TOOL)


class TransportAdapter(Transport):
    """The harness's microphone and speaker as a Cueline transport."""

    def __init__(self, harness: HarnessSession) -> None:
        self._microphone = harness.microphone
        self._speaker = harness.speaker

    def listen(self) -> AsyncIterator[bytes]:
        return self._microphone

    def play(self, speech: Speech) -> None:
        if speech.pcm:
            self._speaker.play(speech.pcm)

    def clear(self) -> None:
        self._speaker.clear()


class VADAdapter:
    """The harness's speech detection as a Cueline VAD."""

    def open(self) -> Self:
        return self

    async def is_speech(self, frame: bytes) -> bool:
        return ends_in_speech(frame)


class STTAdapter:
    """`HarnessSTT` as a Cueline STT."""

    def __init__(self, harness: HarnessSession) -> None:
        self._stt = harness.stt

    def open(self) -> Self:
        return self

    def push(self, frame: bytes, voiced: bool) -> None:
        self._stt.push_frame(frame)

    async def transcripts(self) -> AsyncIterator[Transcript]:
        async for transcript in self._stt.read_transcripts():
            yield Transcript(transcript.text, final=transcript.kind == "final")


class LLMAdapter:
    """`HarnessLLM` as a Cueline LLM."""

    def __init__(self, harness: HarnessSession) -> None:
        self._llm = harness.llm

    async def generate(self, request: Request) -> AsyncIterator[str | ToolCall]:
        user_text = next(
            (message.content for message in reversed(request.messages) if message.role == "user"), ""
        )
        tool_outputs = [message.content for message in request.messages if message.role == "tool"]
        async for token in self._llm.generate(user_text, tool_outputs, allows_tool_calls=request.may_call):
            yield token if isinstance(token, str) else ToolCall(token.name, TOOL_ARGUMENTS)


class TTSAdapter:
    """`HarnessTTS` as a Cueline TTS.

    As in an application, all sessions share one instance, because fixed phrases are cached per TTS object.
    """

    async def synthesize(self, text: str) -> AsyncIterator[Speech]:
        async for pcm in _current_harness.get().tts.synthesize(text):
            yield Speech(pcm, AGENT_SAMPLE_RATE)


class _Controls:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def send_text(self, text: str) -> None:
        self._session.send_text(text)

    async def interrupt(self) -> None:
        self._session.interrupt()


class Driver(RuntimeDriver):
    """Runs an agent with the two benchmark tools and `extra_tools`."""

    def __init__(self, extra_tools: Sequence[Tool] = ()) -> None:
        tools = [look_up, book, *extra_tools]
        self._default_agent = Agent(instructions=INSTRUCTIONS, tools=tools)
        self._agent_with_openers = Agent(
            instructions=INSTRUCTIONS, tools=tools, settings=Settings(openers=OPENERS)
        )
        self._vad = VADAdapter()
        self._tts = TTSAdapter()

    @asynccontextmanager
    async def open_session(self, harness: HarnessSession) -> AsyncIterator[SessionControls]:
        async with self.create_session(harness, TransportAdapter(harness)) as session:
            yield _Controls(session)

    def create_session(self, harness: HarnessSession, transport: Transport) -> Session:
        """Return a session, not yet started, with the providers of `harness`."""
        _current_harness.set(harness)  # The session's tasks inherit the value.
        agent = self._agent_with_openers if harness.script.uses_openers else self._default_agent
        return Session(agent, transport, userdata=harness, **self.get_session_options(harness))

    def get_session_options(self, harness: HarnessSession) -> dict[str, Any]:
        """Return the keyword arguments for `Session`. Subclasses override this to add or replace some."""
        return {"stt": STTAdapter(harness), "llm": LLMAdapter(harness), "tts": self._tts, "vad": self._vad}

    async def measure_hops_ns(self, hop_count: int) -> list[int]:
        actors = DispatcherActorGroup()
        latencies_ns = [await actors.measure_latency_ns("hop") for _ in range(hop_count)]
        await actors.close()
        return latencies_ns
