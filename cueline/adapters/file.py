"""A transport that plays a recording as the caller and saves the session as a stereo file."""

import asyncio
import wave
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from cueline.adapters.conversion import Resampler, extract_pcm
from cueline.adapters.playout_recorder import PlayoutRecorder
from cueline.extras import require_extra
from cueline.messages.audio import BYTES_PER_SAMPLE, INPUT_SAMPLE_RATE, get_byte_offset, get_duration_ms
from cueline.runtime.clock import Clock

with require_extra("audio"):
    import av
    import numpy as np

_MAX_RECORDING_MS = 60 * 60 * 1000
_FRAME_MS = 20
_FRAME_BYTES = get_byte_offset(_FRAME_MS)


class AudioFileError(Exception):
    """An audio file cannot be read. The message is one line with the path and the cause."""


def read_audio(path: Path) -> bytes:
    """Decode an audio file in any format that FFmpeg supports to 16 kHz mono PCM.

    Raises:
        AudioFileError: The file is unreadable, contains no audio, or is longer than one hour.
    """
    try:
        if path.stat().st_size == 0:
            raise AudioFileError(f"{path}: the file is empty")
        pcm = _decode_audio(path)
    except av.FFmpegError as error:
        raise AudioFileError(f"{path}: not audio that can be decoded ({error.strerror})") from None
    except OSError as error:
        raise AudioFileError(f"{path}: {error.strerror}") from None
    if not pcm:
        raise AudioFileError(f"{path}: the file contains no audio")
    return pcm


def _decode_audio(path: Path) -> bytes:
    # With a file object and no allowed protocols, no path or content can make FFmpeg open a URL.
    with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
        if not container.streams.audio:
            return b""
        pcm = bytearray()
        resampler = av.AudioResampler("s16", "mono", INPUT_SAMPLE_RATE)
        for frame in container.decode(audio=0):
            pcm += extract_pcm(resampler.resample(frame))
            if len(pcm) > get_byte_offset(_MAX_RECORDING_MS):
                raise AudioFileError(f"{path}: the recording is longer than the limit of one hour")
        pcm += extract_pcm(resampler.resample(None))
    return bytes(pcm)


def resample_to_caller_rate(pcm: bytes, sample_rate: int) -> bytes:
    """Resample a complete clip from `sample_rate` to `INPUT_SAMPLE_RATE`."""
    resampler = Resampler(INPUT_SAMPLE_RATE)
    return resampler.resample_chunk(pcm, sample_rate) + resampler.flush()


@dataclass
class _AudioSegment:
    """Consecutive chunks of agent audio with one sample rate and no gap."""

    start_ms: float
    sample_rate: int
    pcm: bytearray


class FileTransport(PlayoutRecorder):
    """Plays PCM as the caller in real time, and silence when there is none. The caller never hangs up.

    The transport's clock starts when the session calls `listen`.

    Args:
        pcm: The caller's audio, as 16 kHz mono 16-bit PCM.
    """

    def __init__(self, pcm: bytes = b"") -> None:
        super().__init__(lambda: self._clock.now() if self._clock else 0)
        self._clock: Clock | None = None
        self._caller_pcm = bytearray(pcm)
        self._sent_bytes = 0

    @property
    def caller_audio_end_ms(self) -> float:
        """The end time of the caller's audio, in milliseconds."""
        return get_duration_ms(self._caller_pcm)

    def queue_caller_audio(self, pcm: bytes) -> None:
        """Queue caller audio. It starts now, or after the audio that is already queued."""
        silence_bytes = max(0, self._sent_bytes - len(self._caller_pcm))
        self._caller_pcm += bytes(silence_bytes) + pcm

    async def listen(self) -> AsyncIterator[bytes]:
        """Yield the caller's audio in 20 ms frames, each at its end time."""
        clock = Clock(asyncio.get_running_loop())
        self._clock = clock
        while True:
            frame_index = self._sent_bytes // _FRAME_BYTES
            await clock.sleep_until((frame_index + 1) * _FRAME_MS)
            frame = self._caller_pcm[self._sent_bytes : self._sent_bytes + _FRAME_BYTES]
            self._sent_bytes += _FRAME_BYTES
            yield bytes(frame).ljust(_FRAME_BYTES, b"\0")

    def save(self, path: Path) -> None:
        """Write a 16 kHz WAV file to `path`: the caller on the left channel, the agent on the right."""
        channels = (self._caller_pcm[: self._sent_bytes], self._render_agent_channel())
        channel_bytes = max(self._sent_bytes, *map(len, channels))
        samples = np.column_stack(
            [np.frombuffer(channel.ljust(channel_bytes, b"\0"), np.int16) for channel in channels]
        )
        with wave.open(str(path), "wb") as wav_file:
            wav_file.setnchannels(len(channels))
            wav_file.setsampwidth(BYTES_PER_SAMPLE)
            wav_file.setframerate(INPUT_SAMPLE_RATE)
            wav_file.writeframes(samples.tobytes())

    def _render_agent_channel(self) -> bytearray:
        pcm = bytearray()
        for segment in self._merge_contiguous_chunks():
            silence_bytes = max(0, get_byte_offset(segment.start_ms) - len(pcm))
            pcm += bytes(silence_bytes) + resample_to_caller_rate(bytes(segment.pcm), segment.sample_rate)
        return pcm

    def _merge_contiguous_chunks(self) -> list[_AudioSegment]:
        """Merge before resampling, since separately resampled chunks click at each boundary."""
        segments: list[_AudioSegment] = []
        previous_end_ms: float | None = None
        for chunk in self.played_chunks:
            sample_rate = chunk.speech.sample_rate
            if chunk.start_ms != previous_end_ms or sample_rate != segments[-1].sample_rate:
                segments.append(_AudioSegment(chunk.start_ms, sample_rate, bytearray()))
            segments[-1].pcm += chunk.speech.pcm
            previous_end_ms = chunk.end_ms
        return segments
