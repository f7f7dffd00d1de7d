"""Assigns interims and finals, however late, to the transcript segments that they describe."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile

from cueline.actors.text import has_words, normalize_words
from cueline.actors.turns.segment_matching import find_matching_index, is_restart, may_be_reformatted
from cueline.actors.turns.turn import TranscriptSegment, Turn
from cueline.messages.audio import Transcript
from cueline.messages.turns import AgentSpeechContext, SegmentSnapshot

_MAX_SEGMENT_COUNT = 32
_FINAL_MATCH_TIMEOUT_MS = 6000
_INTERIM_MATCH_TIMEOUT_MS = 2500


class SegmentTracker:
    """The caller's latest spoken segments."""

    def __init__(self) -> None:
        self.recent: deque[TranscriptSegment] = deque(maxlen=_MAX_SEGMENT_COUNT)

    def find_or_add_segment(
        self,
        transcript: Transcript,
        context: AgentSpeechContext,
        now_ms: int,
        *,
        has_uncovered_interval: bool,
    ) -> TranscriptSegment:
        """Return the segment that `transcript` describes, which is a new one if none matches."""
        if transcript.segment is not None:
            matches = (
                segment for segment in reversed(self.recent) if segment.stt_segment == transcript.segment
            )
            segment = next(matches, None)
        else:
            segment = self._match_unnumbered(
                transcript, now_ms, has_uncovered_interval=has_uncovered_interval
            )
        if segment is None:
            segment = TranscriptSegment(context, stt_segment=transcript.segment)
            self.recent.append(segment)
        return segment

    def take_snapshot(self, turns: Sequence[Turn]) -> tuple[SegmentSnapshot, ...]:
        """Return the segments that may still change or start a turn.

        The last of `turns` is included whole, and so is any earlier one that a late final may amend.
        """
        segments: list[TranscriptSegment] = []
        for turn in turns:
            if turn is turns[-1] or not all(segment.is_final for segment in turn.segments):
                segments += turn.segments
        unfinished = self.get_unfinished()
        for segment in self.recent:
            if segment.turn_id is None and (segment.is_unclassified or segment in unfinished):
                segments.append(segment)
        return tuple(segment.take_snapshot() for segment in segments)

    def restore_turns(self, snapshots: Sequence[SegmentSnapshot]) -> list[Turn]:
        """Rebuild the segments from `take_snapshot`, and return their turns in order."""
        turns: dict[int, Turn] = {}
        for snapshot in snapshots:
            segment = TranscriptSegment.from_snapshot(snapshot)
            if segment.is_speech:
                self.recent.append(segment)
            if segment.turn_id is not None:
                turns.setdefault(segment.turn_id, Turn(segment.turn_id)).segments.append(segment)
        return sorted(turns.values(), key=lambda turn: turn.id)

    def get_unfinished(self) -> list[TranscriptSegment]:
        """Return the segments whose final may still come, newest first. Unnumbered finals come in order."""
        unfinished = []
        has_later_final = False
        for segment in reversed(self.recent):
            if segment.is_final:
                has_later_final |= bool(segment.text)
            elif has_later_final and segment.stt_segment is None:
                continue
            elif segment.text or segment.reports_pending:
                unfinished.append(segment)
        return unfinished

    def get_newest_with_text(self) -> TranscriptSegment | None:
        """Return the segment that was spoken last, which is not always the last to be transcribed."""
        segments = (segment for segment in reversed(self.recent) if segment.text)
        return max(segments, key=lambda segment: segment.stt_segment or 0, default=None)

    def get_overtaken_ms(self, segment: TranscriptSegment) -> int | None:
        """Return when a segment with a higher number than `segment` was finalized, or None."""
        number = segment.stt_segment
        if number is None:
            return None
        times_ms = [
            other.updated_at_ms
            for other in self.recent
            if other.is_final and other.stt_segment is not None and other.stt_segment > number
        ]
        if number < 0:  # a negative number has no position in the series
            return max(times_ms, default=None)
        return min(times_ms, default=None)

    def record_voice(self, timestamp_ms: int, *, is_voiced: bool) -> None:
        """Record a start or stop of the voice in each segment that it may belong to."""
        for segment in self.recent:
            if not segment.is_final and (segment.is_voiced or not segment.has_later_interval):
                segment.is_voiced = is_voiced
                segment.voice_end_ms = timestamp_ms

    def record_new_interval(self) -> None:
        """Record that an interval has begun after a silence, so it belongs to none of the recent segments."""
        for segment in self.recent:
            segment.has_later_interval = True

    def _match_unnumbered(
        self, transcript: Transcript, now_ms: int, *, has_uncovered_interval: bool
    ) -> TranscriptSegment | None:
        # Finals come in order, so a segment that precedes a finalized one will get none.
        unfinished = list(takewhile(lambda segment: not segment.is_final, reversed(self.recent)))
        unfinished.reverse()
        if not unfinished:
            return None
        if transcript.final:
            return _match_final(
                transcript.text, unfinished, now_ms, has_uncovered_interval=has_uncovered_interval
            )
        latest = unfinished[-1]
        if _continues_segment(transcript.text, latest, now_ms, has_uncovered_interval=has_uncovered_interval):
            return latest
        return None


def _continues_segment(
    interim_text: str, segment: TranscriptSegment, now_ms: int, *, has_uncovered_interval: bool
) -> bool:
    if is_restart(segment.text, interim_text):
        return False
    if not segment.has_later_interval and now_ms - segment.active_at_ms <= _FINAL_MATCH_TIMEOUT_MS:
        return True
    if not has_words(interim_text):
        return not segment.has_later_interval
    if not segment.has_later_interval and segment.is_voiced:
        return True
    # An interim seldom loses words, so a shorter one after a new interval is the caller saying them again.
    if has_uncovered_interval and len(normalize_words(interim_text)) < len(normalize_words(segment.text)):
        return False
    # A segment whose final was lost must not absorb the transcripts of the next one.
    if has_uncovered_interval and now_ms - segment.active_at_ms > _INTERIM_MATCH_TIMEOUT_MS:
        return False
    return find_matching_index([segment.text], interim_text) is not None


def _match_final(
    final_text: str, unfinished: list[TranscriptSegment], now_ms: int, *, has_uncovered_interval: bool
) -> TranscriptSegment | None:
    latest = unfinished[-1]
    if not has_words(final_text):
        return None if latest.has_later_interval else latest
    recent = [
        segment
        for segment in unfinished
        if not segment.has_later_interval or now_ms - segment.active_at_ms <= _FINAL_MATCH_TIMEOUT_MS
    ]
    # If no later speech awaits a transcript, the final may belong to a segment of any age.
    candidates = recent if has_uncovered_interval else unfinished
    index = find_matching_index([segment.text for segment in candidates], final_text)
    if index is not None:
        return candidates[index]
    if not latest.has_later_interval:
        return recent[0] if latest.is_voiced else latest
    return next((segment for segment in recent if may_be_reformatted(segment.text, final_text)), None)
