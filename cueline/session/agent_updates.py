"""Converts `Session.update` calls to journal entries and back. An entry holds references, not code."""

import dataclasses
import inspect
import sys
from collections.abc import Collection, Iterator
from typing import Any

from loguru import logger

from cueline.agent import Agent
from cueline.messages.journal import AgentUpdated, ToolReference
from cueline.providers._livekit.detection import is_livekit_object
from cueline.tools import tool
from cueline.tools.definition import Tool


def get_agent_key(agent: Agent, *, is_initial: bool) -> str:
    """Return a key that identifies the declared `agent` in every session of a call."""
    if agent.name:
        return f"name:{agent.name}"
    return "initial" if is_initial else f"tools:{','.join(sorted(_get_tools(agent)))}"


def encode_update(agent_key: str, fields: Collection[str], updated: Agent, declared: Agent) -> AgentUpdated:
    """Return the entry that records the `fields` of `updated`, which derives from `declared`."""
    instructions = updated.instructions if "instructions" in fields else None
    if "tools" not in fields:
        return AgentUpdated(agent_key, instructions)
    references = tuple(
        _find_reference(updated_tool, declared) for updated_tool in _get_tools(updated).values()
    )
    return AgentUpdated(agent_key, instructions, references)


def decode_update(update: AgentUpdated, current: Agent, declared: Agent) -> Agent:
    """Return `current` with `update` applied. A tool that cannot be resolved is left out."""
    instructions = current.instructions if update.instructions is None else update.instructions
    tools = list(_get_tools(current).values())
    if update.tools is not None and update.is_revocation:
        kept_names = {reference.name for reference in update.tools}
        tools = [kept_tool for kept_tool in tools if kept_tool.name in kept_names]
    elif update.tools is not None:
        tools = []
        for reference in update.tools:
            if resolved := _resolve_reference(reference, declared):
                tools.append(resolved)
            else:
                logger.warning(
                    "The tool {} from update() cannot be restored; add it in on_enter", reference.name
                )
    return dataclasses.replace(current, instructions=instructions, tools=tools)


def _find_reference(target: Tool, declared: Agent) -> ToolReference:
    """A name is not enough: `target` may be a restricted variant of the declared tool with that name."""
    for reference in _iter_candidates(target, declared):
        if (resolved := _resolve_reference(reference, declared)) and _is_equivalent(resolved, target):
            return reference
    return ToolReference(target.name, "unknown")


def _iter_candidates(target: Tool, declared: Agent) -> Iterator[ToolReference]:
    yield ToolReference(target.name, "agent")
    function, instance = _unwrap_function(target)
    attribute = getattr(function, "__name__", "")
    if instance is None:
        module_name = getattr(function, "__module__", None) or ""
        yield ToolReference(target.name, "module", module_name, attribute)
        variables = getattr(sys.modules.get(module_name), "__dict__", {})
        for name, value in list(variables.items()):  # such as `limited = tool(pay, confirm=...)`
            if value is target:
                yield ToolReference(target.name, "module", module_name, name)
        return
    for name, sibling in _get_tools(declared).items():
        if _unwrap_function(sibling)[1] is instance:
            yield ToolReference(target.name, "instance", name, attribute)


def _resolve_reference(reference: ToolReference, declared: Agent) -> Tool | None:
    declared_tools = _get_tools(declared)
    owner: object
    match reference.source:
        case "agent":
            return declared_tools.get(reference.name)
        case "instance" if reference.owner in declared_tools:
            owner = _unwrap_function(declared_tools[reference.owner])[1]
        case "module":
            owner = sys.modules.get(reference.owner)
        case _:
            return None
    value: Any = getattr(owner, reference.attribute, None)
    if not callable(value):
        return None
    try:
        resolved = value if isinstance(value, Tool) else tool(value)
    except Exception:  # an unrelated callable has this name, and its annotations may raise anything
        return None
    return resolved if resolved.name == reference.name and not resolved.needs_instance else None


def _is_equivalent(left: Tool, right: Tool) -> bool:
    """Each access to a method, and each use of a plain function, creates a new `Tool`."""
    left_function, left_instance = _unwrap_function(left)
    right_function, right_instance = _unwrap_function(right)
    if left_function is not right_function or left_instance is not right_instance:
        return False
    return (left.info, left.spec, left.confirm) == (right.info, right.spec, right.confirm)


def _unwrap_function(target: Tool) -> tuple[object, object]:
    """Return the application's function behind `target`, and the instance that it is bound to or None."""
    function: object = target.function
    instance = None
    while inspect.ismethod(function):
        livekit_tool: Any = getattr(function.__self__, "_tool", None)
        if is_livekit_object(livekit_tool):  # `function` is the `run` method of its adapter
            bound_instance = getattr(livekit_tool, "_instance", None)
            return inspect.unwrap(livekit_tool), instance if bound_instance is None else bound_instance
        instance = function.__self__
        function = function.__func__
    return function, instance


def _get_tools(agent: Agent) -> dict[str, Tool]:
    return {agent_tool.name: agent_tool for agent_tool in agent.tools if isinstance(agent_tool, Tool)}
