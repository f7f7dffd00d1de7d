"""Changes made by `Session.update` persist across a resume."""

import asyncio
import functools

import pytest

from cueline import Agent, ToolContext, tool
from cueline.messages.session import Interrupted
from cueline.simulator.fakes import CommandLLM, wait_until
from tests.support.clinic import MemoryJournal, get_history_tool_outputs, inject_crash, read_errors
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


async def pay() -> str:
    return "Paid."


@tool(read_only=True)
async def get_balance() -> str:
    return "40 dollars"


confirmed_pay = tool(pay, confirm="Pay now?")


class Account:
    def __init__(self, owner):
        self.owner = owner

    async def log_in(self) -> str:
        return "Logged in."

    @tool
    async def get_owner(self) -> str:
        return self.owner


def open_journaled_session(agent, journal, **options):
    return open_session(agent, llm=CommandLLM(pay={}), journal=journal, call_id="c1", **options)


def get_tool_names(session):
    return [agent_tool.name for agent_tool in session.agent.tools]


async def create_journal(agent, *updates):
    journal = MemoryJournal()
    async with open_journaled_session(agent, journal) as (session, _):
        for changes in updates:
            session.update(**changes)
        await asyncio.sleep(0.1)
        return journal.take_snapshot()


@use_virtual_time
async def test_revoked_tool_and_new_instructions_survive_resumes_and_a_crash():
    agent = Agent(instructions="Take payments.", tools=[pay, get_balance])
    journal = await create_journal(agent, {"tools": [get_balance]}, {"instructions": "Locked out."})
    for _ in range(2):
        async with open_journaled_session(agent, journal) as (session, _):
            inject_crash(session, "ToolExecutor", Interrupted)
            await run_text_turn(session, "pay")
        assert session.agent.instructions == "Locked out."
        assert get_tool_names(session) == ["get_balance"]
        assert "there is no tool named 'pay'" in get_history_tool_outputs(session)[-1]


@pytest.mark.parametrize("added_tool", [pay, get_balance, confirmed_pay])
@use_virtual_time
async def test_module_level_tool_is_restored(added_tool):
    agent = Agent(tools=[Account("A").log_in])
    journal = await create_journal(agent, {"tools": [added_tool]})
    async with open_journaled_session(agent, journal) as (session, _):
        assert session.agent.tool_infos == Agent(tools=[added_tool]).tool_infos


@use_virtual_time
async def test_method_is_restored_from_the_new_instance():
    account = Account("old")
    journal = await create_journal(
        Agent(tools=[account.log_in]), {"tools": [account.log_in, account.get_owner]}
    )
    async with open_journaled_session(Agent(tools=[Account("new").log_in]), journal) as (session, _):
        await run_text_turn(session, "get_owner")
    assert get_tool_names(session) == ["log_in", "get_owner"]
    assert get_history_tool_outputs(session) == ["new"]


@use_virtual_time
async def test_livekit_tools_are_restored():
    function_tool = pytest.importorskip("livekit.agents").function_tool

    class Desk:
        @function_tool
        async def look_up(self) -> str:
            return "Found."

        @function_tool
        async def cancel(self) -> str:
            return "Cancelled."

    desk = Desk()
    journal = await create_journal(Agent(tools=[desk.look_up, pay]), {"tools": [desk.look_up, desk.cancel]})
    async with open_journaled_session(Agent(tools=[Desk().look_up, pay]), journal) as (session, _):
        assert get_tool_names(session) == ["look_up", "cancel"]


@use_virtual_time
async def test_restricted_variant_does_not_restore_the_declared_tool(log):
    tools_on_enter = []
    agent = Agent(tools=[pay], on_enter=lambda session: tools_on_enter.append(get_tool_names(session)))
    journal = await create_journal(agent, {"tools": [tool(pay, confirm="Are you sure?")]})
    async with open_journaled_session(agent, journal) as (session, _):
        await session.wait_idle()
    assert tools_on_enter[-1] == []
    assert "The tool pay from update() cannot be restored" in "".join(log)


@pytest.mark.parametrize("tool_kind", ["closure", "partial", "method"])
@use_virtual_time
async def test_unresolvable_tool_works_until_the_resume(tool_kind):
    async def refund() -> str:
        return "Refunded."

    added_tools = {"closure": refund, "partial": functools.partial(refund), "method": Account("A").log_in}
    agent = Agent(tools=[pay])
    journal = MemoryJournal()
    async with open_journaled_session(agent, journal) as (session, _):
        session.update(tools=[added_tools[tool_kind], get_balance])
        await run_text_turn(session, get_tool_names(session)[0])
    assert get_history_tool_outputs(session) == ["Logged in." if tool_kind == "method" else "Refunded."]
    assert await read_errors(session) == []
    async with open_journaled_session(agent, journal) as (session, _):
        assert get_tool_names(session) == ["get_balance"]


@pytest.mark.parametrize("name", ["billing", ""])
@use_virtual_time
async def test_update_applies_to_its_own_agent_on_a_later_handoff(name):
    front_agent = Agent(name="front", tools=[pay])
    billing_agent = Agent(name=name, tools=[pay, get_balance])
    journal = MemoryJournal()
    async with open_journaled_session(front_agent, journal) as (session, _):
        session.hand_off(billing_agent)
        session.update(tools=[get_balance])
        session.hand_off(front_agent)
    async with open_journaled_session(front_agent, journal) as (session, _):
        assert get_tool_names(session) == ["pay"]
        session.hand_off(billing_agent)
        assert get_tool_names(session) == ["get_balance"]


@use_virtual_time
async def test_superseded_session_revokes_tools_but_adds_none():
    async def check_pin(ctx: ToolContext) -> str:
        await asyncio.sleep(2)
        ctx.session.update(instructions="Stale.", tools=[pay, get_balance])
        return "Locked out."

    agent = Agent(tools=[check_pin, pay])
    journal = MemoryJournal()
    async with open_journaled_session(agent, journal) as (superseded_session, _):
        superseded_session.send_text("check_pin")
        await wait_until(lambda: superseded_session.state == "working")
        await asyncio.sleep(0.1)
        async with open_journaled_session(agent, journal) as (session, _):
            await asyncio.sleep(5)
            assert session.agent.instructions == ""
            assert get_tool_names(session) == ["pay"]
    async with open_journaled_session(agent, journal) as (session, _):
        assert get_tool_names(session) == ["pay"]
