"""The TTS of a simulation, whose audio identifies each word."""

from collections.abc import AsyncIterator

from cueline.actors.text import join_words, split_words
from cueline.messages.audio import BYTES_PER_SAMPLE, INPUT_SAMPLE_RATE, Speech, Word, get_byte_offset
from cueline.runtime.clock import Clock
from cueline.simulator.checker.record import SessionRecord, Synthesis
from cueline.simulator.faults import FaultInjector, get_fault_delay_ms, get_output_limit, raise_or_stall

_FIRST_AUDIO_LATENCY_MS = 150
_CHARACTER_DURATION_MS = 60
_SYNTHESIS_SPEED = 4
"""Milliseconds of audio that are synthesized per millisecond."""
_OVERFLOW_SAMPLE_VALUE = 2**16 - 1
"""The sample value of every word after the unique values have run out."""


class ScriptedTTS:
    """Fills each word with a unique sample value, so that the checker can map played audio to its word."""

    def __init__(self, clock: Clock, faults: FaultInjector, record: SessionRecord, agent_name: str) -> None:
        self._clock = clock
        self._faults = faults
        self._record = record
        self._agent_name = agent_name

    async def synthesize(self, text: str) -> AsyncIterator[Speech]:
        """Yield one chunk per word of `text`, with word times."""
        fault = self._faults.inject_fault("tts")
        words = split_words(text)
        synthesis = Synthesis(
            start_ms=self._clock.now(),
            text=text,
            words=words,
            agent=self._agent_name,
            source_text=self._find_untransformed_text(text),
            has_fault=fault is not None,
        )
        self._record.syntheses.append(synthesis)
        first_audio_ms = synthesis.start_ms + get_fault_delay_ms(fault) + _FIRST_AUDIO_LATENCY_MS
        synthesized_ms = 0
        remaining_text = text
        try:
            for index, word in enumerate(words[: get_output_limit(fault)]):
                remaining_text = remaining_text.partition(word)[2]
                word_duration_ms = len(word) * _CHARACTER_DURATION_MS
                pause_ms = _CHARACTER_DURATION_MS if remaining_text[:1].isspace() else 0
                await self._clock.sleep_until(first_audio_ms + synthesized_ms / _SYNTHESIS_SPEED)
                sample_count = get_byte_offset(word_duration_ms + pause_ms) // BYTES_PER_SAMPLE
                pcm = self._allocate_sample(synthesis, index) * sample_count
                yield Speech(pcm, INPUT_SAMPLE_RATE, (Word(word, start_ms=0, end_ms=word_duration_ms),))
                synthesized_ms += word_duration_ms + pause_ms
            await raise_or_stall(fault)
        finally:
            synthesis.end_ms = self._clock.now()

    def _find_untransformed_text(self, text: str) -> str:
        """Return `text` as it was before the `shape` hook. On a retry, `text` is a sentence's suffix."""
        for transform in reversed(self._record.text_transforms):
            if transform.agent != self._agent_name or not f" {transform.output_text}".endswith(f" {text}"):
                continue
            skipped_word_count = len(split_words(transform.output_text)) - len(split_words(text))
            if skipped_word_count == 0:
                return transform.input_text
            original_words = split_words(transform.input_text)
            first_index = min(skipped_word_count, len(original_words) - 1)
            return join_words(original_words[first_index:])
        return text

    def _allocate_sample(self, synthesis: Synthesis, word_index: int) -> bytes:
        sample_value = min(len(self._record.words_by_sample) + 1, _OVERFLOW_SAMPLE_VALUE)
        sample = sample_value.to_bytes(BYTES_PER_SAMPLE, "little")
        if sample_value != _OVERFLOW_SAMPLE_VALUE:
            self._record.words_by_sample[sample] = (synthesis, word_index)
        return sample
