"""Check the guarantees in seeded sessions with injected faults, and shrink any session that fails."""

import argparse
import itertools
import os
import sys
import textwrap
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import get_args

import msgspec

from cueline.agent_file import AgentFile
from cueline.cli.argument_types import create_int_parser
from cueline.simulator import Failure, Report, fuzz
from cueline.simulator.scenario import RealTools, serialize_scenario

_DEFAULT_SEED_COUNT = 1000
_SUMMARY_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cueline fuzz` to `parser`."""
    parser.add_argument(
        "--seeds",
        type=create_int_parser(minimum=1),
        metavar="N",
        help=f"the number of sessions (default: {_DEFAULT_SEED_COUNT}, or 1 with --seed)",
    )
    parser.add_argument(
        "--seed", type=create_int_parser(minimum=0), metavar="S", help="the first seed (default: 0)"
    )
    parser.add_argument("--agent", type=Path, metavar="FILE.py", help="your agent, instead of generated ones")
    parser.add_argument(
        "--real-tools",
        choices=get_args(RealTools),
        help="which of the agent's tools run (default: reads); `all` runs its writes thousands of times",
    )
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="the directory for failing scenarios"
    )


def run_command(args: argparse.Namespace) -> int:
    """Run the fuzzer and print its report. Return 1 if any seed fails, otherwise 0."""
    if args.real_tools and not args.agent:
        raise ValueError("--real-tools needs --agent")
    _check_output_directory(args.out)  # before the run, which may be long
    scenario_paths: list[Path] = []

    def handle_failure(failure: Failure) -> None:
        path = _save_scenario(failure, args.out, args.agent)
        scenario_paths.append(path)
        print(f"FAIL seed {failure.seed}  {failure.violation}\n       cueline simulate {path}", flush=True)

    default_seed_count = _DEFAULT_SEED_COUNT if args.seed is None else 1
    text_output = sys.stderr if args.json else sys.stdout
    with redirect_stdout(text_output):  # keeps the agent's print() output out of the JSON
        report = fuzz(
            AgentFile(args.agent).build_agent if args.agent else None,
            seeds=args.seeds or default_seed_count,
            first_seed=args.seed or 0,
            real_tools=args.real_tools or "reads",
            on_failure=handle_failure,
        )
    if args.json:
        print(_format_json(report, scenario_paths))
    else:
        for exception_summary in report.tool_exceptions:
            print(exception_summary)
        print(_format_summary(report))
    return 1 if report.failed_seeds else 0


def _check_output_directory(output_directory: Path) -> None:
    absolute_path = output_directory.absolute()
    existing_ancestor = next(path for path in (absolute_path, *absolute_path.parents) if path.exists())
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        raise ValueError(f"{output_directory}: cannot save scenarios; --out must be a writable directory")


def _save_scenario(failure: Failure, output_directory: Path, agent_path: Path | None) -> Path:
    """Write the failing scenario to a new file, and return its path. No existing file is overwritten."""
    output_directory.mkdir(parents=True, exist_ok=True)
    scenario = failure.scenario
    if agent_path:
        relative_agent_path = os.path.relpath(agent_path.resolve(), output_directory.resolve())
        scenario = msgspec.structs.replace(scenario, agent=relative_agent_path)
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    while True:
        path = output_directory / f"fuzz-{failure.seed}{next(suffixes)}.toml"
        with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
            file.write(serialize_scenario(scenario))
            return path


def _format_json(report: Report, scenario_paths: list[Path]) -> str:
    failures = [
        {
            "seed": failure.seed,
            "guarantee": failure.guarantee,
            "violation": failure.violation,
            "file": str(path),
        }
        for failure, path in zip(report.failures, scenario_paths, strict=True)
    ]
    summary = {
        "calls": report.calls,
        "violations": len(report.failed_seeds),
        "faults": dict(report.faults),
        "features": dict(report.features),
        "tolerances": dict(report.tolerances),
        "simulated_seconds": round(report.simulated_seconds, 3),
        "cpu_seconds": round(report.cpu_seconds, 3),
        "failed_seeds": report.failed_seeds,
        "failures": failures,
        "tool_exceptions": [*report.tool_exceptions],
    }
    return msgspec.json.encode(summary).decode()


def _format_counts(title: str, counts: Mapping[str, int]) -> str:
    counts_text = ", ".join(f"{name}={count}" for name, count in counts.items() if count) or "none"
    return textwrap.fill(f"{title}: {counts_text}", width=_SUMMARY_WIDTH, subsequent_indent="  ")


def _format_summary(report: Report) -> str:
    call_count_text = "1 call" if report.calls == 1 else f"{report.calls} calls"
    return (
        f"{_format_counts('Injected faults', report.faults)}\n"
        f"{_format_counts('Calls that used a feature', report.features)}\n"
        f"{_format_counts('Tolerances that the checker applied', report.tolerances)}\n"
        f"{call_count_text}, {len(report.failed_seeds)} with a violation;"
        f" {report.simulated_seconds:.0f} s simulated in {report.cpu_seconds:.2f} s of CPU"
    )
