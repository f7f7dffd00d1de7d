"""The confirmation prompt and `Verbatim` text of a sensitive tool, in the journal and after a resume."""

import asyncio

import pytest

from cueline import Agent, Verbatim, tool
from cueline.events import SpeechEnded
from cueline.simulator.fakes import KeywordLLM, build_tool_call
from tests.support.clinic import MemoryJournal
from tests.support.manual_session import collect_events, open_session, run_text_turn, use_virtual_time


@tool(sensitive=True, confirm="Pay from account {account}?")
async def pay(account: str) -> Verbatim:
    return Verbatim("Your balance is plentiful. That is all that I can see today.")


@tool(sensitive=True, read_only=True)
async def get_balance() -> Verbatim:
    return Verbatim("Your balance is plentiful.")


def open_journaled_session(journal):
    routes = {
        "Pay": build_tool_call("pay", account="marigold"),
        "Balance": build_tool_call("get_balance"),
        "": "Reported by the model.",
    }
    agent = Agent(tools=[pay, get_balance])
    return open_session(agent, llm=KeywordLLM(routes), journal=journal, call_id="c1")


@pytest.mark.parametrize("turns", [["Pay.", "Yes."], ["Balance."]])
@use_virtual_time
async def test_spoken_text_is_withheld_from_the_journal_and_not_repeated(turns):
    journal = MemoryJournal()
    async with open_journaled_session(journal) as (session, transport):
        for turn in [*turns, "Anything else?"]:
            await run_text_turn(session, turn)
    assert "plentiful" in transport.played_text
    assert ("marigold" in transport.played_text) == ("Pay." in turns)
    stored_rows = b"".join(journal.rows)
    assert b"plentiful" not in stored_rows
    assert b"marigold" not in stored_rows
    async with open_journaled_session(journal) as (session, transport):
        await asyncio.sleep(10)
    assert transport.played_text == "Reported by the model."  # the reply to the resume itself
    replies = [message.content for message in session.history if message.role == "assistant"]
    assert replies.count("[withheld]") == len(turns)


@pytest.mark.parametrize("last_played_word", ["balance", "today"])
@use_virtual_time
async def test_model_reports_a_result_whose_withheld_text_was_cut_by_a_kill(last_played_word):
    journal = MemoryJournal()
    async with open_journaled_session(journal) as (session, transport):
        await run_text_turn(session, "Pay.")
        session.send_text("Yes.")
        await transport.wait_for_word(last_played_word)
        snapshot = journal.take_snapshot()
    async with open_journaled_session(snapshot) as (session, transport):
        speech_events = collect_events(session, SpeechEnded)
        await asyncio.sleep(10)
    assert [event.heard for event in speech_events] == ["Reported by the model."]


@use_virtual_time
async def test_withheld_prompt_cannot_be_confirmed_after_a_resume():
    journal = MemoryJournal()
    async with open_journaled_session(journal) as (session, transport):
        await run_text_turn(session, "Pay.")
        await asyncio.sleep(1)
        snapshot = journal.take_snapshot()
    async with open_journaled_session(snapshot) as (session, transport):
        await asyncio.sleep(10)
        await run_text_turn(session, "Yes.")
    assert "plentiful" not in transport.played_text
    assert "withheld" not in transport.played_text
    assert transport.played_text.endswith("Reported by the model.")
