"""Implements `python -m bench peers` and `python -m bench report`."""

import json
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from bench.peers.configurations import TrialError, TrialOptions, get_interpreter_path, get_package_version
from bench.peers.measurement import TrialRunner
from bench.peers.metrics import METRICS, compute_metrics
from bench.peers.results import Results


def run_benchmark(
    metric_names: Sequence[str],
    configurations: Sequence[str],
    time_budget_seconds: int,
    output_path: Path | None,
    **trial_options: Any,
) -> int:
    """Print the metrics as JSON to stdout and as Markdown to stderr, and return the exit status."""
    configurations = list(dict.fromkeys(configurations))
    _check_preconditions(configurations, output_path)
    runner = TrialRunner(configurations, TrialOptions(**trial_options), time_budget_seconds)
    try:
        versions = dict(map(get_package_version, configurations))
        runner.run_trials({METRICS[name].trial_name for name in metric_names})
    except TrialError as error:
        raise SystemExit(str(error)) from None
    results = Results(
        metrics=compute_metrics(runner.samples),
        notes=runner.notes,
        versions=versions | {"Python": platform.python_version()},
        options=trial_options | {"seconds": time_budget_seconds},
        samples=runner.samples,
    )
    print(f"\n{results.format_markdown()}\n", file=sys.stderr)
    print(json.dumps(results.metrics, indent=2))
    if output_path:
        results.write_json(output_path)
    return 0


def _check_preconditions(configurations: Sequence[str], output_path: Path | None) -> None:
    if sys.platform != "linux":
        raise SystemExit(
            "This benchmark requires Linux, to pin a process to a core and to read its memory use."
        )
    missing_configurations = [name for name in configurations if not get_interpreter_path(name).exists()]
    if missing_configurations:
        raise SystemExit(
            f"Not installed: {', '.join(missing_configurations)}. Run `make bench-install` first."
        )
    if output_path and (output_path.is_dir() or not output_path.parent.is_dir()):
        raise SystemExit(f"--save must be a file in an existing directory, got {output_path}")


def print_report(results_path: Path, chart_path: Path | None) -> int:
    """Print saved results as Markdown, optionally write a chart, and return the exit status."""
    try:
        results = Results.read_json(results_path)
    except (OSError, msgspec.DecodeError) as error:
        raise SystemExit(f"{results_path}: {error}") from None
    print(results.format_markdown())
    if chart_path:
        try:
            from bench.peers.chart import write_chart
        except ModuleNotFoundError:
            raise SystemExit("--chart requires matplotlib, which `make bench-report` installs.") from None
        write_chart(results.metrics, chart_path)
    return 0
