from pathlib import Path

import numpy as np
import pytest

from cueline.adapters.conversion import MuLawCodec, Resampler
from cueline.adapters.file import resample_to_caller_rate
from cueline.messages.audio import INPUT_SAMPLE_RATE
from tests.support.audio_files import generate_tone

THREAD_DIRECTORY = Path("/proc/self/task")
FILTER_EDGE_SAMPLES = 100
MAX_SAMPLE_ERROR = 20


def generate_one_second(sample_rate):
    return generate_tone(440, 1000, sample_rate)


def get_sample_errors(pcm, sample_rate):
    samples = np.frombuffer(pcm, np.int16)
    expected_samples = np.frombuffer(generate_one_second(sample_rate), np.int16)
    return np.abs(samples - expected_samples[: len(samples)])


@pytest.mark.parametrize(("input_rate", "output_rate"), [(48_000, 16_000), (8000, 16_000), (22_050, 48_000)])
@pytest.mark.parametrize("chunk_bytes", [14, 640, 10**6])
def test_resampled_stream_does_not_depend_on_chunk_size(input_rate, output_rate, chunk_bytes):
    resampler = Resampler(output_rate)
    pcm = generate_one_second(input_rate)
    chunks = (pcm[offset : offset + chunk_bytes] for offset in range(0, len(pcm), chunk_bytes))
    output_pcm = b"".join(resampler.resample_chunk(chunk, input_rate) for chunk in chunks)
    errors = get_sample_errors(output_pcm, output_rate)
    assert 997 <= 1000 * len(errors) / output_rate <= 1000
    assert errors[FILTER_EDGE_SAMPLES:].max() < MAX_SAMPLE_ERROR


@pytest.mark.parametrize("input_rate", [8000, 16_000, 22_050, 24_000, 44_100, 48_000])
def test_resampled_clip_keeps_its_duration_and_phase(input_rate):
    errors = get_sample_errors(
        resample_to_caller_rate(generate_one_second(input_rate), input_rate), INPUT_SAMPLE_RATE
    )
    assert len(errors) == INPUT_SAMPLE_RATE
    assert errors[FILTER_EDGE_SAMPLES:-FILTER_EDGE_SAMPLES].max() < MAX_SAMPLE_ERROR


@pytest.mark.parametrize("sample_count", [0, 1, 10, 100])
def test_very_short_clip_is_not_lengthened(sample_count):
    pcm = bytes(2 * sample_count)
    assert len(resample_to_caller_rate(pcm, 22_050)) <= len(pcm)


@pytest.mark.skipif(not THREAD_DIRECTORY.exists(), reason="needs Linux's /proc to list threads")
def test_resampler_starts_no_threads():
    initial_threads = set(THREAD_DIRECTORY.iterdir())
    resampler = Resampler(16_000)
    resampler.resample_chunk(bytes(1920), 48_000)
    assert set(THREAD_DIRECTORY.iterdir()) <= initial_threads


def test_mu_law_codec_matches_g711():
    pcm = b"".join(sample.to_bytes(2, "little", signed=True) for sample in (0, 32124, -32124))
    assert MuLawCodec().encode(pcm) == b"\xff\x80\x00"
    assert MuLawCodec().decode(b"\xff\x80\x00") == pcm
