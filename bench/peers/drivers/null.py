"""A driver without a runtime. It uses the harness as a session would, to measure the harness's overhead."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bench.peers.harness.session import HarnessSession, RuntimeDriver, SessionControls
from bench.peers.harness.transport import ends_in_speech


class _MinimalPipeline:
    def __init__(self, harness: HarnessSession) -> None:
        self._harness = harness

    async def forward_audio(self) -> None:
        async for frame in self._harness.microphone:
            ends_in_speech(frame)
            self._harness.stt.push_frame(frame)

    async def answer_finals(self) -> None:
        async for transcript in self._harness.stt.read_transcripts():
            if transcript.kind == "final":
                await self.send_text(transcript.text)

    async def send_text(self, text: str) -> None:
        tokens = [token async for token in self._harness.llm.generate(text, ()) if isinstance(token, str)]
        async for pcm in self._harness.tts.synthesize("".join(tokens)):
            self._harness.speaker.play(pcm)

    async def interrupt(self) -> None:
        self._harness.speaker.clear()


class Driver(RuntimeDriver):
    """Connects the harness's microphone, providers and speaker directly."""

    @asynccontextmanager
    async def open_session(self, harness: HarnessSession) -> AsyncIterator[SessionControls]:
        pipeline = _MinimalPipeline(harness)
        tasks = [asyncio.create_task(pipeline.forward_audio()), asyncio.create_task(pipeline.answer_finals())]
        try:
            yield pipeline
        finally:
            for task in tasks:
                task.cancel()

    async def measure_hops_ns(self, hop_count: int) -> list[int]:
        raise NotImplementedError("the null driver has no stages to pass messages between")
