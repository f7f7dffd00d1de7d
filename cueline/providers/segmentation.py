"""Splits the caller's audio into speech segments, and decides when to transcribe each one. No I/O."""

import math
import struct
from collections import deque
from dataclasses import dataclass

from cueline.messages.audio import BYTES_PER_SAMPLE, Transcript, get_byte_offset

_PRE_ROLL_BYTES = get_byte_offset(400)
_CLOSING_PAUSE_BYTES = get_byte_offset(600)
_MAX_SEGMENT_BYTES = get_byte_offset(15_000)
_SPLIT_SEARCH_BYTES = get_byte_offset(4_000)
_SPLIT_WINDOW_BYTES = get_byte_offset(100)
_MAX_BACKLOG_MS = 600_000


@dataclass(frozen=True)
class SegmentationOptions:
    """A segment is transcribed at each pause of `pause_ms`, and after `interim_ms` of speech without one."""

    pause_ms: int
    interim_ms: int
    has_interim_backoff: bool
    """If true, the interval between interims grows by the duration that is already transcribed."""


# An early interim lets the caller barge in. Later interims matter less, so their interval grows.
LOW_LATENCY_OPTIONS = SegmentationOptions(pause_ms=100, interim_ms=700, has_interim_backoff=True)
# For a model that is billed per request. Some interims remain, since speech without text is treated as noise.
LOW_COST_OPTIONS = SegmentationOptions(pause_ms=200, interim_ms=5000, has_interim_backoff=False)


@dataclass(kw_only=True)
class AudioSegment:
    """One segment's audio and its latest transcription. Positions are byte offsets into `audio`."""

    number: int
    audio: bytearray
    options: SegmentationOptions
    speech_start_offset: int
    speech_end_offset: int = 0
    transcribed_offset: int = 0
    """The offset up to which `text` covers the audio."""
    text: str = ""
    is_closed: bool = False

    @property
    def is_pending(self) -> bool:
        """Whether the segment has speech that `text` does not cover."""
        return self.transcribed_offset < self.speech_end_offset

    @property
    def is_paused(self) -> bool:
        """Whether the segment is closed or ends in at least `options.pause_ms` of silence."""
        return self.is_closed or len(self.audio) - self.speech_end_offset >= get_byte_offset(
            self.options.pause_ms
        )

    @property
    def is_due(self) -> bool:
        """Whether a transcription should start now."""
        if self.is_paused:
            return self.is_pending
        transcribed_bytes = max(0, self.transcribed_offset - self.speech_start_offset)
        interval_bytes = get_byte_offset(self.options.interim_ms)
        if self.text and self.options.has_interim_backoff:
            interval_bytes += transcribed_bytes
        return self.speech_end_offset - self.speech_start_offset >= transcribed_bytes + interval_bytes

    def get_transcript(self) -> Transcript:
        """Return the current transcript, which is final once the segment is closed and fully transcribed."""
        is_final = self.is_closed and not self.is_pending
        return Transcript(self.text, final=is_final, segment=self.number, pending=self.is_pending)


class AudioSegmenter:
    """Collects frames into segments. The consumer removes each from `active_segments` after its final."""

    def __init__(self, options: SegmentationOptions = LOW_LATENCY_OPTIONS) -> None:
        self.active_segments: deque[AudioSegment] = deque()
        self._options = options
        self._pre_roll = bytearray()
        self._segment_count = 0

    def push(self, frame: bytes, voiced: bool) -> None:
        """Append `frame` to the open segment. If there is none, a voiced frame opens one.

        Raises:
            BufferError: More than `_MAX_BACKLOG_MS` of audio is waiting for transcription.
        """
        if not self.active_segments or self.active_segments[-1].is_closed:
            if not voiced:
                self._pre_roll += frame
                del self._pre_roll[:-_PRE_ROLL_BYTES]
                return
            self._open_segment(self._pre_roll, speech_start_offset=len(self._pre_roll))
        segment = self.active_segments[-1]
        segment.audio += frame
        if voiced:
            segment.speech_end_offset = len(segment.audio)
        if len(segment.audio) - segment.speech_end_offset >= _CLOSING_PAUSE_BYTES:
            segment.is_closed = True
            self._pre_roll = segment.audio[-_PRE_ROLL_BYTES:]
        elif voiced and len(segment.audio) >= _MAX_SEGMENT_BYTES:
            self._split_segment(segment)

    def _open_segment(self, audio: bytearray, speech_start_offset: int) -> AudioSegment:
        self._check_backlog()
        segment = AudioSegment(
            number=self._segment_count,
            audio=audio,
            options=self._options,
            speech_start_offset=speech_start_offset,
        )
        self._segment_count += 1
        self.active_segments.append(segment)
        return segment

    def _split_segment(self, segment: AudioSegment) -> None:
        split_offset = _find_split_offset(segment.audio)
        next_segment = self._open_segment(segment.audio[split_offset:], speech_start_offset=0)
        next_segment.speech_end_offset = len(next_segment.audio)
        del segment.audio[split_offset:]
        segment.speech_end_offset = split_offset
        segment.is_closed = True
        if (
            segment.transcribed_offset > split_offset
        ):  # Its text includes words that now belong to `next_segment`.
            segment.transcribed_offset = 0

    def _check_backlog(self) -> None:
        """Fail the stream, since dropping old segments would report incomplete transcripts as final."""
        if sum(len(segment.audio) for segment in self.active_segments) > get_byte_offset(_MAX_BACKLOG_MS):
            raise BufferError(f"more than {_MAX_BACKLOG_MS} ms of speech is waiting for transcription")


def _find_split_offset(audio: bytearray) -> int:
    """Return the midpoint of the lowest-energy window in the last `_SPLIT_SEARCH_BYTES` of `audio`."""
    search_offset = len(audio) - _SPLIT_SEARCH_BYTES
    windows = struct.iter_unpack(f"<{_SPLIT_WINDOW_BYTES // BYTES_PER_SAMPLE}h", audio[search_offset:])
    magnitudes = [math.hypot(*samples) for samples in windows]
    window_index = magnitudes.index(min(magnitudes))
    return search_offset + window_index * _SPLIT_WINDOW_BYTES + _SPLIT_WINDOW_BYTES // 2
