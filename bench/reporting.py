"""Formats benchmark results as Markdown for the docs."""

import math
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

Cell = str | float | None

_MIN_THREE_DIGIT_VALUE = 100
_BYTES_PER_GIB = 2**30


def round_metric(value: float) -> float | None:
    """Round to three significant digits, keeping all integer digits.

    An infinite `value`, which marks an event that never occurred, becomes None.
    """
    if not math.isfinite(value):
        return None
    if value >= _MIN_THREE_DIGIT_VALUE or value == round(value):
        return round(value)
    return float(f"{value:.3g}")


def format_cell(cell: Cell) -> str:
    """Return a string unchanged, a number rounded, and a dash for a missing or infinite value."""
    if isinstance(cell, str):
        return cell
    value = None if cell is None else round_metric(cell)
    return "–" if value is None else f"{value:,g}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    """Return a Markdown table with aligned columns."""
    text_rows = [[format_cell(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    text_rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=False))} |" for row in text_rows)


def describe_hardware() -> str:
    """Return the core count, CPU model, memory size and operating system. Requires Linux."""
    model_match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _BYTES_PER_GIB
    processor = model_match[1] if model_match else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory_gib:.0f} GiB, {platform.system()}"
