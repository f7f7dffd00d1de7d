"""Splits, joins and compares words, in any script."""

import functools
import re
import unicodedata
from collections.abc import Iterable

Words = tuple[str, ...]
"""The output of `normalize_words`."""

_UNSPACED_CHARACTERS = (
    "\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # Chinese and Japanese, with their punctuation
)
# These two patterns are slow to compile, so `re` compiles them on first use.
_WORD = rf"[{_UNSPACED_CHARACTERS}]|[^\s{_UNSPACED_CHARACTERS}]+"
_SPACE_IN_UNSPACED = rf"(?<=[{_UNSPACED_CHARACTERS}]) (?=[{_UNSPACED_CHARACTERS}])"
_MARK = re.compile(
    r"(?P<numeric>(?<=\d)[.,:/](?=\d)|(?<!\w)[-.](?=\d)|[%#])|(?P<inner>(?<=\w)[.'’](?=\w))|[^\w\s]"
)


def split_words(text: str) -> list[str]:
    """Return the words of `text` as written. In a script without spaces, each character is a word."""
    return text.split() if text.isascii() else re.findall(_WORD, text)


def join_words(words: Iterable[str]) -> str:
    """Join the non-empty `words` with spaces, except between characters of a script without spaces."""
    text = " ".join(filter(None, words))
    return text if text.isascii() else re.sub(_SPACE_IN_UNSPACED, "", text)


@functools.lru_cache(maxsize=4096)
def normalize_words(text: str) -> Words:
    """Return the words of `text` without case and punctuation. Numeric marks are kept: 1.5 is not 15."""
    folded_text = unicodedata.normalize("NFKC", text).casefold()
    return tuple(split_words(_MARK.sub(_get_mark_replacement, folded_text)))


def _get_mark_replacement(mark: re.Match[str]) -> str:
    if mark["inner"]:
        return ""
    is_punctuation = unicodedata.category(mark[0]).startswith("P")
    return " " if is_punctuation and not mark["numeric"] else mark[0]


def has_words(text: str) -> bool:
    """Return whether `text` has a letter or a digit."""
    return any(map(str.isalnum, text))


def contains_phrase(words: Words, phrase: Words) -> bool:
    """Return whether `phrase` occurs in `words` as consecutive words."""
    return f" {' '.join(phrase)} " in f" {' '.join(words)} "


def consists_of_phrases(words: Words, phrases: tuple[str, ...], *, is_complete: bool = True) -> bool:
    """Return whether `words` is a sequence of `phrases`. Unless `is_complete`, the last may be partial."""
    phrases_by_first_word = _index_by_first_word(phrases)
    phrase_boundaries = {0}
    for start_index in range(len(words)):
        if start_index not in phrase_boundaries:
            continue
        for phrase in phrases_by_first_word.get(words[start_index], ()):
            candidate = words[start_index : start_index + len(phrase)]
            if candidate == phrase or (not is_complete and candidate == phrase[: len(candidate)]):
                phrase_boundaries.add(start_index + len(candidate))
    return len(words) in phrase_boundaries


@functools.lru_cache(maxsize=32)
def _index_by_first_word(phrases: tuple[str, ...]) -> dict[str, list[Words]]:
    phrases_by_first_word: dict[str, list[Words]] = {}
    for phrase in filter(None, map(normalize_words, phrases)):
        phrases_by_first_word.setdefault(phrase[0], []).append(phrase)
    return phrases_by_first_word


def is_question(text: str) -> bool:
    """Return whether `text` ends with a question mark, ignoring closing quotes and brackets."""
    return text.rstrip(" \"'”’)」").endswith(("?", "？", "؟", "?!"))
