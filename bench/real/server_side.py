"""The harness's providers behind a real transport, whose codec destroys labels. They use loudness instead."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from typing import Any

from bench.peers.drivers.cueline import Driver, STTAdapter, TTSAdapter
from bench.peers.harness.script import Script
from bench.peers.harness.session import HarnessSession
from bench.peers.harness.transport import SILENT_FRAME, build_speech_frame
from cueline import Speech, Transport
from cueline.providers.energy import EnergyVAD

_TONE_PCM = build_speech_frame(0) * 50  # Longer than any TTS chunk.
_MIN_SILENT_FRAMES_BETWEEN_UTTERANCES = 50
_VAD_WINDOW_BYTES = 160
_CPU_WINDOW_SECONDS = 18  # It starts at the first utterance, and every session lasts longer.
_SECONDS_PER_MINUTE = 60


class _UtteranceCountingSTT(STTAdapter):
    """Maps the nth speech interval to the nth utterance, and aligns the script's time to its start."""

    def __init__(self, harness: HarnessSession, speech_started: asyncio.Event) -> None:
        super().__init__(harness)
        self._harness = harness
        self._speech_started = speech_started
        self._utterance_count = 0
        self._silent_frame_count = math.inf

    def push(self, frame: bytes, voiced: bool) -> None:
        timeline = self._harness.script.timeline
        is_new_utterance = voiced and self._silent_frame_count >= _MIN_SILENT_FRAMES_BETWEEN_UTTERANCES
        if is_new_utterance and self._utterance_count < len(timeline):
            script_seconds = timeline[self._utterance_count].start_seconds
            self._harness.start_loop_time = asyncio.get_running_loop().time() - script_seconds
            self._utterance_count += 1
            self._speech_started.set()
        self._silent_frame_count = 0 if voiced else self._silent_frame_count + 1
        super().push(build_speech_frame(self._utterance_count) if voiced else SILENT_FRAME, voiced)


class _FrameTailVAD(EnergyVAD):
    """Classifies only the end of a frame, so that a resampler's delay does not add a whole speech frame."""

    async def is_speech(self, frame: bytes) -> bool:
        return await super().is_speech(frame[-_VAD_WINDOW_BYTES:])


class _AudibleTTS(TTSAdapter):
    async def synthesize(self, text: str) -> AsyncIterator[Speech]:
        async for speech in super().synthesize(text):
            yield Speech(_TONE_PCM[: len(speech.pcm)], speech.sample_rate)


class ServerDriver(Driver):
    """Runs the agent's side of each of `scripts`."""

    def __init__(self, scripts: list[Script]) -> None:
        super().__init__()
        self._scripts = scripts
        self._speech_started = asyncio.Event()
        self._shared_providers = {"tts": _AudibleTTS(), "vad": _FrameTailVAD()}

    def get_session_options(self, harness: HarnessSession) -> dict[str, Any]:
        stt = _UtteranceCountingSTT(harness, self._speech_started)
        return super().get_session_options(harness) | self._shared_providers | {"stt": stt}

    async def serve_session(self, transport: Transport, script_index: int) -> None:
        """Run a session on `transport` until the client disconnects."""
        async with self.create_session(HarnessSession(self._scripts[script_index]), transport) as session:
            await session.wait_closed()

    async def measure_cpu_seconds_per_minute(self) -> float:
        """Return the CPU time of all threads of this process, per minute of one running session."""
        await self._speech_started.wait()
        start_cpu_seconds = time.process_time()
        await asyncio.sleep(_CPU_WINDOW_SECONDS)
        utilization = (time.process_time() - start_cpu_seconds) / _CPU_WINDOW_SECONDS
        return _SECONDS_PER_MINUTE * utilization / len(self._scripts)
