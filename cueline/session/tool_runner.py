"""Runs tool functions. The tasks belong to the session, so that a crash of the actors cannot lose a write."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from loguru import logger

from cueline.actors.tools import result_text
from cueline.agent import Agent
from cueline.messages.chat import ToolCall
from cueline.messages.end_call import EndCallEffect
from cueline.messages.journal import ToolTaskSnapshot
from cueline.messages.session import ErrorOccurred
from cueline.messages.tools import (
    HandoffEffect,
    ToolCallValidation,
    ToolEnded,
    ToolInputWaitChanged,
    ToolProgressed,
)
from cueline.redaction import SecretStore
from cueline.runtime.dispatcher import Dispatcher
from cueline.runtime.log import log_failure
from cueline.runtime.serialization import replace_lone_surrogates
from cueline.runtime.tasks import TaskSet, is_failure
from cueline.runtime.watchdog import detect_blocking
from cueline.session.agent_host import SessionAgentHost
from cueline.session.agent_registry import AgentRegistry
from cueline.session.tool_input import InputBroker
from cueline.session.tool_results import (
    EncodedResult,
    encode_failed_handoff,
    encode_value,
    encode_with_effect,
)
from cueline.tool_effects import Handoff, HangUp, Transfer, convert_handoff_tuple
from cueline.tools.definition import NoAnswerError, Tool, ToolError
from cueline.tools.signature import InvalidArgumentsError

_TaskExit = tuple[Literal["returned", "declined", "raised", "cancelled"], object]
_PROPAGATED_EXCEPTIONS = (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit)


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolServices:
    """The parts of the session that tool tasks use."""

    dispatcher: Dispatcher
    secrets: SecretStore
    registry: AgentRegistry
    agent_host: SessionAgentHost
    input_broker: InputBroker
    session: object


class ToolTask:
    """One execution of a tool function, with the operations behind its `ToolContext`."""

    def __init__(
        self, execution_id: int, config_number: int, tool_call_id: str, tool: Tool, services: ToolServices
    ) -> None:
        self.execution_id = execution_id
        self.config_number = config_number
        self.tool = tool
        self.asyncio_task: asyncio.Task[_TaskExit] | None = None
        self.ended: ToolEnded | None = None
        self.holds_secret = tool.sensitive
        self._tool_call_id = tool_call_id
        self._services = services
        self._started_at_ms = services.dispatcher.time_ms
        self._input_wait_start_ms: int | None = None

    def record_input_wait(self, changed: ToolInputWaitChanged) -> None:
        """Keep the ToolExecutor's timeout accounting, for `create_snapshot`."""
        self._started_at_ms = changed.started_at_ms
        self._input_wait_start_ms = self._services.dispatcher.time_ms if changed.is_awaiting_input else None

    def create_snapshot(self) -> ToolTaskSnapshot:
        """Return the state with which restarted actors adopt this task."""
        started_at_ms = self._started_at_ms
        if self._input_wait_start_ms is not None:
            started_at_ms += self._services.dispatcher.time_ms - self._input_wait_start_ms
        is_awaiting_input = self._input_wait_start_ms is not None
        return ToolTaskSnapshot(
            execution_id=self.execution_id,
            started_at_ms=started_at_ms,
            is_awaiting_input=is_awaiting_input,
            ended=self.ended,
        )

    def redact(self, text: str) -> str:
        """Return `text` for use in a message: as a token if the tool is sensitive."""
        text = replace_lone_surrogates(text)
        return self._services.secrets.tokenize_secret(text) if self.tool.sensitive else text

    def report_progress(self, text: str) -> None:
        """Make `text` the output that the model reads until the tool has a result."""
        self._services.dispatcher.send(ToolProgressed(self.execution_id, self.redact(text)))

    async def run_sub_agent(self, agent: Agent, result_type: Any) -> Any:
        """Return the value that `agent` collects. Raises `NoAnswerError`."""
        self._check_input_allowed()
        return await self._services.input_broker.run_sub_agent(
            self._tool_call_id, self.config_number, agent, result_type, is_sensitive=self.tool.sensitive
        )

    async def collect_dtmf(
        self,
        say_prompt: Callable[[], Awaitable[object]],
        *,
        max_digits: int,
        timeout_ms: int,
        is_private: bool,
    ) -> str:
        """Return the next DTMF entry. Raises `NoAnswerError`."""
        self.holds_secret = True  # even a public entry may turn out to be a card number
        self._check_input_allowed()
        return await self._services.input_broker.collect_dtmf(
            self._tool_call_id,
            say_prompt,
            max_digits=max_digits,
            timeout_ms=timeout_ms,
            is_private=is_private,
        )

    def _check_input_allowed(self) -> None:
        if self.tool.kind == "read":
            raise TypeError(
                f"{self.tool.name} is read_only, so it runs in drafts and cannot talk to the caller"
            )
        if self.ended:
            raise RuntimeError(f"{self.tool.name} has ended, so its context cannot talk to the caller")


InvokeTool = Callable[[ToolTask, dict[str, Any], str], Awaitable[object]]
"""Calls the task's tool function, given its arguments and its idempotency seed."""


class ToolTaskRunner:
    """Implements `ToolRunner`."""

    def __init__(self, services: ToolServices, tasks: TaskSet, invoke_tool: InvokeTool) -> None:
        self._services = services
        self._tasks = tasks
        self._invoke_tool = invoke_tool
        self._running: dict[int, ToolTask] = {}  # by execution id
        self._read_execution_ids: set[int] = set()
        self._writes: dict[str, ToolTask] = {}  # by tool call id
        self.last_execution_id = 0
        services.dispatcher.add_listener(ToolInputWaitChanged, self._record_input_wait)

    def create_write_snapshots(self) -> dict[str, ToolTaskSnapshot]:
        """Return a snapshot of each write that this session has started, by tool call id."""
        return {tool_call_id: task.create_snapshot() for tool_call_id, task in self._writes.items()}

    def validate_tool_call(self, config_number: int, tool_call: ToolCall) -> ToolCallValidation:
        """Validate the arguments of `tool_call`, and compute its confirmation prompt."""
        tool = self._get_tool(config_number, tool_call)
        try:
            arguments, has_again_flag = tool.parse_arguments(
                self._services.secrets.detokenize_text(tool_call.arguments, default="[]")
            )
            prompt, prompt_error = self._compute_prompt(tool, arguments)
            return ToolCallValidation(
                deduplication_key=self._redact(tool, tool.get_deduplication_key(arguments)),
                has_again_flag=has_again_flag,
                confirmation_prompt=prompt,
                arguments=arguments,
                prompt_error=prompt_error,
            )
        except InvalidArgumentsError as error:
            return ToolCallValidation(validation_error=self._redact(tool, str(error)))
        except Exception as error:  # an argument type's own validation may raise anything
            log_failure(
                f"The arguments of {tool.name} could not be read", error, redact_message=tool.sensitive
            )
            return ToolCallValidation(validation_error=result_text.ARGUMENTS_UNREADABLE)

    def start_task(
        self,
        execution_id: int,
        config_number: int,
        tool_call: ToolCall,
        arguments: Any,
        idempotency_seed: str,
    ) -> None:
        """Start the tool's task, which sends one `ToolEnded`."""
        tool = self._get_tool(config_number, tool_call)
        task = ToolTask(execution_id, config_number, tool_call.id, tool, self._services)
        self._running[execution_id] = task
        self.last_execution_id = max(self.last_execution_id, execution_id)
        if tool.kind == "read":
            self._read_execution_ids.add(execution_id)
        else:
            self._writes[tool_call.id] = task
        seed = self._services.secrets.detokenize_text(idempotency_seed)
        invoke = functools.partial(self._invoke_tool, task, arguments, seed)
        task.asyncio_task = self._tasks.spawn(_run_tool(task, invoke))
        # A task that is cancelled before its first step runs none of its code, so it cannot report itself.
        task.asyncio_task.add_done_callback(functools.partial(self._report_exit, task))

    def cancel_task(self, execution_id: int) -> None:
        """Cancel the tool's task, if it is still running."""
        task = self._running.get(execution_id)
        if task and task.asyncio_task:
            task.asyncio_task.cancel()

    def abandon_reads(self) -> tuple[int, ...]:
        """Cancel all reads. Return the ids of finished ones too, whose own tasks may still call `say`."""
        for execution_id in self._read_execution_ids:
            self.cancel_task(execution_id)
        return tuple(sorted(self._read_execution_ids))

    def _get_tool(self, config_number: int, tool_call: ToolCall) -> Tool:
        return self._services.registry[config_number].agent.toolbox[tool_call.name]

    def _redact(self, tool: Tool, text: str) -> str:
        return self._services.secrets.tokenize_secret(text) if tool.sensitive else text

    def _record_input_wait(self, changed: ToolInputWaitChanged) -> None:
        if task := self._running.get(changed.execution_id):
            task.record_input_wait(changed)

    def _compute_prompt(self, tool: Tool, arguments: dict[str, Any]) -> tuple[str | None, str | None]:
        """Return the confirmation prompt and None, or an empty prompt and the reason."""
        watchdog = detect_blocking(f"the confirm function of {tool.name}", self._services.registry.on_block)
        try:
            with watchdog if callable(tool.confirm) else nullcontext():
                return tool.render_confirmation_prompt(arguments, self._services.session), None
        except ToolError as error:
            return "", self._redact(tool, str(error))
        except Exception as error:
            log_failure(f"The confirm function of {tool.name} failed", error, redact_message=tool.sensitive)
            return "", result_text.CONFIRMATION_PROMPT_FAILED

    def _report_exit(self, task: ToolTask, asyncio_task: asyncio.Task[_TaskExit]) -> None:
        del self._running[task.execution_id]
        task.asyncio_task = None
        is_cancelled = asyncio_task.cancelled() or asyncio_task.exception() is not None
        exit_status, value = ("cancelled", "") if is_cancelled else asyncio_task.result()
        result = self._encode_result(task, value) if exit_status == "returned" else EncodedResult(str(value))
        if result.encoding_error and task.tool.kind == "read":  # a write has taken effect, so it stays `done`
            exit_status = "declined"
        task.ended = ToolEnded(
            execution_id=task.execution_id,
            exit_status=exit_status,
            output=task.redact(result.output),
            verbatim_text=result.verbatim_text,
            effect=result.effect,
        )
        self._services.dispatcher.send(task.ended)
        if result.encoding_error:
            message = f"The result of tool {task.tool.name} is not serializable: {result.encoding_error}"
            logger.error(message)
            self._services.dispatcher.send(ErrorOccurred("tool", message))

    def _encode_result(self, task: ToolTask, value: object) -> EncodedResult:
        match value:
            case Agent():
                return self._encode_handoff(task, Handoff(value))
            case Handoff():
                return self._encode_handoff(task, value)
            case HangUp() | Transfer():
                target = task.redact(value.to) if isinstance(value, Transfer) else None
                goodbye = None if value.goodbye is None else replace_lone_surrogates(str(value.goodbye or ""))
                return encode_with_effect(value.result, EndCallEffect(target, goodbye))
            case _:
                return encode_value(value)

    def _encode_handoff(self, task: ToolTask, handoff: Handoff) -> EncodedResult:
        try:
            agent_id = self._services.agent_host.register_agent(handoff.agent)
        except Exception as error:  # the tool has taken effect, so its result must still be reported
            log_failure(f"The agent that {task.tool.name} returned cannot take over", error)
            return encode_failed_handoff(handoff.result)
        effect = HandoffEffect(
            agent_id=agent_id,
            agent_name=handoff.agent.name,
            has_result=handoff.result is not None,
            is_from_sub_agent=self._services.registry[task.config_number].depth > 0,
        )
        return encode_with_effect(handoff.result, effect)


async def _run_tool(task: ToolTask, invoke: Callable[[], Awaitable[object]]) -> _TaskExit:
    tool = task.tool
    try:
        result = convert_handoff_tuple(await invoke())
        if tool.kind == "read" and isinstance(result, Agent | Handoff | HangUp | Transfer):
            raise TypeError(f"a read_only tool cannot return {type(result).__name__}; make it repeatable")
    except ToolError as error:
        return "declined", error
    except NoAnswerError as error:
        return "raised", f"it stopped midway because {error}"
    except BaseException as error:
        if isinstance(error, _PROPAGATED_EXCEPTIONS) and not is_failure(error):
            raise
        # The exception's text may contain anything, so it goes only to the log.
        log_failure(f"The tool {tool.name} raised", error, redact_message=task.holds_secret)
        return "raised", result_text.RAISED
    return "returned", result
