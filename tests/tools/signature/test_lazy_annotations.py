"""Annotations in application code may name, without quotes, types imported only for type checking."""

import asyncio
import functools
from typing import TYPE_CHECKING

import pytest

from cueline import Agent, ToolContext, tool
from cueline.agent_file import AgentFile

if TYPE_CHECKING:
    from decimal import Decimal

    from cueline import Session


def wrap_function(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("decorator", [lambda function: function, wrap_function, functools.partial])
def test_tool_return_type_may_be_unresolvable(decorator):
    def get_price(ctx: ToolContext, items: list[str], count: int | None = None) -> Decimal: ...

    signature = tool(decorator(get_price)).signature
    assert signature.context_parameter == "ctx"
    assert signature.validate({"items": ["tea"], "count": "2"}) == {"items": ["tea"], "count": 2}


def test_unresolvable_parameter_type_is_rejected_by_name():
    def pay(amounts: list[Decimal]) -> str: ...

    with pytest.raises(TypeError, match=r"parameter `amounts`.*'Decimal'.*TYPE_CHECKING"):
        tool(pay)


def test_confirm_callback_may_have_unresolvable_annotation():
    def build_confirmation_prompt(session: Session, day: str) -> str:
        return f"On {day}?"

    @tool(confirm=build_confirmation_prompt)
    def book(day: str) -> str: ...

    assert Agent(tools=[book]).tools[0].confirm(None, "Monday") == "On Monday?"


def test_agent_file_may_have_unresolvable_annotations(tmp_path):
    path = tmp_path / "agent.py"
    path.write_text(
        "from cueline import Agent\n"
        "def helper(amount: Decimal) -> Decimal: ...\n"
        "async def build(room: Room) -> Agent:\n"
        "    return Agent(instructions=room)\n"
    )
    assert asyncio.run(AgentFile(path).build_agent(room="Lobby")).instructions == "Lobby"
