"""One connection to an MCP server, shared by sessions on any number of event loops.

The connection runs in a dedicated thread, because no session's event loop lives long enough to own it: each
LiveKit job and each simulated session has its own loop.
"""

import asyncio
import atexit
import contextvars
import functools
import shlex
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor, Future
from contextlib import nullcontext, suppress
from typing import Any, cast

from mcp import Client, StdioServerParameters, types
from mcp.shared.dispatcher import ProgressFnT

from cueline.mcp.client import AnyClient, ClientFactory, ReconnectingClient
from cueline.runtime.tasks import run_in_thread
from cueline.tools.definition import ToolError

Server = str | Sequence[str] | StdioServerParameters | Callable[[], Client] | AnyClient

_CLOSE_TIMEOUT_S = 10  # The SDK takes up to 6.5 s to kill a server that does not exit.


class Connection:
    """A thread-safe `ReconnectingClient`. Raises `ValueError` if `server` has no supported form.

    A client that the application has opened runs on the first event loop that uses it, without a thread.
    """

    def __init__(self, server: Server, *, connect_timeout_s: float) -> None:
        self._client = ReconnectingClient(_create_client_factory(server), connect_timeout_s=connect_timeout_s)
        self._is_borrowed = isinstance(server, AnyClient)
        self._start_lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: _LoopThread | None = None
        self._is_closed = False

    async def list_tools(self) -> list[types.Tool]:
        """Return the server's tools. Raises `ConnectionError` on failure, and `RuntimeError` if closed."""
        if self._is_closed:
            raise RuntimeError("this MCPTools instance is closed; create a new one")
        return await self._run_on_client_loop(self._client.list_tools)

    async def call_tool(
        self,
        name: str,
        arguments: dict[str, Any],
        *,
        meta: types.RequestParamsMeta,
        on_progress: ProgressFnT,
        is_read_only: bool,
    ) -> types.CallToolResult:
        """Call the tool `name`, at most once unless `is_read_only`. `ToolError` means it was not sent."""

        async def send_request(client: AnyClient) -> types.CallToolResult:
            return await client.call_tool(name, arguments, progress_callback=on_progress, meta=meta)

        if self._is_closed:
            raise ToolError("the service is no longer connected, so nothing was done")
        client_method = self._client.send_read if is_read_only else self._client.send_write
        return await self._run_on_client_loop(functools.partial(client_method, send_request))

    async def aclose(self) -> None:
        """Close the client and join its thread. A borrowed client stays open."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._thread:
            self._thread.request_stop()
            await run_in_thread(self._thread.stop_and_join)
        elif self._loop:
            await self._run_on_client_loop(self._client.aclose)

    async def _run_on_client_loop[T](self, coroutine_function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        running_loop = asyncio.get_running_loop()
        with self._start_lock:
            if self._loop is None and self._is_borrowed:
                self._loop = running_loop
            elif self._loop is None:
                self._thread = _LoopThread(self._client)
                self._loop = self._thread.loop
                weakref.finalize(self, self._thread.request_stop)
        # An executor job tells an event loop on virtual time that real work is in progress.
        # The lambda is needed because asyncio's debug mode rejects a coroutine function here.
        result = await running_loop.run_in_executor(_LoopExecutor(self._loop), lambda: coroutine_function())
        return cast(T, result)


class _LoopExecutor(Executor):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Schedule the coroutine that `function` returns on the event loop."""
        return asyncio.run_coroutine_threadsafe(function(*args, **kwargs), self._loop)


class _LoopThread:
    """A daemon thread that runs an event loop, and closes `client` before it exits."""

    def __init__(self, client: ReconnectingClient) -> None:
        self.loop = asyncio.new_event_loop()
        self._client = client
        self._stop_requested = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="cueline-mcp", daemon=True)
        atexit.register(self.stop_and_join)
        self._thread.start()

    def request_stop(self) -> None:
        """Make the thread exit, without waiting for it. Safe to call from any thread."""
        with suppress(RuntimeError):  # The event loop is already closed.
            self.loop.call_soon_threadsafe(self._stop_requested.set, context=contextvars.Context())

    def stop_and_join(self) -> None:
        """Make the thread exit, and block for up to `_CLOSE_TIMEOUT_S` until it has."""
        self.request_stop()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._stop_requested.wait())
            runner.run(self._client.aclose())
        atexit.unregister(self.stop_and_join)


def _create_client_factory(server: Server) -> ClientFactory:
    if isinstance(server, AnyClient):
        return lambda: nullcontext(server)
    if callable(server):
        return server
    # A result that violates the output schema still proves that the tool ran, so it must not raise.
    create_client = functools.partial(Client, validate_tool_results=False, cache=None)
    if isinstance(server, StdioServerParameters):
        return functools.partial(create_client, server)
    if isinstance(server, str) and server.startswith(("http://", "https://")):
        return functools.partial(create_client, server, keep_open_on_network_error=True)
    argv = shlex.split(server) if isinstance(server, str) else server
    if not isinstance(argv, Sequence) or not argv or "://" in str(argv[0]):
        raise ValueError(
            "server must be an http:// or https:// URL, a command, StdioServerParameters, "
            "a function that returns a Client, or an open Client or ClientSession"
        )
    command, *arguments = map(str, argv)
    return functools.partial(create_client, StdioServerParameters(command=command, args=arguments))
