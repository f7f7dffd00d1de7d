# mypy: disable-error-code="import-not-found", allow-subclassing-any
"""Adapts the harness's microphone, speaker and providers to Pipecat's types."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
from pipecat.audio.vad.vad_analyzer import VADAnalyzer, VADState
from pipecat.frames import frames
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.llm_service import LLMService
from pipecat.services.settings import LLMSettings, STTSettings, TTSSettings
from pipecat.services.stt_service import STTService
from pipecat.services.tts_service import TTSService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams

from bench.peers.harness.providers import TOOL_ARGUMENTS
from bench.peers.harness.session import HarnessSession
from bench.peers.harness.transport import AGENT_SAMPLE_RATE, USER_SAMPLE_RATE, ends_in_speech

_SILERO_WINDOW_SAMPLES = 512
_WRITE_AHEAD_SECONDS = 0.4  # Equal to Cueline's limit.
_FINAL_LATENCY_MARGIN_SECONDS = 0.1
_USER_ID = "caller"


class Input(BaseInputTransport):
    """Reads frames from the harness's microphone."""

    def __init__(self, harness: HarnessSession) -> None:
        super().__init__(TransportParams(audio_in_enabled=True))
        self._microphone = harness.microphone

    async def start(self, frame: frames.StartFrame) -> None:
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def forward_audio(self) -> None:
        """Push each frame into the pipeline, until cancelled."""
        async for pcm in self._microphone:
            await self.push_audio_frame(frames.InputAudioRawFrame(pcm, USER_SAMPLE_RATE, num_channels=1))


class Output(BaseOutputTransport):
    """Like Pipecat's WebSocket transport, writes ahead and clears the client's buffer on an interruption."""

    def __init__(self, harness: HarnessSession, chunk_10ms: int) -> None:
        super().__init__(TransportParams(audio_out_enabled=True, audio_out_10ms_chunks=chunk_10ms))
        self._speaker = harness.speaker
        self.ready = asyncio.Event()

    async def start(self, frame: frames.StartFrame) -> None:
        await super().start(frame)
        await self.set_transport_ready(frame)
        self.ready.set()

    async def process_frame(self, frame: frames.Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.InterruptionFrame):
            self._speaker.clear()

    async def write_audio_frame(self, frame: frames.OutputAudioRawFrame) -> bool:
        self._speaker.play(frame.audio)
        excess_seconds = self._speaker.queued_seconds - _WRITE_AHEAD_SECONDS
        if excess_seconds > 0:
            await asyncio.sleep(excess_seconds)
        return True


class VAD(VADAnalyzer):
    """Pipecat's analyzer with the harness's speech detection instead of the Silero model."""

    def num_frames_required(self) -> int:
        return _SILERO_WINDOW_SAMPLES

    def voice_confidence(self, buffer: bytes) -> float:
        return ends_in_speech(buffer)


class InlineVAD(VAD):
    """A VAD without the thread switch and the loudness meter, which the other runtimes' VADs do not have."""

    async def analyze_audio(self, buffer: bytes) -> VADState:
        return self._run_analyzer(buffer)

    def _get_smoothed_volume(self, audio: bytes) -> float:
        return 1


class ScriptedSmartTurn(LocalSmartTurnAnalyzerV3):
    """Runs the real model for its latency. The audio is not speech, so the script supplies the decision."""

    def __init__(self, harness: HarnessSession) -> None:
        super().__init__()
        self._harness = harness

    def _predict_endpoint(self, audio_array: Any) -> dict[str, float]:
        is_complete = self._harness.current_utterance.is_complete
        super()._predict_endpoint(audio_array)
        return {"prediction": int(is_complete), "probability": float(is_complete)}


class STT(STTService):
    """Adapts `HarnessSTT`. If `is_tuned`, the last interim starts speculation and the final ends the turn."""

    def __init__(self, harness: HarnessSession, *, is_tuned: bool) -> None:
        max_final_seconds = max(
            timed_utterance.utterance.latencies.final_seconds for timed_utterance in harness.script.timeline
        )
        super().__init__(
            settings=STTSettings(model=None, language=None),
            ttfs_p99_latency=max_final_seconds + _FINAL_LATENCY_MARGIN_SECONDS,
            audio_passthrough=not is_tuned,
            enable_direct_mode=is_tuned,
        )
        self._harness_stt = harness.stt
        self._is_eager = is_tuned

    async def run_stt(self, audio: bytes) -> AsyncIterator[None]:
        self._harness_stt.push_frame(audio)
        yield None

    async def forward_transcripts(self) -> None:
        """Push each transcript into the pipeline, until cancelled."""
        async for text, kind in self._harness_stt.read_transcripts():
            if kind == "final":
                await self.push_frame(frames.TranscriptionFrame(text, _USER_ID, "", finalized=True))
                if self._is_eager:
                    await self.broadcast_frame(frames.ProposedUserStoppedSpeakingFrame)
            elif kind == "last interim" and self._is_eager:
                await self.push_frame(frames.EagerTranscriptionFrame(text, _USER_ID, ""))
            else:
                await self.push_frame(frames.InterimTranscriptionFrame(text, _USER_ID, ""))


class LLM(LLMService):
    """Adapts `HarnessLLM`."""

    def __init__(self, harness: HarnessSession) -> None:
        unset_settings = dict.fromkeys(vars(LLMSettings()).keys() - {"extra"})
        super().__init__(settings=LLMSettings(**unset_settings))
        self._harness_llm = harness.llm

    async def process_frame(self, frame: frames.Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.LLMContextFrame):
            await self.push_frame(frames.LLMFullResponseStartFrame())
            try:
                await self._stream_response(frame.context)
            finally:
                await self.push_frame(frames.LLMFullResponseEndFrame())
        else:
            await self.push_frame(frame, direction)

    async def _stream_response(self, context: LLMContext) -> None:
        messages = context.get_messages()
        user_text = next(
            (message["content"] for message in reversed(messages) if message["role"] == "user"), ""
        )
        # The result of a tool that outlives its turn arrives in a developer message.
        tool_outputs = [
            message["content"] for message in messages if message["role"] in ("tool", "developer")
        ]
        async for token in self._harness_llm.generate(user_text, tool_outputs):
            if isinstance(token, str):
                await self.push_frame(frames.LLMTextFrame(token))
            else:
                arguments = json.loads(TOOL_ARGUMENTS)
                tool_call = frames.FunctionCallFromLLM(token.name, uuid.uuid4().hex, arguments, context)
                await self.run_function_calls([tool_call])


class TTS(TTSService):
    """Adapts `HarnessTTS`."""

    def __init__(self, harness: HarnessSession) -> None:
        settings = TTSSettings(model=None, voice=None, language=None)
        super().__init__(settings=settings, push_start_frame=True, push_stop_frames=True)
        self._harness_tts = harness.tts

    async def run_tts(self, text: str, context_id: str) -> AsyncIterator[frames.Frame]:
        async for pcm in self._harness_tts.synthesize(text):
            yield frames.TTSAudioRawFrame(pcm, AGENT_SAMPLE_RATE, num_channels=1, context_id=context_id)
