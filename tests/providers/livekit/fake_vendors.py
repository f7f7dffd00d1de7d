"""Fake OpenAI, Deepgram and Cartesia servers on loopback, and the real plugins configured to use them."""

import asyncio
import base64
import io
import json
import wave
from collections import Counter, deque
from contextlib import asynccontextmanager, contextmanager

from aiohttp import WSMsgType, web
from livekit.plugins import cartesia, deepgram, openai

API_KEY = "sk-test-0123456789"
SAMPLE_RATE = 24_000
WORD_MS = 100
WORD_PCM = b"\x10\x20" * (SAMPLE_RATE * WORD_MS // 1000)
DISCONNECT = "<disconnect>"
STALL = "<stall>"
_FAULT_WORD_INDEX = 2


def build_tool_delta(name, arguments, index=0, **fields):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": index, "id": f"vendor{index}", "function": function, **fields}]}


class FakeVendors:
    """Tests put responses into the queues, and read the recorded requests from the lists."""

    def __init__(self):
        self.url = ""
        self.error_statuses = {}  # HTTP statuses by service name
        self.request_counts = Counter()
        self.open_stream_counts = Counter()
        self.replies = deque()  # lists of text, deltas, DISCONNECT or STALL; or a function of the request
        self.chat_requests = []
        self.utterances = deque()  # text, DISCONNECT or STALL
        self.last_word_end_s = None
        self.pcm_by_stream = []
        self.uploaded_pcm = []
        self.speech_requests = []
        self.word_times_delivery = "early"  # or "late", or "never"
        self.tts_faults = deque()  # DISCONNECT or STALL, injected after two words
        self._plugins = []

    def create_openai_llm(self):
        return self._register_plugin(openai.LLM(model="gpt-4.1", api_key=API_KEY, base_url=self.url))

    def create_openai_stt(self):
        return self._register_plugin(openai.STT(api_key=API_KEY, base_url=self.url))

    def create_openai_tts(self):
        return self._register_plugin(openai.TTS(api_key=API_KEY, base_url=self.url, response_format="pcm"))

    def create_deepgram_stt(self, **options):
        return self._register_plugin(deepgram.STT(api_key=API_KEY, base_url=f"{self.url}/listen", **options))

    def create_cartesia_tts(self):
        return self._register_plugin(cartesia.TTS(api_key=API_KEY, base_url=self.url))

    def _register_plugin(self, plugin):
        self._plugins.append(plugin)
        return plugin

    @contextmanager
    def _track_request(self, service, request):
        self.request_counts[service] += 1
        assert API_KEY in request.headers.get("Authorization", "") + request.headers.get("X-API-Key", "")
        if status := self.error_statuses.get(service):
            error_class = {401: web.HTTPUnauthorized, 503: web.HTTPServiceUnavailable}[status]
            body = json.dumps({"error": {"message": f"Refused the key {API_KEY}"}})
            raise error_class(text=body, content_type="application/json")
        self.open_stream_counts[service] += 1
        try:
            yield
        finally:
            self.open_stream_counts[service] -= 1

    async def _handle_chat(self, request):
        with self._track_request("chat", request):
            self.chat_requests.append(await request.json())
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)

            async def send_chunk(delta, finish_reason=None):
                chunk = {"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

            steps = self.replies(self.chat_requests[-1]) if callable(self.replies) else self.replies.popleft()
            for step in steps:
                await _inject_fault(step, request)
                await send_chunk({"content": step} if isinstance(step, str) else step)
            await send_chunk({}, "stop")
            await response.write(b"data: [DONE]\n\n")
            return response

    async def _handle_transcription(self, request):
        with self._track_request("transcribe", request):
            with wave.open(io.BytesIO((await request.post())["file"].file.read())) as wav:
                assert wav.getframerate() == 16_000
                self.uploaded_pcm.append(wav.readframes(wav.getnframes()))
            text = self.utterances.popleft()
            await _inject_fault(text, request)
            return web.json_response({"text": text})

    async def _handle_speech(self, request):
        with self._track_request("speak", request):
            self.speech_requests.append(await request.json())
            pcm = WORD_PCM * len(self.speech_requests[-1]["input"].split())
            return web.Response(body=pcm, content_type="audio/pcm", headers={"x-request-id": "r"})

    async def _handle_deepgram_socket(self, request):
        """Transcribe any audio as the next utterance: one word immediately, and the final at silence."""
        with self._track_request("listen", request):
            socket = web.WebSocketResponse()
            audio = bytearray()
            text = None
            self.pcm_by_stream.append(audio)
            await socket.prepare(request)
            async for message in socket:
                if message.type != WSMsgType.BINARY:
                    continue
                audio += message.data
                if any(message.data) and text is None:
                    text = self.utterances.popleft()
                    await _inject_fault(text, request)
                    if request.query["interim_results"] == "true":
                        await socket.send_json(_build_deepgram_result(text.split()[0], is_final=False))
                elif text and not any(message.data):
                    await socket.send_json(
                        _build_deepgram_result(text, is_final=True, end_s=self.last_word_end_s)
                    )
                    text = None
            return socket

    async def _handle_cartesia_socket(self, request):
        with self._track_request("sonic", request):
            socket = web.WebSocketResponse()
            text = ""
            await socket.prepare(request)
            async for message in socket:
                packet = message.json()
                text += packet["transcript"]
                if not packet["continue"]:
                    self.speech_requests.append({"input": text.strip(), "voice": packet["voice"]["id"]})
                    await self._send_cartesia_audio(socket, request, packet["context_id"], text.split())
                    text = ""
            return socket

    async def _send_cartesia_audio(self, socket, request, context_id, words):
        async def send_packet(**fields):
            await socket.send_json({"context_id": context_id, **fields})

        start_times_s = [index * WORD_MS / 1000 for index in range(len(words))]
        word_timestamps = {
            "words": words,
            "start": start_times_s,
            "end": [start_s + WORD_MS / 1000 for start_s in start_times_s],
        }
        if self.word_times_delivery == "early":
            await send_packet(type="timestamps", word_timestamps=word_timestamps)
        for index in range(len(words)):
            if index == _FAULT_WORD_INDEX and self.tts_faults:
                await asyncio.sleep(
                    0.6
                )  # The plugin buffers part of a chunk until shortly before its playout.
                if self.tts_faults.popleft() == STALL:
                    return
                await _inject_fault(DISCONNECT, request)
            await send_packet(type="chunk", data=base64.b64encode(WORD_PCM).decode())
        if self.word_times_delivery == "late":
            await send_packet(type="timestamps", word_timestamps=word_timestamps)
        await send_packet(type="done", done=True)


def _build_deepgram_result(text, *, is_final, end_s=None):
    words = [] if end_s is None else [{"word": text, "start": 0, "end": end_s, "confidence": 0.9}]
    channel = {"alternatives": [{"transcript": text, "confidence": 0.9, "words": words}]}
    flags = {"is_final": is_final, "speech_final": is_final}
    return {"type": "Results", "metadata": {"request_id": "r"}, "channel": channel, **flags}


async def _inject_fault(step, request):
    if step == DISCONNECT:
        request.transport.close()
    if step in (DISCONNECT, STALL):
        await asyncio.Event().wait()  # aiohttp cancels the handler when its connection closes.


@asynccontextmanager
async def serve_vendors():
    vendors = FakeVendors()
    app = web.Application()
    app.router.add_post("/chat/completions", vendors._handle_chat)
    app.router.add_post("/audio/transcriptions", vendors._handle_transcription)
    app.router.add_post("/audio/speech", vendors._handle_speech)
    app.router.add_get("/listen", vendors._handle_deepgram_socket)
    app.router.add_get("/tts/websocket", vendors._handle_cartesia_socket)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    vendors.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield vendors
    finally:
        for plugin in vendors._plugins:
            await plugin.aclose()
            if isinstance(plugin, openai.STT):  # Its `aclose` leaves the client open.
                await plugin._client.close()
        await runner.cleanup()


def run_with_vendors(test_function):
    """Run `test_function(vendors)` on a new event loop, and return its result."""

    async def run_test():
        async with serve_vendors() as vendors:
            return await test_function(vendors)

    return asyncio.run(run_test())
