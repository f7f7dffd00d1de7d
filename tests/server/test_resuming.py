"""Resuming a journalled session over a new connection."""

import asyncio

from cueline import SQLiteJournal
from cueline.server import resuming
from cueline.trace.replay import replay
from tests.support import echo_agent
from tests.support.call_server import (
    serve_echo_agent,
    start_serve_command,
)
from tests.support.clinic import MemoryJournal
from tests.support.real_time import use_real_time
from tests.support.socket_clients import TWILIO_AUTH_TOKEN, FakeBrowser, FakeTwilioStream


async def send_turn_and_disconnect(address, text, **start_fields):
    """Return the resume key that the server sent, or None."""
    browser = await FakeBrowser.connect(address, start_fields=start_fields)
    await browser.send_text(text)
    await browser.wait_for_message("TurnCommitted", text=text)
    browser.abort_connection()
    return next((message["key"] for message in browser.messages if message["type"] == "resumable"), None)


def get_user_texts(session):
    return [message.content for message in session.history if message.role == "user"]


@use_real_time
async def test_browser_resumes_only_with_its_resume_key(tmp_path):
    options = {"journal": tmp_path / "calls.db", "trace": tmp_path / "traces"}
    async with serve_echo_agent(**options) as (address, session_queue):

        async def run_session(text, **start_fields):
            received_key = await send_turn_and_disconnect(address, text, **start_fields)
            session = await session_queue.get()
            await session.wait_closed()
            return received_key, session

        resume_key, first_session = await run_session("one")
        second_key, second_session = await run_session("two", resume=resume_key)
        assert second_key == resume_key
        assert second_session.call_id == first_session.call_id
        assert get_user_texts(second_session) == ["one", "two"]
        for invalid_key in (first_session.call_id, "../../mine", "../../mine"):
            new_key, new_session = await run_session("three", resume=invalid_key)
            assert new_key not in (resume_key, invalid_key)
            assert get_user_texts(new_session) == ["three"]
    assert len(list(tmp_path.glob("traces/browser-*.jsonl"))) == 5
    assert not any(resume_key.encode() in path.read_bytes() for path in tmp_path.rglob("*.*"))


@use_real_time
async def test_no_resume_key_is_sent_without_a_journal():
    async with serve_echo_agent() as (address, _):
        assert await send_turn_and_disconnect(address, "one", resume="anything") is None


@use_real_time
async def test_journal_read_error_closes_the_connection(log):
    class UnreadableJournal(MemoryJournal):
        async def read(self, *_):
            raise OSError("disk failure")

    async with serve_echo_agent(journal=UnreadableJournal()) as (address, _):
        browser = await FakeBrowser.connect(address, start_fields={"resume": "key"})
        assert await browser.wait_closed() == (1011, "the call failed; see the server's log")
    assert "The journal could not be read" in "".join(log)


@use_real_time
async def test_twilio_stream_resumes_by_call_sid():
    options = {"journal": MemoryJournal(), "twilio_auth_token": TWILIO_AUTH_TOKEN}
    async with serve_echo_agent(**options) as (address, session_queue):
        for expects_resume in (False, True):
            stream = await FakeTwilioStream.connect(address)
            session = await session_queue.get()
            stream.abort_connection()
            await session.wait_closed()
            assert session.call_id == "CA1"
            assert session.resumed == expects_resume


@use_real_time
async def test_twilio_stream_with_a_browser_call_id_is_rejected(monkeypatch):
    monkeypatch.setattr(resuming, "BROWSER_CALL_ID_PREFIX", "CA")
    async with serve_echo_agent(twilio_auth_token=TWILIO_AUTH_TOKEN) as (address, _):
        stream = await FakeTwilioStream.connect(address)
        assert await stream.wait_closed() == (1008, "the stream's callSid is not a Twilio call's")


def test_session_resumes_after_the_serve_command_is_killed(tmp_path):
    journal = SQLiteJournal(tmp_path / "calls.db")
    arguments = (echo_agent.__file__, "--journal", journal.path, "--trace", tmp_path / "traces")
    with start_serve_command(*arguments) as server:
        resume_key = asyncio.run(send_turn_and_disconnect(server.address, "one"))
    with start_serve_command(*arguments) as server:
        assert asyncio.run(send_turn_and_disconnect(server.address, "two", resume=resume_key)) == resume_key
    assert len(asyncio.run(journal.calls())) == 1
    asyncio.run(journal.close())
    assert [replay(path).difference for path in tmp_path.glob("traces/*")] == [None, None]
