"""The handles that `say()`, `hang_up()` and `transfer()` return."""

import asyncio
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from cueline.messages.speech import SpeechEnded


class Handle[T]:
    """An awaitable for an operation's result. It always resolves, also after an interruption or a hang-up."""

    def __init__(self) -> None:
        self._future: Future[T] = Future()
        self._future.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self._future).__await__()

    def wait(self) -> T:
        """Block until there is a result, and return it. This is for synchronous tools, which run in a thread.

        Raises `RuntimeError` in a thread that has a running event loop.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._future.result()
        raise RuntimeError("wait() would block the event loop; await the handle instead")

    def done(self) -> bool:
        """Return whether the result is available."""
        return self._future.done()

    def _resolve(self, result: T) -> None:
        self._future.set_result(result)


class SpeechHandle(Handle[SpeechEnded]):
    """Resolves to the utterance's `SpeechEnded` event."""
