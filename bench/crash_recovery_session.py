"""The child process that `bench.crash_recovery` kills: `python -m bench.crash_recovery_session DIRECTORY`.

It prints "ready" before it opens its journal, "started" when the tool starts, and "closed" at the end.
"""

import asyncio
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from bench.fakes import SlotBookingLLM, create_session, create_tts
from cueline import Agent, ChatMessage

CALL_ID = "the-call"
BOOKING_REQUEST = "book Tuesday."
BOOKING_RESULT = "Booked."
_ONE_WAY_LATENCY_SECONDS = 0.015


class BookingBackend:
    """A booking store with no idempotency key or unique constraint, so that every duplicate is visible."""

    def __init__(self, directory: Path) -> None:
        self._database_path = directory / "backend.db"

    def create_table(self) -> None:
        """Initialize the database."""
        self._execute("CREATE TABLE bookings (slot)")

    def count_bookings(self) -> int:
        """Return the number of rows, including duplicates."""
        return len(self._execute("SELECT * FROM bookings"))

    def add_booking(self, slot: str) -> None:
        """Insert a row, with simulated network latency before and after."""
        time.sleep(_ONE_WAY_LATENCY_SECONDS)
        self._execute("INSERT INTO bookings VALUES (?)", slot)
        time.sleep(_ONE_WAY_LATENCY_SECONDS)

    def _execute(self, statement: str, *parameters: str) -> list[object]:
        with closing(sqlite3.connect(self._database_path)) as connection, connection:
            return connection.execute(statement, parameters).fetchall()


async def run_booking_session(
    directory: Path, report_stage: Callable[[str], object]
) -> tuple[ChatMessage, ...]:
    """Start or resume the session journalled in `directory`, request one booking, and return the history."""

    def book(slot: str) -> str:
        report_stage("started")
        BookingBackend(directory).add_booking(slot)
        return BOOKING_RESULT

    session, _ = create_session(
        Agent(tools=[book]),
        SlotBookingLLM(latency_ms=5, record_requests=False),
        create_tts(character_duration_ms=1),
        call_id=CALL_ID,
        journal=directory / "journal.db",
        trace=directory,
    )
    report_stage("ready")
    async with session:
        await session.wait_idle()
        session.send_text(BOOKING_REQUEST)
        await session.wait_idle()
    report_stage("closed")
    return session.history


def _print_stage(stage: str) -> None:
    print(stage, flush=True)


if __name__ == "__main__":
    asyncio.run(run_booking_session(Path(sys.argv[1]), _print_stage))
    sys.stdin.read()  # Block until this process is killed or its parent exits.
