"""Tracks whether an STT still has untranscribed speech, during which a session can be in state `idle`."""

import asyncio
from collections.abc import AsyncIterator

from cueline.actors.protocols import STT, STTStream
from cueline.messages.audio import Transcript
from cueline.providers.capabilities import ProviderWrapper


class PendingSpeechMonitor:
    """Monitors one session. Only numbered segments are tracked, since only those always get a final."""

    def __init__(self) -> None:
        self._pending_segments: set[int] = set()
        self._all_transcribed = asyncio.Event()

    def wrap_stt(self, stt: STT) -> STT:
        """Return an STT that forwards to `stt` and reports its transcripts to this monitor."""
        return _MonitoredSTT(stt, self)

    async def wait_until_transcribed(self) -> None:
        """Wait until every pending segment has its final transcript, or the stream has ended."""
        while self._pending_segments:
            self._all_transcribed.clear()
            await self._all_transcribed.wait()

    async def track_transcripts(self, stream: STTStream) -> AsyncIterator[Transcript]:
        """Yield the transcripts of `stream`, and record which segments are pending."""
        try:
            async for transcript in stream.transcripts():
                # Yield before recording, so that the session has left `idle` when the waiter wakes.
                yield transcript
                self._record_transcript(transcript)
        finally:
            self._pending_segments.clear()
            self._all_transcribed.set()

    def _record_transcript(self, transcript: Transcript) -> None:
        if transcript.segment is None:
            return
        if transcript.final:
            self._pending_segments.discard(transcript.segment)
        elif transcript.pending:
            self._pending_segments.add(transcript.segment)
        if not self._pending_segments:
            self._all_transcribed.set()


class _MonitoredSTT(ProviderWrapper[STT]):
    def __init__(self, inner: STT, monitor: PendingSpeechMonitor) -> None:
        super().__init__(inner)
        self._monitor = monitor

    def open(self) -> STTStream:
        return _MonitoredStream(self.inner.open(), self._monitor)


class _MonitoredStream:
    def __init__(self, inner: STTStream, monitor: PendingSpeechMonitor) -> None:
        self._inner = inner
        self._monitor = monitor

    def push(self, frame: bytes, voiced: bool) -> None:
        self._inner.push(frame, voiced)

    def transcripts(self) -> AsyncIterator[Transcript]:
        return self._monitor.track_transcripts(self._inner)
