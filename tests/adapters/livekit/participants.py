"""Rooms and participants for the tests, on LiveKit's own SDK."""

import asyncio
import functools
import uuid
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest

from cueline.messages.audio import BYTES_PER_SAMPLE, INPUT_SAMPLE_RATE, get_byte_offset
from cueline.simulator.fakes import FRAME_MS, wait_until
from tests.support.audio_files import generate_tone

pytest.importorskip("livekit.agents")
from livekit import api, rtc

from cueline.adapters.livekit import LiveKitTransport

ROOM_TIMEOUT_SECONDS = 280
RECEIVE_TIMEOUT_SECONDS = 10
WINDOW_SAMPLES = INPUT_SAMPLE_RATE * FRAME_MS // 1000
FFT_BIN_HZ = INPUT_SAMPLE_RATE // WINDOW_SAMPLES
MIN_AUDIBLE_RMS = 1500


def measure_tone_ms(pcm, frequency_hz):
    """Return for how long `frequency_hz` is the dominant frequency in the 16 kHz `pcm`."""
    samples = np.frombuffer(bytes(pcm), np.int16).astype(float)
    window_count = len(samples) // WINDOW_SAMPLES
    windows = samples[: window_count * WINDOW_SAMPLES].reshape(-1, WINDOW_SAMPLES)
    audible_windows = windows[windows.std(axis=1) > MIN_AUDIBLE_RMS]
    peak_frequencies_hz = np.abs(np.fft.rfft(audible_windows)).argmax(axis=1) * FFT_BIN_HZ
    return FRAME_MS * int(np.count_nonzero(abs(peak_frequencies_hz - frequency_hz) <= FFT_BIN_HZ))


def use_new_room(test_function):
    """Run an async test with a new `RoomFixture` on the `server` fixture as its only argument."""

    @functools.wraps(test_function)
    def run_test(server):
        async def main():
            async with server.create_room() as room:
                await test_function(room)

        asyncio.run(main())

    del run_test.__wrapped__  # pytest would otherwise read the fixture names from `test_function`
    return run_test


@dataclass
class LiveKitServer:
    url: str
    api_key: str
    api_secret: str = field(repr=False)

    @property
    def environment(self):
        return {
            "LIVEKIT_URL": self.url,
            "LIVEKIT_API_KEY": self.api_key,
            "LIVEKIT_API_SECRET": self.api_secret,
        }

    def create_api_client(self):
        return api.LiveKitAPI(self.url, self.api_key, self.api_secret)

    @asynccontextmanager
    async def create_room(self):
        async with asyncio.timeout(ROOM_TIMEOUT_SECONDS), AsyncExitStack() as exit_stack:
            yield RoomFixture(self, exit_stack)


class RoomFixture:
    """A room with a unique name. Its participants are disconnected when `exit_stack` closes."""

    def __init__(self, server, exit_stack):
        self._server = server
        self._exit_stack = exit_stack
        self.name = f"cueline-test-{uuid.uuid4().hex[:8]}"

    async def connect_agent(self, **connect_options):
        """Connect as the agent, and return the agent's `rtc.Room`."""
        agent_room = rtc.Room()
        await self._connect(agent_room, "agent", "agent", **connect_options)
        return agent_room

    async def add_participant(
        self, identity="caller", kind="standard", *, has_microphone=True, **connect_options
    ):
        participant = FakeFrontend()
        await self._connect(participant.room, identity, kind, **connect_options)
        self._exit_stack.push_async_callback(participant.stop_reading)
        if has_microphone:
            await participant.publish_track()
        return participant

    async def open_transport(self, agent_room=None, **transport_options):
        transport = LiveKitTransport(agent_room or await self.connect_agent(), **transport_options)
        return await self._exit_stack.enter_async_context(transport)

    async def _connect(self, room, identity, kind, *, auto_subscribe=True, dispatch=None, attributes=None):
        token = api.AccessToken(self._server.api_key, self._server.api_secret)
        token.with_identity(identity).with_kind(kind).with_attributes(attributes or {})
        token.with_grants(api.VideoGrants(room_join=True, room=self.name, can_update_own_metadata=True))
        if dispatch:
            token.with_room_config(api.RoomConfiguration(agents=[dispatch]))
        await room.connect(self._server.url, token.to_jwt(), rtc.RoomOptions(auto_subscribe=auto_subscribe))
        self._exit_stack.push_async_callback(room.disconnect)


class TextMessage(NamedTuple):
    sender_identity: str
    text: str
    attributes: dict


class FakeFrontend:
    """A participant that records what it receives. It implements the transport contract's `FarEnd`."""

    def __init__(self):
        self.room = rtc.Room()
        self.pcm_by_track_name = {}
        self.agent_states = []
        self.captions = []
        self.chat_messages = []
        self.legacy_captions = []
        self._tasks = []
        self.room.on(
            "track_subscribed",
            lambda track, publication: self._start_task(self._record_track(track, publication.name)),
        )
        self.room.on(
            "participant_attributes_changed",
            lambda changed_attributes: self.agent_states.append(changed_attributes.get("lk.agent.state")),
        )
        self.room.on("transcription_received", lambda segments: self.legacy_captions.extend(segments))
        self._record_text_topic("lk.transcription", self.captions)
        self._record_text_topic("lk.chat", self.chat_messages)

    async def publish_track(self, source=rtc.TrackSource.SOURCE_MICROPHONE):
        self.audio_source = rtc.AudioSource(INPUT_SAMPLE_RATE, num_channels=1)
        self.track = rtc.LocalAudioTrack.create_audio_track("microphone", self.audio_source)
        await self.room.local_participant.publish_track(self.track, rtc.TrackPublishOptions(source=source))

    async def send(self, pcm):
        frame = rtc.AudioFrame(
            pcm, INPUT_SAMPLE_RATE, num_channels=1, samples_per_channel=len(pcm) // BYTES_PER_SAMPLE
        )
        await self.audio_source.capture_frame(frame)

    async def send_text(self, text):
        await self.room.local_participant.send_text(text, topic="lk.chat")

    def heard(self):
        return bytes(self.pcm_by_track_name.get("voice", b""))

    def get_final_captions(self):
        return [
            caption.text
            for caption in self.captions
            if caption.attributes["lk.transcription_final"] == "true"
        ]

    async def hang_up(self):
        await self.room.disconnect()

    async def stop_reading(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start_task(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))

    async def _record_track(self, track, track_name):
        pcm = self.pcm_by_track_name.setdefault(track_name, bytearray())
        async with aclosing(
            rtc.AudioStream(track, sample_rate=INPUT_SAMPLE_RATE, frame_size_ms=FRAME_MS)
        ) as stream:
            async for event in stream:
                pcm += bytes(event.frame.data)

    def _record_text_topic(self, topic, messages):
        async def read_message(reader, sender_identity):
            messages.append(TextMessage(sender_identity, await reader.read_all(), reader.info.attributes))

        self.room.register_text_stream_handler(
            topic, lambda reader, sender_identity: self._start_task(read_message(reader, sender_identity))
        )


class InputRecorder:
    """Records what `transport.listen` yields."""

    def __init__(self, transport):
        self.pcm = bytearray()
        self.typed_inputs = []
        self.listen_task = asyncio.create_task(self._record_inputs(transport))

    async def send_tone_until_received(self, participant, frequency_hz):
        """Repeat the tone, since audio that is sent before the subscription completes is lost."""
        chunk_ms = 100
        async with asyncio.timeout(RECEIVE_TIMEOUT_SECONDS):
            while measure_tone_ms(self.pcm, frequency_hz) < chunk_ms:
                await participant.send(generate_tone(frequency_hz, chunk_ms))
                await asyncio.sleep(chunk_ms / 1000)
        participant.audio_source.clear_queue()

    async def wait_for_silence(self):
        """Wait until the latest 200 ms of audio are new and silent."""
        silence_bytes = get_byte_offset(200)
        min_length = len(self.pcm) + silence_bytes
        await wait_until(
            lambda: len(self.pcm) > min_length and not any(self.pcm[-silence_bytes:]), RECEIVE_TIMEOUT_SECONDS
        )

    async def _record_inputs(self, transport):
        async for caller_input in transport.listen():
            if isinstance(caller_input, bytes):
                self.pcm += caller_input
            else:
                self.typed_inputs.append(caller_input)
