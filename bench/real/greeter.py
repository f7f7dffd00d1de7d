# ruff: noqa: E402
"""A minimal application for `bench.real.startup`. It prints the monotonic time at each stage."""

import time

print(time.monotonic())

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any, Self

from cueline import Agent, Session, Speech
from cueline.providers.energy import EnergyVAD

_SAMPLE_RATE = 16_000
_SILENCE_200_MS = bytes(6400)


class _ZeroLatencyFakes:
    """The transport and every provider.

    The shared fakes are not used, because importing the simulator would add to the measured import time.
    """

    def __init__(self) -> None:
        self.audio_played = asyncio.Event()

    def open(self) -> Self:
        return self

    def push(self, frame: bytes, voiced: bool) -> None: ...

    def clear(self) -> None: ...

    def play(self, speech: Speech) -> None:
        self.audio_played.set()

    async def synthesize(self, text: str) -> AsyncIterator[Speech]:
        yield Speech(_SILENCE_200_MS, _SAMPLE_RATE)

    async def _wait_forever(self, *_: object) -> AsyncIterator[Any]:
        yield await asyncio.Future[Any]()

    listen = transcripts = generate = _wait_forever


async def _play_greeting() -> None:
    print(time.monotonic())
    fakes = _ZeroLatencyFakes()
    vad = EnergyVAD() if sys.argv[1] == "energy" else None
    async with Session(Agent(greeting="Hello."), fakes, stt=fakes, llm=fakes, tts=fakes, vad=vad):
        await fakes.audio_played.wait()
        print(time.monotonic())


asyncio.run(_play_greeting())
asyncio.run(_play_greeting())
