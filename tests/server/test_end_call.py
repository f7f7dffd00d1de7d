"""Transfers and hang-ups on the Twilio and browser transports."""

import asyncio
import base64
from contextlib import asynccontextmanager
from urllib.parse import parse_qsl
from xml.etree import ElementTree

import msgspec
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from twilio.base.exceptions import TwilioRestException

from cueline import ToolError, events
from cueline.server import CallServer
from tests.support.call_server import (
    serve_app,
)
from tests.support.real_time import use_real_time
from tests.support.socket_clients import TWILIO_AUTH_TOKEN, FakeBrowser, FakeTwilioStream

PHONE_NUMBER = "+14155550100"
NORMAL_CLOSE = (1000, "")
# Error responses of Twilio's API, as an HTTP status and a Twilio error code.
UNAUTHORIZED = (401, 20003)
CALL_NOT_IN_PROGRESS = (400, 21220)


@pytest.fixture(autouse=True)
def _disable_proxy_for_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


class FakeTwilioAPI:
    """The endpoint that updates a phone call. As Twilio may do, it stops the stream before it responds."""

    def __init__(self):
        self.updates = []
        self.error_responses = []
        self.stream = None
        self.app = Starlette(
            routes=[Route("/2010-04-01/Accounts/AC1/Calls/CA1.json", self._handle_update, methods=["POST"])]
        )

    async def _handle_update(self, request):
        expected_credentials = base64.b64encode(f"AC1:{TWILIO_AUTH_TOKEN}".encode()).decode()
        assert request.headers["authorization"] == f"Basic {expected_credentials}"
        body = await request.body()
        self.updates.append(dict(parse_qsl(body.decode())))
        if self.error_responses:
            status, code = self.error_responses.pop()
            return JSONResponse({"code": code, "message": "as scripted", "status": status}, status)
        await self.stream.hang_up()
        await self.stream.wait_closed()
        return JSONResponse({"sid": "CA1", "status": "in-progress"})


@asynccontextmanager
async def open_transport(client_class, api_url=None, **connect_options):
    """Yield a transport and its client, then assert that the server did not cancel the call handler."""
    transport_queue = asyncio.Queue()
    test_finished = asyncio.Event()
    handler_returned = asyncio.Event()

    async def handle_call(transport, call):
        transport_queue.put_nowait(transport)
        await test_finished.wait()
        handler_returned.set()

    call_server = CallServer(handle_call, twilio_auth_token=TWILIO_AUTH_TOKEN, twilio_api_url=api_url)
    async with serve_app(call_server) as address:
        client = await client_class.connect(address, **connect_options)
        try:
            yield await transport_queue.get(), client
        finally:
            test_finished.set()
    assert handler_returned.is_set()


@asynccontextmanager
async def open_transport_with_fake_api():
    api = FakeTwilioAPI()
    async with (
        serve_app(api.app) as api_address,
        open_transport(FakeTwilioStream, f"http://{api_address}", account_sid="AC1") as (transport, stream),
    ):
        api.stream = stream
        yield transport, api


@pytest.mark.parametrize(
    ("target", "expected_tag", "expected_text"),
    [
        ("tel:+1 415 555-0100", "Number", PHONE_NUMBER),
        ("sip:desk@pbx.test?a=1&b=2", "Sip", "sip:desk@pbx.test?a=1&b=2"),
    ],
)
@use_real_time
async def test_transfer_sends_dial_twiml_and_completes_after_the_stream_stops(
    target, expected_tag, expected_text
):
    async with open_transport_with_fake_api() as (transport, api):
        await transport.transfer(target)
        assert [caller_input async for caller_input in transport.listen()] == []
        await transport.hang_up()
    (update,) = api.updates
    assert [(element.tag, element.text) for element in ElementTree.fromstring(update["Twiml"]).iter()] == [
        ("Response", None),
        ("Dial", None),
        (expected_tag, expected_text),
    ]


@use_real_time
async def test_transfer_raises_tool_error_only_for_a_definite_failure():
    async with open_transport_with_fake_api() as (transport, api):
        for invalid_target in ("", "555-0100", "sip:a@b</Sip><Number>+1900", "sip:a@b\n"):
            with pytest.raises(ToolError, match="country code"):
                await transport.transfer(invalid_target)
        for error_response, expected_type, expected_text in (
            (UNAUTHORIZED, ToolError, "refused"),
            (CALL_NOT_IN_PROGRESS, ToolError, "has ended"),
            ((500, 20500), TwilioRestException, "as scripted"),
            ((503, 20503), TwilioRestException, "as scripted"),
            ((408, 20408), TwilioRestException, "as scripted"),
        ):
            api.error_responses.append(error_response)
            with pytest.raises(expected_type, match=expected_text):
                await transport.transfer(PHONE_NUMBER)
        assert len(api.updates) == 5
        assert api.stream.socket.close_code is None


@use_real_time
async def test_transfer_connection_error_is_a_tool_error_only_if_no_request_was_sent():
    async def close_without_responding(reader, writer):
        await reader.read(100)
        writer.close()

    api_server = await asyncio.start_server(close_without_responding, "127.0.0.1", 0)
    api_url = f"http://127.0.0.1:{api_server.sockets[0].getsockname()[1]}"
    async with open_transport(FakeTwilioStream, api_url, account_sid="AC1") as (transport, _):
        with pytest.raises(OSError, match="Connection aborted"):
            await transport.transfer(PHONE_NUMBER)
        api_server.close()
        with pytest.raises(ToolError, match="could not be reached"):
            await transport.transfer(PHONE_NUMBER)


@use_real_time
async def test_transfer_request_that_times_out_is_not_a_tool_error(monkeypatch):
    async def read_without_responding(reader, writer):
        await reader.read()
        writer.close()

    monkeypatch.setattr("cueline.adapters.twilio.control._REQUEST_TIMEOUT_SECONDS", 0.2)
    api_server = await asyncio.start_server(read_without_responding, "127.0.0.1", 0)
    api_url = f"http://127.0.0.1:{api_server.sockets[0].getsockname()[1]}"
    async with api_server, open_transport(FakeTwilioStream, api_url, account_sid="AC1") as (transport, _):
        with pytest.raises(OSError, match="timed out"):
            await transport.transfer(PHONE_NUMBER)


@pytest.mark.parametrize("error_responses", [[], [CALL_NOT_IN_PROGRESS]], ids=["live", "already ended"])
@use_real_time
async def test_repeated_hang_up_sends_one_request(error_responses):
    async with open_transport_with_fake_api() as (transport, api):
        api.error_responses += error_responses
        await transport.hang_up()
        await transport.hang_up()
        assert await api.stream.wait_closed() == NORMAL_CLOSE
    assert api.updates == [{"Status": "completed"}]


@use_real_time
async def test_rejected_hang_up_raises_and_closes_the_stream():
    async with open_transport_with_fake_api() as (transport, api):
        api.error_responses.append(UNAUTHORIZED)
        with pytest.raises(TwilioRestException):
            await transport.hang_up()
        assert await api.stream.wait_closed() == NORMAL_CLOSE


@use_real_time
async def test_stream_without_account_sid_can_hang_up_but_not_transfer():
    async with open_transport(FakeTwilioStream) as (transport, stream):
        with pytest.raises(ToolError, match="not set up"):
            await transport.transfer(PHONE_NUMBER)
        await transport.hang_up()
        assert await stream.wait_closed() == NORMAL_CLOSE


def test_plain_http_twilio_api_url_is_rejected():
    with pytest.raises(ValueError, match="must start with https://"):
        CallServer(print, twilio_api_url="http://api.example")


@use_real_time
async def test_browser_hang_up_sends_queued_allowed_events_then_closes_normally():
    class UnlistedEvent(msgspec.Struct, tag=True):
        digits: str

    async with open_transport(FakeBrowser) as (transport, browser):
        assert not hasattr(transport, "transfer")
        transport.show(UnlistedEvent("4242"))
        transport.show(events.StateChanged("idle"))
        await transport.hang_up()
        await transport.hang_up()
        assert await browser.wait_closed() == NORMAL_CLOSE
    assert [message["type"] for message in browser.messages] == ["StateChanged"]
