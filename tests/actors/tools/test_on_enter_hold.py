"""No write starts while its agent's `on_enter` hook is running."""

import asyncio

import pytest

from cueline import Agent, tool
from cueline.actors.tools import result_text
from cueline.simulator import simulate
from cueline.simulator.scenario import parse_scenario

SCENARIO = """
caller = [{ at = 0, says = "Pay." }]
model = [{ call = [{ tool = "pay" }], then = "Done." }]
"""
CRASH = 'crash = [{ actor = "SpeechQueue", from = 1000 }]'


def simulate_slow_hook(hook_seconds, *, is_revoked=False, scenario_suffix=""):
    """Return the order in which the hook ended and the write ran, and the tool messages."""
    steps = []

    @tool
    async def pay():
        steps.append("pay")
        return "Paid."

    async def on_enter(session):
        await asyncio.sleep(hook_seconds)
        if is_revoked:
            session.update(tools=[])
        steps.append("on_enter")

    result = simulate(parse_scenario(SCENARIO + scenario_suffix), Agent(tools=[pay], on_enter=on_enter))
    assert result.violations == []
    return steps, [message.content for message in result.record.history if message.role == "tool"]


@pytest.mark.parametrize("scenario_suffix", ["", CRASH])
def test_write_starts_after_the_hook(scenario_suffix):
    steps, _ = simulate_slow_hook(5, scenario_suffix=scenario_suffix)
    assert steps == ["on_enter", "pay"]


def test_write_fails_if_the_hook_revokes_its_tool():
    steps, tool_outputs = simulate_slow_hook(5, is_revoked=True)
    assert steps == ["on_enter"]
    assert result_text.AGENT_UPDATED in tool_outputs[0]


def test_write_fails_if_the_hook_outlasts_the_timeout():
    steps, tool_outputs = simulate_slow_hook(1000)
    assert steps == []
    assert result_text.AGENT_NOT_READY in tool_outputs[0]
