"""`load_once`: sharing, cancellation and errors."""

import asyncio
import threading

import pytest

from cueline.providers.loading import load_once


def test_load_is_shared_after_first_waiter_is_cancelled():
    models = []
    release_event = threading.Event()

    def load_model():
        models.append(object())
        release_event.wait()
        return models[-1]

    async def load_with_timeout():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(load_once(load_model), 0.01)

    async def load_twice():
        asyncio.get_running_loop().call_later(0.01, release_event.set)
        return await asyncio.gather(load_once(load_model), load_once(load_model))

    asyncio.run(load_with_timeout())
    assert asyncio.run(load_twice()) == models * 2


def test_failed_load_is_retried():
    divisors = [1, 0]

    def load_model():
        return 1 / divisors.pop()

    with pytest.raises(ZeroDivisionError):
        asyncio.run(load_once(load_model))
    assert asyncio.run(load_once(load_model)) == 1
