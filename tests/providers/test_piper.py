"""`Piper` with real voices: word times and cancellation."""

import asyncio
import itertools
import time

import numpy as np
import pytest

from cueline.messages.audio import get_byte_offset
from cueline.providers._local.inference import to_samples
from cueline.providers.piper import Piper
from cueline.simulator.fakes import wait_until

pytestmark = [pytest.mark.models, pytest.mark.timeout(180)]


async def synthesize_chunks(text, **options):
    return [chunk async for chunk in Piper(**options).synthesize(text)]


@pytest.mark.parametrize(
    "text",
    [
        "Yes.",
        "That is $3.50 for the visit of a doctor - Dr. Lee, at 3 p.m. on Tuesday.",
        '"Hello!" Call 555-1234 (today) or see [[us]] 🙂',
    ],
)
def test_word_times_cover_written_words_in_order(text):
    chunks = asyncio.run(synthesize_chunks(text))
    assert [word.text for chunk in chunks for word in chunk.words] == text.split()
    for chunk in chunks:
        times_ms = [time_ms for word in chunk.words for time_ms in (word.start_ms, word.end_ms)]
        assert all(
            earlier_ms <= later_ms
            for earlier_ms, later_ms in itertools.pairwise([0, *times_ms, chunk.duration_ms])
        )


def test_word_times_match_audio():
    (chunk,) = asyncio.run(synthesize_chunks("Well, 1999 again.", voice="en_US-john-medium", variation=0))
    first_word, year_word, last_word = chunk.words

    def get_median_amplitude(start_ms, end_ms):
        start_offset = get_byte_offset(start_ms, chunk.sample_rate)
        end_offset = get_byte_offset(end_ms, chunk.sample_rate)
        return np.median(np.abs(to_samples(chunk.pcm[start_offset:end_offset])))

    assert first_word.start_ms < 100
    assert year_word.end_ms - year_word.start_ms > 2 * (last_word.end_ms - last_word.start_ms)
    assert get_median_amplitude(first_word.start_ms, first_word.end_ms) > 5 * get_median_amplitude(
        first_word.end_ms, year_word.start_ms
    )


@pytest.mark.parametrize("text", ["", " ", "..."])
def test_text_without_words_yields_no_audio(text):
    assert asyncio.run(synthesize_chunks(text)) == []


def test_cancellation_stops_inference():
    text = "and on and on " * 40

    async def measure_cpu_seconds(interval_s):
        start_cpu_s = time.process_time()
        await asyncio.sleep(interval_s)
        return time.process_time() - start_cpu_s

    async def cancel_synthesis():
        await Piper().load()
        start_cpu_s = time.process_time()
        await synthesize_chunks(text)
        full_cpu_s = time.process_time() - start_cpu_s
        synthesis_task = asyncio.create_task(synthesize_chunks(text))
        start_cpu_s = time.process_time()
        await wait_until(lambda: time.process_time() - start_cpu_s >= full_cpu_s / 5)
        assert synthesis_task.cancel()
        start_cpu_s = time.process_time()
        while await measure_cpu_seconds(0.3) > 0.01:
            pass
        assert time.process_time() - start_cpu_s < full_cpu_s / 2

    asyncio.run(cancel_synthesis())
