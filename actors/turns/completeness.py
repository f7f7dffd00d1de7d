"""Judges from a transcript's text whether the caller has finished the turn."""

import functools
import re
from itertools import takewhile
from typing import Literal

from cueline.actors.text import Words, normalize_words
from cueline.messages.language import Language

TurnCompleteness = Literal["finished", "neutral", "trailing"]

_TERMINAL_PUNCTUATION = tuple(".?!。？！؟।")
_CONTINUING_PUNCTUATION = ("...", "…", ",", "，", "、", "،", "-", "–", "—")
_CLOSING_QUOTES = " \"'”’)」"
_MIN_SENTENCE_WORDS = 3
_YEAR_PATTERN = re.compile(r"(19|20)\d\d")
_MAX_DAY_DIGITS = 2
_PARTIAL_PHONE_NUMBER_LENGTHS = range(3, 10)


@functools.lru_cache(maxsize=1024)
def classify_completeness(text: str, language: Language) -> TurnCompleteness:
    """Return whether `text` ends a sentence, trails off, or gives no sign of either."""
    words = normalize_words(text)
    if text.rstrip(_CLOSING_QUOTES).endswith(_CONTINUING_PUNCTUATION):
        return "trailing"
    if _ends_with_phrase(words, language.hesitations) or _ends_with_partial_number(words, language):
        return "trailing"
    if _has_terminal_punctuation(text):
        return "finished"
    if _ends_with_phrase(words, language.connectives):
        return "trailing"
    return "neutral"


class PunctuationStyle:
    """Learns whether the STT punctuates. One that does omits the terminal mark of an unfinished sentence."""

    def __init__(self) -> None:
        self._uses_punctuation: bool | None = None

    def is_unterminated(self, final_text: str) -> bool:
        """Return whether `final_text` is a capitalized sentence whose terminal mark the STT left out."""
        if self._uses_punctuation is False:
            return False
        is_sentence = final_text[:1].isupper() and len(normalize_words(final_text)) >= _MIN_SENTENCE_WORDS
        return is_sentence and not _has_terminal_punctuation(final_text)

    def learn_from_turn(self, turn_text: str) -> None:
        """Update the style. An STT that capitalizes but never punctuates causes one long delay."""
        if _has_terminal_punctuation(turn_text):
            self._uses_punctuation = True
        elif self._uses_punctuation is None and self.is_unterminated(turn_text):
            self._uses_punctuation = False


def _has_terminal_punctuation(text: str) -> bool:
    return text.rstrip(_CLOSING_QUOTES).endswith(_TERMINAL_PUNCTUATION)


def _ends_with_phrase(words: Words, phrases: tuple[str, ...]) -> bool:
    return any(words[-len(phrase) :] == phrase for phrase in map(normalize_words, phrases))


def _ends_with_partial_number(words: Words, language: Language) -> bool:
    groups = list(takewhile(lambda word: word.isdigit() or word in language.digits, reversed(words)))
    match groups:
        case [year, day] if _YEAR_PATTERN.fullmatch(year) and len(day) <= _MAX_DAY_DIGITS:  # March 5, 1980
            return False
    digit_count = sum(len(group) if group.isdigit() else 1 for group in groups)
    is_dictated = len(groups) > 1 or any(cue in words for cue in language.number_cues)
    return is_dictated and digit_count in _PARTIAL_PHONE_NUMBER_LENGTHS
