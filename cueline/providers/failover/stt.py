"""Reconnects or fails over when a session's STT stream drops or stops responding."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing

from loguru import logger
from msgspec.structs import replace

from cueline.actors.protocols import STT, STTStream, UnresponsiveSTTError
from cueline.actors.text import Words, normalize_words
from cueline.messages.audio import Transcript
from cueline.messages.settings import Settings
from cueline.providers.capabilities import get_capabilities
from cueline.providers.failover.attempts import FailoverList
from cueline.providers.failover.resend_buffer import ResendBuffer
from cueline.providers.failover.stt_watchdog import STTWatchdog

_HEALTHY_STREAM_S = 10  # A stream that stays open for longer resets the failure count.


class _TranscriptTimeoutError(Exception):
    """The watchdog's deadline has passed."""


class _SegmentNumbering:
    """Maps segment numbers, which restart with the resent audio of each stream, to one series per session."""

    def __init__(self) -> None:
        self.open_segments: set[int] = set()
        self._next_number = 0
        self._offset = 0
        self._first_stream_number: int | None = None
        self._out_of_order_numbers = defaultdict[int, int](itertools.count(-1, -1).__next__)

    def start_stream(self) -> None:
        self._first_stream_number = None
        self._out_of_order_numbers.clear()

    def renumber_segment(self, stream_number: int, *, is_final: bool) -> int:
        if self._first_stream_number is None:
            self._first_stream_number = stream_number
            self._offset = min(self.open_segments, default=self._next_number) - stream_number
        if stream_number < self._first_stream_number:
            # A later segment arrived first, so the offset would map this one to the number of older speech.
            return self._out_of_order_numbers[stream_number]
        session_number = stream_number + self._offset
        self._next_number = max(self._next_number, session_number + 1)
        self.open_segments.add(session_number)
        if is_final:
            self.open_segments = {number for number in self.open_segments if number > session_number}
        return session_number


class _ReplayedInterimFilter:
    """Drops the interims that a new stream repeats for resent audio.

    Without a segment number, they would look like new speech and start a second turn.
    """

    def __init__(self) -> None:
        self._last_interim: Words = ()
        self._replayed_interim: Words = ()

    def start_stream(self) -> None:
        self._replayed_interim = self._last_interim

    def accept_transcript(self, transcript: Transcript) -> bool:
        """Return whether `transcript` holds anything that the previous stream did not deliver."""
        is_unnumbered_interim = transcript.segment is None and not transcript.final
        words = normalize_words(transcript.text) if is_unnumbered_interim else ()
        if words and self._replayed_interim[: len(words)] == words:
            if words == self._replayed_interim:
                self._replayed_interim = ()
            return False
        if words or transcript.final:
            self._last_interim = words
            self._replayed_interim = ()
        return True


class ReconnectingSTT:
    """An STT that fails over between `providers`. It serves one session, so it is also its own stream."""

    def __init__(self, providers: Sequence[STT], settings: Settings) -> None:
        self._failover_list = FailoverList(providers, settings.attempts)
        self._provider_count = len(providers)
        self._stream: STTStream | None = None
        self._resend_buffer = ResendBuffer()
        self._push_error: Exception | None = None
        self._receive_timeout: asyncio.Timeout | None = None
        self._numbering = _SegmentNumbering()
        self._replayed_interims = _ReplayedInterimFilter()
        self._watchdog = STTWatchdog(settings.transcript_timeout_ms, _get_loop_time_s)
        self._timeout_count = 0

    def open(self) -> STTStream:
        """Return this object. A provider's stream is opened when `transcripts` is iterated."""
        return self

    def push(self, frame: bytes, voiced: bool) -> None:
        """Buffer `frame` and forward it to the open stream, if any. An error there causes a reconnect."""
        self._resend_buffer.append_frame(frame, voiced)
        has_new_deadline = self._watchdog.record_frame(frame, voiced)
        if self._stream and self._receive_timeout and not self._receive_timeout.expired():
            if has_new_deadline:
                self._receive_timeout.reschedule(self._watchdog.deadline_s)
            try:
                self._stream.push(frame, voiced)
            except Exception as error:
                self._stream = None
                self._push_error = error
                self._receive_timeout.reschedule(0)  # Wakes `transcripts`, which reconnects.

    async def transcripts(self) -> AsyncIterator[Transcript]:
        """Yield transcripts until cancelled, and reconnect after each failure.

        Raises:
            ProviderError: Every attempt failed.
            UnresponsiveSTTError: A reconnected stream also timed out. Iteration may be started again.
        """
        failure_count = 0
        while True:
            stt = self._failover_list.preferred
            open_time_s = _get_loop_time_s()
            self._push_error = None
            try:
                async with aclosing(self._read_stream(stt)) as transcripts:
                    async for transcript in transcripts:
                        if transcript.final:
                            failure_count = 0
                        yield transcript
                raise ConnectionError("the stream ended")
            except _TranscriptTimeoutError:
                self._handle_timeout(stt)
            except BaseException as error:
                if _get_loop_time_s() - open_time_s > _HEALTHY_STREAM_S:
                    failure_count = 0
                failure_count += 1
                await self._failover_list.handle_failure(stt, self._push_error or error, failure_count)

    def _handle_timeout(self, stt: STT) -> None:
        """Reconnect after the first timeout. After each later one, demote `stt` and raise."""
        self._timeout_count += 1
        stt_name = get_capabilities(stt).provider_name
        message = f"{stt_name} stayed open and returned no transcript for the caller's speech"
        logger.warning(message)
        if self._timeout_count == 1:
            return
        self._failover_list.demote_provider(stt)
        if self._timeout_count > self._provider_count:  # No STT transcribed the audio, so it may be noise.
            self._timeout_count = 0
            self._watchdog.clear()
            self._resend_buffer.clear()
        raise UnresponsiveSTTError(message)

    async def _read_stream(self, stt: STT) -> AsyncGenerator[Transcript]:
        stream = stt.open()
        for frame, is_voiced in self._resend_buffer.frames:
            stream.push(frame, is_voiced)
        transcripts = aiter(stream.transcripts())
        self._numbering.start_stream()
        self._replayed_interims.start_stream()
        self._stream = stream
        self._watchdog.restart_timeout()
        try:
            while transcript := await self._receive_transcript(transcripts):
                if self._watchdog.record_transcript(transcript):
                    self._timeout_count = 0
                if transcript.segment is not None:
                    number = self._numbering.renumber_segment(transcript.segment, is_final=transcript.final)
                    transcript = replace(transcript, segment=number)
                if transcript.final:
                    has_open_segment = bool(self._numbering.open_segments)
                    self._resend_buffer.discard_finalized_frames(has_open_segment=has_open_segment)
                if self._replayed_interims.accept_transcript(transcript):
                    yield transcript
        finally:
            self._stream = None
            self._receive_timeout = None

    async def _receive_transcript(self, transcripts: AsyncIterator[Transcript]) -> Transcript | None:
        timeout = asyncio.timeout_at(self._watchdog.deadline_s)
        self._receive_timeout = timeout
        try:
            async with timeout:
                return await anext(transcripts, None)
        except TimeoutError:
            if timeout.expired() and self._push_error is None:
                raise _TranscriptTimeoutError from None
            raise


def _get_loop_time_s() -> float:
    return asyncio.get_running_loop().time()
