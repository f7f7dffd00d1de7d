"""Caches what the other actors have reported about the agent's speech."""

from cueline.messages.session import StateChanged
from cueline.messages.speech import PlaybackPaused, PlayoutStateChanged
from cueline.messages.turns import AgentSpeechContext

_ECHO_TAIL_MS = 200
_NOISY_INPUT_PAUSE_COUNT = 2


class AgentStateCache:
    """The agent's state and playout, as far as the TurnDetector needs them to classify overlapping speech."""

    def __init__(self) -> None:
        self._agent_state = StateChanged()
        self._playout = PlayoutStateChanged()
        self._echo_tail_text = ""
        self._echo_tail_end_ms = 0
        self._text_before_pause: str | None = None
        """None unless playback is paused."""
        self._wordless_pause_count = 0

    @property
    def is_playing(self) -> bool:
        """Whether an utterance is playing and not paused."""
        return self._playout.utterance_id is not None and self._text_before_pause is None

    @property
    def is_input_noisy(self) -> bool:
        """Whether noise has paused the current utterance so often that only text may stop it."""
        return self._wordless_pause_count >= _NOISY_INPUT_PAUSE_COUNT

    def apply_update(self, message: StateChanged | PlayoutStateChanged | PlaybackPaused, now_ms: int) -> None:
        """Store the state that `message` reports."""
        match message:
            case StateChanged():
                self._agent_state = message
            case PlaybackPaused(last_played_text):
                self._text_before_pause = last_played_text
            case PlayoutStateChanged():
                if message.utterance_id != self._playout.utterance_id:
                    self._wordless_pause_count = 0
                    self._echo_tail_text = self._playout.recent_text
                    self._echo_tail_end_ms = now_ms + _ECHO_TAIL_MS
                self._playout = message

    def record_interval_end(self, *, had_text: bool) -> None:
        """Record that the caller's interval has been classified, which ends any pause that it caused."""
        if self._text_before_pause is not None and not had_text:
            self._wordless_pause_count += 1
        self._text_before_pause = None

    def get_context(self, now_ms: int, *, has_open_turn: bool) -> AgentSpeechContext:
        """Return what the agent is doing at `now_ms`."""
        state = self._agent_state.state
        is_busy = has_open_turn or state != "idle"
        # An interval that starts just after a question is its answer, even if it repeats the
        # question's words.
        has_echo_tail = now_ms < self._echo_tail_end_ms and not self._playout.is_question_open
        echo_tail_text = self._echo_tail_text if has_echo_tail else ""
        return AgentSpeechContext(
            is_busy=is_busy,
            has_open_question=self._playout.is_question_open,
            stores_backchannels=self._agent_state.tools_running or (is_busy and state != "speaking"),
            agent_text=self._playout.recent_text or echo_tail_text,
            text_before_pause=self._text_before_pause or "",
        )
