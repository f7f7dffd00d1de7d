"""Computes when an open STT stream has been silent for too long after the caller's speech."""

from collections.abc import Callable

from cueline.messages.audio import Transcript, get_byte_offset

_MIN_SPEECH_BYTES = get_byte_offset(1000)
"""Less speech than this may be noise, for which many STTs return nothing."""
_MAX_SPEECH_BYTES = get_byte_offset(30_000)
_MAX_ENDPOINTING_DELAY_S = 2
"""Every STT closes a segment within a pause this long, so speech after it does not extend the deadline."""
_BUSY_TIMEOUT_S = 60
"""For an STT that reports a numbered segment as pending, such as a local model on a slow CPU."""


class STTWatchdog:
    """Maintains `deadline_s`, the loop time by which a transcript is due, or None if none is due."""

    def __init__(self, timeout_ms: int, get_time: Callable[[], float]) -> None:
        self._timeout_s = timeout_ms / 1000
        self._get_time = get_time
        self._untranscribed_bytes = 0
        self._is_voiced = False
        self._is_stt_busy = False
        self._start_time_s = 0.0
        self.deadline_s: float | None = None

    def record_frame(self, frame: bytes, is_voiced: bool) -> bool:
        """Count the speech in `frame`. Return whether `deadline_s` may have changed."""
        if is_voiced:
            self._untranscribed_bytes += len(frame)
        if is_voiced == self._is_voiced:
            return False
        self._is_voiced = is_voiced
        if self.deadline_s is None:
            if not is_voiced:
                self.restart_timeout()
            elif self._get_time() - self._start_time_s > self._timeout_s:
                # Restart the count, so that isolated noises do not accumulate.
                self._untranscribed_bytes = len(frame)
        elif is_voiced and self._is_same_segment():
            self.deadline_s = None
        return True

    def record_transcript(self, transcript: Transcript) -> bool:
        """Return whether `transcript` is a result, and not only a report of pending speech."""
        self._is_stt_busy = transcript.pending and transcript.segment is not None
        is_result = transcript.final or bool(transcript.text)
        if is_result:
            self.clear()
        elif self._is_stt_busy and self.deadline_s is not None:
            self.restart_timeout()
        return is_result

    def restart_timeout(self) -> None:
        """Restart the timeout if enough speech is untranscribed, and otherwise remove the deadline."""
        timeout_s = max(self._timeout_s, _BUSY_TIMEOUT_S) if self._is_stt_busy else self._timeout_s
        has_speech = self._untranscribed_bytes >= _MIN_SPEECH_BYTES
        self._start_time_s = self._get_time()
        self.deadline_s = self._start_time_s + timeout_s if has_speech else None

    def clear(self) -> None:
        """Reset the count of untranscribed speech, and remove the deadline."""
        self._untranscribed_bytes = 0
        self.deadline_s = None

    def _is_same_segment(self) -> bool:
        """Return whether an STT with no interims may still be collecting the segment that began earlier."""
        is_short_pause = self._get_time() - self._start_time_s < _MAX_ENDPOINTING_DELAY_S
        return is_short_pause and self._untranscribed_bytes < _MAX_SPEECH_BYTES
