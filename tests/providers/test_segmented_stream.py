"""When the stream starts a transcription and what it yields. Each test supplies the model's results."""

import asyncio
from contextlib import asynccontextmanager

from cueline.messages.audio import Transcript, get_duration_ms
from cueline.providers.segmented_stream import SegmentedSTTStream
from cueline.simulator.fakes import FRAME_MS, SILENT_FRAME, SPEECH_FRAME
from tests.support.manual_session import use_virtual_time

LOOP_ITERATIONS_PER_RESULT = 3


class StreamDriver:
    def __init__(self):
        self.transcripts = []
        self.clip_durations_ms = []
        self.futures = []
        self._stream = SegmentedSTTStream(self._transcribe)

    def _transcribe(self, pcm):
        self.clip_durations_ms.append(get_duration_ms(pcm))
        self.futures.append(asyncio.get_running_loop().create_future())
        return self.futures[-1]

    async def read_transcripts(self):
        async for transcript in self._stream.transcripts():
            self.transcripts.append(transcript)

    async def push_speech(self, audio_ms):
        await self._push_frames(SPEECH_FRAME, audio_ms)

    async def push_silence(self, audio_ms):
        await self._push_frames(SILENT_FRAME, audio_ms)

    async def complete_transcription(self, text):
        self.futures[-1].set_result(text)
        for _ in range(LOOP_ITERATIONS_PER_RESULT):
            await asyncio.sleep(0)

    async def _push_frames(self, frame, audio_ms):
        for _ in range(audio_ms // FRAME_MS):
            self._stream.push(frame, voiced=frame is SPEECH_FRAME)
            await asyncio.sleep(0)


@asynccontextmanager
async def open_stream():
    driver = StreamDriver()
    reader_task = asyncio.create_task(driver.read_transcripts())
    yield driver
    assert reader_task.cancel()
    await asyncio.wait([reader_task])


@use_virtual_time
async def test_short_pause_yields_text_and_long_pause_yields_final():
    async with open_stream() as driver:
        await driver.push_silence(2000)
        await driver.push_speech(400)
        await driver.push_silence(100)
        await driver.complete_transcription("Yes.")
        await driver.push_silence(500)
    assert driver.clip_durations_ms == [400 + 400 + 100]
    assert driver.transcripts == [
        Transcript("", segment=0, pending=True),
        Transcript("Yes.", segment=0),
        Transcript("Yes.", segment=0, final=True),
    ]


@use_virtual_time
async def test_resumed_speech_makes_segment_pending_again():
    async with open_stream() as driver:
        await driver.push_speech(300)
        await driver.push_silence(100)
        await driver.complete_transcription("Book")
        await driver.push_speech(20)
        assert driver.transcripts[-1] == Transcript("Book", segment=0, pending=True)


@use_virtual_time
async def test_interims_back_off_and_omit_incomplete_word():
    async with open_stream() as driver:
        for _ in range(100):
            await driver.push_speech(100)
            if driver.futures and not driver.futures[-1].done():
                await driver.complete_transcription("Wait a sec")
    assert driver.clip_durations_ms == [700, 2100, 4900]
    assert driver.transcripts[-1] == Transcript("Wait a", segment=0, pending=True)


@use_virtual_time
async def test_single_incomplete_word_is_not_reported():
    async with open_stream() as driver:
        await driver.push_speech(800)
        await driver.complete_transcription("was")
    assert driver.transcripts == [Transcript("", segment=0, pending=True)]


@use_virtual_time
async def test_pause_cancels_interim_and_segments_are_transcribed_in_order():
    async with open_stream() as driver:
        await driver.push_speech(800)
        await driver.push_silence(700)
        assert driver.futures[0].cancelled()
        await driver.push_speech(200)
        await driver.push_silence(700)
        await driver.complete_transcription("Hello.")
        await driver.complete_transcription("")
    assert driver.transcripts == [
        Transcript("", segment=0, pending=True),
        Transcript("", segment=1, pending=True),
        Transcript("Hello.", segment=0, final=True),
        Transcript("", segment=1, final=True),
    ]


@use_virtual_time
async def test_cancelling_stream_cancels_transcription():
    async with open_stream() as driver:
        await driver.push_speech(800)
    assert [future.cancelled() for future in driver.futures] == [True]


@use_virtual_time
async def test_slow_transcription_repeats_pending_and_every_segment_gets_a_final():
    heartbeats = {Transcript("", segment=number, pending=True) for number in (0, 1)}
    async with open_stream() as driver:
        for _ in range(2):
            await driver.push_speech(200)
            await driver.push_silence(700)
        for _ in range(19):
            driver.transcripts.clear()
            await asyncio.sleep(2.5)
            assert set(driver.transcripts) == heartbeats
        driver.transcripts.clear()
        await driver.complete_transcription("Yes.")
        await driver.complete_transcription("")
        await asyncio.sleep(60)
    assert driver.transcripts == [
        Transcript("Yes.", segment=0, final=True),
        Transcript("", segment=1, final=True),
    ]
