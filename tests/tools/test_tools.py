"""Tool functions in a running session."""

import asyncio
import threading

import pytest

from cueline import Agent, ToolContext, tool
from cueline.simulator import run_virtual
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


@use_virtual_time
async def test_tool_can_await_say_and_then_close_session():
    async def work(ctx: ToolContext) -> str:
        await ctx.say("Goodbye.")
        ctx.session.close()
        return "hung up"

    async with open_session(Agent(tools=[work])) as (session, transport):
        session.send_text("Bye.")
        await session.wait_closed()
    assert transport.played_text == "Goodbye."
    assert session.history[-1].content == "hung up"


@use_virtual_time
async def test_read_only_tool_can_await_say():
    @tool(read_only=True)
    async def work(ctx: ToolContext) -> None:
        await ctx.say("Looking.")

    async with open_session(Agent(tools=[work])) as (session, transport):
        await run_text_turn(session)
    assert transport.played_text == "Looking. All done."


@use_virtual_time
async def test_awaited_say_ends_when_session_closes():
    async def work(ctx: ToolContext) -> str:
        await ctx.say("This will take a good long while, I am afraid.")
        return (await ctx.say("Still there?")).ending

    async with open_session(Agent(tools=[work])) as (session, transport):
        session.send_text("Go.")
        await asyncio.sleep(0.5)
    assert transport.now() < 1000
    assert session.history[-1].content == "cut"


@use_virtual_time
async def test_blocking_synchronous_tool_does_not_delay_other_sessions():
    unblock_event = threading.Event()

    def work(ctx: ToolContext) -> int:
        ctx.say("Hi").wait()
        unblock_event.wait(30)
        return len(ctx.session.history)

    async with (
        open_session(Agent(tools=[work])) as (blocked_session, _),
        open_session() as (other_session, other_transport),
    ):
        blocked_session.send_text("Go.")
        await run_text_turn(other_session)
        assert other_transport.played_text == "All done."
        assert blocked_session.state == "working"
        unblock_event.set()
        await blocked_session.wait_idle()
    assert [message.content for message in blocked_session.history if message.role == "tool"] == ["2"]


@use_virtual_time
async def test_tool_that_ignores_cancellation_is_abandoned_as_unknown():
    stop_event = asyncio.Event()

    async def work() -> None:
        while not stop_event.is_set():
            with pytest.raises(asyncio.CancelledError):
                await asyncio.sleep(1000)

    async with open_session(Agent(tools=[work])) as (session, transport):
        session.send_text("Go.")
        await asyncio.sleep(1)
    stop_event.set()
    assert transport.now() <= 12_000
    assert "unknown" in session.history[-1].content


@use_virtual_time
async def test_write_completes_when_application_task_is_cancelled():
    sessions = []

    async def work() -> str:
        await asyncio.sleep(3)
        return "booked"

    async def run_application():
        async with open_session(Agent(tools=[work])) as (session, _):
            sessions.append(session)
            await run_text_turn(session)

    task = asyncio.create_task(run_application())
    await asyncio.sleep(1)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert sessions[0].history[-1].content == "booked"


@use_virtual_time
async def test_idempotency_keys_differ_per_execution_and_are_stable_across_restarts():
    async def collect_keys(call_id):
        @tool(repeatable=True)
        async def work(ctx: ToolContext) -> None:
            ctx.userdata.append(ctx.idempotency_key)

        async with open_session(Agent(tools=[work]), call_id=call_id, userdata=[]) as (session, _):
            await run_text_turn(session)
            await run_text_turn(session)
        return session.userdata

    first_keys = await collect_keys("a")
    assert first_keys == await collect_keys("a")
    assert len({*first_keys, *await collect_keys("b")}) == 4


@use_virtual_time
async def test_resumed_session_uses_new_idempotency_key_for_second_execution():
    @tool(repeatable=True)
    async def work(ctx: ToolContext) -> str:
        return ctx.idempotency_key

    history = ()
    for _ in range(2):
        async with open_session(Agent(tools=[work]), call_id="a", history=history) as (session, _):
            await run_text_turn(session)
        history = session.history
    assert len({message.content for message in history if message.role == "tool"}) == 2


@use_virtual_time
async def test_method_can_be_a_tool():
    class Counter:
        count = 0

        @tool
        async def work(self) -> dict[str, int]:
            self.count += 1
            return {"count": self.count}

    counter = Counter()
    async with open_session(Agent(tools=[counter.work])) as (session, _):
        await run_text_turn(session)
    assert session.history[2].content == '{"count":1}'
    assert await counter.work() == {"count": 2}
    with pytest.raises(TypeError, match="from an instance"):
        Agent(tools=[Counter.work])


def test_logged_traceback_omits_variable_values(log):
    def raise_key_error(key):
        raise KeyError

    async def work() -> None:
        key = "sk-" + "private"
        raise_key_error(key)

    async def run_test():
        async with open_session(Agent(tools=[work])) as (session, _):
            await run_text_turn(session)

    run_virtual(run_test())
    assert "raise_key_error(key)" in "".join(log)
    assert "sk-private" not in "".join(log)
