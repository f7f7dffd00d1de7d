"""Builds turns from transcripts, typed text and DTMF input, and reports the input that joins no turn."""

from collections import deque
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from cueline.actors.text import consists_of_phrases, has_words, normalize_words
from cueline.actors.turns.agent_state import AgentStateCache
from cueline.actors.turns.barge_in import OverlapKind, add_farewells_to_backchannels, classify_overlap
from cueline.actors.turns.endpointing import Endpointer
from cueline.actors.turns.segments import SegmentTracker
from cueline.actors.turns.settlement import Settlement
from cueline.actors.turns.turn import TranscriptSegment, Turn
from cueline.actors.turns.voice_activity import VoiceActivity
from cueline.messages.audio import Transcript
from cueline.messages.base import Message
from cueline.messages.journal import ActorsStarted
from cueline.messages.settings import Settings
from cueline.messages.turns import (
    Acknowledged,
    AgentSpeechContext,
    InputDiscarded,
    TranscriptSnapshot,
    TurnAmended,
)

_MAX_INTERIM_LAG_MS = 500
_NEXT_INTERIM_WAIT_MS = 250
_MAX_ECHO_MS = 700
_MAX_COMMITTED_TURN_COUNT = 8
_NEVER_MS = -(10**9)


class TurnBuilder:
    """The open turn, and the committed turns that a late final may still amend."""

    def __init__(
        self,
        settings: Settings,
        endpointer: Endpointer,
        *,
        send: Callable[[Message], None],
        interrupt: Callable[[Literal["caller", "correction"]], None],
        get_time_ms: Callable[[], int],
    ) -> None:
        self.voice = VoiceActivity(settings)
        self.agent = AgentStateCache()
        self._segments = SegmentTracker()
        self.settlement = Settlement(self._segments)
        self.open_turn: Turn | None = None
        self.latest_turn_id = 0
        self.last_word_at_ms = _NEVER_MS
        self.onset_context = AgentSpeechContext()
        """What the agent was doing when the latest interval began."""
        self.next_delay_ms: int | None = None
        """The endpointing delay that the application requested for the next turn."""
        self.is_end_call_pending = False
        self._settings = settings
        self._endpointer = endpointer
        self._send = send
        self._interrupt = interrupt
        self._get_time_ms = get_time_ms
        self._coverage = self.settlement.coverage
        self._committed_turns: deque[Turn] = deque(maxlen=_MAX_COMMITTED_TURN_COUNT)
        self._next_interim_due_ms = 0
        self._agent_text_at_stop = ""

    @property
    def latest_turn(self) -> Turn | None:
        """The open turn, or else the last committed one."""
        if self.open_turn or not self._committed_turns:
            return self.open_turn
        return self._committed_turns[-1]

    @property
    def classification_due_ms(self) -> int:
        """The time from which `classify_interval` has all the text that it waits for."""
        return max(self.voice.hold_until_ms, self._next_interim_due_ms)

    @property
    def has_unclassified_segment(self) -> bool:
        """Whether any text may still turn out to be a turn."""
        return any(segment.is_unclassified for segment in self._segments.recent)

    def apply_settings(self, settings: Settings) -> None:
        """Use `settings` from now on."""
        self._settings = settings
        self.voice.settings = settings

    def get_agent_context(self) -> AgentSpeechContext:
        """Return what the agent is doing now."""
        return self.agent.get_context(self._get_time_ms(), has_open_turn=self.open_turn is not None)

    # Voice activity

    def start_voice(self, start_ms: int) -> None:
        """Record the start of a burst of voice."""
        began_before_crash = start_ms == self._coverage.restored_at_ms
        follows_silence = start_ms - self.voice.stopped_at_ms >= self._settings.finished_wait_ms
        if self.voice.start_burst(start_ms):
            self.onset_context = self.get_agent_context()
        if follows_silence and not began_before_crash:
            self._segments.record_new_interval()
        self._coverage.start_voice(start_ms)
        self._segments.record_voice(start_ms, is_voiced=True)
        self._endpointer.cancel_prediction()

    def sustain_voice(self) -> None:
        """Record that the burst is long enough to be a word."""
        self.voice.is_sustained = True
        self._coverage.sustain_voice()

    def stop_voice(self, end_ms: int, voiced_ms: int) -> None:
        """Record the end of a burst that had `voiced_ms` of voiced frames."""
        if self.voice.is_in_turn and end_ms < self.voice.hold_until_ms:
            self.last_word_at_ms = end_ms
        self.voice.stop_burst(end_ms)
        self._agent_text_at_stop = self.get_agent_context().agent_text
        self._coverage.stop_voice(end_ms, voiced_ms)
        self._segments.record_voice(end_ms, is_voiced=False)

    def classify_interval(self) -> None:
        """Add each unclassified segment to a turn, or report it as a backchannel or an echo."""
        for segment in self._segments.recent:
            if not segment.is_unclassified:
                continue
            segment.is_unclassified = False
            overlap_kind = self._classify_segment(segment, is_complete=True)
            if overlap_kind == "turn":
                self._add_to_turn(segment)
                spoken_at_ms = min(self.voice.stopped_at_ms, segment.updated_at_ms)
                self.last_word_at_ms = max(self.last_word_at_ms, spoken_at_ms)
                self.voice.has_text = True
            elif overlap_kind == "backchannel" and segment.context.stores_backchannels:
                self._store_backchannel(segment)
            else:
                self._send(InputDiscarded(segment.text, overlap_kind))
        if self.voice.mark_classified():
            self.agent.record_interval_end(had_text=self.voice.has_text)

    # Input

    def add_typed_text(self, text: str) -> None:
        """Add a typed message to the open turn, or start one with it."""
        text = text.strip()
        if has_words(text):
            self._add_non_speech(
                TranscriptSegment(AgentSpeechContext(), text=text, is_final=True, is_typed=True)
            )
        elif text:
            self._send(InputDiscarded(text, "noise"))

    def add_dtmf_input(self, input_id: int, text: str, *, is_complete: bool) -> None:
        """Add or update the segment of one DTMF input."""
        segments = self.open_turn.segments if self.open_turn else ()
        segment = next((segment for segment in segments if segment.dtmf_input_id == input_id), None)
        if segment is None:
            segment = TranscriptSegment(AgentSpeechContext(), dtmf_input_id=input_id)
        segment.text = text
        segment.is_final = is_complete
        self._add_non_speech(segment)

    def add_transcript(self, transcript: Transcript) -> None:
        """Apply an interim or a final to the segment that it describes."""
        now_ms = self._get_time_ms()
        voice = self.voice
        describes_latest_interval = self._describes_latest_interval(transcript, now_ms)
        context = self.get_agent_context()
        if self._is_late_for_latest_interval(now_ms):
            # What the agent has said since the voice stopped cannot have been echoed in it.
            context = replace(context, agent_text=self._agent_text_at_stop)
        if describes_latest_interval:
            context = self.onset_context.merge_with(context)
        voice.is_stt_pending = transcript.pending
        voice.is_interim_lagging = voice.is_voiced and not transcript.final
        has_audio = self._coverage.has_audio_for(len(normalize_words(transcript.text)), now_ms)
        segment = self._segments.find_or_add_segment(
            transcript, context, now_ms, has_uncovered_interval=has_audio
        )
        if segment.is_final and not transcript.final:
            return
        spoken_at_ms = voice.stopped_at_ms if describes_latest_interval and not voice.is_voiced else now_ms
        self._update_segment(segment, transcript, spoken_at_ms)
        if self.open_turn and transcript.turn_ends is not None:
            self.open_turn.stt_reports_end = transcript.turn_ends

    # Lifecycle

    def commit_turn(self) -> None:
        """Close the open turn, whose text has entered the history."""
        assert self.open_turn
        self._endpointer.record_committed_turn(self.open_turn)
        self._endpointer.cancel_prediction()
        self._committed_turns.append(self.open_turn)
        self.open_turn = None

    def take_snapshot(self) -> TranscriptSnapshot:
        """Return the state that a new TurnDetector needs after a crash."""
        turns = list(self._committed_turns)
        if self.open_turn:
            turns.append(self.open_turn)
        return TranscriptSnapshot(
            segments=self._segments.take_snapshot(turns),
            next_delay_ms=self.next_delay_ms,
            coverage=self._coverage.take_snapshot(),
            recent_finals=self.settlement.recent_finals,
            final_times_ms=self.settlement.final_times_ms,
        )

    def restore_snapshot(self, started: ActorsStarted) -> None:
        """Continue from the snapshot in `started`, and announce a turn that was open at a crash again."""
        now_ms = self._get_time_ms()
        self.latest_turn_id = started.last_turn_id
        self.next_delay_ms = started.transcript_snapshot.next_delay_ms
        self.settlement.restore_snapshot(started.transcript_snapshot, now_ms)
        if started.is_after_crash:  # the caller may just have spoken
            self.last_word_at_ms = now_ms
        for turn in self._segments.restore_turns(started.transcript_snapshot.segments):
            if turn.id <= started.last_turn_id:
                self._committed_turns.append(turn)
                continue
            self.open_turn = turn
            self.latest_turn_id = turn.id
            self.last_word_at_ms = now_ms
            self._interrupt("caller")
        if any(segment.is_unclassified for segment in self._segments.recent):  # its interval may go on
            self.voice.stopped_at_ms = now_ms
            self.voice.is_sustained = True
            self.voice.record_text(now_ms)

    def flush_unclassified(self) -> None:
        """Account for the segments that are still unclassified when the session closes."""
        for segment in self._segments.recent:
            if not segment.is_unclassified:
                continue
            if self._classify_segment(segment, is_complete=True) == "echo":
                self._send(InputDiscarded(segment.text, "echo"))
            else:
                self._store_backchannel(segment)

    def _describes_latest_interval(self, transcript: Transcript, now_ms: int) -> bool:
        voice = self.voice
        if voice.is_voiced:
            return True
        if voice.has_final:
            return False
        if transcript.final and self._coverage.intervals:
            return True
        may_be_slow = transcript.final or voice.is_stt_pending
        max_lag_ms = self._settings.final_wait_ms if may_be_slow else _MAX_INTERIM_LAG_MS
        return now_ms - voice.stopped_at_ms <= max_lag_ms

    def _is_late_for_latest_interval(self, now_ms: int) -> bool:
        voice = self.voice
        if voice.is_voiced or voice.has_final:
            return False
        lag_ms = now_ms - voice.stopped_at_ms
        return self._settings.final_wait_ms < lag_ms <= self._settings.transcript_timeout_ms

    def _add_non_speech(self, segment: TranscriptSegment) -> None:
        now_ms = self._get_time_ms()
        self._coverage.record_typed_input(now_ms)
        segment.updated_at_ms = now_ms
        turn = self._add_to_turn(segment)
        turn.typed_at_ms = now_ms
        turn.has_ended = not (self.voice.is_voiced or turn.has_open_dtmf_input)

    def _update_segment(self, segment: TranscriptSegment, transcript: Transcript, spoken_at_ms: int) -> None:
        now_ms = self._get_time_ms()
        voice = self.voice
        if transcript.final:
            repeated_text, transcript = self.settlement.take_final(
                segment, transcript, self._settings, now_ms
            )
            if repeated_text:
                self._send(InputDiscarded(repeated_text, "duplicate"))
            if repeated_text and not transcript.text:
                if not segment.is_final:
                    self._segments.recent.remove(segment)
                return
        was_confirmed = segment.is_confirmed
        has_new_words = normalize_words(transcript.text) != normalize_words(segment.text)
        may_describe_latest_interval = has_new_words or not segment.has_later_interval
        if transcript.final and may_describe_latest_interval and not (voice.is_voiced or transcript.pending):
            voice.has_final = True
        segment.is_final = transcript.final
        segment.updated_at_ms = now_ms
        segment.has_later_interval = False
        segment.is_voiced = voice.is_voiced
        if transcript.pending and transcript.segment is not None:
            segment.reports_pending = True
        if not has_words(transcript.text):
            if transcript.final and not was_confirmed:
                # The interim stays in its turn, since it may already have interrupted the agent.
                is_hesitation = consists_of_phrases(
                    normalize_words(segment.text), self._settings.language.hesitations
                )
                segment.is_retracted = not is_hesitation
            return
        segment.is_retracted = False
        is_first_final = segment.is_confirmed and not was_confirmed
        self._coverage.record_text()
        if has_new_words and not transcript.final:
            self.settlement.record_interim(segment, now_ms)
        previous_text = segment.text
        segment.text = transcript.text.strip()
        if normalize_words(segment.text)[:1] != normalize_words(previous_text)[:1]:
            segment.acknowledged_word_count = 0  # the text was replaced, not extended
        if has_new_words:
            self._apply_new_words(segment, spoken_at_ms, is_first_final=is_first_final)
        elif segment.text != previous_text or is_first_final:
            self._amend_turn(segment, has_new_words=False, is_first_final=is_first_final)

    def _apply_new_words(
        self, segment: TranscriptSegment, spoken_at_ms: int, *, is_first_final: bool
    ) -> None:
        now_ms = self._get_time_ms()
        if segment.turn_id is None:
            segment.is_unclassified = True
            overlap_kind = self._classify_segment(segment, is_complete=False)
            if overlap_kind == "echo":
                return
            if overlap_kind == "turn":
                self._add_to_turn(segment)
            elif not segment.is_final:  # a late "I'll" may yet become "I'll wait"
                self._next_interim_due_ms = now_ms + _NEXT_INTERIM_WAIT_MS
        elif self.open_turn and segment.turn_id == self.open_turn.id:
            self._add_to_turn(segment)
        else:
            self._amend_turn(segment, has_new_words=True, is_first_final=is_first_final)
        self.voice.record_text(now_ms)
        if self.open_turn and segment is self.open_turn.segments[-1]:
            self.voice.is_in_turn = True
        self.last_word_at_ms = max(self.last_word_at_ms, spoken_at_ms)

    def _classify_segment(self, segment: TranscriptSegment, *, is_complete: bool) -> OverlapKind:
        language = self._settings.language
        if self.is_end_call_pending:
            language = add_farewells_to_backchannels(language)
        overlap_kind = classify_overlap(
            segment.text,
            segment.context,
            language,
            is_complete=is_complete,
            outlasts_playback=self.voice.voiced_ms > _MAX_ECHO_MS and not self.agent.is_playing,
        )
        if overlap_kind == "backchannel" and self.open_turn and self.open_turn.accepts_backchannels:
            return "turn"
        return overlap_kind

    def _store_backchannel(self, segment: TranscriptSegment) -> None:
        if text := segment.take_unacknowledged_text():
            self._send(Acknowledged(text))
        else:  # a revision of text that is already stored
            self._send(InputDiscarded(segment.text, "backchannel"))

    def _add_to_turn(self, segment: TranscriptSegment) -> Turn:
        turn = self.open_turn or self._start_turn()
        if segment.turn_id is None:
            # In "Yes ... but on Friday", the first segment was no backchannel after all.
            leading_segments = [
                other
                for other in self._segments.recent
                if other.is_unclassified
                and other is not segment
                and self._classify_segment(other, is_complete=True) != "echo"
            ]
            for new_segment in (*leading_segments, segment):
                new_segment.turn_id = turn.id
                new_segment.is_unclassified = False
                turn.segments.append(new_segment)
        turn.has_ended = False
        turn.stt_reports_end = None
        self._endpointer.cancel_prediction()
        return turn

    def _start_turn(self) -> Turn:
        self.latest_turn_id += 1
        self.open_turn = Turn(self.latest_turn_id, fixed_delay_ms=self.next_delay_ms)
        self.next_delay_ms = None
        self._coverage.start_turn(self._get_time_ms())
        self._interrupt("caller")
        return self.open_turn

    def _amend_turn(self, segment: TranscriptSegment, *, has_new_words: bool, is_first_final: bool) -> None:
        turn = next((turn for turn in self._committed_turns if turn.id == segment.turn_id), None)
        if turn is None:
            return
        if turn.id == self.latest_turn_id:
            needs_new_reply = has_new_words
        else:  # the reply to a later turn did not see this text, since it had no final
            needs_new_reply = is_first_final and self.open_turn is None
        if needs_new_reply:
            self._interrupt("correction")
        self._send(
            TurnAmended(
                turn=turn.id, text=turn.text, needs_new_reply=needs_new_reply, final_text=turn.final_text
            )
        )
