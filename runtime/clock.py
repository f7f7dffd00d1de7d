"""Session time, in whole milliseconds from the start of the session."""

import asyncio
from collections.abc import Callable
from contextvars import Context


class Clock:
    """Reads the time of `loop`, so that the same code runs on a real loop and on a virtual one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._origin_seconds = loop.time()

    def now(self) -> int:
        """Return the milliseconds since this clock was created."""
        return round((self.loop.time() - self._origin_seconds) * 1000)

    def call_at(
        self, deadline_ms: int, callback: Callable[[], object], context: Context | None = None
    ) -> asyncio.TimerHandle:
        """Schedule `callback` to run in `context` when `now` reaches `deadline_ms`."""
        return self.loop.call_at(self._origin_seconds + deadline_ms / 1000, callback, context=context)

    async def sleep_until(self, deadline_ms: float) -> None:
        """Sleep until `now` reaches `deadline_ms`."""
        await asyncio.sleep(self._origin_seconds + deadline_ms / 1000 - self.loop.time())
