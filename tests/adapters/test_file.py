import wave

import numpy as np
import pytest

from cueline import Speech
from cueline.adapters.file import FileTransport, read_audio
from cueline.messages.audio import INPUT_SAMPLE_RATE
from cueline.simulator import run_virtual
from tests.support.audio_files import FILE_TONE_HZ, write_tone


def get_nonzero_range(samples):
    indexes = np.flatnonzero(samples)
    return indexes[0], indexes[-1]


@pytest.mark.parametrize(
    ("file_name", "sample_rate", "layout", "codec"),
    [
        ("phone.wav", 8000, "mono", "pcm_mulaw"),
        ("studio: take 1.wav", 96_000, "5.1", "pcm_s24le"),
        ("a.flac", 44_100, "stereo", "flac"),
        ("a.mp3", 44_100, "stereo", "mp3"),
        ("a.m4a", 48_000, "stereo", "aac"),
        ("a.ogg", 48_000, "mono", "libopus"),
    ],
)
def test_read_audio_decodes_common_formats(tmp_path, file_name, sample_rate, layout, codec):
    path = write_tone(tmp_path / file_name, sample_rate, layout, codec)
    samples = np.frombuffer(read_audio(path), np.int16)
    assert len(samples) == pytest.approx(INPUT_SAMPLE_RATE, rel=0.05)
    assert np.abs(np.fft.rfft(samples, INPUT_SAMPLE_RATE)).argmax() == FILE_TONE_HZ


def test_saved_file_has_caller_audio_left_and_played_audio_right(tmp_path):
    async def play_and_clear():
        transport = FileTransport(b"\x10\x10" * 16_000)
        async for _ in transport.listen():
            if transport.now() == 500:
                transport.play(Speech(b"\x20\x20" * 22_050, 22_050))
            if transport.now() == 1000:
                transport.clear()
            if transport.now() == 2000:
                break
        return transport

    run_virtual(play_and_clear()).save(tmp_path / "out.wav")
    with wave.open(str(tmp_path / "out.wav")) as wav_file:
        pcm = wav_file.readframes(wav_file.getnframes())
    left_channel, right_channel = np.frombuffer(pcm, np.int16).reshape(-1, 2).T
    assert len(left_channel) == 32_000
    assert get_nonzero_range(left_channel) == (0, 15_999)
    assert get_nonzero_range(right_channel) == (8000, 15_999)
