"""A VAD that uses only the signal's energy."""

from typing import Self

from cueline.messages.audio import BYTES_PER_SAMPLE

_FULL_SCALE = 32768
_SAMPLE_STRIDE = 7  # Odd, so that no common tone is always sampled at its zero crossings.


class EnergyVAD:
    """A VAD for tests and noise-free audio. It needs no model, and classifies any loud noise as speech.

    Args:
        threshold_dbfs: The RMS level, in dB relative to full scale, above which a frame is speech.
    """

    def __init__(self, threshold_dbfs: float = -40) -> None:
        self._mean_square_threshold = (_FULL_SCALE * 10 ** (threshold_dbfs / 20)) ** 2

    def open(self) -> Self:
        """Return this object, since it has no per-session state."""
        return self

    async def is_speech(self, frame: bytes) -> bool:
        """Return whether the level of `frame`, which is 16-bit PCM, is above the threshold."""
        if len(frame) < BYTES_PER_SAMPLE or frame.count(0) == len(frame):
            return False
        samples = memoryview(frame).cast("h")[::_SAMPLE_STRIDE]
        return sum(sample * sample for sample in samples) > self._mean_square_threshold * len(samples)
