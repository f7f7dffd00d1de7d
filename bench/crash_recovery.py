"""Kills a process at random points of a booking, resumes its session, and requests the booking again."""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import IO

from bench.crash_recovery_session import (
    BOOKING_REQUEST,
    BOOKING_RESULT,
    CALL_ID,
    BookingBackend,
    run_booking_session,
)
from cueline import SQLiteJournal
from cueline.journal import StoredCall, read_call
from cueline.trace.replay import replay

_CALIBRATION_RUN_COUNT = 5


class KillPoint(StrEnum):
    """The progress of the booking when the process was killed. The values are the rows of the report."""

    BEFORE_INTENT = "before the intent was stored"
    BEFORE_SIDE_EFFECT = "after that, before the backend acted"
    BEFORE_RESULT = "after that, before the outcome was stored"
    AFTER_RESULT = "after the outcome was stored"


@dataclass(frozen=True)
class RecoveryResult:
    """The result of one kill and the resume that follows it."""

    kill_point: KillPoint
    violations: list[str]


@contextmanager
def _start_child() -> Iterator[tuple[Path, subprocess.Popen[str], IO[str]]]:
    """Yield the directory, the process and the stdout of a child that is about to open its journal."""
    with tempfile.TemporaryDirectory() as directory:
        BookingBackend(Path(directory)).create_table()
        with subprocess.Popen(
            [sys.executable, "-m", "bench.crash_recovery_session", directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[1],
        ) as child:
            if not child.stdout or child.stdout.readline() != "ready\n":
                raise RuntimeError('the child process did not print "ready"')
            yield Path(directory), child, child.stdout


def measure_session_seconds() -> float:
    """Return the duration of one session that is not killed."""
    with _start_child() as (_, _, stdout):
        start_seconds = time.monotonic()
        if "closed\n" not in stdout:
            raise RuntimeError('the child process exited without printing "closed"')
        return time.monotonic() - start_seconds


def kill_and_resume(delay_seconds: float, *, after_stage: str = "") -> RecoveryResult:
    """Kill a child `delay_seconds` after it starts or prints `after_stage`, and resume its session."""
    with _start_child() as (directory, child, stdout):
        output = ""
        while after_stage not in output and (line := stdout.readline()):
            output += line
        time.sleep(delay_seconds)
        child.kill()
        child.wait()
        output += stdout.read()
        trace_paths = [path for path in directory.glob("*.jsonl") if path.stat().st_size]
        result = asyncio.run(_resume_and_check(directory, had_tool_started="started" in output))
        result.violations.extend("a trace that differs" for path in trace_paths if replay(path).difference)
        return result


async def _resume_and_check(directory: Path, *, had_tool_started: bool) -> RecoveryResult:
    backend = BookingBackend(directory)
    stored_before_resume = await _read_stored_session(directory)
    kill_point = _classify_kill_point(stored_before_resume, backend.count_bookings())
    has_intent = kill_point is not KillPoint.BEFORE_INTENT
    is_result_unknown = kill_point in (KillPoint.BEFORE_SIDE_EFFECT, KillPoint.BEFORE_RESULT)
    expected_state = "unknown" if is_result_unknown else "done"

    resumed_stages: list[str] = []
    history = await run_booking_session(directory, resumed_stages.append)
    stored_after_resume = await _read_stored_session(directory)
    booking_count = backend.count_bookings()
    tool_outputs = [message.content for message in history if message.role == "tool"]
    request_count = [message.content for message in history].count(BOOKING_REQUEST)

    violations = []
    if booking_count > 1 or (had_tool_started and "started" in resumed_stages):
        violations.append("a double booking")
    if had_tool_started and not has_intent:
        violations.append("a write with no record")
    if expected_state == "done" and (booking_count == 0 or BOOKING_RESULT not in tool_outputs):
        violations.append("a record with no booking")
    if [write.state for write in stored_after_resume.writes] != [expected_state]:
        violations.append("a wrong state")
    if stored_after_resume.history != history or (has_intent and request_count != 2):
        violations.append("lost history")
    return RecoveryResult(kill_point, violations)


def _classify_kill_point(stored_session: StoredCall, booking_count: int) -> KillPoint:
    if not stored_session.writes:
        return KillPoint.BEFORE_INTENT
    if stored_session.writes[0].state == "done":
        return KillPoint.AFTER_RESULT
    return KillPoint.BEFORE_RESULT if booking_count else KillPoint.BEFORE_SIDE_EFFECT


async def _read_stored_session(directory: Path) -> StoredCall:
    journal = SQLiteJournal(directory / "journal.db")
    try:
        return await read_call(journal, CALL_ID)
    except KeyError:
        return StoredCall((), ())
    finally:
        await journal.close()


def run_benchmark(kill_count: int, seed: int) -> int:
    """Print a summary of `kill_count` kills at uniformly random times, and return the exit status."""
    rng = random.Random(seed)
    session_seconds = statistics.median(measure_session_seconds() for _ in range(_CALIBRATION_RUN_COUNT))
    results = [kill_and_resume(rng.uniform(0, session_seconds)) for _ in range(kill_count)]
    kill_point_counts = Counter(result.kill_point for result in results)
    violation_counts = Counter(violation for result in results for violation in result.violations)
    print(f"{kill_count} kills, spread over a call of {session_seconds * 1000:.0f} ms")
    for kill_point in KillPoint:
        print(f"{kill_point_counts[kill_point]:>6}  {kill_point}")
    for violation, count in violation_counts.items():
        print(f"{count:>6}  FAILED: {violation}")
    if violation_counts:
        return 1
    print("No double booking and no lost record.")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.crash_recovery", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.kills < 1:
        parser.error(f"--kills must be at least 1, got {options.kills}")
    sys.exit(run_benchmark(options.kills, options.seed))
