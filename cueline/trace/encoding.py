"""Converts between messages and the plain data in a trace, which stores large values as summaries."""

import zlib
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from cueline.messages.audio import Speech, Word
from cueline.messages.base import Message, Value
from cueline.messages.chat import ChatMessage, Request
from cueline.messages.migration import migrate_message, migrate_source, migrate_type_name
from cueline.messages.replies import LlmRequestSent
from cueline.messages.speech import AudioSynthesized, PlayAudio, Say
from cueline.messages.tools import ToolCallValidation, ToolSpeechRequested
from cueline.runtime.serialization import encode_json
from cueline.trace.format import (
    FIRST_MESSAGE_LINE_NUMBER,
    FORMAT_VERSION,
    AudioSent,
    Recording,
    TraceError,
    TraceLine,
)

_AUDIO_MESSAGE_TYPES = (AudioSent, PlayAudio, Say, AudioSynthesized, ToolSpeechRequested)
_MAX_AUDIO_BYTES = 2**30


class AudioSummary(Value, frozen=True, omit_defaults=True):
    """What a trace stores in place of a `Speech`."""

    byte_count: Annotated[int, msgspec.Meta(ge=0)]
    sample_rate: Annotated[int, msgspec.Meta(gt=0)]
    words: tuple[Word, ...]
    pcm: bytes | None = None
    """Stored only for audio that was sent to the transport, and only with `Trace(audio=True)`."""


class RequestSummary(Value, frozen=True):
    """What a trace stores in place of a `Request`, most of which repeats the previous request."""

    last_messages: tuple[ChatMessage, ...]
    """The last message of the request, if it has any."""
    message_count: int
    may_call: bool
    checksum: int | None = None
    """The CRC-32 of the whole request. None in a version 1 trace."""


class SummarizedRequestMessage(LlmRequestSent, frozen=True, tag=LlmRequestSent.__name__):
    """The type with which to decode a stored `LlmRequestSent`."""

    request: RequestSummary  # type: ignore[assignment]


class NumberedLine(NamedTuple):
    """A trace line, with its 1-based number in the file."""

    number: int
    line: TraceLine


def summarize_message(message: Message, *, include_audio: bool = False) -> object:
    """Return `message` as a trace stores it: with summaries of audio and requests, and no tool arguments."""
    if isinstance(message, ToolCallValidation):
        return replace(message, arguments=None)
    if not isinstance(message, (*_AUDIO_MESSAGE_TYPES, LlmRequestSent)):
        return message
    include_pcm = include_audio and isinstance(message, AudioSent)
    changes: dict[str, Any] = {
        name: _summarize_value(value, include_pcm) for name, value in asdict(message).items()
    }
    return replace(message, **changes)


def decode_message[T: Message](fields: dict[str, Any], message_type: type[T]) -> T:
    """Return the message that `fields` stores. Raises `msgspec.ValidationError` if they do not match.

    Audio becomes silence of the same length, since no actor reads the samples.
    """
    if issubclass(message_type, _AUDIO_MESSAGE_TYPES):
        fields = _expand_audio_summaries(fields)
    return msgspec.convert(fields, message_type)


def iter_migrated_lines(recording: Recording) -> Iterator[NumberedLine]:
    """Yield the lines of `recording` in the current format, except those whose message class was removed."""
    for number, line in enumerate(recording.lines, FIRST_MESSAGE_LINE_NUMBER):
        if recording.header.version == FORMAT_VERSION:
            yield NumberedLine(number, line)
            continue
        try:
            fields = migrate_message(line.message)
        except (msgspec.ValidationError, RecursionError) as error:
            raise TraceError(f"{recording.path}: line {number} is damaged: {error}") from None
        if fields is not None:
            yield NumberedLine(number, TraceLine(line.at, migrate_source(line.source), fields))


def get_recorded_type_names(recording: Recording) -> frozenset[str]:
    """Return the current names of the message classes that existed when `recording` was written."""
    type_names = recording.header.message_types
    if recording.header.version == FORMAT_VERSION:
        return frozenset(type_names)
    return frozenset(filter(None, map(migrate_type_name, type_names)))


def _summarize_value(value: object, include_pcm: bool) -> object:
    match value:
        case Speech():
            pcm = value.pcm if include_pcm else None
            return AudioSummary(len(value.pcm), value.sample_rate, value.words, pcm)
        case Request():
            return RequestSummary(
                last_messages=value.messages[-1:],
                message_count=len(value.messages),
                may_call=value.may_call,
                checksum=zlib.crc32(encode_json(value)),
            )
        case Say():
            return summarize_message(value)
        case _:
            return value


def _expand_audio_summaries(value: Any) -> Any:
    """In the messages that carry audio, the only untagged struct is the `AudioSummary`."""
    if not isinstance(value, dict):
        return value
    if "type" in value:
        return {name: _expand_audio_summaries(item) for name, item in value.items()}
    summary = msgspec.convert(value, AudioSummary)
    silence = bytes(min(summary.byte_count, _MAX_AUDIO_BYTES))
    return Speech(silence, summary.sample_rate, summary.words)
