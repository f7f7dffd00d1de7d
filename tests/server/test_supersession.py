"""A connection that resumes a live session takes over its slot."""

import pytest

from tests.support.call_server import (
    post_webhook,
    serve_echo_agent,
    wait_for_health_status,
)
from tests.support.real_time import use_real_time
from tests.support.socket_clients import TWILIO_AUTH_TOKEN, FakeBrowser, FakeTwilioStream

pytestmark = pytest.mark.timeout(20)

SUPERSEDED_CLOSE = (1008, "a newer connection has resumed this call")


@pytest.fixture
def journal_path(tmp_path):
    return tmp_path / "calls.db"


async def get_close_reason(session):
    session_events = [event async for event in session.events()]
    return session_events[-1].reason


@use_real_time
async def test_resume_at_capacity_replaces_the_idle_session(journal_path):
    async with serve_echo_agent(journal=journal_path, max_calls=1) as (address, session_queue):
        browser = await FakeBrowser.connect(address)
        resume_key = (await browser.wait_for_message("resumable"))["key"]
        for _ in range(3):
            previous_browser = browser
            previous_session = await session_queue.get()
            browser = await FakeBrowser.connect(address, start_fields={"resume": resume_key})
            await browser.wait_for_message("ready")
            assert await previous_browser.wait_closed() == SUPERSEDED_CLOSE
            assert await get_close_reason(previous_session) == "superseded"
        other_browser = await FakeBrowser.connect(address, start_fields={"resume": "unknown key"})
        assert await other_browser.wait_closed() == (1013, "the server is at its limit of 1 calls")
        await browser.hang_up()
        assert await get_close_reason(await session_queue.get()) == "hang-up"
        await wait_for_health_status(address, 200)


@use_real_time
async def test_superseded_session_finishes_its_write_without_holding_a_slot(journal_path):
    async with serve_echo_agent(journal=journal_path, max_calls=2, show_tools=True) as (address, _):
        first_browser = await FakeBrowser.connect(address)
        await first_browser.send_text("slow")
        await first_browser.wait_for_message("CallChanged", state="running")
        resume_key = (await first_browser.wait_for_message("resumable"))["key"]
        resumed_browser = await FakeBrowser.connect(address, start_fields={"resume": resume_key})
        await resumed_browser.wait_for_message("ready")
        other_browser = await FakeBrowser.connect(address)
        await other_browser.wait_for_message("ready")
        await resumed_browser.wait_for_message("CallChanged", state="done", output="slow")


@use_real_time
async def test_twilio_stream_resumes_at_capacity(journal_path):
    options = {"journal": journal_path, "max_calls": 1, "twilio_auth_token": TWILIO_AUTH_TOKEN}
    async with serve_echo_agent(**options) as (address, session_queue):
        first_stream = await FakeTwilioStream.connect(address)
        first_session = await session_queue.get()
        assert "<Stream" in (await post_webhook(address)).text
        await FakeTwilioStream.connect(address)
        assert (await session_queue.get()).resumed
        assert await first_stream.wait_closed() == SUPERSEDED_CLOSE
        assert await get_close_reason(first_session) == "superseded"
