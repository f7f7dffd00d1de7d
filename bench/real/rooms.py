"""LiveKit rooms on the tests' fake server, with LiveKit's SDK on both the client and the agent side."""

import asyncio
import os
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Literal

from livekit import api, rtc

from bench.peers.configurations import REPOSITORY_ROOT
from bench.peers.harness.script import Script
from bench.peers.harness.session import HarnessSession
from bench.peers.harness.transport import SAMPLES_PER_FRAME, USER_SAMPLE_RATE
from bench.real.clients import AUDIO_LABEL, ClientDriver, run_concurrently
from cueline.providers.energy import EnergyVAD

_API_KEY = "benchmark"


@dataclass(frozen=True)
class RoomServer:
    """The address and the API secret of a running fake server."""

    url: str
    secret: str

    def create_api_client(self) -> api.LiveKitAPI:
        """Return a client of the server's HTTP API."""
        return api.LiveKitAPI(self.url, _API_KEY, self.secret)

    @asynccontextmanager
    async def join_room(
        self, room: rtc.Room, script_index: int, participant_kind: Literal["agent", "standard"]
    ) -> AsyncIterator[None]:
        """Connect `room` to the room of one script while the context is open."""
        grants = api.VideoGrants(room_join=True, room=f"call-{script_index}", can_update_own_metadata=True)
        token = (
            api.AccessToken(_API_KEY, self.secret)
            .with_identity(participant_kind)
            .with_kind(participant_kind)
            .with_grants(grants)
        )
        await room.connect(self.url, token.to_jwt())
        try:
            yield
        finally:
            await room.disconnect()


@contextmanager
def run_fake_server() -> Iterator[RoomServer]:
    """Run the fake LiveKit server in a subprocess while the context is open."""
    secret = secrets.token_hex(32)
    with subprocess.Popen(
        [sys.executable, "-m", "tests.adapters.livekit.fake_server"],
        cwd=REPOSITORY_ROOT,
        env={**os.environ, "LIVEKIT_API_KEY": _API_KEY, "LIVEKIT_API_SECRET": secret},
        stdin=subprocess.PIPE,  # The server exits when its stdin closes.
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout
        port = int(process.stdout.readline())
        yield RoomServer(f"ws://127.0.0.1:{port}", secret)


class RoomClient(ClientDriver):
    """A client that joins a LiveKit room as a standard participant."""

    def __init__(self, scripts: list[Script], server: RoomServer) -> None:
        super().__init__(scripts)
        self._server = server

    async def run_connection(self, harness: HarnessSession, script_index: int, ready: asyncio.Event) -> None:
        room = rtc.Room()
        # Without a queue, each frame goes directly to the encoder, like that of a real microphone.
        source = rtc.AudioSource(USER_SAMPLE_RATE, num_channels=1, queue_size_ms=0)
        subscribed_tracks = asyncio.Queue[rtc.Track]()
        room.on("track_subscribed", lambda track, *_: subscribed_tracks.put_nowait(track))
        async with self._server.join_room(room, script_index, "standard"):
            microphone_track = rtc.LocalAudioTrack.create_audio_track("microphone", source)
            options = rtc.TrackPublishOptions(source=rtc.TrackSource.SOURCE_MICROPHONE)
            await room.local_participant.publish_track(microphone_track, options)
            agent_track = await subscribed_tracks.get()
            ready.set()
            await run_concurrently(_send_audio(harness, source), _receive_audio(harness, agent_track))


async def _send_audio(harness: HarnessSession, source: rtc.AudioSource) -> None:
    """Send each frame as two 10 ms frames."""
    async for pcm in harness.microphone:
        for half_frame in (pcm[: len(pcm) // 2], pcm[len(pcm) // 2 :]):
            frame = rtc.AudioFrame(
                half_frame, USER_SAMPLE_RATE, num_channels=1, samples_per_channel=SAMPLES_PER_FRAME // 2
            )
            await source.capture_frame(frame)


async def _receive_audio(harness: HarnessSession, agent_track: rtc.Track) -> None:
    vad = EnergyVAD()
    async with aclosing(rtc.AudioStream(agent_track, sample_rate=USER_SAMPLE_RATE)) as stream:
        async for event in stream:
            if await vad.is_speech(bytes(event.frame.data)):
                harness.speaker.enqueue(AUDIO_LABEL, event.frame.duration)
