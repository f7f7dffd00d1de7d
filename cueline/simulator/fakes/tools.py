"""Tool functions and hooks that are defined by a scenario."""

import asyncio
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Unpack

from cueline.agent import Agent
from cueline.runtime.clock import Clock
from cueline.session import Session, ToolContext
from cueline.simulator.fakes.llm import insert_sequence_number
from cueline.simulator.scenario import HookScript, ScenarioError, ScriptedTool, ToolScript
from cueline.simulator.tool_exceptions import ScriptedToolError
from cueline.simulator.tool_instrumentation import current_run
from cueline.tool_effects import Handoff, HangUp, Transfer
from cueline.tools import ToolOptions, tool
from cueline.tools.definition import NoAnswerError, Tool, ToolError, Verbatim

_PADDING = " padding"


class ToolScriptRunner:
    """Builds and runs the scripted tool functions and hooks of one session."""

    def __init__(self, clock: Clock, get_agent: Callable[[str], Agent]) -> None:
        self._clock = clock
        self._get_agent = get_agent
        self._sequence_numbers = itertools.count(1)
        self.session: Session | None = None
        """Must be set before the first script runs."""
        self.is_simulation_finished = False
        """Once true, a script with `ignores_cancel` accepts cancellation, so that the loop can close."""

    def build_tool(self, name: str, script: ScriptedTool) -> Tool:
        """Return a tool that accepts any arguments and runs `script`."""
        template = _build_template_tool(
            name=name,
            read_only=script.read_only,
            repeatable=script.repeatable,
            filler=script.filler,
            timeout=script.timeout / 1000,
            after_speech=script.after_speech,
            cancellable=script.cancellable,
            sensitive=script.sensitive,
            confirm=script.confirm,
        )
        return self.stub_tool(template, script)

    def stub_tool(self, original_tool: Tool, script: ToolScript) -> Tool:
        """Return a copy of `original_tool` that runs `script` instead of its function.

        Raises:
            ScenarioError: `script` prompts the user, but `original_tool` has no `ToolContext` parameter.
        """
        context_parameter = original_tool.signature.context_parameter
        if context_parameter is None and (script.asks or script.keypad):
            raise ScenarioError(
                f"{original_tool.name} has no ToolContext parameter, so its entry in `[stand_ins]` cannot use"
                " `asks` or `keypad`"
            )

        async def run_stub(**arguments: Any) -> object:
            return await self._run_script(script, arguments.get(context_parameter or ""))

        return dataclasses.replace(original_tool, function=run_stub)

    async def run_hook(self, script: HookScript, _: Session) -> None:
        """Run `script` as an agent's `on_enter` hook."""
        tool_script = ToolScript(takes=script.takes, says=script.says, replies=script.replies)
        await self._run_script(tool_script, context=None)

    async def _run_script(self, script: ToolScript, context: ToolContext | None) -> object:
        assert self.session
        sequence_number = next(self._sequence_numbers)
        answer = ""

        def render_template(text: str) -> str:
            return insert_sequence_number(text, sequence_number).replace("{answer}", answer)

        if script.says:
            self.session.say(render_template(script.says))
        if script.progress and context:
            context.progress(render_template(script.progress))
        try:
            if script.asks and context:
                answer = await context.run(self._get_agent(script.asks))
            if script.keypad and context:
                prompt = render_template(script.keypad)
                answer = await context.keypad(prompt, digits=script.digits, private=script.private)
        except NoAnswerError as error:
            raise ToolError(str(error)) from None
        await self._simulate_duration(script)
        if script.replies:
            self.session.reply(script.replies)
        result = _build_result(script, render_template)
        return self._attach_effect(script, result, render_template)

    def _attach_effect(
        self, script: ToolScript, result: object, render_template: Callable[[str], str]
    ) -> object:
        goodbye = script.goodbye and render_template(script.goodbye)
        if script.hand_off:
            return Handoff(self._get_agent(script.hand_off), result)
        if script.transfer:
            return Transfer(script.transfer, goodbye, result)
        if script.hang_up:
            return HangUp(goodbye, result)
        return result

    async def _simulate_duration(self, script: ToolScript) -> None:
        start_ms = self._clock.now()
        while True:
            try:
                if script.takes == "forever":
                    await asyncio.Event().wait()
                elif script.ends_at is not None:
                    await self._clock.sleep_until(script.ends_at)
                else:
                    await self._clock.sleep_until(start_ms + script.takes)
                return
            except asyncio.CancelledError:
                if self.is_simulation_finished or not script.ignores_cancel:
                    raise
                run = current_run.get()
                if run and run.cancelled_ms is None:
                    run.cancelled_ms = self._clock.now()


def _build_result(script: ToolScript, render_template: Callable[[str], str]) -> object:
    """Return the result of `script`, or raise the exception that it specifies."""
    if script.fails is not None:
        raise ToolError(render_template(script.fails))
    if script.raises is not None:
        raise ScriptedToolError(render_template(script.raises))
    result = render_template(script.returns) if isinstance(script.returns, str) else script.returns
    if script.result_chars:
        result = _pad_result(result, script.result_chars)
    if script.result_defect == "lone_surrogate":
        result = f"{result or ''}\ud83d"
    elif script.result_defect == "unserializable":
        result = object()
    if script.verbatim is not None:
        return Verbatim(render_template(script.verbatim), result)
    return result


def _pad_result(text: str, min_length: int) -> str:
    padding_length = max(0, min_length - len(text))
    repeat_count = padding_length // len(_PADDING) + 1
    return text + (_PADDING * repeat_count)[:padding_length]


async def _accept_any_arguments(_context: ToolContext, **_: Any) -> None:
    pass


@functools.lru_cache(maxsize=1024)
def _build_template_tool(**options: Unpack[ToolOptions]) -> Tool:
    """Cached, because inspecting a signature is slow compared with a simulated session."""
    return tool(_accept_any_arguments, **options)
