"""Indexes over time. A lookup is a binary search, which keeps the checker linear in the length of a call."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from cueline.simulator.checker.tolerances import ToleranceUsage

Span = tuple[float, float]
"""A start time and an end time, in milliseconds."""

_LONG_SPAN_MS = 120_000


class Timeline[T]:
    """Items sorted by time. Only the methods that mention the `tie` tolerance apply it."""

    def __init__(self, usage: ToleranceUsage, items: Iterable[T], get_time: Callable[[T], float]) -> None:
        self._usage = usage
        self.items = sorted(items, key=get_time)
        self.times = [*map(get_time, self.items)]

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        """Return the number of items up to and including `end_ms`."""
        return len(self.items)

    def iter_between(self, start_ms: float, end_ms: float = math.inf) -> Iterator[T]:
        """Yield the items from `start_ms` to `end_ms`, both included."""
        for index in range(bisect_left(self.times, start_ms), bisect_right(self.times, end_ms)):
            yield self.items[index]

    def iter_near(self, start_ms: float, end_ms: float = math.inf) -> Iterator[T]:
        """Yield the items from `start_ms` to `end_ms`, and those within the tie of either."""
        tie_ms = self._usage.tie_ms
        for index in range(bisect_left(self.times, start_ms - tie_ms), len(self.times)):
            if not self._usage.may_be_inside(start_ms, self.times[index], end_ms):
                return
            yield self.items[index]

    def has_near(self, start_ms: float, end_ms: float = math.inf) -> bool:
        """Return whether an item is in the interval, or within the tie of it."""
        return any(True for _ in self.iter_near(start_ms, end_ms))

    def iter_inside(self, start_ms: float, end_ms: float = math.inf) -> Iterator[T]:
        """Yield the items that follow `start_ms` and precede `end_ms`, each by more than the tie."""
        for index in range(bisect_right(self.times, start_ms), bisect_left(self.times, end_ms)):
            if self._usage.is_inside(start_ms, self.times[index], end_ms):
                yield self.items[index]

    def iter_backward(self, end_ms: float) -> Iterator[T]:
        """Yield the items up to and including `end_ms`, the latest first."""
        for index in reversed(range(self.count_until(end_ms))):
            yield self.items[index]

    def get_latest(self, end_ms: float) -> T | None:
        """Return the last item up to and including `end_ms`, or None."""
        return next(self.iter_backward(end_ms), None)

    def count_until(self, end_ms: float) -> int:
        """Return the number of items up to and including `end_ms`."""
        return bisect_right(self.times, end_ms)

    def get_next_time(self, start_ms: float) -> float:
        """Return the first time at or after `start_ms`, or infinity."""
        index = bisect_left(self.times, start_ms)
        return self.times[index] if index < len(self.times) else math.inf

    def get_time_after(self, start_ms: float) -> float:
        """Return the first time after `start_ms`, or infinity."""
        index = bisect_right(self.times, start_ms)
        return self.times[index] if index < len(self.times) else math.inf

    def get_time_before(self, end_ms: float) -> float:
        """Return the last time before `end_ms`, or minus infinity."""
        index = bisect_left(self.times, end_ms)
        return self.times[index - 1] if index else -math.inf


def index_times(usage: ToleranceUsage, times: Iterable[float]) -> Timeline[float]:
    """Build a timeline whose items are the `times` themselves."""
    return Timeline(usage, times, lambda time_ms: time_ms)


class Intervals[T]:
    """Items indexed by time span. Long spans are stored separately to keep the binary search effective."""

    def __init__(self, items: Iterable[T], get_span: Callable[[T], Span]) -> None:
        entries = sorted(((get_span(item), item) for item in items), key=lambda entry: entry[0])
        self._long_entries = [(span, item) for span, item in entries if _is_long(span)]
        self._short_entries = [(span, item) for span, item in entries if not _is_long(span)]
        self._start_times = [start_ms for (start_ms, _), _ in self._short_entries]
        self._max_end_times = [*accumulate((end_ms for (_, end_ms), _ in self._short_entries), max)]

    def iter_overlapping(self, start_ms: float, end_ms: float) -> Iterator[T]:
        """Yield the items whose span touches the interval: the long ones, then the others by their start."""
        for (span_start_ms, span_end_ms), item in self._long_entries:
            if span_start_ms <= end_ms and span_end_ms >= start_ms:
                yield item
        first_index = bisect_left(self._max_end_times, start_ms)
        for index in range(first_index, bisect_right(self._start_times, end_ms)):
            (_, span_end_ms), item = self._short_entries[index]
            if span_end_ms >= start_ms:
                yield item

    def has_overlapping(self, start_ms: float, end_ms: float) -> bool:
        """Return whether the span of any item touches the interval."""
        return any(True for _ in self.iter_overlapping(start_ms, end_ms))


def _is_long(span: Span) -> bool:
    start_ms, end_ms = span
    return end_ms > start_ms + _LONG_SPAN_MS


def index_spans(spans: Iterable[Span]) -> Intervals[Span]:
    """Build an index whose items are the `spans` themselves."""
    return Intervals(spans, lambda span: span)


def clip_spans(spans: Iterable[Span], start_ms: float, end_ms: float) -> list[Span]:
    """Limit each of `spans` to the interval from `start_ms` to `end_ms`."""
    return [(max(span_start_ms, start_ms), min(span_end_ms, end_ms)) for span_start_ms, span_end_ms in spans]


def get_end_or_infinity(end_ms: int | None) -> float:
    """Return `end_ms`, or infinity for an operation that never ended."""
    return math.inf if end_ms is None else end_ms


def find_gaps(start_ms: float, end_ms: float, covered: Iterable[Span], min_ms: float = 0) -> Iterator[Span]:
    """Yield the parts of the interval that are longer than `min_ms` and that no span in `covered` covers."""
    if end_ms - start_ms <= min_ms:
        return
    overlapping_spans = sorted(span for span in covered if span[1] >= start_ms and span[0] < end_ms)
    for span_start_ms, span_end_ms in (*overlapping_spans, (end_ms, end_ms)):
        if span_start_ms - start_ms > min_ms:
            yield start_ms, span_start_ms
        start_ms = max(start_ms, span_end_ms)


def format_span(start_ms: float, end_ms: float) -> str:
    """Format an interval for a violation message."""
    return f"from {start_ms:.0f} to {end_ms:.0f} ms"
