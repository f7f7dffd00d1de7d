"""`Whisper` with real models, and its repetition filter."""

import asyncio
import re
from contextlib import aclosing

import numpy as np
import pytest

from cueline.providers._local.inference import to_pcm
from cueline.providers.loading import ModelError
from cueline.providers.silero import SileroVAD
from cueline.providers.whisper import Whisper
from cueline.providers.whisper.model import truncate_repetition
from tests.support.clips import create_silence, read_recording, split_frames, synthesize_speech

pytestmark = pytest.mark.timeout(180)

TINY_MODEL = "openai/whisper-tiny"


async def transcribe_normalized(pcm, whisper, *, bypass_vad=False):
    vad_stream = SileroVAD().open()
    stream = whisper.open()
    for frame in split_frames(pcm):
        stream.push(frame, bypass_vad or await vad_stream.is_speech(frame))
    for frame in split_frames(create_silence(700)):
        stream.push(frame, voiced=False)

    latest_transcripts = {}
    async with aclosing(stream.transcripts()) as transcripts:
        async for transcript in transcripts:
            latest_transcripts[transcript.segment] = transcript
            if all(segment_transcript.final for segment_transcript in latest_transcripts.values()):
                break
    text = " ".join(transcript.text for transcript in latest_transcripts.values())
    return " ".join(re.findall(r"[\w']+", text.lower()))


@pytest.mark.models
@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("What times are free on Tuesday?", "what times are free on tuesday"),
        ("Okay, thanks.", "okay thanks"),
        ("Thank you.", "thank you"),
        ("Yes.", "yes"),
    ],
)
def test_short_utterance_is_transcribed_completely(text, expected_text):
    assert (
        asyncio.run(transcribe_normalized(asyncio.run(synthesize_speech(text)), Whisper())) == expected_text
    )


@pytest.mark.models
def test_language_is_detected():
    pcm = asyncio.run(synthesize_speech("Where can I park my car?"))
    assert (
        asyncio.run(transcribe_normalized(pcm, Whisper(TINY_MODEL, language=None)))
        == "where can i park my car"
    )


@pytest.mark.models
@pytest.mark.parametrize(
    ("filename", "expected_text"),
    [
        ("ES2011a.Headset-0-40s-46s.wav", "you can call me"),
        ("1088-134315-0000.wav", "i have given you proof"),
    ],
)
def test_recorded_speech_is_transcribed(filename, expected_text):
    assert expected_text in asyncio.run(transcribe_normalized(read_recording(filename), Whisper()))


@pytest.mark.models
@pytest.mark.parametrize(
    "samples",
    [np.zeros(16_000), np.random.default_rng(0).normal(0, 0.2, 16_000), 0.3 * np.sin(np.arange(16_000) / 6)],
    ids=["silence", "hiss", "tone"],
)
def test_noise_classified_as_speech_yields_empty_final(samples):
    assert asyncio.run(transcribe_normalized(to_pcm(samples), Whisper(), bypass_vad=True)) == ""


@pytest.mark.models
def test_unsupported_language_is_rejected():
    with pytest.raises(ModelError, match="does not support the language 'de'"):
        asyncio.run(Whisper("openai/whisper-base.en", language="de").load())


def test_repetition_is_truncated_after_first_occurrence():
    assert truncate_repetition("Well, call me. Call me. Call me. Ca") == "Well, call me."
    assert truncate_repetition("Five five five one two three") == "Five five five one two three"
