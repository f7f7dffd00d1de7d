"""Detects the actors, tasks, threads and timers that outlive a session."""

import asyncio
import threading
from collections.abc import Collection

import pykka

from cueline.runtime.virtual_time import VirtualLoop

_THREAD_EXIT_TIMEOUT_SECONDS = 0.2
_RUNTIME_NAME_PREFIX = "cueline"


class ResourceSnapshot:
    """The actors, threads and tasks that exist before a session starts."""

    def __init__(self) -> None:
        self._actors = set(pykka.ActorRegistry.get_all())
        self._threads = set(threading.enumerate())
        self._tasks = asyncio.all_tasks()

    def find_leaks(
        self, abandoned_tasks: Collection[object], *, has_user_code: bool, allowed_thread_count: int
    ) -> list[str]:
        """Return a description of each resource that was created after the snapshot and still exists.

        Args:
            abandoned_tasks: Tool tasks that ignored cancellation. Each may remain, with one timer.
            has_user_code: If true, ignore timers and the tasks that the runtime did not name, because the
                application may have created them.
            allowed_thread_count: The number of threads that may still be running an abandoned tool.
        """
        leaks = [
            *self._find_leaked_actors(),
            *self._find_leaked_tasks(abandoned_tasks, has_user_code=has_user_code),
            *self._find_leaked_threads(allowed_thread_count),
        ]
        loop = asyncio.get_running_loop()
        if isinstance(loop, VirtualLoop) and not has_user_code:
            leaked_timer_count = len(loop.get_pending_timers()) - len(abandoned_tasks)
            leaks += ["a timer"] * leaked_timer_count
        return sorted(leaks)

    def _find_leaked_actors(self) -> list[str]:
        return [
            f"the actor {actor_ref.actor_class.__name__}"
            for actor_ref in pykka.ActorRegistry.get_all()
            if actor_ref not in self._actors
        ]

    def _find_leaked_tasks(self, abandoned_tasks: Collection[object], *, has_user_code: bool) -> list[str]:
        leaks = []
        for task in asyncio.all_tasks() - self._tasks:
            may_belong_to_application = has_user_code and not task.get_name().startswith(_RUNTIME_NAME_PREFIX)
            if task not in abandoned_tasks and not may_belong_to_application:
                leaks.append(f"the task {getattr(task.get_coro(), '__qualname__', task.get_name())}")
        return leaks

    def _find_leaked_threads(self, allowed_thread_count: int) -> list[str]:
        new_threads = [
            thread
            for thread in threading.enumerate()
            if thread not in self._threads and thread.name.startswith(_RUNTIME_NAME_PREFIX)
        ]
        if len(new_threads) <= allowed_thread_count:
            return []
        for thread in new_threads:  # A thread that has just returned its result may not have exited yet.
            thread.join(_THREAD_EXIT_TIMEOUT_SECONDS)
        live_threads = [thread for thread in new_threads if thread.is_alive()]
        return [f"the thread {thread.name}" for thread in live_threads[allowed_thread_count:]]
