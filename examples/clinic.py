"""A clinic's receptionist that stores appointments in SQLite, in the file $CLINIC_DB or `clinic.db`."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from time import sleep

from cueline import Agent, ToolContext, ToolError, Verbatim, tool

INSTRUCTIONS = """\
You are the receptionist of the Riverside Clinic, on the phone. Answer in one or two short spoken sentences.
The clinic is open Monday to Friday from 9 am to 5 pm, and closed at the weekend. Parking is free.
Use free_slots to find free times. Use book once the caller has given a name, a day and a time.
Never say that an appointment is booked unless book has said so."""

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
SLOTS_BY_HOUR = {9: "9 am", 11: "11 am", 15: "3 pm"}
NOON_HOUR = 12
SCHEMA = "CREATE TABLE IF NOT EXISTS appointments (key PRIMARY KEY, name, day, time, UNIQUE (day, time))"


class Clinic:
    """The appointment database and its tools. They are synchronous, so they run in threads and may block."""

    def __init__(self, database_path: Path, booking_delay_s: float = 0) -> None:
        """`booking_delay_s` slows each booking, to imitate a slow backend."""
        self._database_path = database_path
        self._booking_delay_s = booking_delay_s

    @tool(read_only=True)
    def free_slots(self, day: str) -> list[str]:
        """List the free appointment times on a day."""
        day = _parse_weekday(day)
        booked_slots = {time for _, booked_day, time in self.get_appointments() if booked_day == day}
        return [time for time in SLOTS_BY_HOUR.values() if time not in booked_slots]

    @tool(filler="One moment, I'm booking that.")
    def book(self, ctx: ToolContext, name: str, day: str, time: str) -> Verbatim:
        """Book an appointment."""
        day = _parse_weekday(day)
        time = _parse_slot(time)
        if not name.strip():
            raise ToolError("Ask for the caller's name first.")
        sleep(self._booking_delay_s)
        try:
            with self._open_transaction() as connection:
                connection.execute(
                    "INSERT INTO appointments VALUES (?, ?, ?, ?) ON CONFLICT (key) DO NOTHING",
                    (ctx.idempotency_key, name, day, time),
                )
        except sqlite3.IntegrityError:
            raise ToolError(f"{day} at {time} is taken.") from None
        return Verbatim(f"You're booked, {name}, for {day} at {time}.")

    def get_appointments(self) -> list[tuple[str, str, str]]:
        """Return the name, day and time of every stored appointment."""
        with self._open_transaction() as connection:
            return connection.execute("SELECT name, day, time FROM appointments").fetchall()

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._database_path)) as connection, connection:
            connection.execute(SCHEMA)
            yield connection

    def receptionist(self) -> Agent:
        """Return an agent whose tools use this database."""
        return Agent(
            instructions=INSTRUCTIONS,
            greeting="Riverside Clinic, how can I help?",
            tools=[self.free_slots, self.book],
        )


def _parse_weekday(text: str) -> str:
    for day in WEEKDAYS:
        if day.lower() in text.lower():
            return day
    raise ToolError("The day must be one from Monday to Friday. Ask the caller which.")


def _parse_slot(text: str) -> str:
    compact_text = re.sub(r"[\s.]", "", text.lower())
    match = re.fullmatch(r"(?P<hour>\d\d?)(?::?00)*(?P<suffix>am|pm|o'clock)?", compact_text)
    if match:
        hour = int(match["hour"])
        # Without "am", an hour before the first slot, such as "3", means the afternoon.
        is_implied_afternoon = match["suffix"] != "am" and hour < min(SLOTS_BY_HOUR)
        if hour < NOON_HOUR and (match["suffix"] == "pm" or is_implied_afternoon):
            hour += NOON_HOUR
        if hour in SLOTS_BY_HOUR:
            return SLOTS_BY_HOUR[hour]
    raise ToolError(f"The time must be one of: {', '.join(SLOTS_BY_HOUR.values())}.")


async def agent() -> Agent:
    """Create the agent for one call. The commands look for this factory by its name."""
    return Clinic(Path(os.environ.get("CLINIC_DB", "clinic.db"))).receptionist()
