"""Runs a `CallServer` on uvicorn, and drains it on a signal."""

import asyncio
import os
import signal
import socket
import sys
from types import FrameType

from cueline.extras import require_extra
from cueline.server.app import CallServer

with require_extra("server"):
    import uvicorn
    from starlette.types import ASGIApp

    from cueline.adapters.websocket import MAX_MESSAGE_BYTES
    from cueline.server.http_protocol import TimeoutHTTPProtocol

_GRACEFUL_SHUTDOWN_SECONDS = 2
_SIGINT_EXIT_CODE = 128 + signal.SIGINT


async def serve(
    calls: CallServer,
    *,
    app: ASGIApp | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    drain_seconds: float = 300,
) -> None:
    """Serve `calls` with connection timeouts until SIGTERM or SIGINT, then drain it.

    Args:
        calls: The server to run and drain.
        app: The application in which `calls` is mounted, if any. Its lifespan handlers are run.
        host: The address to bind.
        port: The port to bind.
        drain_seconds: How long live sessions may continue after SIGTERM.

    Raises:
        OSError: `host` and `port` cannot be bound.
    """
    with create_listener(host, port) as listener:
        await DrainingServer(calls, drain_seconds, outer_app=app).serve([listener])


class DrainingServer(uvicorn.Server):
    """A uvicorn server that drains `call_server` on a signal, where uvicorn would close every WebSocket.

    SIGTERM gives live sessions `drain_seconds`. SIGINT hangs up immediately, and a second SIGINT exits the
    process without waiting for running writes.
    """

    def __init__(
        self, call_server: CallServer, drain_seconds: float, *, outer_app: ASGIApp | None = None
    ) -> None:
        config = uvicorn.Config(
            call_server if outer_app is None else outer_app,
            http=TimeoutHTTPProtocol,
            log_level="warning",
            lifespan="off" if outer_app is None else "auto",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._call_server = call_server
        self._drain_seconds = drain_seconds
        self._loop = asyncio.get_running_loop()
        self._drain_tasks: list[asyncio.Task[None]] = []
        self._has_received_sigint = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start draining. uvicorn installs this method as its signal handler."""
        if sig == signal.SIGINT:
            if self._has_received_sigint:
                print("cueline: quitting without waiting for running writes", file=sys.stderr, flush=True)
                os._exit(_SIGINT_EXIT_CODE)
            self._has_received_sigint = True
        timeout_seconds = 0 if self._has_received_sigint else self._drain_seconds
        self._loop.call_soon_threadsafe(self._start_drain, timeout_seconds)

    def _start_drain(self, timeout_seconds: float) -> None:
        self._drain_tasks.append(asyncio.create_task(self._drain_and_exit(timeout_seconds)))

    async def _drain_and_exit(self, timeout_seconds: float) -> None:
        await self._call_server.drain(timeout_seconds)
        self.should_exit = True


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. Raises `OSError` if `host` and `port` cannot be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
