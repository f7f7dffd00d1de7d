"""Delays a new agent's first reply while its `on_enter` hook runs."""

from dataclasses import dataclass


@dataclass(slots=True)
class OnEnterGate:
    """The timeout of one `on_enter` hook. With the default arguments, the gate is open."""

    config_number: int | None = None
    """The configuration of the agent whose hook is running."""
    timeout_ms: int = 0
    _deadline_ms: int | None = None
    _had_speech: bool = False

    def update_deadline(self, now_ms: int, *, has_speech: bool) -> int:
        """Return the time before which no reply may start.

        The timeout restarts when speech ends, since the hook may be waiting for its own `say()`.
        """
        should_restart = self.config_number is not None and (has_speech or self._had_speech)
        if self._deadline_ms is None or should_restart:
            self._deadline_ms = now_ms + self.timeout_ms
        self._had_speech = has_speech
        if now_ms >= self._deadline_ms:
            self.config_number = None
        return self._deadline_ms
