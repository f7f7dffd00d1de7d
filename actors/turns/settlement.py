"""Decides whether the caller's input is settled: every word is final, and no interval awaits a transcript."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cueline.actors.text import contains_phrase, has_words, normalize_words
from cueline.actors.turns.coverage import TranscriptCoverage
from cueline.actors.turns.final_evidence import MAX_NOISE_MS, MIN_WORD_MS, FinalEvidence, get_word_capacity
from cueline.actors.turns.restatement import (
    MIN_DISTINCT_PHRASE_WORDS,
    TYPICAL_WORD_MS,
    Restatement,
    find_restatement,
    is_concatenation,
)
from cueline.actors.turns.segment_matching import find_matching_index
from cueline.actors.turns.segments import SegmentTracker
from cueline.actors.turns.turn import TranscriptSegment, Turn
from cueline.messages.audio import Transcript
from cueline.messages.session import InputStatus
from cueline.messages.settings import Settings
from cueline.messages.turns import TranscriptSnapshot, UncoveredInterval

MAX_TRANSCRIPT_WAIT_MS = 30_000
"""The limit on a wait after a report of a pending segment, or through a run of untranscribed intervals."""
_MAX_STALLED_INTERIM_MS = 8000
"""How long a reply waits for a segment whose voice goes on without a new transcript."""
_BACKLOG_INTERVAL_MS = 20
_RECENT_FINAL_COUNT = 8


class SettlementState(NamedTuple):
    """The result of `Settlement.evaluate_input`."""

    status: InputStatus
    replies_allowed_at_ms: int
    next_change_ms: int | None


class Settlement:
    """Matches finals with intervals, and removes the text that an STT sends twice."""

    def __init__(self, segments: SegmentTracker) -> None:
        self._segments = segments
        self.coverage = TranscriptCoverage()
        self._interim_lag_ms: int | None = None
        self.recent_finals: tuple[str, ...] = ()
        self.final_times_ms: tuple[int, ...] = ()
        self._has_agent_spoken_since_final = False

    def is_stt_busy(self, now_ms: int) -> bool:
        """Return whether the STT has recently reported a numbered segment as pending, with no final yet."""
        pending = (segment for segment in self._segments.get_unfinished() if segment.reports_pending)
        return any(now_ms < segment.active_at_ms + MAX_TRANSCRIPT_WAIT_MS for segment in pending)

    def record_interim(self, segment: TranscriptSegment, now_ms: int) -> None:
        """Estimate how far `segment` extends, from the time of this interim and the STT's lag."""
        intervals = [
            interval
            for interval in self.coverage.intervals
            if not (interval.is_remainder and interval.end_ms)
        ] or self.coverage.intervals
        if segment.last_interim_ms is not None and now_ms - segment.last_interim_ms < _BACKLOG_INTERVAL_MS:
            segment.has_interim_backlog = True
        segment.first_interim_ms = segment.first_interim_ms or now_ms
        segment.last_interim_ms = now_ms
        self.coverage.has_seen_interim = True
        if segment.interim_lag_ms is None:
            if not intervals:
                return
            segment.interim_lag_ms = now_ms - intervals[0].start_ms
            if len(intervals) == 1:
                self._interim_lag_ms = segment.interim_lag_ms
            elif self._interim_lag_ms is not None and _may_follow_noise(intervals, now_ms):
                segment.interim_lag_ms = max(
                    now_ms - intervals[-1].start_ms, min(segment.interim_lag_ms, self._interim_lag_ms)
                )
        segment.reached_ms = now_ms - segment.interim_lag_ms

    def record_agent_speech(self) -> None:
        """Record that the agent has begun to say something other than a filler."""
        self._has_agent_spoken_since_final = True
        self.coverage.record_agent_speech()

    def restore_snapshot(self, snapshot: TranscriptSnapshot, now_ms: int) -> None:
        """Continue from `snapshot` after a crash."""
        self.coverage.restore_snapshot(snapshot.coverage, now_ms)
        self.recent_finals = snapshot.recent_finals
        self.final_times_ms = snapshot.final_times_ms

    def take_final(
        self, segment: TranscriptSegment, final: Transcript, settings: Settings, now_ms: int
    ) -> tuple[str, Transcript]:
        """Record what `final` covers. Return the words that repeat earlier finals, and it without them."""
        interims = tuple(other.text for other in self._segments.get_unfinished() if other is not segment)
        fresh_count = len(self._get_fresh_finals(settings, now_ms))
        restatement = find_restatement(final.text, self.recent_finals, fresh_count, interims)
        is_copy = restatement is not None and not restatement.new_text
        if segment.is_final:
            old_words = normalize_words(segment.text)
            new_words = normalize_words(final.text)
            earlier_texts = self.recent_finals + interims
            is_cumulative = contains_phrase(new_words, old_words) and is_concatenation(
                new_words, earlier_texts
            )
            is_copy = bool(old_words) and (new_words == old_words or is_cumulative)
            return (final.text.strip(), replace(final, text="")) if is_copy else ("", final)
        repeated_text = ""
        if restatement and self._is_resent(segment, restatement, settings, now_ms):
            repeated_text = restatement.repeated_text
            if is_copy:
                return repeated_text, replace(final, text="")
        new_text = restatement.new_text if restatement and repeated_text else final.text
        words = normalize_words(new_text) if has_words(new_text) else ()
        interim_words = normalize_words(segment.text)
        omits_interim_words = 0 < len(words) < len(interim_words) and interim_words[: len(words)] == words
        owns_interims = (
            segment.stt_segment is not None
            or find_matching_index([segment.text], new_text) is not None
            or len(self.coverage.intervals) < 2
        )
        has_timed_interims = owns_interims and not (omits_interim_words or segment.has_interim_backlog)
        first_word_ms = (
            segment.first_interim_ms - MIN_WORD_MS
            if has_timed_interims and segment.first_interim_ms
            else None
        )
        is_adjacent_copy = is_copy and self._ends_with_last_final(final.text)
        overtaken_ms = self._segments.get_overtaken_ms(segment)
        evidence = FinalEvidence(
            arrived_at_ms=now_ms,
            word_count=len(words),
            digit_count=sum(map(str.isdigit, final.text)),
            end_ms=None if final.lag_ms is None else now_ms - final.lag_ms,
            is_exhaustive=segment.reports_pending,
            reached_ms=segment.reached_ms if has_timed_interims else None,
            last_interim_ms=segment.last_interim_ms if has_timed_interims else None,
            started_before_ms=overtaken_ms or first_word_ms,
            is_overtaken=overtaken_ms is not None,
            equals_last_interim=has_timed_interims and words == interim_words,
            omits_interim_words=omits_interim_words,
            is_suspected_copy=is_adjacent_copy and not (segment.text or self._has_agent_spoken_since_final),
        )
        if has_words(new_text):
            self.coverage.record_text()
            self.recent_finals = (*self.recent_finals, new_text)[-_RECENT_FINAL_COUNT:]
            self.final_times_ms = (*self.final_times_ms, now_ms)[-_RECENT_FINAL_COUNT:]
            self._has_agent_spoken_since_final = False
        self.coverage.record_final(evidence, settings.transcript_timeout_ms)
        return repeated_text, replace(final, text=new_text)

    def evaluate_input(self, latest_turn: Turn | None, settings: Settings, now_ms: int) -> SettlementState:
        """Return whether the input is settled, when a reply may play, and when to evaluate it again."""
        timeout_ms = settings.transcript_timeout_ms
        max_wait_ms = max(timeout_ms, MAX_TRANSCRIPT_WAIT_MS)
        coverage = self.coverage
        unfinished = self._segments.get_unfinished()
        deadlines_ms = [
            segment.active_at_ms + (max_wait_ms if segment.reports_pending else timeout_ms)
            for segment in unfinished
        ]
        expires_at_ms = None
        if coverage.intervals and not self.is_stt_busy(now_ms):
            expires_at_ms = coverage.expire_intervals(
                now_ms, noise_after_ms=settings.final_wait_ms, timeout_ms=timeout_ms
            )
            if coverage.intervals:
                deadlines_ms.append(coverage.waiting_since_ms + max_wait_ms)
        deadlines_ms.append(coverage.slow_final_due_ms)
        deadlines_ms = [deadline_ms for deadline_ms in deadlines_ms if deadline_ms > now_ms]
        status: InputStatus = "settled"
        if deadlines_ms:
            status = "due"
        elif coverage.intervals or coverage.overdue_intervals or self._lacks_final(latest_turn):
            status = "lost"
        segments = [segment for segment in unfinished if segment.turn_id is not None]
        if latest_turn and not latest_turn.is_final:
            segments += latest_turn.segments
        replies_allowed_at_ms = max((_get_final_due_ms(segment, settings) for segment in segments), default=0)
        next_change_ms = min(filter(None, (expires_at_ms, *deadlines_ms)), default=None)
        return SettlementState(status, replies_allowed_at_ms, next_change_ms)

    def _lacks_final(self, latest_turn: Turn | None) -> bool:
        """Return whether the latest turn, or the caller's last words, have only an interim."""
        if latest_turn and not latest_turn.is_final:
            return True
        newest = self._segments.get_newest_with_text()
        if newest is None or newest.is_final:
            return False
        is_superseded_by_typing = latest_turn is not None and any(
            not segment.is_speech and segment.updated_at_ms >= newest.updated_at_ms
            for segment in latest_turn.segments
        )
        return not is_superseded_by_typing

    def _ends_with_last_final(self, text: str) -> bool:
        if not self.recent_finals:
            return False
        last_words = normalize_words(self.recent_finals[-1])
        return normalize_words(text)[-len(last_words) :] == last_words

    def _get_fresh_finals(self, settings: Settings, now_ms: int) -> tuple[str, ...]:
        timed_finals = zip(self.recent_finals, self.final_times_ms, strict=True)
        return tuple(
            text for text, time_ms in timed_finals if now_ms - time_ms <= settings.transcript_timeout_ms
        )

    def _is_resent(
        self, segment: TranscriptSegment, restatement: Restatement, settings: Settings, now_ms: int
    ) -> bool:
        """Return whether there was too little new audio for the caller to have said the words again.

        The VAD may miss a quiet voice. So a copy with interims of its own is new speech, and so is a short
        copy that comes long after the original.
        """
        if segment.reports_pending:
            return False
        is_dictated = restatement.is_dictated(settings.language)
        # A copy of an older final is seldom sent after a newer one, so any doubtful audio counts for it.
        is_adjacent = self._ends_with_last_final(restatement.repeated_text)
        new_speech_ms = self.coverage.get_uncovered_ms(
            now_ms,
            includes_leftovers=is_dictated or bool(restatement.new_text) or not is_adjacent,
            includes_explained=not is_adjacent,
        )
        is_recent = bool(self._get_fresh_finals(settings, now_ms))
        if is_recent and not is_dictated and restatement.is_cumulative(new_speech_ms):
            return True
        is_distinct = restatement.repeated_count >= MIN_DISTINCT_PHRASE_WORDS
        margin = 1 if is_distinct else 0  # a whole phrase is not spoken as fast as a single word can be
        if restatement.word_count + margin <= get_word_capacity(new_speech_ms):
            return False
        if segment.text and not restatement.new_text:
            return False
        return is_recent or (is_distinct and self.coverage.has_seen_voice)


def _may_follow_noise(intervals: Sequence[UncoveredInterval], now_ms: int) -> bool:
    """Return whether a first interim at `now_ms` is likely for the last interval, the others being noise."""
    are_short = all(
        (interval.end_ms or now_ms) - interval.start_ms <= MAX_NOISE_MS for interval in intervals[:-1]
    )
    return are_short and now_ms - intervals[-1].start_ms >= TYPICAL_WORD_MS


def _get_final_due_ms(segment: TranscriptSegment, settings: Settings) -> int:
    """Return the time until which a reply waits for the final of `segment`."""
    if segment.is_final or segment.dtmf_input_id is not None:
        return 0
    if segment.reports_pending:
        return segment.active_at_ms + MAX_TRANSCRIPT_WAIT_MS
    stall_limit_ms = segment.updated_at_ms + _MAX_STALLED_INTERIM_MS
    return (stall_limit_ms if segment.is_voiced else segment.active_at_ms) + settings.final_wait_ms
