"""Decides when a silence needs a filler, and measures the delay of the agent's response."""

from cueline.messages.session import StateChanged
from cueline.messages.settings import Settings
from cueline.messages.speech import UtteranceKind
from cueline.messages.turns import CallerWords

_MIN_WAIT_MS = 700
"""A shorter silence after the end of a turn is only a pause in the caller's speech."""
_MAX_FOLLOW_UP_MS = 3000
"""Longer speech is a new request, which restarts the timer."""
_REPLY_GRACE_MS = 700
"""How long a filler yields to the reply to a follow-up, which it would otherwise delay."""
_MAX_OVERDUE_MS = 2000
"""The "no dead air" guarantee allows this much more than `filler_ms`."""


class FillerTimer:
    """The filler timer. It runs while the agent is busy, from the start of the current silence."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._timer_start_ms = 0
        self._is_agent_busy = False
        self._has_turn_ended = False
        self._has_responded = True
        """Whether any utterance has started since the caller's turn began."""
        self._had_responded_before_utterance = True
        self._is_opener_due = False
        self._opener_count = 0
        self._wait_start_ms: int | None = None
        """The end of the first turn since the agent's last audio."""
        self._has_tool_run_during_wait = False
        """If true, the LLM has answered with a tool call, so the silence does not indicate a slow LLM."""
        self._grace_deadline_ms: int | None = None
        self._user_resumed_at_ms = 0
        self._user_speech_end_ms: int | None = None

    @property
    def deadline_ms(self) -> int | None:
        """The time at which the next filler is due, or None if the agent is idle."""
        if not self._is_agent_busy:
            return None
        if self._is_opener_due:
            return self._timer_start_ms
        if self._has_responded:
            return self._timer_start_ms + self.settings.still_working_ms
        return max(self._timer_start_ms + self.settings.filler_ms, self._grace_deadline_ms or 0)

    def take_phrase(self, now_ms: int) -> str:
        """Return the text of the filler that is due, and restart the timer."""
        settings = self.settings
        self._timer_start_ms = now_ms
        if self._is_opener_due:
            opener = settings.openers[self._opener_count % len(settings.openers)]
            self._is_opener_due = False
            self._opener_count += 1
            return opener
        return settings.language.still_working if self._has_responded else settings.language.filler

    def record_agent_state(self, change: StateChanged, now_ms: int) -> None:
        """Start the timer when the agent leaves the idle state, and stop it when the agent returns there."""
        is_busy = change.state != "idle"
        if change.tools_running:
            self._has_tool_run_during_wait = True
        if is_busy and not self._is_agent_busy:
            self._timer_start_ms = now_ms
        if not is_busy:
            self._wait_start_ms = None
        self._is_agent_busy = is_busy

    def record_transcript(self, transcript: CallerWords, now_ms: int) -> None:
        """Restart the timer at the end of a turn, unless the turn is a follow-up such as "Hello?"."""
        has_turn_ended = transcript.stage == "ended"
        if has_turn_ended and not self._has_turn_ended:
            if self._wait_start_ms is None or not self._is_follow_up(self._wait_start_ms, now_ms):
                self._wait_start_ms = now_ms
                self._has_tool_run_during_wait = False
                self._grace_deadline_ms = None
            elif self._has_tool_run_during_wait and self._grace_deadline_ms is None:
                self._grace_deadline_ms = self._get_grace_deadline(self._wait_start_ms, now_ms)
            self._timer_start_ms = self._wait_start_ms
            self._is_opener_due = bool(self.settings.openers)
        elif self._has_turn_ended and not has_turn_ended:
            self._user_resumed_at_ms = now_ms
        self._has_turn_ended = has_turn_ended
        self._user_speech_end_ms = transcript.last_word_at

    def record_interruption(self, now_ms: int) -> None:
        """Restart the timer with the shorter `filler_ms` timeout."""
        if self._has_turn_ended:
            self._user_resumed_at_ms = now_ms
        self._timer_start_ms = now_ms
        self._user_speech_end_ms = None
        self._has_responded = False
        self._has_turn_ended = False
        self._is_opener_due = False

    def record_speech_start(self, kind: UtteranceKind, now_ms: int) -> int | None:
        """Return the delay since the caller's last word, for the first utterance and reply after it."""
        delay_ms = None
        if self._user_speech_end_ms is not None and (kind == "reply" or not self._has_responded):
            delay_ms = now_ms - self._user_speech_end_ms
        self._had_responded_before_utterance = self._has_responded
        self._has_responded = True
        self._is_opener_due = False
        self._wait_start_ms = None
        if kind == "reply":
            self._user_speech_end_ms = None
        return delay_ms

    def record_speech_end(self, audio_ended_at_ms: int) -> None:
        """Restart the timer from the end of the agent's audio."""
        self._timer_start_ms = max(self._timer_start_ms, audio_ended_at_ms)

    def record_silent_utterance(self) -> None:
        """Do not count the last utterance as a response, since it produced no audio."""
        if not self._had_responded_before_utterance:
            self._has_responded = False

    def restart_after_crash(self) -> None:
        """Use the shorter timeout, since it is unknown whether the caller has had a response."""
        self._has_responded = False

    def reset_latency_start(self) -> None:
        """Exclude the time that a tool waits for user input from `SpeechStarted.delay_ms`."""
        self._user_speech_end_ms = None

    def _get_grace_deadline(self, wait_start_ms: int, now_ms: int) -> int:
        """The grace period never crosses the deadline for a response to the first turn."""
        response_deadline_ms = wait_start_ms + self.settings.filler_ms + _MAX_OVERDUE_MS
        if now_ms > response_deadline_ms:  # The caller was speaking at that time.
            return now_ms + _REPLY_GRACE_MS
        return min(now_ms + _REPLY_GRACE_MS, response_deadline_ms)

    def _is_follow_up(self, wait_start_ms: int, now_ms: int) -> bool:
        """Return whether the caller waited for a response and then spoke briefly."""
        has_waited = self._user_resumed_at_ms - wait_start_ms >= _MIN_WAIT_MS
        return has_waited and now_ms - self._user_resumed_at_ms <= _MAX_FOLLOW_UP_MS
