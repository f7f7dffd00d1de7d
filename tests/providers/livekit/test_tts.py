import asyncio

import pytest
from livekit.agents import tts
from livekit.agents.utils import http_context

from cueline import Settings
from cueline.actors.speech.playout_buffer import PlayoutBuffer
from cueline.providers._livekit.invocation import PluginError
from cueline.providers.failover.phrase_cache import CachedTTS, PhraseStore
from cueline.providers.failover.tts import FallbackTTS
from cueline.session.providers import normalize_providers
from cueline.simulator.fakes import wait_until
from tests.providers.livekit.fake_vendors import (
    API_KEY,
    DISCONNECT,
    SAMPLE_RATE,
    STALL,
    WORD_PCM,
    FakeVendors,
    run_with_vendors,
)

TEXT = "We open at nine, on Monday."
parametrize_plugin = pytest.mark.parametrize(
    "create_plugin", [FakeVendors.create_cartesia_tts, FakeVendors.create_openai_tts]
)


def wrap_tts(plugin):
    return normalize_providers("tts", plugin)[0]


async def collect_chunks(provider, text=TEXT):
    return [speech async for speech in provider.synthesize(text)]


def join_pcm(chunks):
    """Return the PCM of `chunks` without the 10 ms of silence that LiveKit may append."""
    return b"".join(speech.pcm for speech in chunks).rstrip(b"\0")


def build_playout_buffer(chunks):
    playout_buffer = PlayoutBuffer()
    for speech in chunks:
        playout_buffer.append(speech)
    return playout_buffer


@parametrize_plugin
def test_all_audio_is_forwarded(create_plugin):
    async def run_test(vendors):
        chunks = await collect_chunks(wrap_tts(create_plugin(vendors)))
        assert join_pcm(chunks) == WORD_PCM * 6
        assert {speech.sample_rate for speech in chunks} == {SAMPLE_RATE}
        assert [speech["input"] for speech in vendors.speech_requests] == [TEXT]

    run_with_vendors(run_test)


@pytest.mark.parametrize("delivery", ["early", "late", "never"])
def test_word_times_match_audio_regardless_of_arrival_order(delivery):
    async def run_test(vendors):
        vendors.word_times_delivery = delivery
        chunks = await collect_chunks(wrap_tts(vendors.create_cartesia_tts()))
        assert chunks[0].words
        playout_buffer = build_playout_buffer(chunks)
        assert playout_buffer.get_completed_words(601) == tuple(TEXT.split())
        if delivery != "never":
            assert playout_buffer.get_completed_words(410) == ("We", "open", "at", "nine,")
            assert playout_buffer.get_resume_position(550) == pytest.approx(500, abs=1)

    run_with_vendors(run_test)


def test_sentence_markers_are_not_used_as_word_times():
    async def run_test(vendors):
        chunks = await collect_chunks(wrap_tts(tts.StreamAdapter(tts=vendors.create_openai_tts())))
        assert build_playout_buffer(chunks).length_ms >= 600
        assert not any(speech.words for speech in chunks)

    run_with_vendors(run_test)


@pytest.mark.parametrize(
    ("create_plugin", "is_wrapped"),
    [
        (FakeVendors.create_cartesia_tts, False),
        (FakeVendors.create_openai_tts, False),
        (FakeVendors.create_openai_tts, True),
    ],
)
def test_sessions_share_cached_phrases_until_voice_changes(create_plugin, is_wrapped):
    async def run_test(vendors):
        plugin = create_plugin(vendors)
        store = PhraseStore()
        outer_plugin = tts.StreamAdapter(tts=plugin) if is_wrapped else plugin
        for voice_name in ("alloy", "alloy", "echo", "echo", "alloy"):
            plugin.update_options(voice=voice_name)
            await collect_chunks(CachedTTS(wrap_tts(outer_plugin), [TEXT], store))
        assert [speech["voice"] for speech in vendors.speech_requests] == ["alloy", "echo"]
        assert API_KEY not in wrap_tts(outer_plugin).voice

    run_with_vendors(run_test)


@pytest.mark.parametrize(
    ("create_plugin", "service"),
    [(FakeVendors.create_cartesia_tts, "sonic"), (FakeVendors.create_openai_tts, "speak")],
)
def test_error_status_is_not_retried_by_plugin(create_plugin, service):
    async def run_test(vendors):
        vendors.error_statuses[service] = 503
        with pytest.raises(PluginError, match="503") as exc_info:
            await collect_chunks(wrap_tts(create_plugin(vendors)))
        assert API_KEY not in str(exc_info.value)
        assert vendors.request_counts[service] == 1

    run_with_vendors(run_test)


def test_only_remaining_words_are_requested_after_disconnect():
    async def run_test(vendors):
        vendors.tts_faults.append(DISCONNECT)
        chunks = await collect_chunks(
            FallbackTTS(
                normalize_providers("tts", [vendors.create_cartesia_tts(), vendors.create_openai_tts()]),
                Settings(),
            )
        )
        assert [speech["input"] for speech in vendors.speech_requests] == [TEXT, "at nine, on Monday."]
        assert join_pcm(chunks) == WORD_PCM * 6

    run_with_vendors(run_test)


def test_cancellation_ends_stream_and_does_not_affect_next_text():
    async def run_test(vendors):
        vendors.tts_faults.append(STALL)
        provider = wrap_tts(vendors.create_cartesia_tts())
        task = asyncio.create_task(collect_chunks(provider))
        await wait_until(lambda: not vendors.tts_faults)
        task.cancel()
        await wait_until(task.cancelled)
        assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("TTS.")]
        assert join_pcm(await collect_chunks(provider, "Goodbye.")) == WORD_PCM
        assert vendors.open_stream_counts["sonic"] == 1

    run_with_vendors(run_test)


def test_event_loop_owns_one_http_session_outside_a_job():
    async def run_test(vendors):
        first_plugin = vendors.create_cartesia_tts()
        second_plugin = vendors.create_cartesia_tts()
        await asyncio.gather(collect_chunks(wrap_tts(first_plugin)), collect_chunks(wrap_tts(second_plugin)))
        await collect_chunks(wrap_tts(first_plugin))
        assert first_plugin._session is second_plugin._session
        assert not first_plugin._session.closed
        with pytest.raises(RuntimeError, match="outside of a job"):
            http_context.http_session()
        return first_plugin._session

    assert run_with_vendors(run_test).closed


def test_job_http_session_is_used_and_left_open():
    async def run_test(vendors):
        plugin = vendors.create_cartesia_tts()
        async with http_context.open() as job_http_session:
            await collect_chunks(wrap_tts(plugin))
            assert plugin._session is job_http_session
            assert not job_http_session.closed

    run_with_vendors(run_test)
