"""Routing, authentication, limits and shutdown of `CallServer`."""

import asyncio
import json
import os
import signal
from xml.etree import ElementTree

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from cueline import Speech, events
from cueline.server import CallServer
from tests.support import echo_agent
from tests.support.call_server import (
    BROWSER_TOKEN,
    WEBHOOK_FORM,
    post_webhook,
    send_request,
    serve_app,
    serve_echo_agent,
    start_serve_command,
    wait_for_health_status,
)
from tests.support.commands import assert_one_line_error, run_cli
from tests.support.real_time import use_real_time
from tests.support.socket_clients import TWILIO_AUTH_TOKEN, FakeBrowser, FakeTwilioStream


@use_real_time
async def test_concurrent_sessions_are_isolated():
    async def collect_tool_outputs(address, text):
        browser = await FakeBrowser.connect(address)
        await browser.send_text(text)
        await browser.wait_for_message("SpeechEnded", kind="reply", heard=text)
        await browser.hang_up()
        return {message["output"] for message in browser.messages if message["type"] == "CallChanged"}

    texts = [f"word{index}" for index in range(20)]
    async with serve_echo_agent(show_tools=True) as (address, _):
        outputs = await asyncio.gather(*(collect_tool_outputs(address, text) for text in texts))
    assert outputs == [{"", text} for text in texts]


@use_real_time
async def test_routes_work_under_a_mount_path():
    async with serve_echo_agent("/voice", twilio_auth_token=TWILIO_AUTH_TOKEN) as (address, _):
        page_response = await send_request("GET", address, "/voice/")
        assert "Start call" in page_response.text
        script_response = await send_request("GET", address, "/voice/main.js")
        assert script_response.headers["content-type"].startswith("text/javascript")
        webhook_response = await post_webhook(address, "/voice/twilio")
        assert f'url="wss://{address}/voice/twilio/stream"' in webhook_response.text
        browser = await FakeBrowser.connect(address, "/voice/call")
        await browser.send_text("secret")
        await browser.wait_for_message("SpeechEnded", kind="reply")
        assert "CallChanged" not in [message["type"] for message in browser.messages]


@use_real_time
async def test_cross_origin_connection_is_rejected_unless_allowed():
    async with serve_echo_agent(origins=["https://shop.example/"]) as (address, _):
        for origin in (f"http://{address}", "https://shop.example"):
            browser = await FakeBrowser.connect(address, origin=origin)
            await browser.wait_for_message("ready")
        for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
            with pytest.raises(InvalidStatus, match="403"):
                await FakeBrowser.connect(address, origin=origin)


@use_real_time
async def test_without_a_token_proxy_header_or_foreign_host_is_rejected():
    async with serve_echo_agent() as (address, session_queue):
        port = int(address.partition(":")[2])
        proxied_browser = await FakeBrowser.connect(
            address, additional_headers={"Forwarded": "for=192.0.2.1"}
        )
        tunnelled_browser = await FakeBrowser.connect("tunnel.example", host="127.0.0.1", port=port)
        for browser in (proxied_browser, tunnelled_browser):
            _, close_reason = await browser.wait_closed()
            assert "only from its own machine" in close_reason
    assert session_queue.empty()


@use_real_time
async def test_configured_token_is_required():
    async with serve_echo_agent(token=BROWSER_TOKEN) as (address, session_queue):
        for start_fields in ({}, {"token": "wröng"}):
            browser = await FakeBrowser.connect(address, start_fields=start_fields)
            assert await browser.wait_closed() == (1008, "the token is missing or wrong")
        browser = await FakeBrowser.connect(address, start_fields={"token": BROWSER_TOKEN})
        await browser.wait_for_message("ready")
    assert session_queue.qsize() == 1


@pytest.mark.parametrize(
    ("frames", "expected_code", "expected_reason"),
    [
        pytest.param([bytes(70_000)], 1009, "65536 bytes", id="size"),
        pytest.param([bytes(60_000)] * 40, 1008, "times real time", id="audio rate"),
        pytest.param(
            [json.dumps({"type": "text", "text": "hi"})] * 40, 1008, "times real time", id="text rate"
        ),
        pytest.param(
            [json.dumps({"type": "text", "text": "x" * 2001})], 1008, "2000 characters", id="text length"
        ),
        pytest.param([b"odd"], 1007, "16-bit", id="partial sample"),
        pytest.param(["{"], 1007, "malformed", id="invalid JSON"),
        pytest.param([json.dumps({"type": "é" * 200})], 1007, "malformed", id="long reason"),
    ],
)
@use_real_time
async def test_invalid_input_closes_the_connection_with_a_reason(frames, expected_code, expected_reason):
    async with serve_echo_agent() as (address, session_queue):
        browser = await FakeBrowser.connect(address)
        await browser.wait_for_message("ready")
        await asyncio.gather(*map(browser.socket.send, frames), return_exceptions=True)
        close_code, close_reason = await browser.wait_closed()
        session = await session_queue.get()
        await session.wait_closed()
    assert close_code == expected_code
    assert expected_reason in close_reason


@use_real_time
async def test_invalid_or_missing_start_message_is_rejected(monkeypatch):
    async with serve_echo_agent() as (address, _):
        browser = await FakeBrowser.connect(address, start_fields={"sample_rate": 1})
        _, close_reason = await browser.wait_closed()
        assert "sample_rate" in close_reason
        monkeypatch.setattr("cueline.server.app._HANDSHAKE_TIMEOUT_SECONDS", 0.1)
        async with connect(f"ws://{address}/call", proxy=None) as idle_socket:
            await idle_socket.wait_closed()
        assert idle_socket.close_reason == "no start message came"


@use_real_time
async def test_max_calls_rejects_connections_until_a_slot_is_released():
    async with serve_echo_agent(max_calls=1, twilio_auth_token=TWILIO_AUTH_TOKEN) as (address, _):
        first_browser = await FakeBrowser.connect(address)
        await first_browser.wait_for_message("ready")
        rejected_browser = await FakeBrowser.connect(address)
        assert await rejected_browser.wait_closed() == (1013, "the server is at its limit of 1 calls")
        assert '<Reject reason="busy"' in (await post_webhook(address)).text
        await first_browser.hang_up()
        await wait_for_health_status(address, 200)
        next_browser = await FakeBrowser.connect(address)
        await next_browser.wait_for_message("ready")


@use_real_time
async def test_client_that_stops_reading_is_disconnected():
    async with serve_echo_agent() as (address, session_queue):
        browser = await FakeBrowser.connect(address)
        await browser.wait_for_message("ready")
        await browser.stop_reading()
        session = await session_queue.get()
        transport = session._transport
        while not transport.error:
            # Random audio, since WebSocket compression would keep silence from filling the buffers.
            transport.play(Speech(os.urandom(96_000), 48_000))
            await asyncio.sleep(0)
        await session.wait_closed()
        browser.abort_connection()
    assert "stopped reading" in str(transport.error)


@use_real_time
async def test_handler_exception_text_is_not_sent_to_the_client():
    async def raise_key_error(transport, call):
        raise KeyError("sk-private")

    async with serve_app(CallServer(raise_key_error)) as address:
        browser = await FakeBrowser.connect(address)
        assert await browser.wait_closed() == (1011, "the call failed; see the server's log")


@use_real_time
async def test_disconnect_before_the_session_starts_releases_the_slot():
    async def block_forever(transport, call):
        await asyncio.Event().wait()

    async with serve_app(CallServer(block_forever, max_calls=1)) as address:
        browser = await FakeBrowser.connect(address)
        await wait_for_health_status(address, 503)
        await browser.hang_up()
        await wait_for_health_status(address, 200)
        assert (await send_request("GET", address, "/health")).text == "ok"


@use_real_time
async def test_protocol_error_closes_the_socket_before_a_running_write_completes():
    async with serve_echo_agent(show_tools=True) as (address, session_queue):
        browser = await FakeBrowser.connect(address)
        session = await session_queue.get()
        await browser.send_text("slow")
        await browser.wait_for_message("CallChanged", state="running")
        await browser.socket.send(b"odd")
        await browser.wait_closed()
        assert session.history[-1].role != "tool"
        await session.wait_closed()
    assert session.history[-1].content == "slow"


def test_serve_command_rejects_a_factory_with_an_unsupported_parameter(tmp_path):
    (tmp_path / "agent.py").write_text("async def agent(ctx): ...")
    process = run_cli("serve", tmp_path / "agent.py", "--port", 0)
    assert process.returncode == 2
    assert "needs `ctx`, but this command gives `call`" in process.stderr


@use_real_time
async def test_twilio_webhook_stream_dtmf_and_stop_reach_the_session():
    async with serve_echo_agent(twilio_auth_token=TWILIO_AUTH_TOKEN) as (address, session_queue):
        response = await post_webhook(address, "/twilio?line=2")
        stream_element = ElementTree.fromstring(response.text).find("Connect/Stream")
        stream_url = stream_element.get("url")
        assert stream_url == f"wss://{address}/twilio/stream"
        parameters = {element.get("name"): element.get("value") for element in stream_element}
        assert parameters == {"From": WEBHOOK_FORM["From"], "To": WEBHOOK_FORM["To"]}
        stream = await FakeTwilioStream.connect(address, parameters=parameters, signed_url=f"{stream_url}/")
        await stream.send_event("unknown-event", {})
        await stream.send_event("dtmf", {"track": "inbound_track", "digit": "#"})
        await stream.hang_up()
        close_code, _ = await stream.wait_closed()
        assert close_code == 1000
    session = session_queue.get_nowait()
    session_events = [event async for event in session.events()]
    assert session.call_id == "CA1"
    assert session.agent.greeting == f"Hello {WEBHOOK_FORM['From']}."
    assert events.KeyPressed("#") in session_events
    assert session_events[-1] == events.Closed("hang-up")


@pytest.mark.parametrize("auth_token", [None, "", "another-token"])
@use_real_time
async def test_twilio_signature_is_required_on_loopback(auth_token):
    async with serve_echo_agent(twilio_auth_token=auth_token) as (address, _):
        assert (await post_webhook(address)).status_code == 403
        assert (await send_request("POST", address, "/twilio", content=bytes(70_000))).status_code == 413
        with pytest.raises(InvalidStatus, match="403"):
            await FakeTwilioStream.connect(address)


@use_real_time
async def test_twilio_signature_is_verified_against_public_url():
    public_url = "https://calls.example/agent"
    async with serve_echo_agent(twilio_auth_token=TWILIO_AUTH_TOKEN, public_url=f"{public_url}/") as (
        address,
        _,
    ):
        assert (await post_webhook(address)).status_code == 403
        response = await post_webhook(address, signed_url=f"{public_url}/twilio")
        assert 'url="wss://calls.example/agent/twilio/stream"' in response.text


def test_serve_command_rejects_a_missing_or_short_token(monkeypatch):
    monkeypatch.delenv("TWILIO_AUTH_TOKEN", raising=False)
    monkeypatch.delenv("CUELINE_TOKEN", raising=False)
    assert_one_line_error(run_cli("serve", "--host", "0.0.0.0"), "set CUELINE_TOKEN")
    monkeypatch.setenv("CUELINE_TOKEN", "short")
    assert_one_line_error(run_cli("serve", echo_agent.__file__), "at least 16")


@pytest.mark.parametrize(
    ("drain_seconds", "expected_close"), [(60, None), (0.5, (1001, "the server is shutting down"))]
)
def test_sigterm_rejects_new_calls_and_drains_live_ones(drain_seconds, expected_close):
    async def terminate_during_write(server):
        browser = await FakeBrowser.connect(server.address)
        await browser.send_text("slow")
        await browser.wait_for_message("CallChanged", state="running")
        server.process.send_signal(signal.SIGTERM)
        await wait_for_health_status(server.address, 503)
        rejected_browser = await FakeBrowser.connect(server.address)
        assert await rejected_browser.wait_closed() == (1013, "the server is shutting down")
        if expected_close:
            assert await browser.wait_closed() == expected_close
        else:
            await browser.wait_for_message("SpeechEnded", heard="slow", ending="finished")
            await browser.hang_up()

    with start_serve_command(echo_agent.__file__, "--show-tools", "--drain", drain_seconds) as server:
        asyncio.run(terminate_during_write(server))
        assert server.process.wait(timeout=10) == 0
        assert server.process.stdout.read() == "echoed 'slow'\n"
