"""The `prepare` and `on_turn` hooks."""

import asyncio

from cueline import Agent, ChatMessage, Transcript, events
from tests.support.manual_session import WorkToolLLM, open_session, run_text_turn, use_virtual_time


@use_virtual_time
async def test_prepare_runs_again_for_a_later_turn_with_the_same_text():
    balances = iter(["0", "50"])
    llm = WorkToolLLM()

    async def prepare(session, text):
        return next(balances)

    async with open_session(Agent(prepare=prepare), llm=llm) as (session, _):
        await run_text_turn(session, "Balance?")
        await run_text_turn(session, "Balance?")
    assert [request.messages[-1].content for request in llm.requests] == ["0", "50"]


@use_virtual_time
async def test_prepare_result_reaches_drafts_and_on_turn_runs_once():
    turn_texts = []
    llm = WorkToolLLM()

    async def prepare(session, text):
        return f"Found for: {text}"

    agent = Agent(prepare=prepare, on_turn=lambda session, text: turn_texts.append(text))
    async with open_session(agent, llm=llm) as (session, transport):
        await transport.send_speech(400, Transcript("Opening hours and", final=True))
        await asyncio.sleep(0.5)
        assert turn_texts == []
        assert session.history == ()
        await transport.send_speech(400, Transcript("parking.", final=True))
        await asyncio.sleep(5)
    assert turn_texts == ["Opening hours and parking."]
    assert llm.requests[-1].messages[-1] == ChatMessage("system", "Found for: Opening hours and parking.")
    assert "Found" not in repr(session.history)


@use_virtual_time
async def test_hooks_that_hang_or_raise_do_not_stop_the_reply():
    async def wait_forever(session, text):
        await asyncio.Event().wait()

    async def raise_error(session, text):
        raise KeyError(text)

    async with open_session(Agent(prepare=wait_forever, on_turn=raise_error)) as (session, transport):
        await run_text_turn(session)
    errors = [event async for event in session.events() if isinstance(event, events.ErrorOccurred)]
    assert transport.played_text == "All done."
    assert [error.message.split(":")[0] for error in errors] == ["prepare", "on_turn"]
