"""The base of the browser and Twilio transports: audio, marks and clears on a WebSocket, with limits."""

import abc
import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import msgspec

from cueline.adapters.conversion import Resampler
from cueline.adapters.playhead import Playhead
from cueline.extras import require_extra
from cueline.messages.audio import BYTES_PER_SAMPLE, INPUT_SAMPLE_RATE, Speech, get_duration_ms
from cueline.messages.turns import KeyPressed, TextTyped
from cueline.runtime.clock import Clock

with require_extra("server"):
    from starlette import status
    from starlette.websockets import WebSocket, WebSocketDisconnect

MAX_MESSAGE_BYTES = 64 * 1024
_MAX_TEXT_CHARS = 2000
_MAX_UNSENT_BYTES = 1024 * 1024
_MAX_QUEUED_INPUTS = 1500  # the oldest are dropped, which happens only while the session is not reading
_CLOSE_TIMEOUT_SECONDS = 1
_MAX_CLOSE_REASON_BYTES = 123  # the capacity of a WebSocket close frame

# Input is rate-limited in milliseconds of audio. Other input is charged a fixed duration.
_MAX_REAL_TIME_FACTOR = 2
_BURST_ALLOWANCE_MS = 10_000
_MESSAGE_COST_MS = 2
_TYPED_INPUT_COST_MS = 500

Frame = str | bytes
CallerInput = bytes | TextTyped | KeyPressed


class CloseConnectionError(Exception):
    """Closes the connection. The client receives `reason` and `code` in the close frame."""

    def __init__(self, reason: str, code: int = status.WS_1008_POLICY_VIOLATION) -> None:
        super().__init__(reason)
        self.code = code


class _OutgoingFrame(NamedTuple):
    frame: Frame
    is_audio: bool


async def receive_frame(socket: WebSocket) -> Frame:
    """Return the next text or binary message.

    Raises:
        WebSocketDisconnect: The client has disconnected.
        CloseConnectionError: The message is longer than `MAX_MESSAGE_BYTES`.
    """
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    frame: Frame = message.get("text") or message.get("bytes") or b""
    if len(frame) > MAX_MESSAGE_BYTES:
        raise CloseConnectionError(
            f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes", status.WS_1009_MESSAGE_TOO_BIG
        )
    return frame


async def close_socket(socket: WebSocket, error: CloseConnectionError | None = None) -> None:
    """Close `socket` with the code and reason of `error`, or normally if `error` is None."""
    code = error.code if error else status.WS_1000_NORMAL_CLOSURE
    reason = str(error or "").encode()[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
    # The client may have disconnected or stopped reading, and the socket may be closed already.
    with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
        async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
            await socket.close(code, reason)


class WebSocketTransport(abc.ABC):
    """A transport on an accepted WebSocket. Use it as an async context manager, which closes the socket.

    Args:
        socket: The accepted WebSocket.
        client_sample_rate: The sample rate of the audio on the socket, in both directions.
    """

    def __init__(self, socket: WebSocket, client_sample_rate: int) -> None:
        self._socket = socket
        self._client_sample_rate = client_sample_rate
        self._get_time_ms = Clock(asyncio.get_running_loop()).now
        self._playhead = Playhead(self._get_time_ms)
        self._input_resampler = Resampler(INPUT_SAMPLE_RATE)
        self._output_resampler = Resampler(client_sample_rate)
        self._input_queue: deque[CallerInput] = deque(maxlen=_MAX_QUEUED_INPUTS)
        self._output_queue: deque[_OutgoingFrame] = deque()
        self._input_available = asyncio.Event()
        self._output_available = asyncio.Event()
        self._unsent_bytes = 0
        self._charged_input_ms = 0.0
        self._has_ended = False
        self.error: CloseConnectionError | None = None
        self.is_superseded = False
        self.on_end_before_listen: Callable[[], None] | None = None
        """Called if the connection ends before a session calls `listen`."""

    @abc.abstractmethod
    def _handle_frame(self, frame: Frame) -> None:
        """Process one message from the client."""

    @abc.abstractmethod
    def _encode_audio(self, pcm: bytes, mark_name: str) -> Iterable[Frame]:
        """Return the messages that carry `pcm`, followed by the mark `mark_name`."""

    @abc.abstractmethod
    def _encode_clear(self) -> Frame:
        """Return the message that makes the client discard its queued audio."""

    async def __aenter__(self) -> Self:
        self._receive_task = asyncio.create_task(self._run_receive_loop())
        self._send_task = asyncio.create_task(self._run_send_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.end_connection()
        self._receive_task.cancel()
        await asyncio.wait([self._send_task], timeout=_CLOSE_TIMEOUT_SECONDS)
        self._send_task.cancel()
        await asyncio.wait([self._receive_task, self._send_task])
        await close_socket(self._socket, self.error)

    def end_connection(self, error: CloseConnectionError | None = None) -> None:
        """Send the queued output and close with `error`, if any. The session sees this as a hang-up."""
        if self._has_ended:
            return
        self._has_ended = True
        self.error = error
        if self.on_end_before_listen:
            self.on_end_before_listen()
        self._input_available.set()
        self._output_available.set()

    def mark_superseded(self) -> None:
        """End this connection because a newer one has resumed its session."""
        if not self._has_ended:
            self.is_superseded = True
            self._input_queue.clear()
            self.end_connection(CloseConnectionError("a newer connection has resumed this call"))

    async def hang_up(self) -> None:
        """Send the queued output, then close the socket normally."""
        self.on_end_before_listen = None
        self.end_connection()

    async def listen(self) -> AsyncIterator[CallerInput]:
        """Yield the caller's 16 kHz audio, typed text and DTMF digits until the connection ends."""
        self.on_end_before_listen = None
        while self._input_queue or not self._has_ended:
            if self._input_queue:
                yield self._input_queue.popleft()
            else:
                self._input_available.clear()
                await self._input_available.wait()

    def play(self, speech: Speech) -> None:
        """Queue `speech` for the client, followed by a mark."""
        if self._has_ended:
            return
        pcm = self._output_resampler.resample_chunk(speech.pcm, speech.sample_rate)
        if not pcm:
            return
        mark_name = self._playhead.add_chunk(speech.duration_ms)
        for frame in self._encode_audio(pcm, mark_name):
            self._enqueue_output(frame, is_audio=True)

    def clear(self) -> None:
        """Discard the unsent audio, and tell the client to discard its queued audio."""
        self._output_queue = deque(outgoing for outgoing in self._output_queue if not outgoing.is_audio)
        self._unsent_bytes = sum(len(outgoing.frame) for outgoing in self._output_queue)
        self._output_resampler = Resampler(self._client_sample_rate)
        self._playhead.clear()
        self._enqueue_output(self._encode_clear())

    def unplayed_ms(self) -> float:
        """Return the duration of the audio that the client has not yet played, based on its marks."""
        return 0 if self._has_ended else self._playhead.get_unplayed_ms()

    def _handle_audio(self, pcm: bytes) -> None:
        if len(pcm) % BYTES_PER_SAMPLE:
            raise CloseConnectionError(
                f"audio must be whole 16-bit samples, got {len(pcm)} bytes",
                status.WS_1007_INVALID_FRAME_PAYLOAD_DATA,
            )
        self._charge_rate_limit(get_duration_ms(pcm, self._client_sample_rate))
        self._enqueue_input(self._input_resampler.resample_chunk(pcm, self._client_sample_rate))

    def _handle_typed_input(self, typed_input: TextTyped | KeyPressed) -> None:
        if isinstance(typed_input, TextTyped) and len(typed_input.text) > _MAX_TEXT_CHARS:
            raise CloseConnectionError(f"text is over the limit of {_MAX_TEXT_CHARS} characters")
        self._charge_rate_limit(_TYPED_INPUT_COST_MS)
        self._enqueue_input(typed_input)

    def _charge_rate_limit(self, cost_ms: float) -> None:
        self._charged_input_ms += cost_ms
        if self._charged_input_ms > self._get_time_ms() * _MAX_REAL_TIME_FACTOR + _BURST_ALLOWANCE_MS:
            raise CloseConnectionError(f"input is arriving at over {_MAX_REAL_TIME_FACTOR} times real time")

    def _enqueue_input(self, caller_input: CallerInput) -> None:
        self._input_queue.append(caller_input)
        self._input_available.set()

    def _enqueue_output(self, frame: Frame, *, is_audio: bool = False) -> None:
        if self._has_ended:
            return
        self._output_queue.append(_OutgoingFrame(frame, is_audio))
        self._unsent_bytes += len(frame)
        self._output_available.set()
        if self._unsent_bytes > _MAX_UNSENT_BYTES:
            self._output_queue.clear()
            reason = f"the client has stopped reading: over {_MAX_UNSENT_BYTES} bytes are unsent"
            self.end_connection(CloseConnectionError(reason))

    async def _run_receive_loop(self) -> None:
        try:
            while not self._has_ended:
                frame = await receive_frame(self._socket)
                self._charge_rate_limit(_MESSAGE_COST_MS)
                self._handle_frame(frame)
        except CloseConnectionError as error:
            self._input_queue.clear()
            self.end_connection(error)
        except (msgspec.DecodeError, RecursionError) as error:
            reason = f"a malformed message: {error}"
            self.end_connection(CloseConnectionError(reason, status.WS_1007_INVALID_FRAME_PAYLOAD_DATA))
        except WebSocketDisconnect:
            pass
        finally:
            self.end_connection()

    async def _run_send_loop(self) -> None:
        try:
            while self._output_queue or not self._has_ended:
                if not self._output_queue:
                    self._output_available.clear()
                    await self._output_available.wait()
                    continue
                frame = self._output_queue.popleft().frame
                self._unsent_bytes -= len(frame)
                if isinstance(frame, str):
                    await self._socket.send_text(frame)
                else:
                    await self._socket.send_bytes(frame)
            # Close now, since `__aexit__` runs only after the session has waited for its running writes.
            await close_socket(self._socket, self.error)
        except WebSocketDisconnect, RuntimeError:
            self.end_connection()
