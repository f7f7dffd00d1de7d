"""The same five-actor message exchanges on three mailbox implementations. Handlers only record latency."""

import asyncio
import queue
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, Literal, NoReturn, Protocol

import pykka

from cueline.messages.base import Message
from cueline.runtime.actor import Actor
from cueline.runtime.clock import Clock
from cueline.runtime.dispatcher import Crash, Dispatcher

Exchange = Literal["hop", "commit", "interrupt"]
ACTOR_COUNT = 5


class StartExchange(Message, frozen=True):
    """Tells the first actor to send the first message of `exchange`."""

    exchange: Exchange


class HopProbe(Message, frozen=True):
    """A one-way message from the first actor to the second."""

    sent_at_ns: int


class QueryProbe(Message, frozen=True):
    """A request from the first actor to the second, which responds with `GrantProbe`."""

    sent_at_ns: int


class GrantProbe(Message, frozen=True):
    """The response to `QueryProbe`. It carries the timestamp of the request."""

    sent_at_ns: int


class InterruptProbe(Message, frozen=True):
    """A broadcast to all actors."""

    sent_at_ns: int


_FIRST_MESSAGE_TYPES: dict[Exchange, type[HopProbe | QueryProbe | InterruptProbe]] = {
    "hop": HopProbe,
    "commit": QueryProbe,
    "interrupt": InterruptProbe,
}
_RECEIVER_INDICES = {
    StartExchange: [0],
    GrantProbe: [0],
    HopProbe: [1],
    QueryProbe: [1],
    InterruptProbe: list(range(ACTOR_COUNT)),
}


def handle_message(
    message: Message, send: Callable[[Message], None], record_latency: Callable[[int], None]
) -> None:
    """Send the next message of an exchange, or record its latency in nanoseconds if `message` is the last."""
    if isinstance(message, (HopProbe, GrantProbe, InterruptProbe)):
        record_latency(perf_counter_ns() - message.sent_at_ns)
    elif isinstance(message, QueryProbe):
        send(GrantProbe(message.sent_at_ns))
    elif isinstance(message, StartExchange):
        send(_FIRST_MESSAGE_TYPES[message.exchange](perf_counter_ns()))


class ActorGroup(Protocol):
    """The five actors of one session."""

    async def measure_latency_ns(self, exchange: Exchange) -> int:
        """Run `exchange`, and return the time from its first send to its last handler."""

    async def close(self) -> None:
        """Stop the actors."""


def _get_sample_count(exchange: Exchange) -> int:
    return ACTOR_COUNT if exchange == "interrupt" else 1


class _BroadcastReceiver(Actor[Any]):
    """The dispatcher routes by the annotation of `receive`, so each subclass overrides that method."""

    def __init__(self, dispatcher: Dispatcher, record_latency: Callable[[int], None]) -> None:
        super().__init__(dispatcher)
        self._record_latency = record_latency

    def receive(self, message: InterruptProbe) -> None:
        handle_message(message, self.send, self._record_latency)


class _Requester(_BroadcastReceiver):
    def receive(self, message: StartExchange | GrantProbe | InterruptProbe) -> None:
        handle_message(message, self.send, self._record_latency)


class _Responder(_BroadcastReceiver):
    def receive(self, message: HopProbe | QueryProbe | InterruptProbe) -> None:
        handle_message(message, self.send, self._record_latency)


def raise_crash(crash: Crash) -> NoReturn:
    """Fail the benchmark when an actor raises."""
    raise RuntimeError(f"{crash.component_name} crashed") from crash.error


class DispatcherActorGroup(ActorGroup):
    """Actors on Cueline's dispatcher."""

    def __init__(self) -> None:
        self._dispatcher = Dispatcher(Clock(asyncio.get_running_loop()), raise_crash)
        self._latencies_ns: list[int] = []
        for actor_class in (
            _Requester,
            _Responder,
            _BroadcastReceiver,
            _BroadcastReceiver,
            _BroadcastReceiver,
        ):
            actor_class.start(self._dispatcher, self._latencies_ns.append)

    async def measure_latency_ns(self, exchange: Exchange) -> int:
        self._dispatcher.send(StartExchange(exchange))
        return max([self._latencies_ns.pop() for _ in range(_get_sample_count(exchange))])

    async def close(self) -> None:
        self._dispatcher.stop()


class QueueActorGroup(ActorGroup):
    """One task and one `asyncio.Queue` per actor."""

    def __init__(self) -> None:
        self._inboxes = [asyncio.Queue[Message]() for _ in range(ACTOR_COUNT)]
        self._latencies_ns = asyncio.Queue[int]()
        self._tasks = [asyncio.create_task(self._process_inbox(inbox)) for inbox in self._inboxes]

    async def _process_inbox(self, inbox: asyncio.Queue[Message]) -> None:
        while True:
            handle_message(await inbox.get(), self._send, self._latencies_ns.put_nowait)

    def _send(self, message: Message) -> None:
        for index in _RECEIVER_INDICES[type(message)]:
            self._inboxes[index].put_nowait(message)

    async def measure_latency_ns(self, exchange: Exchange) -> int:
        self._send(StartExchange(exchange))
        return max([await self._latencies_ns.get() for _ in range(_get_sample_count(exchange))])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)


class _ThreadedActor(pykka.ThreadingActor):
    def __init__(self, send: Callable[[Message], None], record_latency: Callable[[int], None]) -> None:
        super().__init__()
        self._send = send
        self._record_latency = record_latency

    def on_receive(self, message: Message) -> None:
        handle_message(message, self._send, self._record_latency)


class ThreadedActorGroup(ActorGroup):
    """One `pykka.ThreadingActor` per actor."""

    def __init__(self) -> None:
        self._latencies_ns = queue.SimpleQueue[int]()
        self._actors = [_ThreadedActor.start(self._send, self._latencies_ns.put) for _ in range(ACTOR_COUNT)]

    def _send(self, message: Message) -> None:
        for index in _RECEIVER_INDICES[type(message)]:
            self._actors[index].tell(message)

    async def measure_latency_ns(self, exchange: Exchange) -> int:
        self._send(StartExchange(exchange))
        return max([self._latencies_ns.get() for _ in range(_get_sample_count(exchange))])

    async def close(self) -> None:
        for actor in self._actors:
            actor.stop()
