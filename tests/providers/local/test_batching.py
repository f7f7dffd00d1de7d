"""`Batcher`: batch sizes, errors and cancellation."""

import asyncio
import threading

import pytest

from cueline.providers._local.batching import Batcher


class BlockingDoubler:
    """Doubles each item. It blocks until `release_event` is set, so that a test can queue more items."""

    def __init__(self, max_batch_size=10):
        self.batches = []
        self.release_event = threading.Event()
        self._start_event = threading.Event()
        self.submit = Batcher(self._process_batch, max_batch_size=max_batch_size, thread_name="test").submit

    def _process_batch(self, items):
        self.batches.append(items)
        self._start_event.set()
        self.release_event.wait()
        return [2 * item for item in items]

    def submit_after_first_batch(self, items):
        first_future = self.submit(0)
        self._start_event.wait()
        return [first_future, *map(self.submit, items)]


def test_queued_items_are_batched_up_to_max_batch_size():
    async def submit_items():
        futures = doubler.submit_after_first_batch(range(1, 6))
        doubler.release_event.set()
        return await asyncio.gather(*futures)

    doubler = BlockingDoubler(max_batch_size=3)
    assert asyncio.run(submit_items()) == [0, 2, 4, 6, 8, 10]
    assert doubler.batches == [[0], [1, 2, 3], [4, 5]]


def test_exception_fails_whole_batch_but_not_later_items():
    async def submit_items():
        _, *failing_futures = doubler.submit_after_first_batch([None, 1])
        doubler.release_event.set()
        for future in failing_futures:
            with pytest.raises(TypeError):
                await future
        return await doubler.submit(2)

    doubler = BlockingDoubler()
    assert asyncio.run(submit_items()) == 4


def test_cancelled_future_and_closed_loop_do_not_affect_other_items():
    async def submit_without_awaiting():
        doubler.submit_after_first_batch([1])

    async def submit_and_cancel_one():
        cancelled_future = doubler.submit(2)
        awaited_future = doubler.submit(3)
        cancelled_future.cancel()
        doubler.release_event.set()
        return await awaited_future

    doubler = BlockingDoubler()
    asyncio.run(submit_without_awaiting())
    assert asyncio.run(submit_and_cancel_one()) == 6
    assert doubler.batches == [[0], [1, 2, 3]]
