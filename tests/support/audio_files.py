"""Sine tones, as PCM and as audio files."""

import av
import numpy as np

from cueline.messages.audio import INPUT_SAMPLE_RATE

TONE_AMPLITUDE = 8000
FILE_TONE_HZ = 440


def generate_tone(frequency_hz, duration_ms, sample_rate=INPUT_SAMPLE_RATE):
    """Return a sine tone as mono 16-bit PCM."""
    sample_indexes = np.arange(sample_rate * duration_ms // 1000)
    samples = TONE_AMPLITUDE * np.sin(2 * np.pi * frequency_hz * sample_indexes / sample_rate)
    return samples.astype(np.int16).tobytes()


def write_tone(path, sample_rate=INPUT_SAMPLE_RATE, layout="mono", codec="pcm_s16le"):
    """Write one second of a tone at `FILE_TONE_HZ` to `path`, and return `path`."""
    samples = np.frombuffer(generate_tone(FILE_TONE_HZ, 1000, sample_rate), np.int16)
    frame = av.AudioFrame.from_ndarray(samples[None].copy(), "s16", "mono")
    frame.sample_rate = sample_rate
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, sample_rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
