"""Sends a tool task's input requests to the ToolExecutor, and delivers the values, which no message holds."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from cueline.agent import Agent
from cueline.messages.tool_input import InputProgressed, InputRequested, InputResolution, InputResolved
from cueline.runtime.dispatcher import Dispatcher
from cueline.session.agent_registry import AgentRegistry
from cueline.session.dtmf import DtmfCapture, DtmfCollector
from cueline.session.sub_agents import create_sub_agent
from cueline.tools.definition import NoAnswerError

_SESSION_CLOSED = "the call has ended"
_ERROR_MESSAGES: dict[InputResolution, str] = {
    "timed_out": "the caller pressed no key",
    "handed_off": "the call was handed to another agent",
}


@dataclass(frozen=True, slots=True)
class _Waiter:
    started: asyncio.Event
    value: asyncio.Future[Any]

    def set_no_answer(self, message: str) -> None:
        if not self.value.done():
            self.value.set_exception(NoAnswerError(message))
            self.value.exception()  # marks it as retrieved, since the tool may be cancelled before it resumes
        self.started.set()


class InputBroker:
    """The ToolExecutor decides when each request starts, and when it times out or a handoff ends it."""

    def __init__(self, dispatcher: Dispatcher, registry: AgentRegistry, dtmf: DtmfCollector) -> None:
        self._send = dispatcher.send
        self._registry = registry
        self._dtmf = dtmf
        self._waiters: dict[str, _Waiter] = {}  # by request id
        self._request_ids = (f"input-{number}" for number in itertools.count(1))
        self._is_closed = False
        dispatcher.add_listener(InputProgressed | InputResolved, self._handle_message)

    async def run_sub_agent(
        self,
        tool_call_id: str,
        parent_config_number: int,
        agent: Agent,
        result_type: Any,
        *,
        is_sensitive: bool,
    ) -> Any:
        """Return the value that `agent` passes to `finish`. Raises `NoAnswerError`."""
        result = asyncio.get_running_loop().create_future()
        parent = self._registry[parent_config_number]
        sub_agent = create_sub_agent(agent, parent, result, result_type, is_sensitive=is_sensitive)
        instance = self._registry.register(sub_agent)
        instance.depth = parent.depth + 1
        request = InputRequested(
            next(self._request_ids),
            "sub_agent",
            tool_call_id,
            agent_id=instance.agent_id,
            depth=instance.depth,
        )
        async with self._open_request(request, result):
            return await result

    async def collect_dtmf(
        self,
        tool_call_id: str,
        say_prompt: Callable[[], Awaitable[object]],
        *,
        max_digits: int,
        timeout_ms: int,
        is_private: bool,
    ) -> str:
        """Return the next DTMF entry, which may begin during the prompt. Raises `NoAnswerError`."""
        if is_private:
            self._dtmf.enable_private_default()
        request_id = next(self._request_ids)
        request = InputRequested(request_id, "dtmf", tool_call_id, timeout_ms=timeout_ms)
        capture = DtmfCapture(
            result=asyncio.get_running_loop().create_future(),
            max_digits=max_digits,
            is_private=is_private,
            on_first_key=lambda: self._send(InputProgressed(request_id, "receiving")),
        )
        async with self._open_request(request, capture.result):
            with self._dtmf.capture_entry(capture):
                prompt_ended = say_prompt()
                self._send(InputProgressed(request_id, "prompting"))
                await prompt_ended
                self._send(InputProgressed(request_id, "listening"))
                return await capture.result

    def close(self) -> None:
        """Raise `NoAnswerError` in every waiting tool, and for every later request."""
        self._is_closed = True
        for waiter in self._waiters.values():
            waiter.set_no_answer(_SESSION_CLOSED)

    @asynccontextmanager
    async def _open_request(self, request: InputRequested, value: asyncio.Future[Any]) -> AsyncIterator[None]:
        """Enter once the ToolExecutor has started `request`. On exit, resolve it unless that has."""
        if self._is_closed:
            raise NoAnswerError(_SESSION_CLOSED)
        waiter = _Waiter(asyncio.Event(), value)
        self._waiters[request.request_id] = waiter
        resolution: InputResolution = "cancelled"
        try:
            self._send(request)
            await waiter.started.wait()
            if value.done():
                value.result()  # raises if the request ended before it started
            yield
            resolution = "answered"
        finally:
            if self._waiters.pop(request.request_id, None):
                self._send(InputResolved(request.request_id, resolution))

    def _handle_message(self, message: InputProgressed | InputResolved) -> None:
        waiter = self._waiters.get(message.request_id)
        if waiter and isinstance(message, InputProgressed):
            waiter.started.set()
        elif waiter and isinstance(message, InputResolved):
            del self._waiters[message.request_id]
            waiter.set_no_answer(_ERROR_MESSAGES[message.resolution])
