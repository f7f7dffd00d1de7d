"""`CachedTTS`: which phrases are cached, the cache key, and eviction."""

import pytest

from cueline import Speech
from cueline.providers.failover.phrase_cache import CachedTTS, PhraseStore
from tests.providers.failover.support import collect_items

CACHEABLE_PHRASES = {"a", "b", "c"}


class EchoTTS:
    """Returns its `voice` attribute and the text as the audio."""

    def __init__(self, voice):
        self.voice = voice
        self.texts = []

    async def synthesize(self, text):
        self.texts.append(text)
        yield Speech(f"{self.voice}{text}".encode(), 8000)


def synthesize_pcm(tts, text, store):
    chunks = collect_items(CachedTTS(tts, CACHEABLE_PHRASES, store).synthesize(text))
    return b"".join(chunk.pcm for chunk in chunks)


def test_only_listed_phrases_are_cached_across_sessions():
    tts = EchoTTS("x")
    store = PhraseStore()
    assert [synthesize_pcm(tts, text, store) for text in "aazz"] == [b"xa", b"xa", b"xz", b"xz"]
    assert tts.texts == ["a", "z", "z"]


def test_cache_key_includes_tts_and_voice():
    tts = EchoTTS("x")
    store = PhraseStore()
    assert synthesize_pcm(tts, "a", store) == b"xa"
    assert synthesize_pcm(EchoTTS("y"), "a", store) == b"ya"
    tts.voice = "z"
    assert synthesize_pcm(tts, "a", store) == b"za"


@pytest.mark.parametrize("limit", [{"max_phrases": 2}, {"max_bytes": 4}])
def test_least_recently_used_phrase_is_evicted(limit):
    tts = EchoTTS("x")
    store = PhraseStore(**limit)
    for text in "abacab":
        synthesize_pcm(tts, text, store)
    assert tts.texts == ["a", "b", "c", "b"]
