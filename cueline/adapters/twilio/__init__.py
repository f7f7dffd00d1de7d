"""The phone transport, on a bidirectional Twilio Media Stream."""

from collections.abc import Iterable

import msgspec

from cueline.adapters.conversion import PHONE_SAMPLE_RATE, MuLawCodec
from cueline.adapters.twilio.control import CallControl
from cueline.adapters.websocket import CloseConnectionError, Frame, WebSocketTransport, receive_frame
from cueline.extras import require_extra
from cueline.messages.turns import KeyPressed
from cueline.tools.definition import ToolError

with require_extra("server"):
    from starlette.websockets import WebSocket


class _MediaFormat(msgspec.Struct, frozen=True, rename="camel"):
    encoding: str = "audio/x-mulaw"
    sample_rate: int = PHONE_SAMPLE_RATE
    channels: int = 1


_SUPPORTED_FORMAT = _MediaFormat()


class StreamMetadata(msgspec.Struct, rename="camel"):
    """The payload of Twilio's `start` message."""

    stream_sid: str
    call_sid: str
    account_sid: str = ""
    custom_parameters: dict[str, str] = {}
    media_format: _MediaFormat = _SUPPORTED_FORMAT


class _Media(msgspec.Struct, omit_defaults=True):
    payload: bytes
    track: str = "inbound"


class _Mark(msgspec.Struct):
    name: str


class _Dtmf(msgspec.Struct):
    digit: str


class _Message(msgspec.Struct, rename="camel", omit_defaults=True):
    """Unknown events and fields are ignored, since Twilio may add new ones."""

    event: str
    stream_sid: str = ""
    start: StreamMetadata | None = None
    media: _Media | None = None
    mark: _Mark | None = None
    dtmf: _Dtmf | None = None


_decode_message = msgspec.json.Decoder(_Message).decode


async def receive_stream_metadata(socket: WebSocket) -> StreamMetadata:
    """Skip messages until `start` arrives, and return its payload.

    Raises:
        CloseConnectionError: The stream's media format is not supported.
    """
    metadata = None
    while metadata is None:
        metadata = _decode_message(await receive_frame(socket)).start
    if metadata.media_format != _SUPPORTED_FORMAT:
        raise CloseConnectionError("the stream must be mono 8 kHz µ-law")
    return metadata


class TwilioTransport(WebSocketTransport):
    """A transport to a phone, through Twilio.

    Args:
        socket: The accepted WebSocket.
        metadata: The payload of the stream's `start` message.
        auth_token: The token for Twilio's REST API. Without it, or without an account SID in `metadata`,
            `transfer` fails and `hang_up` only closes the stream.
        api_url: Overrides the base URL of the REST API.
    """

    def __init__(
        self,
        socket: WebSocket,
        metadata: StreamMetadata,
        *,
        auth_token: str | None = None,
        api_url: str | None = None,
    ) -> None:
        super().__init__(socket, PHONE_SAMPLE_RATE)
        self._stream_sid = metadata.stream_sid
        self.is_continuous = True  # a phone line carries audio during silence too
        self._codec = MuLawCodec()
        self._control: CallControl | None = None
        if auth_token and metadata.account_sid:
            self._control = CallControl(
                account_sid=metadata.account_sid,
                call_sid=metadata.call_sid,
                auth_token=auth_token,
                api_url=api_url,
            )

    async def transfer(self, to: str) -> None:
        """Transfer the phone call to `to`, a phone number or a SIP URI.

        Returns when Twilio has accepted the request, which is before the destination answers.

        Raises:
            ToolError: The transfer certainly failed. After any other exception, the result is unknown.
        """
        if self._control is None:
            raise ToolError("transfers are not set up on this line")
        if self._has_ended:
            raise ToolError("the call has ended")
        self.on_end_before_listen = None  # Twilio may stop the stream before it responds
        await self._control.transfer_call(to)
        self.end_connection()

    async def hang_up(self) -> None:
        """Complete the phone call through the REST API, and close the stream even if that fails.

        Closing the stream alone would only advance the phone call to its next TwiML verb.
        """
        control = self._control
        self._control = None
        self.on_end_before_listen = None
        try:
            if control and not self._has_ended:
                await control.complete_call()
        finally:
            self.end_connection()

    def _handle_frame(self, frame: Frame) -> None:
        message = _decode_message(frame)
        if message.media and message.media.track == "inbound":
            self._handle_audio(self._codec.decode(message.media.payload))
        elif message.mark:
            self._playhead.acknowledge_mark(message.mark.name)
        elif message.dtmf:
            self._handle_typed_input(KeyPressed(message.dtmf.digit))
        elif message.event == "stop":
            self.end_connection()

    def _encode_audio(self, pcm: bytes, mark_name: str) -> Iterable[Frame]:
        yield _encode_message(_Message("media", self._stream_sid, media=_Media(self._codec.encode(pcm))))
        yield _encode_message(_Message("mark", self._stream_sid, mark=_Mark(mark_name)))

    def _encode_clear(self) -> Frame:
        return _encode_message(_Message("clear", self._stream_sid))


def _encode_message(message: _Message) -> str:
    return msgspec.json.encode(message).decode()
