"""Timeouts, retries and fallbacks for a session's TTS providers."""

import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, nullcontext

from msgspec.structs import replace

from cueline.actors.protocols import TTS
from cueline.actors.text import has_words
from cueline.messages.audio import BYTES_PER_SAMPLE, Speech, Word
from cueline.messages.settings import Settings
from cueline.providers.capabilities import get_capabilities
from cueline.providers.failover.attempts import FailoverList, FailureTimes
from cueline.providers.failover.retry_deduplication import get_unsynthesized_text, is_audio_truncated
from cueline.providers.failover.synthesis_scheduler import SynthesisScheduler
from cueline.providers.failover.timeouts import iterate_with_timeouts


class FallbackTTS:
    """A TTS that fails over between `providers`.

    With a `scheduler`, each synthesis counts as live speech and preempts that scheduler's prefetches.
    """

    def __init__(
        self,
        providers: Sequence[TTS],
        settings: Settings,
        failure_times: FailureTimes | None = None,
        scheduler: SynthesisScheduler | None = None,
    ) -> None:
        self._failover_list = FailoverList(providers, settings.attempts, failure_times)
        self._timeout_ms = settings.audio_ms
        self._scheduler = scheduler

    async def synthesize(self, text: str) -> AsyncIterator[Speech]:
        """Yield the audio of `text`. After a failure, the next attempt starts at the first missing word.

        Raises:
            ProviderError: Every attempt failed.
        """
        with self._scheduler.preempt_prefetches() if self._scheduler else nullcontext():
            for attempt_number in itertools.count(1):
                tts = self._failover_list.preferred
                emitted_chunks: list[Speech] = []
                try:
                    normalizer = _ChunkNormalizer()
                    async with aclosing(self._open_stream(tts, text)) as raw_chunks:
                        async for raw_chunk in raw_chunks:
                            chunk = normalizer.normalize_chunk(raw_chunk)
                            if chunk.pcm:
                                emitted_chunks.append(chunk)
                                yield chunk
                    if is_audio_truncated(text, emitted_chunks):
                        raise ValueError("the audio ended before the end of the text")
                    return
                except BaseException as error:
                    await self._failover_list.handle_failure(tts, error, attempt_number)
                text = get_unsynthesized_text(text, emitted_chunks)
                if not has_words(text):
                    return

    def _open_stream(self, tts: TTS, text: str) -> AsyncGenerator[Speech]:
        timeout_ms = max(self._timeout_ms, get_capabilities(tts).min_timeout_ms)
        return iterate_with_timeouts(
            functools.partial(tts.synthesize, text), first_timeout_ms=timeout_ms, next_timeout_ms=timeout_ms
        )


class _ChunkNormalizer:
    """Gives the chunks of one attempt whole samples, an integer sample rate and integer word times."""

    def __init__(self) -> None:
        self._partial_sample = b""  # A network read can end in the middle of a sample.

    def normalize_chunk(self, chunk: Speech) -> Speech:
        if self._partial_sample or len(chunk.pcm) % BYTES_PER_SAMPLE:
            pcm = self._partial_sample + chunk.pcm
            aligned_size = len(pcm) - len(pcm) % BYTES_PER_SAMPLE
            chunk = replace(chunk, pcm=pcm[:aligned_size])
            self._partial_sample = pcm[aligned_size:]
        if chunk.sample_rate <= 0:
            raise ValueError(f"sample_rate must be greater than 0, got {chunk.sample_rate}")
        if not chunk.words and type(chunk.sample_rate) is int:
            return chunk
        words = tuple(Word(word.text, round(word.start_ms), round(word.end_ms)) for word in chunk.words)
        return Speech(chunk.pcm, round(chunk.sample_rate), words)
