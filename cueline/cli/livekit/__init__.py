"""Serve calls as a LiveKit agent worker. Set LIVEKIT_URL, LIVEKIT_API_KEY and LIVEKIT_API_SECRET."""

import argparse
import asyncio
import os
from pathlib import Path

from cueline.cli import provider_options, recording_options
from cueline.cli.argument_types import create_int_parser
from cueline.extras import require_extra

_REQUIRED_VARIABLES = ("LIVEKIT_URL", "LIVEKIT_API_KEY", "LIVEKIT_API_SECRET")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cueline livekit` to `parser`."""
    parse_positive_int = create_int_parser(minimum=1)
    parser.add_argument(
        "agent", type=Path, nargs="?", metavar="AGENT.py", help="the clinic receptionist by default"
    )
    parser.add_argument(
        "--name", default="", help="join only rooms that request this agent name, instead of every new room"
    )
    parser.add_argument("--processes", action="store_true", help="run each call in a process, not a thread")
    parser.add_argument(
        "--max-calls",
        type=parse_positive_int,
        default=20,
        metavar="N",
        help="reject jobs above this number of concurrent calls (default: %(default)s)",
    )
    parser.add_argument(
        "--max-load",
        type=float,
        default=0.7,
        metavar="FRACTION",
        help="reject jobs above this CPU load (default: %(default)s)",
    )
    parser.add_argument(
        "--drain",
        type=parse_positive_int,
        default=600,
        metavar="SECONDS",
        help="how long live calls may continue after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "--health-host", default="127.0.0.1", metavar="HOST", help="the health check's address"
    )
    parser.add_argument(
        "--health-port",
        type=int,
        default=8081,
        metavar="PORT",
        help="the health check's port; 0 selects a free one (default: %(default)s)",
    )
    provider_options.add_arguments(parser)
    recording_options.add_arguments(parser, serves_multiple_calls=True)


def run_command(args: argparse.Namespace) -> int:
    """Run the worker until a signal stops it, and return 0."""
    missing_variables = [name for name in _REQUIRED_VARIABLES if not os.environ.get(name)]
    if missing_variables:
        raise ValueError(f"set {', '.join(missing_variables)} to reach your LiveKit server")
    if not os.environ["LIVEKIT_URL"].startswith(("ws://", "wss://", "http://", "https://")):
        raise ValueError("LIVEKIT_URL must begin with wss:// or ws://")
    asyncio.run(recording_options.validate_arguments(args))
    # The model weights that LiveKit would preload are used only by its own AgentSession.
    os.environ.setdefault("LIVEKIT_AGENTS_PRELOAD_LOCAL_INFERENCE", "0")
    with require_extra("livekit"):
        from cueline.cli.livekit.worker import run_worker

    run_worker(args)
    return 0
