"""An event loop whose time skips to the next timer whenever the loop is idle."""

import asyncio
import random
import selectors
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextvars import Context
from typing import Any

_JITTER_STEP_SECONDS = 1e-7
_JITTER_BITS = 2  # only a few distinct offsets, so that some timers still share an iteration of the loop
_CANCEL_TIMEOUT_SECONDS = 1


class _VirtualTimeSelector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.time_seconds = 0.0
        self.running_thread_count = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        has_sockets = len(self.get_map()) > 1  # one entry is the loop's own wake-up pipe
        if timeout is None or self.running_thread_count or has_sockets:
            start_seconds = time.monotonic()
            events = super().select(timeout)
            if timeout:
                self.time_seconds += min(timeout, time.monotonic() - start_seconds)
            return events
        self.time_seconds += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """A loop on virtual time. While an executor thread or a socket is in use, time passes at its real rate.

    If `order` is not None, it seeds the order in which timers with the same deadline fire.
    """

    def __init__(self, order: int | None = None) -> None:
        self._jitter_random = None if order is None else random.Random(order)
        self._time_selector = _VirtualTimeSelector()
        super().__init__(self._time_selector)

    def time(self) -> float:
        """Return the virtual time in seconds, which starts at 0."""
        return self._time_selector.time_seconds

    def call_at[*Args](
        self, when: float, callback: Callable[[*Args], object], *args: *Args, context: Context | None = None
    ) -> asyncio.TimerHandle:
        """Schedule `callback` at the virtual time `when`, plus a seeded jitter if `order` was given."""
        if self._jitter_random:
            when += self._jitter_random.getrandbits(_JITTER_BITS) * _JITTER_STEP_SECONDS
        return super().call_at(when, callback, *args, context=context)

    def get_pending_timers(self) -> list[asyncio.TimerHandle]:
        """Return the timers that have neither fired nor been cancelled."""
        timers: list[asyncio.TimerHandle] = vars(self)["_scheduled"]
        return [timer for timer in timers if not timer.cancelled()]

    def run_in_executor[*Args, T](
        self, executor: Executor | None, func: Callable[[*Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        """Run `func` in `executor`. Time passes at its real rate until the returned future is done."""
        future = super().run_in_executor(executor, func, *args)
        self._time_selector.running_thread_count += 1
        future.add_done_callback(self._on_thread_done)
        return future

    def _on_thread_done(self, _: object) -> None:
        self._time_selector.running_thread_count -= 1


def run_virtual[T](main: Coroutine[Any, Any, T], *, order: int | None = None) -> T:
    """Run the coroutine `main` and return its result, like `asyncio.run` but on virtual time.

    If `order` is not None, it seeds the order in which timers with the same deadline fire.
    """
    loop = VirtualLoop(order)
    try:
        return loop.run_until_complete(main)
    finally:
        # `asyncio.run` would wait indefinitely for a task that ignores cancellation.
        if remaining_tasks := asyncio.all_tasks(loop):
            for task in remaining_tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(remaining_tasks, timeout=_CANCEL_TIMEOUT_SECONDS))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
