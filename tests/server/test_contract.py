"""The transport contract, for the browser and Twilio transports."""

import asyncio
from contextlib import asynccontextmanager

from cueline.server import CallServer
from cueline.simulator.contract import TransportContract
from tests.support.call_server import (
    serve_app,
)
from tests.support.socket_clients import TWILIO_AUTH_TOKEN, FakeBrowser, FakeTwilioStream


class WebSocketContract(TransportContract):
    delay_ms = 250

    @asynccontextmanager
    async def connect(self):
        transport_queue = asyncio.Queue()
        test_finished = asyncio.Event()

        async def handle_call(transport, call):
            transport_queue.put_nowait(transport)
            await test_finished.wait()

        async with serve_app(CallServer(handle_call, twilio_auth_token=TWILIO_AUTH_TOKEN)) as address:
            client = await self.client_class.connect(address)
            try:
                yield await transport_queue.get(), client
            finally:
                client.abort_connection()
                test_finished.set()


class TestBrowser(WebSocketContract):
    client_class = FakeBrowser


class TestTwilio(WebSocketContract):
    client_class = FakeTwilioStream


def test_playout_continues_when_no_mark_is_acknowledged():
    class MarkDroppingStream(FakeTwilioStream):
        acknowledges_marks = False

    contract = WebSocketContract()
    contract.client_class = MarkDroppingStream
    contract.test_agent_audio_arrives_complete_and_in_order()
