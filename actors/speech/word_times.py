"""Word times: estimated for a TTS that reports none, and without tags for one that reports them."""

from collections import deque

from cueline.actors.speech.tags import find_tag_spans, strip_tags
from cueline.actors.text import split_words
from cueline.messages.audio import Speech, Word

_DEFAULT_MS_PER_LETTER = 75
"""Slower than typical speech, so that the history records too few words rather than too many."""
_MIN_MS_PER_LETTER = 45
_LETTERS_PER_IDEOGRAPH = 3
_FIRST_CJK_CHARACTER = "\u3000"


class WordTimeEstimator:
    """Distributes the words of `text` over its audio chunks, in proportion to their length."""

    def __init__(self, text: str) -> None:
        self._remaining_words = deque(split_words(strip_tags(text)))
        self._is_first_chunk = True
        self._overhang_ms = 0.0
        """How far the last word extends into the next chunk."""

    def add_word_times(self, chunk: Speech, remaining_ms: float | None = None) -> Speech:
        """Return `chunk` with estimated word times.

        `remaining_ms` is the duration of `chunk` and all later chunks, if that is known.
        """
        if remaining_ms is None and self._is_first_chunk and self._may_hold_all_words(chunk):
            remaining_ms = chunk.duration_ms  # This TTS does not stream.
        self._is_first_chunk = False
        ms_per_letter = float(_DEFAULT_MS_PER_LETTER)
        if remaining_ms is not None and self._remaining_words:
            ms_per_letter = max(0, remaining_ms - self._overhang_ms) / self._count_remaining_letters()
        words = []
        start_ms = self._overhang_ms
        while self._remaining_words and start_ms < chunk.duration_ms:
            text = self._remaining_words.popleft()
            end_ms = start_ms + _count_letters(text) * ms_per_letter
            words.append(Word(text, round(start_ms), round(end_ms)))
            start_ms = end_ms
        self._overhang_ms = max(0, start_ms - chunk.duration_ms)
        return Speech(chunk.pcm, chunk.sample_rate, tuple(words))

    def take_remaining_words(self) -> tuple[Word, ...]:
        """Return the words for which the audio was too short, timed to end with the audio."""
        words = tuple(Word(text, start_ms=-1, end_ms=0) for text in self._remaining_words)
        self._remaining_words.clear()
        return words

    def _may_hold_all_words(self, chunk: Speech) -> bool:
        return chunk.duration_ms >= _MIN_MS_PER_LETTER * self._count_remaining_letters()

    def _count_remaining_letters(self) -> int:
        return sum(map(_count_letters, self._remaining_words))


class TagWordFilter:
    """Removes the tags in `text` from the word times of a TTS that reports them as words."""

    def __init__(self, text: str) -> None:
        tag_indexes = {index for start, end in find_tag_spans(text) for index in range(start, end)}
        self._words: list[tuple[str, str]] = []
        """Each word as written, and without its tag characters."""
        end = 0
        for word in split_words(text):
            start = text.index(word, end)
            end = start + len(word)
            spoken_word = "".join(text[index] for index in range(start, end) if index not in tag_indexes)
            self._words.append((word, spoken_word))

    def filter_words(self, chunk: Speech) -> Speech:
        """Return `chunk` without tags in its words. Chunks must be passed in order."""
        words = (Word(self._get_spoken_word(word.text), word.start_ms, word.end_ms) for word in chunk.words)
        return Speech(chunk.pcm, chunk.sample_rate, tuple(word for word in words if word.text))

    def _get_spoken_word(self, reported_word: str) -> str:
        for index, (written_word, spoken_word) in enumerate(self._words):
            if reported_word in (spoken_word, written_word):
                del self._words[: index + 1]
                return spoken_word
        return reported_word


def _count_letters(word: str) -> int:
    """Return the spoken length of `word` in letters, including the space after it."""
    is_ideograph = len(word) == 1 and word >= _FIRST_CJK_CHARACTER
    return _LETTERS_PER_IDEOGRAPH if is_ideograph else len(word) + 1
