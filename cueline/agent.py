"""`Agent`: instructions, tools and hooks."""

import inspect
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cueline.actors.protocols import LLM, TTS, LiveKitPlugin
from cueline.messages.chat import ToolSpec
from cueline.messages.language import Language
from cueline.messages.settings import Settings
from cueline.messages.tools import STOP_TOOL_NAME, ToolInfo
from cueline.tools import tool
from cueline.tools.definition import Tool
from cueline.tools.stop_tool import index_with_stop_tool

type _Session = Any
"""A hook's first argument is the `Session`, whose module imports this one.

A protocol cannot stand in for it: parameter types are contravariant, so a type checker would then reject
every hook that is annotated with `Session`.
"""

_MAX_TOOL_NAME_LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class Agent:
    """An agent's definition. It holds no state, so one instance serves any number of calls.

    Raises:
        TypeError: A field has the wrong type, or a tool is an unbound method.
        ValueError: Two tools have the same name, or a tool has `confirm` and the language no `agreements`.
    """

    name: str = ""
    """Required for a target in another agent's `handoffs`, and to find the agent when a call resumes."""
    description: str = ""
    """Tells another agent's model when to hand off to this one."""
    instructions: str = ""
    """The system prompt."""
    greeting: str = ""
    """Spoken when the agent first becomes active in a call."""
    tools: Sequence[Tool | Callable[..., Any]] = ()
    """A plain function is treated as if it were decorated with `@tool`."""
    handoffs: Sequence[Agent] | Callable[[], Sequence[Agent]] = ()
    """The model gets a tool for each target. Pass a function if agents refer to each other."""
    llm: LLM | LiveKitPlugin | Sequence[LLM | LiveKitPlugin] | None = None
    """The default is the session's."""
    tts: TTS | LiveKitPlugin | Sequence[TTS | LiveKitPlugin] | None = None
    """The default is the session's."""
    settings: Settings = field(default_factory=Settings)
    """A setting that is not given is taken from the session's first agent."""
    on_enter: Callable[[_Session], Awaitable[None] | None] | None = None
    """Runs on activation. The first reply waits for the hook, so `reply()` applies to that."""
    on_turn: Callable[[_Session, str], Awaitable[None] | None] | None = None
    """Runs once for each turn, with the committed transcript. The reply does not wait for it."""
    prepare: Callable[[_Session, str], Awaitable[str | None] | str | None] | None = None
    """Returns context for the model, given the transcript. It runs in drafts, so it must have no effects."""
    shape: Callable[[str], str] | None = None
    """Transforms each sentence before it is spoken. It runs on the loop, and must be fast and pure."""

    def __post_init__(self) -> None:
        self._check_field_types()
        tools = tuple(function if isinstance(function, Tool) else tool(function) for function in self.tools)
        object.__setattr__(self, "tools", tools)
        for own_tool in tools:
            if own_tool.needs_instance:
                raise TypeError(
                    f"Tool {own_tool.name} is a method; pass it from an instance, not from its class"
                )
        if inspect.iscoroutinefunction(self.shape):
            raise TypeError("shape must be a plain function, since speech cannot wait for it")
        _check_tool_names(tools if callable(self.handoffs) else self.all_tools)
        self.check_language(self.settings.language)

    def _check_field_types(self) -> None:
        for name in ("name", "description", "instructions", "greeting"):
            if not isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} must be a str, not {value!r}")
        for name in ("llm", "tts"):
            if isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} must be a provider, not the name {value!r}")
        if callable(self.tools):
            raise TypeError("tools must be a list, even of one")

    def check_language(self, language: Language) -> None:
        """Raise `ValueError` if a tool requires confirmation and `language` has no words of agreement."""
        requires_confirmation = any(
            isinstance(own_tool, Tool) and own_tool.confirm for own_tool in self.tools
        )
        if requires_confirmation and not language.agreements:
            raise ValueError(
                f"a tool has `confirm`, so the language {language.code!r} needs its `agreements`"
            )

    @cached_property
    def handoff_targets(self) -> tuple[Agent, ...]:
        """The agents in `handoffs`. Raises `TypeError` if one is no `Agent` or has no name."""
        targets = tuple(self.handoffs() if callable(self.handoffs) else self.handoffs)
        for target in targets:
            if not (isinstance(target, Agent) and target.name):
                raise TypeError("each of `handoffs` must be an Agent with a name")
        return targets

    @cached_property
    def all_tools(self) -> tuple[Tool, ...]:
        """The agent's own tools, and one for each handoff target."""
        own_tools = (own_tool for own_tool in self.tools if isinstance(own_tool, Tool))
        tools = (*own_tools, *map(_create_handoff_tool, self.handoff_targets))
        _check_tool_names(tools)
        return tools

    @cached_property
    def toolbox(self) -> dict[str, Tool]:
        """Every tool that the model can call, including the built-in ones, by name."""
        return index_with_stop_tool(self.all_tools)

    @cached_property
    def tool_infos(self) -> dict[str, ToolInfo]:
        """The options of each tool in `toolbox`, by name."""
        return {name: named_tool.info for name, named_tool in self.toolbox.items()}

    @cached_property
    def tool_specs(self) -> tuple[ToolSpec, ...]:
        """The declaration of each tool in `toolbox`, for the model."""
        return tuple(named_tool.spec for named_tool in self.toolbox.values())

    def iter_reachable_agents(self) -> Iterator[Agent]:
        """Yield this agent, and then every agent that declared handoffs lead to."""
        reachable = [self]
        for agent in reachable:
            yield agent
            for target in agent.handoff_targets:
                if not any(target is visited for visited in reachable):
                    reachable.append(target)

    def get_cached_phrases(self, settings: Settings) -> tuple[str, ...]:
        """Return the phrases whose audio must be available immediately, even if the TTS has failed."""
        language = settings.language
        tool_fillers = (named_tool.filler for named_tool in self.toolbox.values() if named_tool.filler)
        built_in = (language.filler, language.trouble, language.still_working, language.please_repeat)
        return (*settings.openers, *tool_fillers, *built_in)

    def transform_text(self, text: str) -> str:
        """Return `text` after the `shape` hook, with its whitespace normalized."""
        transformed = self.shape(text) if self.shape else text
        if not isinstance(transformed, str):
            raise TypeError(f"shape must return a str, not {type(transformed).__name__}")
        return " ".join(transformed.split())


def _check_tool_names(tools: Sequence[Tool]) -> None:
    for name, count in Counter(named_tool.name for named_tool in tools).items():
        if count > 1 or name == STOP_TOOL_NAME:
            raise ValueError(f"The tool name {name!r} is taken; pass name=... to @tool")


def _create_handoff_tool(target: Agent) -> Tool:
    async def hand_off() -> Agent:
        return target

    name = "transfer_to_" + re.sub(r"[^a-z0-9]+", "_", target.name.lower()).strip("_")
    description = f"Hand the call to {target.name}. {target.description}".strip()
    return tool(hand_off, name=name[:_MAX_TOOL_NAME_LENGTH], description=description, repeatable=True)
