"""Transcribes one clip with Whisper, and filters out hallucinated text."""

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from cueline.extras import require_extra
from cueline.messages.audio import BYTES_PER_SAMPLE, INPUT_SAMPLE_RATE
from cueline.providers._local import store
from cueline.providers._local.inference import Samples, to_samples
from cueline.providers.confidence import is_whisper_hallucination
from cueline.providers.load_progress import report_progress
from cueline.providers.loading import ModelError
from cueline.providers.whisper import conversion

with require_extra("local"):
    import numpy as np
    from faster_whisper import WhisperModel
    from faster_whisper.tokenizer import Tokenizer

# Whisper was trained on 30 s windows. A shorter window is much faster, and works if it ends in silence.
_FULL_WINDOW_S = 30
_MIN_WINDOW_S = 10
_TRAILING_SILENCE_S = 4
_MAX_TOKENS_PER_SECOND = 14
_TOKEN_LIMIT_MARGIN_S = 2
_MAX_COMPRESSION_RATIO = 2.4


class _Hypothesis(NamedTuple):
    text: str
    log_probability: float
    no_speech_probability: float
    has_reached_token_limit: bool = False
    """Decoding was stopped at more tokens than a person can speak in the clip's duration."""

    @property
    def is_noise(self) -> bool:
        """Uses no phrase blocklist, since callers also say "Thank you.", Whisper's usual hallucination."""
        has_words = any(character.isalnum() for character in self.text)
        return not has_words or is_whisper_hallucination(
            log_probability=self.log_probability, no_speech_probability=self.no_speech_probability
        )

    @property
    def is_repetitive(self) -> bool:
        encoded_text = self.text.encode()
        compression_ratio = len(encoded_text) / len(zlib.compress(encoded_text))
        return self.has_reached_token_limit or compression_ratio > _MAX_COMPRESSION_RATIO


_EMPTY_HYPOTHESIS = _Hypothesis(text="", log_probability=0, no_speech_probability=1)


def truncate_repetition(text: str) -> str:
    """If `text` ends in a repeating phrase, truncate it after the phrase's first occurrence."""
    words = text.split()
    # The last word is excluded, since it may be incomplete.
    normalized_words = [word.strip(".,!?").casefold() for word in words[:-1]]
    for start_index in range(len(normalized_words)):
        suffix = normalized_words[start_index:]
        for period in range(1, len(suffix) // 2 + 1):
            if suffix[period:] == suffix[:-period]:
                return " ".join(words[: start_index + period])
    return text


class Recognizer:
    """A loaded Whisper model, with the single-thread `executor` on which `transcribe` must run."""

    def __init__(self, model: str, thread_count: int) -> None:
        model_directory = _resolve_model_directory(model)
        self.executor = ThreadPoolExecutor(1, "cueline-stt")
        with report_progress(f"Loading {model}"):
            self._whisper = _open_model(model_directory, thread_count)
            self.transcribe(
                bytes(BYTES_PER_SAMPLE), "en", threading.Event()
            )  # Warm-up: the first run is slow.
        self.languages: list[str] = self._whisper.supported_languages

    def transcribe(self, pcm: bytes, language: str | None, cancel_event: threading.Event) -> str:
        """Return the text of `pcm`, or "" for noise. This blocks, and checks `cancel_event` between steps."""
        samples = to_samples(pcm)
        window_s = max(_MIN_WINDOW_S, len(samples) // INPUT_SAMPLE_RATE + _TRAILING_SILENCE_S)
        hypothesis = self._decode_window(samples, window_s, language, cancel_event)
        if hypothesis.is_repetitive and not hypothesis.is_noise:
            hypothesis = self._decode_window(samples, _FULL_WINDOW_S, language, cancel_event)
        if hypothesis.is_noise:
            return ""
        return truncate_repetition(hypothesis.text) if hypothesis.has_reached_token_limit else hypothesis.text

    def _decode_window(
        self, samples: Samples, window_s: int, language: str | None, cancel_event: threading.Event
    ) -> _Hypothesis:
        if cancel_event.is_set():
            return _EMPTY_HYPOTHESIS
        whisper = self._whisper
        padded_samples = np.pad(samples, (0, window_s * INPUT_SAMPLE_RATE - len(samples)))
        encoder_output = whisper.encode(whisper.feature_extractor(padded_samples, padding=0))
        if cancel_event.is_set():
            return _EMPTY_HYPOTHESIS

        is_multilingual = whisper.model.is_multilingual
        if is_multilingual and language is None:
            language_token, _ = whisper.model.detect_language(encoder_output)[0][0]
            language = language_token.strip("<|>")
        tokenizer = Tokenizer(whisper.hf_tokenizer, is_multilingual, "transcribe", language)
        prompt = whisper.get_prompt(tokenizer, [], without_timestamps=True)
        max_tokens = _MAX_TOKENS_PER_SECOND * (len(samples) // INPUT_SAMPLE_RATE + _TOKEN_LIMIT_MARGIN_S)
        (result,) = whisper.model.generate(
            encoder_output,
            [prompt],
            beam_size=1,
            max_length=2 * max_tokens,  # CTranslate2 generates at most half of `max_length`.
            return_scores=True,
            return_no_speech_prob=True,
        )
        token_ids = result.sequences_ids[0]
        return _Hypothesis(
            text=tokenizer.decode(token_ids).strip(),
            log_probability=result.scores[0],
            no_speech_probability=result.no_speech_prob,
            has_reached_token_limit=len(token_ids) >= max_tokens - 1,
        )


def _open_model(directory: Path, thread_count: int) -> WhisperModel:
    try:
        return WhisperModel(str(directory), device="cpu", compute_type="int8", cpu_threads=thread_count)
    except Exception as error:
        raise ModelError(f"Cannot read {directory} as a Whisper model", error) from error


def _resolve_model_directory(model: str) -> Path:
    directory = store.find_local_path(model)
    if directory is None or not conversion.is_converted(directory):
        directory = store.convert_model(
            model, conversion.FILE_PATTERNS, conversion.convert_checkpoint, conversion.FORMAT_VERSION
        )
    if not (directory / "tokenizer.json").is_file():  # Otherwise faster-whisper silently downloads one.
        raise ModelError(f"Cannot use {model}: tokenizer.json is missing")
    return directory
