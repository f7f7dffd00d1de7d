"""Tracks the latest interval of the caller's voice, and how long the agent must wait for it."""

from enum import Enum, auto

from cueline.messages.settings import Settings

_MAX_WORDLESS_HOLD_MS = 2000
_MAX_PENDING_HOLD_MS = 8000
"""Replaces `_MAX_WORDLESS_HOLD_MS` while the STT reports speech that it has yet to transcribe."""
_LAST_INTERIM_WAIT_MS = 200
_STOP_DETECTION_MS = 80
"""The longest delay between the end of a burst and its report."""


class VoiceState(Enum):
    """Whether the VAD detects voice, and whether the interval has been classified."""

    SILENT = auto()
    VOICED = auto()
    AWAITING_CLASSIFICATION = auto()
    BACKGROUND_NOISE = auto()
    """The voice goes on, but it has produced no words for too long to hold the agent."""


class _Event(Enum):
    VOICE_STARTED = auto()
    VOICE_STOPPED = auto()
    CLASSIFIED = auto()


# An event that is not listed for a state leaves that state unchanged.
_TRANSITIONS: dict[VoiceState, dict[_Event, VoiceState]] = {
    VoiceState.SILENT: {
        _Event.VOICE_STARTED: VoiceState.VOICED,
    },
    VoiceState.VOICED: {
        _Event.VOICE_STOPPED: VoiceState.AWAITING_CLASSIFICATION,
        _Event.CLASSIFIED: VoiceState.BACKGROUND_NOISE,
    },
    VoiceState.AWAITING_CLASSIFICATION: {
        _Event.VOICE_STARTED: VoiceState.VOICED,
        _Event.CLASSIFIED: VoiceState.SILENT,
    },
    VoiceState.BACKGROUND_NOISE: {
        _Event.VOICE_STARTED: VoiceState.VOICED,
        _Event.VOICE_STOPPED: VoiceState.SILENT,
    },
}
_VOICED_STATES = (VoiceState.VOICED, VoiceState.BACKGROUND_NOISE)
_UNCLASSIFIED_STATES = (VoiceState.VOICED, VoiceState.AWAITING_CLASSIFICATION)


class VoiceActivity:
    """The latest interval. Bursts of voice that are less than `resume_wait_ms` apart form one interval."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_sustained = False
        """The interval has lasted long enough to pause playback."""
        self.has_text = False
        """The STT has returned text for the interval."""
        self.is_in_turn = False
        """The latest burst added text to a turn, so the turn's endpointing delay applies."""
        self.is_stt_pending = False
        """The STT reports speech that it has yet to transcribe."""
        self.has_final = False
        """The STT has returned its final for the latest burst."""
        self.is_interim_lagging = False
        """The latest transcript arrived during the voice, so it may lack the last words."""
        self.voiced_ms = 0
        self.stopped_at_ms = -_MAX_PENDING_HOLD_MS
        self._state = VoiceState.SILENT
        self._started_at_ms = 0
        self._wordless_since_ms = 0
        self._expects_last_interim = True
        self._was_last_interim_late = True

    @property
    def is_voiced(self) -> bool:
        """Whether the VAD detects voice now."""
        return self._state in _VOICED_STATES

    @property
    def last_interim_due_ms(self) -> int:
        """The time until which a draft waits for the last words, if this STT has lagged behind the voice."""
        if self.is_interim_lagging and self._expects_last_interim:
            return self.stopped_at_ms + _LAST_INTERIM_WAIT_MS
        return 0

    @property
    def hold_until_ms(self) -> int:
        """The time until which the agent waits. It is bounded, so that noise cannot silence the agent."""
        max_hold_ms = _MAX_PENDING_HOLD_MS if self.is_stt_pending else _MAX_WORDLESS_HOLD_MS
        limit_ms = self._wordless_since_ms + max_hold_ms
        if self.is_voiced:  # it may have ended before the limit, and not been reported yet
            return limit_ms + _STOP_DETECTION_MS
        if self.is_stt_pending:
            return min(limit_ms, self.stopped_at_ms + self.settings.final_wait_ms)
        if self.is_in_turn or not self.is_sustained:
            return self.stopped_at_ms
        return min(limit_ms, self.stopped_at_ms + self.settings.resume_wait_ms)

    def start_burst(self, start_ms: int) -> bool:
        """Record the start of a burst, and return whether it begins a new interval."""
        is_new_interval = self.is_in_turn or start_ms >= self.stopped_at_ms + self.settings.resume_wait_ms
        if is_new_interval:
            self.is_sustained = False
            self.has_text = False
            self.voiced_ms = 0
            self._wordless_since_ms = start_ms
        self._apply_event(_Event.VOICE_STARTED)
        self._started_at_ms = start_ms
        self.is_in_turn = False
        self.has_final = False
        return is_new_interval

    def stop_burst(self, end_ms: int) -> None:
        """Record the end of a burst."""
        self._apply_event(_Event.VOICE_STOPPED)
        self.stopped_at_ms = end_ms
        self.voiced_ms += end_ms - self._started_at_ms
        if self.is_interim_lagging:
            self._expects_last_interim = self._was_last_interim_late
            self._was_last_interim_late = False

    def record_text(self, now_ms: int) -> None:
        """Record that the STT has returned new text for the interval."""
        self.has_text = True
        self._wordless_since_ms = now_ms
        if not self.is_voiced:
            self._was_last_interim_late = True

    def mark_classified(self) -> bool:
        """Mark the interval as classified, and return whether it was unclassified before."""
        if self._state not in _UNCLASSIFIED_STATES:
            return False
        self._apply_event(_Event.CLASSIFIED)
        return True

    def _apply_event(self, event: _Event) -> None:
        self._state = _TRANSITIONS[self._state].get(event, self._state)
