"""An utterance as a list of clauses, and the state machine of its playout."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto

from cueline.actors.speech.clause import Clause
from cueline.actors.speech.tokenizer import SentenceTokenizer, TextChunk, split_sentences
from cueline.actors.text import is_question, join_words
from cueline.messages.agent import AgentConfig
from cueline.messages.speech import SentencePlayed, SpeechEndReason, UtteranceKind

_SYNTHESIS_LOOKAHEAD_CLAUSES = 2


class UtteranceState(StrEnum):
    """The progress of an utterance's playout. The SpeechQueue sends one sentence at a time."""

    QUEUED = auto()
    """Playout has not started."""
    BETWEEN_SENTENCES = auto()
    """The utterance has the playout slot, and the AudioOutput has none of its audio."""
    SENDING_SENTENCE = auto()
    """The AudioOutput has part of the current sentence."""
    DRAINING_SENTENCE = auto()
    """The AudioOutput has the whole sentence, and reports when it has played."""
    INTERRUPTED = auto()
    """Playout has been stopped. The utterance ends once the played words have been reported."""


class UtteranceEvent(StrEnum):
    """An input of the utterance's state machine."""

    PLAYOUT_STARTED = auto()
    AUDIO_SENT = auto()
    SENTENCE_SENT = auto()
    SENTENCE_PLAYED = auto()
    INTERRUPTED = auto()


_TRANSITIONS: dict[UtteranceState, dict[UtteranceEvent, UtteranceState]] = {
    UtteranceState.QUEUED: {
        UtteranceEvent.PLAYOUT_STARTED: UtteranceState.BETWEEN_SENTENCES,
    },
    UtteranceState.BETWEEN_SENTENCES: {
        UtteranceEvent.AUDIO_SENT: UtteranceState.SENDING_SENTENCE,
        UtteranceEvent.SENTENCE_SENT: UtteranceState.DRAINING_SENTENCE,  # The TTS produced no audio.
        UtteranceEvent.INTERRUPTED: UtteranceState.INTERRUPTED,
    },
    UtteranceState.SENDING_SENTENCE: {
        UtteranceEvent.AUDIO_SENT: UtteranceState.SENDING_SENTENCE,
        UtteranceEvent.SENTENCE_SENT: UtteranceState.DRAINING_SENTENCE,
        UtteranceEvent.INTERRUPTED: UtteranceState.INTERRUPTED,
    },
    UtteranceState.DRAINING_SENTENCE: {
        UtteranceEvent.SENTENCE_PLAYED: UtteranceState.BETWEEN_SENTENCES,
        UtteranceEvent.INTERRUPTED: UtteranceState.INTERRUPTED,
    },
    UtteranceState.INTERRUPTED: {
        UtteranceEvent.SENTENCE_PLAYED: UtteranceState.INTERRUPTED,
        UtteranceEvent.INTERRUPTED: UtteranceState.INTERRUPTED,
    },
}
_MID_SENTENCE_STATES = frozenset({UtteranceState.SENDING_SENTENCE, UtteranceState.DRAINING_SENTENCE})


@dataclass(slots=True, eq=False, kw_only=True)
class Utterance:
    """One reply, `say()` or filler."""

    id: str
    kind: UtteranceKind
    agent: AgentConfig
    """The agent that supplies the text and the TTS, even if another agent is active during playout."""
    interruptible: bool = True
    ignores_user_speech: bool = False
    """If true, playout may start while the caller is speaking."""
    state: UtteranceState = UtteranceState.QUEUED

    # Text
    tokenizer: SentenceTokenizer | None = None
    """None once no more text can arrive."""
    last_text_at_ms: int = 0
    clauses: list[Clause] = field(default_factory=list)
    speculative_clause: Clause | None = None
    """The probable first clause, which is synthesized before the next token confirms its boundary."""
    has_failed: bool = False
    """Whether a provider or hook failure has lost some of the text or audio."""
    is_stale: bool = False
    """Whether the text must be truncated at the end of the current sentence."""
    _last_clause_id: int = 0

    # Playout position
    next_clause_index: int = 0
    """The first clause that has not been sent to the AudioOutput in full."""
    sentence_start_index: int = 0
    buffer_empty_at_ms: float = 0
    """When the audio that has been sent to the AudioOutput will have played."""
    audio_ended_at_ms: int = 0
    """When the last sentence's audio ended. A TTS may close its stream much later."""
    played_sentences: list[str] = field(default_factory=list)

    def process_event(self, event: UtteranceEvent) -> None:
        """Move to the next state. Raise `RuntimeError` if `event` is not valid in the current state."""
        next_state = _TRANSITIONS[self.state].get(event)
        if next_state is None:
            raise RuntimeError(f"utterance {self.id} cannot process event {event} in state {self.state}")
        self.state = next_state

    @property
    def is_mid_sentence(self) -> bool:
        """Whether the AudioOutput is playing a sentence of this utterance."""
        return self.state in _MID_SENTENCE_STATES

    @property
    def is_ready(self) -> bool:
        """Whether the first audio has arrived, or it is certain that there will be none."""
        for clause in self.clauses:
            if clause.has_audio or not clause.is_complete:
                return clause.has_audio
        return self.tokenizer is None

    @property
    def is_starved(self) -> bool:
        """Whether playout is waiting between two clauses for text or audio."""
        if self.state is UtteranceState.DRAINING_SENTENCE:
            return False
        if self.next_clause_index >= len(self.clauses):
            return True
        next_clause = self.clauses[self.next_clause_index]
        return not (next_clause.has_audio or next_clause.is_builtin)

    @property
    def is_finished(self) -> bool:
        """Whether playout was interrupted or nothing is left to play."""
        if self.state is UtteranceState.BETWEEN_SENTENCES:
            return self.tokenizer is None and self.next_clause_index >= len(self.clauses)
        return self.state is UtteranceState.INTERRUPTED

    @property
    def end_reason(self) -> SpeechEndReason:
        """The reason to report in `SpeechEnded`."""
        if self.state is UtteranceState.INTERRUPTED:
            return "cut"
        if not self.has_failed:
            return "finished"
        has_own_audio = any(clause.has_audio and not clause.is_builtin for clause in self.clauses)
        return "cut" if has_own_audio else "failed"

    @property
    def is_playing_final_question(self) -> bool:
        """Whether the current sentence is a question that no known text follows."""
        end_index = self.find_sentence_end()
        if not end_index or end_index < len(self.clauses):
            return False
        if self.tokenizer and self.tokenizer.has_buffered_text:
            return False
        return is_question(self.clauses[-1].spoken_text)

    def split_sentences(self, text: str) -> list[TextChunk]:
        """Split complete `text` by the rules of the agent's language."""
        return split_sentences(text, self.agent.settings.language.code)

    def append_clauses(self, chunks: Iterable[TextChunk], *, is_builtin: bool = False) -> None:
        """Append a clause for each of `chunks`, reusing the speculative clause if its text matches."""
        for chunk in chunks:
            clause = self.speculative_clause
            if clause and clause.text == chunk.text and not clause.has_failed:
                self.speculative_clause = None
                clause.ends_sentence = chunk.ends_sentence
            else:
                self.set_speculative_text(None)
                clause = self._create_clause(chunk, is_builtin=is_builtin)
            self.clauses.append(clause)

    def set_speculative_text(self, text: str | None) -> None:
        """Cancel the speculative clause, and replace it with one for `text` if that is given."""
        if self.speculative_clause:
            self.speculative_clause.cancel_synthesis()
        self.speculative_clause = self._create_clause(TextChunk(text, ends_sentence=False)) if text else None

    def insert_builtin_phrase(self, text: str) -> None:
        """Play `text` before the next clause. In mid-sentence, it becomes part of that sentence."""
        chunks = self.split_sentences(text)
        if self.is_mid_sentence:
            chunks = [TextChunk(chunk.text, ends_sentence=False) for chunk in chunks]
        index = self.next_clause_index
        self.clauses[index:index] = [self._create_clause(chunk, is_builtin=True) for chunk in chunks]

    def truncate_clauses(self, clause_count: int) -> None:
        """Keep the first `clause_count` clauses, cancel the others, and accept no more text."""
        for clause in self.clauses[clause_count:]:
            clause.cancel_synthesis()
        del self.clauses[clause_count:]
        self.tokenizer = None
        self.set_speculative_text(None)

    def record_played_sentence(self, played: SentencePlayed, now_ms: int) -> str:
        """Advance past the current sentence, and return the part of its text that has played."""
        self.process_event(UtteranceEvent.SENTENCE_PLAYED)
        clauses = self.clauses[self.sentence_start_index : self.next_clause_index]
        if played.is_complete and not any(clause.has_failed for clause in clauses):
            text = join_words(clause.spoken_text for clause in clauses)
        else:
            text = join_words(played.words)
        self.played_sentences.append(text)
        self.audio_ended_at_ms = min(now_ms, math.ceil(self.buffer_empty_at_ms))
        self.sentence_start_index = self.next_clause_index
        self.buffer_empty_at_ms = now_ms
        return text

    def find_clause(self, clause_id: int) -> Clause | None:
        """Return the clause with `clause_id`, or None if it has been discarded."""
        for clause in reversed(self.clauses):
            if clause.id == clause_id:
                return clause
        if self.speculative_clause and self.speculative_clause.id == clause_id:
            return self.speculative_clause
        return None

    def find_clause_to_synthesize(self) -> Clause | None:
        """Return the next clause to send to the TTS. Before playout, only the first audio is needed."""
        if self.speculative_clause:
            return None if self.speculative_clause.task else self.speculative_clause
        start_index = self.next_clause_index
        for clause in self.clauses[start_index : start_index + _SYNTHESIS_LOOKAHEAD_CLAUSES + 1]:
            if clause.task is None and not clause.is_complete:
                return clause
            is_awaiting_audio = not (clause.has_audio or clause.is_complete)
            if is_awaiting_audio or (clause.has_audio and self.state is UtteranceState.QUEUED):
                break
        return None

    def find_sentence_end(self) -> int | None:
        """Return the index after the last clause of the current sentence, or None if it is not known yet."""
        for index in range(self.sentence_start_index, len(self.clauses)):
            if self.clauses[index].ends_sentence:
                return index + 1
        return len(self.clauses) if self.tokenizer is None else None

    def get_text(self, start_index: int = 0, end_index: int | None = None) -> str:
        """Return the spoken text of `clauses[start_index:end_index]`."""
        return join_words(clause.spoken_text for clause in self.clauses[start_index:end_index])

    def _create_clause(self, chunk: TextChunk, *, is_builtin: bool = False) -> Clause:
        self._last_clause_id += 1
        return Clause(self._last_clause_id, chunk.text, chunk.ends_sentence, is_builtin)
