"""The limits on a segment's length and on the transcription backlog."""

import pytest

from cueline.messages.audio import get_duration_ms
from cueline.providers.segmentation import AudioSegmenter
from cueline.simulator.fakes import FRAME_MS, SILENT_FRAME, SPEECH_FRAME


def test_long_speech_is_split_at_energy_minimum_without_loss():
    segmenter = AudioSegmenter()
    for time_ms in range(0, 16_000, FRAME_MS):
        segmenter.push(SILENT_FRAME if 13_000 <= time_ms < 13_100 else SPEECH_FRAME, voiced=True)
    assert [get_duration_ms(segment.audio) for segment in segmenter.active_segments] == [13_050, 2_950]


def test_backlog_overflow_raises_and_never_finalizes_untranscribed_speech():
    segmenter = AudioSegmenter()

    def push_speech(speech_ms):
        for _ in range(speech_ms // FRAME_MS):
            segmenter.push(SPEECH_FRAME, voiced=True)

    push_speech(590_000)
    assert sum(get_duration_ms(segment.audio) for segment in segmenter.active_segments) == 590_000
    with pytest.raises(BufferError, match="600000 ms"):
        push_speech(30_000)
    assert not any(segment.get_transcript().final for segment in segmenter.active_segments)
