"""Runs LiveKit Agents, without a room or a network, with its default or its fastest known settings."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import cycle
from time import perf_counter_ns
from typing import Any

from livekit import rtc
from livekit.agents import (
    Agent,
    AgentSession,
    RunContext,
    function_tool,
    inference,
    llm,
    tokenize,
    tts,
    utils,
)

from bench.peers.drivers import livekit_fakes
from bench.peers.harness.providers import INSTRUCTIONS, OPENERS, render_audio_chunks
from bench.peers.harness.script import LOOKUP_TOOL, WRITE_TOOL
from bench.peers.harness.session import HarnessSession, RuntimeDriver, SessionControls
from bench.peers.harness.transport import AGENT_SAMPLE_RATE, BYTES_PER_SAMPLE

# No metric includes closing, and the default of 2 s per session would double the duration of the run.
_CLOSE_TIMEOUT_SECONDS = 0.001
# Thresholds that every end-of-turn probability is above, or below.
_THRESHOLD_FOR_COMPLETE_TURN = -1
_THRESHOLD_FOR_INCOMPLETE_TURN = 2


class _ScriptedTurnDetector(inference.TurnDetector):
    """Runs the real model for its latency. The audio is not speech, so the script supplies the decision."""

    def __init__(self, harness: HarnessSession) -> None:
        super().__init__(version="v1-mini")
        self._harness = harness

    def stream(self, **options: Any) -> Any:
        stream: Any = super().stream(**options)
        stream.unlikely_threshold = self._get_threshold
        return stream

    async def _get_threshold(self, _language: object) -> float:
        if self._harness.current_utterance.is_complete:
            return _THRESHOLD_FOR_COMPLETE_TURN
        return _THRESHOLD_FOR_INCOMPLETE_TURN


class _BenchmarkAgent(Agent):
    def __init__(self, harness: HarnessSession, *, is_tuned: bool) -> None:
        super().__init__(instructions=INSTRUCTIONS)
        self._harness = harness
        self._is_tuned = is_tuned
        self._openers = cycle(OPENERS)

    @function_tool
    async def look_up(self, request: str) -> str:
        """Look something up."""
        return await self._harness.run_tool(LOOKUP_TOOL)

    @function_tool
    async def book(self, ctx: RunContext[None], request: str) -> str:
        """Make or change a booking."""
        if self._is_tuned:
            await ctx.update("In progress.", silent=True)  # Unblocks the conversation during the tool.
        return await self._harness.run_tool(WRITE_TOOL)

    async def on_user_turn_completed(self, turn_ctx: llm.ChatContext, new_message: llm.ChatMessage) -> None:
        if self._is_tuned and self._harness.script.uses_openers:
            opener = next(self._openers)
            self.session.say(opener, audio=_stream_recording(opener), add_to_chat_ctx=False)


async def _stream_recording(text: str) -> AsyncIterator[rtc.AudioFrame]:
    for pcm in render_audio_chunks(text):
        yield rtc.AudioFrame(
            pcm, AGENT_SAMPLE_RATE, num_channels=1, samples_per_channel=len(pcm) // BYTES_PER_SAMPLE
        )


def _create_default_session(harness: HarnessSession) -> AgentSession[None]:
    # `turn_handling` has LiveKit's self-hosted defaults. Setting them explicitly disables its cloud services.
    return AgentSession(
        vad=livekit_fakes.VAD(),
        stt=livekit_fakes.STT(harness, uses_preflight=False),
        llm=livekit_fakes.LLM(harness),
        tts=livekit_fakes.TTS(harness),
        turn_handling={"turn_detection": _ScriptedTurnDetector(harness), "interruption": {"mode": "vad"}},
        session_close_transcript_timeout=_CLOSE_TIMEOUT_SECONDS,
    )


def _create_tuned_session(harness: HarnessSession) -> AgentSession[None]:
    sentence_tokenizer = tokenize.blingfire.SentenceTokenizer(
        min_sentence_len=1, stream_context_len=1, retain_format=True
    )
    return AgentSession(
        vad=livekit_fakes.VAD(min_silence_seconds=0.09),
        stt=livekit_fakes.STT(harness, uses_preflight=True),
        llm=livekit_fakes.LLM(harness),
        tts=tts.StreamAdapter(tts=livekit_fakes.TTS(harness), sentence_tokenizer=sentence_tokenizer),
        turn_handling={
            "turn_detection": "vad",
            "endpointing": {"min_delay": 0},
            "interruption": {"mode": "vad", "min_duration": 0.05},
            "preemptive_generation": {"preemptive_tts": True, "max_retries": 10},
        },
        aec_warmup_duration=None,
        tts_text_transforms=None,
        user_away_timeout=None,
        session_close_transcript_timeout=_CLOSE_TIMEOUT_SECONDS,
    )


class _Controls:
    def __init__(self, session: AgentSession[None]) -> None:
        self._session = session

    async def send_text(self, text: str) -> None:
        self._session.generate_reply(user_input=text)

    async def interrupt(self) -> None:
        await self._session.interrupt()


class Driver(RuntimeDriver):
    """Runs an `AgentSession` per script, with the fastest known settings if `is_tuned` is true."""

    def __init__(self, *, is_tuned: bool = False) -> None:
        self._is_tuned = is_tuned
        logging.getLogger("livekit").setLevel(logging.ERROR)
        gc.freeze()  # LiveKit's own worker does this after its imports.

    @asynccontextmanager
    async def open_session(self, harness: HarnessSession) -> AsyncIterator[SessionControls]:
        session = _create_tuned_session(harness) if self._is_tuned else _create_default_session(harness)
        session.input.audio = livekit_fakes.Input(harness)
        session.output.audio = livekit_fakes.Output(harness)
        await session.start(_BenchmarkAgent(harness, is_tuned=self._is_tuned), record=False)
        try:
            yield _Controls(session)
        finally:
            await session.aclose()

    async def measure_hops_ns(self, hop_count: int) -> list[int]:
        """Time a `Chan` between two tasks, which is how LiveKit connects its stages."""
        channel = utils.aio.Chan[int]()
        latency_queue = asyncio.Queue[int]()

        async def receive_messages() -> None:
            async for sent_at_ns in channel:
                latency_queue.put_nowait(perf_counter_ns() - sent_at_ns)

        async def measure_hop_ns() -> int:
            channel.send_nowait(perf_counter_ns())
            return await latency_queue.get()

        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(receive_messages())
            latencies_ns = [await measure_hop_ns() for _ in range(hop_count)]
            channel.close()
        return latencies_ns
