"""Storing the intent of a write, and resuming a session from its journal."""

import asyncio
import dataclasses

import pytest

from cueline import Agent, ChatMessage, JournalError, SQLiteJournal, events, tool
from cueline.actors.tools import result_text
from cueline.journal import read_call
from cueline.messages.tools import ToolIntentDeclared
from cueline.simulator.fakes import CommandLLM, wait_until
from tests.support.clinic import Clinic, MemoryJournal, get_history_tool_outputs, read_errors, read_events
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


def open_journaled_session(journal, agent, **options):
    return open_session(agent, **{"llm": CommandLLM(), "journal": journal, "call_id": "c1"} | options)


async def get_journal_killed_during_write(clinic):
    journal = MemoryJournal()
    async with open_journaled_session(journal, clinic.agent) as (session, _):
        session.send_text("book")
        await wait_until(lambda: clinic.idempotency_keys)
        return journal.take_snapshot()


@use_virtual_time
async def test_intent_is_stored_before_write_starts_and_result_after_it_ends(tmp_path):
    async def read_stored_writes():
        reader = SQLiteJournal(tmp_path / "calls.db")
        writes = (await read_call(reader, "c1")).writes
        await reader.close()
        return [(write.call.name, write.in_flight, write.output) for write in writes]

    async def book(day: str) -> str:
        writes_at_start.extend(await read_stored_writes())
        return "Booked."

    writes_at_start = []
    async with open_journaled_session(tmp_path / "calls.db", Agent(tools=[book])) as (session, _):
        await run_text_turn(session, "book")
        assert await read_stored_writes() == [("book", False, "Booked.")]
    assert writes_at_start == [("book", True, "")]


@use_virtual_time
async def test_slow_journal_delays_write_but_not_reads_or_speech():
    clinic = Clinic()
    journal = MemoryJournal()
    journal.intent_delay_seconds = 4
    lookup_tool = tool(lambda: "Free.", name="look", read_only=True)
    async with open_journaled_session(journal, Agent(tools=[clinic.book, lookup_tool])) as (
        session,
        transport,
    ):
        await run_text_turn(session, "look")
        assert not journal.get_entries(ToolIntentDeclared.__name__)
        session.send_text("book")
        await session.say("Bear with me.")
        assert transport.played_text.endswith("Bear with me.")
        assert not clinic.idempotency_keys
        await session.wait_idle()
    assert clinic.booked_days == ["Tuesday"]


@pytest.mark.parametrize(
    ("journal_attributes", "expected_error"),
    [({"error": OSError("disk full")}, "disk full"), ({"intent_delay_seconds": 999}, "within 5 s")],
)
@use_virtual_time
async def test_no_write_starts_while_journal_is_failing(journal_attributes, expected_error):
    clinic = Clinic()
    journal = MemoryJournal()
    async with open_journaled_session(journal, clinic.agent) as (session, _):
        vars(journal).update(journal_attributes)
        await run_text_turn(session, "book")
        assert clinic.idempotency_keys == []
        assert get_history_tool_outputs(session) == [result_text.NOT_STORED]
        journal.error = None
        journal.intent_delay_seconds = 0
        await asyncio.sleep(10)
        await run_text_turn(session, "book")
    ((source, message),) = await read_errors(session)
    assert source == "journal"
    assert expected_error in message
    assert clinic.booked_days == ["Tuesday"]
    assert (await read_call(journal, "c1")).history == session.history


@use_virtual_time
async def test_close_is_bounded_and_reports_unstored_entries():
    journal = MemoryJournal()
    get_time = asyncio.get_running_loop().time
    async with open_journaled_session(journal, Agent()) as (session, _):
        journal.error = OSError("disk full")
        await run_text_turn(session, "Hello?")
        close_start_seconds = get_time()
    assert get_time() - close_start_seconds < 11
    assert "could not be stored" in (await read_errors(session))[-1][1]


@pytest.mark.parametrize("interruption", ["interrupt", "speak", "hang up"])
@use_virtual_time
async def test_write_interrupted_while_storing_intent_never_starts(interruption):
    clinic = Clinic()
    journal = MemoryJournal()
    journal.intent_delay_seconds = 2
    async with open_journaled_session(journal, clinic.agent) as (session, transport):
        session.send_text("book")
        await asyncio.sleep(1.5)
        actions = {
            "interrupt": session.interrupt,
            "speak": lambda: session.send_text("No, wait."),
            "hang up": transport.disconnect,
        }
        actions[interruption]()
        await asyncio.sleep(10)
    assert len(journal.get_entries(ToolIntentDeclared.__name__)) == 1
    assert clinic.idempotency_keys == []
    assert (await read_call(journal, "c1")).writes == ()
    async with open_journaled_session(journal, clinic.agent) as (session, _):
        await run_text_turn(session, "book")
    assert [output.split(":")[0] for output in get_history_tool_outputs(session)] == [
        "NOT run",
        "Booked Tuesday.",
    ]


@use_virtual_time
async def test_resumed_session_has_history_and_repeats_no_greeting_or_write(tmp_path):
    clinic = Clinic()
    initial_history = [ChatMessage("user", "From the chat.")]
    async with open_journaled_session(tmp_path / "calls.db", clinic.agent, history=initial_history) as (
        first_session,
        _,
    ):
        await first_session.wait_idle()
        await run_text_turn(first_session, "book")
    async with open_journaled_session(tmp_path / "calls.db", clinic.agent, history=initial_history) as (
        second_session,
        transport,
    ):
        assert second_session.history == first_session.history
        await second_session.wait_idle()
        await run_text_turn(second_session, "book")
    async with open_journaled_session(tmp_path / "calls.db", clinic.agent, call_id="c2") as (
        unrelated_session,
        _,
    ):
        assert unrelated_session.history == ()
    assert not first_session.resumed
    assert second_session.resumed
    assert not unrelated_session.resumed
    assert await read_events(second_session, events.Resumed) == [events.Resumed("session")]
    assert "Hello" not in transport.played_text
    assert clinic.booked_days == ["Tuesday"]
    assert get_history_tool_outputs(second_session)[1].startswith("NOT run")


@pytest.mark.parametrize("day", ["Tuesday", "tues"])
@use_virtual_time
async def test_write_running_at_kill_is_unknown_and_not_repeated(day, log):
    clinic = Clinic()
    journal = await get_journal_killed_during_write(clinic)
    async with open_journaled_session(journal, clinic.agent, llm=CommandLLM(book={"day": day})) as (
        session,
        transport,
    ):
        await session.wait_idle()
        assert transport.played_text == "That is settled."
        await run_text_turn(session, "book")
    assert len(clinic.idempotency_keys) == 1
    assert [output.split(":")[0][:7] for output in get_history_tool_outputs(session)] == [
        "Outcome",
        "NOT run",
    ]
    assert [write.state for write in (await read_call(journal, "c1")).writes] == ["unknown"]
    assert "c1: the outcome of book is unknown" in "".join(log)


@use_virtual_time
async def test_write_with_again_gets_new_idempotency_key():
    clinic = Clinic()
    journal = await get_journal_killed_during_write(clinic)
    async with open_journaled_session(
        journal, clinic.agent, llm=CommandLLM(book={"day": "Tuesday", "again": True})
    ) as (session, _):
        await session.wait_idle()
        await run_text_turn(session, "book")
    assert len(set(clinic.idempotency_keys)) == 2


@use_virtual_time
async def test_session_resumes_from_journal_truncated_at_any_row():
    complete_journal = MemoryJournal()
    async with open_journaled_session(complete_journal, Clinic().agent) as (session, _):
        await session.wait_idle()
        await run_text_turn(session, "book")
    assert len(complete_journal.rows) > 10
    for row_count in range(1, len(complete_journal.rows) + 1):
        clinic = Clinic()
        journal = MemoryJournal(complete_journal.rows[:row_count])
        intent_count = len(journal.get_entries(ToolIntentDeclared.__name__))
        async with open_journaled_session(journal, clinic.agent) as (session, _):
            await session.wait_idle()
            await run_text_turn(session, "book")
        assert len(clinic.idempotency_keys) + intent_count == 1, row_count
        assert await read_errors(session) == [], row_count


@use_virtual_time
async def test_reconnect_supersedes_old_session_and_receives_its_write_result():
    clinic = Clinic()
    journal = MemoryJournal()
    async with open_journaled_session(journal, clinic.agent) as (old_session, _):
        old_session.send_text("book")
        await wait_until(lambda: clinic.idempotency_keys)
        async with open_journaled_session(journal, clinic.agent) as (new_session, _):
            assert get_history_tool_outputs(new_session)[0].startswith("Outcome unknown")
            await wait_until(lambda: get_history_tool_outputs(new_session) == ["Booked Tuesday."])
            await old_session.wait_closed()
    assert await read_events(old_session, events.Closed) == [events.Closed("superseded")]
    assert len(clinic.idempotency_keys) == 1


@use_virtual_time
async def test_superseded_session_starts_no_write():
    clinic = Clinic()
    journal = MemoryJournal()
    async with open_journaled_session(journal, clinic.agent) as (old_session, _):
        await old_session.wait_idle()
        async with open_journaled_session(journal, clinic.agent):
            old_session.send_text("book")
            await old_session.wait_closed()
    assert clinic.idempotency_keys == []


@pytest.mark.parametrize("is_declared", [True, False])
@use_virtual_time
async def test_session_resumes_with_handoff_target(is_declared):
    clinic = Clinic()
    journal = MemoryJournal()
    llm = CommandLLM()
    desk_agent = dataclasses.replace(clinic.agent, name="desk", instructions="Book it.")
    front_agent = Agent(
        handoffs=[desk_agent] if is_declared else [], tools=[tool(lambda: desk_agent, name="pass_on")]
    )
    async with open_journaled_session(journal, front_agent) as (session, _):
        await run_text_turn(session, "transfer_to_desk" if is_declared else "pass_on")
        await run_text_turn(session, "book")
    async with open_journaled_session(
        journal, front_agent, llm=llm, agents=[] if is_declared else [desk_agent]
    ) as (session, transport):
        await session.wait_idle()
        await run_text_turn(session, "book")
    assert session.agent is desk_agent
    assert llm.requests[0].messages[0].content == "Book it."
    assert clinic.booked_days == ["Tuesday"]
    assert "Hello" not in transport.played_text


@use_virtual_time
async def test_confirmation_prompt_from_earlier_session_confirms_nothing():
    clinic = Clinic()
    journal = MemoryJournal()
    agent = Agent(tools=[tool(clinic.book, confirm="Book {day}?")])
    async with open_journaled_session(journal, agent) as (session, _):
        await run_text_turn(session, "book")
    async with open_journaled_session(journal, agent) as (session, transport):
        await run_text_turn(session, "Yes.")
        assert clinic.idempotency_keys == []
        assert transport.played_text.endswith("Book Tuesday?")
        await run_text_turn(session, "Yes.")
    assert clinic.booked_days == ["Tuesday"]


@use_virtual_time
async def test_unresponsive_journal_prevents_session_start():
    journal = MemoryJournal()
    journal.read = lambda *_: asyncio.Event().wait()
    with pytest.raises(JournalError, match="did not respond within 5 s"):
        async with open_journaled_session(journal, Agent()):
            pass
