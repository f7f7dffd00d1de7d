"""Records traces of simulated sessions."""

from pathlib import Path

from cueline.simulator import load_scenario
from tests.support.scripted_session import run_scripted_session, simulate_session

BOOKING_SCENARIO_PATH = Path(__file__).with_name("booking.toml")
_PARTIAL_LINE_BYTES = 8


def record_trace(directory, *caller, **script):
    """Simulate a scenario with the given `caller` entries and other keys, and return the trace's path."""
    path = directory / "call.jsonl"
    run_scripted_session(*caller, options={"trace": path}, **script)
    return path


def record_booking_trace(directory):
    """Simulate `booking.toml`, and return the trace's path."""
    path = directory / "booking.jsonl"
    simulate_session(load_scenario(BOOKING_SCENARIO_PATH), trace=path, call_id="booking")
    return path


def truncate_trace(path, substring):
    """Keep the lines up to the first with `substring`, and part of the next, as `kill -9` might."""
    content = path.read_bytes()
    line_end = content.index(b"\n", content.index(substring))
    path.write_bytes(content[: line_end + _PARTIAL_LINE_BYTES])
    return path
