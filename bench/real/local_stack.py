"""Measures reply latency with Whisper, llama.cpp and Piper, where drafts compete with the STT for CPU."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from bench.real.processes import run_in_subprocess
from bench.reporting import Cell, format_table
from cueline import Agent, Session, Settings, events
from cueline.adapters.file import FileTransport, resample_to_caller_rate
from cueline.messages.audio import BYTES_PER_SAMPLE
from cueline.providers._local.inference import to_samples
from cueline.providers.llama import LocalLLM
from cueline.providers.piper import Piper
from cueline.providers.whisper import Whisper

INSTRUCTIONS = """\
You are the receptionist of the Riverside Clinic, on the phone. Answer in one short spoken sentence.
The clinic is at 12 Mill Road, by the number 4 bus stop. It is open Monday to Friday from 9 am to 5 pm.
Parking is free. A check-up costs sixty dollars and takes half an hour. Cards and cash are both accepted."""
# Some questions contain a pause, which starts a draft that is then discarded.
QUESTIONS = (
    "What are your opening hours?",
    "Is the parking free?",
    "I need a check-up, how much does that cost?",
    "Which bus should I take?",
    "Okay, and can I pay by card?",
    "How long does a check-up take?",
    "Sorry, what was the address?",
    "Are you open on Saturday?",
)
_REPLY_TIMEOUT_SECONDS = 60
_PAUSE_BETWEEN_TURNS_SECONDS = 0.7
_MIN_AUDIBLE_AMPLITUDE = 0.01


@dataclass
class _Timings:
    greeting_seconds: float = math.inf
    reply_latencies_ms: list[float] = field(default_factory=list)


async def _synthesize_question(text: str, tts: Piper) -> bytes:
    """Return the audio of `text` without trailing silence, so that latency is measured from the last word."""
    chunks = [speech async for speech in tts.synthesize(text)]
    pcm = resample_to_caller_rate(b"".join(speech.pcm for speech in chunks), chunks[0].sample_rate)
    audible_indices = np.flatnonzero(np.abs(to_samples(pcm)) > _MIN_AUDIBLE_AMPLITUDE)
    return pcm[: BYTES_PER_SAMPLE * audible_indices[-1]]


async def _prepare_questions() -> list[bytes]:
    """Download the models, so that no metric includes a download, and return the audio of each question."""
    for model in (Whisper(), LocalLLM(), Piper()):
        await model.load()
    tts = Piper("en_US-john-medium", variation=0)
    return [await _synthesize_question(question, tts) for question in QUESTIONS]


async def _measure_session(settings: Settings, questions: list[bytes]) -> _Timings:
    start_time = time.monotonic()
    timings = _Timings()
    transport = FileTransport()
    latency_queue = asyncio.Queue[float]()

    def record_speech_start(event: events.Event) -> None:
        if not isinstance(event, events.SpeechStarted):
            return
        timings.greeting_seconds = min(timings.greeting_seconds, time.monotonic() - start_time)
        latency_ms = transport.get_next_start_ms() - transport.caller_audio_end_ms
        if (
            event.kind == "reply" and latency_ms > 0
        ):  # Excludes fillers and replies that overlap the question.
            latency_queue.put_nowait(latency_ms)

    agent = Agent(instructions=INSTRUCTIONS, greeting="Riverside Clinic, how can I help?", settings=settings)
    session = Session(agent, transport, stt=Whisper(), llm=LocalLLM(), tts=Piper())
    session.watch(record_speech_start)
    async with session:
        for question in questions:
            await session.wait_idle()
            await asyncio.sleep(_PAUSE_BETWEEN_TURNS_SECONDS)
            transport.queue_caller_audio(question)
            try:
                latency_ms = await asyncio.wait_for(latency_queue.get(), _REPLY_TIMEOUT_SECONDS)
            except TimeoutError:
                latency_ms = math.inf
            timings.reply_latencies_ms.append(latency_ms)
    return timings


def measure_local_stack() -> str:
    """Return a table of reply latencies with and without drafts."""
    questions = run_in_subprocess(_prepare_questions)
    settings_by_title = {"drafts, the default": Settings(), "`max_drafts=0`": Settings(max_drafts=0)}
    rows: list[list[Cell]] = []
    for title, settings in settings_by_title.items():
        timings = run_in_subprocess(_measure_session, settings, questions)
        latencies_ms = timings.reply_latencies_ms
        rows.append(
            [title, median(latencies_ms), min(latencies_ms), max(latencies_ms), timings.greeting_seconds]
        )
    header = ["Local models", "Reply, ms", "Fastest, ms", "Slowest, ms", "Loading to greeting, s"]
    return format_table(header, rows)
