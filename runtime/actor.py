"""Pykka actors that run on a dispatcher, not on threads. No other module uses Pykka's private names."""

import abc
import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, get_type_hints

import pykka
from pykka._envelope import Envelope
from pykka.messages import ProxyCall, ProxyGetAttr, ProxySetAttr, _ActorStop

from cueline.messages.base import Message, TimerFired, TimerSet
from cueline.runtime.dispatcher import EXTERNAL_SOURCE, Dispatcher
from cueline.runtime.log import log_failure


class _ForwardingInbox:
    """An inbox that is always empty, because `put` forwards each envelope to the dispatcher's queue."""

    put: Callable[[Envelope[Any]], None]

    def get(self) -> Envelope[Any]:
        raise LookupError("the inbox is always empty, because the dispatcher delivers each message")

    def empty(self) -> bool:
        return True


class _ReplyFuture(pykka.ThreadingFuture[Any]):
    """A future that raises instead of blocking the only thread that could complete it."""

    loop_thread_id: int | None = None

    def get(self, *, timeout: float | None = None) -> Any:
        if threading.get_ident() != self.loop_thread_id:
            return super().get(timeout=timeout)
        try:
            return super().get(timeout=0)
        except pykka.Timeout:
            raise RuntimeError(
                "waiting for an actor's reply inside a handler or a listener would deadlock; "
                "pass block=False, and read the future after the handler has returned"
            ) from None


class Actor[Accepted: Message](pykka.Actor):
    """An actor whose `receive` updates its state and whose `advance` acts on that state. Neither may block.

    The annotation of `receive` is the subscription: the actor gets every message of those types.

    `ActorRef.tell`, `proxy`, `stop` and `is_alive`, and the hooks `on_start`, `on_stop` and `on_failure`,
    work as in Pykka, with these differences:

    - `ActorRef.ask` raises `TypeError`, because these actors respond by sending messages.
    - Waiting for a reply inside a handler raises `RuntimeError`, because all actors share one thread.
    - An exception in `on_start` propagates from `start`.
    - When one actor fails, the dispatcher stops all the others.
    - What arrives through an `ActorRef` is not recorded in the trace.
    """

    receives_first: ClassVar[bool] = False
    """Whether this actor gets each message before the message's other receivers."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.needs_advance = False
        self.timer_deadline_ms: int | None = None
        self.send = dispatcher.create_sender(type(self).__name__)
        """Send a message from a handler. Tasks use `send_from_task`."""
        self._dispatcher = dispatcher
        self._is_detached = False
        self._timer_handle: asyncio.TimerHandle | None = None

    @abc.abstractmethod
    def receive(self, message: Accepted) -> None:
        """Update the actor's state from `message`."""

    def advance(self) -> None:
        """Act on the current state. Called once the queue is empty, after a message or the timer."""

    def now(self) -> int:
        """Return the session time in milliseconds. It is constant while the queue drains."""
        return self._dispatcher.time_ms

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `coroutine` as a task, which is cancelled when the actors stop."""
        return self._dispatcher.tasks.spawn(coroutine)

    def send_from_task(self, message: Message) -> None:
        """Send `message` from a task. It is dropped once the actor has stopped, so no successor gets it."""
        if not self._is_detached:
            self._dispatcher.send(message)

    def schedule_timer(self, *deadlines_ms: int | None) -> None:
        """Set the actor's one timer to the earliest future time in `deadlines_ms`, or else cancel it."""
        dispatcher = self._dispatcher
        now_ms = dispatcher.time_ms
        earliest_ms = None
        for deadline_ms in deadlines_ms:
            if deadline_ms is None or deadline_ms <= now_ms:
                continue
            if earliest_ms is None or deadline_ms < earliest_ms:
                earliest_ms = deadline_ms
        if earliest_ms == self.timer_deadline_ms:
            return
        if self._timer_handle:
            self._timer_handle.cancel()
        self.timer_deadline_ms = earliest_ms
        self._timer_handle = None
        if dispatcher.tap and not self._is_detached:
            dispatcher.tap(now_ms, type(self).__name__, TimerSet(earliest_ms))
        if earliest_ms is not None:
            self._timer_handle = dispatcher.clock.call_at(
                earliest_ms, self.fire_timer, dispatcher.tasks.context
            )

    def defer_advance(self, deadline_ms: int | None = None) -> None:
        """Skip the `advance` for the current external event. With `deadline_ms`, advance by that time."""
        if self.timer_deadline_ms is None or self.timer_deadline_ms > self.now():
            self.needs_advance = False
            self.schedule_timer(self.timer_deadline_ms, deadline_ms)

    def fire_timer(self) -> None:
        """Queue the expiry of the timer as an external event."""
        self._dispatcher.post_event(
            self._handle_timer, TimerFired(type(self).__name__, self.timer_deadline_ms)
        )

    def stop_immediately(self) -> None:
        """Stop without going through the queue, and call `on_stop`. Does nothing if already stopped."""
        if not self.actor_stopped.is_set():
            self._stop()

    def stop_after_failure(self, error: BaseException) -> None:
        """Stop because a handler raised `error`. As in Pykka, `on_failure` is called and `on_stop` is not."""
        self._unregister()
        try:
            self.on_failure(type(error), error, error.__traceback__)
        except Exception as hook_error:
            log_failure(f"{type(self).__name__}.on_failure raised an exception", hook_error)

    def _handle_timer(self, message: TimerFired) -> None:
        self.timer_deadline_ms = None
        self._timer_handle = None
        self.needs_advance = True
        if self._dispatcher.tap:
            self._dispatcher.tap(self._dispatcher.time_ms, EXTERNAL_SOURCE, message)

    def _deliver_message(self, message: Accepted) -> None:
        if not self._is_detached:
            self.needs_advance = True
            self.receive(message)

    def _post_envelope(self, envelope: Envelope[Any]) -> None:
        """Only what comes through an `ActorRef` has an envelope. Messages between actors have none."""
        if isinstance(envelope.reply_to, _ReplyFuture):
            envelope.reply_to.loop_thread_id = self._dispatcher.thread_id
        self._dispatcher.post_event(self._handle_envelope, envelope)

    def _handle_envelope(self, envelope: Envelope[Any]) -> None:
        message: Any = envelope.message
        if envelope.reply_to is not None:
            try:
                reply = self._handle_request(message)
            except Exception, asyncio.CancelledError:
                envelope.reply_to.set_exception()  # as in Pykka, the actor survives
            else:
                envelope.reply_to.set(reply)
        elif isinstance(envelope.message, Message):
            self._deliver_message(message)
        elif not self._is_detached:
            self._handle_pykka_message(message)

    def _handle_request(self, message: object) -> object:
        if not isinstance(message, _ActorStop | ProxyCall | ProxyGetAttr | ProxySetAttr):
            raise TypeError(
                f"{type(self).__name__} cannot reply to ask({type(message).__name__}), because it responds "
                "by sending messages; use tell() or proxy()"
            )
        if self._is_detached:
            raise pykka.ActorDeadError(f"{self} stopped before it handled the message")
        return self._handle_pykka_message(message)

    def _handle_pykka_message(self, message: object) -> object:
        if isinstance(message, ProxyCall | ProxySetAttr):
            self.needs_advance = True
        return self._handle_receive(message)

    def _unregister(self) -> None:
        pykka.ActorRegistry.unregister(self.actor_ref)
        self.actor_stopped.set()
        self._detach_from_dispatcher()

    def _detach_from_dispatcher(self) -> None:
        self._dispatcher.remove_handler(self._deliver_message)
        self.needs_advance = False
        self._is_detached = True
        self.schedule_timer()

    # The methods below override Pykka's private ones.

    @staticmethod
    def _create_actor_inbox() -> Any:
        return _ForwardingInbox()

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return _ReplyFuture()

    def _start_actor_loop(self) -> None:
        assert isinstance(self.actor_inbox, _ForwardingInbox)
        self.actor_inbox.put = self._post_envelope
        self._dispatcher.add_actor(
            self, _get_accepted_types(type(self)), self._deliver_message, is_first=self.receives_first
        )
        try:
            self.on_start()
        except BaseException:
            self._unregister()
            raise
        self._dispatcher.flush_queue()

    def _stop(self) -> None:
        self._detach_from_dispatcher()  # here, so that an override of `on_stop` cannot omit it
        super()._stop()


@functools.cache
def _get_accepted_types(actor_class: type[Actor[Any]]) -> Any:
    return get_type_hints(actor_class.receive)["message"]
