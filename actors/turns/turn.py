"""A caller's turn, and the transcript segments that it consists of."""

from dataclasses import dataclass, field
from typing import Self

from cueline.actors.text import join_words, split_words
from cueline.messages.turns import AgentSpeechContext, SegmentSnapshot


@dataclass(slots=True, eq=False)
class TranscriptSegment:
    """The text of one interval of speech, one typed message or one DTMF input."""

    context: AgentSpeechContext
    stt_segment: int | None = None
    """The STT's own number for it, if the STT gives one."""
    text: str = ""
    is_final: bool = False
    updated_at_ms: int = 0
    has_later_interval: bool = False
    """A new interval has begun since its last transcript."""
    is_unclassified: bool = False
    """It may yet turn out to be part of a turn, a backchannel or an echo."""
    acknowledged_word_count: int = 0
    turn_id: int | None = None
    dtmf_input_id: int | None = None
    is_retracted: bool = False
    """Its final was empty, so `text` is an interim that the STT never confirmed."""
    reports_pending: bool = False
    """The STT numbers this segment and has reported it as pending, so its final is certain to come."""
    is_typed: bool = False
    is_voiced: bool = False
    voice_end_ms: int = 0
    interim_lag_ms: int | None = None
    """An upper bound on the delay of its interims. None until the first one."""
    reached_ms: int | None = None
    """The time up to which its interims show that it extends."""
    first_interim_ms: int | None = None
    last_interim_ms: int | None = None
    has_interim_backlog: bool = False
    """Several of its interims arrived at once, so their times say nothing about its audio."""

    @property
    def is_confirmed(self) -> bool:
        """Whether `text` is DTMF input or a final transcript."""
        return self.dtmf_input_id is not None or (self.is_final and not self.is_retracted)

    @property
    def is_speech(self) -> bool:
        """Whether it came from the STT, and not from typed text or DTMF."""
        return self.dtmf_input_id is None and not self.is_typed

    @property
    def active_at_ms(self) -> int:
        """The later of its last transcript and the end of its voice."""
        return max(self.updated_at_ms, self.voice_end_ms)

    @classmethod
    def from_snapshot(cls, snapshot: SegmentSnapshot) -> Self:
        """Rebuild a segment from the result of `take_snapshot`."""
        return cls(
            text=snapshot.text,
            is_final=snapshot.is_final,
            context=snapshot.context,
            stt_segment=snapshot.stt_segment,
            turn_id=snapshot.turn_id,
            has_later_interval=snapshot.has_later_interval,
            is_unclassified=snapshot.is_unclassified,
            acknowledged_word_count=snapshot.acknowledged_word_count,
            dtmf_input_id=snapshot.dtmf_input_id,
            is_retracted=snapshot.is_retracted,
            reports_pending=snapshot.reports_pending,
            is_typed=snapshot.is_typed,
            updated_at_ms=snapshot.updated_at_ms,
            voice_end_ms=snapshot.voice_end_ms,
            first_interim_ms=snapshot.first_interim_ms,
        )

    def take_snapshot(self) -> SegmentSnapshot:
        """Return the fields that must survive a crash."""
        return SegmentSnapshot(
            text=self.text,
            is_final=self.is_final,
            context=self.context,
            stt_segment=self.stt_segment,
            turn_id=self.turn_id,
            has_later_interval=self.has_later_interval,
            is_unclassified=self.is_unclassified,
            acknowledged_word_count=self.acknowledged_word_count,
            dtmf_input_id=self.dtmf_input_id,
            is_retracted=self.is_retracted,
            reports_pending=self.reports_pending,
            is_typed=self.is_typed,
            updated_at_ms=self.updated_at_ms,
            voice_end_ms=self.voice_end_ms,
            first_interim_ms=self.first_interim_ms,
        )

    def take_unacknowledged_text(self) -> str:
        """Return the words that no earlier call of this method has returned."""
        words = split_words(self.text)
        new_words = words[self.acknowledged_word_count :]
        self.acknowledged_word_count = len(words)
        return join_words(new_words)


@dataclass(slots=True)
class Turn:
    """The segments that get one reply."""

    id: int
    fixed_delay_ms: int | None = None
    """The endpointing delay that the application requested for this turn."""
    segments: list[TranscriptSegment] = field(default_factory=list)
    typed_at_ms: int = 0
    has_ended: bool = False
    stt_reports_end: bool | None = None
    """None unless the STT does its own endpointing."""

    @property
    def accepts_backchannels(self) -> bool:
        """Whether even a "yes" belongs to it, as while it is open or when it answers a question."""
        return not self.has_ended or self.segments[0].context.has_open_question

    @property
    def has_open_dtmf_input(self) -> bool:
        """Whether the caller is still entering digits."""
        return any(segment.dtmf_input_id is not None and not segment.is_final for segment in self.segments)

    @property
    def text(self) -> str:
        """The text of all segments, interim ones too."""
        return join_words(segment.text for segment in self.segments)

    @property
    def is_final(self) -> bool:
        """Whether every segment is confirmed."""
        return all(segment.is_confirmed for segment in self.segments)

    @property
    def final_text(self) -> str | None:
        """The text of the confirmed segments, or None if that is all of them."""
        if self.is_final:
            return None
        return join_words(segment.text for segment in self.segments if segment.is_confirmed)
