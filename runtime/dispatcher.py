"""The message queue of one session. It is first in, first out, and drains between external events."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, NamedTuple, Protocol, get_args

from cueline.messages.base import Message
from cueline.runtime.clock import Clock
from cueline.runtime.tasks import TaskSet

EXTERNAL_SOURCE = "outside"
"""The sender name of a message that no actor's handler sent."""

MessageTap = Callable[[int, str, Message], None]
"""Observes every message as it is sent, with the time in milliseconds and the sender name."""
_Handler = Callable[[Any], object]
_Delivery = tuple[_Handler, object]


class Schedulable(Protocol):
    """What the dispatcher needs of an actor."""

    needs_advance: bool

    def advance(self) -> None:
        """Act on the messages that were received since the last call."""

    def stop_immediately(self) -> None:
        """Stop without going through the queue."""

    def stop_after_failure(self, error: BaseException) -> None:
        """Stop because one of this actor's handlers raised `error`."""


class Crash(NamedTuple):
    """An exception in an actor, a listener or an actor's task."""

    component_name: str
    """The class name of the actor or listener, or the name of the task."""
    error: BaseException
    cause: object
    """The external event that was being handled."""


class Dispatcher:
    """Delivers each message to every receiver that accepts its type. A broadcast is a type that all accept.

    Once the queue is empty, each actor that needs it gets an `advance` call, in the order in which the actors
    were added. So actors receive messages one at a time, but act only after all of them have been delivered.
    `time_ms` is constant meanwhile, so the actors' behaviour depends only on external events and their times.

    An exception in one actor stops all of them, and cancels their tasks. Listeners still get what was sent.
    Then `on_crash` may start new actors, and the messages that it returns precede all other external events.
    """

    def __init__(
        self, clock: Clock, on_crash: Callable[[Crash], Sequence[Message]], tap: MessageTap | None = None
    ) -> None:
        self.clock = clock
        self.tap = tap
        self.tasks = TaskSet(clock.loop, self._on_task_error)
        self.time_ms = 0
        """The session time, in milliseconds, at which the handling of the current external event began."""
        self.current_event: object = None
        """The external event that is being handled."""
        self.actors: list[Schedulable] = []
        """The actors. Pykka holds only weak references, so this list keeps them alive."""
        self.thread_id = get_ident()
        self._on_crash = on_crash
        self._crash: Crash | None = None
        self._queue: deque[_Delivery] = deque()
        self._external_events: deque[_Delivery] = deque()
        self._handlers_by_type: dict[type, tuple[_Handler, ...]] = {}
        self._is_draining = False

    def add_actor(
        self, actor: Schedulable, message_types: Any, handler: _Handler, *, is_first: bool = False
    ) -> None:
        """Schedule `actor`, and pass each message of `message_types`, a class or a union, to `handler`.

        With `is_first`, `handler` gets each message before its other receivers do.
        """
        self.actors.append(actor)
        self._add_handler(message_types, handler, is_first=is_first)

    def add_listener(self, message_types: Any, listener: _Handler) -> None:
        """Pass each message of `message_types`, a class or a union, to `listener` in the order of sending."""
        self._add_handler(message_types, listener)

    def remove_handler(self, handler: _Handler) -> None:
        """Stop queueing messages for `handler`."""
        self._handlers_by_type = {
            message_type: tuple(other for other in handlers if other != handler)
            for message_type, handlers in self._handlers_by_type.items()
        }

    def send(self, message: Message) -> None:
        """Send `message` as an external event, from any thread. Actors' handlers use `create_sender`."""
        self.post_event(self._broadcast_external, message)

    def post_event(self, handler: _Handler, event: object) -> None:
        """Call `handler(event)` on the loop's thread, once all earlier external events have been handled."""
        if get_ident() != self.thread_id:
            if not self.clock.loop.is_closed():
                self.clock.loop.call_soon_threadsafe(self.post_event, handler, event)
            return
        self._external_events.append((handler, event))
        if not self._is_draining:
            self._drain_external_events()

    def flush_queue(self) -> None:
        """Deliver the messages that an actor has sent outside any handler, such as in `on_start`."""
        if self._queue and not self._is_draining:
            self.post_event(lambda _: None, None)

    def create_sender(self, sender_name: str) -> Callable[[Message], None]:
        """Return an actor's send function. It queues a message for every receiver before any handles it."""
        tap = self.tap
        if tap is None:
            return self._broadcast_message

        def send_with_tap(message: Message) -> None:
            tap(self.time_ms, sender_name, message)
            self._broadcast_message(message)

        return send_with_tap

    def stop_actors(self) -> None:
        """Stop every actor, and cancel their tasks. Listeners remain."""
        actors = self.actors
        self.actors = []
        for actor in actors:
            actor.stop_immediately()
        self.tasks.cancel()

    def stop(self) -> None:
        """Stop every actor, and remove the listeners and the tap."""
        self._handlers_by_type = {}
        self.tap = None
        self.stop_actors()

    def _add_handler(self, message_types: Any, handler: _Handler, *, is_first: bool = False) -> None:
        for message_type in get_args(message_types) or (message_types,):
            others = self._handlers_by_type.get(message_type, ())
            self._handlers_by_type[message_type] = (handler, *others) if is_first else (*others, handler)

    def _broadcast_external(self, message: Message) -> None:
        if self.tap:
            self.tap(self.time_ms, EXTERNAL_SOURCE, message)
        self._broadcast_message(message)

    def _broadcast_message(self, message: Message) -> None:
        for handler in self._handlers_by_type.get(type(message), ()):
            self._queue.append((handler, message))

    def _drain_external_events(self) -> None:
        self._is_draining = True
        try:
            while self._external_events:
                delivery = self._external_events.popleft()
                self._queue.append(delivery)
                self.time_ms = self.clock.now()
                _, self.current_event = delivery
                self._run_until_idle()
                if self._crash:
                    self._recover_from_crash(self._crash)
        finally:
            self._is_draining = False
            self.current_event = None

    def _run_until_idle(self) -> None:
        """Deliver the queue, advance one actor, and repeat until no actor needs to advance."""
        queue = self._queue
        handler: _Handler
        while True:
            actor = None
            try:
                while queue:
                    handler, message = queue.popleft()
                    handler(message)
                for actor in self.actors:
                    if actor.needs_advance:
                        actor.needs_advance = False
                        actor.advance()
                        break
                else:
                    return
            except (Exception, asyncio.CancelledError) as error:
                # A listener may be a plain function, which has no `__self__`.
                self._handle_error(actor or getattr(handler, "__self__", handler), error)

    def _handle_error(self, receiver: object, error: BaseException) -> None:
        for actor in self.actors:
            if actor is receiver:
                actor.stop_after_failure(error)
        self._record_crash((type(receiver).__name__, error))

    def _on_task_error(self, task_name: str, error: BaseException) -> None:
        self.post_event(self._record_crash, (task_name, error))

    def _record_crash(self, failure: tuple[str, BaseException]) -> None:
        if self._crash is None:
            component_name, error = failure
            self._crash = Crash(component_name, error, self.current_event)
        self.stop_actors()

    def _recover_from_crash(self, crash: Crash) -> None:
        self._crash = None
        for message in reversed(self._on_crash(crash)):
            self._external_events.appendleft((self._broadcast_external, message))
