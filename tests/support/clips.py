"""Audio clips for the tests of the speech models."""

import wave
from pathlib import Path

import pytest

from cueline.adapters.file import resample_to_caller_rate
from cueline.messages.audio import get_byte_offset
from cueline.providers.piper import Piper
from cueline.simulator.fakes import FRAME_MS

RECORDINGS_DIRECTORY = Path(__file__).parents[3] / "shared" / "speech"


def create_silence(duration_ms):
    """Return `duration_ms` of silent PCM."""
    return bytes(get_byte_offset(duration_ms))


def split_frames(pcm, frame_ms=FRAME_MS):
    """Split `pcm` into frames of `frame_ms`."""
    frame_bytes = get_byte_offset(frame_ms)
    return [pcm[start : start + frame_bytes] for start in range(0, len(pcm), frame_bytes)]


async def synthesize_speech(text):
    """Return `text` as 16 kHz PCM, synthesized deterministically by Piper."""
    chunks = [chunk async for chunk in Piper("en_US-john-medium", variation=0).synthesize(text)]
    return resample_to_caller_rate(b"".join(chunk.pcm for chunk in chunks), chunks[0].sample_rate)


def read_recording(filename):
    """Return the PCM of a recording, or skip the test if the file is missing."""
    if not (RECORDINGS_DIRECTORY / filename).exists():
        pytest.skip(f"the recording {filename} is not part of the repository")
    with wave.open(str(RECORDINGS_DIRECTORY / filename)) as wav_file:
        return wav_file.readframes(wav_file.getnframes())
