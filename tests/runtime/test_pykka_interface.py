"""Each part of Pykka's public interface works on these actors, or raises with the reason."""

import inspect

import pykka
import pytest
from pykka._envelope import Envelope

from cueline.runtime.tasks import run_in_thread
from tests.runtime.logging_actors import Fail, LoggingActor, Ping, Pong, start_actors
from tests.support.manual_session import use_virtual_time


class ActorWithHooks(LoggingActor):
    """Its hooks do not call `super()`, as is usual with Pykka."""

    def on_start(self):
        self._log.append(f"{self.name} on_start")

    def on_stop(self):
        self._log.append(f"{self.name} on_stop")

    def on_failure(self, exception_type, exception_value, traceback):
        assert exception_value.__traceback__ is traceback
        self._log.append(f"{self.name} on_failure {exception_type.__name__}")

    def divide(self, dividend, divisor):
        return dividend / divisor


@use_virtual_time
async def test_tell_delivers_to_one_registered_actor():
    async with start_actors() as (_, actor_refs, log):
        assert set(actor_refs) <= set(pykka.ActorRegistry.get_by_class(LoggingActor))
        actor_refs[1].tell(Ping())
    assert log == ["b Ping", "b advances"]


@use_virtual_time
async def test_stop_calls_on_stop_once_and_ends_delivery():
    async with start_actors(ActorWithHooks) as (dispatcher, (actor_ref, _), log):
        assert log == ["a on_start", "b on_start"]
        assert actor_ref.is_alive()
        assert actor_ref.stop()
        assert not actor_ref.is_alive()
        assert not actor_ref.stop()
        dispatcher.send(Pong())  # a stopped receiver raises no error in the sender
        with pytest.raises(pykka.ActorDeadError):
            actor_ref.tell(Pong())
    assert log[2:] == ["a on_stop", "b Pong", "b advances", "b on_stop"]


@pytest.mark.parametrize("message", [Ping(), "text"])
@use_virtual_time
async def test_ask_raises_and_delivers_nothing(message):
    async with start_actors() as (_, (actor_ref, _), log):
        with pytest.raises(TypeError, match=r"cannot reply to ask.*use tell\(\) or proxy\(\)"):
            actor_ref.ask(message)
        assert actor_ref.is_alive()
    assert log == []


@use_virtual_time
async def test_proxy_reads_and_writes_attributes_and_calls_methods():
    async with start_actors(ActorWithHooks) as (_, (actor_ref, _), log):
        proxy = actor_ref.proxy()
        assert proxy.name.get() == "a"
        proxy.name = "c"
        assert log[-1] == "c advances"
        assert await proxy.name == "c"
        assert proxy.divide(6, divisor=3).get() == 2
        assert await run_in_thread(lambda: proxy.divide(8, 2).get(timeout=10)) == 4


@use_virtual_time
async def test_exception_in_proxy_call_is_returned_to_caller():
    async with start_actors(ActorWithHooks) as (_, (actor_ref, _), _):
        with pytest.raises(ZeroDivisionError):
            actor_ref.proxy().divide(1, 0).get()
        assert actor_ref.is_alive()


@use_virtual_time
async def test_waiting_for_reply_inside_listener_raises_instead_of_deadlocking():
    futures = []

    def read_name(_):
        futures.append(actor_ref.proxy().name)
        with pytest.raises(RuntimeError, match="would deadlock"):
            futures[0].get()

    async with start_actors() as (dispatcher, (actor_ref, _), _):
        dispatcher.add_listener(Ping, read_name)
        dispatcher.send(Ping())
        assert futures[0].get() == "a"


@use_virtual_time
async def test_request_queued_behind_crash_raises_actor_dead_error():
    futures = []

    def queue_crash_and_request(_):
        dispatcher.send(Fail(ValueError))
        futures.append(actor_ref.proxy().name)

    async with start_actors() as (dispatcher, (actor_ref, _), _):
        dispatcher.add_listener(Ping, queue_crash_and_request)
        dispatcher.send(Ping())
        with pytest.raises(pykka.ActorDeadError):
            futures[0].get()


@pytest.mark.parametrize("step", ["receive", "advance", "deferred proxy call"])
@use_virtual_time
async def test_failed_actor_gets_on_failure_and_other_actors_get_on_stop(step):
    async with start_actors(ActorWithHooks) as (dispatcher, (actor_ref, _), log):
        if step == "receive":
            dispatcher.send(Fail(ZeroDivisionError))
        elif step == "advance":
            actor_ref.proxy().advance = lambda: 1 / 0
        else:
            actor_ref.proxy().divide.defer(1, 0)
        assert not actor_ref.is_alive()
    assert log[-3:] == ["a on_failure ZeroDivisionError", "b on_stop", "ActorWithHooks crashed"]
    assert "a on_stop" not in log


@use_virtual_time
async def test_exception_in_on_failure_does_not_prevent_recovery():
    class ActorWithFailingHook(LoggingActor):
        def on_failure(self, *_):
            raise RuntimeError

    async with start_actors(ActorWithFailingHook) as (dispatcher, _, log):
        dispatcher.send(Fail(ValueError))
    assert log == ["a Fail", "ActorWithFailingHook crashed"]


@use_virtual_time
async def test_message_sent_in_on_start_is_delivered():
    class SendingActor(LoggingActor):
        def on_start(self):
            if self.name == "b":
                self.send(Pong())

    async with start_actors(SendingActor) as (_, _, log):
        assert log == ["a Pong", "b Pong", "a advances", "b advances"]


@use_virtual_time
async def test_exception_in_on_start_propagates_and_unregisters_actor():
    class FailingActor(LoggingActor):
        def on_start(self):
            raise ValueError("invalid configuration")

    async with start_actors() as (dispatcher, _, log):
        with pytest.raises(ValueError, match="invalid configuration"):
            FailingActor.start(dispatcher, "c", log)
        assert pykka.ActorRegistry.get_by_class(FailingActor) == []
        dispatcher.send(Pong())
    assert "c Pong" not in log


def test_private_pykka_names_keep_their_signatures():
    assert pykka.Actor.__abstractmethods__ == {"_create_actor_inbox", "_create_future", "_start_actor_loop"}
    assert list(inspect.signature(pykka.Actor._stop).parameters) == ["self"]
    assert list(inspect.signature(pykka.Actor._handle_receive).parameters) == ["self", "message"]
    assert set(Envelope.__slots__) == {"message", "reply_to"}
