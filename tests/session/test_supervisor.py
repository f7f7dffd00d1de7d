"""Recovery from actor crashes."""

import asyncio

import pykka
import pytest

from cueline import Agent, Settings, ToolContext, events
from cueline.actors import ACTOR_CLASSES
from cueline.messages.session import Closing
from cueline.messages.turns import TextTyped
from cueline.simulator.fakes import CommandLLM, wait_until
from tests.support import scenarios
from tests.support.clinic import Clinic, get_history_tool_outputs, inject_crash, read_errors, read_events
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time

ACTOR_NAMES = [actor_class.__name__ for actor_class in ACTOR_CLASSES]


@pytest.mark.parametrize("journal", [False, True])
@pytest.mark.parametrize("crash_time_ms", [0, 1500, 2400, 3000, 4500])
@pytest.mark.parametrize("actor_name", ACTOR_NAMES)
def test_booking_runs_once_and_is_reported_whichever_actor_crashes(actor_name, crash_time_ms, journal):
    result = scenarios.run_scenario(
        scenarios.build_utterance(500, "Please book Tuesday."),
        greeting="Hello.",
        journal=journal,
        tools={"book": {"takes": 2500, "returns": "zebra", "filler": "Just a second."}},
        model=[scenarios.REPORT_BOOKING_RULE, scenarios.CALL_BOOK_RULE],
        crash=[{"actor": actor_name, "from": crash_time_ms}],
        expect={"runs": {"book": 1}, "heard_once": ["zebra"], "turns": 1},
    )
    assert [event.after for event in scenarios.filter_events(result, events.Resumed)] == ["crash"]
    assert scenarios.get_tool_outputs(result.history) == ["zebra"]


@pytest.mark.parametrize("actor_name", ACTOR_NAMES)
@use_virtual_time
async def test_running_write_is_adopted_and_still_blocks_a_duplicate(actor_name, log):
    clinic = Clinic()
    async with open_session(clinic.agent, llm=CommandLLM()) as (session, transport):
        session.send_text("book")
        await wait_until(lambda: clinic.idempotency_keys)
        inject_crash(session, actor_name, events.Interrupted)
        await run_text_turn(session, "book")
    assert len(clinic.idempotency_keys) == 1
    assert clinic.booked_days == ["Tuesday"]
    outputs = get_history_tool_outputs(session)
    assert [output for output in outputs if not output.startswith("NOT run")] == ["Booked Tuesday."]
    assert "That is settled." in transport.played_text
    assert await read_errors(session) == [("runtime", f"{actor_name}: RuntimeError('a bug')")]
    assert f"{actor_name} crashed" in "".join(log)


@use_virtual_time
async def test_repeated_crashes_close_only_that_session_and_let_its_write_finish():
    clinic = Clinic()
    initial_actor_count = len(pykka.ActorRegistry.get_all())
    async with open_session(llm=CommandLLM()) as (other_session, other_transport):
        initial_tasks = asyncio.all_tasks()
        async with open_session(clinic.agent, llm=CommandLLM()) as (session, _):
            session.send_text("book")
            await wait_until(lambda: clinic.idempotency_keys)
            inject_crash(session, "TurnDetector", TextTyped, crash_count=100)
            session.send_text("one")
            session.send_text("two")
            await session.wait_closed()
        assert asyncio.all_tasks() <= initial_tasks
        await run_text_turn(other_session, "Hello?")
    assert await read_events(session, events.Closed) == [events.Closed("error")]
    assert get_history_tool_outputs(session) == ["Booked Tuesday."]
    assert other_transport.played_text == "Go on."
    assert await read_errors(other_session) == []
    assert len(pykka.ActorRegistry.get_all()) == initial_actor_count


@use_virtual_time
async def test_infrequent_crashes_do_not_close_the_session():
    async with open_session(llm=CommandLLM()) as (session, transport):
        for _ in range(6):
            inject_crash(session, "TurnDetector", TextTyped)
            await run_text_turn(session, "Hello?")
            await asyncio.sleep(30)
    assert transport.played_text.count("Go on.") == len(await read_events(session, events.Resumed)) == 6


@use_virtual_time
async def test_input_that_crashes_an_actor_twice_gets_a_request_to_repeat():
    async with open_session(llm=CommandLLM()) as (session, transport):
        inject_crash(session, "TurnDetector", TextTyped, crash_count=2)
        await run_text_turn(session, "Hello?")
    assert transport.played_text == Settings().language.please_repeat


@pytest.mark.parametrize(("crash_count", "expected_days"), [(1, ["Tuesday"]), (100, [])])
@use_virtual_time
async def test_close_completes_even_if_it_crashes(crash_count, expected_days):
    clinic = Clinic()
    async with open_session(clinic.agent, llm=CommandLLM()) as (session, _):
        session.send_text("book")
        await wait_until(lambda: clinic.idempotency_keys)
        inject_crash(session, "ToolExecutor", Closing, crash_count)
    assert await read_events(session, events.Closed) == [events.Closed("application")]
    assert clinic.booked_days == expected_days
    assert get_history_tool_outputs(session) == [f"Booked {day}." for day in expected_days]


@use_virtual_time
async def test_crash_preserves_the_active_agent_and_the_open_sub_agent_task():
    async def ask_address(ctx: ToolContext) -> str:
        return await ctx.run(Agent(instructions="Ask where.", greeting="Where?"))

    llm = CommandLLM(finish={"value": "Elm Street"})
    front_agent = Agent(handoffs=[Agent(name="post", instructions="Send it.", tools=[ask_address])])
    async with open_session(front_agent, llm=llm) as (session, _):
        for text in ("transfer_to_post", "ask_address"):
            await run_text_turn(session, text)
        inject_crash(session, "Speculator", events.Interrupted)
        await run_text_turn(session, "finish")
    assert len(await read_events(session, events.Resumed)) == 1
    assert get_history_tool_outputs(session)[-1] == "Elm Street"
    assert llm.requests[-1].messages[0].content == "Send it."
