"""An in-memory connection that acts as the socket, the speaker and the client in docs/transports.md."""

import asyncio
from contextlib import asynccontextmanager

from cueline.adapters.file import resample_to_caller_rate
from cueline.messages.audio import get_byte_offset


class LoopbackConnection:
    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self._input_frames = asyncio.Queue()
        self._output_audio = bytearray()

    async def __aiter__(self):
        while frame := await self._input_frames.get():
            yield frame

    def enqueue(self, pcm, sample_rate):
        self._output_audio = self._output_audio.ljust(self._get_playout_offset(), b"\0")
        self._output_audio += resample_to_caller_rate(pcm, sample_rate)

    def drop_queue(self):
        del self._output_audio[self._get_playout_offset() :]

    async def send(self, frame):
        self._input_frames.put_nowait(frame)

    def heard(self):
        return bytes(self._output_audio[: self._get_playout_offset()])

    async def hang_up(self):
        await self.send(b"")

    async def stop_reading(self):
        pass

    def _get_playout_offset(self):
        return get_byte_offset(self._loop.time() * 1000)


@asynccontextmanager
async def open_connection():
    connection = LoopbackConnection()
    yield connection, connection, connection
