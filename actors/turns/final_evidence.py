"""Infers which voice intervals a final transcript describes, for an STT that reports no times.

With a slow STT, a final that arrives after two intervals may describe the first or both. It covers the oldest
uncovered interval, and a later one only on evidence. These functions hold no state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from cueline.messages.turns import UncoveredInterval

MIN_GAP_MS = 200
"""Bursts of voice with a shorter gap are one interval."""
MIN_FINAL_LAG_MS = 300
"""A final cannot describe a burst that began less than this long before it."""
MIN_WORD_MS = 150
MAX_NOISE_MS = 500
MIN_LEFTOVER_MS = 700
"""If a final's words leave this much of their interval unexplained, a second final may follow."""
SECOND_FINAL_WAIT_MS = 2000
JITTER_MS = 500
_SEGMENT_GAP_MS = 1500
"""One segment is not expected to span a gap this long."""
_MIN_SPEECH_MS = 100
_SLOW_WORD_MS = 400
_NEXT_INTERIM_WAIT_MS = 1000
_MAX_INTERIM_LAG_MS = 600
MAX_PROMPT_LAG_MS = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class FinalEvidence:
    """What is known about the audio that one final transcript describes."""

    arrived_at_ms: int
    word_count: int
    digit_count: int
    end_ms: int | None
    """The time of its last word, if the STT reports that."""
    is_exhaustive: bool
    """The STT reports all speech that this final leaves out as another pending segment."""
    reached_ms: int | None
    """A time up to which the segment's interims show that it extends."""
    started_before_ms: int | None
    """A time by which its speech had begun: that of its first interim, or of a later segment's final."""
    last_interim_ms: int | None
    equals_last_interim: bool
    omits_interim_words: bool
    """It is only the start of the segment's last interim, so the STT may finalize the rest later."""
    is_overtaken: bool
    """The final of a later segment arrived first."""
    is_suspected_copy: bool
    """The text equals the previous final, so the STT may have sent that one twice."""

    @property
    def max_speech_ms(self) -> int:
        """The longest that its words take to say."""
        return (self.word_count + self.digit_count) * _SLOW_WORD_MS

    def reaches_end_of(self, interval: UncoveredInterval) -> bool:
        """Return whether the segment's own interims show that it includes the last words of `interval`."""
        if self.last_interim_ms is None or self.reached_ms is None:
            return False
        end_ms = interval.end_ms or self.arrived_at_ms
        return self.reached_ms >= interval.start_ms and self.last_interim_ms >= end_ms - JITTER_MS

    def fits_in(self, intervals: Sequence[UncoveredInterval]) -> bool:
        """Return whether `intervals` are long enough to hold all of its words."""
        capacities = (
            get_word_capacity(get_duration_ms(interval, self.arrived_at_ms)) for interval in intervals
        )
        return self.word_count <= sum(capacities)


def get_word_capacity(duration_ms: int) -> int:
    """Return the most words that `duration_ms` of speech can hold."""
    return duration_ms // MIN_WORD_MS + 1 if duration_ms >= _MIN_SPEECH_MS else 0


def get_duration_ms(interval: UncoveredInterval, now_ms: int) -> int:
    """Frames that arrive in a burst span less time than they hold, so the longer measure counts."""
    span_ms = (interval.end_ms or now_ms) - interval.start_ms
    is_rest_of_burst = interval.is_remainder and interval.assumed_covered_at_ms is None
    return max(span_ms, 0 if is_rest_of_burst else interval.voiced_ms)


def is_skipped_correction(interval: UncoveredInterval, following: UncoveredInterval) -> bool:
    """Return whether a final for `following` would leave out `interval`, which may correct the open turn."""
    is_separate = following.start_ms - (interval.end_ms or 0) >= _SEGMENT_GAP_MS
    return is_separate and interval.extends_turn and interval.assumed_covered_at_ms is None


def count_covered_intervals(final: FinalEvidence, intervals: Sequence[UncoveredInterval]) -> int:
    """Return how many of the oldest `intervals` the final certainly describes."""
    for count in range(len(intervals), 1, -1):
        earlier = intervals[: count - 1]
        next_word_ms = (earlier[-1].end_ms or 0) + MIN_GAP_MS
        is_reached = final.reached_ms is not None and final.reached_ms > next_word_ms
        if is_reached or not final.fits_in(earlier):
            return count
    if final.started_before_ms is not None:
        return 1 if intervals[0].start_ms < final.started_before_ms else 0
    return 0 if final.is_suspected_copy else 1


def assume_later_intervals_covered(
    final: FinalEvidence,
    intervals: Sequence[UncoveredInterval],
    covered_count: int,
    *,
    burst_start_ms: int,
    timeout_ms: int,
) -> list[UncoveredInterval]:
    """Return `intervals`, with `assumed_covered_at_ms` set on each later one that the final may
    describe too.
    """
    updated = list(intervals)
    now_ms = final.arrived_at_ms
    if len(intervals) <= covered_count:
        return updated
    is_plausible = final.is_suspected_copy or _may_describe_last_interval(final, intervals)
    first_interim_due_ms = min(intervals[0].start_ms + MAX_PROMPT_LAG_MS, intervals[0].end_ms or now_ms)
    has_prompt_interims = (final.started_before_ms or now_ms) <= first_interim_due_ms
    interim_ms = final.last_interim_ms or 0
    # If the final was credited only to intervals that may have had one already, the next interval
    # may be its own.
    may_be_shifted = all(interval.assumed_covered_at_ms is not None for interval in intervals[:covered_count])
    for index in range(covered_count, len(intervals)):
        interval = intervals[index]
        previous = updated[index - 1] if index else None
        if final.equals_last_interim and interval.start_ms >= (interim_ms or now_ms):
            break  # the text was complete before this interval began
        if previous and is_skipped_correction(previous, interval):
            continue  # one segment cannot hold both, so each needs its own final
        if interval.end_ms is None:
            if now_ms - burst_start_ms < MIN_FINAL_LAG_MS:
                continue
            interval = replace(interval, final_at_ms=now_ms)  # the assumption holds only if it ends about now
        end_ms = interval.end_ms or now_ms
        previous_end_ms = (previous.end_ms or 0) if previous else interval.start_ms
        assumed_at_ms = end_ms + timeout_ms
        if interim_ms >= max(previous_end_ms + _MAX_INTERIM_LAG_MS, interval.start_ms + MIN_FINAL_LAG_MS):
            if _omits_correction(final, intervals[: index + 1]):
                break
            if has_prompt_interims:
                own_interim_due_ms = interim_ms + end_ms - previous_end_ms + JITTER_MS
                assumed_at_ms = min(own_interim_due_ms, assumed_at_ms)
            updated[index] = replace(interval, assumed_covered_at_ms=assumed_at_ms, is_explained=True)
        elif is_plausible or (may_be_shifted and covered_count and interval.assumed_covered_at_ms is None):
            follows_explained = previous is not None and (previous.is_remainder or previous.is_explained)
            is_explained = (
                final.is_suspected_copy or follows_explained or (may_be_shifted and covered_count > 0)
            )
            may_be_shifted = False
            follows_speech = previous is not None and get_duration_ms(previous, now_ms) > MAX_NOISE_MS
            updated[index] = replace(
                interval,
                assumed_covered_at_ms=assumed_at_ms,
                is_explained=is_explained,
                assumes_merging=follows_speech
                and not is_explained
                and interval.assumed_covered_at_ms is None,
            )
    return updated


def find_leftover(
    final: FinalEvidence, interval: UncoveredInterval, timeout_ms: int
) -> UncoveredInterval | None:
    """Return the part of `interval`, which has ended, for which a second final may follow, or None."""
    now_ms = final.arrived_at_ms
    end_ms = interval.end_ms or now_ms
    duration_ms = get_duration_ms(interval, now_ms)
    leftover_ms = duration_ms - final.max_speech_ms
    is_sparse = (
        leftover_ms >= max(MIN_LEFTOVER_MS, duration_ms // 3) and interval.assumed_covered_at_ms is None
    )
    remainder = replace(interval, is_remainder=True, final_at_ms=now_ms, assumes_merging=False)
    if is_sparse or final.omits_interim_words:
        has_complete_interim = (final.last_interim_ms or 0) >= end_ms and not final.omits_interim_words
        wait_ms = min(timeout_ms, max(SECOND_FINAL_WAIT_MS, leftover_ms + JITTER_MS))
        return replace(
            remainder,
            start_ms=min(interval.start_ms + final.max_speech_ms, end_ms),
            voiced_ms=max(0, leftover_ms),
            assumed_covered_at_ms=now_ms + (_NEXT_INTERIM_WAIT_MS if has_complete_interim else wait_ms),
            is_explained=has_complete_interim,
        )
    if final.equals_last_interim and final.last_interim_ms and end_ms - final.last_interim_ms >= MIN_GAP_MS:
        # The text was complete before the interval ended. A muted transport can hide a pause in an interval.
        return replace(
            remainder, start_ms=end_ms, voiced_ms=0, assumed_covered_at_ms=now_ms + SECOND_FINAL_WAIT_MS
        )
    if now_ms - end_ms > MAX_PROMPT_LAG_MS:
        # So late a final may be for earlier words, and then the next transcript is close behind it.
        return replace(remainder, start_ms=end_ms, voiced_ms=0, assumed_covered_at_ms=now_ms + JITTER_MS)
    return None


def _omits_correction(final: FinalEvidence, intervals: Sequence[UncoveredInterval]) -> bool:
    """Return whether the final has far too few words for those of `intervals` that follow an unanswered
    turn.
    """
    corrections = [
        interval for interval in intervals if interval.extends_turn and interval.assumed_covered_at_ms is None
    ]
    speech_ms = sum(get_duration_ms(interval, final.arrived_at_ms) for interval in corrections)
    return len(corrections) > 1 and speech_ms - final.max_speech_ms >= MIN_LEFTOVER_MS


def _may_describe_last_interval(final: FinalEvidence, intervals: Sequence[UncoveredInterval]) -> bool:
    """Return whether the final has enough words for the last interval and for the speech just before it."""
    now_ms = final.arrived_at_ms
    last = intervals[-1]
    is_prompt = now_ms - (last.end_ms or now_ms) <= MAX_PROMPT_LAG_MS
    speech_ms = get_duration_ms(last, now_ms)
    for interval, following in reversed([*pairwise(intervals)]):
        if is_prompt and following.start_ms - (interval.end_ms or 0) >= _SEGMENT_GAP_MS:
            break
        duration_ms = get_duration_ms(interval, now_ms)
        if interval.assumed_covered_at_ms is None and (interval.extends_turn or duration_ms > MAX_NOISE_MS):
            speech_ms += duration_ms
    return speech_ms <= final.max_speech_ms + MAX_NOISE_MS // 2
