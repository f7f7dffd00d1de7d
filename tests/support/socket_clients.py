"""Fakes of the web page and of Twilio, which speak their protocols over a real WebSocket."""

import asyncio
import base64
import json
from collections import deque
from contextlib import suppress

from twilio.request_validator import RequestValidator
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from cueline.adapters.conversion import PHONE_SAMPLE_RATE, MuLawCodec, Resampler
from cueline.messages.audio import INPUT_SAMPLE_RATE, get_byte_offset
from cueline.simulator.fakes import FRAME_MS, wait_until

TWILIO_AUTH_TOKEN = "a-twilio-auth-token"
FRAME_SECONDS = FRAME_MS / 1000


class FakeClient:
    """Plays the audio that it receives in real time, and acknowledges each mark when playout reaches it.

    Subclasses implement the transport contract's `FarEnd` protocol.
    """

    acknowledges_marks = True

    def __init__(self, socket):
        self.socket = socket
        self.messages = []
        self._playout_queue = deque()  # PCM as bytes, and mark messages as dicts
        self._played_pcm = bytearray()
        self._send_resampler = Resampler(self.sample_rate)
        self._playout_resampler = Resampler(INPUT_SAMPLE_RATE)
        self._tasks = [
            asyncio.create_task(self._run_receive_loop()),
            asyncio.create_task(self._run_playout_loop()),
        ]

    def heard(self):
        return bytes(self._played_pcm)

    async def stop_reading(self):
        self.socket.transport.pause_reading()

    def abort_connection(self):
        """Drop the TCP connection without a close frame."""
        for task in self._tasks:
            task.cancel()
        self.socket.transport.abort()

    async def wait_closed(self):
        """Wait for the socket to close, and return the close code and reason."""
        await self.socket.wait_closed()
        return self.socket.close_code, self.socket.close_reason

    async def stream_audio(self, pcm):
        """Send 16 kHz `pcm` in real time, one frame at a time."""
        loop = asyncio.get_running_loop()
        start_seconds = loop.time()
        frame_bytes = get_byte_offset(FRAME_MS)
        for frame_number, offset in enumerate(range(0, len(pcm), frame_bytes), start=1):
            await asyncio.sleep(start_seconds + frame_number * FRAME_SECONDS - loop.time())
            await self.send(pcm[offset : offset + frame_bytes])

    async def _run_receive_loop(self):
        with suppress(ConnectionClosed):
            async for frame in self.socket:
                await self._handle_frame(frame)

    async def _clear_playout_queue(self):
        discarded_items = self._playout_queue
        self._playout_queue = deque()
        for item in discarded_items:
            if not isinstance(item, bytes):
                await self._acknowledge_mark(item)

    async def _acknowledge_mark(self, mark_message):
        if self.acknowledges_marks:
            await self.socket.send(json.dumps(mark_message))

    async def _run_playout_loop(self):
        loop = asyncio.get_running_loop()
        deadline_seconds = loop.time()
        with suppress(ConnectionClosed):
            while True:
                deadline_seconds += FRAME_SECONDS
                await asyncio.sleep(deadline_seconds - loop.time())
                frame = await self._dequeue_frame()
                self._played_pcm += self._playout_resampler.resample_chunk(frame, self.sample_rate)

    async def _dequeue_frame(self):
        """Return the next frame, padded with silence, and acknowledge the marks up to its end."""
        frame_bytes = get_byte_offset(FRAME_MS, self.sample_rate)
        pcm = b""
        while self._playout_queue:
            if not isinstance(self._playout_queue[0], bytes):
                await self._acknowledge_mark(self._playout_queue.popleft())
            elif len(pcm) < frame_bytes:
                pcm += self._playout_queue.popleft()
                if len(pcm) > frame_bytes:
                    self._playout_queue.appendleft(pcm[frame_bytes:])
            else:
                break
        return pcm[:frame_bytes].ljust(frame_bytes, b"\0")


class FakeBrowser(FakeClient):
    sample_rate = 48_000

    @classmethod
    async def connect(cls, address, path="/call", start_fields=None, **connect_options):
        socket = await connect(f"ws://{address}{path}", proxy=None, max_queue=None, **connect_options)
        start_message = {"type": "start", "sample_rate": cls.sample_rate, **(start_fields or {})}
        with suppress(ConnectionClosed):
            await socket.send(json.dumps(start_message))
        return cls(socket)

    async def send(self, frame):
        await self.socket.send(self._send_resampler.resample_chunk(frame, INPUT_SAMPLE_RATE))

    async def send_text(self, text):
        await self.socket.send(json.dumps({"type": "text", "text": text}))

    async def hang_up(self):
        await self.socket.close()

    async def wait_for_message(self, message_type, /, **expected_fields):
        """Return the first received message of `message_type` that has `expected_fields`."""
        expected_items = {"type": message_type, **expected_fields}.items()

        def find_message():
            return next((message for message in self.messages if expected_items <= message.items()), None)

        return await wait_until(find_message)

    async def _handle_frame(self, frame):
        if isinstance(frame, bytes):
            self._playout_queue.append(frame)
            return
        message = json.loads(frame)
        if message["type"] == "mark":
            self._playout_queue.append(message)
        elif message["type"] == "clear":
            await self._clear_playout_queue()
        else:
            self.messages.append(message)


class FakeTwilioStream(FakeClient):
    sample_rate = PHONE_SAMPLE_RATE
    codec = MuLawCodec()

    @classmethod
    async def connect(cls, address, signed_url=None, parameters=None, account_sid=None):
        """`account_sid` enables REST requests, so pass it only if `twilio_api_url` is a fake."""
        path = "/twilio/stream"
        signed_url = signed_url or f"wss://{address}{path}"
        headers = {
            "x-twilio-signature": RequestValidator(TWILIO_AUTH_TOKEN).compute_signature(signed_url, {})
        }
        socket = await connect(
            f"ws://{address}{path}", additional_headers=headers, proxy=None, compression=None
        )
        metadata = {
            "streamSid": "MZ1",
            "callSid": "CA1",
            "tracks": ["inbound"],
            "customParameters": parameters or {},
            "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1},
        }
        if account_sid:
            metadata["accountSid"] = account_sid
        await socket.send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
        stream = cls(socket)
        await stream.send_event("start", metadata)
        return stream

    async def send_event(self, name, payload):
        message = {"event": name, "sequenceNumber": "1", "streamSid": "MZ1", name: payload}
        await self.socket.send(json.dumps(message))

    async def send(self, frame):
        pcm = self._send_resampler.resample_chunk(frame, INPUT_SAMPLE_RATE)
        payload = base64.b64encode(self.codec.encode(pcm)).decode()
        await self.send_event(
            "media", {"track": "inbound", "chunk": "1", "timestamp": "5", "payload": payload}
        )

    async def hang_up(self):
        await self.send_event("stop", {"accountSid": "AC1", "callSid": "CA1"})

    async def _handle_frame(self, frame):
        message = json.loads(frame)
        assert message["streamSid"] == "MZ1"
        if message["event"] == "media":
            assert list(message["media"]) == ["payload"]
            self._playout_queue.append(self.codec.decode(base64.b64decode(message["media"]["payload"])))
        elif message["event"] == "mark":
            self._playout_queue.append(message)
        else:
            assert message["event"] == "clear"
            await self._clear_playout_queue()
