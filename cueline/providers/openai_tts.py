"""A TTS client for any server that implements OpenAI's `/audio/speech`."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from cueline.messages.audio import BYTES_PER_SAMPLE, Speech, get_byte_offset
from cueline.providers._openai.endpoint import Endpoint, get_content_type
from cueline.providers.openai_errors import ServiceError
from cueline.providers.vendors import OPENAI_URL

DEFAULT_VOICE = "alloy"
DEFAULT_MODEL = "gpt-4o-mini-tts"

_CHUNK_MS = 40
# A denylist, because servers use many content types for raw PCM. These would play as loud noise.
_NON_PCM_MARKERS = ("text/", "json", "mpeg", "mp3", "mp4", "wav", "ogg", "opus", "flac", "aac", "webm")


class OpenAITTS:
    """A TTS that streams raw PCM from an OpenAI-compatible server.

    Args:
        voice: The server's name for the voice.
        model: The server's name for the model.
        base_url: The URL under which `/audio/speech` is served.
        api_key: The bearer token, as for `OpenAIChat`.
        sample_rate: The sample rate of the server's PCM in Hz, which the response does not state.
        options: Fields to add to every request body, such as `{"speed": 1.1}`.
        headers: Headers to add to every request.
        keep_alive: Whether to reuse connections. The default is true for HTTPS.

    Raises:
        ValueError: `sample_rate` is not positive, `base_url` is not an HTTP URL, or `api_key` or a header
            is not printable ASCII.
    """

    def __init__(
        self,
        voice: str = DEFAULT_VOICE,
        model: str = DEFAULT_MODEL,
        base_url: str = OPENAI_URL,
        api_key: str | None = None,
        *,
        sample_rate: int = 24_000,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        keep_alive: bool | None = None,
    ) -> None:
        if sample_rate <= 0:
            raise ValueError(f"sample_rate must be above 0, not {sample_rate}")
        self.voice = voice
        self.model = model
        self._endpoint = Endpoint(
            model, base_url, "/audio/speech", api_key=api_key, headers=headers, keep_alive=keep_alive
        )
        self._sample_rate = sample_rate
        self._body_fields = {**(options or {}), "model": model, "response_format": "pcm"}

    def __repr__(self) -> str:
        return f"OpenAITTS({self.voice!r}, {self.model!r}, base_url={self._endpoint.redacted_url!r})"

    async def load(self) -> None:
        """Create the HTTP client. Raises `ServiceError` if the vendor's API key is not set."""
        await self._endpoint.get_client()

    async def synthesize(self, text: str) -> AsyncGenerator[Speech]:
        """Yield the audio for `text` as it arrives, without word times.

        Raises:
            ServiceError: The request failed, or the response is not raw PCM.
        """
        body = self._body_fields | {"voice": self.voice, "input": text}
        async with self._endpoint.post(accept="application/octet-stream", json=body) as response:
            content_type = get_content_type(response)
            if any(marker in content_type for marker in _NON_PCM_MARKERS):
                raise ServiceError(f"answered with {content_type}, not PCM")
            async for pcm in response.aiter_bytes(get_byte_offset(_CHUNK_MS, self._sample_rate)):
                aligned_length = len(pcm) - len(pcm) % BYTES_PER_SAMPLE
                yield Speech(pcm[:aligned_length], self._sample_rate)
