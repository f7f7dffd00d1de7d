"""Gives a session's live speech priority over the synthesis of its cached phrases."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_prefetching = ContextVar("cueline_is_prefetching", default=False)
"""True while a TTS is synthesizing for the phrase cache, so that it can keep that work off its main queue."""

_IDLE_DELAY_S = 0.02  # Covers the gap before the greeting's request and between the clauses of a reply.


class SynthesisScheduler:
    """Runs one prefetch at a time, and only while no live synthesis is in progress."""

    def __init__(self) -> None:
        self._live_count = 0
        self._idle_event = asyncio.Event()
        self._prefetch_lock = asyncio.Lock()
        self._prefetch_scope: asyncio.Timeout | None = None

    @contextmanager
    def preempt_prefetches(self) -> Iterator[None]:
        """Cancel the prefetch in progress, and start no other until the block exits."""
        if self._prefetch_scope is not None:
            self._prefetch_scope.reschedule(0)
            self._prefetch_scope = None
        self._live_count += 1
        try:
            yield
        finally:
            self._live_count -= 1
            if self._live_count == 0:
                self._idle_event.set()

    async def run_prefetch(self, prefetch: Callable[[], Awaitable[None]]) -> None:
        """Await `prefetch()`, again after each preemption by a live synthesis, until it completes."""
        async with self._prefetch_lock:
            while True:
                await self._wait_until_idle()
                if await self._run_preemptible(prefetch):
                    return

    async def _wait_until_idle(self) -> None:
        await asyncio.sleep(_IDLE_DELAY_S)
        while self._live_count:
            self._idle_event.clear()
            await self._idle_event.wait()
            await asyncio.sleep(_IDLE_DELAY_S)

    async def _run_preemptible(self, prefetch: Callable[[], Awaitable[None]]) -> bool:
        """Return whether `prefetch` completed."""
        scope = asyncio.timeout(None)
        token = is_prefetching.set(True)
        try:
            async with scope:
                self._prefetch_scope = scope
                await prefetch()
        except TimeoutError:
            if not scope.expired():
                raise
            return False
        finally:
            self._prefetch_scope = None
            is_prefetching.reset(token)
        return True
