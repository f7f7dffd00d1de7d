"""Loads each model once per process, whichever session, provider object or event loop requests it first."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any


class ModelError(RuntimeError):
    """A model cannot be found, downloaded or read. The message is a single line that names the cause."""

    def __init__(self, message: str, cause: BaseException | None = None) -> None:
        if cause is not None:
            first_line = str(cause).strip().partition("\n")[0]
            message += f": {first_line or type(cause).__name__}"
        super().__init__(message)


_load_futures: dict[tuple[Hashable, ...], Future[Any]] = {}
_lock = threading.Lock()


async def load_once[Model](loader: Callable[..., Model], *arguments: Hashable) -> Model:
    """Return the cached result of `loader(*arguments)`, which runs on its own thread the first time.

    The load continues if the awaiting task is cancelled. An exception is propagated and is not cached.
    """
    key = (loader, *arguments)

    def run_loader() -> None:
        try:
            future.set_result(loader(*arguments))
        except BaseException as error:
            with _lock:
                del _load_futures[key]
            future.set_exception(error)

    with _lock:
        if key not in _load_futures:
            _load_futures[key] = Future()
        future: Future[Model] = _load_futures[key]
        if not future.running() and not future.done():
            future.set_running_or_notify_cancel()
            # A daemon thread, so that Ctrl-C does not wait for a download.
            threading.Thread(target=run_loader, name="cueline-load", daemon=True).start()
    return future.result() if future.done() else await asyncio.wrap_future(future)


def evict_model(model: object) -> bool:
    """Remove `model` from the cache, so that `load_once` loads it again. Return whether it was cached."""
    with _lock:
        for key, future in _load_futures.items():
            if future.done() and future.result() is model:
                del _load_futures[key]
                return True
    return False
