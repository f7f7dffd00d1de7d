"""Injects a scenario's `[[fault]]` entries into the fakes, and records each injection."""

import asyncio
import bisect
import itertools
from collections.abc import Iterator, Sequence

from cueline.runtime.clock import Clock
from cueline.simulator.checker.record import InjectedFault, SessionRecord
from cueline.simulator.scenario import Fault
from cueline.tools.definition import ToolError


class FaultInjector:
    """Looks up faults by time and by component, which is the value of a fault's `in` key."""

    def __init__(self, clock: Clock, faults: Sequence[Fault], record: SessionRecord) -> None:
        self._clock = clock
        self._record = record
        self._faults = sorted(faults, key=lambda fault: fault.start)
        self._max_ends_ms = list(itertools.accumulate((fault.to for fault in self._faults), max))
        self._recorded_stalls: set[Fault] = set()

    def get_faults(self, component: str) -> list[Fault]:
        """Return the faults of `component`, in order of start time."""
        return [fault for fault in self._faults if fault.component == component]

    def inject_fault(self, component: str) -> Fault | None:
        """Record and return the fault, if any, that applies to a request to `component` starting now."""
        now_ms = self._clock.now()
        for fault in self._skip_expired(now_ms):
            if fault.start > now_ms:
                break
            if fault.component == component and now_ms <= fault.to:
                end_ms = now_ms + get_fault_delay_ms(fault)
                self._record.faults.append(
                    InjectedFault(component, fault.kind, start_ms=now_ms, end_ms=end_ms)
                )
                return fault
        return None

    def apply_stalls(self, time_ms: float, *components: str) -> float:
        """Return `time_ms` postponed by the stalls in `components`, and record each stall that applies."""
        if not self._faults:
            return time_ms
        for fault in self._skip_expired(time_ms):
            if fault.start > time_ms:
                break
            if fault.component in components and fault.kind == "stall" and time_ms < fault.to:
                time_ms = fault.to
                if fault not in self._recorded_stalls:
                    self._recorded_stalls.add(fault)
                    self._record.faults.append(
                        InjectedFault(fault.component, fault.kind, start_ms=fault.start, end_ms=fault.to)
                    )
        return time_ms

    def _skip_expired(self, time_ms: float) -> Iterator[Fault]:
        """Iterate over the faults in order of start, from the first that ends at `time_ms` or later."""
        first_index = bisect.bisect_left(self._max_ends_ms, time_ms)
        return map(self._faults.__getitem__, range(first_index, len(self._faults)))


def get_fault_delay_ms(fault: Fault | None) -> int:
    """Return the latency that `fault` adds to a request."""
    return fault.delay if fault and fault.kind == "slow" else 0


def get_output_limit(fault: Fault | None) -> int | None:
    """Return the number of words that a provider outputs before `fault` stops it, or None for no limit."""
    return fault.after if fault and fault.kind != "slow" else None


async def raise_or_stall(fault: Fault | None) -> None:
    """Block forever for a "stall" fault, raise for an "error" or a "refusal", and otherwise return."""
    if fault is None:
        return
    if fault.kind == "stall":
        await asyncio.Event().wait()
    elif fault.kind == "error":
        raise ConnectionError("a scripted fault")
    elif fault.kind == "refusal":
        raise ToolError("Nobody answered.")
