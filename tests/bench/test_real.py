"""Smoke tests for `python -m bench real`."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from bench.peers.harness.session import run_scripts, start_sessions
from bench.peers.scenarios import WARM_UP_SCRIPT
from bench.real import loads, startup
from bench.real.clients import BrowserClient, TwilioClient
from bench.real.server_side import ServerDriver
from bench.real.transports import run_server
from cueline.simulator import run_virtual
from cueline.simulator.fakes import wait_until


@pytest.mark.parametrize("client_class", [BrowserClient, TwilioClient])
def test_client_receives_reply_over_real_socket(client_class):
    async def wait_for_playout():
        async with run_server(ServerDriver([WARM_UP_SCRIPT])) as address, AsyncExitStack() as stack:
            client = client_class([WARM_UP_SCRIPT], address)
            (session,) = await start_sessions(client, [WARM_UP_SCRIPT], stack)
            await wait_until(lambda: session.speaker.intervals)
        return session.speaker.intervals

    intervals = asyncio.run(wait_for_playout())
    assert intervals[0].start_seconds > WARM_UP_SCRIPT.timeline[0].end_seconds


def test_large_context_is_included_in_llm_request(monkeypatch):
    requests = []
    monkeypatch.setattr(loads, "build_chat_body", lambda request, *_: requests.append(request))
    driver = loads.LargeContextDriver(tool_count=50, turn_count=200)
    run_virtual(run_scripts(driver, [WARM_UP_SCRIPT], concurrency=1))
    assert len(requests[-1].tools) == 50
    assert [message.role for message in requests[-1].messages].count("user") == 201


def test_every_startup_stage_has_positive_duration():
    assert min(startup.measure_stages_ms("energy")) > 0
