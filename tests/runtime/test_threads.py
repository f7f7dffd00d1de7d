"""Functions that run in a thread, on a loop with virtual time."""

import asyncio
import threading
import time

from cueline.runtime.clock import Clock
from cueline.runtime.tasks import run_in_thread
from tests.support.manual_session import use_virtual_time


@use_virtual_time
async def test_callback_from_thread_runs_before_result_even_if_thread_ends_immediately(monkeypatch):
    start_thread = threading.Thread.start

    def start_and_join(thread):
        start_thread(thread)
        thread.join()

    monkeypatch.setattr(threading.Thread, "start", start_and_join)
    loop = asyncio.get_running_loop()
    callback_log = []
    await run_in_thread(lambda: loop.call_soon_threadsafe(callback_log.append, "called"))
    assert callback_log == ["called"]


@use_virtual_time
async def test_virtual_time_does_not_skip_while_thread_runs():
    clock = Clock(asyncio.get_running_loop())
    await asyncio.sleep(3600)
    async with asyncio.timeout(30):
        await run_in_thread(lambda: time.sleep(0.02))
    assert 3_600_015 <= clock.now() < 3_630_000
