"""Readers of a session's event log."""

from cueline.events import ErrorOccurred
from cueline.session.event_log import EventLog
from tests.support.manual_session import use_virtual_time


@use_virtual_time
async def test_slow_reader_misses_no_event():
    events = [ErrorOccurred("tool", str(index)) for index in range(10_000)]
    log = EventLog()
    log.append(events[0])
    slow_reader = log.iter_events()
    assert await anext(slow_reader) == events[0]
    for event in events[1:]:
        log.append(event)
    assert [await anext(slow_reader) for _ in events[1:]] == events[1:]
    assert await anext(log.iter_events()) == events[-4096]
