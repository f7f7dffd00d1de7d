"""Tasks and threads, which do the waiting that handlers may not do and report their results as messages."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any


class TaskSet:
    """Tasks that are cancelled together. `on_error` gets the name and the exception of one that fails."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, on_error: Callable[[str, BaseException], None]
    ) -> None:
        self._loop = loop
        self._on_error = on_error
        self._tasks: set[asyncio.Task[Any]] = set()
        # A handler runs in whichever task sent the message, whose context variables must not reach new tasks.
        self.context = contextvars.copy_context()

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `coroutine` as a task in this set, in a copy of `context`."""
        name = f"cueline:{getattr(coroutine, '__qualname__', 'task')}"
        task = self._loop.create_task(coroutine, name=name, context=self.context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def cancel(self) -> None:
        """Cancel every task, without waiting."""
        for task in self._tasks:
            if not task.cancelling():  # a second cancellation would interrupt the task's clean-up
                task.cancel()

    async def cancel_and_wait(self, timeout_ms: int) -> None:
        """Cancel every task and wait up to `timeout_ms`. Tasks that are still running then are abandoned."""
        self.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_ms / 1000)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(task.get_name(), error)


class _DaemonThreadExecutor(Executor):
    """Runs each function in a new daemon thread, so one that hangs exhausts no pool and delays no exit."""

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run_function() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except StopIteration as error:  # an asyncio future rejects it, and would never complete
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run_function, name="cueline-job", daemon=True).start()
        return future


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Run `function` in a new daemon thread, with a copy of the current context, and return its result."""
    context = contextvars.copy_context()
    future = asyncio.get_running_loop().run_in_executor(_DaemonThreadExecutor(), context.run, function)
    if future.done():  # callbacks that the thread scheduled on the loop must run before its result is used
        await asyncio.sleep(0)
    return await future


def is_failure(error: BaseException) -> bool:
    """Return whether `error` is a failure of the awaited code, as opposed to this task's own cancellation.

    A `CancelledError` is a failure if nothing has cancelled this task.
    """
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is not None and not task.cancelling()
    return isinstance(error, Exception | SystemExit)
