"""Implements `STTStream` on top of a model that transcribes only whole clips."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from cueline.messages.audio import Transcript
from cueline.providers.segmentation import (
    LOW_LATENCY_OPTIONS,
    AudioSegment,
    AudioSegmenter,
    SegmentationOptions,
)

TranscribeFunction = Callable[[bytes], Awaitable[str]]

_HEARTBEAT_INTERVAL_S = 2


@dataclass(kw_only=True)
class _Transcription:
    """A request in progress, which covers `segment` up to `end_offset`."""

    segment: AudioSegment
    end_offset: int
    is_mid_speech: bool
    future: asyncio.Future[str]

    @property
    def is_stale(self) -> bool:
        """Whether the caller has paused after more speech, or the segment was split before `end_offset`."""
        has_paused_later = self.segment.is_paused and self.segment.speech_end_offset > self.end_offset
        return has_paused_later or len(self.segment.audio) < self.end_offset

    def apply_result(self) -> None:
        text = self.future.result()
        if self.is_mid_speech:
            # The clip may end inside a word, and a misrecognized word would count as an interruption.
            complete_words, separator, _ = text.rpartition(" ")
            if separator or text.isascii():  # Some scripts have no spaces.
                text = complete_words
        self.segment.text = text
        self.segment.transcribed_offset = self.end_offset


class SegmentedSTTStream:
    """Segments the pushed audio, and passes one clip at a time to `transcribe`.

    While a transcription is slow, each `pending` transcript is repeated as a heartbeat.
    """

    def __init__(
        self, transcribe: TranscribeFunction, options: SegmentationOptions = LOW_LATENCY_OPTIONS
    ) -> None:
        self._transcribe = transcribe
        self._segmenter = AudioSegmenter(options)
        self._change_event = asyncio.Event()
        self._transcription: _Transcription | None = None
        self._reported_transcripts: dict[int, Transcript] = {}
        self._heartbeat_timer: asyncio.TimerHandle | None = None

    def push(self, frame: bytes, voiced: bool) -> None:
        """Accept the next frame and its VAD result. Raise `BufferError` if the backlog is too long."""
        self._segmenter.push(frame, voiced)
        if self._segmenter.active_segments:
            self._change_event.set()

    async def transcripts(self) -> AsyncGenerator[Transcript]:
        """Yield a segment's transcript whenever it changes, until cancelled."""
        try:
            while True:
                await self._change_event.wait()
                self._change_event.clear()
                self._finalize_transcription()
                if self._transcription is None:
                    self._transcription = self._start_transcription()
                self._update_heartbeat_timer()
                for transcript in self._collect_changed_transcripts():
                    yield transcript
        finally:
            if self._heartbeat_timer:
                self._heartbeat_timer.cancel()
            if self._transcription:
                self._transcription.future.cancel()

    def _update_heartbeat_timer(self) -> None:
        if self._transcription and not self._heartbeat_timer:
            loop = asyncio.get_running_loop()
            self._heartbeat_timer = loop.call_later(_HEARTBEAT_INTERVAL_S, self._request_heartbeat)
        elif self._heartbeat_timer and not self._transcription:
            self._heartbeat_timer.cancel()
            self._heartbeat_timer = None

    def _request_heartbeat(self) -> None:
        self._heartbeat_timer = None
        for segment in self._segmenter.active_segments:
            if segment.is_pending:
                self._reported_transcripts.pop(segment.number, None)
        self._change_event.set()

    def _finalize_transcription(self) -> None:
        if self._transcription and self._transcription.is_stale:
            self._transcription.future.cancel()
            self._transcription = None
        elif self._transcription and self._transcription.future.done():
            self._transcription.apply_result()
            self._transcription = None

    def _start_transcription(self) -> _Transcription | None:
        segment = next((segment for segment in self._segmenter.active_segments if segment.is_due), None)
        if segment is None:
            return None
        future = asyncio.ensure_future(self._transcribe(bytes(segment.audio)))
        future.add_done_callback(lambda _: self._change_event.set())
        # An interim ends one byte before the speech does, so that a pause always starts a full transcription.
        end_offset = segment.speech_end_offset if segment.is_paused else segment.speech_end_offset - 1
        return _Transcription(
            segment=segment, end_offset=end_offset, is_mid_speech=not segment.is_paused, future=future
        )

    def _collect_changed_transcripts(self) -> list[Transcript]:
        changed_transcripts = []
        for segment in list(self._segmenter.active_segments):
            transcript = segment.get_transcript()
            if transcript != self._reported_transcripts.get(segment.number):
                self._reported_transcripts[segment.number] = transcript
                changed_transcripts.append(transcript)
            if transcript.final:
                self._segmenter.active_segments.remove(segment)
                self._reported_transcripts.pop(segment.number, None)
        return changed_transcripts
