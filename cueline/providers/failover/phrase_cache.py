"""Caches the audio of an agent's fixed phrases, for all sessions in the process that use the same voice."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from typing import NamedTuple

from cueline.actors.protocols import TTS
from cueline.messages.audio import Speech
from cueline.providers.capabilities import ProviderWrapper
from cueline.providers.failover.retry_deduplication import is_audio_truncated


class _CacheKey(NamedTuple):
    tts_id: int
    voice_repr: str
    text: str


class _CacheEntry(NamedTuple):
    chunks: tuple[Speech, ...]
    tts: TTS
    """Referenced so that no other object can reuse the key's `tts_id`."""


class PhraseStore:
    """An LRU cache of synthesized phrases, bounded by `max_phrases` and by `max_bytes` of audio."""

    def __init__(self, max_phrases: int = 256, max_bytes: int = 32 * 2**20) -> None:
        self._max_phrases = max_phrases
        self._max_bytes = max_bytes
        self._entries: OrderedDict[_CacheKey, _CacheEntry] = OrderedDict()

    def get(self, key: _CacheKey) -> tuple[Speech, ...]:
        """Return the cached chunks and mark them as recently used, or return an empty tuple."""
        entry = self._entries.pop(key, None)
        if entry is None:
            return ()
        self._entries[key] = entry
        return entry.chunks

    def put(self, key: _CacheKey, chunks: tuple[Speech, ...], tts: TTS) -> None:
        """Store the `chunks` that `tts` synthesized, and evict entries until both bounds hold."""
        self._entries[key] = _CacheEntry(chunks, tts)
        while len(self._entries) > self._max_phrases or self._count_bytes() > self._max_bytes:
            self._entries.popitem(last=False)

    def _count_bytes(self) -> int:
        return sum(len(chunk.pcm) for entry in list(self._entries.values()) for chunk in entry.chunks)


_SHARED_STORE = PhraseStore()


class CachedTTS(ProviderWrapper[TTS]):
    """Caches only `phrases`, so that no speech for one caller is retained after their session.

    The cache key consists of the TTS object, its `voice` attribute if it has one, and the text.
    """

    def __init__(self, inner: TTS, phrases: Collection[str], store: PhraseStore = _SHARED_STORE) -> None:
        super().__init__(inner)
        self._phrases = phrases
        self._store = store

    def synthesize(self, text: str) -> AsyncIterator[Speech]:
        """Yield the audio of `text`, from the cache if it is there."""
        return self._synthesize_cached(text) if text in self._phrases else self.inner.synthesize(text)

    def is_cached(self, text: str) -> bool:
        """Return whether the cache holds `text` in the current voice."""
        return bool(self._store.get(self._get_key(text)))

    def _get_key(self, text: str) -> _CacheKey:
        return _CacheKey(id(self.inner), repr(self.capabilities.get_voice()), text)

    async def _synthesize_cached(self, text: str) -> AsyncIterator[Speech]:
        key = self._get_key(text)
        if chunks := self._store.get(key):
            for chunk in chunks:
                yield chunk
            return
        async for chunk in self.inner.synthesize(text):
            chunks += (chunk,)
            yield chunk
        if not is_audio_truncated(text, chunks):
            self._store.put(key, chunks, self.inner)
