"""Maps written words to ranges in the phoneme sequence of the whole text.

A word's phonemes depend on its neighbours, short words merge ("in the"), and "$3.50" is spoken as five words.
Each word is therefore also phonemized in isolation, and the two sequences are aligned.
"""

import itertools
import unicodedata
from collections.abc import Sequence
from difflib import SequenceMatcher

_MIN_SIMILARITY = 0.75
_STRESS_MARKS = "ˈˌ"
_AUDIBLE_CATEGORIES = "LMN"  # The Unicode major categories of letters, marks and numbers.


def align_words(word_phonemes: Sequence[Sequence[str]], text_phonemes: Sequence[str]) -> list[range]:
    """Return each word's range in `text_phonemes`, given its isolated phonemes in `word_phonemes`.

    The result is empty if the similarity of the two sequences is below `_MIN_SIMILARITY`.
    """
    audible_word_phonemes = [list(filter(_is_audible, phonemes)) for phonemes in word_phonemes]
    audible_indexes = [index for index, phoneme in enumerate(text_phonemes) if _is_audible(phoneme)]
    expected_phonemes = list(itertools.chain.from_iterable(audible_word_phonemes))
    actual_phonemes = [text_phonemes[index] for index in audible_indexes]
    matcher = SequenceMatcher(None, expected_phonemes, actual_phonemes, autojunk=False)
    if not expected_phonemes or matcher.ratio() < _MIN_SIMILARITY:
        return []

    # For each index in `expected_phonemes`, the interpolated index in `actual_phonemes`.
    index_map = [
        actual_start + (actual_end - actual_start) * step // (expected_end - expected_start)
        for _, expected_start, expected_end, actual_start, actual_end in matcher.get_opcodes()
        for step in range(expected_end - expected_start)
    ]
    index_map.append(len(actual_phonemes))
    expected_boundaries = itertools.accumulate(map(len, audible_word_phonemes), initial=0)

    spans = []
    for start, end in itertools.pairwise(index_map[boundary] for boundary in expected_boundaries):
        if start < end:
            spans.append(range(audible_indexes[start], audible_indexes[end - 1] + 1))
        else:  # A silent word, such as a dash, gets an empty range at the end of the previous word.
            previous_end = audible_indexes[start - 1] + 1 if start else audible_indexes[0]
            spans.append(range(previous_end, previous_end))
    return spans


def _is_audible(phoneme: str) -> bool:
    """Return False for spaces, punctuation and stress marks."""
    return phoneme not in _STRESS_MARKS and unicodedata.category(phoneme[0])[0] in _AUDIBLE_CATEGORIES
