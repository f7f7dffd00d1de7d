"""The watchdog reports application code that blocks the event loop."""

import asyncio
import time
from pathlib import Path

import pytest

from cueline import Agent, events, tool
from cueline.runtime import watchdog
from tests.support.clinic import get_history_tool_outputs, read_events
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


async def block_event_loop(*_):
    time.sleep(0.12)  # noqa: ASYNC251


async def work() -> None:
    await asyncio.sleep(1)
    await block_event_loop()


@pytest.mark.parametrize(
    ("agent", "expected_source"),
    [
        (Agent(tools=[work]), "the tool work"),
        (Agent(on_turn=block_event_loop), "the on_turn hook"),
        (Agent(on_enter=block_event_loop), "the on_enter hook"),
        (Agent(prepare=block_event_loop), "the prepare hook"),
    ],
)
@use_virtual_time
async def test_watchdog_names_the_callback_that_blocks_the_loop(agent, expected_source, log):
    async with open_session(agent) as (session, _):
        await asyncio.sleep(0.1)
        await run_text_turn(session)
    (blocked_event,) = await read_events(session, events.LoopBlocked)
    assert blocked_event.culprit == expected_source
    assert blocked_event.duration_ms >= 120
    assert f"{expected_source} blocked the event loop" in "".join(log)


@use_virtual_time
async def test_synchronous_tool_runs_in_a_thread_and_does_not_block_the_loop():
    async with open_session(Agent(tools=[tool(lambda: time.sleep(0.15), name="work")])) as (session, _):
        await run_text_turn(session)
    assert get_history_tool_outputs(session) == ["Done."]
    assert await read_events(session, events.LoopBlocked) == []


@use_virtual_time
async def test_watchdog_logs_the_stack_while_a_tool_is_still_blocking(log, monkeypatch):
    async def work() -> str:
        deadline_seconds = time.monotonic() + 10
        while "is blocking" not in "".join(log) and time.monotonic() < deadline_seconds:
            time.sleep(0.01)  # noqa: ASYNC251
        return "".join(log)

    monkeypatch.setattr(watchdog, "STACK_DUMP_THRESHOLD_SECONDS", 0.05)
    async with open_session(Agent(tools=[work])) as (session, _):
        await run_text_turn(session)
    assert "the tool work is blocking the event loop" in get_history_tool_outputs(session)[0]
    assert Path(__file__).name in get_history_tool_outputs(session)[0]
