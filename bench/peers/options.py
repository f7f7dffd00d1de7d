"""The command-line options that `python -m bench peers` forwards to its workers."""

import argparse

from bench.peers.scenarios import PHRASE_SETS


def parse_positive_int(text: str) -> int:
    """Convert an option's value, raising `argparse.ArgumentTypeError` if it is less than 1."""
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def add_trial_options(parser: argparse.ArgumentParser) -> None:
    """Add one option to `parser` for each field of `TrialOptions`."""
    parser.add_argument("--phrases", choices=PHRASE_SETS, default="tuning", help="`make bench` uses all")
    parser.add_argument("--seed", type=int, default=0, help="seed for the latencies and misrecognitions")
    parser.add_argument(
        "--at-once", type=parse_positive_int, default=10, help="concurrent sessions in a latency trial"
    )
    parser.add_argument(
        "--window", type=parse_positive_int, default=6, help="seconds of steady load to measure"
    )
