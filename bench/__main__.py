"""The command line of `python -m bench`.

Each subcommand's function is imported on demand, because `report` runs in an environment without Cueline.
"""

import argparse
import pkgutil
import sys
from pathlib import Path

from bench.peers.configurations import CONFIGURATIONS
from bench.peers.metrics import METRICS
from bench.peers.options import add_trial_options, parse_positive_int
from bench.real import BENCHMARKS


def _add_peers_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(entry_point="bench.peers.commands:run_benchmark")
    parser.add_argument(
        "--only",
        dest="metric_names",
        nargs="+",
        choices=METRICS,
        default=list(METRICS),
        metavar="METRIC",
        help="any of: %(choices)s",
    )
    parser.add_argument(
        "--columns", dest="configurations", nargs="+", choices=CONFIGURATIONS, default=CONFIGURATIONS
    )
    add_trial_options(parser)
    parser.add_argument(
        "--seconds",
        dest="time_budget_seconds",
        type=parse_positive_int,
        default=720,
        metavar="SECONDS",
        help="stop the search for calls_per_core this long after the start of the run",
    )
    parser.add_argument(
        "--save",
        dest="output_path",
        type=Path,
        metavar="FILE",
        help="also save the samples, versions and hardware",
    )


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench")
    subparsers = parser.add_subparsers(required=True, dest="benchmark")

    _add_peers_options(
        subparsers.add_parser("peers", help="every metric, compared with LiveKit Agents and Pipecat")
    )

    report_parser = subparsers.add_parser("report", help="saved results as Markdown")
    report_parser.set_defaults(entry_point="bench.peers.commands:print_report")
    report_parser.add_argument("results_path", type=Path, metavar="FILE")
    report_parser.add_argument(
        "--chart", dest="chart_path", type=Path, metavar="SVG", help="also write a chart"
    )

    real_parser = subparsers.add_parser("real", help="Cueline with real transports, models and storage")
    real_parser.set_defaults(entry_point="bench.real:run_benchmarks")
    real_parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all"
    )

    messages_parser = subparsers.add_parser("messages", help="message latency, compared with other mailboxes")
    messages_parser.set_defaults(entry_point="bench.messages:run_benchmark")
    messages_parser.add_argument(
        "--samples", dest="sample_count", type=int, default=20_000, help="per metric"
    )
    messages_parser.add_argument("--calls", dest="session_counts", type=int, nargs="+", default=[1, 500])

    turns_parser = subparsers.add_parser(
        "turns", help="endpointing on recorded speech, compared with a fixed delay"
    )
    turns_parser.set_defaults(entry_point="bench.turns:run_benchmark")
    turns_parser.add_argument("directory", type=Path)
    turns_parser.add_argument(
        "--smart-turn", dest="smart_turn_model", metavar="MODEL", help="also measure this Smart Turn model"
    )
    return parser


if __name__ == "__main__":
    options = vars(_build_parser().parse_args())
    del options["benchmark"]
    run_subcommand = pkgutil.resolve_name(options.pop("entry_point"))
    sys.exit(run_subcommand(**options))
