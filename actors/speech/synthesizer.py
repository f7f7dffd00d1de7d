"""Turns the text of utterances into clauses and TTS requests, and handles failures of either step."""

from collections.abc import Iterable
from typing import Any

from cueline.actors.dependencies import ModelGateway
from cueline.actors.speech.clause import Clause, read_tts_stream
from cueline.actors.speech.tokenizer import TextChunk
from cueline.actors.speech.utterance import Utterance
from cueline.actors.text import has_words
from cueline.messages.session import ErrorOccurred
from cueline.messages.speech import SynthesisStarted
from cueline.runtime.actor import Actor

_TEXT_STALL_TIMEOUT_MS = 500
_MAX_PRESYNTHESIZED_SAYS = 2


class Synthesizer:
    """The part of the SpeechQueue that talks to the TTS. It sends and spawns on behalf of `actor`."""

    def __init__(self, actor: Actor[Any], models: ModelGateway) -> None:
        self._actor = actor
        self._models = models
        self.is_error_phrase_used = False
        """If true, further failures are silent, so that retries do not repeat the error phrase."""

    def append_fixed_text(self, utterance: Utterance, text: str) -> None:
        """Add the complete `text` of a `say()` or a filler."""
        self._append_chunks(utterance, utterance.split_sentences(text))

    def append_reply_text(self, reply: Utterance, delta: str) -> None:
        """Add streamed LLM text. An empty `delta` flushes the buffered words."""
        tokenizer = reply.tokenizer
        if tokenizer is None:
            return
        self._append_chunks(reply, tokenizer.feed(delta) if delta else tokenizer.flush_words())
        reply.last_text_at_ms = self._actor.now()
        if delta and not reply.clauses:
            reply.set_speculative_text(tokenizer.probable_first_chunk)

    def end_reply_text(self, reply: Utterance, *, failed: bool) -> None:
        """Close the text of `reply`. If the LLM `failed` or wrote nothing, append the error phrase."""
        tokenizer = reply.tokenizer
        if tokenizer is None:
            return
        self._append_chunks(reply, tokenizer.flush_words() if failed else tokenizer.finish())
        reply.tokenizer = None
        if failed or not reply.clauses:
            self._fail_utterance(reply)

    def flush_stalled_text(self, utterance: Utterance, now_ms: int) -> int | None:
        """Flush buffered words if the LLM has stalled. Return the stall deadline while text is buffered."""
        if utterance.tokenizer is None or not utterance.tokenizer.has_buffered_text:
            return None
        deadline_ms = utterance.last_text_at_ms + _TEXT_STALL_TIMEOUT_MS
        if now_ms >= deadline_ms:
            self._append_chunks(utterance, utterance.tokenizer.flush_words())
        return deadline_ms

    def start_synthesis(self, utterances: Iterable[Utterance]) -> None:
        """Send a TTS request for each clause of `utterances` that will be needed soon."""
        actor = self._actor
        say_count = 0
        for utterance in utterances:
            if utterance.kind == "say":
                say_count += 1
                if say_count > _MAX_PRESYNTHESIZED_SAYS:
                    continue
            while clause := utterance.find_clause_to_synthesize():
                actor.send(SynthesisStarted(utterance.id, clause.id, clause.text))
                stream = self._models.synthesize(utterance.agent.number, clause.text)
                clause.task = actor.spawn(
                    read_tts_stream(utterance.id, clause.id, stream, actor.send_from_task)
                )

    def end_synthesis(self, utterance: Utterance, clause: Clause, *, failed: bool) -> None:
        """Mark `clause` as complete. If it `failed`, discard the rest of `utterance`."""
        clause.is_complete = True
        clause.has_failed = failed
        if failed and clause is not utterance.speculative_clause:
            # Text after a gap could mislead, as in "Do [not] take two."
            utterance.truncate_clauses(utterance.clauses.index(clause) + 1)
            self._fail_utterance(utterance)

    def _append_chunks(self, utterance: Utterance, chunks: list[TextChunk]) -> None:
        """Only the output of the `shape` hook is kept, so that is also what the history records."""
        if not utterance.agent.has_shape_hook:
            utterance.append_clauses(chunks)
            return
        for chunk in chunks:
            transformed = self._models.transform_text(utterance.agent.number, chunk.text)
            if transformed.error_message is not None:  # Untransformed text must never be spoken.
                self._actor.send(ErrorOccurred("hook", transformed.error_message))
                utterance.tokenizer = None
                self._fail_utterance(utterance)
                return
            if has_words(transformed.text):
                utterance.append_clauses([TextChunk(transformed.text, chunk.ends_sentence)])

    def _fail_utterance(self, utterance: Utterance) -> None:
        utterance.has_failed = True
        if utterance.clauses:
            utterance.clauses[-1].ends_sentence = True
        if utterance.kind != "filler" and not self.is_error_phrase_used:
            self.is_error_phrase_used = True
            error_phrase = utterance.agent.settings.language.trouble
            utterance.append_clauses(utterance.split_sentences(error_phrase), is_builtin=True)
