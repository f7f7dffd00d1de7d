"""Combines inference requests from any number of event loops into batches."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

type _Completion[Result] = tuple[asyncio.Future[Result], Result | Exception]

_BATCH_INTERVAL_S = 0.004


class Batcher[Item, Result]:
    """Passes the queued items to `process_batch`, up to `max_batch_size` at a time.

    It has its own thread, so that no item queues behind slow work in a loop's default executor.
    """

    def __init__(
        self,
        process_batch: Callable[[list[Item]], Sequence[Result]],
        *,
        max_batch_size: int,
        thread_name: str,
    ) -> None:
        self._process_batch = process_batch
        self._max_batch_size = max_batch_size
        self._executor = ThreadPoolExecutor(1, thread_name)
        self._lock = threading.Lock()
        self._queue: list[tuple[Item, asyncio.Future[Result]]] = []
        self._is_draining = False

    def submit(self, item: Item) -> asyncio.Future[Result]:
        """Queue `item`. Return a future, on the running loop, for its result or its batch's exception."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        with self._lock:
            if not self._is_draining:
                self._executor.submit(self._drain_queue)
                self._is_draining = True
            self._queue.append((item, future))
        return future

    def _drain_queue(self) -> None:
        while batch := self._pop_batch():
            next_batch_time_s = time.monotonic() + _BATCH_INTERVAL_S
            results = self._compute_results([item for item, _ in batch])
            completions_by_loop: dict[asyncio.AbstractEventLoop, list[_Completion[Result]]] = defaultdict(
                list
            )
            for index, (_, future) in enumerate(batch):
                completions_by_loop[future.get_loop()].append((future, results[index]))
            for loop, completions in completions_by_loop.items():
                with suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(_complete_futures, completions)
            # Under load, a short delay makes the next batch larger. A single session is never delayed.
            if 1 < len(batch) < self._max_batch_size:
                time.sleep(max(0, next_batch_time_s - time.monotonic()))

    def _compute_results(self, items: list[Item]) -> Sequence[Result | Exception]:
        try:
            return self._process_batch(items)
        except Exception as error:
            return [error] * len(items)

    def _pop_batch(self) -> list[tuple[Item, asyncio.Future[Result]]]:
        with self._lock:
            batch = self._queue[: self._max_batch_size]
            del self._queue[: self._max_batch_size]
            self._is_draining = bool(batch)
        return batch


def _complete_futures[Result](completions: list[_Completion[Result]]) -> None:
    for future, result in completions:
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
