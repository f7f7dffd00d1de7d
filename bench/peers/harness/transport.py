"""The user's microphone and speaker, at which every latency is measured."""

import asyncio
import functools
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from time import perf_counter_ns
from typing import Self

from bench.peers.harness.script import FRAME_SECONDS, TimedUtterance

USER_SAMPLE_RATE = 16_000
AGENT_SAMPLE_RATE = 24_000
BYTES_PER_SAMPLE = 2
SAMPLES_PER_FRAME = round(USER_SAMPLE_RATE * FRAME_SECONDS)
SILENT_FRAME = bytes(BYTES_PER_SAMPLE * SAMPLES_PER_FRAME)

_BASE_AMPLITUDE = 0x2000
_HALF_PERIOD_SAMPLES = 40


@functools.cache
def build_speech_frame(utterance_number: int) -> bytes:
    """Return a frame of a loud square wave whose first byte is `utterance_number`, which counts from 1."""
    amplitude = _BASE_AMPLITUDE + utterance_number
    positive_half = struct.pack("<h", amplitude) * _HALF_PERIOD_SAMPLES
    negative_half = struct.pack("<h", -amplitude) * _HALF_PERIOD_SAMPLES
    period = positive_half + negative_half
    return period * (len(SILENT_FRAME) // len(period))


def ends_in_speech(pcm: bytes | memoryview) -> bool:
    """The VAD decision for every runtime. It reads the newest sample, so the window size adds no latency."""
    return pcm[-1] != 0


def _generate_frames(timeline: Sequence[TimedUtterance]) -> Iterator[bytes]:
    segments = []
    frame_index = 0
    for utterance_number, timed_utterance in enumerate(timeline, start=1):
        segments.append(repeat(SILENT_FRAME, timed_utterance.start_frame - frame_index))
        segments.append(repeat(build_speech_frame(utterance_number), timed_utterance.utterance.frame_count))
        frame_index = timed_utterance.end_frame
    return chain(*segments, repeat(SILENT_FRAME))


class Microphone:
    """An async iterator of frames for one reader. Unread frames are buffered, as in a socket."""

    def __init__(self, timeline: Sequence[TimedUtterance]) -> None:
        self._frames = _generate_frames(timeline)
        self._buffer: deque[bytes] = deque()
        self._pending_read: asyncio.Future[bytes] | None = None
        self._create_future = asyncio.get_running_loop().create_future

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> asyncio.Future[bytes]:
        future = self._create_future()
        if self._buffer:
            future.set_result(self._buffer.popleft())
        else:
            self._pending_read = future
        return future

    def capture_frame(self) -> None:
        """Pass the script's next frame to the reader, or buffer it if the reader is not waiting."""
        if self._pending_read is None or self._pending_read.done():
            self._buffer.append(next(self._frames))
        else:
            self._pending_read.set_result(next(self._frames))


class FrameClock:
    """Captures each frame at its end time. The microphones share one timer, to minimize harness overhead."""

    def __init__(self, microphones: Sequence[Microphone], start_loop_time: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._capture_callbacks = [microphone.capture_frame for microphone in microphones]
        self._deadline = start_loop_time + FRAME_SECONDS
        self.max_lag_seconds = 0.0
        self._timer = self._loop.call_at(self._deadline, self._capture_due_frames)

    def stop(self) -> None:
        """Cancel the timer."""
        self._timer.cancel()

    def _capture_due_frames(self) -> None:
        lag_seconds = self._loop.time() - self._deadline
        if lag_seconds > self.max_lag_seconds:
            self.max_lag_seconds = lag_seconds
        due_frame_count = 1 + max(0, int(lag_seconds / FRAME_SECONDS))
        for capture_frame in self._capture_callbacks * due_frame_count:
            capture_frame()
        self._deadline += FRAME_SECONDS * due_frame_count
        self._timer = self._loop.call_at(self._deadline, self._capture_due_frames)


@dataclass(slots=True)
class PlayoutInterval:
    """Continuous playout of the synthesized text that `label` identifies. Label 0 is silence."""

    label: int
    start_seconds: float
    end_seconds: float


class Speaker:
    """Plays queued audio without gaps, by the clock, and records it in `intervals`."""

    def __init__(self, get_time_seconds: Callable[[], float]) -> None:
        self._get_time_seconds = get_time_seconds
        self.intervals: list[PlayoutInterval] = []
        self.cleared_at_ns = 0
        """The time of the first `clear` since this was set to 0. A runtime may clear again during cleanup."""

    @property
    def queued_seconds(self) -> float:
        """The duration of the audio that has not been played yet."""
        if not self.intervals:
            return 0
        return max(0, self.intervals[-1].end_seconds - self._get_time_seconds())

    def play(self, pcm: bytes) -> None:
        """Queue `pcm`, whose first sample is its label."""
        label = pcm[0] | pcm[1] << 8
        self.enqueue(label, len(pcm) / (BYTES_PER_SAMPLE * AGENT_SAMPLE_RATE))

    def enqueue(self, label: int, duration_seconds: float) -> None:
        """Queue audio, extending the last interval if that is still playing and has the same `label`."""
        start_seconds = self._get_time_seconds()
        if self.intervals and self.intervals[-1].end_seconds >= start_seconds:
            last_interval = self.intervals[-1]
            if last_interval.label == label:
                last_interval.end_seconds += duration_seconds
                return
            start_seconds = last_interval.end_seconds
        self.intervals.append(PlayoutInterval(label, start_seconds, start_seconds + duration_seconds))

    def clear(self) -> list[tuple[int, float]]:
        """Stop playout, and return the label and the unplayed seconds of each queued interval."""
        if not self.cleared_at_ns:
            self.cleared_at_ns = perf_counter_ns()
        now_seconds = self._get_time_seconds()
        unplayed_intervals = [
            (interval.label, interval.end_seconds - max(now_seconds, interval.start_seconds))
            for interval in self.intervals
            if interval.end_seconds > now_seconds
        ]
        self.intervals = [
            PlayoutInterval(interval.label, interval.start_seconds, min(now_seconds, interval.end_seconds))
            for interval in self.intervals
            if interval.start_seconds < now_seconds
        ]
        return unplayed_intervals
