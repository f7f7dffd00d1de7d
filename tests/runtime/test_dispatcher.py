"""Delivery order, crashes and timers."""

import asyncio
import gc
import threading

import pytest

from cueline.runtime.tasks import run_in_thread
from tests.runtime.logging_actors import Fail, LoggingActor, Ping, Pong, start_actors
from tests.support.manual_session import use_virtual_time


@use_virtual_time
async def test_broadcast_reaches_all_actors_before_responses_and_advance_comes_last():
    async with start_actors() as (dispatcher, _, log):
        gc.collect()  # Pykka alone would not keep the actors alive
        dispatcher.send(Ping(expects_pong=True))
    assert log == ["a Ping", "b Ping", "a Pong", "b Pong", "a advances", "b advances"]


@pytest.mark.parametrize("error_type", [ValueError, asyncio.CancelledError])
@use_virtual_time
async def test_crash_stops_actors_and_tasks_but_listeners_get_every_message(error_type):
    async with start_actors() as (dispatcher, actor_refs, log):
        task = dispatcher.tasks.spawn(asyncio.Event().wait())
        dispatcher.add_listener(Fail | Pong, lambda message: log.append(type(message).__name__))
        dispatcher.send(Fail(error_type))
        assert log == ["a Fail", "Fail", "LoggingActor crashed", "Pong"]
        assert task.cancelling()
        assert not any(actor_ref.is_alive() for actor_ref in actor_refs)


@use_virtual_time
async def test_external_event_waits_until_actors_have_advanced():
    async with start_actors() as (dispatcher, _, log):
        dispatcher.add_listener(Ping, lambda _: dispatcher.send(Pong()))
        dispatcher.send(Ping())
    assert log[:5] == ["a Ping", "b Ping", "a advances", "b advances", "a Pong"]


@use_virtual_time
async def test_message_from_thread_is_handled_on_loop_thread():
    handler_threads = []
    async with start_actors() as (dispatcher, _, _):
        dispatcher.add_listener(Ping, lambda _: handler_threads.append(threading.current_thread()))
        await run_in_thread(lambda: dispatcher.send(Ping()))
    assert handler_threads == [threading.current_thread()]


@use_virtual_time
async def test_exception_in_task_is_reported_as_crash():
    async def raise_error():
        raise ValueError

    async with start_actors() as (dispatcher, _, log):
        dispatcher.tasks.spawn(raise_error())
        await asyncio.sleep(1)
    assert log[0].endswith("raise_error crashed")


@use_virtual_time
async def test_timer_fires_if_its_deadline_passes_during_advance():
    advance_times_ms = []

    class SlowActor(LoggingActor):
        def advance(self):
            advance_times_ms.append(self.now())
            asyncio.get_running_loop()._time_selector.time_seconds += 0.005
            self.schedule_timer(2)

    async with start_actors(SlowActor) as (_, actor_refs, _):
        actor_refs[0].tell(Ping())
        await asyncio.sleep(1)
    assert advance_times_ms == [0, 5]
