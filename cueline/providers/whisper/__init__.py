"""Streaming speech recognition with Whisper, a model that transcribes only whole clips."""

import asyncio
import os
import threading

from cueline.providers.loading import ModelError, load_once
from cueline.providers.segmented_stream import SegmentedSTTStream
from cueline.providers.whisper.model import Recognizer

ENGLISH_MODEL = "openai/whisper-base.en"
MULTILINGUAL_MODEL = "openai/whisper-base"


class Whisper:
    """An STT that runs Whisper on this machine.

    Args:
        model: A hub name or a directory. The default is `ENGLISH_MODEL` or `MULTILINGUAL_MODEL`, depending
            on `language`.
        language: A code such as "de", or None to detect the language of each segment.
        threads: The thread count for one transcription. Sessions share the model, and their requests queue.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        language: str | None = "en",
        *,
        threads: int = 2,
    ) -> None:
        default_model = ENGLISH_MODEL if language == "en" else MULTILINGUAL_MODEL
        self.model = default_model if model is None else os.fspath(model)
        self.language = language
        self._thread_count = threads

    async def load(self) -> None:
        """Load the model, once per process.

        Raises:
            ModelError: The model cannot be found, downloaded or read, or does not support `language`.
        """
        await self._get_recognizer()

    def open(self) -> SegmentedSTTStream:
        """Return a new stream for one session."""
        return SegmentedSTTStream(self._transcribe)

    async def _transcribe(self, pcm: bytes) -> str:
        recognizer = await self._get_recognizer()
        cancel_event = threading.Event()
        try:
            future = recognizer.executor.submit(recognizer.transcribe, pcm, self.language, cancel_event)
            return await asyncio.wrap_future(future)
        finally:
            cancel_event.set()

    async def _get_recognizer(self) -> Recognizer:
        recognizer = await load_once(Recognizer, self.model, self._thread_count)
        if self.language is not None and self.language not in recognizer.languages:
            raise ModelError(f"{self.model} does not support the language {self.language!r}")
        return recognizer
