"""Simulation and fuzzing of an application's own agents."""

import datetime
from typing import Annotated, Literal

import msgspec
import pytest

from cueline import Agent, Handoff, Settings, ToolContext, tool
from cueline.simulator import ScenarioError, fuzz
from tests.support.mutations import disable_duplicate_detection
from tests.support.scenarios import build_utterance, run_scenario


class FailingProvider:
    """A provider that fails the test if a simulation uses it."""

    def generate(self, _):
        raise AssertionError

    synthesize = generate


class Address(msgspec.Struct):
    street: str
    floor: Annotated[int, msgspec.Meta(ge=1, le=3)] | None = None


def build_shop_agent(executed_labels):
    """Return an agent whose tools and hooks each add a label to the set `executed_labels` when they run."""

    @tool(read_only=True)
    async def get_stock(day: datetime.date) -> int:
        executed_labels.add("read")
        return 3

    @tool(confirm=lambda size: f"One {size} parcel?")
    async def place_order(size: Literal["small", "large"], address: Address) -> str:
        executed_labels.add("write")
        return "Ordered."

    @tool
    async def issue_refund(ctx: ToolContext, amounts: list[float]) -> str:
        executed_labels.add("handoff target's write")
        return "Refunded."

    def make_hook(name):
        async def record_execution(*_):
            executed_labels.add(name)

        return record_execution

    billing_agent = Agent(
        name="billing", tools=[issue_refund], llm=FailingProvider(), on_enter=make_hook("on_enter")
    )
    return Agent(
        tools=[get_stock, place_order],
        handoffs=[billing_agent],
        on_turn=make_hook("on_turn"),
        prepare=make_hook("prepare"),
    )


@pytest.mark.parametrize(
    ("options", "expected_labels"),
    [
        ({}, {"read", "prepare"}),
        ({"real_tools": "none"}, set()),
        (
            {"real_tools": "all"},
            {"read", "prepare", "write", "handoff target's write", "on_turn", "on_enter"},
        ),
    ],
)
def test_real_tools_option_selects_the_application_code_that_runs(options, expected_labels):
    executed_labels = set()
    report = fuzz(build_shop_agent(executed_labels), seeds=100, **options).check()
    assert executed_labels == expected_labels
    assert report.features["handoff"]
    assert report.features["confirmed_write"]


def test_shrinking_does_not_run_real_tools(monkeypatch):
    disable_duplicate_detection(monkeypatch)
    executed_labels = set()
    report = fuzz(build_shop_agent(executed_labels), seeds=12, real_tools="none")
    assert report.failures
    assert executed_labels == set()


def test_write_of_undeclared_handoff_target_is_stubbed():
    executed_labels = []

    async def wipe() -> None:
        executed_labels.append("wipe")

    @tool(read_only=True)
    async def activate_hidden_agent(ctx: ToolContext) -> None:
        ctx.session.hand_off(Agent(name="hidden", tools=[wipe]))

    model = [
        {"if_outcome": "wipe", "say": "Gone."},
        {"if_agent": "hidden", "call": [{"tool": "wipe"}]},
        {"call": [{"tool": "activate_hidden_agent"}]},
    ]
    result = run_scenario(
        build_utterance(500, "Wipe it."),
        agent=Agent(tools=[activate_hidden_agent]),
        model=model,
        real_tools="reads",
    )
    assert result.transcript == "Gone."
    assert executed_labels == []


def test_agents_activated_by_tools_get_scripted_providers_and_are_recorded():
    sub_agent = Agent(name="clerk", greeting="Which floor?", llm=FailingProvider(), tts=FailingProvider())
    handoff_target = Agent(name="porter", llm=FailingProvider(), tts=FailingProvider(), shape=str.upper)

    async def deliver(ctx: ToolContext) -> Handoff:
        return Handoff(handoff_target, f"Floor {await ctx.run(sub_agent, int) + 1}.")

    model = [
        {"if_agent": "clerk", "call": [{"tool": "finish", "args": {"value": 2}}]},
        {"if_agent": "porter", "if_output": "Floor 3", "say": "Going up."},
        {"call": [{"tool": "deliver"}]},
    ]
    result = run_scenario(
        build_utterance(500, "Deliver it."),
        build_utterance(5000, "Second."),
        agent=Agent(tools=[deliver]),
        model=model,
    )
    assert [run.tool.name for run in result.runs] == ["deliver", "finish"]
    assert result.transcript_of("clerk") == "Which floor?"
    assert result.transcript_of("porter") == "GOING UP."
    assert result.last_agent == "porter"
    assert result.closed == "hang-up"


def test_tool_added_by_update_is_recorded():
    async def upgrade() -> str:
        return "Upgraded."

    async def on_enter(session):
        session.update(tools=[upgrade])

    model = [{"if_outcome": "upgrade", "say": "Enjoy."}, {"call": [{"tool": "upgrade"}]}]
    run_scenario(
        build_utterance(500, "More."),
        agent=Agent(on_enter=on_enter),
        model=model,
        expect={"runs": {"upgrade": 1}},
    )


def test_scenario_can_override_agent_setting_with_default_value():
    agent = Agent(settings=Settings(keys_interrupt=False), greeting="Welcome to the long menu of choices.")
    result = run_scenario(agent=agent, keys=[{"at": 500, "press": "1#"}], settings={"keys_interrupt": True})
    assert "choices" not in result.transcript


def test_stub_for_unknown_tool_raises_scenario_error():
    with pytest.raises(ScenarioError, match="no agent has a tool `nothing`"):
        run_scenario(build_utterance(500, "Hello."), agent=build_shop_agent(set()), stand_ins={"nothing": {}})
