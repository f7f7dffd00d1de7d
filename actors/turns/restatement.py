"""Detects a final transcript that repeats earlier finals: a duplicate, or a cumulative final."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cueline.actors.text import Words, contains_phrase, join_words, normalize_words, split_words
from cueline.messages.language import Language

MIN_DISTINCT_PHRASE_WORDS = 3
"""A caller seldom says a phrase this long twice by chance."""
TYPICAL_WORD_MS = 300
_MIN_CUMULATIVE_PREFIX_WORDS = 2


@dataclass(frozen=True, slots=True)
class Restatement:
    """A final, split into the text that repeats earlier finals and the rest."""

    repeated_text: str
    new_text: str
    """Empty if the final is an exact copy."""

    @property
    def repeated_count(self) -> int:
        """The number of repeated words."""
        return len(normalize_words(self.repeated_text))

    @property
    def word_count(self) -> int:
        """The number of words in the whole final."""
        return self.repeated_count + len(normalize_words(self.new_text))

    def is_dictated(self, language: Language) -> bool:
        """Return whether the repeated words are digits or letters, which callers often do repeat."""
        return all(
            word.isdigit() or word in language.digits or (len(word) == 1 and word.isascii())
            for word in normalize_words(self.repeated_text)
        )

    def is_cumulative(self, new_speech_ms: int) -> bool:
        """Return whether `new_speech_ms` fits the new words alone better than it fits all of the words."""
        new_count = self.word_count - self.repeated_count
        threshold_ms = TYPICAL_WORD_MS * math.sqrt(new_count * self.word_count)
        return new_speech_ms < threshold_ms


def find_restatement(
    text: str, earlier_finals: tuple[str, ...], fresh_count: int, other_interims: tuple[str, ...]
) -> Restatement | None:
    """Split `text` after the longest run of the latest `earlier_finals` with which it starts.

    A newer final may overtake a copy. So `text` is a copy too if it consists of consecutive finals, one of
    them among the last `fresh_count`, and of any `other_interims`.
    """
    words = normalize_words(text)
    for finals in _iter_contained_runs(words, earlier_finals, fresh_count):
        if is_concatenation(words, finals + other_interims):
            return Restatement(text.strip(), "")
    run: Words = ()
    restatement = None
    for earlier in reversed(earlier_finals):
        run = normalize_words(earlier) + run
        if len(run) > len(words):
            break
        if words[: len(run)] == run and (len(run) >= _MIN_CUMULATIVE_PREFIX_WORDS or words == run):
            restatement = _split_after(text, len(run)) or restatement
    return restatement


def _iter_contained_runs(
    words: Words, finals: tuple[str, ...], fresh_count: int
) -> Iterator[tuple[str, ...]]:
    """Yield each run of consecutive `finals` that fits in `words` and ends in the last `fresh_count`."""
    for end_index in range(len(finals), len(finals) - fresh_count, -1):
        word_count = 0
        for start_index in reversed(range(end_index)):
            final_words = normalize_words(finals[start_index])
            word_count += len(final_words)
            if word_count > len(words) or not contains_phrase(words, final_words):
                break
            yield finals[start_index:end_index]


def is_concatenation(words: Words, finals: tuple[str, ...]) -> bool:
    """Return whether `words` are some of `finals` joined in any order, each at most once."""
    for final in dict.fromkeys(finals):
        prefix = normalize_words(final)
        if prefix and words[: len(prefix)] == prefix:
            index = finals.index(final)
            if is_concatenation(words[len(prefix) :], finals[:index] + finals[index + 1 :]):
                return True
    return not words


def _split_after(text: str, normalized_word_count: int) -> Restatement | None:
    """Split `text` as written after that many normalized words, unless that is inside a written word."""
    written = split_words(text)
    for index in range(len(written), 0, -1):
        if len(normalize_words(join_words(written[:index]))) == normalized_word_count:
            return Restatement(join_words(written[:index]), join_words(written[index:]))
    return None
