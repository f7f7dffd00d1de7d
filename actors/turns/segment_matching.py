"""Finds the segment that a transcript with no segment number belongs to."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from cueline.actors.text import normalize_words

_MIN_MATCH_SCORE = 0.6
_PREFIX_SCORE = 0.85
_MIN_REFORMATTED_SCORE = 0.3
_RESTART_RATIO = 3


def get_match_score(interim: str, text: str) -> float:
    """Return from 0 to 1 how well `text` fits as a later transcript of `interim`."""
    interim_words = normalize_words(interim)
    new_words = normalize_words(text)
    ratio = SequenceMatcher(None, " ".join(interim_words), " ".join(new_words), autojunk=False).ratio()
    if new_words[: len(interim_words)] != interim_words:
        return ratio
    return _PREFIX_SCORE + (1 - _PREFIX_SCORE) * ratio  # so a longer prefix fits better


def find_matching_index(interims: Sequence[str], text: str) -> int | None:
    """Return the index of the interim that `text` resembles most, the oldest on a tie, or None."""
    scores = [get_match_score(interim, text) for interim in interims]
    best_score = max(scores, default=0)
    return scores.index(best_score) if best_score >= _MIN_MATCH_SCORE else None


def is_restart(interim: str, next_interim: str) -> bool:
    """Return whether `next_interim` is so much shorter than `interim` that it begins a new segment."""
    return 0 < _RESTART_RATIO * len(normalize_words(next_interim)) <= len(normalize_words(interim))


def may_be_reformatted(interim: str, text: str) -> bool:
    """Return whether `text` may be `interim` as a final writes it, such as "Pay $15" for "pay fifteen"."""
    has_same_start = normalize_words(interim)[:1] == normalize_words(text)[:1]
    return has_same_start and get_match_score(interim, text) >= _MIN_REFORMATTED_SCORE
