"""A fake transport whose user input is sent by the test or benchmark that owns it."""

import asyncio
from collections.abc import AsyncIterator

from cueline.adapters.playout_recorder import PlayoutRecorder
from cueline.messages.audio import Speech, Transcript, get_byte_offset
from cueline.messages.turns import KeyPressed, TextTyped
from cueline.runtime.clock import Clock
from cueline.simulator.fakes.polling import wait_until
from cueline.simulator.fakes.providers import FakeSTT

FRAME_MS = 20
SILENT_FRAME = bytes(get_byte_offset(FRAME_MS))
"""One frame of silence at 16 kHz."""
_SQUARE_WAVE_PERIOD = b"\x00\x20\x00\xe0"
SPEECH_FRAME = _SQUARE_WAVE_PERIOD * (len(SILENT_FRAME) // len(_SQUARE_WAVE_PERIOD))
"""One frame at 16 kHz that `EnergyVAD` classifies as speech."""

_TRAILING_SILENT_FRAME_COUNT = 3
_DTMF_INTERVAL_SECONDS = 0.2
_DELIVERY_DELAY_SECONDS = 0.001
"""Long enough for the session to read the input that was just queued."""


class FakeTransport(PlayoutRecorder):
    """A transport that yields the input sent to it, and records the agent's playout.

    Create it on a running event loop, and pass its `stt` attribute to the session as the STT.

    Args:
        word_duration_ms: The duration of the speech that `send_utterance` sends per word.
        record_playout: If false, discard the agent's audio, so that memory use stays constant.
    """

    def __init__(self, *, word_duration_ms: int = 300, record_playout: bool = True) -> None:
        super().__init__(Clock(asyncio.get_running_loop()).now)
        self.stt = FakeSTT()
        self._input_queue = asyncio.Queue[bytes | TextTyped | KeyPressed | None]()
        self._word_duration_ms = word_duration_ms
        self._should_record_playout = record_playout

    async def listen(self) -> AsyncIterator[bytes | TextTyped | KeyPressed]:
        """Yield the queued input until `disconnect` is called."""
        while (user_input := await self._input_queue.get()) is not None:
            yield user_input

    def play(self, speech: Speech) -> None:
        """Record `speech`, unless `record_playout` is false."""
        if self._should_record_playout:
            super().play(speech)

    def clear(self) -> None:
        """Truncate the recording at the current time, unless `record_playout` is false."""
        if self._should_record_playout:
            super().clear()

    def send_input(self, user_input: bytes | TextTyped | KeyPressed) -> None:
        """Queue one audio frame, text message or DTMF key, without waiting."""
        self._input_queue.put_nowait(user_input)

    def disconnect(self) -> None:
        """End the input, as when the user hangs up."""
        self._input_queue.put_nowait(None)

    async def send_speech(self, duration_ms: int, transcript: Transcript | None = None) -> None:
        """Send `duration_ms` of speech frames and 60 ms of silence at playback speed, then `transcript`."""
        speech_frames = [SPEECH_FRAME] * (duration_ms // FRAME_MS)
        silent_frames = [SILENT_FRAME] * _TRAILING_SILENT_FRAME_COUNT
        for frame in speech_frames + silent_frames:
            await asyncio.sleep(FRAME_MS / 1000)
            self.send_input(frame)
        await asyncio.sleep(_DELIVERY_DELAY_SECONDS)
        if transcript is not None:
            self.stt.send_transcript(transcript)

    async def send_utterance(self, text: str) -> None:
        """Send speech frames for each word of `text`, then `text` as the final transcript."""
        duration_ms = self._word_duration_ms * len(text.split())
        await self.send_speech(duration_ms, Transcript(text, final=True))
        await asyncio.sleep(_DELIVERY_DELAY_SECONDS)

    async def send_dtmf(self, digits: str) -> None:
        """Send each of `digits` as a key press, and wait 200 ms after each."""
        for digit in digits:
            self.send_input(KeyPressed(digit))
            await asyncio.sleep(_DTMF_INTERVAL_SECONDS)

    async def wait_for_word(self, substring: str) -> None:
        """Wait until a word that contains `substring` starts to play. Words already queued do not count.

        Raises:
            TimeoutError: No such word starts within 60 seconds.
        """
        first_index = len(self.played_words)

        def has_started() -> bool:
            new_words = self.played_words[first_index:]
            return any(substring in word.word and word.start <= self.now() for word in new_words)

        await wait_until(has_started)

    @property
    def played_text(self) -> str:
        """The words that have been played or are queued to play, without those that `clear` truncated."""
        return " ".join(word.word for word in self.played_words if not word.cut)
