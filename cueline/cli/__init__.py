"""The `cueline` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING

from cueline.cli import call, fuzz, livekit, replay, serve, simulate, timeline
from cueline.console import run_with_error_reporting, start_logging

if TYPE_CHECKING:
    from loguru import Record


@dataclass(frozen=True)
class _Subcommand:
    module: ModuleType
    """Defines `add_arguments` and `run_command`. Its docstring is the help text."""
    supports_json: bool = False
    log_level: str = "WARNING"
    log_filter: Callable[[Record], bool] | None = None


_SUBCOMMANDS = {
    "call": _Subcommand(call, supports_json=True),
    # `simulate` and `fuzz` inject faults on purpose, so the warnings that those cause are not logged.
    "simulate": _Subcommand(
        simulate, supports_json=True, log_level="ERROR", log_filter=simulate.should_log_record
    ),
    "fuzz": _Subcommand(fuzz, supports_json=True, log_level="CRITICAL"),
    "replay": _Subcommand(replay, supports_json=True),
    "timeline": _Subcommand(timeline),
    "serve": _Subcommand(serve),
    "livekit": _Subcommand(livekit),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return its exit code. `argv` defaults to `sys.argv[1:]`."""
    args = _create_parser().parse_args(argv)
    subcommand = _SUBCOMMANDS[args.subcommand]
    log_filter = None if args.verbose else subcommand.log_filter
    start_logging(verbose=args.verbose, level=subcommand.log_level, log_filter=log_filter)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return run_with_error_reporting(lambda: subcommand.module.run_command(args), verbose=args.verbose)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cueline", description="A runtime for real-time voice agents.")
    parser.add_argument("--version", action="version", version=version("cueline"))
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, subcommand in _SUBCOMMANDS.items():
        description = subcommand.module.__doc__
        subparser = subparsers.add_parser(name, help=description, description=description)
        subcommand.module.add_arguments(subparser)
        if subcommand.supports_json:
            subparser.add_argument("--json", action="store_true", help="print only a JSON report to stdout")
        subparser.add_argument("-v", "--verbose", action="store_true", help="log debug output and tracebacks")
    return parser
