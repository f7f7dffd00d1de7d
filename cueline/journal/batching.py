"""A worker thread that handles all queued requests for one handler as a batch."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from itertools import batched
from typing import Any, NamedTuple, cast

type _Handler = Callable[[list[Any]], Sequence[Any]]


class _Request(NamedTuple):
    handler: _Handler
    item: object
    future: Future[Any]


class BatchWorker(Executor):
    """The thread exists only while requests are queued. Requests may come from any event loop.

    A batch that raises fails each of its requests, unless `is_item_error` is true of the exception. Then
    each request is retried alone, so that one bad request does not fail the others.
    """

    def __init__(self, *, max_batch_size: int, is_item_error: Callable[[Exception], bool]) -> None:
        self._max_batch_size = max_batch_size
        self._is_item_error = is_item_error
        self._lock = threading.Lock()
        self._queue: dict[Future[Any], _Request] = {}
        self._is_running = False

    def schedule[Item, Result](
        self, handler: Callable[[list[Item]], Sequence[Result]], item: Item
    ) -> asyncio.Future[Result]:
        """Queue `item` for `handler`, which takes a list of items and returns one result for each."""
        # `run_in_executor` tells a loop on virtual time that a thread is running.
        future: asyncio.Future[Any] = asyncio.get_running_loop().run_in_executor(
            self, cast("Any", handler), item
        )
        return future

    def submit(self, handler: Any, /, *args: Any, **_: Any) -> Future[Any]:
        """Implement `Executor.submit` for `schedule`. `args` holds the one item."""
        request = _Request(handler, args[0], Future())
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._drain_queue, name="cueline-journal", daemon=True).start()
                self._is_running = True
            self._queue[request.future] = request
        request.future.add_done_callback(self._discard_request)
        return request.future

    def _discard_request(self, future: Future[Any]) -> None:
        """Keep cancelled requests from accumulating while the thread is blocked."""
        with self._lock:
            self._queue.pop(future, None)

    def _drain_queue(self) -> None:
        while requests := self._take_requests():
            requests_by_handler = defaultdict[_Handler, list[_Request]](list)
            for request in requests:
                requests_by_handler[request.handler].append(request)
            for handler, group in requests_by_handler.items():
                for chunk in batched(group, self._max_batch_size, strict=False):
                    batch = [request for request in chunk if request.future.set_running_or_notify_cancel()]
                    if batch:
                        self._run_batch(handler, batch)

    def _take_requests(self) -> list[_Request]:
        with self._lock:
            requests = list(self._queue.values())
            self._queue.clear()
            self._is_running = bool(requests)
        return requests

    def _run_batch(self, handler: _Handler, batch: Sequence[_Request]) -> None:
        try:
            results = handler([request.item for request in batch])
        except Exception as error:
            for request in batch:
                if len(batch) > 1 and self._is_item_error(error):
                    self._run_batch(handler, [request])
                else:
                    request.future.set_exception(error)
        else:
            for request, result in zip(batch, results, strict=True):
                request.future.set_result(result)
