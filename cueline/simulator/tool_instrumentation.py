"""Records the timing and the result of each execution of a tool function."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import msgspec

from cueline.agent import Agent
from cueline.messages.chat import ToolCall
from cueline.session import ToolContext
from cueline.session.callbacks import run_callback
from cueline.simulator.checker.record import (
    DEFAULT_AGENT_NAME,
    AgentActivation,
    ConfirmationPrompt,
    EndCallRequest,
    InputWait,
    ObservedToolRun,
    SessionRecord,
)
from cueline.tool_effects import Handoff, HangUp, Transfer
from cueline.tools.definition import AGAIN_PARAMETER, Tool, ToolError, Verbatim

current_run: ContextVar[ObservedToolRun | None] = ContextVar("cueline_observed_run", default=None)
"""The tool execution to which the current task belongs."""


class ToolRecorder:
    """Wraps tools so that their executions are appended to a `SessionRecord`."""

    def __init__(self, get_time_ms: Callable[[], int], record: SessionRecord) -> None:
        self.get_time_ms = get_time_ms
        self.session: object = None
        self.running_tasks: set[asyncio.Task[Any] | None] = set()
        """The tasks in which a tool function is running."""
        self._record = record

    def instrument_tool(self, tool: Tool) -> Tool:
        """Return a copy of `tool` that records its executions and confirmation prompts.

        A synchronous function is also timed on the event loop, because its result is delivered there.
        """
        context_parameter = tool.signature.context_parameter or ""

        async def run_tool(**arguments: Any) -> object:
            context = arguments.pop(context_parameter, None)
            idempotency_key = context.idempotency_key if context else None
            run = ObservedToolRun(
                tool, _convert_to_json_values(arguments), self.get_time_ms(), idempotency_key
            )
            if context:
                arguments[context_parameter] = _RecordingToolContext(context, run, self)
            return await self._record_run(run, functools.partial(tool.function, **arguments))

        def build_confirmation_prompt(**arguments: Any) -> str:
            prompt = tool.render_confirmation_prompt(arguments, self.session) or ""
            json_arguments = _convert_to_json_values(arguments)
            self._record.confirmation_prompts.append(
                ConfirmationPrompt(self.get_time_ms(), tool.name, json_arguments, prompt)
            )
            return prompt

        confirm = build_confirmation_prompt if tool.confirm else None
        return dataclasses.replace(tool, function=run_tool, confirm=confirm)

    def record_activation(self, agent: Agent, *, is_handoff: bool) -> AgentActivation:
        """Record that `agent` was activated by a handoff, or else as a sub-agent."""
        activation = AgentActivation(
            self.get_time_ms(), agent.name or DEFAULT_AGENT_NAME, agent.greeting, is_handoff
        )
        self._record.activations.append(activation)
        return activation

    async def _record_run(self, run: ObservedToolRun, function: Callable[[], object]) -> object:
        task = asyncio.current_task()
        self._record.runs.append(run)
        self.running_tasks.add(task)
        current_run.set(run)
        try:
            run.result = await run_callback(function)
        except BaseException as error:
            self._record_exception(run, error, was_cancelled=bool(task and task.cancelling()))
            raise
        finally:
            run.end = self.get_time_ms()
            self.running_tasks.discard(task)
        self._record_result(run)
        return run.result

    def _record_exception(self, run: ObservedToolRun, error: BaseException, *, was_cancelled: bool) -> None:
        if was_cancelled and isinstance(error, asyncio.CancelledError):
            run.ending = "cancelled"
            if run.cancelled_ms is None:
                run.cancelled_ms = self.get_time_ms()
        elif isinstance(error, ToolError):
            run.ending = "declined"
            run.text = str(error)
        else:
            run.ending = "raised"
            run.text = str(error)
            run.exception = error

    def _record_result(self, run: ObservedToolRun) -> None:
        run.ending = "returned"
        result = Handoff(run.result) if isinstance(run.result, Agent) else run.result
        if isinstance(result, Handoff | HangUp | Transfer) and run.tool.kind != "read":
            self._record_effect(run, result)
            result = result.result
            run.needs_report = result is not None
        if isinstance(result, Verbatim):
            run.verbatim_text = result.words
            result = result.words if result.result is None else result.result
        run.text = result if isinstance(result, str) else None

    def _record_effect(self, run: ObservedToolRun, effect: Handoff | HangUp | Transfer) -> None:
        if isinstance(effect, Handoff):
            run.handoff = self.record_activation(effect.agent, is_handoff=True)
            return
        transfer_target = effect.to if isinstance(effect, Transfer) else ""
        run.end_request = EndCallRequest(self.get_time_ms(), transfer_target, effect.goodbye or "")
        self._record.end_requests.append(run.end_request)


class _RecordingToolContext(ToolContext):
    """A copy of a `ToolContext` that records the intervals in which the tool waits for user input."""

    def __init__(self, original_context: ToolContext, run: ObservedToolRun, recorder: ToolRecorder) -> None:
        vars(self).update(vars(original_context))
        self._run = run
        self._recorder = recorder
        self._tool_context_vars.run(current_run.set, run)

    async def run(self, agent: Agent, returns: Any = str, *, or_fail: str = "") -> Any:
        activation = self._recorder.record_activation(agent, is_handoff=False)
        input_wait = InputWait(activation.time_ms, agent=activation.agent)
        return await self._record_input_wait(input_wait, super().run(agent, returns, or_fail=or_fail))

    async def keypad(self, prompt: str, *, private: bool = True, **options: Any) -> str:
        input_wait = InputWait(self._recorder.get_time_ms(), is_private=private)
        pending_digits = super().keypad(prompt, private=private, **options)
        input_wait.digits = await self._record_input_wait(input_wait, pending_digits)
        return input_wait.digits

    async def _record_input_wait[T](self, input_wait: InputWait, pending_input: Awaitable[T]) -> T:
        self._run.input_waits.append(input_wait)
        try:
            return await pending_input
        finally:
            input_wait.end_ms = self._recorder.get_time_ms()


def parse_tool_arguments(tool_call: ToolCall, tool: Tool | None) -> dict[str, Any] | None:
    """Return the arguments that the function of `tool` would receive, or None if `tool_call` is invalid.

    The checker uses them to match an execution to the tool call that caused it.
    """
    if tool is None:
        return None
    try:
        arguments = msgspec.json.decode(tool_call.arguments.strip() or "{}", type=dict[str, Any] | None) or {}
        if AGAIN_PARAMETER not in tool.signature.schema["properties"]:
            arguments.pop(AGAIN_PARAMETER, None)
        return _convert_to_json_values(tool.signature.validate(arguments))
    except Exception:  # The LLM's output is arbitrary, and a parameter's type may raise any exception.
        return None


def _convert_to_json_values(arguments: dict[str, Any]) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(arguments), type=dict[str, Any])
