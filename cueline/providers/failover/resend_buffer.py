"""Buffers the audio that has no final transcript yet, for resending to a new STT stream."""

from collections import deque
from itertools import islice
from operator import itemgetter

_MAX_FRAMES = 1500  # 30 s. Older frames are dropped.
_PRE_ROLL_FRAMES = 15
_MIN_PAUSE_FRAMES = 10
_FINAL_LAG_FRAMES = 5
_RECENT_SPEECH_FRAMES = 100
_PAUSE_THEN_SPEECH = bytes(_MIN_PAUSE_FRAMES) + b"\1"


class ResendBuffer:
    """Holds only a short pre-roll until speech starts, and then up to `_MAX_FRAMES` frames."""

    def __init__(self) -> None:
        self.frames: deque[tuple[bytes, bool]] = deque(maxlen=_PRE_ROLL_FRAMES)
        """Each frame, and whether the VAD classified it as speech."""
        self._has_speech = False

    def append_frame(self, frame: bytes, is_voiced: bool) -> None:
        """Store `frame`, and drop the oldest frame if the buffer is full."""
        if is_voiced and not self._has_speech:
            self._has_speech = True
            self.frames = deque(self.frames, _MAX_FRAMES)
        self.frames.append((frame, is_voiced))

    def discard_finalized_frames(self, *, has_open_segment: bool) -> None:
        """Drop the audio that a final transcript covers.

        Speech that started after a recent pause is kept if it is still in progress or `has_open_segment` is
        true, since the final cannot cover it.
        """
        voiced_flags = bytes(map(itemgetter(1), self.frames))
        is_speech_ongoing = any(voiced_flags[-_FINAL_LAG_FRAMES:]) or has_open_segment
        pause_index = voiced_flags.rfind(_PAUSE_THEN_SPEECH, -_RECENT_SPEECH_FRAMES)
        if is_speech_ongoing and pause_index > 0 and any(voiced_flags[:pause_index]):
            self.frames = deque(islice(self.frames, pause_index, None), _MAX_FRAMES)
        else:
            self.clear()

    def clear(self) -> None:
        """Drop every frame."""
        self._has_speech = False
        self.frames = deque(maxlen=_PRE_ROLL_FRAMES)
