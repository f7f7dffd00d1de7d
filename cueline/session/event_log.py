"""A session's events, for any number of readers."""

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncIterator, Callable

from loguru import logger
from msgspec.structs import replace

from cueline.actors.truncation import MAX_EVENT_RESULT_CHARS, truncate_result
from cueline.events import CallChanged, Closed, ErrorOccurred, Event
from cueline.messages.end_call import TRANSFER_TOOL_NAME
from cueline.redaction import redact_record, redact_tokens
from cueline.runtime.log import log_failure

_MAX_EVENT_COUNT = 4096


class EventLog:
    """Keeps the latest events for new readers. An active reader has its own queue, so it misses none."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=_MAX_EVENT_COUNT)
        self._reader_queues: dict[object, deque[Event]] = {}
        self._appended = asyncio.Event()

    def append(self, event: Event) -> None:
        """Add `event`, and wake the readers."""
        self._events.append(event)
        for queue in tuple(self._reader_queues.values()):
            queue.append(event)
        self._appended.set()
        self._appended.clear()

    async def wait_for_event(self) -> None:
        """Wait until the next event is appended."""
        await self._appended.wait()

    async def iter_events(self) -> AsyncIterator[Event]:
        """Yield the events in order, up to and including `Closed`."""
        reader_key = object()
        queue = deque(self._events)
        self._reader_queues[reader_key] = queue
        try:
            while True:
                if not queue:
                    await self.wait_for_event()
                event = queue.popleft()
                yield event
                if isinstance(event, Closed):
                    return
        finally:
            del self._reader_queues[reader_key]


class EventPublisher:
    """Redacts each event, and delivers it to the log and to the application's watchers."""

    def __init__(self, call_id: str) -> None:
        self._call_id = call_id
        self.log = EventLog()
        self.watchers: list[Callable[[Event], object]] = []
        self.watcher_context = contextvars.Context()
        """Watchers run in a copy of this, and not in the context of the tool that caused the event."""

    def publish(self, event: Event) -> None:
        """Deliver `event`, unless it is the ledger entry of a transfer, which the model did not call."""
        if isinstance(event, CallChanged):
            record = redact_record(event.record)
            if record.state == "unknown":  # an operator may have to check the backend
                logger.warning("Call {}: the outcome of {} is unknown", self._call_id, record.call.name)
            if record.call.name == TRANSFER_TOOL_NAME:
                return
            output = truncate_result(record.output, MAX_EVENT_RESULT_CHARS)
            event = replace(event, record=replace(record, output=output))
        elif isinstance(event, ErrorOccurred):
            event = replace(event, message=redact_tokens(event.message))
        self.log.append(event)
        for watcher in self.watchers.copy():
            try:
                self.watcher_context.copy().run(watcher, event)
            except Exception as error:  # a failure in captions must not end the call
                self.watchers.remove(watcher)
                log_failure("A watcher failed on an event, and has been removed", error)
