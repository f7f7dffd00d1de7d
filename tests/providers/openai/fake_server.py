"""A fake OpenAI-compatible server on loopback, and builders for its events."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from cueline.messages.chat import ChatMessage, Request

STALL = object()
"""In place of an event: send nothing more until the client disconnects."""
DISCONNECT = object()
"""In place of an event: close the connection."""
DONE = "[DONE]"

API_KEY = "sk-made-up"
GREETING_REQUEST = Request((ChatMessage("user", "Hello"),))


def build_chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def build_tool_chunk(index=None, id=None, **function):
    return build_chunk(tool_calls=[{"index": index, "id": id, "function": function}])


GREETING_EVENTS = (
    build_chunk(role="assistant"),
    build_chunk(content="Hi"),
    build_chunk(content=" there."),
    build_chunk("stop"),
    DONE,
)


async def collect_output(llm, request=GREETING_REQUEST):
    return [item async for item in llm.generate(request)]


@dataclass
class ChatServer:
    """The URL of a running server, and a record of its requests."""

    url: str = ""
    request_bodies: list = field(default_factory=list)
    request_headers: list = field(default_factory=list)
    peer_addresses: set = field(default_factory=set)
    stall_started: asyncio.Event = field(default_factory=asyncio.Event)
    client_disconnected: asyncio.Event = field(default_factory=asyncio.Event)


@asynccontextmanager
async def serve_routes(handlers_by_route) -> AsyncIterator[str]:
    """Serve a POST handler for each route, and yield the base URL."""
    app = web.Application()
    app.add_routes([web.post(f"/v1{route}", handler) for route, handler in handlers_by_route.items()])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def serve_chat(
    *events, status=200, text=None, headers=None, validator=None
) -> AsyncIterator[ChatServer]:
    """Respond to every chat request with the stream `events`, or with `status`, `text` and `headers`.

    A request for which `validator` yields a violation gets status 400.
    """
    server = ChatServer()

    async def handle_request(request):
        body = await request.json()
        server.request_bodies.append(body)
        server.request_headers.append(request.headers)
        server.peer_addresses.add(request.transport.get_extra_info("peername"))
        violations = list(validator(body)) if validator else []
        if violations:
            return web.json_response({"error": {"message": "; ".join(violations)}}, status=400)
        if text is not None:
            return web.Response(status=status, text=text, headers=headers)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            if event is DISCONNECT:
                request.transport.close()
            elif event is STALL:
                server.stall_started.set()
                try:
                    await asyncio.Future()
                finally:
                    server.client_disconnected.set()
            elif isinstance(event, bytes):
                await response.write(event)
            else:
                data = event if isinstance(event, str) else json.dumps(event)
                await response.write(f"data: {data}\n\n".encode())
        return response

    async with serve_routes({"/chat/completions": handle_request}) as server.url:
        yield server
