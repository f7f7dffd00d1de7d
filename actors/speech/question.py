"""Tracks whether the agent has asked a question that a "yes" from the caller would answer."""

from collections.abc import Sequence

from cueline.actors.text import is_question, split_words
from cueline.messages.journal import JournalEntry
from cueline.messages.session import Interrupted
from cueline.messages.speech import SpeechEnded

_MAX_TRAILING_WORDS = 4


class QuestionTracker:
    """A question stays open during the next sentence, and after a short one: "Shall I? Just say so"."""

    def __init__(self) -> None:
        self.is_question_open = False
        self._trailing_word_count = 0

    def record_sentence(self, sentence: str) -> None:
        """Update the state with a `sentence` that has played to its end."""
        if is_question(sentence):
            self.is_question_open = True
            self._trailing_word_count = 0
            return
        self._trailing_word_count += len(split_words(sentence))
        if self._trailing_word_count > _MAX_TRAILING_WORDS:
            self.close_question()

    def close_question(self) -> None:
        """Treat the last question as answered."""
        self.is_question_open = False

    def restore_state(self, entries: Sequence[JournalEntry]) -> None:
        """Rebuild the state from the journal `entries`."""
        for entry in entries:
            if isinstance(entry, Interrupted):
                self.close_question()
            elif isinstance(entry, SpeechEnded) and entry.ending == "finished" and entry.kind != "filler":
                self.record_sentence(entry.heard)
