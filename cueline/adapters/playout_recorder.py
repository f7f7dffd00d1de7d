"""The output side of a transport with no real client. It records what would have been played, and when."""

from collections.abc import Callable

from msgspec import Struct

from cueline.messages.audio import Speech, get_byte_offset


class PlayedWord(Struct):
    """A played word, with its times in milliseconds. The field names are keys of the `--json` output."""

    word: str
    start: int
    end: int
    cut: bool = False
    """Whether playout was cleared during the word, in which case `end` is the time of the clear."""


class PlayedChunk(Struct):
    """A chunk of audio and the time at which its playout starts, in milliseconds."""

    start_ms: float
    speech: Speech

    @property
    def end_ms(self) -> float:
        """The time at which playout of the chunk ends, in milliseconds."""
        return self.start_ms + self.speech.duration_ms


class TransportCall(Struct, frozen=True):
    """One invocation of `play`, or of `clear` if `speech` is None. Times are in milliseconds."""

    timestamp_ms: int
    speech: Speech | None = None
    playout_start_ms: float = 0


class PlayoutRecorder:
    """Implements a transport's `play` and `clear` by recording them.

    Args:
        now: Returns the current time in milliseconds. All recorded times are on this clock.
    """

    def __init__(self, now: Callable[[], int]) -> None:
        self.now = now
        self.played_words: list[PlayedWord] = []
        self.played_chunks: list[PlayedChunk] = []
        self.transport_calls: list[TransportCall] = []

    @property
    def playout_end_ms(self) -> float:
        """The end time of the last queued chunk, or 0 if there is none."""
        return self.played_chunks[-1].end_ms if self.played_chunks else 0

    def get_next_start_ms(self) -> float:
        """Return the time at which a chunk that is queued now would start playing."""
        return max(self.now(), self.playout_end_ms)

    def play(self, speech: Speech) -> None:
        """Queue `speech` after the audio that is already queued."""
        start_ms = self.get_next_start_ms()
        self.transport_calls.append(TransportCall(self.now(), speech, start_ms))
        self.played_chunks.append(PlayedChunk(start_ms, speech))
        self.played_words += [
            PlayedWord(word.text, round(start_ms + word.start_ms), round(start_ms + word.end_ms))
            for word in speech.words
        ]

    def clear(self) -> None:
        """Remove the audio and the words that have not been played yet."""
        now_ms = self.now()
        self.transport_calls.append(TransportCall(now_ms))
        self._truncate_audio(now_ms)
        self._truncate_words(now_ms)

    def _truncate_audio(self, end_ms: int) -> None:
        while self.played_chunks and self.played_chunks[-1].start_ms >= end_ms:
            self.played_chunks.pop()
        if self.playout_end_ms > end_ms:
            chunk = self.played_chunks[-1]
            sample_rate = chunk.speech.sample_rate
            played_bytes = get_byte_offset(end_ms - chunk.start_ms, sample_rate)
            chunk.speech = Speech(chunk.speech.pcm[:played_bytes], sample_rate)

    def _truncate_words(self, end_ms: int) -> None:
        while self.played_words and self.played_words[-1].start >= end_ms:
            self.played_words.pop()
        if self.played_words and self.played_words[-1].end > end_ms:
            self.played_words[-1].end = end_ms
            self.played_words[-1].cut = True
