"""An STT client for any server that implements OpenAI's `/audio/transcriptions`."""

import asyncio
import io
import statistics
import wave
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec

from cueline.messages.audio import BYTES_PER_SAMPLE, INPUT_SAMPLE_RATE
from cueline.providers._openai.endpoint import Endpoint
from cueline.providers.confidence import is_whisper_hallucination
from cueline.providers.openai_errors import ServiceError, parse_error_message
from cueline.providers.segmentation import LOW_COST_OPTIONS, LOW_LATENCY_OPTIONS
from cueline.providers.segmented_stream import SegmentedSTTStream
from cueline.providers.vendors import OPENAI_URL, VENDORS

_MIN_MEAN_LOG_PROBABILITY = -1
_INVALID_REQUEST_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_CONTENT)


class _Token(msgspec.Struct):
    logprob: float | None = None


class _Segment(msgspec.Struct):
    avg_logprob: float | None = None
    no_speech_prob: float | None = None

    @property
    def is_noise(self) -> bool:
        return is_whisper_hallucination(
            log_probability=self.avg_logprob or 0, no_speech_probability=self.no_speech_prob or 0
        )


class _Transcription(msgspec.Struct):
    text: str
    segments: list[_Segment] | None = None
    logprobs: list[_Token] | None = None

    @property
    def is_noise(self) -> bool:
        """Applies to the whole text, since removing a part of it could change its meaning."""
        if self.segments:
            return all(segment.is_noise for segment in self.segments)
        log_probabilities = [token.logprob for token in self.logprobs or () if token.logprob is not None]
        return bool(log_probabilities) and statistics.fmean(log_probabilities) < _MIN_MEAN_LOG_PROBABILITY


class OpenAISTT:
    """An STT that uploads each segment of the caller's speech as a WAV file.

    Args:
        model: The server's name for the model.
        base_url: The URL under which `/audio/transcriptions` is served.
        api_key: The bearer token, as for `OpenAIChat`.
        language: A language code such as "de", or None to let the server detect it.
        interims: Whether to transcribe while the caller is speaking, which takes more requests.
        timeout_ms: The time limit for one request.
        options: Additional form fields, such as `{"prompt": "Dr Okafor"}`.
        headers: Headers to add to every request.
        keep_alive: Whether to reuse connections. The default is true for HTTPS.

    Raises:
        ValueError: `base_url` is not an HTTP URL, or `api_key` or a header is not printable ASCII.
    """

    def __init__(
        self,
        model: str = VENDORS["openai"].stt_model,
        base_url: str = OPENAI_URL,
        api_key: str | None = None,
        *,
        language: str | None = "en",
        interims: bool = False,
        timeout_ms: int = 5000,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        keep_alive: bool | None = None,
    ) -> None:
        self.model = model
        self._endpoint = Endpoint(
            model, base_url, "/audio/transcriptions", api_key=api_key, headers=headers, keep_alive=keep_alive
        )
        self._segmentation_options = LOW_LATENCY_OPTIONS if interims else LOW_COST_OPTIONS
        self._timeout_ms = timeout_ms
        self._form_fields = _build_form_fields(model, language, options or {})
        self._confidence_fields = _build_confidence_fields(model)

    def __repr__(self) -> str:
        return f"OpenAISTT({self.model!r}, base_url={self._endpoint.redacted_url!r})"

    async def load(self) -> None:
        """Create the HTTP client. Raises `ServiceError` if the vendor's API key is not set."""
        await self._endpoint.get_client()

    def open(self) -> SegmentedSTTStream:
        """Return a new transcription stream for one session."""
        return SegmentedSTTStream(self._transcribe_audio, self._segmentation_options)

    async def _transcribe_audio(self, pcm: bytes) -> str:
        try:
            # No other timeout covers an STT that never responds.
            async with asyncio.timeout(self._timeout_ms / 1000):
                return await self._transcribe_wav(_encode_wav(pcm))
        except TimeoutError:
            raise TimeoutError(f"{self.model} returned no transcript within {self._timeout_ms} ms") from None

    async def _transcribe_wav(self, wav: bytes) -> str:
        confidence_fields = self._confidence_fields
        try:
            transcription = await self._upload_wav(wav, self._form_fields | confidence_fields)
        except ServiceError as error:
            if not confidence_fields or error.status not in _INVALID_REQUEST_STATUSES:
                raise
            transcription = await self._upload_wav(wav, self._form_fields)
            self._confidence_fields = {}  # the server accepts the request only without them
        return "" if transcription.is_noise else transcription.text.strip()

    async def _upload_wav(self, wav: bytes, form_fields: Mapping[str, Any]) -> _Transcription:
        files = {"file": ("speech.wav", wav, "audio/wav")}
        async with self._endpoint.post(accept="application/json", data=form_fields, files=files) as response:
            try:
                return msgspec.json.decode(await response.aread(), type=_Transcription)
            except msgspec.DecodeError:
                message = parse_error_message(response.text)
                raise ServiceError(f"answered with no transcript: {message}") from None


def _build_form_fields(model: str, language: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    fields = {**options, "model": model, "response_format": "json"}
    if language and "language" not in fields and "languages" not in fields:
        if "gpt-transcribe" in model:
            fields["languages"] = [language]
        else:
            fields["language"] = language
    return {f"{name}[]" if isinstance(value, list | tuple) else name: value for name, value in fields.items()}


def _build_confidence_fields(model: str) -> dict[str, Any]:
    """Return the form fields that make `model` report its confidence, if it is known to have any."""
    model_name = model.lower()
    if "whisper" in model_name:
        return {"response_format": "verbose_json"}
    if "gpt-" in model_name and "diarize" not in model_name:
        return {"include[]": ["logprobs"]}
    return {}


def _encode_wav(pcm: bytes) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(BYTES_PER_SAMPLE)
        wav.setframerate(INPUT_SAMPLE_RATE)
        wav.writeframes(pcm)
    return buffer.getvalue()
