"""Running an async test on a real event loop."""

import asyncio
import functools


def use_real_time(test_function):
    """Run the async `test_function` with `asyncio.run`. Fixtures and parameters are passed through."""

    @functools.wraps(test_function)
    def run_test(*args, **kwargs):
        asyncio.run(test_function(*args, **kwargs))

    return run_test
