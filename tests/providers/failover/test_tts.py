"""`FallbackTTS`: resuming after a failure, chunk normalization and timeouts."""

import pytest

from cueline import Settings, Speech
from cueline.providers.failover.attempts import ProviderError
from cueline.providers.failover.tts import FallbackTTS
from tests.providers.failover.support import STALL, ScriptedProvider, collect_items


def test_fallback_synthesizes_only_remaining_text_without_word_times():
    half_second_chunk = Speech(bytes(8000), 8000)
    primary_tts = ScriptedProvider([half_second_chunk, STALL])
    fallback_tts = ScriptedProvider([Speech(bytes(2), 24_000)])
    collect_items(FallbackTTS([primary_tts, fallback_tts], Settings()).synthesize("One two three four."))
    assert fallback_tts.requests == ["three four."]


def test_sample_split_across_chunks_is_reassembled():
    tts = ScriptedProvider([Speech(b"abc", 8000), Speech(b"def", 8000)])
    chunks = collect_items(FallbackTTS([tts], Settings()).synthesize("Hi"))
    assert [chunk.pcm for chunk in chunks] == [b"ab", b"cdef"]


@pytest.mark.parametrize(("min_timeout_ms", "expected_timeout_ms"), [(0, 3000), (1000, 3000), (9000, 9000)])
def test_timeout_is_maximum_of_setting_and_provider_attribute(min_timeout_ms, expected_timeout_ms):
    tts = ScriptedProvider([STALL], [STALL], [STALL])
    tts.patience_ms = min_timeout_ms
    with pytest.raises(ProviderError, match=f"{expected_timeout_ms} ms"):
        collect_items(FallbackTTS([tts], Settings()).synthesize("Hi"))
