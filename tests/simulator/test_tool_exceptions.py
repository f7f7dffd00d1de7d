"""The simulator and the fuzzer report an unexpected exception in an application's tool."""

import json

import pytest

from cueline import Agent, ToolContext, ToolError, tool
from cueline.simulator import fuzz
from tests.support.commands import run_cli
from tests.support.scenarios import build_utterance, run_scenario

MODEL_RULES = [{"call": [{"tool": "get_price", "args": {"item": "tea"}}], "then": "Sorry."}]
AGENT_SOURCE = """
from cueline import Agent, tool

@tool(read_only=True)
async def get_price(item: str) -> int:
    return {}["no such price"]

agent = Agent(tools=[get_price])
"""
SCENARIO = """
caller = [{ says = "How much?" }]
model = [{ call = [{ tool = "get_price", args = { item = "tea" } }], then = "Sorry." }]
"""


def run_tool(function, **options):
    agent = Agent(tools=[tool(function, name="get_price")])
    return run_scenario(build_utterance(500, "How much?"), agent=agent, model=MODEL_RULES, **options)


async def raise_on_loop(item: str) -> int:
    return {}[item]


def raise_in_thread(item: str) -> int:
    return {}[item]


@pytest.mark.parametrize("function", [raise_on_loop, raise_in_thread])
def test_result_has_traceback_from_tool_function(function):
    result = run_tool(function)
    [exception] = result.tool_exceptions
    assert exception.tool == "get_price"
    assert exception.type == "KeyError"
    assert exception.time_ms == result.runs[0].end
    assert exception.location == f"{__file__}:{function.__code__.co_firstlineno + 1}"
    assert function.__name__ in exception.traceback
    assert exception.traceback.endswith("KeyError: 'tea'")
    assert "tool_instrumentation.py" not in exception.traceback
    assert exception.traceback in str(result)


def test_expectation_fails_with_traceback():
    with pytest.raises(AssertionError, match=r"(?s)raised 1 unexpected exceptions, not 0.*raise_on_loop"):
        run_tool(raise_on_loop, expect={"tool_exceptions": 0})


async def raise_tool_error(item: str) -> int:
    raise ToolError("Not for sale.")


async def wait_for_digits(ctx: ToolContext, item: str) -> str:
    return await ctx.keypad("Key in the code.")


@pytest.mark.parametrize(
    ("function", "stand_ins", "ending"),
    [
        (raise_tool_error, {}, "declined"),
        (wait_for_digits, {}, "raised"),
        (raise_on_loop, {"get_price": {"raises": "Scripted."}}, "raised"),
    ],
)
def test_expected_failure_is_not_reported(function, stand_ins, ending):
    result = run_tool(function, stand_ins=stand_ins, hang_up_at=90_000)
    assert result.runs[0].ending == ending
    assert result.tool_exceptions == []


def test_exception_message_of_sensitive_tool_is_redacted():
    agent = Agent(tools=[tool(raise_on_loop, name="get_price", sensitive=True)])
    [exception] = run_scenario(
        build_utterance(500, "How much?"), agent=agent, model=MODEL_RULES
    ).tool_exceptions
    assert "raise_on_loop" in exception.traceback
    assert "'tea'" not in exception.traceback


def test_fuzz_groups_exceptions_by_origin():
    agent = Agent(tools=[tool(raise_on_loop, read_only=True)])
    [summary] = fuzz(agent, seeds=15).tool_exceptions
    assert summary.count > 1
    [repeated_summary] = fuzz(agent, seeds=1, first_seed=summary.seed).tool_exceptions
    assert repeated_summary.first == summary.first


@pytest.fixture
def agent_path(tmp_path):
    (tmp_path / "shop.py").write_text(AGENT_SOURCE)
    return tmp_path / "shop.py"


def test_simulate_command_prints_only_unexpected_traceback(agent_path):
    real_path = agent_path.with_name("real.toml")
    scripted_path = agent_path.with_name("scripted.toml")
    real_path.write_text(f'agent = "shop.py"{SCENARIO}')
    scripted_path.write_text(f'tools.get_price.raises = "Scripted."{SCENARIO}')
    process = run_cli("simulate", real_path, scripted_path)
    assert process.returncode == 0
    assert (process.stdout + process.stderr).count("Traceback") == 1
    assert 'shop.py", line 6, in get_price' in process.stdout
    [exception] = json.loads(run_cli("simulate", real_path, "--json").stdout)["tool_exceptions"]
    assert exception["traceback"].endswith("KeyError: 'no such price'")


def test_fuzz_command_prints_traceback_once(agent_path):
    arguments = ("fuzz", "--seeds", 10, "--agent", agent_path, "--out", agent_path.parent)
    assert run_cli(*arguments).stdout.count("KeyError: 'no such price'") == 1
    [summary] = json.loads(run_cli(*arguments, "--json").stdout)["tool_exceptions"]
    assert summary["first"]["location"].endswith("shop.py:6")
