"""One HTTP client for each event loop, closed when that loop shuts down."""

import asyncio
import functools
import ipaddress
import ssl
from collections.abc import AsyncGenerator

from cueline.extras import require_extra

with require_extra("openai"):
    import httpx

_MAX_IDLE_CONNECTIONS = 20
_IDLE_CONNECTION_TIMEOUT_S = 60

_Finalizer = AsyncGenerator[None]


class HttpClientCache:
    """The HTTP clients for `host`, by event loop. Proxy variables are ignored for a loopback host."""

    def __init__(self, host: str, *, keep_alive: bool) -> None:
        self._allows_proxy = not _is_loopback(host)
        self._limits = httpx.Limits(
            max_keepalive_connections=_MAX_IDLE_CONNECTIONS if keep_alive else 0,
            keepalive_expiry=_IDLE_CONNECTION_TIMEOUT_S,
        )
        self._clients_by_loop: dict[asyncio.AbstractEventLoop, tuple[httpx.AsyncClient, _Finalizer]] = {}

    async def get_client(self) -> httpx.AsyncClient:
        """Return the client of the running event loop, which is created on first use."""
        loop = asyncio.get_running_loop()
        if loop not in self._clients_by_loop:
            new_client = await asyncio.to_thread(self._create_client)
            if loop not in self._clients_by_loop:  # Another task may have created one meanwhile.
                finalizer = self._close_on_shutdown(loop, new_client)
                self._clients_by_loop[loop] = (new_client, finalizer)
                await anext(finalizer)
        client, _ = self._clients_by_loop[loop]
        return client

    def _create_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            verify=_get_ssl_context(), timeout=None, limits=self._limits, trust_env=self._allows_proxy
        )

    async def _close_on_shutdown(
        self, loop: asyncio.AbstractEventLoop, client: httpx.AsyncClient
    ) -> _Finalizer:
        """An event loop closes its suspended async generators at shutdown, so this needs no task."""
        try:
            yield
        finally:
            del self._clients_by_loop[loop]
            await client.aclose()


@functools.cache
def _get_ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
