"""`SileroVAD` with the real model."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

from cueline.messages.audio import INPUT_SAMPLE_RATE
from cueline.providers import silero
from cueline.providers._local.inference import open_onnx_session, to_pcm, to_samples
from cueline.providers.loading import ModelError
from cueline.providers.silero import SileroVAD
from tests.support.clips import create_silence, split_frames, synthesize_speech

pytestmark = [pytest.mark.models, pytest.mark.timeout(180)]

STREAM_COUNT = 12
WINDOW_COUNT = 5
WINDOW_SAMPLES = 576


async def get_voiced_times_ms(pcm, frame_ms=20):
    """Return the end time of each frame that is classified as speech."""
    stream = SileroVAD().open()
    voiced_flags = [await stream.is_speech(frame) for frame in split_frames(pcm, frame_ms)]
    return [frame_ms * frame_count for frame_count, is_voiced in enumerate(voiced_flags, 1) if is_voiced]


@pytest.mark.parametrize("frame_ms", [20, 5])
def test_speech_start_and_end_are_detected_with_low_delay(frame_ms):
    pcm = (
        create_silence(500)
        + asyncio.run(synthesize_speech("What times are free on Tuesday?"))
        + create_silence(500)
    )
    audible_times_ms = np.flatnonzero(np.abs(to_samples(pcm)) > 0.02) * 1000 / INPUT_SAMPLE_RATE
    voiced_times_ms = asyncio.run(get_voiced_times_ms(pcm, frame_ms))
    assert 0 < voiced_times_ms[0] - audible_times_ms[0] < 200
    assert abs(voiced_times_ms[-1] - audible_times_ms[-1]) < 150


def test_noise_is_not_speech():
    noise = np.random.default_rng(0).normal(0, 0.05, 32_000)
    assert asyncio.run(get_voiced_times_ms(to_pcm(noise))) == []


def test_concurrent_streams_are_independent():
    async def compare_streams():
        speech_pcm = await synthesize_speech("Good morning.")
        results = await asyncio.gather(
            get_voiced_times_ms(speech_pcm), get_voiced_times_ms(create_silence(1000))
        )
        assert results == [await get_voiced_times_ms(speech_pcm), []]

    asyncio.run(compare_streams())


def test_batched_probabilities_match_unmodified_model():
    initial_state = np.zeros((1, 1, 128), np.float32)
    noise = np.random.default_rng(0).normal(0, 0.2, (STREAM_COUNT, WINDOW_COUNT, WINDOW_SAMPLES))
    streams = [
        [to_pcm(window * stream_index / STREAM_COUNT) for window in windows]
        for stream_index, windows in enumerate(noise)
    ]
    batcher = silero._load_model()

    async def compute_probabilities(windows):
        probabilities = []
        states = (initial_state.tobytes(), initial_state.tobytes())
        for window in windows:
            probability, *states = await batcher.submit((window, *states))
            probabilities.append(probability)
        return probabilities

    async def run_streams():
        return await asyncio.gather(*map(compute_probabilities, streams))

    reference_session = open_onnx_session(silero._find_model_path())
    for windows, probabilities in zip(streams, asyncio.run(run_streams()), strict=True):
        inputs = {"input": np.stack(list(map(to_samples, windows))), "h": initial_state, "c": initial_state}
        assert probabilities == pytest.approx(reference_session.run(None, inputs)[0], abs=1e-5)


@pytest.mark.parametrize("content", [b"", b"not a model"], ids=["empty graph", "corrupt file"])
def test_invalid_model_file_raises_model_error(content, tmp_path, monkeypatch):
    model_path = tmp_path / "vad.onnx"
    model_path.write_bytes(content)
    monkeypatch.setattr(silero, "_find_model_path", lambda: model_path)
    with pytest.raises(ModelError, match=r"vad\.onnx as a Silero VAD model"):
        silero._load_model()


def test_import_does_not_load_slow_libraries():
    script = "import sys, cueline.providers.silero; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"faster_whisper", "huggingface_hub", "ctranslate2", "onnx"} & set(module_names)
