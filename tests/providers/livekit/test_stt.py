import asyncio
from contextlib import asynccontextmanager

import pytest
from livekit.agents import stt

from cueline import Settings, Transcript
from cueline.providers._livekit.invocation import PluginError
from cueline.providers.failover.stt import ReconnectingSTT
from cueline.providers.livekit_stt import LiveKitSTT
from cueline.session.providers import normalize_providers
from cueline.simulator.fakes import FRAME_MS, SILENT_FRAME, SPEECH_FRAME, wait_until
from tests.providers.livekit.fake_vendors import API_KEY, DISCONNECT, STALL, FakeVendors, run_with_vendors


def push_audio(stream, frame, duration_ms):
    for _ in range(duration_ms // FRAME_MS):
        stream.push(frame, frame == SPEECH_FRAME)


def push_utterance(stream, pause_ms=600):
    push_audio(stream, SPEECH_FRAME, 200)
    push_audio(stream, SILENT_FRAME, pause_ms)


def open_stream(plugin):
    return normalize_providers("stt", plugin)[0].open()


@asynccontextmanager
async def collect_transcripts(stream):
    """Yield a list to which a background task appends the transcripts of `stream`."""
    transcripts = []

    async def read_transcripts():
        async for transcript in stream.transcripts():
            transcripts.append(transcript)

    task = asyncio.create_task(read_transcripts())
    try:
        yield transcripts
    finally:
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled(), task.exception()


def get_final_texts(transcripts):
    return [transcript.text for transcript in transcripts if transcript.final]


def test_stream_yields_interims_and_finals_and_sends_buffered_frames():
    async def run_test(vendors):
        vendors.utterances.extend(("Book Tuesday.", "Thank you."))
        stream = open_stream(vendors.create_deepgram_stt())
        push_utterance(stream, pause_ms=200)
        async with collect_transcripts(stream) as transcripts:
            await wait_until(lambda: get_final_texts(transcripts))
            push_utterance(stream, pause_ms=200)
            await wait_until(
                lambda: (
                    len(get_final_texts(transcripts)) == 2
                    and len(vendors.pcm_by_stream[0]) == 40 * len(SILENT_FRAME)
                )
            )
        assert transcripts == [
            Transcript("Book"),
            Transcript("Book Tuesday.", final=True),
            Transcript("Thank"),
            Transcript("Thank you.", final=True),
        ]
        assert vendors.pcm_by_stream == [(SPEECH_FRAME * 10 + SILENT_FRAME * 10) * 2]
        await wait_until(lambda: not vendors.open_stream_counts["listen"])

    run_with_vendors(run_test)


def test_final_reports_the_audio_after_its_last_word():
    async def run_test(vendors):
        vendors.utterances.append("Book Tuesday.")
        vendors.last_word_end_s = 0.2
        stream = open_stream(vendors.create_deepgram_stt())
        push_utterance(stream, pause_ms=600)
        async with collect_transcripts(stream) as transcripts:
            await wait_until(lambda: get_final_texts(transcripts))
        assert transcripts[-1] == Transcript("Book Tuesday.", final=True, lag_ms=600)

    run_with_vendors(run_test)


def test_stream_without_interims_reports_pending_final():
    async def run_test(vendors):
        vendors.utterances.append("Book Tuesday.")
        stream = open_stream(vendors.create_deepgram_stt(interim_results=False))
        async with collect_transcripts(stream) as transcripts:
            push_utterance(stream)
            await wait_until(lambda: get_final_texts(transcripts))
        assert transcripts == [Transcript("", pending=True), Transcript("Book Tuesday.", final=True)]

    run_with_vendors(run_test)


def test_end_of_speech_ends_turn_with_decides_turns():
    async def run_test(vendors):
        vendors.utterances.extend(("Book Tuesday.", "Thank you."))
        stream = LiveKitSTT(vendors.create_deepgram_stt(), decides_turns=True).open()
        async with collect_transcripts(stream) as transcripts:
            push_utterance(stream)
            push_utterance(stream)
            await wait_until(lambda: len(transcripts) == 6)
        assert [transcript.turn_ends for transcript in transcripts] == [False, False, True] * 2

    run_with_vendors(run_test)


class ManualFlushSTT(stt.STT):
    def __init__(self):
        super().__init__(
            capabilities=stt.STTCapabilities(streaming=True, interim_results=True, manual_flush=True)
        )

    async def _recognize_impl(self, *_, **__):
        raise NotImplementedError

    def stream(self, *, conn_options):
        return ManualFlushStream(stt=self, conn_options=conn_options)


class ManualFlushStream(stt.RecognizeStream):
    async def _run(self):
        frame_count = 0
        async for item in self._input_ch:
            if isinstance(item, self._FlushSentinel):
                alternatives = [stt.SpeechData("en", f"{frame_count} frames")]
                self._event_ch.send_nowait(
                    stt.SpeechEvent(stt.SpeechEventType.FINAL_TRANSCRIPT, "", alternatives)
                )
            frame_count += 1


def test_manual_flush_plugin_is_flushed_once_per_pause():
    async def run_test():
        stream = open_stream(ManualFlushSTT())
        async with collect_transcripts(stream) as transcripts:
            push_utterance(stream, pause_ms=2000)
            await wait_until(lambda: transcripts)
        assert get_final_texts(transcripts) == ["20 frames"]

    asyncio.run(run_test())


def test_disconnected_stream_is_reopened_with_same_audio():
    async def run_test(vendors):
        vendors.utterances.extend((DISCONNECT, "Book Tuesday."))
        stream = ReconnectingSTT(normalize_providers("stt", vendors.create_deepgram_stt()), Settings())
        async with collect_transcripts(stream) as transcripts:
            push_utterance(stream)
            await wait_until(lambda: get_final_texts(transcripts))
        assert get_final_texts(transcripts) == ["Book Tuesday."]
        assert len(vendors.pcm_by_stream) == 2
        assert vendors.pcm_by_stream[1].startswith(SPEECH_FRAME * 10)

    run_with_vendors(run_test)


@pytest.mark.parametrize(
    ("create_plugin", "service"),
    [(FakeVendors.create_deepgram_stt, "listen"), (FakeVendors.create_openai_stt, "transcribe")],
)
def test_error_status_is_not_retried_by_plugin(create_plugin, service):
    async def run_test(vendors):
        vendors.error_statuses[service] = 503
        stream = open_stream(create_plugin(vendors))
        push_utterance(stream)
        with pytest.raises(PluginError, match="503") as exc_info:
            _ = [transcript async for transcript in stream.transcripts()]
        assert API_KEY not in str(exc_info.value)
        assert vendors.request_counts[service] == 1

    run_with_vendors(run_test)


def test_non_streaming_plugin_receives_whole_segment_at_each_pause():
    async def run_test(vendors):
        vendors.utterances.extend(("Book", "Book Tuesday."))
        stream = open_stream(vendors.create_openai_stt())
        async with collect_transcripts(stream) as transcripts:
            push_audio(stream, SILENT_FRAME, 2000)
            push_utterance(stream, pause_ms=200)
            await wait_until(lambda: len(transcripts) == 2)
            push_utterance(stream, pause_ms=200)
            await wait_until(lambda: len(transcripts) == 4)
            push_audio(stream, SILENT_FRAME, 2000)
            await wait_until(lambda: get_final_texts(transcripts))
        assert [(transcript.text, transcript.pending, transcript.final) for transcript in transcripts] == [
            ("", True, False),
            ("Book", False, False),
            ("Book", True, False),
            ("Book Tuesday.", False, False),
            ("Book Tuesday.", False, True),
        ]
        utterance_pcm = SPEECH_FRAME * 10 + SILENT_FRAME * 10
        assert vendors.uploaded_pcm == [
            SILENT_FRAME * 20 + utterance_pcm,
            SILENT_FRAME * 20 + utterance_pcm * 2,
        ]

    run_with_vendors(run_test)


def test_recognize_request_is_cancelled_with_stream():
    async def run_test(vendors):
        vendors.utterances.append(STALL)
        stream = open_stream(vendors.create_openai_stt())
        async with collect_transcripts(stream) as transcripts:
            push_utterance(stream)
            await wait_until(lambda: vendors.uploaded_pcm)
        assert transcripts == [Transcript("", segment=0, pending=True)]
        await wait_until(lambda: not vendors.open_stream_counts["transcribe"])

    run_with_vendors(run_test)


def test_recognize_request_times_out(monkeypatch):
    monkeypatch.setattr("cueline.providers._livekit.stt._RECOGNIZE_TIMEOUT_S", 0.2)

    async def run_test(vendors):
        vendors.utterances.append(STALL)
        stream = open_stream(vendors.create_openai_stt())
        push_utterance(stream)
        with pytest.raises(PluginError, match="TimeoutError"):
            _ = [transcript async for transcript in stream.transcripts()]
        await wait_until(lambda: not vendors.open_stream_counts["transcribe"])

    run_with_vendors(run_test)
