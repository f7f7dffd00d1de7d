"""An MCP client that reconnects when its connection is lost. It runs on one event loop."""

import asyncio
import contextvars
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

import anyio
from mcp import Client, ClientSession, ConnectionClosedError, SessionNotFoundError, types

from cueline.runtime.log import log_failure
from cueline.tools.definition import ToolError

AnyClient = Client | ClientSession
ClientFactory = Callable[[], AbstractAsyncContextManager[AnyClient]]
RequestSender = Callable[[AnyClient], Awaitable[types.CallToolResult]]

_DISCONNECT_ERRORS = (ConnectionClosedError, SessionNotFoundError)
_MAX_TOOL_PAGES = 100
_MAX_HEALTH_CHECK_ATTEMPTS = 2
_HEALTH_CHECK_TIMEOUT_S = 5


class _ClientHandle:
    """One SDK client. A dedicated task enters and exits it, because anyio binds a cancel scope to a task."""

    def __init__(self, client_factory: ClientFactory, connect_timeout_s: float) -> None:
        self.client: AnyClient | None = None
        self.tools: list[types.Tool] = []
        self.failure_reason = f"it did not respond within {connect_timeout_s:g} s"
        self.reference_count = 0
        self.is_stale = False
        """If true, new requests open another client, and this one closes after its last request."""
        self.connect_finished = asyncio.Event()
        """Set when the attempt to connect has succeeded or failed."""
        self._close_requested = asyncio.Event()
        # Unlike asyncio's cancellation, a cancel scope cannot interrupt the SDK while it kills its child.
        self._connect_scope = anyio.move_on_after(connect_timeout_s)
        # The task outlives the session that started it, so it inherits no context variables.
        self.task = asyncio.create_task(self._run_client(client_factory), context=contextvars.Context())

    async def _run_client(self, client_factory: ClientFactory) -> None:
        try:
            with self._connect_scope:
                async with client_factory() as client:
                    self.tools = await _fetch_tools(client)
                    self._connect_scope.deadline = math.inf
                    self.client = client
                    self.connect_finished.set()
                    await self._close_requested.wait()
        except Exception as error:
            self.failure_reason = _describe_error(error)
        finally:
            self.is_stale = True
            self.connect_finished.set()

    def close(self) -> None:
        """Start closing the client, or cancel the attempt to connect. `task` ends when that is done."""
        self._close_requested.set()
        if not self.connect_finished.is_set():
            self.failure_reason = "the connection was closed"
            self._connect_scope.cancel()


class ReconnectingClient:
    """Opens a client from `client_factory` on first use, and another after each disconnection."""

    def __init__(self, client_factory: ClientFactory, *, connect_timeout_s: float) -> None:
        self._client_factory = client_factory
        self._connect_timeout_s = connect_timeout_s
        self._current_handle: _ClientHandle | None = None
        self._open_handles: set[_ClientHandle] = set()
        self._is_closed = False

    async def list_tools(self) -> list[types.Tool]:
        """Return the tools that the server listed on connecting. Raises `ConnectionError` on failure."""
        async with self._acquire_client() as (handle, _):
            return handle.tools

    async def send_read(self, send_request: RequestSender) -> types.CallToolResult:
        """Send a request without side effects, and retry it once if the connection is lost."""
        with suppress(*_DISCONNECT_ERRORS):
            async with self._acquire_client() as (_, client):
                return await send_request(client)
        async with self._acquire_client() as (_, client):
            return await send_request(client)

    async def send_write(self, send_request: RequestSender) -> types.CallToolResult:
        """Send a request with side effects at most once. `ToolError` means that it was not sent.

        The SDK raises the same error for a connection that was lost before a request as during it. Without
        the preceding health check, each server restart would leave the result of one write unknown.
        """
        is_sent = False
        last_error: Exception | None = None
        for _ in range(_MAX_HEALTH_CHECK_ATTEMPTS):
            try:
                async with self._acquire_client() as (handle, client):
                    await _check_health(handle, client)
                    is_sent = True
                    return await send_request(client)
            except Exception as error:
                if is_sent:
                    raise
                last_error = error
                if not isinstance(error, _DISCONNECT_ERRORS):
                    break
        assert last_error
        log_failure("The MCP server could not be reached", last_error, "WARNING")
        raise ToolError("the service could not be reached, so nothing was done")

    async def aclose(self) -> None:
        """Close every open client, and wait until all have exited."""
        self._is_closed = True
        for handle in self._open_handles:
            handle.close()
        if self._open_handles:
            await asyncio.wait([handle.task for handle in self._open_handles])

    @asynccontextmanager
    async def _acquire_client(self) -> AsyncIterator[tuple[_ClientHandle, AnyClient]]:
        if self._is_closed:
            raise ConnectionError("cannot use the MCP server: the connection was closed")
        if self._current_handle is None or self._current_handle.is_stale:
            self._current_handle = self._open_handle()
        handle = self._current_handle
        handle.reference_count += 1
        try:
            await handle.connect_finished.wait()
            if handle.client is None:
                raise ConnectionError(f"cannot use the MCP server: {handle.failure_reason}")
            yield handle, handle.client
        except _DISCONNECT_ERRORS:
            handle.is_stale = True
            raise
        finally:
            handle.reference_count -= 1
            # Over HTTP, other requests on a stale client may still get their responses.
            if handle.is_stale and handle.reference_count == 0:
                handle.close()

    def _open_handle(self) -> _ClientHandle:
        handle = _ClientHandle(self._client_factory, self._connect_timeout_s)
        self._open_handles.add(handle)
        handle.task.add_done_callback(lambda _: self._open_handles.discard(handle))
        return handle


async def _check_health(handle: _ClientHandle, client: AnyClient) -> None:
    """Send `tools/list`, because the latest protocol version has no ping."""
    try:
        async with asyncio.timeout(_HEALTH_CHECK_TIMEOUT_S):
            await _get_session(client).list_tools()
    except TimeoutError:
        if handle.reference_count == 1:  # With other requests pending, the server may only be busy.
            handle.is_stale = True
        raise


async def _fetch_tools(client: AnyClient) -> list[types.Tool]:
    tools = []
    params = None
    for _ in range(_MAX_TOOL_PAGES):
        page = await _get_session(client).list_tools(params=params)
        tools += page.tools
        if page.next_cursor is None:
            return tools
        params = types.PaginatedRequestParams(cursor=page.next_cursor)
    raise ValueError(f"tools/list returned more than {_MAX_TOOL_PAGES} pages")


def _get_session(client: AnyClient) -> ClientSession:
    """Bypass a `Client`, which may serve `list_tools` from its cache."""
    return client.session if isinstance(client, Client) else client


def _describe_error(error: Exception) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
