"""Computes where an LLM or TTS retry resumes, so that no word is lost or played twice."""

import re
from collections.abc import Iterable, Sequence

from cueline.actors.speech.tags import strip_tags
from cueline.actors.speech.tokenizer import split_sentences
from cueline.actors.speech.word_times import TagWordFilter, WordTimeEstimator
from cueline.actors.text import join_words, split_words
from cueline.messages.audio import Speech

_LEADING_PUNCTUATION = re.compile(r"^[^\w\s]*\s*")


class RetryDeduplicator:
    """Removes the start of an LLM retry if it repeats `previous_text`, the output of earlier attempts.

    A model that is asked to continue may restart, or repeat its last few words. Only a repeated suffix of
    `previous_text` or a whole repeated sentence is removed, since "Do not eat." may validly be followed by
    "Do not drink."
    """

    def __init__(self, previous_text: str) -> None:
        self._previous_text = previous_text
        self._buffered_text = ""
        normalized_words = list(filter(None, map(_normalize_text, split_words(previous_text))))
        # Longest first. The list is emptied when the comparison is complete.
        self._suffixes = ["".join(normalized_words[start:]) for start in range(len(normalized_words))]
        self._complete_sentences = [
            _normalize_text(chunk.text) for chunk in split_sentences(previous_text)[:-1]
        ]

    def filter_text(self, text: str) -> str:
        """Return the text to emit for the delta `text`. Text that may still be a repetition is buffered."""
        if not self._suffixes:
            return text
        self._buffered_text += text
        normalized_text = _normalize_text(self._buffered_text)
        if any(suffix.startswith(normalized_text) for suffix in self._suffixes):
            return ""
        return self.flush_text()

    def flush_text(self) -> str:
        """Return the buffered text without its repetition. Later deltas pass through unchanged."""
        text = self._buffered_text
        suffixes = self._suffixes
        self._buffered_text = ""
        self._suffixes = []
        normalized_text = _normalize_text(text)
        if not normalized_text or suffixes[0].startswith(normalized_text):
            return ""
        for suffix in filter(normalized_text.startswith, suffixes):
            remainder = _skip_letters(text, len(suffix))
            if suffix is suffixes[-1] and remainder[:1].isalnum():
                continue  # The last word is only a prefix of the new one, as "the" is of "theatre".
            if self._previous_text[-1].isalnum():
                return remainder
            return " " + _LEADING_PUNCTUATION.sub("", remainder)
        text = self._remove_repeated_sentences(text)
        return " " + text.lstrip() if text.lstrip()[:1].isalnum() else text

    def _remove_repeated_sentences(self, text: str) -> str:
        for sentence in self._complete_sentences:
            if _normalize_text(text).startswith(sentence):
                remainder = _skip_letters(text, len(sentence))
                if not remainder[:1].isalnum():
                    text = _LEADING_PUNCTUATION.sub("", remainder)
        return text


def get_unsynthesized_text(text: str, chunks: Sequence[Speech]) -> str:
    """Return the part of `text` that has no audio in `chunks`.

    If there are any chunks, tags are removed from the result, so that no tag is split.
    """
    if not chunks:
        return text
    text, chunks = _remove_tags(text, chunks)
    if not any(chunk.words for chunk in chunks):
        estimator = WordTimeEstimator(text)
        chunks = [estimator.add_word_times(chunk) for chunk in chunks]
    remaining_words = split_words(text)
    letter_count = len(_get_synthesized_letters(chunks))
    while remaining_words and letter_count > 0:
        letter_count -= len(_normalize_text(remaining_words.pop(0)))
    return join_words(remaining_words)


def is_audio_truncated(text: str, chunks: Sequence[Speech]) -> bool:
    """Return whether `chunks` have no audio, or have word times for only a proper prefix of `text`."""
    if not any(chunk.pcm for chunk in chunks):
        return True
    text, chunks = _remove_tags(text, chunks)
    synthesized_letters = _get_synthesized_letters(chunks)
    expected_letters = _normalize_text(text)
    is_shorter = 0 < len(synthesized_letters) < len(expected_letters)
    return is_shorter and expected_letters.startswith(synthesized_letters)


def _remove_tags(text: str, chunks: Sequence[Speech]) -> tuple[str, Sequence[Speech]]:
    spoken_text = strip_tags(text)
    if spoken_text == text:
        return text, chunks
    return spoken_text, list(map(TagWordFilter(text).filter_words, chunks))


def _get_synthesized_letters(chunks: Iterable[Speech]) -> str:
    return _normalize_text("".join(word.text for chunk in chunks for word in chunk.words))


def _normalize_text(text: str) -> str:
    """Keep only letters and digits, in lower case. Models differ in case, punctuation and word boundaries."""
    return "".join(character.lower()[0] for character in text if character.isalnum())


def _skip_letters(text: str, letter_count: int) -> str:
    """Return what follows the first `letter_count` letters and digits of `text`."""
    letter_indexes = [index for index, character in enumerate(text) if character.isalnum()]
    return text[letter_indexes[letter_count - 1] + 1 :]
