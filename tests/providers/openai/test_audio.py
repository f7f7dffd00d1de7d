import asyncio
import io
import itertools
import wave
from contextlib import aclosing

import openai
import pytest
from aiohttp import web

from cueline import Agent, Session, events
from cueline.messages.audio import Transcript, get_duration_ms
from cueline.providers.energy import EnergyVAD
from cueline.providers.openai_chat import OpenAIChat
from cueline.providers.openai_errors import ServiceError
from cueline.providers.openai_stt import OpenAISTT
from cueline.providers.openai_tts import OpenAITTS
from cueline.providers.segmentation import LOW_COST_OPTIONS, LOW_LATENCY_OPTIONS, AudioSegmenter
from cueline.simulator.fakes import FRAME_MS, SILENT_FRAME, SPEECH_FRAME
from tests.providers.openai.fake_server import API_KEY, GREETING_EVENTS, serve_chat, serve_routes

TTS_PCM = bytes(range(256)) * 40


class FakeAudioServer:
    """Serves the STT and TTS routes, and records their requests."""

    def __init__(self):
        self.forms = []
        self.uploaded_pcm = []
        self.speech_requests = []

    def serve(self):
        return serve_routes(
            {"/audio/transcriptions": self._handle_transcription, "/audio/speech": self._handle_speech}
        )

    async def _handle_transcription(self, request):
        form = await request.post()
        self.forms.append(sorted((name, value) for name, value in form.items() if name != "file"))
        assert form["file"].filename.endswith(".wav")
        with form["file"].file as file, wave.open(io.BytesIO(file.read())) as wav:
            assert wav.getparams()[:3] == (1, 2, 16_000)
            self.uploaded_pcm.append(wav.readframes(wav.getnframes()))
        return web.json_response({"text": " Are you open?", "usage": {}})

    async def _handle_speech(self, request):
        self.speech_requests.append(await request.json())
        return web.Response(body=TTS_PCM, content_type="audio/pcm")


def build_frames(*spans_ms):
    """Return alternating runs of speech and silence frames, starting with speech."""
    frames = []
    for frame, span_ms in zip(itertools.cycle([SPEECH_FRAME, SILENT_FRAME]), spans_ms):
        frames += [frame] * (span_ms // FRAME_MS)
    return frames


async def get_final_transcript(stt):
    stream = stt.open()
    for frame in build_frames(1000, 600):
        stream.push(frame, frame is SPEECH_FRAME)
    async with aclosing(stream.transcripts()) as transcripts:
        return await anext(transcript async for transcript in transcripts if transcript.final)


async def synthesize_greeting(tts):
    return [speech async for speech in tts.synthesize("Hello.")]


def test_segment_is_uploaded_once_as_wav():
    async def run_test():
        async with server.serve() as url:
            return await get_final_transcript(OpenAISTT("whisper-large", url, language="de"))

    server = FakeAudioServer()
    assert asyncio.run(run_test()) == Transcript("Are you open?", final=True, segment=0)
    assert server.uploaded_pcm == [b"".join(build_frames(1000, 600))]
    assert server.forms == [
        [("language", "de"), ("model", "whisper-large"), ("response_format", "verbose_json")]
    ]


@pytest.mark.parametrize(
    ("scores", "expected_text"),
    [
        ({"logprobs": [{"logprob": -3.0}, {"logprob": -0.1}]}, ""),
        ({"logprobs": [{"logprob": -0.2}, {"logprob": None}]}, "Yes."),
        ({"segments": [{"avg_logprob": -0.4, "no_speech_prob": 0.9}]}, ""),
        ({"segments": [{"avg_logprob": -2.5}]}, ""),
        ({"segments": [{"avg_logprob": -0.4, "no_speech_prob": 0.1}, {"no_speech_prob": 0.9}]}, "Yes."),
        ({"segments": None, "logprobs": []}, "Yes."),
    ],
)
def test_low_confidence_transcript_is_noise(scores, expected_text):
    async def handle_transcription(request):
        await request.read()
        return web.json_response({"text": "Yes.", **scores})

    async def run_test():
        async with serve_routes({"/audio/transcriptions": handle_transcription}) as url:
            return await get_final_transcript(OpenAISTT(base_url=url))

    assert asyncio.run(run_test()).text == expected_text


def test_confidence_fields_are_omitted_after_the_server_rejects_them():
    async def handle_transcription(request):
        is_verbose = b"verbose_json" in await request.read()
        verbose_flags.append(is_verbose)
        return web.Response(status=400) if is_verbose else web.json_response({"text": "Yes."})

    async def run_test():
        async with serve_routes({"/audio/transcriptions": handle_transcription}) as url:
            stt = OpenAISTT("whisper-1", url)
            return [(await get_final_transcript(stt)).text for _ in range(2)]

    verbose_flags = []
    assert asyncio.run(run_test()) == ["Yes.", "Yes."]
    assert verbose_flags == [True, False, False]


def test_requests_match_those_of_the_openai_sdk():
    async def run_test():
        async with server.serve() as url, openai.AsyncOpenAI(base_url=url, api_key=API_KEY) as sdk_client:
            await get_final_transcript(
                OpenAISTT(base_url=url, options={"keywords": ["Okafor", "Ng"], "temperature": 0})
            )
            await synthesize_greeting(OpenAITTS("ash", "small", url, options={"speed": 1.5}))
            wav_buffer = io.BytesIO()
            with wave.open(wav_buffer, "wb") as wav:
                wav.setparams((1, 2, 16_000, 0, "NONE", ""))
            await sdk_client.audio.transcriptions.create(
                file=("clip.wav", wav_buffer.getvalue()),
                model="gpt-transcribe",
                languages=["en"],
                keywords=["Okafor", "Ng"],
                temperature=0,
                include=["logprobs"],
                response_format="json",
            )
            speech_options = {"input": "Hello.", "model": "small", "voice": "ash", "speed": 1.5}
            await sdk_client.audio.speech.create(**speech_options, response_format="pcm")

    server = FakeAudioServer()
    asyncio.run(run_test())
    assert server.forms[0] == server.forms[1]
    assert server.speech_requests[0] == server.speech_requests[1]


@pytest.mark.parametrize(
    ("spans_ms", "expected_thrifty_count", "expected_eager_count"),
    [((3000, 700), 1, 3), ((600, 140, 600, 140, 600, 700), 1, 3), ((12_000, 700), 3, 5), ((0, 5000), 0, 0)],
)
def test_segmentation_without_interims_sends_fewer_requests(
    spans_ms, expected_thrifty_count, expected_eager_count
):
    def count_requests(options):
        segmenter = AudioSegmenter(options)
        request_count = 0
        for frame in build_frames(*spans_ms):
            segmenter.push(frame, frame is SPEECH_FRAME)
            for segment in segmenter.active_segments:
                if segment.is_due:
                    segment.transcribed_offset = (
                        segment.speech_end_offset if segment.is_paused else segment.speech_end_offset - 1
                    )
                    segment.text = "a"
                    request_count += 1
        return request_count

    assert (count_requests(LOW_COST_OPTIONS), count_requests(LOW_LATENCY_OPTIONS)) == (
        expected_thrifty_count,
        expected_eager_count,
    )


def test_tts_streams_whole_samples_and_disconnects_when_closed():
    async def run_test():
        client_disconnected = asyncio.Event()

        async def handle_speech(request):
            response = web.StreamResponse()
            await response.prepare(request)
            await response.write(TTS_PCM[:1921])
            try:
                await asyncio.Future()
            finally:
                client_disconnected.set()

        async with serve_routes({"/audio/speech": handle_speech}) as url:
            async with aclosing(OpenAITTS(base_url=url).synthesize("Hello.")) as chunks:
                first_chunk = await anext(chunks)
            await asyncio.wait_for(client_disconnected.wait(), 5)
            return first_chunk

    first_chunk = asyncio.run(run_test())
    assert (first_chunk.pcm, first_chunk.sample_rate) == (TTS_PCM[:1920], 24_000)


@pytest.mark.parametrize(
    ("role", "response_options", "expected_message"),
    [
        ("stt", {"text": "<html>"}, "no transcript: <html>"),
        ("stt", {"status": 401, "text": f"Wrong key {API_KEY}"}, r"401: Wrong key \*\*\*$"),
        ("tts", {"status": 429, "text": f"Too fast, {API_KEY}"}, r"429: Too fast, \*\*\*$"),
        ("tts", {"body": b"ID3", "content_type": "audio/mpeg"}, "audio/mpeg, not PCM"),
    ],
)
def test_invalid_response_raises_error_without_api_key(role, response_options, expected_message):
    async def handle_request(request):
        await request.read()
        return web.Response(**response_options)

    async def run_test():
        async with serve_routes(
            {"/audio/transcriptions": handle_request, "/audio/speech": handle_request}
        ) as url:
            stt = OpenAISTT(base_url=url, api_key=API_KEY)
            tts = OpenAITTS(base_url=url, api_key=API_KEY)
            assert API_KEY not in repr([stt, tts])
            await (get_final_transcript(stt) if role == "stt" else synthesize_greeting(tts))

    with pytest.raises(ServiceError, match=expected_message):
        asyncio.run(run_test())


def test_transcription_timeout_ends_the_stream():
    async def handle_without_response(request):
        await asyncio.Future()

    async def run_test():
        async with serve_routes({"/audio/transcriptions": handle_without_response}) as url:
            await get_final_transcript(OpenAISTT(base_url=url, timeout_ms=100))

    with pytest.raises(TimeoutError, match="no transcript within 100 ms"):
        asyncio.run(run_test())


def test_session_runs_on_hosted_providers_only():
    class PcmTransport:
        """Sends one utterance in real time, and records the exact bytes that are played."""

        def __init__(self):
            self.played_pcm = b""

        async def listen(self):
            for frame in build_frames(0, 200, 500, 10_000):
                await asyncio.sleep(get_duration_ms(frame) / 1000)
                yield frame

        def play(self, speech):
            self.played_pcm += speech.pcm

        def clear(self):
            pass

    async def run_test():
        async with server.serve() as url, serve_chat(*GREETING_EVENTS) as chat_server:
            stt = OpenAISTT(base_url=url)
            llm = OpenAIChat("claude", chat_server.url)
            tts = OpenAITTS(base_url=url)
            async with Session(Agent(), transport, stt=stt, llm=llm, tts=tts, vad=EnergyVAD()) as session:
                speech_ended = await anext(
                    event async for event in session.events() if isinstance(event, events.SpeechEnded)
                )
            return speech_ended.heard, chat_server.request_bodies[-1]["messages"]

    server = FakeAudioServer()
    transport = PcmTransport()
    assert asyncio.run(run_test()) == ("Hi there.", [{"role": "user", "content": "Are you open?"}])
    assert TTS_PCM in transport.played_pcm
    assert len(server.uploaded_pcm) == 1
