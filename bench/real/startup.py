"""Measures the time from the start of a process to the first audio of its greeting."""

import subprocess
import sys
import time
from statistics import median

from bench.peers.configurations import REPOSITORY_ROOT
from bench.reporting import format_table

_RUN_COUNT = 5
_VAD_NAMES_BY_TITLE = {"Silero, the default": "silero", "`EnergyVAD`": "energy"}
_STAGE_TITLES = ("Python, ms", "Import, ms", "First call, ms", "In all, ms", "A later call, ms")


def measure_stages_ms(vad_name: str) -> list[float]:
    """Run `bench.real.greeter` once, and return a duration for each of `_STAGE_TITLES`."""
    spawn_time = time.monotonic()  # All processes share the monotonic clock.
    output = subprocess.check_output(
        [sys.executable, "-m", "bench.real.greeter", vad_name], cwd=REPOSITORY_ROOT
    )
    import_time, first_session_time, first_audio_time, second_session_time, second_audio_time = map(
        float, output.split()
    )
    durations_seconds = (
        import_time - spawn_time,
        first_session_time - import_time,
        first_audio_time - first_session_time,
        first_audio_time - spawn_time,
        second_audio_time - second_session_time,
    )
    return [1000 * seconds for seconds in durations_seconds]


def measure_startup() -> str:
    """Return a table of the median duration of each stage, per VAD."""
    rows = []
    for title, vad_name in _VAD_NAMES_BY_TITLE.items():
        measure_stages_ms(vad_name)  # Writes the bytecode and fills the disk cache.
        runs = [measure_stages_ms(vad_name) for _ in range(_RUN_COUNT)]
        rows.append((title, *map(median, zip(*runs, strict=True))))
    return format_table(["VAD", *_STAGE_TITLES], rows)
