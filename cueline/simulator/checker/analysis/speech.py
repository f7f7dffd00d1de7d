"""Attributes each played clause to its source: a reply, a `say()`, verbatim text or a built-in phrase."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from operator import attrgetter

from cueline.messages.speech import SpeechStarted
from cueline.simulator.checker.analysis.intervals import Intervals, Timeline
from cueline.simulator.checker.analysis.markup import find_tags, remove_markup, remove_tags
from cueline.simulator.checker.analysis.playout import WordPlayout
from cueline.simulator.checker.analysis.requests import Generation
from cueline.simulator.checker.analysis.speech_sources import (
    Clause,
    SpeechSource,
    group_clauses,
    iter_fixed_sources,
)
from cueline.simulator.checker.analysis.text import Tokens, find_tokens, tokenize
from cueline.simulator.checker.record import ObservedRequest, SessionRecord, Synthesis
from cueline.simulator.checker.tolerances import ToleranceUsage

_MAX_PREFIX_LENGTH = 4
_get_creation_time = attrgetter("created_at_ms")
_StartEvent = tuple[int, SpeechStarted]
_SourceMatch = tuple[SpeechSource, int]
"""A source, and the index in its tokens at which a clause begins."""


class SpeechIndex:
    """The agent's speech in one session, as sources and the clauses that were played from them."""

    def __init__(
        self,
        record: SessionRecord,
        usage: ToleranceUsage,
        generations: Sequence[Generation],
        words: Sequence[WordPlayout],
    ) -> None:
        self._spoken_tags = {
            tag for synthesis in record.syntheses for tag in find_tags(synthesis.source_text)
        }
        self._speakable_texts: dict[ObservedRequest, str] = {}
        sources = [*self._iter_replies(generations), *iter_fixed_sources(record, self._get_speakable_tokens)]
        self.sources = Timeline(usage, sources, lambda source: source.created_at_ms)
        self.clauses = Timeline(usage, group_clauses(words), lambda clause: clause.start_ms)
        removed_sentences = sorted(
            {
                tokenize(transform.input_text)
                for transform in record.text_transforms
                if not tokenize(transform.output_text)
            }
        )
        self._builtin_phrases = {tokenize(phrase) for phrase in record.builtin_phrases}
        start_events = (
            (time_ms, event) for time_ms, event in record.events if isinstance(event, SpeechStarted)
        )
        self._start_events = Timeline(usage, start_events, lambda entry: entry[0])
        self._unplayed_by_prefix = defaultdict[Tokens, list[SpeechSource]](list)
        """The sources with no clauses, oldest first, by each token prefix up to `_MAX_PREFIX_LENGTH`."""
        self._attributed_syntheses: set[Synthesis] = set()
        for source in self.sources:
            source.tokens = _remove_sentences(source.tokens, removed_sentences)
            self._mark_unplayed(source)
        self._attribute_clauses()

        played_sources = (source for source in self.sources if source.clauses)
        self.played_sources = Timeline(usage, played_sources, lambda source: source.start_ms)
        for previous, source in pairwise(self.played_sources):
            source.may_continue_previous = (
                previous.is_verbatim and source.is_verbatim and source.created_at_ms <= previous.start_ms
            )
        replies = ((source, source.generation) for source in self.played_sources if source.generation)
        self.replies = Timeline(usage, replies, lambda entry: entry[0].start_ms)
        """The LLM replies that were played, each with its generation."""
        self.reply_by_generation = {generation: reply for reply, generation in self.replies}
        self._clause_spans = Intervals(
            self.clauses, lambda clause: (clause.start_ms, clause.words[-1].actual_end_ms)
        )

    def get_speakable_text(self, attempt: ObservedRequest) -> str:
        """Return the response text of `attempt` without its markup."""
        if attempt not in self._speakable_texts:
            self._speakable_texts[attempt] = remove_markup(attempt, self._spoken_tags.__contains__)
        return self._speakable_texts[attempt]

    def get_played_tokens(self, start_ms: float, end_ms: float) -> list[Tokens]:
        """Return the tokens of the clauses that played in the interval, before and after any `shape` hook."""
        source_tokens: Tokens = ()
        spoken_tokens: Tokens = ()
        for clause in self._clause_spans.iter_overlapping(start_ms, end_ms):
            source_tokens += tokenize(clause.text)
            spoken_tokens += tokenize(clause.synthesis.text)
        return [source_tokens, spoken_tokens]

    def _get_speakable_tokens(self, text: str) -> Tokens:
        return tokenize(remove_tags(text, self._spoken_tags.__contains__))

    def _iter_replies(self, generations: Sequence[Generation]) -> Iterator[SpeechSource]:
        for generation in generations:
            tokens: Tokens = ()
            for attempt in generation.attempts:
                tokens = _merge_retry(tokens, tokenize(self.get_speakable_text(attempt)))
            text_times = [
                attempt.first_text_ms for attempt in generation.attempts if attempt.first_text_ms is not None
            ]
            if text_times:
                yield SpeechSource("reply", tokens, text_times[0], generation=generation)

    def _attribute_clauses(self) -> None:
        current_source: SpeechSource | None = None
        current_start_event = None
        for clause in self.clauses:
            tokens = tokenize(clause.text)
            # A built-in phrase is synthesized clause by clause, and a retry has only the rest of a clause.
            may_be_builtin = any(find_tokens(tokens, phrase) is not None for phrase in self._builtin_phrases)
            start_event = self._start_events.get_latest(clause.start_ms)
            if may_be_builtin:
                playing_source = current_source if start_event is current_start_event else None
                match = self._find_source_of_builtin_text(clause, tokens, playing_source, start_event)
            else:
                match = self._find_source(clause, tokens, current_source, start_event)
            if match is None:
                clause.is_builtin_phrase = may_be_builtin
                continue
            current_source, clause.start_index = match
            current_start_event = start_event
            clause.source = current_source
            if not current_source.clauses:
                self._mark_played(current_source)
            current_source.clauses.append(clause)
            self._attributed_syntheses.add(clause.synthesis)

    def _find_source_of_builtin_text(
        self, clause: Clause, tokens: Tokens, current: SpeechSource | None, start_event: _StartEvent | None
    ) -> _SourceMatch | None:
        """Match `tokens` only to the start of an unplayed source, or to the next tokens of `current`."""
        if current and (index := _find_continuation(current, clause, tokens)) is not None:
            return current, index
        if start_event is None:
            return None
        _, event = start_event
        if event.kind == "filler":
            return None
        is_reply = event.kind == "reply"
        for source in self._iter_unplayed(tokens, clause.start_ms):
            if is_reply == (source.kind == "reply" or source.is_verbatim):
                return source, 0
        return None

    def _find_source(
        self, clause: Clause, tokens: Tokens, current: SpeechSource | None, start_event: _StartEvent | None
    ) -> _SourceMatch | None:
        """If several sources contain `tokens`, prefer the newest."""
        is_cached = clause.synthesis in self._attributed_syntheses
        max_created_ms = clause.start_ms if is_cached else clause.synthesis.start_ms
        unplayed = next(self._iter_unplayed(tokens, max_created_ms), None)
        if unplayed and start_event and start_event[0] == clause.start_ms:
            return unplayed, 0
        if current and (index := _find_continuation(current, clause, tokens)) is not None:
            is_other_utterance = start_event is not None and start_event[0] > current.clauses[-1].start_ms
            if not (unplayed and unplayed.created_at_ms > current.created_at_ms and is_other_utterance):
                return current, index
        if unplayed:
            return unplayed, 0
        if current and (corrected_source := self._reattribute_clauses(current, tokens)):
            return corrected_source, corrected_source.playout_index
        for source in chain([current] if current else [], self.sources.iter_backward(max_created_ms)):
            for start_index in (source.playout_index, 0):
                if (index := find_tokens(tokens, source.tokens, start_index)) is not None:
                    return source, index
        return None

    def _mark_unplayed(self, source: SpeechSource) -> None:
        for prefix in _iter_prefixes(source.tokens):
            insort(self._unplayed_by_prefix[prefix], source, key=_get_creation_time)

    def _mark_played(self, source: SpeechSource) -> None:
        for prefix in _iter_prefixes(source.tokens):
            sources = self._unplayed_by_prefix[prefix]
            first_index = bisect_left(sources, source.created_at_ms, key=_get_creation_time)
            del sources[sources.index(source, first_index)]

    def _iter_unplayed(self, prefix: Tokens, max_created_ms: float) -> Iterator[SpeechSource]:
        """Yield the sources with no clauses whose tokens start with `prefix`, newest first."""
        sources = self._unplayed_by_prefix.get(prefix[:_MAX_PREFIX_LENGTH], [])
        for index in reversed(range(bisect_right(sources, max_created_ms, key=_get_creation_time))):
            if sources[index].tokens[: len(prefix)] == prefix:
                yield sources[index]

    def _reattribute_clauses(self, old_source: SpeechSource, tokens: Tokens) -> SpeechSource | None:
        """Move the clauses of `old_source` to a source with the same prefix that continues with `tokens`."""
        prefix = old_source.tokens[: old_source.playout_index] + tokens
        new_source = next(self._iter_unplayed(prefix, old_source.start_ms), None)
        if new_source:
            self._mark_played(new_source)
            self._mark_unplayed(old_source)
            new_source.clauses = old_source.clauses
            old_source.clauses = []
            for clause in new_source.clauses:
                clause.source = new_source
        return new_source


def _iter_prefixes(tokens: Tokens) -> Iterator[Tokens]:
    for length in range(1, min(len(tokens), _MAX_PREFIX_LENGTH) + 1):
        yield tokens[:length]


def _merge_retry(tokens: Tokens, retry_tokens: Tokens) -> Tokens:
    """A retry may restart the reply, or continue from where the previous attempt failed."""
    if tokens[: len(retry_tokens)] == retry_tokens:
        return tokens
    lengths = range(len(tokens), -1, -1)
    overlap_length = next(
        length for length in lengths if tokens[len(tokens) - length :] == retry_tokens[:length]
    )
    return tokens + retry_tokens[overlap_length:]


def _find_continuation(source: SpeechSource, clause: Clause, tokens: Tokens) -> int | None:
    """Return the start index of `clause` if it resumes a clause of `source`, or has its next tokens."""
    resumed_clause = next(
        (earlier for earlier in reversed(source.clauses) if earlier.synthesis is clause.synthesis), None
    )
    if resumed_clause and (not source.is_complete or clause.words[0].index > 0):
        return resumed_clause.start_index
    index = source.playout_index
    return index if source.tokens[index : index + len(tokens)] == tokens else None


def _remove_sentences(tokens: Tokens, sentences: Sequence[Tokens]) -> Tokens:
    for sentence in sentences:
        while (index := find_tokens(sentence, tokens)) is not None:
            tokens = tokens[:index] + tokens[index + len(sentence) :]
    return tokens
