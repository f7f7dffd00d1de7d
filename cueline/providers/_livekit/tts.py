"""Adapts a LiveKit TTS plugin to the `TTS` protocol."""

import dataclasses
import hashlib
import re
from collections.abc import AsyncGenerator, Iterator
from enum import Enum
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from cueline.extras import require_extra
from cueline.messages.audio import Speech
from cueline.providers._livekit.invocation import NO_RETRIES, run_in_http_context, wrap_plugin_errors
from cueline.providers._livekit.word_times import WordAligner

with require_extra("livekit"):
    from livekit.agents import tts
    from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT

_OPTION_NAME_PATTERN = re.compile("opt|config|setting|param|voice")


class LiveKitTTS:
    """A TTS that synthesizes with `plugin`. The plugin's errors are raised as `PluginError`."""

    _instances_by_plugin_id: ClassVar[WeakValueDictionary[int, LiveKitTTS]] = WeakValueDictionary()

    def __init__(self, plugin: tts.TTS[Any]) -> None:
        self.plugin = plugin

    @classmethod
    def get_shared(cls, plugin: tts.TTS[Any]) -> LiveKitTTS:
        """Return the one wrapper of `plugin`. Sessions share it, since the phrase cache keys on identity."""
        return cls._instances_by_plugin_id.setdefault(id(plugin), cls(plugin))

    @property
    def voice(self) -> str:
        """A cache key for the plugin's options. It is a digest, because they may include an API key."""
        options = list(_collect_options(self.plugin))
        return hashlib.sha256(repr(options).encode()).hexdigest()

    async def load(self) -> None:
        """Prewarm the plugin's connection."""
        with wrap_plugin_errors(self.plugin):
            await run_in_http_context(self.plugin.prewarm)

    async def synthesize(self, text: str) -> AsyncGenerator[Speech]:
        """Yield the first audio channel for `text`, with word times if the plugin reports them."""
        aligner = WordAligner(text) if self.plugin.capabilities.aligned_transcript else None
        with wrap_plugin_errors(self.plugin):
            stream = await run_in_http_context(lambda: self._open_stream(text))
            async with stream:
                async for audio in stream:
                    frame = audio.frame
                    chunk = Speech(frame.data[:: frame.num_channels].tobytes(), frame.sample_rate)
                    if aligner is not None:
                        aligner.add_timed_text(frame.userdata.get(USERDATA_TIMED_TRANSCRIPT, ()))
                        chunk = aligner.align_chunk(chunk, is_last=audio.is_final)
                    yield chunk

    def _open_stream(self, text: str) -> tts.ChunkedStream | tts.SynthesizeStream:
        """Prefer the streaming interface, which has the prewarmed connection and the word times."""
        if not self.plugin.capabilities.streaming:
            return self.plugin.synthesize(text, conn_options=NO_RETRIES)
        stream = self.plugin.stream(conn_options=NO_RETRIES)
        stream.push_text(text)
        stream.end_input()
        return stream


def _collect_options(plugin: tts.TTS[Any]) -> Iterator[object]:
    """Plugins have no common interface for their options. A false positive costs only a cache miss."""
    for name, value in vars(plugin).items():
        elements = value if isinstance(value, list | tuple) else [value]
        for element in elements:
            if isinstance(element, tts.TTS):  # LiveKit's adapters wrap other plugins.
                yield from _collect_options(element)
            elif isinstance(element, str | int | float | Enum):
                yield name, element
            elif _OPTION_NAME_PATTERN.search(name) or dataclasses.is_dataclass(element):
                yield name, element, getattr(element, "__dict__", None)
