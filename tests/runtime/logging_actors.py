"""Two actors on a dispatcher, which log what they receive."""

import asyncio
from contextlib import asynccontextmanager
from typing import NamedTuple

import pykka

from cueline.messages.base import Message
from cueline.runtime.actor import Actor
from cueline.runtime.clock import Clock
from cueline.runtime.dispatcher import Dispatcher


class Ping(Message, frozen=True):
    expects_pong: bool = False


class Pong(Message, frozen=True):
    pass


class Fail(Message, frozen=True):
    error_type: type


class LoggingActor(Actor[Ping | Pong | Fail]):
    """Only the actor named `a` responds to a `Ping` and raises on a `Fail`."""

    def __init__(self, dispatcher, name, log):
        super().__init__(dispatcher)
        self.name = name
        self._log = log

    def receive(self, message: Ping | Pong | Fail) -> None:
        self._log.append(f"{self.name} {type(message).__name__}")
        if self.name != "a":
            return
        if isinstance(message, Fail):
            raise message.error_type()
        if isinstance(message, Ping) and message.expects_pong:
            self.send(Pong())

    def advance(self):
        self._log.append(f"{self.name} advances")


class ActorSystem(NamedTuple):
    dispatcher: Dispatcher
    actor_refs: list[pykka.ActorRef]
    log: list[str]


@asynccontextmanager
async def start_actors(actor_class=LoggingActor):
    """Start the actors `a` and `b`. A crash is logged, and followed by a `Pong`."""
    log = []

    def handle_crash(crash):
        log.append(f"{crash.component_name} crashed")
        return [Pong()]

    dispatcher = Dispatcher(Clock(asyncio.get_running_loop()), handle_crash)
    actor_refs = [actor_class.start(dispatcher, name, log) for name in "ab"]
    try:
        yield ActorSystem(dispatcher, actor_refs, log)
    finally:
        dispatcher.stop()
    assert set(actor_refs).isdisjoint(pykka.ActorRegistry.get_all())
