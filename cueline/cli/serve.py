"""Serve a web page for talking to the agent, and accept Twilio calls."""

import argparse
import asyncio
import functools
import os
import secrets
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from cueline.actors.protocols import Transport
from cueline.agent_file import AgentFile
from cueline.cli import provider_options, recording_options
from cueline.extras import require_extra
from cueline.session import Session
from cueline.session.providers import SessionProviders

if TYPE_CHECKING:
    from cueline.server import Call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cueline serve` to `parser`."""
    parser.add_argument(
        "agent", nargs="?", type=Path, metavar="AGENT.py", help="the clinic receptionist by default"
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="a non-loopback address needs CUELINE_TOKEN or TWILIO_AUTH_TOKEN"
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--public-url", metavar="URL", help="the URL that Twilio requests, if a proxy rewrites it"
    )
    parser.add_argument(
        "--origin", action="append", default=[], metavar="URL", help="another site whose pages may connect"
    )
    parser.add_argument("--max-calls", type=int, default=100, metavar="N")
    parser.add_argument(
        "--drain",
        type=float,
        default=300,
        metavar="SECONDS",
        help="how long live calls may continue after SIGTERM (default: %(default)s)",
    )
    visibility_group = parser.add_mutually_exclusive_group()
    visibility_group.add_argument(
        "--show-tools", action="store_true", help="send tool arguments and results to every browser"
    )
    visibility_group.add_argument(
        "--hide-tools", action="store_true", help="send tool calls to no browser, not even a local one"
    )
    provider_options.add_arguments(parser)
    recording_options.add_arguments(parser, serves_multiple_calls=True)


def run_command(args: argparse.Namespace) -> int:
    """Run the server until a signal stops it, and return 0."""
    asyncio.run(_run_server(args))
    return 0


async def _run_server(args: argparse.Namespace) -> None:
    with require_extra("server"):
        from cueline.server import CallServer, authentication, serving

    token = os.environ.get("CUELINE_TOKEN") or None
    twilio_auth_token = os.environ.get("TWILIO_AUTH_TOKEN") or None
    has_secret = bool(token or twilio_auth_token)
    if not has_secret and not authentication.is_loopback(args.host):
        address = args.host or "every address"
        raise ValueError(f"to serve on {address}, set CUELINE_TOKEN or TWILIO_AUTH_TOKEN")
    # A tunnel can make a remote client look local, so only the printed URL shows the tools by default.
    expects_remote_callers = bool(has_secret or args.public_url or args.origin)
    is_visibility_default = not (args.show_tools or args.hide_tools)
    tools_token = secrets.token_urlsafe() if is_visibility_default and not expects_remote_callers else None
    await recording_options.validate_arguments(args)
    agent_file = AgentFile(args.agent)
    get_providers = functools.cache(functools.partial(provider_options.create_providers, args, agent_file))

    async def handle_call(transport: Transport, call: Call) -> None:
        agent = await agent_file.build_agent(call=call)
        providers = get_providers(agent.settings.language.code)
        async with Session(agent, transport, **call.session_options, **providers) as session:
            await session.wait_closed()

    call_server = CallServer(
        handle_call,
        token=token,
        twilio_auth_token=twilio_auth_token,
        public_url=args.public_url,
        origins=args.origin,
        max_calls=args.max_calls,
        show_tools=args.show_tools,
        tools_token=tools_token,
        **recording_options.get_session_options(args),
    )
    with serving.create_listener(args.host, args.port) as listener:
        print("Loading the models.", flush=True)
        warmup_agent = await agent_file.build_warmup_agent("call")
        await SessionProviders(warmup_agent, **get_providers(warmup_agent.settings.language.code)).load(())
        if is_visibility_default and expects_remote_callers:
            print("Tool calls are hidden, since callers may be remote. --show-tools shows them to everyone.")
        url_token = "YOUR_TOKEN" if token else tools_token
        print(f"Open {_format_page_url(args.host, listener, url_token)}", flush=True)
        await serving.DrainingServer(call_server, args.drain).serve([listener])


def _format_page_url(host: str, listener: socket.socket, token: str | None) -> str:
    url_host = f"[{host}]" if ":" in host else host
    port = listener.getsockname()[1]
    fragment = f"#token={token}" if token else ""
    return f"http://{url_host}:{port}/{fragment}"
