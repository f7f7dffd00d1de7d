"""Run scenario files on virtual time, and check their expectations and the guarantees."""

import argparse
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from cueline.session import end_call, supervisor
from cueline.simulator import Scenario, ScenarioError, load_scenario, simulate
from cueline.trace.recorder import Trace

if TYPE_CHECKING:
    from loguru import Record

# These modules log the crashes and transport failures that a scenario injects.
_INJECTED_FAULT_LOGGERS = {supervisor.__name__, end_call.__name__}
_TOOL_EXCEPTION_MESSAGE = re.compile(r"The tool \S+ raised\n")
_DETAIL_INDENT = " " * 7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cueline simulate` to `parser`."""
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="a scenario file, or a directory of them"
    )
    parser.add_argument(
        "--show", action="store_true", help="print each conversation, not only those that fail"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="DIR", help="write each session's trace to this directory"
    )


def run_command(args: argparse.Namespace) -> int:
    """Run every scenario. Return 1 if any fails, otherwise 0."""
    paths = [path for argument in args.files for path in _find_scenario_files(argument)]
    scenarios = [load_scenario(path) for path in paths]
    trace = Trace(args.trace).as_directory() if args.trace else None
    passed_count = 0
    for path, scenario in zip(paths, scenarios, strict=True):
        if _run_scenario(path, scenario, trace, args):
            passed_count += 1
    if len(scenarios) > 1:
        print(f"{passed_count} of {len(scenarios)} passed", file=sys.stderr if args.json else sys.stdout)
    return 0 if passed_count == len(scenarios) else 1


def should_log_record(record: Record) -> bool:
    """Filter out the failures that the printed result already reports.

    The log does not distinguish a scripted tool exception from an unexpected one, but the result does.
    """
    if record["name"] in _INJECTED_FAULT_LOGGERS:
        return False
    return not _TOOL_EXCEPTION_MESSAGE.match(record["message"])


def _run_scenario(path: Path, scenario: Scenario, trace: Trace | None, args: argparse.Namespace) -> bool:
    """Simulate `scenario` and print its result. Return whether it passed."""
    text_output = sys.stderr if args.json else sys.stdout
    try:
        with redirect_stdout(text_output):  # keeps the agent's print() output out of the JSON
            result = simulate(scenario, trace=trace)
    except ScenarioError as error:
        raise ScenarioError(f"{path}: {error}") from None
    if args.json:
        print(result.encode_json().decode())
    shows_details = result.problems or args.show or (result.tool_exceptions and not args.json)
    if shows_details or not args.json:
        status = "FAIL" if result.problems else "ok  "
        print(f"{status} {path}  {scenario.title}".rstrip(), file=text_output)
    if shows_details:
        for line in (*result.problems, *str(result).splitlines()):
            print(f"{_DETAIL_INDENT}{line}", file=text_output)
    return not result.problems


def _find_scenario_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    scenario_paths = sorted(path.rglob("*.toml"))
    if not scenario_paths:
        raise ScenarioError(f"{path}: there is no .toml file in this directory")
    return scenario_paths
