"""Connections that stall are closed. These use real sockets, with shortened timeouts."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from cueline.server import CallServer, serve
from cueline.server.serving import DrainingServer, create_listener
from cueline.simulator.fakes import wait_until
from tests.support.call_server import (
    send_request,
)
from tests.support.real_time import use_real_time
from tests.support.socket_clients import FakeBrowser

TIMEOUT_SECONDS = 0.3
CLOSE_TIMEOUT_SECONDS = 4
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
UPGRADE_REQUEST = (
    b"GET /call HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@pytest.fixture(autouse=True)
def _shorten_timeouts(monkeypatch):
    monkeypatch.setattr("cueline.server.http_protocol.REQUEST_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr("cueline.server.app._BODY_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr("cueline.server.app._HANDSHAKE_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


async def handle_call_slowly(transport, call):
    await asyncio.sleep(3 * TIMEOUT_SECONDS)


async def respond_after_delay(_):
    await asyncio.sleep(3 * TIMEOUT_SECONDS)
    return PlainTextResponse("slow")


async def respond_with_large_body(_):
    return PlainTextResponse("x" * 20_000_000)


@asynccontextmanager
async def start_server():
    call_server = CallServer(handle_call_slowly)
    routes = [
        Route("/slow", respond_after_delay),
        Route("/large", respond_with_large_body),
        Mount("", call_server),
    ]
    server = DrainingServer(call_server, drain_seconds=0, outer_app=Starlette(routes=routes))
    with create_listener("127.0.0.1", 0) as listener:
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            yield server, listener.getsockname()[1]
        finally:
            server.should_exit = True
            await server_task


@pytest.mark.parametrize("keeps_sending", [False, True], ids=["idle", "sending slowly"])
@pytest.mark.parametrize(
    "initial_bytes",
    [
        pytest.param(b"", id="before the first request"),
        pytest.param(b"GET /health HTTP/1.1\r\nHost: local", id="in the headers"),
        pytest.param(HEALTH_REQUEST, id="between requests"),
        pytest.param(b"POST /twilio HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n", id="in the body"),
        pytest.param(
            b"GET /health HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n", id="in an unread body"
        ),
        pytest.param(b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n" * 2, id="not reading the response"),
    ],
)
def test_stalled_http_connection_is_closed(initial_bytes, keeps_sending):
    async def send_slowly(writer):
        with suppress(ConnectionError):
            while keeps_sending:
                await asyncio.sleep(TIMEOUT_SECONDS / 5)
                writer.write(b"A")
                await writer.drain()

    async def main():
        async with start_server() as (server, port):
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(initial_bytes)
            send_task = asyncio.create_task(send_slowly(writer))
            await wait_until(lambda: server.server_state.connections, CLOSE_TIMEOUT_SECONDS)
            await wait_until(lambda: not server.server_state.connections, CLOSE_TIMEOUT_SECONDS)
            send_task.cancel()
            writer.transport.abort()

    asyncio.run(main())


@use_real_time
async def test_websocket_that_never_starts_is_disconnected_without_a_close_reply():
    async with start_server() as (server, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(UPGRADE_REQUEST)
        assert b"101" in await reader.readline()
        (connection,) = server.server_state.connections
        connection.close_timeout = TIMEOUT_SECONDS
        assert (await asyncio.wait_for(reader.read(), CLOSE_TIMEOUT_SECONDS)).endswith(
            b"no start message came"
        )
        writer.close()


@use_real_time
async def test_call_and_slow_handler_outlast_the_request_timeout():
    async with start_server() as (_, port):
        browser = await FakeBrowser.connect(f"127.0.0.1:{port}")
        assert (await send_request("GET", f"127.0.0.1:{port}", "/slow")).text == "slow"
        assert await browser.wait_closed() == (1000, "")


def test_serve_runs_the_lifespan_times_out_connections_and_stops_on_sigterm(monkeypatch):
    async def main():
        lifespan_steps = []

        @asynccontextmanager
        async def record_lifespan(_):
            lifespan_steps.append("startup")
            yield
            lifespan_steps.append("shutdown")

        listener = create_listener("127.0.0.1", 0)
        port = listener.getsockname()[1]
        monkeypatch.setattr("cueline.server.serving.create_listener", lambda *_: listener)
        call_server = CallServer(handle_call_slowly)
        app = Starlette(routes=[Mount("/voice", call_server)], lifespan=record_lifespan)
        server_task = asyncio.create_task(serve(call_server, app=app))
        assert (await send_request("GET", f"127.0.0.1:{port}", "/voice/health")).text == "ok"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        assert await asyncio.wait_for(reader.read(), CLOSE_TIMEOUT_SECONDS) == b""
        writer.close()
        signal.raise_signal(signal.SIGTERM)
        await server_task
        assert lifespan_steps == ["startup", "shutdown"]

    asyncio.run(asyncio.wait_for(main(), 20))
