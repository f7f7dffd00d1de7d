"""Classifies the caller's answer to a confirmation prompt. An ambiguous answer is not a confirmation."""

from itertools import dropwhile

from cueline.actors.text import Words, consists_of_phrases, contains_phrase, normalize_words
from cueline.messages.language import Language

_QUESTION_MARKS = "?？؟"


def is_plain_yes(text: str, language: Language) -> bool:
    """Return whether `text` confirms and adds nothing, so that no LLM needs to interpret it."""
    words = normalize_words(text)
    affirmatives = language.agreements + language.assents
    return (
        consists_of_phrases(words, affirmatives + language.backchannels)
        and _contains_any_phrase(words, affirmatives)
        and not _has_reservation(text, language)
    )


def is_confirmation(text: str, language: Language) -> bool:
    """Return whether `text` is a plain yes, or starts with an agreement and has no reservation."""
    if is_plain_yes(text, language):
        return True
    filled_pauses = set(language.hesitations) & set(language.backchannels)
    ignored_prefixes = filled_pauses | set(language.assents)
    words = tuple(dropwhile(ignored_prefixes.__contains__, normalize_words(text)))
    agreements = map(normalize_words, language.agreements)
    starts_with_agreement = any(words[: len(phrase)] == phrase for phrase in agreements)
    return starts_with_agreement and not _has_reservation(text, language)


def _has_reservation(text: str, language: Language) -> bool:
    has_question = any(mark in text for mark in _QUESTION_MARKS)
    return has_question or _contains_any_phrase(
        normalize_words(text), language.objections + language.reservations
    )


def _contains_any_phrase(words: Words, phrases: tuple[str, ...]) -> bool:
    return any(contains_phrase(words, normalize_words(phrase)) for phrase in phrases)
