"""The browser transport. Binary messages are PCM at the page's sample rate, and text messages are JSON."""

from collections.abc import AsyncIterator, Iterable
from typing import Annotated

import msgspec

from cueline import events
from cueline.adapters.browser_events import get_public_message, get_tool_message
from cueline.adapters.websocket import CallerInput, Frame, WebSocketTransport
from cueline.extras import require_extra
from cueline.messages.turns import TextTyped
from cueline.runtime.serialization import encode_json

with require_extra("server"):
    from starlette.websockets import WebSocket

_MAX_TOOL_TEXT_CHARS = 10_000
# A burst of tool events must not reach the transport's limit on unsent output, which closes the connection.
_BACKLOG_BYTES = 256 * 1024
_MAX_TOOL_TEXT_CHARS_IN_BACKLOG = 100


class StartMessage(msgspec.Struct, tag="start"):
    """The page's first message."""

    sample_rate: Annotated[int, msgspec.Meta(ge=8000, le=192_000)]
    token: str = ""
    parameters: dict[str, str] = {}
    resume: str = ""
    """The resume key that the server sent on an earlier connection."""
    continuous: bool = False
    """The client sends audio during silence too, so a gap is a network stall."""


class _MarkMessage(msgspec.Struct, tag="mark"):
    name: str


class _TextMessage(msgspec.Struct, tag="text"):
    text: str


_decode_message = msgspec.json.Decoder(_MarkMessage | _TextMessage).decode


class BrowserTransport(WebSocketTransport):
    """A transport to a web page.

    Args:
        socket: The accepted WebSocket.
        start_message: The first message that was received on `socket`.
        show_tools: Whether to send tool calls and handoffs to the page.
    """

    def __init__(self, socket: WebSocket, start_message: StartMessage, *, show_tools: bool = False) -> None:
        super().__init__(socket, start_message.sample_rate)
        self.is_continuous = start_message.continuous
        self._show_tools = show_tools

    def listen(self) -> AsyncIterator[CallerInput]:
        """Send `ready` to the page, and return the caller's input."""
        self._enqueue_output(_encode_message({"type": "ready"}))
        return super().listen()

    def show(self, event: events.Event) -> None:
        """Send the allow-listed fields of `event` to the page."""
        message = get_public_message(event)
        if message is None and self._show_tools:
            has_backlog = self._unsent_bytes > _BACKLOG_BYTES
            max_chars = _MAX_TOOL_TEXT_CHARS_IN_BACKLOG if has_backlog else _MAX_TOOL_TEXT_CHARS
            message = get_tool_message(event, max_chars)
        if message is not None:
            self._enqueue_output(_encode_message(message))

    def _handle_frame(self, frame: Frame) -> None:
        if isinstance(frame, bytes):
            self._handle_audio(frame)
            return
        message = _decode_message(frame)
        if isinstance(message, _MarkMessage):
            self._playhead.acknowledge_mark(message.name)
        else:
            self._handle_typed_input(TextTyped(message.text))

    def _encode_audio(self, pcm: bytes, mark_name: str) -> Iterable[Frame]:
        return pcm, _encode_message(_MarkMessage(mark_name))

    def _encode_clear(self) -> Frame:
        return _encode_message({"type": "clear"})


def _encode_message(message: object) -> str:
    return encode_json(message).decode()
