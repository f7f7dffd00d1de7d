"""Reports slow start-up steps on stderr: always in a command, and otherwise only on a terminal."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from loguru import logger

_FIRST_REPORT_DELAY_S = 1.0
_REPORT_INTERVAL_S = 10.0

_is_output_forced = False


class _Step:
    def __init__(self, description: str) -> None:
        self.fraction_done: float | None = None
        self.has_reported = False
        self.finished_event = threading.Event()
        self._description = description
        self._start_time_s = time.monotonic()

    def report_periodically(self) -> None:
        delay_s = _FIRST_REPORT_DELAY_S
        while not self.finished_event.wait(delay_s):
            self.has_reported = True
            self.report_status("running" if self.fraction_done is None else f"{self.fraction_done:.0%}")
            delay_s = _REPORT_INTERVAL_S

    def report_status(self, status: str) -> None:
        _write_line(f"{self._description}: {status} ({time.monotonic() - self._start_time_s:.0f} s)")


_current_step = ContextVar[_Step | None]("cueline_load_step", default=None)


def force_progress_output() -> None:
    """Report progress even if stderr is not a terminal."""
    global _is_output_forced
    _is_output_forced = True


@contextmanager
def report_progress(description: str) -> Iterator[None]:
    """Print a line periodically while the block runs, and one when it succeeds. A fast block prints none."""
    if not _is_output_enabled():
        yield
        return
    step = _Step(description)
    reporter_thread = threading.Thread(target=step.report_periodically, name="cueline-progress", daemon=True)
    reporter_thread.start()
    token = _current_step.set(step)
    try:
        yield
    finally:
        _current_step.reset(token)
        step.finished_event.set()
        reporter_thread.join()
    if step.has_reported:
        step.report_status("done")


def set_fraction_done(fraction_done: float) -> None:
    """Update the innermost `report_progress` block, if there is one."""
    if step := _current_step.get():
        step.fraction_done = fraction_done


def report_warning(message: str) -> None:
    """Print `message` to stderr if progress output is enabled, and otherwise log it."""
    if _is_output_enabled():
        _write_line(f"WARNING: {message}")
    else:
        logger.warning("{}", message)


def _is_output_enabled() -> bool:
    return sys.stderr is not None and (_is_output_forced or sys.stderr.isatty())


def _write_line(line: str) -> None:
    print(f"{line}\n", end="", file=sys.stderr, flush=True)  # One write, so that threads do not interleave.
