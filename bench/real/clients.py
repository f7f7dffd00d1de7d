"""Clients that play scripts over a real connection. Each is a `RuntimeDriver` whose agent is remote."""

import abc
import asyncio
import base64
import json
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, cast

from twilio.request_validator import RequestValidator
from websockets.asyncio.client import ClientConnection, connect

from bench.peers import scoring
from bench.peers.harness.script import Script
from bench.peers.harness.session import HarnessSession, RuntimeDriver, SessionControls, run_scripts
from bench.peers.harness.transport import USER_SAMPLE_RATE
from cueline.adapters.conversion import PHONE_SAMPLE_RATE, MuLawCodec, Resampler
from cueline.messages.audio import get_duration_ms

TWILIO_TOKEN = "the benchmark's own"
AUDIO_LABEL = 1
"""The label of all received audio, because a codec destroys the labels in the samples."""


class ClientDriver(RuntimeDriver):
    """Each connection sends the server the index of its script in `scripts`."""

    def __init__(self, scripts: list[Script]) -> None:
        self._scripts = scripts

    @abc.abstractmethod
    async def run_connection(self, harness: HarnessSession, script_index: int, ready: asyncio.Event) -> None:
        """Connect, set `ready` once the agent receives audio, and relay audio both ways until cancelled."""

    @asynccontextmanager
    async def open_session(self, harness: HarnessSession) -> AsyncIterator[SessionControls]:
        ready = asyncio.Event()
        script_index = self._scripts.index(harness.script)
        async with asyncio.TaskGroup() as task_group:
            connection_task = task_group.create_task(self.run_connection(harness, script_index, ready))
            await ready.wait()
            yield cast(SessionControls, None)  # A client has no access to the application's API.
            connection_task.cancel()

    async def measure_hops_ns(self, hop_count: int) -> list[int]:
        raise NotImplementedError("a client has no stages to pass messages between")

    async def measure_reply_latencies_ms(self) -> list[float]:
        """Run all scripts concurrently, and return the latency of the first audio after each utterance."""
        sessions = await run_scripts(self, self._scripts, concurrency=len(self._scripts))
        return scoring.measure_first_audio_latencies_ms(sessions)


async def run_concurrently(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run `coroutines` in a task group, so that a failure cancels the others."""
    async with asyncio.TaskGroup() as task_group:
        for coroutine in coroutines:
            task_group.create_task(coroutine)


class _WebSocketClient(ClientDriver):
    """Plays audio on arrival, without a jitter buffer, and echoes each mark when playout reaches it."""

    sample_rate: int

    def __init__(self, scripts: list[Script], address: str) -> None:
        super().__init__(scripts)
        self._address = address

    @abc.abstractmethod
    async def _connect(self, script_index: int) -> ClientConnection: ...

    @abc.abstractmethod
    def _encode_audio(self, pcm: bytes) -> str | bytes: ...

    @abc.abstractmethod
    def _decode_message(self, message: str | bytes) -> tuple[str, bytes]:
        """Return the type of `message` and its audio, which may be empty."""

    async def run_connection(self, harness: HarnessSession, script_index: int, ready: asyncio.Event) -> None:
        pending_marks = asyncio.Queue[tuple[float, str | bytes]]()

        async def send_audio() -> None:
            resampler = Resampler(self.sample_rate)
            async for pcm in harness.microphone:
                await socket.send(self._encode_audio(resampler.resample_chunk(pcm, USER_SAMPLE_RATE)))

        async def receive_messages() -> None:
            async for message in socket:
                message_type, pcm = self._decode_message(message)
                if pcm:
                    harness.speaker.enqueue(AUDIO_LABEL, get_duration_ms(pcm, self.sample_rate) / 1000)
                elif message_type == "mark":
                    playout_seconds = harness.get_time_seconds() + harness.speaker.queued_seconds
                    pending_marks.put_nowait((playout_seconds, message))
                elif message_type == "clear":
                    harness.speaker.clear()

        async def echo_marks() -> None:
            while True:
                playout_seconds, mark = await pending_marks.get()
                await harness.sleep_until(playout_seconds)
                await socket.send(mark)

        async with await self._connect(script_index) as socket:
            ready.set()
            await run_concurrently(send_audio(), receive_messages(), echo_marks())


class BrowserClient(_WebSocketClient):
    """A client of the browser protocol."""

    sample_rate = 48_000

    async def _connect(self, script_index: int) -> ClientConnection:
        socket = await connect(f"ws://{self._address}/call", proxy=None)
        parameters = {"script_index": str(script_index)}
        start_message = {"type": "start", "sample_rate": self.sample_rate, "parameters": parameters}
        await socket.send(json.dumps(start_message))
        return socket

    def _encode_audio(self, pcm: bytes) -> bytes:
        return pcm

    def _decode_message(self, message: str | bytes) -> tuple[str, bytes]:
        if isinstance(message, bytes):
            return "audio", message
        return json.loads(message)["type"], b""


class TwilioClient(_WebSocketClient):
    """A client of the Twilio Media Streams protocol."""

    sample_rate = PHONE_SAMPLE_RATE
    _codec = MuLawCodec()

    async def _connect(self, script_index: int) -> ClientConnection:
        endpoint = f"{self._address}/twilio/stream"
        signature = RequestValidator(TWILIO_TOKEN).compute_signature(f"wss://{endpoint}", {})
        socket = await connect(
            f"ws://{endpoint}", additional_headers={"x-twilio-signature": signature}, proxy=None
        )
        # Without an `accountSid`, the server cannot send requests to Twilio's REST API.
        stream_metadata = {
            "streamSid": "MZ1",
            "callSid": f"CA{script_index}",
            "customParameters": {"script_index": str(script_index)},
        }
        await socket.send(json.dumps({"event": "start", "start": stream_metadata}))
        return socket

    def _encode_audio(self, pcm: bytes) -> str:
        payload = base64.b64encode(self._codec.encode(pcm)).decode()
        media = {"track": "inbound", "chunk": "1", "timestamp": "20", "payload": payload}
        return json.dumps({"event": "media", "sequenceNumber": "1", "streamSid": "MZ1", "media": media})

    def _decode_message(self, message: str | bytes) -> tuple[str, bytes]:
        fields = json.loads(message)
        payload = fields.get("media", {}).get("payload", "")
        return fields["event"], self._codec.decode(base64.b64decode(payload))
