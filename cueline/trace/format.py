"""The trace file format. It is JSON lines: a header, then `[time, source, message]` for each message."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from cueline.messages.audio import Speech
from cueline.messages.base import Message
from cueline.messages.migration import Fields, migrate_struct
from cueline.messages.session import Closed

FORMAT_VERSION = 2
"""The version of the traces that are written. Version 1 is read through `cueline.messages.migration`."""
FIRST_MESSAGE_LINE_NUMBER = 2
_HEADER_PREFIX = b'{"format":"cueline-trace"'
_MAX_HEADER_BYTES = 2**16

# The source of a line is one of these constants, `EXTERNAL_SOURCE`, or the class name of an actor.
READING_SOURCE = "reading"
"""A value that an actor read from a dependency in the middle of a handler."""
TRANSPORT_SOURCE = "transport"
"""Audio that an actor sent to the transport, or cleared."""
TOOLS_SOURCE = "tools"
"""A tool task that an actor started or cancelled."""
SESSION_SOURCE = "session"
"""An annotation for readers of the trace, which no actor sent or received."""


class TraceError(Exception):
    """A trace cannot be written, read or rendered. The message is one line with the path and the cause."""


class _HeaderPrefix(msgspec.Struct, frozen=True):
    format: Literal["cueline-trace"]
    version: int


class Header(_HeaderPrefix, frozen=True):
    """The first line of a trace."""

    call_id: str
    began_at: str
    """The start time in ISO 8601. Every other time in the trace is in milliseconds from it."""
    has_audio: bool
    has_turn_model: bool
    message_types: tuple[str, ...]
    """The message classes that existed when the trace was written. A replay ignores newer ones."""


class AudioSent(Message, frozen=True):
    """Audio was sent to the transport."""

    speech: Speech


class AudioCleared(Message, frozen=True):
    """The transport was told to discard its unplayed audio."""


class ToolTaskStarted(Message, frozen=True):
    """The task that runs a tool's function was started."""

    execution_id: int
    checksum: int
    """The CRC-32 of the seed from which the idempotency key is derived."""


class ToolTaskCancelled(Message, frozen=True):
    """The task that runs a tool's function was cancelled."""

    execution_id: int


class UnplayedAudioMeasured(Message, frozen=True):
    """The transport reported how much audio it has yet to play."""

    duration_ms: float


class CallerAudio(Message, frozen=True):
    """A frame of the caller's audio. It is recorded only with `Trace(audio=True)`."""

    pcm: bytes


class Crashed(Message, frozen=True):
    """An actor or one of its tasks raised an exception."""

    culprit: str
    """The name of that actor or task."""
    error: str


class TraceLine(NamedTuple):
    """One message in a trace. The field names are also keys in the output of `cueline replay --json`."""

    at: int
    """Milliseconds from the start of the session."""
    source: str
    message: dict[str, Any]
    """The message's fields, and its class name under `type`. Plain data opens whatever has changed since."""


@dataclass(frozen=True)
class Recording:
    """The content of a trace file."""

    path: Path
    header: Header
    lines: list[TraceLine]
    """Every line after the header, with the class and field names of the format `header.version`."""

    @property
    def is_truncated(self) -> bool:
        """Whether the trace ends before the session closed."""
        return not self.lines or self.lines[-1].message["type"] != Closed.__name__


def get_message_types() -> dict[str, type[Message]]:
    """Return each of Cueline's imported message classes by name."""
    return {
        message_type.__name__: message_type
        for message_type in Message.__subclasses__()
        if message_type.__module__.startswith("cueline.")
    }


def read_trace(path: str | os.PathLike[str]) -> Recording:
    """Read the trace at `path` as plain data, exactly as it was stored. A truncated last line is omitted.

    Raises `TraceError` if the file is unreadable, is not a trace, has a newer format version, or has a
    damaged line before its last.
    """
    path = Path(path)
    try:
        with path.open("rb") as file:
            header = _decode_header(path, file.readline(_MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8))
            encoded_lines = file.read().rstrip(b"\0 \r\n").splitlines()
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}") from None
    return Recording(path, header, _decode_lines(path, encoded_lines))


def _decode_header(path: Path, encoded_header: bytes) -> Header:
    is_complete = encoded_header.endswith((b"}", b"\n"))
    if not is_complete and _HEADER_PREFIX.startswith(encoded_header[: len(_HEADER_PREFIX)]):
        raise TraceError(f"{path}: the file ends within its first line, so it contains no messages")
    try:
        version = msgspec.json.decode(encoded_header, type=_HeaderPrefix).version
        if version > FORMAT_VERSION:
            raise TraceError(
                f"{path}: it has format {version}, and this Cueline reads up to {FORMAT_VERSION}; upgrade it"
            )
        fields = msgspec.json.decode(encoded_header, type=Fields)
        if version < FORMAT_VERSION:
            fields = migrate_struct("Header", fields)
        return msgspec.convert(fields, Header)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        raise TraceError(f"{path}: the file is not a Cueline trace") from None


def _decode_lines(path: Path, encoded_lines: Sequence[bytes]) -> list[TraceLine]:
    decoder = msgspec.json.Decoder(TraceLine)
    last_line_number = FIRST_MESSAGE_LINE_NUMBER + len(encoded_lines) - 1
    lines = []
    for line_number, encoded_line in enumerate(encoded_lines, FIRST_MESSAGE_LINE_NUMBER):
        try:
            line = decoder.decode(encoded_line)
            msgspec.convert(line.message.get("type"), str)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if line_number < last_line_number:
                raise TraceError(f"{path}: line {line_number} is damaged: {error}") from None
        else:
            lines.append(line)
    return lines
