"""Assembles tool calls from streamed deltas, however a server indexes and splits them. No I/O."""

from contextlib import suppress
from typing import Any

import msgspec

from cueline.messages.chat import ToolCall
from cueline.runtime.serialization import replace_lone_surrogates


class _FunctionDelta(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class ToolCallDelta(msgspec.Struct):
    """One element of `tool_calls` in a chat completion chunk."""

    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None
    extra_content: dict[str, Any] | None = None


class _PartialToolCall(msgspec.Struct):
    """One normalized delta, or several that have been merged."""

    index: int | None
    id: str
    name: str
    arguments: str
    extra: str


class ToolCallAssembler:
    """Accumulates the tool calls of one response."""

    def __init__(self) -> None:
        self._tool_calls: list[_PartialToolCall] = []

    def add_delta(self, delta: ToolCallDelta) -> None:
        """Merge `delta` into the tool call that it continues, or start a new tool call."""
        function = delta.function or _FunctionDelta()
        fragment = _PartialToolCall(
            index=delta.index,
            id=delta.id or "",
            name=function.name or "",
            arguments=_encode_json_field(function.arguments),
            extra=_encode_json_field(delta.extra_content),
        )
        tool_call = self._find_latest_match(fragment)
        if tool_call is not None and not _starts_new_tool_call(fragment, tool_call):
            _merge_fragment(fragment, tool_call)
        elif fragment.name or fragment.id or fragment.arguments:
            self._tool_calls.append(fragment)

    def get_tool_calls(self) -> list[ToolCall]:
        """Return the tool calls so far, without the server's ids."""
        return [
            ToolCall(tool_call.name, _normalize_arguments(tool_call.arguments), extra=tool_call.extra)
            for tool_call in self._tool_calls
        ]

    def _find_latest_match(self, fragment: _PartialToolCall) -> _PartialToolCall | None:
        """Indexes are only labels: they may start at any value, have gaps, be shared or be omitted."""
        candidates = [
            tool_call for tool_call in reversed(self._tool_calls) if fragment.index in (None, tool_call.index)
        ]
        for tool_call in candidates:
            if fragment.id and tool_call.id == fragment.id:
                return tool_call
        return candidates[0] if candidates else None


def is_json_object(text: str) -> bool:
    """Return whether `text` is one complete JSON object. Lone surrogates are tolerated."""
    try:
        msgspec.json.decode(replace_lone_surrogates(text), type=dict)
    except msgspec.DecodeError:
        return False
    return True


def _starts_new_tool_call(fragment: _PartialToolCall, tool_call: _PartialToolCall) -> bool:
    if not (fragment.name and tool_call.name):
        return False
    if fragment.name != tool_call.name:
        return True
    if fragment.id and tool_call.id:
        if fragment.id != tool_call.id:
            return True
        if _replaces_arguments(fragment, tool_call):
            return False
    return _starts_second_object(fragment, tool_call)


def _merge_fragment(fragment: _PartialToolCall, tool_call: _PartialToolCall) -> None:
    tool_call.id = tool_call.id or fragment.id
    tool_call.name = tool_call.name or fragment.name
    tool_call.extra = tool_call.extra or fragment.extra
    if _replaces_arguments(fragment, tool_call):
        tool_call.arguments = fragment.arguments
    else:
        tool_call.arguments += fragment.arguments


def _replaces_arguments(fragment: _PartialToolCall, tool_call: _PartialToolCall) -> bool:
    """Return whether the earlier arguments were a placeholder, or `fragment` repeats them in full."""
    return tool_call.arguments in ("{}", fragment.arguments) and _starts_second_object(fragment, tool_call)


def _starts_second_object(fragment: _PartialToolCall, tool_call: _PartialToolCall) -> bool:
    return fragment.arguments.lstrip().startswith("{") and is_json_object(tool_call.arguments)


def _encode_json_field(value: str | dict[str, Any] | None) -> str:
    if isinstance(value, dict):
        return msgspec.json.encode(value).decode()
    return value or ""


def _normalize_arguments(arguments: str) -> str:
    """Some servers encode the JSON text twice, and some send `null` for no arguments."""
    arguments = replace_lone_surrogates(arguments)
    with suppress(msgspec.DecodeError):
        arguments = msgspec.json.decode(arguments, type=str)
    arguments = arguments.strip()
    return "{}" if arguments in ("", "null") else arguments
