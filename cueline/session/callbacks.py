"""Runs the application's tools and hooks, so that none can block the loop unnoticed or crash the session."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from loguru import logger

from cueline.agent import Agent
from cueline.messages.base import Message
from cueline.messages.session import ErrorOccurred, LoopBlocked
from cueline.runtime.log import log_failure
from cueline.runtime.tasks import is_failure, run_in_thread
from cueline.runtime.watchdog import await_with_watchdog
from cueline.session.tool_runner import ToolTask

_current_task: ContextVar[tuple[CallbackRunner, ToolTask] | None] = ContextVar(
    "cueline_running_tool", default=None
)


class CallbackRunner:
    """`session` is passed to hooks. `create_context` builds a `ToolContext` from a task and its seed."""

    def __init__(
        self,
        session: object,
        send: Callable[[Message], None],
        create_context: Callable[[ToolTask, str], object],
    ) -> None:
        self.session = session
        self._send = send
        self._create_context = create_context

    @property
    def current_task(self) -> ToolTask | None:
        """The task of this session's tool whose code reads this property, if any."""
        runner, task = _current_task.get() or (None, None)
        return task if runner is self else None

    async def invoke_tool(self, task: ToolTask, arguments: dict[str, Any], idempotency_seed: str) -> object:
        """Call the tool function of `task`, with a context if it takes one."""
        _current_task.set((self, task))
        tool = task.tool
        if parameter := tool.signature.context_parameter:
            arguments = {**arguments, parameter: self._create_context(task, idempotency_seed)}
        return await self._run_with_watchdog(
            f"the tool {tool.name}", functools.partial(tool.function, **arguments)
        )

    async def run_on_enter_hook(self, agent: Agent) -> None:
        """Run the hook, and report any exception as an event."""
        await self._run_hook("on_enter", agent.on_enter)

    async def run_on_turn_hook(self, agent: Agent, text: str) -> None:
        """Run the hook for the turn's `text`, and report any exception as an event."""
        await self._run_hook("on_turn", agent.on_turn, text)

    async def run_prepare_hook(self, agent: Agent, text: str, timeout_ms: int) -> str:
        """Return the hook's context for `text`, or an empty string if it fails or times out."""
        return str(await self._run_hook("prepare", agent.prepare, text, timeout_s=timeout_ms / 1000) or "")

    def report_blocked_loop(self, component_name: str, duration_ms: int) -> None:
        """Log that application code has blocked the event loop, and send `LoopBlocked`."""
        logger.warning(
            "{} blocked the event loop, and so every call on it, for {} ms", component_name, duration_ms
        )
        self._send(LoopBlocked(component_name, duration_ms))

    async def _run_hook(
        self, name: str, hook: Callable[..., Any] | None, *arguments: str, timeout_s: float | None = None
    ) -> object:
        assert hook
        try:
            async with asyncio.timeout(timeout_s):
                bound_hook = functools.partial(hook, self.session, *arguments)
                return await self._run_with_watchdog(f"the {name} hook", bound_hook)
        except BaseException as error:
            if not is_failure(error):
                raise
            log_failure(f"The {name} hook failed", error)
            self._send(ErrorOccurred("hook", f"{name}: {error!r}"))
            return None

    async def _run_with_watchdog(self, name: str, function: Callable[[], Any]) -> object:
        return await await_with_watchdog(name, run_callback(function), self.report_blocked_loop)


async def run_callback(function: Callable[[], Any]) -> object:
    """Return the result of `function`. A synchronous function runs in a thread."""
    result = function() if inspect.iscoroutinefunction(function) else await run_in_thread(function)
    return await result if inspect.isawaitable(result) else result
