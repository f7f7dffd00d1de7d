"""Audio, word times and transcripts. All audio is mono, 16-bit, little-endian PCM."""

from cueline.messages.base import Message, Value

INPUT_SAMPLE_RATE = 16_000
"""The sample rate of the caller's audio, in Hz."""
BYTES_PER_SAMPLE = 2
_MS_PER_BYTE_AT_1_HZ = 1000 // BYTES_PER_SAMPLE


def get_duration_ms(pcm: bytes | bytearray, sample_rate: int = INPUT_SAMPLE_RATE) -> float:
    """Return the duration of `pcm` at `sample_rate`."""
    return len(pcm) * 1000 / (BYTES_PER_SAMPLE * sample_rate)


def get_byte_offset(position_ms: float, sample_rate: int = INPUT_SAMPLE_RATE) -> int:
    """Return the offset of the sample that is nearest to `position_ms`."""
    return round(position_ms * sample_rate / 1000) * BYTES_PER_SAMPLE


class Word(Value, frozen=True):
    """The timing of one synthesized word. It belongs to the `Speech` chunk in which it starts."""

    text: str
    """The word as written in the input of the TTS."""
    start_ms: int
    """Relative to the start of the chunk."""
    end_ms: int
    """Relative to the start of the chunk. It may lie beyond the end of the chunk."""


class Speech(Value, frozen=True):
    """A chunk of the agent's audio."""

    pcm: bytes
    """Mono, 16-bit, little-endian samples."""
    sample_rate: int
    """In Hz."""
    words: tuple[Word, ...] = ()
    """The words that start in this chunk. If a TTS supplies none, they are estimated from the text."""

    @property
    def duration_ms(self) -> float:
        """The duration of `pcm`."""
        return len(self.pcm) * _MS_PER_BYTE_AT_1_HZ / self.sample_rate


class Transcript(Message, frozen=True):
    """An interim or final result of the STT for one segment of the caller's speech."""

    text: str
    """All the words of the segment so far. It replaces the segment's previous transcript."""
    final: bool = False
    """If true, the segment is complete. Send an empty final transcript for audio that had no words."""
    segment: int | None = None
    """An optional ID of the segment, with which a late final transcript is matched to its interims."""
    pending: bool = False
    """If true, the STT has speech that it has not transcribed, so the turn waits for its next transcript."""
    turn_ends: bool | None = None
    """Whether the turn has ended, from an STT that does its own endpointing. Otherwise None."""
    lag_ms: int | None = None
    """Optional on a final transcript: how much audio the STT had received after the last word."""
