"""Messages about what the caller says."""

from typing import Literal, Self

from cueline.messages.base import Message, Value


class UserSpeechStarted(Message, frozen=True):
    """The VAD has detected the start of a burst of speech."""

    timestamp_ms: int


class UserSpeechSustained(Message, frozen=True):
    """The burst has lasted long enough to pause playback."""


class UserSpeechStopped(Message, frozen=True):
    """The VAD has detected the end of a burst of speech."""

    timestamp_ms: int
    voiced_ms: int = 0
    """The duration of the burst's voiced frames."""
    is_input_gap: bool = False
    """The transport stopped sending frames during the burst."""


class InputStallChanged(Message, frozen=True):
    """A transport that never omits frames has stopped during a burst of speech, or has resumed."""

    is_stalled: bool


class TranscriptionLost(Message, frozen=True):
    """Every STT has failed."""


class EndOfTurnPredicted(Message, frozen=True):
    """The end-of-turn model's prediction for one pause."""

    pause_index: int
    is_finished: bool


class TextTyped(Message, frozen=True):
    """A text message from the caller, which counts as a final transcript."""

    text: str


MAX_DTMF_DIGITS = 64
"""The maximum length of one DTMF input."""


class KeyPressed(Message, frozen=True):
    """A DTMF key: a digit, `*`, `#` or A to D. A private key is reported as `•`."""

    key: str


class DtmfInputUpdated(Message, frozen=True):
    """The DTMF input so far, as the text that the model will read."""

    input_id: int
    text: str
    is_complete: bool


class EndpointingDelayRequested(Message, frozen=True):
    """Sets the endpointing delay of the next turn only."""

    delay_ms: int


class AgentSpeechContext(Value, frozen=True):
    """What the agent was doing while the caller spoke."""

    is_busy: bool = False
    """The agent is speaking, is about to speak, or is waiting for a tool."""
    has_open_question: bool = False
    stores_backchannels: bool = False
    agent_text: str = ""
    """The recently played text, which may return as echo."""
    text_before_pause: str = ""
    """The last text that was played before playback paused."""

    def merge_with(self, later: Self) -> AgentSpeechContext:
        """Return a context that holds whatever is true of this one or of `later`."""
        agent_text = later.agent_text
        if self.agent_text not in agent_text:
            agent_text = f"{self.agent_text} {agent_text}"
        return AgentSpeechContext(
            is_busy=self.is_busy or later.is_busy,
            has_open_question=self.has_open_question or later.has_open_question,
            stores_backchannels=self.stores_backchannels or later.stores_backchannels,
            agent_text=agent_text,
            text_before_pause=later.text_before_pause or self.text_before_pause,
        )


class SegmentSnapshot(Value, frozen=True):
    """The fields of a `TranscriptSegment` that survive a crash."""

    text: str
    is_final: bool
    context: AgentSpeechContext
    stt_segment: int | None
    turn_id: int | None
    has_later_interval: bool
    is_unclassified: bool
    acknowledged_word_count: int
    dtmf_input_id: int | None
    is_retracted: bool = False
    reports_pending: bool = False
    is_typed: bool = False
    updated_at_ms: int = 0
    voice_end_ms: int = 0
    first_interim_ms: int | None = None


class UncoveredInterval(Value, frozen=True):
    """An interval of the caller's voice that no final transcript is known to describe."""

    start_ms: int
    end_ms: int | None = None
    """None while the voice goes on."""
    voiced_ms: int = 0
    """The duration of its voiced frames."""
    is_sustained: bool = False
    """It is long enough to be a word."""
    extends_turn: bool = False
    """It followed a turn that the agent has not answered, so it may correct that turn."""
    is_remainder: bool = False
    """It is the rest of an interval whose start a final has covered."""
    final_at_ms: int | None = None
    """When a final arrived that may describe it up to that time."""
    assumed_covered_at_ms: int | None = None
    """Set if a final may have described it, which counts as true unless another comes by this time."""
    is_explained: bool = False
    """A final very likely described it, so it is no evidence that a copy of that final is new speech."""
    assumes_merging: bool = False
    """It counts as covered only if this STT is known to put speech on both sides of a pause in one final."""
    has_shared_final: bool = False
    """It is overdue, and a final has arrived that describes either it or a later interval."""
    typed_at_ms: int | None = None
    """Set if text or a key came during it."""
    is_classified: bool = False
    """Words arrived for it, or it was reported as noise."""


class CoverageSnapshot(Value, frozen=True):
    """The fields of a `TranscriptCoverage` that survive a crash."""

    intervals: tuple[UncoveredInterval, ...] = ()
    overdue_intervals: tuple[UncoveredInterval, ...] = ()
    abandoned_intervals: tuple[UncoveredInterval, ...] = ()
    slow_final_due_ms: int = 0
    stt_slow_until_ms: int = 0
    stt_merges_intervals: bool = False


class TranscriptSnapshot(Message, frozen=True):
    """The segments that may still change or start a turn, for the restart of a crashed TurnDetector."""

    segments: tuple[SegmentSnapshot, ...] = ()
    next_delay_ms: int | None = None
    coverage: CoverageSnapshot = CoverageSnapshot()
    recent_finals: tuple[str, ...] = ()
    final_times_ms: tuple[int, ...] = ()


TurnStage = Literal["speaking", "paused", "ended"]


class CallerWords(Message, frozen=True):
    """The transcript of the open turn. It may change until the commit, even after `stage` is `ended`."""

    turn: int
    text: str
    stage: TurnStage
    last_word_at: int
    final_text: str | None = None
    """If some of `text` is only an interim transcript, the rest of it. None if all of `text` is final."""


class TurnCommitted(Message, frozen=True):
    """The turn's text has entered the history. It is sent once for each turn."""

    turn: int
    text: str
    final_text: str | None = None
    """If some of `text` is only an interim transcript, the rest of it. None if all of `text` is final."""


class UncommittedTranscriptSaved(Message, frozen=True):
    """The session has closed on uncommitted text, which is stored in the history but makes no turn."""

    turn: int
    text: str
    final_text: str | None = None
    """If some of `text` is only an interim transcript, the rest of it. None if all of `text` is final."""


class TurnAmended(Message, frozen=True):
    """A late transcript has changed a committed turn."""

    turn: int
    text: str
    needs_new_reply: bool
    final_text: str | None = None
    """If some of `text` is only an interim transcript, the rest of it. None if all of `text` is final."""


class Acknowledged(Message, frozen=True):
    """A backchannel such as "okay, thanks" while the agent works. It is stored, but starts no turn."""

    text: str


DiscardReason = Literal["backchannel", "echo", "noise", "duplicate"]


class InputDiscarded(Message, frozen=True):
    """Caller input that starts no turn and is not stored in the history."""

    text: str
    """The transcript. It is empty for `noise`."""
    reason: DiscardReason
    """`noise` is voice activity that produced no words; `duplicate` is a final that the STT sent again."""
