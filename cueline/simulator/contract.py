"""The transport contract, as pytest tests that run in real time against any transport.

    class TestMyTransport(TransportContract):
        @asynccontextmanager
        async def connect(self):
            yield transport, far_end

The test audio is a sequence of tones with distinct frequencies, which remain identifiable after any codec.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from itertools import groupby
from typing import Protocol

from cueline.actors.protocols import Transport
from cueline.agent import Agent
from cueline.events import Closed
from cueline.extras import require_extra
from cueline.messages.audio import INPUT_SAMPLE_RATE, Speech, Word, get_byte_offset
from cueline.providers.energy import EnergyVAD
from cueline.runtime.clock import Clock
from cueline.session import Session
from cueline.simulator.fakes import FRAME_MS, FakeSTT, FakeTTS, UnresponsiveLLM
from cueline.tools.handles import SpeechHandle

with require_extra("audio"):
    import numpy as np

_TONE_MS = 300
_TONE_AMPLITUDE = 8000
_BASE_FREQUENCY_HZ = 400
_FREQUENCY_STEP_HZ = 200
_AGENT_SAMPLE_RATE = 22_050
_ANALYSIS_WINDOW_MS = 40
_SILENCE_THRESHOLD = 1500
"""The standard deviation of the samples up to which an analysis window counts as silent."""
_TEST_TIMEOUT_SECONDS = 30
_MAX_PLAY_DURATION_SECONDS = 0.5


class FarEnd(Protocol):
    """The client side of a connection. All of its audio is at 16 kHz."""

    async def send(self, frame: bytes) -> None:
        """Send one 20 ms frame of user audio. The tests pace the calls."""

    def heard(self) -> bytes:
        """Return all audio that the client has played so far."""

    async def hang_up(self) -> None:
        """Disconnect, as a user who hangs up."""

    async def stop_reading(self) -> None:
        """Keep the connection open, but stop reading from it."""


class TransportContract:
    """A base class for pytest. Override `connect`, and `delay_ms` if necessary."""

    delay_ms = 400
    """The maximum one-way latency of the connection."""

    def connect(self) -> AbstractAsyncContextManager[tuple[Transport, FarEnd]]:
        """Return a context manager that yields a transport, ready for a `Session`, and its client side."""
        raise NotImplementedError

    def test_user_audio_arrives_in_order(self) -> None:
        """`listen` yields the client's audio in order."""

        async def check_transport(transport: Transport, client: FarEnd) -> None:
            received_pcm = bytearray()

            async def receive_audio() -> None:
                async for user_input in transport.listen():
                    if isinstance(user_input, bytes):
                        received_pcm.extend(user_input)

            receive_task = asyncio.create_task(receive_audio())
            await _send_audio(
                client,
                _generate_silence(300)
                + _generate_tones(4, INPUT_SAMPLE_RATE).pcm
                + _generate_silence(self.delay_ms + 100),
            )
            receive_task.cancel()
            received_tones = _detect_tones(received_pcm)
            assert received_tones == [0, 1, 2, 3], f"received the tones {received_tones}"

        self._run_connected(check_transport)

    def test_agent_audio_arrives_complete_and_in_order(self) -> None:
        """The client plays all of the agent's audio, in order."""

        async def check_transport(transport: Transport, client: FarEnd) -> None:
            tone_count = 6
            async with _create_session(transport) as session:
                speech_ended = await _say_tones(session, tone_count)
                await self._wait_for_delivery()
            assert speech_ended.ending == "finished"
            played_tones = _detect_tones(client.heard())
            assert played_tones == list(range(tone_count)), f"the client played the tones {played_tones}"
            played_ms = _measure_audible_ms(client.heard())
            assert abs(played_ms - tone_count * _TONE_MS) < _TONE_MS / 2, f"the client played {played_ms} ms"

        self._run_connected(check_transport)

    def test_clear_discards_queued_audio_only(self) -> None:
        """`clear` discards the queued audio, and does not affect later calls of `play`."""

        async def check_transport(transport: Transport, client: FarEnd) -> None:
            async with _create_session(transport):
                transport.play(_generate_tones(3))
                await asyncio.sleep(_TONE_MS / 2 / 1000)
                transport.clear()
                transport.play(_generate_tones(1, first_tone=5))
                await self._wait_for_delivery(extra_ms=_TONE_MS * 3)
            played_tones = _detect_tones(client.heard())
            assert played_tones[-1:] == [5], f"the client played the tones {played_tones}"
            assert 2 not in played_tones, f"the client played the tones {played_tones}"

        self._run_connected(check_transport)

    def test_noise_pauses_playout_without_losing_words(self) -> None:
        """User audio without a transcript pauses playout, which then resumes without skipping a word."""

        async def check_transport(transport: Transport, client: FarEnd) -> None:
            tone_count = 10
            noise_start_ms = 600
            pause_latency_ms = 100
            round_trip_ms = 2 * self.delay_ms
            async with _create_session(transport) as session:
                handle = _say_tones(session, tone_count)
                noise_pcm = _generate_tones(3, INPUT_SAMPLE_RATE).pcm
                await _send_audio(client, _generate_silence(noise_start_ms) + noise_pcm)
                tones_before_pause = _detect_tones(client.heard())
                await _send_audio(client, _generate_silence(400))
                await handle
                await self._wait_for_delivery()
            max_tone = (noise_start_ms + pause_latency_ms + round_trip_ms) // _TONE_MS
            assert max(tones_before_pause) <= max_tone, f"played {tones_before_pause} before the pause"
            played_tones = _detect_tones(client.heard())
            distinct_tones = list(dict.fromkeys(played_tones))
            assert distinct_tones == list(range(tone_count)), f"the client played the tones {played_tones}"
            assert _measure_audible_ms(client.heard()) <= (tone_count + 1) * _TONE_MS + round_trip_ms

        self._run_connected(check_transport)

    def test_reported_position_does_not_exceed_playout(self) -> None:
        """After an interruption, `SpeechEnded.heard` contains only words that the client played."""

        async def check_transport(transport: Transport, client: FarEnd) -> None:
            async with _create_session(transport) as session:
                handle = _say_tones(session, 10)
                await asyncio.sleep(5.5 * _TONE_MS / 1000)
                session.interrupt()
                speech_ended = await handle
                await self._wait_for_delivery()
            reported_ms = len(speech_ended.heard.split()) * _TONE_MS
            played_ms = _measure_audible_ms(client.heard())
            assert -2 * _ANALYSIS_WINDOW_MS <= played_ms - reported_ms <= _TONE_MS + self.delay_ms, (
                f"the client played {played_ms} ms, but the session reported {reported_ms} ms"
            )

        self._run_connected(check_transport)

    def test_hang_up_closes_session(self) -> None:
        """A hang-up closes the session. After it, `play` and `clear` do not raise."""

        async def check_transport(transport: Transport, client: FarEnd) -> None:
            async with _create_session(transport) as session:
                _say_tones(session, 10)
                await asyncio.sleep(_TONE_MS / 1000)
                await client.hang_up()
                events = [event async for event in session.events()]
            last_event = events[-1]
            assert isinstance(last_event, Closed), last_event
            assert last_event.reason == "hang-up", last_event
            transport.play(_generate_tones(1))
            transport.clear()

        self._run_connected(check_transport)

    def test_stalled_client_does_not_block_play(self) -> None:
        """A client that stops reading blocks neither the session nor `play`."""

        async def check_transport(transport: Transport, client: FarEnd) -> None:
            async with _create_session(transport) as session:
                await client.stop_reading()
                await _say_tones(session, 2)
                speech = _generate_tones(3)
                max_duration_seconds = 0.0
                for _ in range(100):
                    start_seconds = time.monotonic()
                    transport.play(speech)
                    max_duration_seconds = max(max_duration_seconds, time.monotonic() - start_seconds)
                    await asyncio.sleep(0)
                assert max_duration_seconds < _MAX_PLAY_DURATION_SECONDS, (
                    f"play() blocked for {max_duration_seconds:.1f} s"
                )

        self._run_connected(check_transport)

    async def _wait_for_delivery(self, extra_ms: int = 0) -> None:
        await asyncio.sleep((self.delay_ms + extra_ms) / 1000)

    def _run_connected(self, check_transport: Callable[[Transport, FarEnd], Awaitable[None]]) -> None:
        async def connect_and_check() -> None:
            async with asyncio.timeout(_TEST_TIMEOUT_SECONDS), self.connect() as (transport, client):
                await check_transport(transport, client)

        asyncio.run(connect_and_check())


def _create_session(transport: Transport) -> Session:
    tts = FakeTTS(character_duration_ms=1, sample_rate=INPUT_SAMPLE_RATE)
    return Session(Agent(), transport, stt=FakeSTT(), llm=UnresponsiveLLM(), tts=tts, vad=EnergyVAD())


def _say_tones(session: Session, tone_count: int) -> SpeechHandle:
    speech = _generate_tones(tone_count)
    return session.say(" ".join(word.text for word in speech.words), audio=speech)


async def _send_audio(client: FarEnd, pcm: bytes) -> None:
    """Send `pcm` frame by frame, in real time."""
    clock = Clock(asyncio.get_running_loop())
    frame_size = get_byte_offset(FRAME_MS)
    for frame_number, offset in enumerate(range(0, len(pcm), frame_size), start=1):
        await clock.sleep_until(frame_number * FRAME_MS)
        await client.send(pcm[offset : offset + frame_size])


def _generate_silence(duration_ms: int) -> bytes:
    return bytes(get_byte_offset(duration_ms))


def _generate_tones(tone_count: int, sample_rate: int = _AGENT_SAMPLE_RATE, first_tone: int = 0) -> Speech:
    """Return consecutive tones, one per word. Tone number `n` is `n` steps above the base frequency."""
    phases = 2 * np.pi * np.arange(sample_rate * _TONE_MS // 1000) / sample_rate
    tones = range(first_tone, first_tone + tone_count)
    waves = [np.sin(phases * (_BASE_FREQUENCY_HZ + _FREQUENCY_STEP_HZ * tone)) for tone in tones]
    pcm = (np.concatenate(waves) * _TONE_AMPLITUDE).astype(np.int16).tobytes()
    words = tuple(
        Word(f"tone{index}", index * _TONE_MS, (index + 1) * _TONE_MS) for index in range(tone_count)
    )
    return Speech(pcm, sample_rate, words)


def _classify_windows(pcm: bytes | bytearray) -> list[int]:
    """Return the number of the dominant tone in each analysis window that is not silent."""
    window_size = INPUT_SAMPLE_RATE * _ANALYSIS_WINDOW_MS // 1000
    samples = np.frombuffer(bytes(pcm), np.int16).astype(float)
    windows = samples[: len(samples) // window_size * window_size].reshape(-1, window_size)
    audible_windows = windows[windows.std(axis=1) > _SILENCE_THRESHOLD]
    peaks_hz = np.abs(np.fft.rfft(audible_windows)).argmax(axis=1) * 1000 / _ANALYSIS_WINDOW_MS
    return [round((peak_hz - _BASE_FREQUENCY_HZ) / _FREQUENCY_STEP_HZ) for peak_hz in peaks_hz]


def _detect_tones(pcm: bytes | bytearray) -> list[int]:
    """Return the sequence of tones in `pcm`, ignoring those that last only one analysis window."""
    stable_tones = (tone for tone, windows in groupby(_classify_windows(pcm)) if len(list(windows)) > 1)
    return [tone for tone, _ in groupby(stable_tones)]


def _measure_audible_ms(pcm: bytes) -> int:
    return len(_classify_windows(pcm)) * _ANALYSIS_WINDOW_MS
