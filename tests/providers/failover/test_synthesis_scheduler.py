"""Live speech and the phrase cache on a TTS that serves one request at a time, on virtual time."""

import asyncio

import pytest

from cueline import Agent, Speech, events
from cueline.providers.failover.synthesis_scheduler import is_prefetching
from cueline.providers.piper import Piper
from cueline.simulator import run_virtual
from cueline.simulator.fakes import FakeLLM, FakeTransport
from tests.support.manual_session import open_session

GREETING = "Good morning."
REPLY = "We close at five."


class SerialTTS:
    def __init__(self, latency_s):
        self.completed_requests = []
        self.request_count = 0
        self._latency_s = latency_s
        self._lock = asyncio.Lock()

    async def synthesize(self, text):
        self.request_count += 1
        async with self._lock:
            await asyncio.sleep(self._latency_s)
        self.completed_requests.append((text, is_prefetching.get()))
        yield Speech(b"\x00\x20" * 1600, 16_000)


async def run_session(tts, *, message_delay_s=None):
    """Return the start time of each played chunk in milliseconds, and the session's events."""
    transport = FakeTransport()
    llm = FakeLLM(REPLY, latency_ms=0)
    agent = Agent(greeting=GREETING)
    async with open_session(agent, transport, llm=llm, tts=tts) as (session, _):
        if message_delay_s is not None:
            await asyncio.sleep(message_delay_s)
            session.send_text("When do you close?")
        await asyncio.sleep(600)
    start_times_ms = [chunk.start_ms for chunk in transport.played_chunks if any(chunk.speech.pcm)]
    return start_times_ms, [event async for event in session.events()]


def get_errors(session_events):
    return [event for event in session_events if isinstance(event, events.ErrorOccurred)]


def test_greeting_is_synthesized_before_cached_phrases(log):
    tts = SerialTTS(latency_s=2.5)
    start_times_ms, session_events = run_virtual(run_session(tts))
    assert start_times_ms[0] == pytest.approx(2500, abs=10)
    assert tts.completed_requests[:2] == [(GREETING, False), ("One moment.", True)]
    assert tts.request_count == len(tts.completed_requests)
    assert get_errors(session_events) == []
    assert [record for record in log if "TimeoutError" in record] == []


@pytest.mark.parametrize("message_delay_s", [2.7, 4, 5.1, 7.4])
def test_reply_preempts_a_cached_phrase_which_is_then_retried(message_delay_s, log):
    baseline_tts = SerialTTS(latency_s=2.5)
    run_virtual(run_session(baseline_tts))
    tts = SerialTTS(latency_s=2.5)
    start_times_ms, _ = run_virtual(run_session(tts, message_delay_s=message_delay_s))
    assert start_times_ms[1] == pytest.approx(message_delay_s * 1000 + 2500, abs=50)
    assert sorted(tts.completed_requests) == sorted([*baseline_tts.completed_requests, (REPLY, False)])
    assert [record for record in log if "TimeoutError" in record] == []


def test_second_session_synthesizes_no_cached_phrase():
    tts = SerialTTS(latency_s=1)
    run_virtual(run_session(tts))
    request_count = tts.request_count
    run_virtual(run_session(tts))
    assert tts.request_count == request_count


def test_tts_with_pipers_timeout_is_slow_but_never_fails():
    tts = SerialTTS(latency_s=40)
    tts.patience_ms = Piper.patience_ms
    _, session_events = run_virtual(run_session(tts, message_delay_s=100))
    played_texts = [event.heard for event in session_events if isinstance(event, events.SpeechEnded)]
    assert GREETING in played_texts
    assert REPLY in played_texts
    assert get_errors(session_events) == []
