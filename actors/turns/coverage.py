"""Tracks which intervals of the caller's voice no final transcript has covered yet."""

from collections import deque
from itertools import pairwise

from msgspec.structs import replace

from cueline.actors.turns.final_evidence import (
    JITTER_MS,
    MAX_NOISE_MS,
    MAX_PROMPT_LAG_MS,
    MIN_FINAL_LAG_MS,
    MIN_GAP_MS,
    MIN_LEFTOVER_MS,
    MIN_WORD_MS,
    SECOND_FINAL_WAIT_MS,
    FinalEvidence,
    assume_later_intervals_covered,
    count_covered_intervals,
    find_leftover,
    get_duration_ms,
    is_skipped_correction,
)
from cueline.messages.turns import CoverageSnapshot, UncoveredInterval

_VAD_HANGOVER_MS = 200
"""Voice that stops this soon after a final holds no further word."""
_MAX_MERGED_GAP_MS = MIN_GAP_MS - 40
"""The VAD may round each end of a gap by one frame."""
_LAG_SAMPLE_COUNT = 4
_MAX_OVERDUE_INTERVALS = 8
_BACKLOG_INTERVAL_MS = 100
_SLOW_STT_PERIOD_MS = 30_000
"""How long an STT counts as slow after one late final."""


class TranscriptCoverage:
    """The intervals that await a final, oldest first."""

    def __init__(self) -> None:
        self.intervals: list[UncoveredInterval] = []
        self.overdue_intervals: list[UncoveredInterval] = []
        """The latest intervals that have had no final in time, since the caller's last turn began."""
        self._abandoned_intervals: list[UncoveredInterval] = []
        """Older intervals with no final, which hold no write but may still receive a late one."""
        self.waiting_since_ms = 0
        """When the current unbroken wait for a final began."""
        self.slow_final_due_ms = 0
        """Until then, a slow STT may send a further final for an interval that counts as covered."""
        self.has_seen_voice = False
        self.has_seen_interim = False
        self._is_turn_unanswered = False
        self._is_correction_lost = False
        self._burst_start_ms = 0
        self.restored_at_ms: int | None = None
        self._turn_start_ms = 0
        self._skipped_final_due_ms = 0
        """Until then, an empty final may be for an interval that another final was credited with."""
        self._final_lags_ms: deque[int] = deque(maxlen=_LAG_SAMPLE_COUNT)
        self._noise_count = 0
        self._stt_slow_until_ms = 0
        self._stt_merges_intervals = False

    # Voice activity and turns

    def start_voice(self, start_ms: int) -> None:
        """Begin an interval, or reopen the last one if the gap is shorter than `MIN_GAP_MS`."""
        if start_ms != self.restored_at_ms:  # otherwise the burst began before a crash
            self._burst_start_ms = start_ms
        last = self.intervals[-1] if self.intervals else None
        is_close = last is not None and (last.end_ms is None or start_ms - last.end_ms < _MAX_MERGED_GAP_MS)
        if last and is_close and (last.assumed_covered_at_ms is None or start_ms == self.restored_at_ms):
            self.intervals[-1] = replace(last, end_ms=None)
            return
        if last is None:
            self.waiting_since_ms = start_ms
        self.intervals.append(UncoveredInterval(start_ms, extends_turn=self._is_turn_unanswered))

    def sustain_voice(self) -> None:
        """Record that the current interval is long enough to be a word."""
        self.has_seen_voice = True
        if self.intervals:
            self.intervals[-1] = replace(self.intervals[-1], is_sustained=True)

    def stop_voice(self, end_ms: int, voiced_ms: int) -> None:
        """End the current interval, and keep it only if it may still need a final."""
        if not self.intervals or self.intervals[-1].end_ms is not None:
            return
        interval = self.intervals.pop()
        interval = replace(interval, end_ms=end_ms, voiced_ms=interval.voiced_ms + voiced_ms)
        if not interval.is_sustained:
            return
        if interval.typed_at_ms is not None and end_ms - interval.typed_at_ms <= _VAD_HANGOVER_MS:
            self._abandon_intervals([interval])
        elif interval.final_at_ms is None or end_ms - interval.final_at_ms > _VAD_HANGOVER_MS:
            self.intervals.append(replace(interval, assumed_covered_at_ms=None, assumes_merging=False))
        elif interval.assumed_covered_at_ms is not None:
            self.intervals.append(interval)
        elif end_ms - interval.start_ms >= MIN_LEFTOVER_MS:
            self.intervals.append(replace(interval, assumed_covered_at_ms=end_ms + SECOND_FINAL_WAIT_MS))
        else:
            self._count_noise([interval])

    def start_turn(self, now_ms: int) -> None:
        """A new turn replaces overdue intervals, unless one may have corrected a turn that had no answer."""
        self._is_turn_unanswered = True
        self._turn_start_ms = now_ms
        if not self._is_correction_lost:
            self._abandon_intervals(self.overdue_intervals)
            self.overdue_intervals = []

    def record_agent_speech(self) -> None:
        """Record that the agent has answered, so no earlier interval can still correct the turn."""
        self._is_turn_unanswered = False
        self._is_correction_lost = False
        self.intervals = [replace(interval, extends_turn=False) for interval in self.intervals]
        self.overdue_intervals = [
            replace(interval, extends_turn=False) for interval in self.overdue_intervals
        ]

    def record_typed_input(self, now_ms: int) -> None:
        """Typed text or keys replace the earlier intervals, which are often those of the keyboard."""
        self._abandon_intervals(
            [
                *self.overdue_intervals,
                *(interval for interval in self.intervals if interval.end_ms is not None),
            ]
        )
        self.overdue_intervals = []
        self.intervals = [
            replace(interval, typed_at_ms=now_ms) for interval in self.intervals if interval.end_ms is None
        ]

    # Transcripts

    def record_text(self) -> None:
        """A transcript with words has arrived, so no uncovered interval is reported as noise."""
        if not all(interval.is_classified for interval in self.intervals):
            self.intervals = [replace(interval, is_classified=True) for interval in self.intervals]

    def get_uncovered_ms(self, now_ms: int, *, includes_leftovers: bool, includes_explained: bool) -> int:
        """Return the duration of the audio that has had no final.

        A leftover is the part of an interval that its final had too few words for. An explained interval
        is one that the last final very likely described.
        """
        total_ms = 0
        for interval in (*self._abandoned_intervals, *self.overdue_intervals, *self.intervals):
            if (
                interval.is_explained
                and interval.assumed_covered_at_ms is not None
                and not includes_explained
            ):
                continue
            duration_ms = get_duration_ms(interval, now_ms)
            after_final_ms = (interval.end_ms or now_ms) - (interval.final_at_ms or 0)
            hangover_ms = JITTER_MS if interval.end_ms is None else _VAD_HANGOVER_MS
            is_leftover = interval.is_remainder and after_final_ms <= hangover_ms
            if not is_leftover or (includes_leftovers and duration_ms > _VAD_HANGOVER_MS):
                total_ms += duration_ms
        return total_ms

    def has_audio_for(self, word_count: int, now_ms: int) -> bool:
        """Return whether the intervals that await a final are long enough for `word_count` words."""
        return (
            sum(get_duration_ms(interval, now_ms) for interval in self.intervals) >= word_count * MIN_WORD_MS
        )

    def record_final(self, evidence: FinalEvidence, timeout_ms: int) -> None:
        """Mark the intervals that a final describes. `timeout_ms` is the wait for an interval's final."""
        intervals_before = list(self.intervals)
        self._credit_final(evidence, timeout_ms)
        if intervals_before and evidence.end_ms is None and not evidence.is_exhaustive:
            self._guard_against_slow_stt(evidence, intervals_before, timeout_ms)

    def _guard_against_slow_stt(
        self, evidence: FinalEvidence, intervals_before: list[UncoveredInterval], timeout_ms: int
    ) -> None:
        """Keep waiting for the latest interval, unless the segment's interims tie this final to it.

        A slow STT has several finals in flight. One that seems to cover the latest interval may describe
        earlier speech, even speech that the VAD missed.
        """
        now_ms = evidence.arrived_at_ms
        latest = intervals_before[-1]
        lag_ms = now_ms - min(latest.end_ms or now_ms, evidence.last_interim_ms or now_ms)
        if self.intervals and len(self.intervals) < len(intervals_before) and evidence.word_count:
            # It was credited to an earlier interval, so its lag counts from there.
            credited_interval = intervals_before[-len(self.intervals) - 1]
            if self.intervals[-1] is latest:
                lag_ms = max(lag_ms, now_ms - (credited_interval.end_ms or now_ms))
        describes_missed_speech = evidence.last_interim_ms is None and not evidence.fits_in(intervals_before)
        if lag_ms > MAX_PROMPT_LAG_MS or evidence.is_overtaken or describes_missed_speech:
            self._stt_slow_until_ms = now_ms + _SLOW_STT_PERIOD_MS
        if evidence.reaches_end_of(latest):
            self.slow_final_due_ms = 0
        elif now_ms < self._stt_slow_until_ms:
            self.slow_final_due_ms = (latest.end_ms or now_ms) + timeout_ms
        elif latest.end_ms is None and evidence.last_interim_ms is None and evidence.word_count:
            # An STT closes a segment after a silence, so a final during the voice is for earlier speech.
            self.slow_final_due_ms = now_ms + SECOND_FINAL_WAIT_MS

    def _credit_final(self, evidence: FinalEvidence, timeout_ms: int) -> None:
        now_ms = evidence.arrived_at_ms
        is_backlog = now_ms - self.waiting_since_ms <= _BACKLOG_INTERVAL_MS
        self.waiting_since_ms = now_ms
        end_ms = evidence.end_ms
        if not evidence.is_suspected_copy:
            # With a further final for the current intervals, the previous one was for the overdue interval.
            self.overdue_intervals = [
                interval for interval in self.overdue_intervals if not interval.has_shared_final
            ]
        if self._is_for_earlier_interval(evidence, is_backlog=is_backlog):
            self._credit_earlier_interval(evidence, timeout_ms)
            return
        if evidence.word_count and not evidence.is_suspected_copy:
            # Finals come in order, so no earlier interval will get one of its own.
            earlier_intervals = (*self._abandoned_intervals, *self.overdue_intervals)
            self._stt_merges_intervals |= any(interval.assumes_merging for interval in earlier_intervals)
            self._abandoned_intervals = []
            self.overdue_intervals = [
                interval
                for interval in self.overdue_intervals
                if interval.extends_turn or interval.start_ms >= self._turn_start_ms
            ]
        if not self.intervals:
            return
        if evidence.is_exhaustive:
            self._cover_oldest_intervals(
                sum(interval.end_ms is not None for interval in self.intervals) or 1, now_ms
            )
        elif end_ms is not None and end_ms > self.intervals[0].start_ms:
            self._apply_timed_final(end_ms)
        elif end_ms is not None and (evidence.is_suspected_copy or not evidence.word_count):
            return  # it describes audio from before every uncovered interval
        elif evidence.word_count:
            self._apply_untimed_final(evidence, now_ms, timeout_ms)
        elif self.intervals[0].start_ms < (evidence.started_before_ms or now_ms):
            self._apply_empty_final(now_ms, timeout_ms)

    def expire_intervals(self, now_ms: int, *, noise_after_ms: int, timeout_ms: int) -> int | None:
        """Classify and time out the intervals that ended long enough ago. Return when to do so next."""
        if not self.intervals:
            return None
        remaining: list[UncoveredInterval] = []
        deadlines_ms: list[int] = []
        for interval in self.intervals:
            if interval.end_ms is None:
                remaining.append(interval)
                continue
            expires_at_ms = interval.assumed_covered_at_ms or interval.end_ms + timeout_ms
            noise_at_ms = min(interval.end_ms + noise_after_ms, expires_at_ms)
            is_classified = interval.is_classified or now_ms >= noise_at_ms
            if is_classified:
                self._count_noise([interval])
            if now_ms < expires_at_ms:
                remaining.append(replace(interval, is_classified=is_classified))
                deadlines_ms.append(expires_at_ms if is_classified else noise_at_ms)
            elif interval.assumed_covered_at_ms is None or (
                interval.assumes_merging and not self._stt_merges_intervals
            ):
                self._mark_overdue(replace(interval, assumed_covered_at_ms=None))
        self.intervals = remaining
        return min(deadlines_ms, default=None)

    def take_noise_count(self) -> int:
        """Return how many intervals were classified as noise since the last call."""
        noise_count = self._noise_count
        self._noise_count = 0
        return noise_count

    def take_snapshot(self) -> CoverageSnapshot:
        """Return the state that must survive a crash."""
        return CoverageSnapshot(
            intervals=tuple(self.intervals),
            overdue_intervals=tuple(self.overdue_intervals),
            abandoned_intervals=tuple(self._abandoned_intervals),
            slow_final_due_ms=self.slow_final_due_ms,
            stt_slow_until_ms=self._stt_slow_until_ms,
            stt_merges_intervals=self._stt_merges_intervals,
        )

    def restore_snapshot(self, snapshot: CoverageSnapshot, now_ms: int) -> None:
        """An interval that was in progress ends at `now_ms`. If the voice goes on, `start_voice`
        reopens it.
        """
        self.intervals = [_end_at_restart(interval, now_ms) for interval in snapshot.intervals]
        self.overdue_intervals = list(snapshot.overdue_intervals)
        self._abandoned_intervals = list(snapshot.abandoned_intervals)
        self.slow_final_due_ms = snapshot.slow_final_due_ms
        self._stt_slow_until_ms = snapshot.stt_slow_until_ms
        self._stt_merges_intervals = snapshot.stt_merges_intervals
        # After a second crash at the same time, the first restart has already ended the interval.
        if snapshot.intervals and snapshot.intervals[-1].end_ms in (None, now_ms):
            self._burst_start_ms = snapshot.intervals[-1].start_ms
            self.restored_at_ms = now_ms
        self.waiting_since_ms = now_ms

    def _count_noise(self, intervals: list[UncoveredInterval]) -> None:
        self._noise_count += sum(not interval.is_classified for interval in intervals)

    def _abandon_intervals(self, intervals: list[UncoveredInterval]) -> None:
        self._count_noise(intervals)
        unexplained = (
            replace(interval, extends_turn=False)
            for interval in intervals
            if not (interval.is_explained or interval.is_remainder)
        )
        self._abandoned_intervals = [*self._abandoned_intervals, *unexplained][-_MAX_OVERDUE_INTERVALS:]

    def _is_for_earlier_interval(self, evidence: FinalEvidence, *, is_backlog: bool) -> bool:
        """Return whether the final may describe an interval that is overdue or abandoned."""
        earlier = (*self._abandoned_intervals, *self.overdue_intervals)
        if not earlier:
            return False
        if not evidence.word_count:  # some STTs send empty finals throughout a silence
            return is_backlog or (not self.intervals and not self.overdue_intervals)
        if not self.intervals:
            return True
        if is_backlog and all(interval.is_remainder and interval.end_ms for interval in self.intervals):
            return True  # the previous final of the backlog was credited to too late an interval
        if evidence.is_exhaustive or evidence.is_suspected_copy:
            return False
        position_ms = evidence.started_before_ms if evidence.end_ms is None else evidence.end_ms
        if position_ms is not None:
            return position_ms <= self.intervals[0].start_ms
        return evidence.fits_in(earlier)

    def _credit_earlier_interval(self, evidence: FinalEvidence, timeout_ms: int) -> None:
        """The final may describe an overdue or abandoned interval, or else the oldest current one."""
        earlier_intervals = self._abandoned_intervals or self.overdue_intervals
        described_interval = earlier_intervals[0]
        intervals_before = self.intervals
        if evidence.end_ms is None and evidence.word_count:
            self.intervals = assume_later_intervals_covered(
                evidence,
                [replace(described_interval, assumed_covered_at_ms=evidence.arrived_at_ms), *self.intervals],
                1,
                burst_start_ms=self._burst_start_ms,
                timeout_ms=timeout_ms,
            )[1:]
        # One final cannot both resolve an overdue interval and stand for a current one.
        is_shared = self.intervals != intervals_before and not intervals_before[-1].is_remainder
        if earlier_intervals is self._abandoned_intervals or not is_shared:
            earlier_intervals.pop(0)
        else:
            earlier_intervals[0] = replace(described_interval, has_shared_final=True)

    def _apply_timed_final(self, end_ms: int) -> None:
        count = sum(interval.start_ms < end_ms for interval in self.intervals)
        self._check_skipped_intervals(count)
        last = self.intervals[count - 1]
        covered_until_ms = end_ms + _VAD_HANGOVER_MS  # word times are less exact than the VAD's
        remainder = replace(
            last,
            start_ms=covered_until_ms,
            is_remainder=True,
            final_at_ms=covered_until_ms,
            voiced_ms=0,
            assumed_covered_at_ms=None,
        )
        is_partial = last.end_ms is None or last.end_ms - covered_until_ms > _VAD_HANGOVER_MS
        self._count_noise(self.intervals[: count - 1 if is_partial else count])
        self.intervals[:count] = [remainder] if is_partial else []

    def _apply_untimed_final(self, evidence: FinalEvidence, now_ms: int, timeout_ms: int) -> None:
        count = count_covered_intervals(evidence, self.intervals)
        self.intervals = assume_later_intervals_covered(
            evidence, self.intervals, count, burst_start_ms=self._burst_start_ms, timeout_ms=timeout_ms
        )
        if not count:
            return
        self._check_skipped_intervals(count)
        if count > 1:
            self._skipped_final_due_ms = now_ms + timeout_ms
        last = self.intervals[count - 1]
        self._cover_oldest_intervals(count, now_ms)
        if last.end_ms is None:
            remainder = self.intervals[-1]
            explained_until_ms = last.start_ms + evidence.max_speech_ms
            if evidence.equals_last_interim and evidence.last_interim_ms:  # its text was complete by then
                explained_until_ms = min(explained_until_ms, evidence.last_interim_ms)
            self.intervals[-1] = replace(remainder, start_ms=min(remainder.start_ms, explained_until_ms))
            return
        self._final_lags_ms.append(now_ms - last.end_ms)
        if not self.intervals and (leftover := find_leftover(evidence, last, timeout_ms)):
            self.intervals.append(leftover)

    def _apply_empty_final(self, now_ms: int, timeout_ms: int) -> None:
        """One that comes sooner than this STT's finals do may describe the silence before the interval."""
        indexes = (
            index for index, interval in enumerate(self.intervals) if interval.assumed_covered_at_ms is None
        )
        index = next(indexes, 0)
        earlier = self.intervals[:index]
        self.intervals = self.intervals[index:]
        interval = replace(self.intervals[0], assumes_merging=False)
        usual_lag_ms = max(self._final_lags_ms, default=0)
        if interval.end_ms is not None:
            self._final_lags_ms.append(now_ms - interval.end_ms)
        # With no interims to rule speech out, the empty final may be for an interval that the VAD missed.
        may_be_speech = not self.has_seen_interim and get_duration_ms(interval, now_ms) > MAX_NOISE_MS
        if may_be_speech or now_ms < self._skipped_final_due_ms:
            due_at_ms = (interval.end_ms or now_ms) + timeout_ms
            final_at_ms = now_ms if interval.end_ms is None else interval.final_at_ms
            self.intervals[0] = replace(interval, assumed_covered_at_ms=due_at_ms, final_at_ms=final_at_ms)
        elif interval.end_ms is not None and now_ms + JITTER_MS < interval.end_ms + usual_lag_ms:
            due_at_ms = interval.end_ms + min(usual_lag_ms + JITTER_MS, SECOND_FINAL_WAIT_MS)
            self.intervals[0] = replace(interval, assumed_covered_at_ms=due_at_ms)
        else:
            self._cover_oldest_intervals(1, now_ms)
        self.intervals[:0] = earlier

    def _check_skipped_intervals(self, covered_count: int) -> None:
        """An interval long before the one that a final describes has had no transcript of its own."""
        for interval, following in pairwise(self.intervals[:covered_count]):
            if is_skipped_correction(interval, following):
                self._mark_overdue(interval)

    def _mark_overdue(self, interval: UncoveredInterval) -> None:
        self.overdue_intervals.append(replace(interval, is_classified=True))
        del self.overdue_intervals[:-_MAX_OVERDUE_INTERVALS]
        self._is_correction_lost |= interval.extends_turn

    def _cover_oldest_intervals(self, count: int, now_ms: int) -> None:
        """Remove the oldest `count` intervals. Of one in progress, the part that is too recent remains."""
        covered = self.intervals[:count]
        self.intervals = self.intervals[count:]
        for interval in covered:
            if interval.end_ms is not None:
                self._count_noise([interval])
                continue
            remainder = replace(interval, voiced_ms=0, assumed_covered_at_ms=None, assumes_merging=False)
            if now_ms - self._burst_start_ms < MIN_FINAL_LAG_MS:
                self.intervals.append(replace(remainder, start_ms=self._burst_start_ms, final_at_ms=None))
            else:
                self.intervals.append(
                    replace(remainder, start_ms=now_ms, is_remainder=True, final_at_ms=now_ms)
                )


def _end_at_restart(interval: UncoveredInterval, now_ms: int) -> UncoveredInterval:
    if interval.end_ms is not None:
        return interval
    is_probably_hangover = interval.is_remainder and now_ms - interval.start_ms <= JITTER_MS
    assumed_at_ms = now_ms + SECOND_FINAL_WAIT_MS if is_probably_hangover else None
    if interval.final_at_ms is not None and now_ms - interval.final_at_ms <= JITTER_MS:
        assumed_at_ms = interval.assumed_covered_at_ms or assumed_at_ms
    return replace(interval, end_ms=now_ms, is_sustained=True, assumed_covered_at_ms=assumed_at_ms)
