"""`SmartTurn` with the real model."""

import asyncio
import os

import pytest

from cueline.messages.audio import get_byte_offset
from cueline.providers.loading import ModelError
from cueline.providers.smart_turn import DEFAULT_MODEL, SmartTurn
from tests.support.clips import create_silence, read_recording, synthesize_speech

pytestmark = [pytest.mark.models, pytest.mark.timeout(180)]


@pytest.fixture(scope="module")
def model():
    model = SmartTurn(os.environ.get("SMART_TURN_MODEL", DEFAULT_MODEL))
    try:
        asyncio.run(model.load())
    except ModelError as error:
        pytest.skip(f"Smart Turn is unavailable; SMART_TURN_MODEL can name a copy ({error})")
    return model


def test_complete_question_is_predicted_as_end_of_turn(model):
    question_pcm = asyncio.run(synthesize_speech("What times are free on Tuesday?"))
    assert asyncio.run(model.finished("", question_pcm)) > 0.5


def test_partial_sentence_is_not_predicted_as_end_of_turn(model):
    partial_sentence_pcm = read_recording("1088-134315-0000.wav")[: get_byte_offset(3_000)]
    assert asyncio.run(model.finished("", partial_sentence_pcm)) < 0.5


@pytest.mark.parametrize("audio_ms", [0, 20_000])
def test_audio_of_any_length_is_accepted(model, audio_ms):
    assert 0 <= asyncio.run(model.finished("", create_silence(audio_ms))) <= 1
