"""Detects and names application code that blocks the event loop."""

import sys
import threading
import time
import traceback
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from loguru import logger

BlockingCallback = Callable[[str, int], None]
"""Receives the name of the code that blocked the loop, and the duration in milliseconds."""

_BLOCKING_THRESHOLD_MS = 100
STACK_DUMP_THRESHOLD_SECONDS = 1.0
"""How long code may block the loop before the watchdog thread logs its stack."""
_LOGGED_FRAME_COUNT = 5


class _TimedSection(NamedTuple):
    name: str
    start_seconds: float


class _WatchdogThread:
    """Logs code that never returns, and so cannot report itself. It runs while it has any reference."""

    def __init__(self) -> None:
        self.sections_by_thread: dict[int, _TimedSection] = {}
        # Reentrant, because the garbage collector may close an abandoned coroutine at any point.
        self._lock = threading.RLock()
        self._reference_count = 0
        self._stop_requested = threading.Event()

    def open(self) -> _WatchdogThread:
        """Add a reference, and start the thread if it is the first."""
        stop_requested = threading.Event()
        with self._lock:
            self._reference_count += 1
            if self._reference_count > 1:
                return self
            self._stop_requested = stop_requested
        with suppress(RuntimeError):  # if no thread can be started, the code runs without a watchdog
            threading.Thread(
                target=self._poll_sections, args=(stop_requested,), name="cueline-watchdog", daemon=True
            ).start()
        return self

    def close(self) -> None:
        """Remove a reference, and stop the thread if it was the last."""
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._stop_requested.set()

    def _poll_sections(self, stop_requested: threading.Event) -> None:
        logged_sections: set[_TimedSection] = set()
        while not stop_requested.wait(STACK_DUMP_THRESHOLD_SECONDS / 2):
            sections = self.sections_by_thread.copy()
            logged_sections &= set(sections.values())
            for thread_id, section in sections.items():
                frame = sys._current_frames().get(thread_id)
                is_stuck = time.perf_counter() - section.start_seconds > STACK_DUMP_THRESHOLD_SECONDS
                if frame and is_stuck and section not in logged_sections:
                    logged_sections.add(section)
                    stack = "".join(traceback.format_stack(frame, limit=_LOGGED_FRAME_COUNT)).rstrip()
                    logger.error(
                        "{} is blocking the event loop, and so every call on it:\n{}", section.name, stack
                    )


_watchdog = _WatchdogThread()


@contextmanager
def detect_blocking(name: str, on_block: BlockingCallback) -> Iterator[None]:
    """Time synchronous code on the loop. If it takes 100 ms or more, call `on_block` with `name`."""
    thread_id = threading.get_ident()
    # Sections can nest: a tool's `say()` may call a hook synchronously.
    outer_section = _watchdog.sections_by_thread.get(thread_id)
    with closing(_watchdog.open()):
        start_seconds = time.perf_counter()
        _watchdog.sections_by_thread[thread_id] = _TimedSection(name, start_seconds)
        try:
            yield
        finally:
            if outer_section:
                _watchdog.sections_by_thread[thread_id] = outer_section
            else:
                _watchdog.sections_by_thread.pop(thread_id, None)
            duration_ms = round((time.perf_counter() - start_seconds) * 1000)
            if duration_ms >= _BLOCKING_THRESHOLD_MS:
                on_block(name, duration_ms)


@types.coroutine
def await_with_watchdog[T](
    name: str, awaitable: Awaitable[T], on_block: BlockingCallback
) -> Generator[Any, Any, T]:
    """Await `awaitable`, and apply `detect_blocking` to each section that it runs between two suspensions."""
    generator = awaitable.__await__()
    resume: Callable[[Any], Any] = generator.send
    resume_value = None
    with closing(_watchdog.open()):
        while True:
            try:
                with detect_blocking(name, on_block):
                    future = resume(resume_value)
            except StopIteration as stop_iteration:
                result: T = stop_iteration.value
                return result
            finally:
                resume_value = None  # an exception kept here would form a reference cycle with its frames
            try:
                resume_value = yield future
                resume = generator.send
            except BaseException as error:
                resume_value = error
                resume = generator.throw
