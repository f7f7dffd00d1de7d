"""Running a `CallServer` on loopback, in this process or with `cueline serve`."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from twilio.request_validator import RequestValidator

from cueline import Session
from cueline.server import CallServer
from cueline.server.serving import create_listener
from tests.support import echo_agent
from tests.support.socket_clients import TWILIO_AUTH_TOKEN

BROWSER_TOKEN = "sixteen-characters"
WEBHOOK_FORM = {"CallSid": "CA1", "From": '+1555"<&', "To": "+1666", "Blank": ""}
HEALTH_POLL_INTERVAL_SECONDS = 0.01


class ServeProcess(NamedTuple):
    process: subprocess.Popen
    address: str
    url_token: str


@asynccontextmanager
async def serve_app(app):
    """Serve the ASGI `app` on a free loopback port, and yield its `host:port`."""
    config = uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)
    with create_listener("127.0.0.1", 0) as listener:
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await server_task


@asynccontextmanager
async def serve_echo_agent(mount_path=None, **server_options):
    """Serve the echo agent. Yield the address, and a queue that receives each session when it has started."""
    session_queue = asyncio.Queue()

    async def handle_call(transport, call):
        agent = await echo_agent.agent(call)
        async with Session(agent, transport, **call.session_options, **echo_agent.PROVIDERS) as session:
            session_queue.put_nowait(session)
            await session.wait_closed()

    app = CallServer(handle_call, **server_options)
    if mount_path:
        app = Starlette(routes=[Mount(mount_path, app)])
    async with serve_app(app) as address:
        yield address, session_queue


@contextmanager
def start_serve_command(*arguments, env=None):
    """Run `cueline serve` on a free port, and yield a `ServeProcess` once it is listening."""
    command = [sys.executable, "-m", "cueline", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            url_line = next(line for line in process.stdout if line.startswith("Open "))
            url = urlsplit(url_line.removeprefix("Open ").strip())
            yield ServeProcess(process, url.netloc, url.fragment.removeprefix("token="))
        finally:
            process.kill()


async def send_request(method, address, path, **request_options):
    async with httpx.AsyncClient(trust_env=False) as client:
        return await client.request(method, f"http://{address}{path}", **request_options)


async def wait_for_health_status(address, expected_status):
    while True:
        response = await send_request("GET", address, "/health")
        if response.status_code == expected_status:
            return
        await asyncio.sleep(HEALTH_POLL_INTERVAL_SECONDS)


async def post_webhook(address, path="/twilio", signed_url=None):
    """Post `WEBHOOK_FORM` with a Twilio signature for `signed_url`, which defaults to the requested URL."""
    signed_url = signed_url or f"https://{address}{path}"
    headers = {
        "X-Twilio-Signature": RequestValidator(TWILIO_AUTH_TOKEN).compute_signature(signed_url, WEBHOOK_FORM)
    }
    return await send_request("POST", address, path, data=WEBHOOK_FORM, headers=headers)
