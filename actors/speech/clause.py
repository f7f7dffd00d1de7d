"""One TTS request of an utterance, and the audio that it has produced."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field

from cueline.actors.speech.tags import strip_tags
from cueline.actors.speech.word_times import TagWordFilter, WordTimeEstimator
from cueline.messages.audio import Speech
from cueline.messages.base import Message
from cueline.messages.session import ErrorOccurred
from cueline.messages.speech import AudioSynthesized, SynthesisEnded


@dataclass(slots=True, eq=False)
class Clause:
    """A sentence or part of a sentence that is synthesized as a unit."""

    id: int
    """Unique within the utterance."""
    text: str
    """The input of the TTS. It has tags only if the `shape` hook added them."""
    ends_sentence: bool
    is_builtin: bool = False
    """Whether it is a built-in phrase that was inserted into the utterance."""
    task: asyncio.Task[None] | None = None
    has_audio: bool = False
    """Whether any audio has arrived, including audio that has been sent on."""
    has_started_playout: bool = False
    is_complete: bool = False
    """Whether synthesis has ended, successfully or not."""
    has_failed: bool = False
    unsent_chunks: list[Speech] = field(default_factory=list)
    spoken_text: str = field(init=False)
    """`text` without tags, as the history and the captions show it."""
    _word_estimator: WordTimeEstimator | None = None
    _tag_filter: TagWordFilter | None = None
    _sample_rate: int = 0

    def __post_init__(self) -> None:
        self.spoken_text = strip_tags(self.text)
        if self.spoken_text != self.text:
            self._tag_filter = TagWordFilter(self.text)

    def append_audio(self, chunk: Speech) -> None:
        """Buffer `chunk`. If the first chunk has no word times, all word times are estimated."""
        if not self.has_audio and not chunk.words:
            self._word_estimator = WordTimeEstimator(self.text)
        self.unsent_chunks.append(self._tag_filter.filter_words(chunk) if self._tag_filter else chunk)
        self.has_audio = True
        self._sample_rate = chunk.sample_rate

    def take_audio(self) -> Iterator[Speech]:
        """Remove and yield the buffered chunks, with word times."""
        chunks = self.unsent_chunks
        self.unsent_chunks = []
        if self._word_estimator is None:
            yield from chunks
            return
        is_duration_known = self.is_complete and not self.has_failed
        remaining_ms = sum(chunk.duration_ms for chunk in chunks)
        for chunk in chunks:
            yield self._word_estimator.add_word_times(chunk, remaining_ms if is_duration_known else None)
            remaining_ms -= chunk.duration_ms
        if is_duration_known and (remaining_words := self._word_estimator.take_remaining_words()):
            yield Speech(b"", self._sample_rate, remaining_words)

    def cancel_synthesis(self) -> None:
        """Cancel the TTS request, if it has been sent."""
        if self.task:
            self.task.cancel()


async def read_tts_stream(
    utterance_id: str, clause_id: int, stream: AsyncIterator[Speech], report: Callable[[Message], None]
) -> None:
    """Report each chunk of `stream`, and then how it ended."""
    try:
        async for chunk in stream:
            report(AudioSynthesized(utterance_id, clause_id, chunk))
    except Exception as error:
        report(SynthesisEnded(utterance_id, clause_id, failed=True))
        report(ErrorOccurred("tts", str(error)))
    else:
        report(SynthesisEnded(utterance_id, clause_id))
