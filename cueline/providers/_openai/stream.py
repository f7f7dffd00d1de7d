"""Parses the events of one streamed chat completion. No I/O."""

import json
from typing import Any

import msgspec

from cueline.messages.chat import ToolCall
from cueline.providers._openai.tool_calls import ToolCallAssembler, ToolCallDelta, is_json_object
from cueline.providers.openai_errors import ServiceError, parse_error_message

# Matched as prefixes, because Gemini appends the cause: "function_call_filter: MALFORMED_FUNCTION_CALL".
_ABORT_REASONS = ("content_filter", "function_call_filter", "error", "abort")


class _Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    error: Any = None


_CHUNK_DECODER = msgspec.json.Decoder(_Chunk)


def _decode_chunk(data: str) -> _Chunk:
    try:
        return _CHUNK_DECODER.decode(data)
    except msgspec.DecodeError as error:
        # msgspec rejects half of a surrogate pair, whose other half may be in the next chunk.
        try:
            return msgspec.convert(json.loads(data), _Chunk)
        except ValueError, RecursionError:
            raise error from None


class CompletionParser:
    """Extracts the text of each event, and accumulates the tool calls and the finish reason."""

    def __init__(self) -> None:
        self._finish_reason = ""
        self._has_text = False
        self._assembler = ToolCallAssembler()

    @property
    def has_finish_reason(self) -> bool:
        """Whether the server has sent a finish reason, and no text or tool call after it."""
        return bool(self._finish_reason)

    def parse_event(self, data: str) -> str:
        """Return the text in the event's `data`, or "" for any other progress.

        Raises:
            ServiceError: The event is malformed, or reports an error.
        """
        try:
            chunk = _decode_chunk(data)
        except msgspec.DecodeError as error:
            raise ServiceError(f"sent an event that is not a chat completion: {error}") from None
        if chunk.error:
            raise ServiceError(f"sent an error event: {parse_error_message(data)}")
        if not chunk.choices:
            return ""
        choice = chunk.choices[0]
        delta = choice.delta or _Delta()
        for tool_call_delta in delta.tool_calls or ():
            self._assembler.add_delta(tool_call_delta)
        if delta.content:
            self._has_text = True
        # New output invalidates an earlier finish reason.
        if delta.content or delta.tool_calls or not self._finish_reason:
            self._finish_reason = choice.finish_reason or ""
        return delta.content or ""

    def finish(self, *, has_done_event: bool) -> list[ToolCall]:
        """Return the tool calls after the last event. `has_done_event` is whether that was `[DONE]`.

        Raises:
            ServiceError: The response is incomplete, or a tool call has no name.
        """
        tool_calls = self._assembler.get_tool_calls()
        if not self.has_finish_reason:
            # A gateway may send `[DONE]` although its upstream connection failed.
            has_complete_arguments = all(is_json_object(tool_call.arguments) for tool_call in tool_calls)
            if not (has_done_event and has_complete_arguments):
                raise ServiceError("closed the stream before the response was complete")
        # Truncated text can still be spoken, but a truncated tool call cannot run.
        if self._finish_reason == "length" and (tool_calls or not self._has_text):
            raise ServiceError("reached the token limit before the response was complete")
        if self._finish_reason.startswith(_ABORT_REASONS):
            raise ServiceError(f"aborted the response with finish_reason {self._finish_reason!r}")
        if not all(tool_call.name for tool_call in tool_calls):
            raise ServiceError("sent a tool call with no name")
        return tool_calls
