"""Adapts the harness's microphone, speaker and providers to LiveKit's types."""

import asyncio
import functools
import time
from typing import Any

from livekit import rtc
from livekit.agents import (
    DEFAULT_API_CONNECT_OPTIONS,
    APIConnectOptions,
    LanguageCode,
    llm,
    stt,
    tts,
    utils,
    vad,
)
from livekit.agents.voice import io

from bench.peers.harness.providers import TOOL_ARGUMENTS
from bench.peers.harness.script import normalize_text
from bench.peers.harness.session import HarnessSession
from bench.peers.harness.transport import (
    AGENT_SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    USER_SAMPLE_RATE,
    ends_in_speech,
)

# The parameters of LiveKit's bundled VAD.
_WINDOW_SECONDS = 0.032
_WINDOW_SAMPLES = 512
_MIN_SPEECH_SECONDS = 0.05

_ENGLISH = LanguageCode("en")


class Input(io.AudioInput):
    """Reads frames from the harness's microphone."""

    def __init__(self, harness: HarnessSession) -> None:
        super().__init__(label="caller")
        self._microphone = harness.microphone

    async def __anext__(self) -> rtc.AudioFrame:
        pcm = await anext(self._microphone)
        return rtc.AudioFrame(pcm, USER_SAMPLE_RATE, num_channels=1, samples_per_channel=SAMPLES_PER_FRAME)


class Output(io.AudioOutput):
    """Accepts audio without backpressure, and pauses immediately by buffering the unplayed audio."""

    def __init__(self, harness: HarnessSession) -> None:
        super().__init__(label="caller", capabilities=io.AudioOutputCapabilities(pause=True))
        self._speaker = harness.speaker
        self._paused_chunks: list[tuple[int, float]] | None = None
        """The label and the duration of each unplayed chunk while paused, and otherwise None."""
        self._segment_seconds = 0.0
        self._has_segment_started = False
        self._is_segment_complete = False
        self._finish_timer: asyncio.TimerHandle | None = None

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        if self._is_segment_complete:
            await self.wait_for_playout()
        await super().capture_frame(frame)
        self._segment_seconds += frame.duration
        self._play_chunk(frame.data[0], frame.duration)

    def flush(self) -> None:
        super().flush()
        self._is_segment_complete = self._segment_seconds > 0
        self._reschedule_finish_timer()

    def clear_buffer(self) -> None:
        unplayed_chunks = self._speaker.clear()
        if self._paused_chunks:
            unplayed_chunks = self._paused_chunks
            self._paused_chunks = []
        if self._segment_seconds:
            super().flush()
            self._finish_segment(sum(seconds for _, seconds in unplayed_chunks), interrupted=True)

    def pause(self) -> None:
        if self._paused_chunks is None:
            self._paused_chunks = self._speaker.clear()
            self._reschedule_finish_timer()

    def resume(self) -> None:
        paused_chunks = self._paused_chunks
        self._paused_chunks = None
        for label, seconds in paused_chunks or ():
            self._play_chunk(label, seconds)
        self._reschedule_finish_timer()

    def _play_chunk(self, label: int, seconds: float) -> None:
        if self._paused_chunks is not None:
            self._paused_chunks.append((label, seconds))
            return
        self._speaker.enqueue(label, seconds)
        if not self._has_segment_started:
            self._has_segment_started = True
            self.on_playback_started(created_at=time.time())

    def _reschedule_finish_timer(self) -> None:
        if self._finish_timer:
            self._finish_timer.cancel()
        if self._is_segment_complete and self._paused_chunks is None:
            callback = functools.partial(self._finish_segment, unplayed_seconds=0, interrupted=False)
            self._finish_timer = asyncio.get_running_loop().call_later(self._speaker.queued_seconds, callback)

    def _finish_segment(self, unplayed_seconds: float, *, interrupted: bool) -> None:
        played_seconds = max(0, self._segment_seconds - unplayed_seconds)
        self._segment_seconds = 0
        self._has_segment_started = False
        self._is_segment_complete = False
        self._reschedule_finish_timer()
        self.on_playback_finished(playback_position=played_seconds, interrupted=interrupted)


class VAD(vad.VAD):
    """Emulates the windows and events of the bundled VAD, without its model, thread or speech buffer."""

    def __init__(self, min_silence_seconds: float = 0.25) -> None:
        super().__init__(capabilities=vad.VADCapabilities(update_interval=_WINDOW_SECONDS))
        self._min_silence_seconds = min_silence_seconds

    def stream(self) -> vad.VADStream:
        return _VADStream(self, self._min_silence_seconds)


class _VADStream(vad.VADStream):
    def __init__(self, owner: VAD, min_silence_seconds: float) -> None:
        super().__init__(owner)
        self._min_silence_seconds = min_silence_seconds
        self._window_count = 0
        self._reset_state()

    def _reset_state(self) -> None:
        self._is_speaking = False
        self._state_seconds = 0.0
        self._speech_run_seconds = 0.0
        self._silence_run_seconds = 0.0

    async def _main_task(self) -> None:
        buffered_sample_count = 0
        async for frame in self._input_ch:
            if not isinstance(frame, rtc.AudioFrame):
                self._reset_state()
                continue
            buffered_sample_count += frame.samples_per_channel
            if buffered_sample_count >= _WINDOW_SAMPLES:
                buffered_sample_count -= _WINDOW_SAMPLES
                self._process_window(is_speech=ends_in_speech(frame.data))

    def _process_window(self, *, is_speech: bool) -> None:
        self._window_count += 1
        self._state_seconds += _WINDOW_SECONDS
        self._send_event(vad.VADEventType.INFERENCE_DONE)
        self._speech_run_seconds = self._speech_run_seconds + _WINDOW_SECONDS if is_speech else 0
        self._silence_run_seconds = 0 if is_speech else self._silence_run_seconds + _WINDOW_SECONDS
        if not self._is_speaking and self._speech_run_seconds >= _MIN_SPEECH_SECONDS:
            self._is_speaking = True
            self._state_seconds = self._speech_run_seconds
            self._send_event(vad.VADEventType.START_OF_SPEECH)
        elif self._is_speaking and self._silence_run_seconds >= self._min_silence_seconds:
            speech_seconds = self._state_seconds - self._silence_run_seconds
            self._is_speaking = False
            self._state_seconds = self._silence_run_seconds
            self._send_event(vad.VADEventType.END_OF_SPEECH, speech_seconds)

    def _send_event(self, event_type: vad.VADEventType, speech_seconds: float = 0) -> None:
        event = vad.VADEvent(
            type=event_type,
            samples_index=self._window_count * _WINDOW_SAMPLES,
            timestamp=self._window_count * _WINDOW_SECONDS,
            speech_duration=self._state_seconds if self._is_speaking else speech_seconds,
            silence_duration=0 if self._is_speaking else self._state_seconds,
            speaking=self._is_speaking,
            raw_accumulated_speech=self._speech_run_seconds,
            raw_accumulated_silence=self._silence_run_seconds,
        )
        self._event_ch.send_nowait(event)


class STT(stt.STT[Any]):
    """Adapts `HarnessSTT`. With `uses_preflight`, the last interim triggers preemptive generation.

    LiveKit regenerates unless the final equals that interim exactly, so the final is then normalized too.
    """

    def __init__(self, harness: HarnessSession, *, uses_preflight: bool) -> None:
        super().__init__(capabilities=stt.STTCapabilities(streaming=True, interim_results=True))
        event_type = stt.SpeechEventType
        self.harness_stt = harness.stt
        self.uses_preflight = uses_preflight
        self.event_types = {
            "interim": event_type.INTERIM_TRANSCRIPT,
            "last interim": event_type.PREFLIGHT_TRANSCRIPT
            if uses_preflight
            else event_type.INTERIM_TRANSCRIPT,
            "final": event_type.FINAL_TRANSCRIPT,
        }

    async def _recognize_impl(self, *_: Any, **__: Any) -> stt.SpeechEvent:
        raise NotImplementedError("this STT supports only `stream`")

    def stream(
        self, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS, **_: Any
    ) -> stt.RecognizeStream:
        return _STTStream(stt=self, conn_options=conn_options)


class _STTStream(stt.RecognizeStream):
    _stt: STT

    async def _run(self) -> None:
        transcript_task = asyncio.create_task(self._forward_transcripts())
        try:
            async for frame in self._input_ch:
                if isinstance(frame, rtc.AudioFrame):
                    self._stt.harness_stt.push_frame(frame.data.cast("B"))
        finally:
            transcript_task.cancel()

    async def _forward_transcripts(self) -> None:
        async for text, kind in self._stt.harness_stt.read_transcripts():
            reported_text = normalize_text(text) if self._stt.uses_preflight else text
            alternative = stt.SpeechData(_ENGLISH, reported_text, confidence=1)
            self._event_ch.send_nowait(
                stt.SpeechEvent(self._stt.event_types[kind], alternatives=[alternative])
            )


class LLM(llm.LLM[Any]):
    """Adapts `HarnessLLM`."""

    def __init__(self, harness: HarnessSession) -> None:
        super().__init__()
        self.harness_llm = harness.llm

    def chat(
        self,
        *,
        chat_ctx: llm.ChatContext,
        tools: list[llm.Tool] | None = None,
        conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS,
        **_: Any,
    ) -> llm.LLMStream:
        return _LLMStream(self, chat_ctx=chat_ctx, tools=tools or [], conn_options=conn_options)


class _LLMStream(llm.LLMStream):
    _llm: LLM

    async def _run(self) -> None:
        items = self.chat_ctx.items
        request_id = utils.shortuuid()
        user_texts = (
            item.text_content for item in reversed(items) if item.type == "message" and item.role == "user"
        )
        tool_outputs = [item.output for item in items if item.type == "function_call_output"]
        last_user_text = next(user_texts, None) or ""
        async for token in self._llm.harness_llm.generate(last_user_text, tool_outputs):
            if isinstance(token, str):
                delta = llm.ChoiceDelta(role="assistant", content=token)
            else:
                tool_call = llm.FunctionToolCall(
                    name=token.name, arguments=TOOL_ARGUMENTS, call_id=request_id
                )
                delta = llm.ChoiceDelta(role="assistant", tool_calls=[tool_call])
            self._event_ch.send_nowait(llm.ChatChunk(id=request_id, delta=delta))


class TTS(tts.TTS[Any]):
    """Adapts `HarnessTTS`."""

    def __init__(self, harness: HarnessSession) -> None:
        super().__init__(
            capabilities=tts.TTSCapabilities(streaming=False), sample_rate=AGENT_SAMPLE_RATE, num_channels=1
        )
        self.harness_tts = harness.tts

    def synthesize(
        self, text: str, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS
    ) -> tts.ChunkedStream:
        return _TTSStream(tts=self, input_text=text, conn_options=conn_options)


class _TTSStream(tts.ChunkedStream):
    _tts: TTS

    async def _run(self, output_emitter: tts.AudioEmitter) -> None:
        output_emitter.initialize(
            request_id=utils.shortuuid(), sample_rate=AGENT_SAMPLE_RATE, num_channels=1, mime_type="audio/pcm"
        )
        async for pcm in self._tts.harness_tts.synthesize(self.input_text):
            output_emitter.push(pcm)
