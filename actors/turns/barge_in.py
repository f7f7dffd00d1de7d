"""Classifies speech that overlaps the agent's as a turn, a backchannel or an echo."""

from typing import Literal

from msgspec.structs import replace

from cueline.actors.text import Words, consists_of_phrases, contains_phrase, normalize_words
from cueline.messages.language import Language
from cueline.messages.turns import AgentSpeechContext

OverlapKind = Literal["turn", "backchannel", "echo"]

_MIN_ECHO_WORDS = 2
_MIN_DOUBTFUL_ECHO_WORDS = 3
"""For an interval that either overlaps a question or outlasts the playback."""
_MIN_UNLIKELY_ECHO_WORDS = 4
"""For an interval that does both."""


def classify_overlap(
    text: str, context: AgentSpeechContext, language: Language, *, is_complete: bool, outlasts_playback: bool
) -> OverlapKind:
    """Classify `text`, which the caller spoke while the agent was in `context`.

    Args:
        is_complete: If false, the interval goes on, so the prefix of a backchannel or an echo counts as one.
        outlasts_playback: The interval went on well after the playback paused, which an echo seldom does.
    """
    words = normalize_words(text)
    allows_backchannel = context.is_busy and not context.has_open_question
    if allows_backchannel and consists_of_phrases(words, language.backchannels, is_complete=is_complete):
        return "backchannel"
    if not contains_phrase(normalize_words(context.agent_text), words):
        return "turn"
    if not is_complete or _is_echo(words, context, language, outlasts_playback=outlasts_playback):
        return "echo"
    return "turn"


def add_farewells_to_backchannels(language: Language) -> Language:
    """Return a copy of `language` in which a "bye" does not interrupt the agent's goodbye."""
    return replace(language, backchannels=language.backchannels + language.farewells)


def _is_echo(
    words: Words, context: AgentSpeechContext, language: Language, *, outlasts_playback: bool
) -> bool:
    """`words` occur in the agent's text, but callers repeat such words too, above all in an answer."""
    is_objection = any(words[:1] == normalize_words(objection) for objection in language.objections)
    was_just_played = contains_phrase(normalize_words(context.text_before_pause), words[:1])
    if outlasts_playback and is_objection:
        return False
    if outlasts_playback and context.has_open_question:
        return len(words) >= _MIN_UNLIKELY_ECHO_WORDS and was_just_played
    if outlasts_playback or context.has_open_question:
        return len(words) >= _MIN_DOUBTFUL_ECHO_WORDS
    return len(words) >= _MIN_ECHO_WORDS or (was_just_played and not is_objection)
