"""The objects that a sample may use without defining them: an agent, a transport and three providers."""

import asyncio
from types import SimpleNamespace

from cueline import Agent, Speech, Transcript

QUESTION = "When do you open?"
ANSWER = "We open at nine."

_SAMPLE_RATE = 16_000
_FRAME_DURATION_S = 0.02
_SPEECH_FRAME = b"\x00\x20\x00\xe0" * 160
_SILENT_FRAME = bytes(len(_SPEECH_FRAME))
_SPEECH_FRAME_COUNT = 30
_SILENT_FRAME_COUNT = 200
_FINAL_DELAY_S = 0.7


async def generate_input_frames():
    """Yield one utterance and then silence, at the rate of real time."""
    for frame in [_SPEECH_FRAME] * _SPEECH_FRAME_COUNT + [_SILENT_FRAME] * _SILENT_FRAME_COUNT:
        await asyncio.sleep(_FRAME_DURATION_S)
        yield frame


class ReusableTransport:
    """Gives the same input to every session. It also serves as the `speaker` of a sample's transport."""

    def __init__(self):
        self.session_count = 0
        self.played_audio = bytearray()

    def listen(self):
        self.session_count += 1
        return generate_input_frames()

    def play(self, speech):
        self.enqueue(speech.pcm, speech.sample_rate)

    def enqueue(self, pcm, sample_rate):
        self.played_audio += pcm

    def clear(self):
        pass

    drop_queue = clear


class FakeVendorClient:
    """Transcribes any audio as `QUESTION`, and synthesizes any text as a tone."""

    async def transcribe(self, frames):
        while await frames.get() != _SILENT_FRAME:
            pass
        yield SimpleNamespace(text=QUESTION, is_final=True)
        await asyncio.Event().wait()

    async def speak(self, text):
        yield _SPEECH_FRAME * len(text)


class FixedTranscriptSTT:
    def open(self):
        return self

    def push(self, frame, voiced):
        pass

    async def transcripts(self):
        await asyncio.sleep(_FINAL_DELAY_S)
        yield Transcript(QUESTION, final=True)
        await asyncio.Event().wait()


class FixedReplyLLM:
    async def generate(self, request):
        yield ANSWER


class ToneTTS:
    async def synthesize(self, text):
        yield Speech(_SPEECH_FRAME * len(text), _SAMPLE_RATE)


def create_globals():
    """Return the global variables that every Python sample may use."""
    return {
        "agent": Agent(instructions="You are a receptionist."),
        "transport": ReusableTransport(),
        "stt": FixedTranscriptSTT(),
        "llm": FixedReplyLLM(),
        "tts": ToneTTS(),
    }


def create_extra_arguments(transport):
    """Return further values for the parameters of a sample's functions and classes, by parameter name."""
    return {
        "service": FakeVendorClient(),
        "socket": generate_input_frames(),
        "speaker": transport,
        "save_history": None,
    }
