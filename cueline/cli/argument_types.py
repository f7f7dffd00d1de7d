"""Functions for argparse's `type=` that several subcommands share."""

import argparse
from collections.abc import Callable
from contextlib import suppress


def create_int_parser(*, minimum: int) -> Callable[[str], int]:
    """Return a function that parses an integer and rejects values below `minimum`."""

    def parse_int(text: str) -> int:
        with suppress(ValueError):
            if int(text) >= minimum:
                return int(text)
        raise argparse.ArgumentTypeError(f"must be a whole number, {minimum} or more, not {text!r}")

    return parse_int
