"""Receives a LiveKit caller's audio, chat messages and DTMF digits."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing

from loguru import logger

from cueline.adapters.livekit.participant import CallerTracker
from cueline.extras import require_extra
from cueline.messages.audio import INPUT_SAMPLE_RATE, get_byte_offset
from cueline.messages.turns import KeyPressed, TextTyped
from cueline.runtime.clock import Clock

with require_extra("livekit"):
    from livekit import rtc

CHAT_TOPIC = "lk.chat"
_DTMF_DIGITS = "0123456789*#ABCD"  # indexed by their event codes in RFC 4733
_FRAME_MS = 20
_SILENT_FRAME = bytes(get_byte_offset(_FRAME_MS))
_MAX_QUEUED_AUDIO_MS = 5000
_MAX_QUEUED_FRAMES = _MAX_QUEUED_AUDIO_MS // _FRAME_MS
_MAX_QUEUED_TYPED_INPUTS = 64
_MAX_OPEN_TEXT_STREAMS = 8
_TEXT_STREAM_TIMEOUT_SECONDS = 10


class RoomInput:
    """Queues the input of `caller`. Input from other participants is ignored."""

    def __init__(self, room: rtc.Room, caller: CallerTracker, max_text_chars: int) -> None:
        self._room = room
        self._caller = caller
        self._max_text_chars = max_text_chars
        self._frames: deque[bytes] = deque(maxlen=_MAX_QUEUED_FRAMES)
        self._typed_inputs: deque[TextTyped | KeyPressed] = deque(maxlen=_MAX_QUEUED_TYPED_INPUTS)
        self._input_available = asyncio.Event()
        self._consumer_started = asyncio.Event()
        self._text_stream_tasks: set[asyncio.Task[None]] = set()

    async def iter_inputs(self) -> AsyncIterator[bytes | TextTyped | KeyPressed]:
        """Yield queued input until the call ends. Text and DTMF digits take priority over audio."""
        self._consumer_started.set()
        while not self._caller.ended_event.is_set():
            if self._typed_inputs:
                yield self._typed_inputs.popleft()
            elif self._frames:
                yield self._frames.popleft()
            else:
                self._input_available.clear()
                await self._input_available.wait()

    async def run_microphone_loop(self) -> None:
        """Queue audio from the caller's current microphone track, until cancelled."""
        await self._consumer_started.wait()  # earlier audio would reach the session in one burst
        while True:
            self._caller.track_changed_event.clear()
            async with asyncio.TaskGroup() as task_group:
                receive_task = task_group.create_task(self._receive_audio(self._caller.track))
                await self._caller.track_changed_event.wait()
                receive_task.cancel()

    async def close_on_hang_up(self) -> None:
        """Wait for the call to end, then wake `iter_inputs` and cancel the open text streams."""
        try:
            await self._caller.ended_event.wait()
        finally:
            self._input_available.set()
            for task in self._text_stream_tasks:
                task.cancel()

    def handle_dtmf(self, dtmf: rtc.SipDTMF) -> None:
        """Queue `dtmf` if it is a valid digit from the caller."""
        if not dtmf.participant or dtmf.participant.identity != self._caller.identity:
            return
        digit = dtmf.digit.upper() or _DTMF_DIGITS[dtmf.code : dtmf.code + 1]
        if len(digit) == 1 and digit in _DTMF_DIGITS:
            self._enqueue_typed_input(KeyPressed(digit))

    def handle_text_stream(self, reader: rtc.TextStreamReader, sender_identity: str) -> None:
        """Start reading a chat message, if it is from the caller."""
        if sender_identity != self._caller.identity:
            reader.close()
        elif len(self._text_stream_tasks) >= _MAX_OPEN_TEXT_STREAMS:
            reader.close()
            logger.warning("Dropped a chat message: {} text streams are already open", _MAX_OPEN_TEXT_STREAMS)
        else:
            task = asyncio.create_task(self._read_text_stream(reader, sender_identity))
            self._text_stream_tasks.add(task)
            task.add_done_callback(self._text_stream_tasks.discard)
            task.add_done_callback(lambda _: reader.close())

    async def _read_text_stream(self, reader: rtc.TextStreamReader, sender_identity: str) -> None:
        text = ""
        try:
            async with asyncio.timeout(_TEXT_STREAM_TIMEOUT_SECONDS):
                async for chunk in reader:
                    text += chunk
                    if len(text) > self._max_text_chars:
                        reader.close()
                        await self._send_length_limit_reply(sender_identity)
                        return
        except (TimeoutError, ConnectionError) as error:
            logger.warning("Dropped an incomplete chat message: {!r}", error)
        else:
            self._enqueue_typed_input(TextTyped(text))

    async def _send_length_limit_reply(self, identity: str) -> None:
        await self._room.local_participant.send_text(
            f"That message was not read. The limit is {self._max_text_chars} characters.",
            topic=CHAT_TOPIC,
            destination_identities=[identity],
        )

    async def _receive_audio(self, track: rtc.Track | None) -> None:
        if track:
            stream = rtc.AudioStream(
                track, capacity=_MAX_QUEUED_FRAMES, sample_rate=INPUT_SAMPLE_RATE, frame_size_ms=_FRAME_MS
            )
            async with aclosing(stream):
                async for event in stream:
                    self._enqueue_frame(bytes(event.frame.data))
        # Generate silence while there is no track, or muting during speech would never end the turn.
        clock = Clock(asyncio.get_running_loop())
        for frame_end_ms in itertools.count(_FRAME_MS, _FRAME_MS):
            await clock.sleep_until(frame_end_ms)
            self._enqueue_frame(_SILENT_FRAME)

    def _enqueue_frame(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._input_available.set()

    def _enqueue_typed_input(self, typed_input: TextTyped | KeyPressed) -> None:
        self._typed_inputs.append(typed_input)
        self._input_available.set()
