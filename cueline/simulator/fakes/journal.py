"""An in-memory journal with the latency and the faults of a scenario."""

from collections.abc import Sequence

from cueline.runtime.clock import Clock
from cueline.simulator.checker.record import JournalAppend, SessionRecord
from cueline.simulator.faults import FaultInjector, get_fault_delay_ms, raise_or_stall

_APPEND_LATENCY_MS = 2


class ScriptedJournal:
    """Stores the entries of one session, and adds each append to the `SessionRecord`."""

    def __init__(self, clock: Clock, faults: FaultInjector, record: SessionRecord) -> None:
        self._clock = clock
        self._faults = faults
        self._entries: list[bytes] = []
        self._recorded_appends: list[JournalAppend] = []
        record.appends = self._recorded_appends

    async def read(self, call_id: str, start: int = 0) -> Sequence[bytes]:
        """Return the entries from index `start` onwards."""
        return self._entries[start:]

    async def append(self, call_id: str, entries: Sequence[bytes]) -> int:
        """Store `entries` unless a fault prevents it, and return the total number of entries."""
        recorded_append = JournalAppend(self._clock.now(), list(entries))
        self._recorded_appends.append(recorded_append)
        try:
            # The first append precedes the start of the session's clock, so it has no latency or fault.
            if self._entries:
                fault = self._faults.inject_fault("journal")
                latency_ms = _APPEND_LATENCY_MS + get_fault_delay_ms(fault)
                await self._clock.sleep_until(recorded_append.start_ms + latency_ms)
                await raise_or_stall(fault)
        finally:
            recorded_append.end_ms = self._clock.now()
        self._entries += recorded_append.entries
        recorded_append.is_stored = True
        return len(self._entries)
