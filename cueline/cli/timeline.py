"""Render a session's trace as one HTML page."""

import argparse
from pathlib import Path

from cueline.timeline import write_timeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cueline timeline` to `parser`."""
    parser.add_argument("trace", type=Path, metavar="TRACE")
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FILE", help="by default, the trace's name with .html"
    )


def run_command(args: argparse.Namespace) -> int:
    """Write the page, print its path, and return 0."""
    print(write_timeline(args.trace, args.out))
    return 0
