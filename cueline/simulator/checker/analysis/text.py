"""Text comparison for the checker, which ignores letter case and everything but letters and digits."""

import functools
import re
from collections.abc import Iterable, Sequence

Tokens = tuple[str, ...]

_UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN_PATTERN = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W_{_UNSPACED_SCRIPTS}]+")
_SENTENCE_TERMINATORS = tuple(".?!。？！")


@functools.lru_cache(maxsize=8192)
def tokenize(text: str) -> Tokens:
    """Split `text` into case-folded words. Each kana or Chinese character is one token."""
    return tuple(_TOKEN_PATTERN.findall(text.casefold()))


@functools.lru_cache(maxsize=64)
def get_vocabulary(phrases: tuple[str, ...]) -> frozenset[str]:
    """Return the set of tokens that occur in `phrases`."""
    return frozenset(token for phrase in phrases for token in tokenize(phrase))


def find_tokens(needle: Tokens, haystack: Tokens, start_index: int = 0) -> int | None:
    """Return the first index of `needle` in `haystack` from `start_index`, or None if absent or empty."""
    if needle and needle[0] in haystack:
        for index in range(start_index, len(haystack) - len(needle) + 1):
            if haystack[index : index + len(needle)] == needle:
                return index
    return None


def contains_tokens(text: str, needle: Tokens) -> bool:
    """Return whether `needle` is a non-empty, contiguous sequence of the tokens of `text`."""
    return find_tokens(needle, tokenize(text)) is not None


def find_first_missing(expected: Sequence[str], actual: Iterable[str]) -> int | None:
    """Return the index at which `expected` stops being a subsequence of `actual`, or None if it is one."""
    remaining = iter(actual)
    return next((index for index, token in enumerate(expected) if token not in remaining), None)


def ends_sentence(text: str) -> bool:
    """Return whether `text` ends with a sentence terminator, ignoring closing quotes and parentheses."""
    return text.rstrip("\"'”’) ").endswith(_SENTENCE_TERMINATORS)


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@functools.lru_cache(maxsize=8192)
def is_phrase_sequence(tokens: Tokens, phrases: tuple[str, ...], *, allow_prefix: bool) -> bool:
    """Return whether `tokens` consist of `phrases`. With `allow_prefix`, the last may be incomplete."""
    if not get_vocabulary(phrases).issuperset(tokens):
        return False
    boundaries = {0}
    for index in range(len(tokens)):
        if index not in boundaries:
            continue
        for phrase in map(tokenize, phrases):
            actual = tokens[index : index + len(phrase)]
            expected = phrase[: len(actual)] if allow_prefix else phrase
            if actual == expected:
                boundaries.add(index + len(actual))
    return len(tokens) in boundaries
