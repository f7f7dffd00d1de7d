"""The public interface of a session."""

import asyncio
import threading

import pykka

from cueline import Agent, ChatMessage, Speech, Transcript, events
from cueline.actors.speech.queue import SpeechQueue
from cueline.simulator import run_virtual
from cueline.simulator.fakes import FakeTTS
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


@use_virtual_time
async def test_session_ends_with_one_closed_event_and_leaks_no_resources():
    initial_thread_count = threading.active_count()
    async with open_session(Agent(greeting="Hello!")) as (session, transport):
        await run_text_turn(session)
        transport.disconnect()
        all_events = [event async for event in session.events()]
    closed_events = [event for event in all_events if isinstance(event, events.Closed)]
    assert closed_events == [all_events[-1]] == [events.Closed("hang-up")]
    assert [event async for event in session.events()] == all_events
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert pykka.ActorRegistry.get_all() == []
    assert threading.active_count() <= initial_thread_count
    assert (await session.say("Too late.")).heard == ""


@use_virtual_time
async def test_idle_session_has_no_timer():
    async with open_session() as (session, transport):
        await transport.send_speech(400, Transcript("Hello there.", final=True))
        await asyncio.sleep(20)
        assert session.state == "idle"
        assert [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()] == []


@use_virtual_time
async def test_handle_reports_the_played_text_without_word_times():
    async with open_session() as (session, _):
        finished_speech = await session.say("One two.")
        handle = session.say("Alpha bravo delta gamma sigma omega.")
        await asyncio.sleep(1)
        session.interrupt()
        assert finished_speech.heard == "One two."
        assert finished_speech.ending == "finished"
        assert (await handle).heard == "Alpha bravo"
        assert (await handle).ending == "cut"


@use_virtual_time
async def test_prerecorded_audio_is_played_unchanged():
    audio = Speech(bytes(range(250)) * 100, 8000)
    tts = FakeTTS()
    async with open_session(tts=tts) as (session, transport):
        await session.say("A jingle", audio=audio)
        assert b"".join(chunk.speech.pcm for chunk in transport.played_chunks) == audio.pcm
        assert session.history == (ChatMessage("assistant", "A jingle"),)
        assert "A jingle" not in tts.texts


@use_virtual_time
async def test_exported_history_initializes_the_next_session():
    async def work() -> None:
        pass

    async with open_session(Agent(tools=[work])) as (first_session, _):
        await run_text_turn(first_session)
    exported_history = [message.to_openai() for message in first_session.history]
    async with open_session(Agent(tools=[work]), history=exported_history) as (second_session, _):
        await run_text_turn(second_session)
    assert second_session.history[6].content.startswith("NOT run")
    assert second_session.history[:4] == first_session.history
    assert len({tool_call.id for message in second_session.history for tool_call in message.calls}) == 2


def test_repeated_crash_closes_only_that_session_and_keeps_its_tool_result(monkeypatch):
    original_queue_say = SpeechQueue._queue_say

    def crash_on_empty_text(self, say):
        if not say.text:
            raise RuntimeError("injected failure")
        return original_queue_say(self, say)

    monkeypatch.setattr(SpeechQueue, "_queue_say", crash_on_empty_text)

    async def work() -> str:
        await asyncio.sleep(3)
        return "booked"

    async def run_session():
        async with (
            open_session(Agent(tools=[work])) as (crashing_session, _),
            open_session() as (other_session, transport),
        ):
            crashing_session.send_text("Go.")
            await asyncio.sleep(1)
            await crashing_session.say("")
            await run_text_turn(other_session)
            assert transport.played_text == "All done."
            assert [event async for event in crashing_session.events()][-1] == events.Closed("error")
            assert crashing_session.history[-1].content == "booked"

    run_virtual(run_session())
