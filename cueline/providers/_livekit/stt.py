"""Adapts a LiveKit STT plugin to the `STT` protocol."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from cueline.actors.protocols import STTStream
from cueline.extras import require_extra
from cueline.messages.audio import Transcript, get_duration_ms
from cueline.providers._livekit.invocation import (
    NO_RETRIES,
    create_audio_frame,
    run_in_http_context,
    wrap_plugin_errors,
)
from cueline.providers.segmentation import LOW_COST_OPTIONS
from cueline.providers.segmented_stream import SegmentedSTTStream

with require_extra("livekit"):
    from livekit.agents import stt
    from livekit.agents.stt import SpeechEventType

_FLUSH_AFTER_SILENCE_MS = 200
_RECOGNIZE_TIMEOUT_S = 5


class LiveKitSTT:
    """An STT that transcribes with a LiveKit plugin.

    Args:
        plugin: A streaming or non-streaming STT plugin.
        decides_turns: Whether the plugin's end-of-speech event ends the turn. Most vendors send that event
            at any pause.

    Raises:
        ValueError: `decides_turns` is true, and `plugin` does not stream.
    """

    def __init__(self, plugin: stt.STT[Any], *, decides_turns: bool = False) -> None:
        if decides_turns and not plugin.capabilities.streaming:
            raise ValueError("decides_turns=True requires a streaming STT plugin")
        self.plugin = plugin
        self._decides_turns = decides_turns

    async def load(self) -> None:
        """Prewarm the plugin's connection."""
        with wrap_plugin_errors(self.plugin):
            await run_in_http_context(self.plugin.prewarm)

    def open(self) -> STTStream:
        """Return a new stream for one session. A non-streaming plugin gets one request per segment."""
        if self.plugin.capabilities.streaming:
            return _PluginStream(self.plugin, decides_turns=self._decides_turns)
        return SegmentedSTTStream(self._transcribe_audio, LOW_COST_OPTIONS)

    async def _transcribe_audio(self, pcm: bytes) -> str:
        def start_request() -> asyncio.Task[stt.SpeechEvent]:
            frame = create_audio_frame(pcm)
            return asyncio.create_task(self.plugin.recognize(frame, conn_options=NO_RETRIES))

        with wrap_plugin_errors(self.plugin):
            # No other timeout covers an STT that never responds.
            async with asyncio.timeout(_RECOGNIZE_TIMEOUT_S):
                request_task = await run_in_http_context(start_request)
                return _get_text(await request_task)


class _PluginStream:
    """Converts the events of a streaming plugin to transcripts.

    They have no `segment` number: plugins drop empty finals, so counting finals would merge segments.
    """

    def __init__(self, plugin: stt.STT[Any], *, decides_turns: bool) -> None:
        self._plugin = plugin
        self._decides_turns = decides_turns
        self._stream: stt.RecognizeStream | None = None
        self._buffered_frames: list[tuple[bytes, bool]] = []
        self._transcript_queue: asyncio.Queue[Transcript | None] = asyncio.Queue()
        # The silence since the last voiced frame. None before any speech, and after a complete pause.
        self._silence_ms: float | None = None
        self._is_final_pending = False
        self._has_speech_ended = False
        self._latest_transcript: Transcript | None = None
        self._pushed_ms = 0.0

    def push(self, frame: bytes, voiced: bool) -> None:
        """Send `frame` to the plugin, or buffer it until `transcripts` has opened the plugin's stream."""
        if self._stream is None:
            self._buffered_frames.append((frame, voiced))
            return
        completes_pause = self._track_voice_activity(frame, is_voiced=voiced)
        self._pushed_ms += get_duration_ms(frame)
        with suppress(RuntimeError):  # The stream has closed. The reader task receives the cause.
            self._stream.push_frame(create_audio_frame(frame))
            if completes_pause and self._plugin.capabilities.manual_flush:
                self._stream.flush()

    async def transcripts(self) -> AsyncGenerator[Transcript]:
        """Open the plugin's stream and yield its transcripts. Raises `PluginError` if the plugin fails."""
        with wrap_plugin_errors(self._plugin):
            stream = await run_in_http_context(lambda: self._plugin.stream(conn_options=NO_RETRIES))
            async with stream:
                self._stream = stream
                for frame, is_voiced in self._buffered_frames:
                    self.push(frame, is_voiced)
                self._buffered_frames.clear()
                reader_task = asyncio.create_task(self._read_events(stream))
                try:
                    while transcript := await self._transcript_queue.get():
                        yield transcript
                    await reader_task
                finally:
                    reader_task.cancel()
                    await asyncio.gather(reader_task, return_exceptions=True)

    def _track_voice_activity(self, frame: bytes, *, is_voiced: bool) -> bool:
        """Return whether `frame` completes a pause."""
        if is_voiced:
            self._silence_ms = 0
            if not (self._is_final_pending or self._plugin.capabilities.interim_results):
                self._is_final_pending = True
                self._transcript_queue.put_nowait(Transcript("", pending=True))
        elif self._silence_ms is not None:
            self._silence_ms += get_duration_ms(frame)
            if self._silence_ms >= _FLUSH_AFTER_SILENCE_MS:
                self._silence_ms = None
                return True
        return False

    async def _read_events(self, stream: stt.RecognizeStream) -> None:
        try:
            async for event in stream:
                if transcript := self._convert_event(event):
                    self._transcript_queue.put_nowait(transcript)
        finally:
            self._transcript_queue.put_nowait(None)

    def _convert_event(self, event: stt.SpeechEvent) -> Transcript | None:
        match event.type:
            case SpeechEventType.START_OF_SPEECH:
                self._has_speech_ended = False
                self._latest_transcript = None
            case SpeechEventType.INTERIM_TRANSCRIPT | SpeechEventType.PREFLIGHT_TRANSCRIPT:
                if text := _get_text(event):
                    return self._record_transcript(text, is_final=False)
            case SpeechEventType.FINAL_TRANSCRIPT:
                is_user_speaking = self._silence_ms == 0
                if not is_user_speaking:
                    self._is_final_pending = False
                return self._record_transcript(
                    _get_text(event), is_final=True, lag_ms=self._get_lag_ms(event)
                )
            case SpeechEventType.END_OF_SPEECH:
                self._has_speech_ended = True  # Some vendors send the final after this event.
                previous = self._latest_transcript
                if self._decides_turns and previous:
                    text = "" if previous.final else previous.text
                    return self._record_transcript(text, is_final=previous.final)
        return None

    def _get_lag_ms(self, event: stt.SpeechEvent) -> int | None:
        """Return how much audio was pushed after the event's last word, if the plugin reports word times.

        After the plugin has reconnected, its times follow the wall clock and no longer count pushed audio.
        """
        has_reconnected = self._stream is None or self._stream.start_time_offset > 0
        if has_reconnected or not (self._plugin.capabilities.aligned_transcript and event.alternatives):
            return None
        end_ms = event.alternatives[0].end_time * 1000
        return round(self._pushed_ms - end_ms) if 0 < end_ms <= self._pushed_ms else None

    def _record_transcript(self, text: str, *, is_final: bool, lag_ms: int | None = None) -> Transcript:
        self._latest_transcript = Transcript(
            text,
            final=is_final,
            pending=self._is_final_pending,
            turn_ends=self._has_speech_ended if self._decides_turns else None,
            lag_ms=lag_ms,
        )
        return self._latest_transcript


def _get_text(event: stt.SpeechEvent) -> str:
    return event.alternatives[0].text.strip() if event.alternatives else ""
