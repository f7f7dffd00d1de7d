"""Aligns a TTS plugin's timed text, which may arrive before or after its audio, with the input text."""

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cueline.actors.speech.tags import strip_tags
from cueline.actors.speech.word_times import WordTimeEstimator
from cueline.actors.text import split_words
from cueline.messages.audio import Speech, Word, get_byte_offset

if TYPE_CHECKING:
    from livekit.agents.types import TimedString


class WordAligner:
    """Adds word times to the audio chunks of one text, and estimates those that the plugin omits.

    Vendors report times for letters, words or phrases, so the two texts are matched by letter count.
    """

    def __init__(self, text: str) -> None:
        self._remaining_words = deque(split_words(strip_tags(text)))
        self._letter_intervals_ms: list[tuple[float, float]] = []
        self._letter_index = 0  # The index of the first letter of `_remaining_words`.
        self._audio_end_ms = 0.0
        self._last_word_end_ms = 0.0

    def add_timed_text(self, segments: Iterable[TimedString]) -> None:
        """Record the times in `segments`, divided evenly among the letters of each segment."""
        for segment in segments:
            if isinstance(segment.start_time, int | float) and isinstance(segment.end_time, int | float):
                letter_count = _count_letters(segment)
                ms_per_letter = (segment.end_time - segment.start_time) * 1000 / max(letter_count, 1)
                for index in range(letter_count):
                    start_ms = segment.start_time * 1000 + ms_per_letter * index
                    self._letter_intervals_ms.append((start_ms, start_ms + ms_per_letter))
            elif self._audio_end_ms == 0:
                # The plugin marks only sentences. Without word times, the SpeechQueue estimates better ones.
                self._remaining_words.clear()

    def align_chunk(self, chunk: Speech, *, is_last: bool) -> Speech:
        """Return `chunk` with the words that start before its end. A late word has a negative `start_ms`."""
        chunk_start_ms = self._audio_end_ms
        self._audio_end_ms += chunk.duration_ms
        words: list[Word] = []
        while self._remaining_words:
            # Word times are ignored unless the first chunk has some, and the audio must not wait for them.
            is_first_word = chunk_start_ms == 0 and not words
            interval_ms = self._get_reported_interval_ms()
            if interval_ms is None:
                if is_last:
                    words += self._estimate_remaining_words(chunk_start_ms, chunk.sample_rate)
                    break
                if not is_first_word:
                    break
                interval_ms = self._estimate_first_interval_ms(chunk)
            start_ms, end_ms = interval_ms
            if start_ms >= self._audio_end_ms and not (is_first_word or is_last):
                break
            text = self._remaining_words.popleft()
            self._letter_index += _count_letters(text)
            self._last_word_end_ms = end_ms
            words.append(Word(text, round(start_ms - chunk_start_ms), round(end_ms - chunk_start_ms)))
        return Speech(chunk.pcm, chunk.sample_rate, tuple(words))

    def _get_reported_interval_ms(self) -> tuple[float, float] | None:
        """Return the start and end of the next word, or None if the plugin has not reported them yet."""
        letter_count = _count_letters(self._remaining_words[0])
        if letter_count == 0:
            return self._last_word_end_ms, self._last_word_end_ms
        last_index = self._letter_index + letter_count - 1
        if last_index >= len(self._letter_intervals_ms):
            return None
        start_ms, _ = self._letter_intervals_ms[self._letter_index]
        _, end_ms = self._letter_intervals_ms[last_index]
        return start_ms, end_ms

    def _estimate_first_interval_ms(self, chunk: Speech) -> tuple[float, float]:
        words = self._create_estimator().add_word_times(chunk).words
        if not words:  # The chunk is empty, or the estimator has removed the remaining text as a tag.
            return 0, 0
        return words[0].start_ms, words[0].end_ms

    def _estimate_remaining_words(self, chunk_start_ms: float, sample_rate: int) -> list[Word]:
        """Distribute the remaining words over all audio after the last timed word."""
        start_ms = min(self._last_word_end_ms, self._audio_end_ms)
        # The estimator uses only the duration of the audio, so silence replaces the chunks already emitted.
        silence = Speech(bytes(get_byte_offset(self._audio_end_ms - start_ms, sample_rate)), sample_rate)
        estimator = self._create_estimator()
        words = (
            estimator.add_word_times(silence, silence.duration_ms).words + estimator.take_remaining_words()
        )
        self._remaining_words.clear()
        offset_ms = round(start_ms - chunk_start_ms)
        return [Word(word.text, word.start_ms + offset_ms, word.end_ms + offset_ms) for word in words]

    def _create_estimator(self) -> WordTimeEstimator:
        return WordTimeEstimator(" ".join(self._remaining_words))


def _count_letters(text: str) -> int:
    return sum(1 for character in text if character.isalnum())
