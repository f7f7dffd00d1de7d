"""Play a recording to an agent as its caller, in real time."""

import argparse
import asyncio
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from cueline.agent_file import AgentFile
from cueline.cli import provider_options, recording_options
from cueline.cli.pending_speech import PendingSpeechMonitor
from cueline.console import ConsoleReporter
from cueline.events import ErrorOccurred
from cueline.extras import require_extra
from cueline.session import Session
from cueline.session.providers import normalize_providers
from cueline.simulator.checker import find_violations
from cueline.simulator.observer import Observer

if TYPE_CHECKING:
    from cueline.adapters.file import FileTransport

# The STT may still be transcribing the last utterance when the recording ends.
_TRAILING_SILENCE_MS = 5000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cueline call` to `parser`."""
    parser.add_argument(
        "recording", type=Path, metavar="IN.wav", help="any sample rate, channel count or common format"
    )
    parser.add_argument("--agent", type=Path, metavar="FILE.py", help="the clinic receptionist by default")
    parser.add_argument(
        "--out", type=Path, metavar="OUT.wav", help="save the audio: caller left, agent right"
    )
    provider_options.add_arguments(parser)
    recording_options.add_arguments(parser, serves_multiple_calls=False)


def run_command(args: argparse.Namespace) -> int:
    """Run the session. Return 1 if it violated a guarantee or reported an error, otherwise 0."""
    with require_extra("local"):
        from cueline.adapters.file import FileTransport, read_audio

    transport = FileTransport(read_audio(args.recording))
    if args.out:
        _check_output_path(args.out, args.recording)
    observer = Observer(transport)
    try:
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            violation_messages = asyncio.run(_run_session(args, transport, observer))
    finally:
        if args.out and observer.events:  # also after Ctrl-C
            transport.save(args.out)
    if args.json:
        print(observer.encode_json(violation_messages).decode())
    for message in violation_messages:
        print(f"cueline: {message}", file=sys.stderr)
    has_error = any(isinstance(event, ErrorOccurred) for _, event in observer.events)
    return 1 if violation_messages or has_error else 0


def _check_output_path(output_path: Path, recording_path: Path) -> None:
    if output_path.exists() and output_path.samefile(recording_path):
        raise ValueError(f"{output_path}: --out would overwrite the recording")
    is_writable = os.access(output_path if output_path.exists() else output_path.parent, os.W_OK)
    if output_path.is_dir() or not is_writable:
        raise ValueError(f"{output_path}: cannot write the --out file at this path")


async def _run_session(args: argparse.Namespace, transport: FileTransport, observer: Observer) -> list[str]:
    """Run the session and print its conversation. Return the guarantee violations."""
    await recording_options.validate_arguments(args)
    agent_file = AgentFile(args.agent)
    agent = await agent_file.build_agent()
    providers = provider_options.create_providers(args, agent_file, agent.settings.language.code)
    providers["llm"] = [observer.instrument_llm(llm) for llm in normalize_providers("llm", providers["llm"])]
    monitor = PendingSpeechMonitor()
    providers["stt"] = [monitor.wrap_stt(stt) for stt in normalize_providers("stt", providers["stt"])]
    session = observer.create_session(
        agent, transport, call_id=args.call_id, **providers, **recording_options.get_session_options(args)
    )
    async with session:
        if args.journal:
            print(f"The call's id is {session.call_id}.")
        if session.trace_path:
            print(f"The trace goes to {session.trace_path}.")
        close_task = asyncio.create_task(_close_when_finished(session, transport, monitor))
        reporter = ConsoleReporter(sys.stdout)
        async for event in observer.record_events(session):
            reporter.print_event(transport.now(), event)
    close_task.cancel()
    observer.record.hang_up_ms = transport.now()  # if the session closed earlier, the record has that too
    if session.resumed:
        return []  # the checker needs a record from the start of the session
    return find_violations(observer.record)


async def _close_when_finished(
    session: Session, transport: FileTransport, monitor: PendingSpeechMonitor
) -> None:
    await asyncio.sleep((transport.caller_audio_end_ms + _TRAILING_SILENCE_MS) / 1000)
    await monitor.wait_until_transcribed()
    await session.wait_idle()
    session.close()
