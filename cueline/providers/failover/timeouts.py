"""Applies a timeout to each item of an async stream."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable


class _Deadline:
    """Cancels the current task at `time_s`. Unlike with `asyncio.timeout`, postponing it creates no timer."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._initial_cancel_count = task.cancelling()
        self._loop = task.get_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._has_cancelled_task = False
        self.time_s = math.inf

    def set_timeout(self, timeout_ms: float) -> None:
        self.time_s = self._loop.time() + timeout_ms / 1000
        timer_time_s = self._timer.when() if self._timer else math.inf
        if self.time_s < timer_time_s:
            self._start_timer()

    def uncancel_task(self) -> bool:
        """Withdraw this deadline's cancellation request. Return whether it made one and no other is left."""
        if not self._has_cancelled_task:
            return False
        self._has_cancelled_task = False
        return self._task.uncancel() <= self._initial_cancel_count

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _start_timer(self) -> None:
        self.cancel_timer()
        self._timer = self._loop.call_at(self.time_s, self._handle_timer, self.time_s)

    def _handle_timer(self, scheduled_time_s: float) -> None:
        self._timer = None
        if self.time_s <= scheduled_time_s:
            self._has_cancelled_task = self._task.cancel()
        elif self.time_s < math.inf:
            self._start_timer()


async def iterate_with_timeouts[Item](
    open_stream: Callable[[], AsyncIterator[Item]], *, first_timeout_ms: float, next_timeout_ms: float
) -> AsyncGenerator[Item]:
    """Yield the items of `open_stream()`. A single task must consume the whole generator.

    Raises:
        TimeoutError: The first item took longer than `first_timeout_ms`, or a later one took longer than
            `next_timeout_ms`. The time that the consumer spends on an item is excluded.
    """
    stream = aiter(open_stream())
    deadline = _Deadline()
    timeout_ms = first_timeout_ms
    try:
        deadline.set_timeout(timeout_ms)
        async for item in stream:
            deadline.time_s = math.inf
            timeout_ms = next_timeout_ms
            deadline.uncancel_task()  # The provider may have suppressed the CancelledError.
            yield item
            deadline.set_timeout(timeout_ms)
    except asyncio.CancelledError:
        if deadline.uncancel_task():
            raise TimeoutError(f"no output within {timeout_ms} ms") from None
        raise
    finally:
        deadline.cancel_timer()
        deadline.uncancel_task()
        if isinstance(stream, AsyncGenerator):
            await stream.aclose()
