"""Measures Cueline with real transports, models and storage: `python -m bench real [NAME...]`."""

import pkgutil
import platform
import sys
from collections.abc import Sequence

from bench.reporting import describe_hardware

BENCHMARKS = {
    "transports": "transports:measure_transports",
    "silero": "loads:measure_silero",
    "recording": "loads:measure_recording",
    "context": "loads:measure_context",
    "startup": "startup:measure_startup",
    "local": "local_stack:measure_local_stack",
}
"""For each name, the module and the function that returns the benchmark's Markdown table."""


def run_benchmarks(names: Sequence[str]) -> int:
    """Print the table of each named benchmark, or of all if `names` is empty, and return the exit status."""
    for name in names:
        if name not in BENCHMARKS:
            raise SystemExit(f"There is no benchmark {name!r}. Choose from: {', '.join(BENCHMARKS)}.")
    if sys.platform != "linux":
        raise SystemExit("These benchmarks require Linux, to read a process's CPU affinity and memory use.")
    for name in names or BENCHMARKS:
        print(f"{name}...", file=sys.stderr, flush=True)
        run_benchmark = pkgutil.resolve_name(f"{__name__}.{BENCHMARKS[name]}")
        print(run_benchmark(), end="\n\n", flush=True)
    print(f"Python {platform.python_version()}. {describe_hardware()}.")
    return 0
