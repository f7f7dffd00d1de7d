"""Sends the agent's audio to a LiveKit track."""

import asyncio

from cueline.adapters.conversion import Resampler
from cueline.extras import require_extra
from cueline.messages.audio import BYTES_PER_SAMPLE, Speech, get_byte_offset, get_duration_ms

with require_extra("livekit"):
    from livekit import rtc

_TRACK_SAMPLE_RATE = 48_000
# The SDK paces its queue on a native thread, so that audio keeps playing while the event loop is blocked.
_SDK_QUEUE_MS = 1000
_SDK_FRAME_MS = 10
_MAX_CAPTURE_BYTES = get_byte_offset(200, _TRACK_SAMPLE_RATE)
_MAX_BUFFER_BYTES = get_byte_offset(10_000, _TRACK_SAMPLE_RATE)


class RoomOutput:
    """Owns the agent's audio track, and buffers the audio that does not fit in the SDK's queue."""

    def __init__(self) -> None:
        self._source = rtc.AudioSource(_TRACK_SAMPLE_RATE, num_channels=1, queue_size_ms=_SDK_QUEUE_MS)
        self.track = rtc.LocalAudioTrack.create_audio_track("voice", self._source)
        self._buffer = bytearray()
        self._audio_available = asyncio.Event()
        self._resampler = Resampler(_TRACK_SAMPLE_RATE)
        self._was_cleared_during_capture = False

    def play(self, speech: Speech) -> None:
        """Append `speech` to the buffer. Audio beyond `_MAX_BUFFER_BYTES` is dropped."""
        free_bytes = _MAX_BUFFER_BYTES - len(self._buffer)
        if free_bytes:
            self._buffer += self._resampler.resample_chunk(speech.pcm, speech.sample_rate)[:free_bytes]
            self._audio_available.set()

    def clear(self) -> None:
        """Discard the audio in the buffer and in the SDK's queue."""
        self._buffer.clear()
        self._resampler = Resampler(_TRACK_SAMPLE_RATE)
        self._was_cleared_during_capture = True
        self._source.clear_queue()

    def get_unsent_ms(self) -> float:
        """Return the duration of the queued audio, rounded down because the SDK sends whole frames."""
        queued_ms = get_duration_ms(self._buffer, _TRACK_SAMPLE_RATE) + self._source.queued_duration * 1000
        return queued_ms - queued_ms % _SDK_FRAME_MS

    async def run_send_loop(self) -> None:
        """Move audio from the buffer to the SDK's queue, until cancelled."""
        while True:
            await self._audio_available.wait()
            self._audio_available.clear()
            while self._buffer:
                await self._capture_next_chunk()

    async def close(self) -> None:
        """Discard the queued audio and release the audio source."""
        self.clear()
        await self._source.aclose()

    async def _capture_next_chunk(self) -> None:
        pcm = bytes(self._buffer[:_MAX_CAPTURE_BYTES])
        del self._buffer[:_MAX_CAPTURE_BYTES]
        frame = rtc.AudioFrame(
            pcm, _TRACK_SAMPLE_RATE, num_channels=1, samples_per_channel=len(pcm) // BYTES_PER_SAMPLE
        )
        self._was_cleared_during_capture = False
        await self._source.capture_frame(frame)
        # The SDK enqueues the frame on another thread, so it may have done so after the clear.
        if self._was_cleared_during_capture:
            self._source.clear_queue()
