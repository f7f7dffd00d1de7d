"""Builds the agent of a sub-agent task, with the tools that deliver its result."""

import asyncio
import dataclasses
from typing import Any

from cueline.agent import Agent
from cueline.session.agent_registry import AgentInstance
from cueline.tools import tool
from cueline.tools.definition import NoAnswerError, Verbatim

_INHERITED_FIELDS = ("llm", "tts", "shape", "on_turn")


def create_sub_agent(
    agent: Agent, parent: AgentInstance, result: asyncio.Future[Any], result_type: Any, *, is_sensitive: bool
) -> Agent:
    """Return `agent` with the tools `finish` and `give_up`, which complete the future `result`.

    It inherits the providers, hooks and settings that it lacks from `parent`, so that it sounds the same.
    """

    # The model reads these docstrings. Neither tool gets a reply: the waiting tool decides what follows.
    async def finish(value: Any) -> Verbatim:
        """Hand in what you were to collect, as soon as the caller has given it."""
        if not result.done():
            result.set_result(value)
        return Verbatim("")

    async def give_up() -> Verbatim:
        """Stop collecting, because the caller cannot or will not give it, or wants something else."""
        if not result.done():
            result.set_exception(NoAnswerError("the caller gave no answer"))
        return Verbatim("")

    finish.__annotations__["value"] = result_type
    exit_tools = [tool(finish, repeatable=True, sensitive=is_sensitive), tool(give_up, repeatable=True)]
    inherited = {
        name: getattr(parent.source_agent, name) for name in _INHERITED_FIELDS if getattr(agent, name) is None
    }
    settings = agent.settings.inherit_from(parent.config.settings)
    return dataclasses.replace(agent, tools=[*agent.tools, *exit_tools], settings=settings, **inherited)
