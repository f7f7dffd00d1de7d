"""The command-line options for a session's journal and trace."""

import argparse
import os
from pathlib import Path
from typing import Any

from cueline.journal import SQLiteJournal
from cueline.trace import Trace


def add_arguments(parser: argparse.ArgumentParser, *, serves_multiple_calls: bool) -> None:
    """Add the options to `parser`. With `serves_multiple_calls`, `--trace` is always a directory."""
    group = parser.add_argument_group("recording", "Journals and traces contain the conversation's text.")
    group.add_argument("--journal", type=Path, metavar="FILE", help="a SQLite file from which calls resume")
    if serves_multiple_calls:
        group.add_argument(
            "--trace", type=_parse_trace_directory, metavar="DIR", help="record each call, to replay it"
        )
    else:
        group.add_argument("--call-id", metavar="ID", help="resume this call, if the journal has it")
        group.add_argument("--trace", metavar="FILE", help="record the call, to replay it")
    group.add_argument("--trace-audio", action="store_true", help="include both sides' audio in the trace")


def get_session_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the `journal` and `trace` keyword arguments for a `Session` or a `CallServer`."""
    trace = Trace(args.trace, args.trace_audio) if args.trace else None
    return {"journal": args.journal, "trace": trace}


async def validate_arguments(args: argparse.Namespace) -> None:
    """Raise if the journal or the trace path is unusable, so the command stops before any model loads."""
    if args.trace_audio and not args.trace:
        raise ValueError("--trace-audio needs --trace")
    if args.trace:
        Trace(args.trace).prepare_directory()
    if args.journal:
        journal = SQLiteJournal(args.journal)
        try:
            await journal.read("")
        finally:
            await journal.close()


def _parse_trace_directory(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the directory name is empty")
    return os.fspath(Trace(text).as_directory().path)
