"""One booking call with a barge-in, which the tests run over each transport with `examples/clinic.py`.

The VAD, the STT and the TTS are real. The LLM is a fake server with a few rules, since no model that is
small enough for a test can use tools. The caller waits for the agent's events, so a slow CPU only makes the
call longer.
"""

import asyncio
import json
import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from pathlib import Path

from cueline.actors.text import normalize_words
from cueline.examples.clinic import Clinic
from cueline.providers._local.inference import to_samples
from cueline.providers.whisper import Whisper
from tests.support.clips import create_silence, split_frames, synthesize_speech

AGENT_FILE = Path(__file__).with_name("booking_agent.py")
STT_MODEL = "openai/whisper-tiny"
# The tiny model sometimes mishears "Tuesday" in the agent's voice, even with no transport in between.
PLAYOUT_STT_MODEL = "openai/whisper-base.en"
CALLER_UTTERANCES = (
    "Please book Tuesday at three for Alex Morgan.",
    "What are your opening hours?",
    "Sorry but is the parking free?",
)
STEP_TIMEOUT_SECONDS = 90
AUDIBLE_AMPLITUDE = 0.02
OPENING_HOURS_REPLY = (
    "We are open from nine in the morning until five in the afternoon, on every day from Monday to Friday. "
    "The doctors see patients all through the day, and the nurses do too. "
    "The pharmacy next door keeps the same hours as we do, and the laboratory takes samples until noon. "
    "The front desk answers the phone from half past eight. We are closed at Christmas."
)
BOOKING_ARGUMENTS = {"name": "Alex Morgan", "day": "Tuesday", "time": "3 pm"}


class _FakeLLMHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request["messages"])
        user_texts = [message["content"] for message in request["messages"] if message["role"] == "user"]
        user_text = user_texts[-1].lower()
        if "park" in user_text:
            delta = {"content": "Yes, parking is free."}
        elif "open" in user_text or "hours" in user_text:
            delta = {"content": OPENING_HOURS_REPLY}
        elif "book" not in user_text and "alex" not in user_text:
            delta = {"content": "Go on."}
        else:
            function = {"name": "book", "arguments": json.dumps(BOOKING_ARGUMENTS)}
            delta = {"tool_calls": [{"index": 0, "id": "a", "function": function}]}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_):
        pass


class BookingCall:
    """`arguments` and `environment` configure a `cueline` command to run the agent for this call."""

    def __init__(self, directory, llm_server):
        self._database_path = directory / "clinic.db"
        self._llm_requests = llm_server.requests
        url = f"http://127.0.0.1:{llm_server.server_port}/v1"
        self.arguments = [str(AGENT_FILE), "--stt", STT_MODEL, "--llm", "fake", "--llm-url", url]
        self._events_path = directory / "events.jsonl"
        self._events_path.touch()
        self.environment = {
            **os.environ,
            "CLINIC_DB": str(self._database_path),
            "BOOKING_EVENTS": str(self._events_path),
        }
        self._utterance_clips = [asyncio.run(synthesize_speech(text)) for text in CALLER_UTTERANCES]

    def generate_caller_clips(self):
        """Yield 16 kHz clips. Play each in real time before requesting the next."""
        booking_request, hours_question, interruption = self._utterance_clips
        yield from self._generate_silence_until("played", "how can I help")
        yield booking_request
        yield from self._generate_silence_until("played", "You're booked")
        yield hours_question
        yield from self._generate_silence_until("playing", "We are open")
        yield interruption
        yield from self._generate_silence_until("played", "parking is free")

    def _generate_silence_until(self, expected_type, expected_text):
        deadline_seconds = time.monotonic() + STEP_TIMEOUT_SECONDS
        while not any(
            record_type == expected_type and expected_text in text
            for record_type, text in self._read_events()
        ):
            assert time.monotonic() < deadline_seconds, (expected_text, self._read_events())
            yield create_silence(100)
        yield create_silence(1000)

    def _read_events(self):
        complete_lines = self._events_path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in complete_lines]

    def assert_completed(self, played_pcm):
        """Check the booking, the history and `played_pcm`, the 16 kHz audio that reached the caller."""
        assert [text for record_type, text in self._read_events() if record_type == "error"] == []
        assert Clinic(self._database_path).get_appointments() == [tuple(BOOKING_ARGUMENTS.values())]
        messages = self._llm_requests[-1]
        replies = [message["content"] or "" for message in messages if message["role"] == "assistant"]
        assert len([reply for reply in replies if "You're booked" in reply]) == 1, replies
        assert replies[-1].startswith("We are open"), replies
        assert "Christmas" not in replies[-1], "the barge-in did not truncate the reply"
        transcript = normalize_words(_transcribe_audio(played_pcm))
        assert "tuesday" in transcript, transcript  # only the confirmation contains this word
        assert "parking" in transcript, transcript
        assert "christmas" not in transcript, transcript


def _is_audible(pcm):
    return to_samples(pcm).max() > AUDIBLE_AMPLITUDE


def _transcribe_audio(pcm):
    """Transcribe each audible segment separately, since Whisper may skip the audio after a long silence."""
    whisper = Whisper(PLAYOUT_STT_MODEL)
    chunk_groups = groupby(split_frames(pcm, 1000), _is_audible)
    segments = [b"".join(chunks) for is_audible, chunks in chunk_groups if is_audible]
    return " ".join(asyncio.run(whisper._transcribe(segment)) for segment in segments)


@contextmanager
def set_up_booking_call(directory):
    """Start the fake LLM server, and yield a `BookingCall` that stores its files in `directory`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _FakeLLMHandler) as llm_server:
        llm_server.requests = []
        threading.Thread(target=llm_server.serve_forever, daemon=True).start()
        try:
            yield BookingCall(directory, llm_server)
        finally:
            llm_server.shutdown()
