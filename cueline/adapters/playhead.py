"""Tracks a remote client's playout position from the marks that it acknowledges."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_MARK_TIMEOUT_MS = 1000
# The end of a chunk counts as unplayed until its mark is acknowledged.
_UNACKNOWLEDGED_TAIL_MS = 20


class _PendingChunk(NamedTuple):
    mark_name: str
    duration_ms: float


class Playhead:
    """Estimates how much of the sent audio the client has not yet played.

    A mark is sent after each chunk. Within a chunk, the position advances with the clock. It passes the end
    of the chunk only when the mark is acknowledged, or is `_MARK_TIMEOUT_MS` overdue.
    """

    def __init__(self, get_time_ms: Callable[[], int]) -> None:
        self._get_time_ms = get_time_ms
        self._pending_chunks: deque[_PendingChunk] = deque()
        self._current_chunk_start_ms = 0.0
        self._mark_count = 0

    def add_chunk(self, duration_ms: float) -> str:
        """Record a sent chunk, and return the name of the mark to send after it."""
        self._expire_overdue_marks()
        if not self._pending_chunks:
            self._current_chunk_start_ms = self._get_time_ms()
        self._mark_count += 1
        mark_name = str(self._mark_count)
        self._pending_chunks.append(_PendingChunk(mark_name, duration_ms))
        return mark_name

    def acknowledge_mark(self, mark_name: str) -> None:
        """Advance the position to `mark_name`. Marks that were sent before a `clear` are ignored."""
        if all(chunk.mark_name != mark_name for chunk in self._pending_chunks):
            return
        while self._pending_chunks[0].mark_name != mark_name:
            self._pending_chunks.popleft()
        self._pending_chunks.popleft()
        self._current_chunk_start_ms = self._get_time_ms()

    def clear(self) -> None:
        """Discard all pending chunks."""
        self._pending_chunks.clear()

    def get_unplayed_ms(self) -> float:
        """Return the duration of the audio that has been sent and not yet played."""
        self._expire_overdue_marks()
        if not self._pending_chunks:
            return 0
        elapsed_ms = self._get_time_ms() - self._current_chunk_start_ms
        max_played_ms = max(0, self._pending_chunks[0].duration_ms - _UNACKNOWLEDGED_TAIL_MS)
        pending_ms = sum(chunk.duration_ms for chunk in self._pending_chunks)
        return pending_ms - min(elapsed_ms, max_played_ms)

    def _expire_overdue_marks(self) -> None:
        while self._pending_chunks:
            chunk_end_ms = self._current_chunk_start_ms + self._pending_chunks[0].duration_ms
            if self._get_time_ms() < chunk_end_ms + _MARK_TIMEOUT_MS:
                return
            self._pending_chunks.popleft()
            self._current_chunk_start_ms = chunk_end_ms
