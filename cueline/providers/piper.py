"""Speech synthesis with Piper, including word times."""

import asyncio
import itertools
import json
import math
import os
import re
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cueline.extras import require_extra
from cueline.messages.audio import Speech, Word
from cueline.providers._local import store
from cueline.providers._local.inference import (
    LOG_SEVERITY_FATAL,
    RunOptions,
    Samples,
    open_onnx_session,
    to_pcm,
)
from cueline.providers._local.phoneme_alignment import align_words
from cueline.providers.failover.synthesis_scheduler import is_prefetching
from cueline.providers.load_progress import report_progress
from cueline.providers.loading import ModelError, load_once

with require_extra("local"):
    import numpy as np
    import onnx
    from piper_tts import PiperConfig, PiperVoice
    from piper_tts.patch_voice_with_alignment import add_alignment_output

DEFAULT_VOICE = "en_US-ljspeech-medium"

_VOICES_REPO = "rhasspy/piper-voices"
_VOICE_NAME_PATTERN = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<name>\w+)-(?P<quality>\w+)")
_PEAK_AMPLITUDE = 0.9
_MIN_AUDIBLE_AMPLITUDE = 0.02
_LEADING_SILENCE_MS = 30
_INFERENCE_THREAD_COUNT = 2
_START_SYMBOL = "^"
_END_SYMBOL = "$"
_PAD_SYMBOL = "_"

_live_executor = ThreadPoolExecutor(os.cpu_count(), "cueline-tts")
# A separate queue, so that one session's live speech never waits behind another's cached phrases.
_prefetch_executor = ThreadPoolExecutor(1, "cueline-tts-prefetch")


@dataclass
class _Sentence:
    phonemes: list[str]
    word_spans: list[tuple[str, range]] = field(default_factory=list)
    """Each word that starts in this sentence, with its range of indexes in `phonemes`."""


class Piper:
    """A TTS that runs a Piper voice on this machine.

    Args:
        voice: A Piper voice name, an .onnx file with its .onnx.json next to it, or a directory with both.
        speed: The speaking rate. Values above 1 are faster.
        variation: Scales the randomness of tone and rhythm. At 0, synthesis is deterministic.
        speaker: The speaker index, for a multi-speaker voice.

    Raises:
        ValueError: `speed` is not positive.
    """

    # No timeout applies: synthesis is a finite computation, and a retry would queue behind the same work.
    patience_ms = math.inf

    def __init__(
        self,
        voice: str | os.PathLike[str] = DEFAULT_VOICE,
        *,
        speed: float = 1.0,
        variation: float = 1.0,
        speaker: int = 0,
    ) -> None:
        if speed <= 0:
            raise ValueError(f"speed must be greater than 0, got {speed}")
        self.voice = os.fspath(voice)
        self.speed = speed
        self.variation = variation
        self.speaker = speaker

    async def load(self) -> None:
        """Load the voice, once per process.

        Raises:
            ModelError: The voice cannot be found, downloaded or read, or has no such `speaker`.
        """
        await self._get_model()

    async def synthesize(self, text: str) -> AsyncGenerator[Speech]:
        """Yield one chunk of audio for each sentence of `text`. Cancellation stops the inference."""
        model = await self._get_model()
        executor = _prefetch_executor if is_prefetching.get() else _live_executor
        run_options = RunOptions()
        run_options.log_severity_level = LOG_SEVERITY_FATAL  # Otherwise each cancellation logs an error.
        try:
            for sentence in await asyncio.wrap_future(executor.submit(_phonemize_sentences, model, text)):
                future = executor.submit(self._synthesize_sentence, model, sentence, run_options)
                yield await asyncio.wrap_future(future)
        finally:
            run_options.terminate = True

    async def _get_model(self) -> PiperVoice:
        model = await load_once(_load_voice, self.voice)
        if not 0 <= self.speaker < max(model.config.num_speakers, 1):
            raise ModelError(f"{self.voice} has no speaker {self.speaker}")
        return model

    def _synthesize_sentence(self, model: PiperVoice, sentence: _Sentence, run_options: RunOptions) -> Speech:
        config = model.config
        phoneme_ids = model.phonemes_to_ids(sentence.phonemes)
        scales = [
            config.noise_scale * self.variation,
            config.length_scale / self.speed,
            config.noise_w_scale * self.variation,
        ]
        inputs = {
            "input": np.array([phoneme_ids], np.int64),
            "input_lengths": np.array([len(phoneme_ids)], np.int64),
            "scales": np.array(scales, np.float32),
        }
        if config.num_speakers > 1:
            inputs["sid"] = np.array([self.speaker], np.int64)
        # Piper's own synthesis method accepts no `RunOptions`, so it cannot be terminated.
        waveform, *alignment_outputs = model.session.run(None, inputs, run_options)

        gain = _PEAK_AMPLITUDE / max(np.abs(waveform).max(), _MIN_AUDIBLE_AMPLITUDE)
        samples = waveform.ravel() * gain
        first_audible_index = int(np.argmax(np.abs(samples) > _MIN_AUDIBLE_AMPLITUDE))
        start_index = max(0, first_audible_index - _LEADING_SILENCE_MS * config.sample_rate // 1000)
        words: tuple[Word, ...] = ()
        if alignment_outputs:
            words = _compute_word_times(config, sentence, alignment_outputs[0].ravel(), start_index)
        return Speech(to_pcm(samples[start_index:]), config.sample_rate, words)


def _phonemize_text(model: PiperVoice, text: str) -> list[list[str]]:
    """Return the phonemes of each sentence, without those that the voice does not support."""
    supported_phonemes = model.config.phoneme_id_map
    escaped_text = text.replace("[[", "[")  # Piper parses the text after "[[" as phonemes.
    return [
        [phoneme for phoneme in phonemes if phoneme in supported_phonemes]
        for phonemes in model.phonemize(escaped_text)
    ]


def _phonemize_sentences(model: PiperVoice, text: str) -> list[_Sentence]:
    sentences = [
        _Sentence(phonemes)
        for phonemes in _phonemize_text(model, text)
        if any(phoneme.isalpha() for phoneme in phonemes)
    ]
    words = text.split()
    word_phonemes = [list(itertools.chain(*_phonemize_text(model, word))) for word in words]
    spans = align_words(word_phonemes, [phoneme for sentence in sentences for phoneme in sentence.phonemes])

    sentence_index = 0
    sentence_offset = 0
    for word, span in zip(words, spans, strict=False):  # `spans` is empty if the alignment failed.
        sentence = sentences[sentence_index]
        while sentence is not sentences[-1] and span.start >= sentence_offset + len(sentence.phonemes):
            sentence_offset += len(sentence.phonemes)
            sentence_index += 1
            sentence = sentences[sentence_index]
        stop_index = min(span.stop - sentence_offset, len(sentence.phonemes))
        sentence.word_spans.append((word, range(span.start - sentence_offset, stop_index)))
    return sentences


def _compute_word_times(
    config: PiperConfig, sentence: _Sentence, frame_counts: Samples, trimmed_sample_count: int
) -> tuple[Word, ...]:
    """Convert `frame_counts`, the duration of each phoneme id, to word times.

    The ids of the start symbol and of each phoneme are followed by the ids of the pad symbol.
    """
    id_map = config.phoneme_id_map
    symbols = [_START_SYMBOL, *sentence.phonemes]
    id_counts = (len(id_map[symbol]) + len(id_map[_PAD_SYMBOL]) for symbol in symbols)
    first_id_indexes = list(itertools.accumulate(id_counts))
    if first_id_indexes[-1] + len(id_map[_END_SYMBOL]) != len(frame_counts):
        return ()
    end_samples = np.cumsum(frame_counts) * config.hop_length - trimmed_sample_count
    start_times_ms = [
        max(0, int(end_samples[id_index - 1] * 1000 / config.sample_rate)) for id_index in first_id_indexes
    ]
    return tuple(
        Word(text, start_times_ms[span.start], start_times_ms[span.stop])
        for text, span in sentence.word_spans
    )


def _load_voice(voice: str) -> PiperVoice:
    model_path = store.find_local_file(voice, "*.onnx") or _download_voice(voice)
    with report_progress(f"Loading {voice}"):
        return _open_voice(model_path)


def _open_voice(model_path: Path) -> PiperVoice:
    try:
        config = PiperConfig.from_dict(json.loads(Path(f"{model_path}.json").read_bytes()))
        onnx_model = onnx.load(model_path)
    except Exception as error:
        raise ModelError(f"Cannot read {model_path} as a Piper voice", error) from error
    with suppress(ValueError):  # The graph already outputs durations, or does not compute any.
        add_alignment_output(onnx_model)
    session = open_onnx_session(
        model_path, thread_count=_INFERENCE_THREAD_COUNT, serialized_model=onnx_model.SerializeToString()
    )
    model = PiperVoice(session, config, download_dir=store.get_cache_directory())
    model.phonemize("a")  # Initializes the phonemizer.
    return model


def _download_voice(voice: str) -> Path:
    name_match = _VOICE_NAME_PATTERN.fullmatch(voice)
    if name_match is None:
        raise ModelError(f"{voice!r} is not a file, a directory or a voice name like {DEFAULT_VOICE}")
    filename = name_match.expand(rf"\g<language>/\g<locale>/\g<name>/\g<quality>/{voice}.onnx")
    return store.download_files(_VOICES_REPO, filename, f"{filename}.json")
