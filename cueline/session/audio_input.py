"""The tasks that feed the TurnDetector. Frames go to the VAD and the STT, and only changes become messages.

A transport can be read only once, so these tasks outlive a crash of the actors.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from cueline.actors.protocols import STT, VAD, Transport, TurnModel, UnresponsiveSTTError
from cueline.messages.audio import BYTES_PER_SAMPLE, get_byte_offset
from cueline.messages.base import Message
from cueline.messages.session import ErrorOccurred, TransportDisconnected
from cueline.messages.turns import (
    EndOfTurnPredicted,
    InputStallChanged,
    KeyPressed,
    TranscriptionLost,
    UserSpeechStarted,
    UserSpeechStopped,
    UserSpeechSustained,
)
from cueline.runtime.log import log_failure
from cueline.runtime.tasks import is_failure

FRAME_MS = 20
PAUSE_MS = 60
SUSTAINED_MS = 100
_FRAME_BYTES = get_byte_offset(FRAME_MS)
_BYTES_PER_MS = get_byte_offset(1)
_TURN_MODEL_WINDOW_MS = 8000
_STT_BACKOFF_SECONDS = 2
_MIN_FINISHED_PROBABILITY = 0.5
_GAP_CHECK_MS = 120
"""A gap is detected at most this much later than `_MIN_GAP_MS`. The documented bound is 450 ms."""
_MIN_GAP_MS = 300
"""A transport that sends no audio for this long counts as silent."""
_FILLED_SILENCE_MS = 3000
"""How much silence after the last voice the STT is given in place of missing frames."""
_SILENT_FRAME = bytes(_FRAME_BYTES)


class AudioInput:
    """Reads the caller's audio, and reports voice activity and transcripts as messages."""

    def __init__(
        self,
        transport: Transport,
        vad: VAD,
        stt: STT,
        turn_model: TurnModel | None,
        send: Callable[[Message], None],
        get_time_ms: Callable[[], int],
        on_dtmf: Callable[[str], None],
    ) -> None:
        self.turn_model = turn_model
        self._transport = transport
        self._is_transport_continuous: bool = getattr(transport, "is_continuous", False)
        self._is_stalled = False
        self._vad = vad.open()
        self._stt = stt
        self._stt_stream = stt.open()
        self._send = send
        self._get_time_ms = get_time_ms
        self._on_dtmf = on_dtmf
        self._recent_frames: deque[bytes] = deque(maxlen=_TURN_MODEL_WINDOW_MS // FRAME_MS)
        self._odd_byte = b""
        self._voiced_ms = 0.0
        self._silent_ms = 0.0
        self._last_chunk_bytes = 0
        """The size of the last chunk of audio, or 0 if none has come since the last gap check."""
        self._voice_started = asyncio.Event()
        self._voice_end_ms = 0
        self.on_audio: Callable[[bytes], None] | None = None

    def get_voice_state_messages(self) -> list[Message]:
        """Return the messages that a TurnDetector needs if it starts in the middle of an interval."""
        messages: list[Message] = []
        if self._voiced_ms:
            messages.append(UserSpeechStarted(self._get_time_ms()))
        if self._voiced_ms >= SUSTAINED_MS:
            messages.append(UserSpeechSustained())
        if self._is_stalled:
            messages.append(InputStallChanged(is_stalled=True))
        return messages

    async def read_transport(self) -> None:
        """Pass each frame to the VAD and the STT until the transport disconnects."""
        is_speech = self._vad.is_speech
        async for audio in self._transport.listen():
            if self._is_stalled:
                self._set_stalled(is_stalled=False)
            if type(audio) is not bytes and isinstance(audio, Message):  # `isinstance` is slow per frame
                if isinstance(audio, KeyPressed):
                    self._on_dtmf(audio.key)
                else:
                    self._send(audio)
                continue
            self._last_chunk_bytes = len(audio)
            if self.on_audio:
                self.on_audio(audio)
            is_one_frame = type(audio) is bytes and len(audio) == _FRAME_BYTES and not self._odd_byte
            remaining_bytes = len(audio) + len(self._odd_byte)
            for frame in (audio,) if is_one_frame else self._split_frames(audio):
                is_voiced = await is_speech(frame)
                if is_voiced or self._voiced_ms:
                    self._track_voice(
                        is_voiced, len(frame) / _BYTES_PER_MS, age_ms=remaining_bytes / _BYTES_PER_MS
                    )
                remaining_bytes -= len(frame)
                if self.turn_model:
                    self._recent_frames.append(frame)
                self._stt_stream.push(frame, is_voiced)
        self._send(TransportDisconnected())

    async def fill_gaps(self) -> None:
        """Supply silence if the transport stops sending frames after speech, as on mute or push-to-talk."""
        while True:
            await self._voice_started.wait()
            gap_ms = 0
            filled_ms = 0
            allowed_gap_ms = _MIN_GAP_MS
            while self._voiced_ms or self._get_time_ms() < self._voice_end_ms + _FILLED_SILENCE_MS:
                remaining_ms = allowed_gap_ms - gap_ms
                interval_ms = remaining_ms if 0 < remaining_ms < _GAP_CHECK_MS else _GAP_CHECK_MS
                await asyncio.sleep(interval_ms / 1000)
                chunk_bytes, self._last_chunk_bytes = self._last_chunk_bytes, 0
                if chunk_bytes:  # a transport that sends long chunks has gaps of that length
                    allowed_gap_ms = _MIN_GAP_MS + chunk_bytes // _BYTES_PER_MS
                    gap_ms = 0
                    filled_ms = 0
                    continue
                gap_ms += interval_ms
                if gap_ms < allowed_gap_ms:
                    continue
                if self._voiced_ms:
                    if self._is_transport_continuous:
                        self._set_stalled(is_stalled=True)
                    self._stop_voice(self._get_time_ms() - gap_ms, is_input_gap=True)
                while filled_ms < gap_ms:
                    filled_ms += FRAME_MS
                    self._push_silence()
            self._voice_started.clear()

    async def read_transcripts(self) -> None:
        """Forward transcripts, and open a new stream if every STT has failed."""
        while True:
            try:
                async for transcript in self._stt_stream.transcripts():
                    self._send(transcript)
            except UnresponsiveSTTError as error:  # the interval may have been noise, so nothing is said
                self._send(ErrorOccurred("stt", str(error)))
                continue
            except Exception as error:
                self._send(ErrorOccurred("stt", str(error)))
                self._send(TranscriptionLost())
            self._stt_stream = self._stt.open()
            await asyncio.sleep(_STT_BACKOFF_SECONDS)

    async def predict_end_of_turn(self, pause_index: int, text: str) -> None:
        """Run the end-of-turn model on `text` and the latest audio, and report its prediction."""
        assert self.turn_model
        try:
            probability = await self.turn_model.finished(text, b"".join(self._recent_frames))
        except BaseException as error:
            if not is_failure(error):
                raise
            log_failure("The end-of-turn model failed", error, "WARNING")
            self._send(ErrorOccurred("turn model", repr(error)))
        else:
            self._send(EndOfTurnPredicted(pause_index, probability >= _MIN_FINISHED_PROBABILITY))

    def _set_stalled(self, *, is_stalled: bool) -> None:
        self._is_stalled = is_stalled
        self._send(InputStallChanged(is_stalled=is_stalled))

    def _push_silence(self) -> None:
        if self.turn_model:
            self._recent_frames.append(_SILENT_FRAME)
        self._stt_stream.push(_SILENT_FRAME, False)

    def _split_frames(self, audio: bytes) -> list[bytes]:
        audio = self._odd_byte + audio
        aligned_length = len(audio) - len(audio) % BYTES_PER_SAMPLE
        self._odd_byte = audio[aligned_length:]
        return [
            audio[start : min(start + _FRAME_BYTES, aligned_length)]
            for start in range(0, aligned_length, _FRAME_BYTES)
        ]

    def _track_voice(self, is_voiced: bool, frame_ms: float, *, age_ms: float) -> None:
        """`age_ms` is the audio from the frame's start to its chunk's end, all of which has been captured."""
        if is_voiced:
            previous_ms = self._voiced_ms
            self._voiced_ms += frame_ms
            self._silent_ms = 0
            if not previous_ms:
                self._voice_started.set()
                self._send(UserSpeechStarted(self._get_time_ms() - round(age_ms)))
            if previous_ms < SUSTAINED_MS <= self._voiced_ms:
                self._send(UserSpeechSustained())
            return
        self._silent_ms += frame_ms
        if self._silent_ms >= PAUSE_MS:
            self._stop_voice(self._get_time_ms() - round(self._silent_ms), is_input_gap=False)

    def _stop_voice(self, end_ms: int, *, is_input_gap: bool) -> None:
        voiced_ms = round(self._voiced_ms)
        self._voiced_ms = 0
        self._voice_end_ms = end_ms
        self._send(UserSpeechStopped(end_ms, voiced_ms=voiced_ms, is_input_gap=is_input_gap))
