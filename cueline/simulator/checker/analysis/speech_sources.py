"""The texts that the agent may speak, and the clauses in which they were played."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cueline.simulator.checker.analysis.playout import WordPlayout, count_spoken_tokens
from cueline.simulator.checker.analysis.requests import Generation
from cueline.simulator.checker.analysis.text import Tokens, tokenize
from cueline.simulator.checker.record import (
    AgentActivation,
    EndCallRequest,
    ObservedToolRun,
    SessionApiCall,
    SessionRecord,
    Synthesis,
)

_QUOTED_TOKEN_COUNT = 6


@dataclass(eq=False)
class SpeechSource:
    """A text that the agent may speak, with its origin and the clauses of it that were played."""

    kind: Literal["reply", "say", "verbatim text", "confirmation prompt", "greeting", "goodbye"]
    tokens: Tokens
    created_at_ms: int
    """When its first token existed."""
    generation: Generation | None = None
    api_call: SessionApiCall | None = None
    run: ObservedToolRun | None = None
    activation: AgentActivation | None = None
    end_request: EndCallRequest | None = None
    clauses: list[Clause] = field(default_factory=list)
    may_continue_previous: bool = False
    """Whether it may be spoken in one utterance with the source that was played before it."""

    @property
    def start_ms(self) -> int:
        """When its first word was sent to the transport. Requires at least one clause."""
        return self.clauses[0].start_ms

    @property
    def end_ms(self) -> float:
        """When its last played word ended. Requires at least one clause."""
        return self.clauses[-1].words[-1].end_ms

    @property
    def playout_index(self) -> int:
        """The number of its tokens that playout has passed."""
        return self.clauses[-1].playout_index if self.clauses else 0

    @property
    def is_verbatim(self) -> bool:
        """Whether it is fixed text that replaces an LLM reply."""
        return self.kind in ("verbatim text", "confirmation prompt")

    @property
    def is_complete(self) -> bool:
        """Whether playout has passed its last token."""
        return self.playout_index >= len(self.tokens)

    def __str__(self) -> str:
        return f"the {self.kind} {' '.join(self.tokens[:_QUOTED_TOKEN_COUNT])!r}"


@dataclass(eq=False)
class Clause:
    """Words of one synthesis that were played consecutively."""

    words: list[WordPlayout]
    synthesis: Synthesis
    source: SpeechSource | None = None
    start_index: int = 0
    """The index in `source.tokens` at which its text begins."""
    is_builtin_phrase: bool = False

    @property
    def text(self) -> str:
        """The text of its synthesis, before any `shape` hook."""
        return self.synthesis.source_text

    @property
    def start_ms(self) -> int:
        """When its first word was sent to the transport."""
        return self.words[0].sent_ms

    @property
    def playout_index(self) -> int:
        """The index in `source.tokens` that playout had reached at its end."""
        last_word = self.words[-1]
        return self.get_token_index(last_word, after=last_word.is_due_in_full)

    def get_token_index(self, word: WordPlayout, *, after: bool = False) -> int:
        """Return the index in `source.tokens` of the start of `word`, or of its end if `after` is true.

        The output of a `shape` hook is aligned with its input by token count, such that both end together.
        """
        synthesis = self.synthesis
        token_count = len(tokenize(self.text))
        word_count = word.index + 1 if after else word.index
        if word_count == len(synthesis.words) or (after and word.ends_synthesis and not synthesis.has_fault):
            return self.start_index + token_count
        max_count = token_count if self.text == synthesis.text else token_count - 1
        return self.start_index + min(max_count, count_spoken_tokens(synthesis, word_count))


def group_clauses(words: Sequence[WordPlayout]) -> list[Clause]:
    """Group the synthesized `words` into clauses. A word that is played again starts a new clause."""
    clauses: list[Clause] = []
    for word in words:
        if word.synthesis is None:
            continue
        previous = clauses[-1].words[-1] if clauses else None
        if previous and previous.synthesis is word.synthesis and previous.index < word.index:
            clauses[-1].words.append(word)
        else:
            clauses.append(Clause([word], word.synthesis))
    return clauses


def iter_fixed_sources(record: SessionRecord, get_tokens: Callable[[str], Tokens]) -> Iterator[SpeechSource]:
    """Yield a source for each text in `record` that the LLM did not generate."""
    for prompt in record.confirmation_prompts:
        is_question = prompt.text.rstrip().endswith(("?", "？"))
        question = "" if is_question else record.settings.language.is_that_right
        yield SpeechSource("confirmation prompt", get_tokens(f"{prompt.text} {question}"), prompt.time_ms)
    for activation in record.activations:
        if activation.greeting:
            tokens = get_tokens(activation.greeting)
            yield SpeechSource("greeting", tokens, activation.time_ms, activation=activation)
    for end_request in record.end_requests:
        tokens = get_tokens(end_request.goodbye)
        yield SpeechSource("goodbye", tokens, end_request.time_ms, end_request=end_request)
    for api_call in record.get_api_calls("say"):
        yield SpeechSource(
            "say", get_tokens(api_call.text), api_call.time_ms, api_call=api_call, run=api_call.run
        )
    for run in record.runs:
        if run.verbatim_text and run.end is not None:
            yield SpeechSource("verbatim text", get_tokens(run.verbatim_text), run.end, run=run)
