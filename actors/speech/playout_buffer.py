"""The audio and word times of the sentence that is playing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from cueline.messages.audio import Speech, Word, get_byte_offset


class PlayoutBuffer:
    """A seekable buffer for one sentence. Positions are in milliseconds from the start of the sentence."""

    def __init__(self) -> None:
        self.length_ms = 0.0
        self._chunks: list[Speech] = []
        self._chunk_starts_ms: list[float] = []
        self._words: list[tuple[str, float, float]] = []
        """The text, start position and end position of each word."""

    def append(self, chunk: Speech) -> None:
        """Add the audio and words of `chunk` at the end."""
        offset_ms = self.length_ms
        self._chunk_starts_ms.append(offset_ms)
        self._chunks.append(chunk)
        for word in chunk.words:
            self._words.append((word.text, offset_ms + word.start_ms, offset_ms + word.end_ms))
        self.length_ms += chunk.duration_ms

    def slice_audio(self, start_ms: float, end_ms: float) -> Iterator[Speech]:
        """Yield the audio from `start_ms` to `end_ms`, with the words that start in it."""
        starts_ms = self._chunk_starts_ms
        first_index = max(0, bisect_right(starts_ms, start_ms) - 1)
        for index in range(first_index, bisect_left(starts_ms, end_ms)):
            chunk = self._chunks[index]
            chunk_start_ms = starts_ms[index]
            chunk_end_ms = starts_ms[index + 1] if index + 1 < len(starts_ms) else self.length_ms
            slice_start_ms = max(start_ms, chunk_start_ms)
            slice_end_ms = min(end_ms, chunk_end_ms)
            pcm = chunk.pcm
            if slice_start_ms > chunk_start_ms or slice_end_ms < chunk_end_ms:
                start_offset = get_byte_offset(slice_start_ms - chunk_start_ms, chunk.sample_rate)
                end_offset = get_byte_offset(slice_end_ms - chunk_start_ms, chunk.sample_rate)
                pcm = pcm[start_offset:end_offset]
            if pcm:
                words = [
                    Word(text, round(word_start_ms - slice_start_ms), round(word_end_ms - slice_start_ms))
                    for text, word_start_ms, word_end_ms in self._words
                    if slice_start_ms <= word_start_ms < slice_end_ms
                ]
                yield Speech(pcm, chunk.sample_rate, tuple(words))

    def discard_played_audio(self, position_ms: float) -> None:
        """Free the chunks that a resume from `position_ms` would not need."""
        chunk_count = max(0, bisect_right(self._chunk_starts_ms, self.get_resume_position(position_ms)) - 1)
        del self._chunk_starts_ms[:chunk_count]
        del self._chunks[:chunk_count]

    def get_chunk_start(self, position_ms: float) -> float:
        """Return the start of the chunk that contains `position_ms`."""
        return self._chunk_starts_ms[bisect_right(self._chunk_starts_ms, position_ms) - 1]

    def get_completed_words(self, position_ms: float) -> tuple[str, ...]:
        """Return the words that end at or before `position_ms`."""
        return tuple(text for text, _, end_ms in self._words if end_ms <= position_ms)

    def get_started_words(self, position_ms: float) -> tuple[str, ...]:
        """Return the words that start at or before `position_ms`."""
        return tuple(text for text, start_ms, _ in self._words if start_ms <= position_ms)

    def get_resume_position(self, position_ms: float) -> float:
        """Return the start of the word at `position_ms`, limited to the audio that is still buffered."""
        resume_ms = position_ms
        for _, start_ms, end_ms in self._words:
            if start_ms <= position_ms < end_ms:
                resume_ms = start_ms
                break
        return max(resume_ms, self._chunk_starts_ms[0]) if self._chunk_starts_ms else resume_ms
