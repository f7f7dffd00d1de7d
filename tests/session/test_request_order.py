"""Requests to the ToolExecutor keep their order, also from a watcher and while the session closes."""

import asyncio

from cueline import Agent, Handoff, tool
from cueline.events import AgentChanged, SpeechEnded
from cueline.messages.tools import ToolEnded
from tests.support.clinic import inject_crash, read_events
from tests.support.control_flows import Backend, PhoneTransport, create_session
from tests.support.manual_session import use_virtual_time


async def run_in_watcher(session, action):
    """Call `action` once from a watcher, where the dispatcher is draining, and let the session settle."""
    pending_actions = [action]

    def run_action(event):
        if isinstance(event, SpeechEnded) and pending_actions:
            pending_actions.pop()()

    session.watch(run_action)
    await session.say("Hello.")
    await asyncio.sleep(10)


@use_virtual_time
async def test_interrupt_cancels_a_hang_up_from_the_same_watcher():
    transport = PhoneTransport()
    handles = []
    async with create_session(Agent(), transport) as session:

        def hang_up_and_interrupt():
            handles.append(session.hang_up("Farewell."))
            session.interrupt()

        await run_in_watcher(session, hang_up_and_interrupt)
        assert await handles[0] is False
    assert transport.end_attempts == []


@use_virtual_time
async def test_update_applies_to_the_target_of_a_handoff_from_the_same_watcher():
    async with create_session(Agent(), PhoneTransport()) as session:

        def hand_off_and_update():
            session.hand_off(Backend().billing)
            session.update(instructions="Updated.")

        await run_in_watcher(session, hand_off_and_update)
        assert (session.agent.name, session.agent.instructions) == ("billing", "Updated.")


@use_virtual_time
async def test_handoff_during_close_runs_no_hook_after_a_crash():
    backend = Backend()

    @tool
    async def hand_off():
        await asyncio.sleep(3)
        return Handoff(backend.billing)

    async with create_session(Agent(tools=[hand_off]), PhoneTransport()) as session:
        session.send_text("Run hand_off.")
        inject_crash(session, "ToolExecutor", ToolEnded)
        await asyncio.sleep(1)
    assert await read_events(session, AgentChanged) == [AgentChanged("billing")]
    assert backend.on_enter_count == 0
