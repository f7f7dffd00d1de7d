"""Waits for a condition, on a real or a virtual event loop."""

import asyncio
from collections.abc import Callable

_POLL_INTERVAL_SECONDS = 0.01


async def wait_until[T](predicate: Callable[[], T | None], timeout_seconds: float = 60) -> T:
    """Call `predicate` every 10 ms until it returns a truthy value, and return that value.

    Raises:
        TimeoutError: `predicate` is still falsy after `timeout_seconds` of loop time.
    """
    async with asyncio.timeout(timeout_seconds):
        while True:
            result = predicate()
            if result:
                return result
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
