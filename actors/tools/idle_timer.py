"""Decides when a silent user is prompted, and when the session ends for inactivity."""

import math
from collections.abc import Callable

from cueline.messages.base import Message
from cueline.messages.end_call import EndCallRequested
from cueline.messages.journal import ActorsStarted
from cueline.messages.session import AgentState, Interrupted
from cueline.messages.settings import Settings
from cueline.messages.speech import Say, SpeechEnded, SpeechStarted
from cueline.messages.tool_input import InputProgressed

_MAX_NOISE_DELAY_MS = 30_000
_PROMPT_ID_PREFIX = "idle-prompt-"


class IdleTimer:
    """Applies `Settings.idle_prompt_ms` and then `Settings.idle_hang_up_ms`."""

    def __init__(self, send: Callable[[Message], None], settings: Settings) -> None:
        self._send = send
        self.settings = settings
        self.silence_start_ms = 0
        """When the agent or the user last had the speaking turn."""
        self._is_conversation_active = False
        self.idle_start_ms = 0
        """The time of the last change of the agent's state, or of the last user input."""
        self._has_prompted = False
        self._transcript_deadline_ms = 0.0

    def restore(self, started: ActorsStarted, now_ms: int) -> None:
        """Restart the timer, without repeating a prompt that no user input has followed."""
        self.idle_start_ms = now_ms
        self.silence_start_ms = now_ms
        self._has_prompted = any(map(_is_prompt_id, started.recent_say_ids[-1:]))
        for entry in started.session_entries:
            match entry:
                case SpeechStarted(utterance_id) | SpeechEnded(utterance_id) if _is_prompt_id(utterance_id):
                    self._has_prompted = True
                case Interrupted() | InputProgressed(stage="receiving"):
                    self._has_prompted = False

    def handle_state_changed(self, state: AgentState, now_ms: int) -> None:
        """Restart the timer. Silent work, such as an LLM request, does not move `silence_start_ms`."""
        self.idle_start_ms = now_ms
        if self._is_conversation_active:
            self.silence_start_ms = now_ms
        self._is_conversation_active = state in ("speaking", "listening")

    def handle_speech_started(self, utterance_id: str) -> None:
        """Count a prompt that was queued before a crash and plays after it."""
        self._has_prompted |= _is_prompt_id(utterance_id)

    def handle_user_input(self, now_ms: int) -> None:
        """Restart both timeouts."""
        self.idle_start_ms = now_ms
        self.silence_start_ms = now_ms
        self._has_prompted = False

    def handle_voice_started(self) -> None:
        """Delay the timeouts, since the audio may be speech that has no transcript yet."""
        self._transcript_deadline_ms = math.inf

    def handle_voice_stopped(self, stopped_at_ms: int) -> None:
        """Delay the timeouts only until the transcript of the audio is due."""
        self._transcript_deadline_ms = stopped_at_ms + self.settings.final_wait_ms

    def get_deadline(self) -> int | None:
        """Return when `fire` is due if the agent stays idle, or None if no timeout is set."""
        timeout_ms = self.settings.idle_prompt_ms if self._should_prompt else self.settings.idle_hang_up_ms
        if timeout_ms is None:
            return None
        deadline_ms = self.idle_start_ms + timeout_ms
        # The delay is bounded, because background noise may never stop.
        return round(min(max(deadline_ms, self._transcript_deadline_ms), deadline_ms + _MAX_NOISE_DELAY_MS))

    def handle_timeout(self, now_ms: int) -> EndCallRequested | None:
        """Prompt the user if that comes next. Otherwise return the request to hang up."""
        language = self.settings.language
        if not self._should_prompt:
            return EndCallRequested(f"idle-{now_ms}ms", "idle", goodbye=language.goodbye)
        self._has_prompted = True
        self._send(Say(f"{_PROMPT_ID_PREFIX}{now_ms}ms", language.still_there))
        return None

    @property
    def _should_prompt(self) -> bool:
        return self.settings.idle_prompt_ms is not None and not self._has_prompted


def _is_prompt_id(utterance_id: str) -> bool:
    return utterance_id.startswith(_PROMPT_ID_PREFIX)
