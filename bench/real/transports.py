"""Measures the reply latency and the CPU time that each transport adds. Clients run in another process."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

from livekit import rtc

from bench.peers import scoring
from bench.peers.harness.script import Script
from bench.peers.harness.session import run_scripts
from bench.peers.scenarios import ScriptGenerator
from bench.real.clients import TWILIO_TOKEN, BrowserClient, ClientDriver, TwilioClient
from bench.real.processes import run_in_subprocess
from bench.real.rooms import RoomClient, run_fake_server
from bench.real.server_side import ServerDriver
from bench.reporting import Cell, format_table
from cueline.adapters.livekit import LiveKitTransport
from cueline.server import CallServer
from cueline.server.serving import DrainingServer, create_listener

_SCRIPTS = [script for seed in (0, 1) for script in ScriptGenerator("all", seed).build_reply_scripts()]
_WEBSOCKET_SESSION_COUNT = 20
_ROOM_SESSION_COUNT = 3  # Low, because both SDK endpoints and the server share this machine.
_TIMEOUT_SECONDS = 120


class _Measurement(NamedTuple):
    latencies_ms: list[float]
    cpu_seconds_per_minute: float


@asynccontextmanager
async def run_server(driver: ServerDriver) -> AsyncIterator[str]:
    """Serve sessions with `driver` on a free loopback port, and yield the address as `host:port`."""
    app = CallServer(
        lambda transport, incoming_call: driver.serve_session(
            transport, int(incoming_call.parameters["script_index"])
        ),
        twilio_auth_token=TWILIO_TOKEN,
    )
    server = DrainingServer(app, drain_seconds=0)
    with create_listener("127.0.0.1", 0) as listener:
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await server_task


async def _measure_with_client(driver: ServerDriver, client: ClientDriver) -> _Measurement:
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        latencies_ms, cpu_seconds = await asyncio.gather(
            asyncio.to_thread(run_in_subprocess, client.measure_reply_latencies_ms),
            driver.measure_cpu_seconds_per_minute(),
        )
    return _Measurement(latencies_ms, cpu_seconds)


async def _measure_without_transport(scripts: list[Script]) -> _Measurement:
    driver = ServerDriver(scripts)
    sessions, cpu_seconds = await asyncio.gather(
        run_scripts(driver, scripts, concurrency=len(scripts)), driver.measure_cpu_seconds_per_minute()
    )
    return _Measurement(scoring.measure_first_audio_latencies_ms(sessions), cpu_seconds)


async def _measure_websocket(
    client_class: type[BrowserClient | TwilioClient], scripts: list[Script]
) -> _Measurement:
    driver = ServerDriver(scripts)
    async with run_server(driver) as address:
        return await _measure_with_client(driver, client_class(scripts, address))


async def _measure_rooms(scripts: list[Script]) -> _Measurement:
    driver = ServerDriver(scripts)

    async def serve_room(script_index: int) -> None:
        room = rtc.Room()
        async with (
            server.join_room(room, script_index, "agent"),
            LiveKitTransport(room, api=api_client) as transport,
        ):
            await driver.serve_session(transport, script_index)

    with run_fake_server() as server:
        async with server.create_api_client() as api_client, asyncio.TaskGroup() as task_group:
            for script_index in range(len(scripts)):
                task_group.create_task(serve_room(script_index))
            return await _measure_with_client(driver, RoomClient(scripts, server))


@cache
def _measure_baseline(session_count: int) -> _Measurement:
    return run_in_subprocess(_measure_without_transport, _SCRIPTS[:session_count])


def _measure_row(
    session_count: int, measure_transport: Callable[[list[Script]], Coroutine[Any, Any, _Measurement]]
) -> list[Cell]:
    """Compare each turn with the same turn at the same session count without a transport."""
    baseline = _measure_baseline(session_count)
    measurement = run_in_subprocess(measure_transport, _SCRIPTS[:session_count])
    added_latencies_ms = [
        latency_ms - baseline_ms
        for latency_ms, baseline_ms in zip(measurement.latencies_ms, baseline.latencies_ms, strict=True)
    ]
    return [
        session_count,
        median(measurement.latencies_ms),
        median(added_latencies_ms),
        measurement.cpu_seconds_per_minute,
        measurement.cpu_seconds_per_minute - baseline.cpu_seconds_per_minute,
    ]


def measure_transports() -> str:
    """Return a table with one row per transport."""
    rows = [
        ["browser", *_measure_row(_WEBSOCKET_SESSION_COUNT, partial(_measure_websocket, BrowserClient))],
        ["Twilio", *_measure_row(_WEBSOCKET_SESSION_COUNT, partial(_measure_websocket, TwilioClient))],
        ["LiveKit", *_measure_row(_ROOM_SESSION_COUNT, _measure_rooms)],
    ]
    header = ["Transport", "Calls", "Reply, ms", "Added, ms", "CPU per call-minute, s", "Added, s"]
    return format_table(header, rows)
