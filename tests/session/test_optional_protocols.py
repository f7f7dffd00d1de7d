"""The optional parts of the provider and transport protocols."""

import asyncio

import pytest

from cueline import Agent, Speech, Transcript
from cueline.simulator import run_virtual
from cueline.simulator.fakes import SPEECH_FRAME, FakeTransport
from tests.support.manual_session import WorkToolLLM, open_session, use_virtual_time


@use_virtual_time
async def test_stt_can_control_endpointing():
    async with open_session() as (session, transport):
        await transport.send_speech(400, Transcript("That is all.", final=True, turn_ends=False))
        await asyncio.sleep(1)
        assert session.state == "listening"
        transport.stt.send_transcript(Transcript("", turn_ends=True))
        await asyncio.sleep(0.05)
        assert session.state == "speaking"


@pytest.mark.parametrize(("probability", "expected_delay_ms"), [(0.9, 300), (0.1, 2000), (None, 500)])
def test_turn_model_sets_the_endpointing_delay(probability, expected_delay_ms):
    class FixedTurnModel:
        async def finished(self, text, audio):
            assert text == "around three"
            assert audio.count(SPEECH_FRAME) == 20
            return probability if probability else await asyncio.Event().wait()

    async def run_session():
        async with open_session(turn_model=FixedTurnModel()) as (_, transport):
            await transport.send_speech(400, Transcript("around three", final=True))
            await asyncio.sleep(3)
            return transport.played_words[0].start

    assert run_virtual(run_session()) == 400 + expected_delay_ms


@use_virtual_time
async def test_pending_transcript_keeps_the_turn_open():
    async with open_session() as (session, transport):
        await transport.send_speech(400, Transcript("Cancel it.", final=True, segment=0))
        await transport.send_speech(400, Transcript("", pending=True, segment=1))
        await asyncio.sleep(1.5)
        transport.stt.send_transcript(Transcript("No, keep it.", final=True, segment=1))
        await asyncio.sleep(3)
    assert session.history[0].content == "Cancel it. No, keep it."


@use_virtual_time
async def test_transcripts_without_segment_numbers_are_assigned_to_their_turns():
    async with open_session() as (session, transport):
        await transport.send_speech(400, Transcript("when are you open"))  # The final arrives one turn late.
        await asyncio.sleep(3)
        await transport.send_speech(400, Transcript("is parking free"))
        transport.stt.send_transcript(Transcript("When are you open?", final=True))
        transport.stt.send_transcript(Transcript("Is parking free?", final=True))
        await asyncio.sleep(3)
    assert [message.content for message in session.history if message.role == "user"] == [
        "When are you open?",
        "Is parking free?",
    ]


@use_virtual_time
async def test_extended_backchannel_is_stored_once():
    async def work() -> None:
        await asyncio.sleep(4)

    async with open_session(Agent(tools=[work])) as (session, transport):
        session.send_text("Go.")
        await transport.send_speech(400, Transcript("Okay", segment=0))
        await asyncio.sleep(0.55)
        await transport.send_speech(400, Transcript("Okay, thanks.", final=True, segment=0))
        await session.wait_idle()
    assert [message.content for message in session.history if message.role == "user"] == [
        "Go.",
        "Okay",
        "thanks.",
    ]


@use_virtual_time
async def test_llm_cache_is_prewarmed_with_the_instructions_and_the_greeting():
    class PrewarmingLLM(WorkToolLLM):
        async def prime(self, request):
            self.requests.append([message.content for message in request.messages])

    llm = PrewarmingLLM()
    async with open_session(Agent(instructions="Be kind.", greeting="Hello!"), llm=llm) as (session, _):
        await session.wait_idle()
    assert llm.requests == [["Be kind."], ["Be kind.", "Hello!"]]


@use_virtual_time
async def test_transport_lag_delays_the_utterance_end_and_shortens_the_played_text():
    class LaggingTransport(FakeTransport):
        def unplayed_ms(self):
            return max(0, self.playout_end_ms + 500 - self.now())

        def show(self, event):
            raise KeyError  # An exception from `show` must not affect the session.

    async with open_session(transport=LaggingTransport()) as (session, transport):
        await session.say("One. Two.")
        assert transport.played_chunks[1].start_ms == pytest.approx(transport.played_chunks[0].end_ms, abs=1)
        assert transport.now() == pytest.approx(transport.playout_end_ms + 500, abs=1)
        handle = session.say("Alpha bravo delta gamma sigma omega.")
        await asyncio.sleep(1)
        session.interrupt()
        assert (await handle).heard == "Alpha"


@use_virtual_time
async def test_transport_receives_every_word_from_a_fast_tts_without_word_times():
    class UntimedTTS:
        async def synthesize(self, text):
            for _ in range(len(text) // 2):
                await asyncio.sleep(0.1)
                yield Speech(bytes(3200), 16_000)

    async with open_session(tts=UntimedTTS()) as (session, transport):
        await session.say("One two three four five six seven.")
    assert transport.played_text == "One two three four five six seven."


@use_virtual_time
async def test_utterance_ends_if_the_transport_drains_between_two_position_reads():
    class DrainingTransport(FakeTransport):
        def unplayed_ms(self):
            return next(unplayed_samples_ms, 0) if self.now() >= self.playout_end_ms else 0

    unplayed_samples_ms = iter([0.4])
    async with open_session(transport=DrainingTransport()) as (session, _), asyncio.timeout(5):
        assert (await session.say("Hi.")).ending == "finished"


@use_virtual_time
async def test_input_audio_can_arrive_in_chunks_of_any_size():
    async with open_session() as (session, transport):
        handle = session.say("One two three four five six seven eight.")
        await asyncio.sleep(0.5)
        audio = SPEECH_FRAME * 10
        chunk_bytes = 333
        for offset in range(0, len(audio), chunk_bytes):
            transport.send_input(audio[offset : offset + chunk_bytes])
        await asyncio.sleep(0.1)
        assert transport.playout_end_ms <= 501
        # Playout resumes although no silent frame marks the end of the user's speech.
        assert (await handle).ending == "finished"
