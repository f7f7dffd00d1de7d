"""LLM requests: chat messages, tool definitions and tool calls."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec

from cueline.messages.base import Value
from cueline.messages.tool_status import ToolStatus, escape_result, parse_status, unescape_result


class ToolCall(Value, frozen=True):
    """A tool call as the LLM generated it."""

    name: str
    """The name of the tool."""
    arguments: str = "{}"
    """JSON text, which may be malformed."""
    id: str = ""
    """Assigned by Cueline, which replaces any ID that the LLM supplies."""
    extra: str = ""
    """Opaque JSON text that the vendor requires back with the tool call, such as a thought signature."""

    def to_openai(self) -> dict[str, Any]:
        """Return the tool call in the format of OpenAI's Chat Completions API."""
        function = {"name": self.name, "arguments": self.arguments}
        tool_call: dict[str, Any] = {"id": self.id, "type": "function", "function": function}
        if self.extra:
            tool_call["extra_content"] = msgspec.json.decode(self.extra)
        return tool_call


class ToolSpec(Value, frozen=True):
    """The definition of a tool, as the LLM sees it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of the arguments."""


class ChatMessage(Value, frozen=True):
    """One message of the history or of an LLM request."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    """The text of the message. On a tool message, the tool's result."""
    calls: tuple[ToolCall, ...] = ()
    """On an assistant message, its tool calls."""
    call_id: str = ""
    """On a tool message, the ID of the tool call that it answers."""
    status: ToolStatus | None = None
    """On a tool message, how the tool call ended. If omitted, it is parsed from the prefix of `content`."""

    def __post_init__(self) -> None:
        if self.role == "tool" and self.status is None:
            msgspec.structs.force_setattr(self, "status", parse_status(self.content))

    @property
    def escaped_content(self) -> str:
        """`content` for a format with no status field, where a result must not read as another status."""
        return escape_result(self.content) if self.status == "done" else self.content

    def to_openai(self) -> dict[str, Any]:
        """Return the message in the format of OpenAI's Chat Completions API."""
        message: dict[str, Any] = {"role": self.role, "content": self.escaped_content}
        if self.calls:
            message["tool_calls"] = [tool_call.to_openai() for tool_call in self.calls]
        if self.role == "tool":
            message["tool_call_id"] = self.call_id
        return message

    @classmethod
    def from_openai(cls, message: Mapping[str, Any]) -> Self:
        """Convert a `message` in the format of OpenAI's Chat Completions API.

        Raises:
            msgspec.ValidationError: `message` has another format. The error names the invalid field.
        """
        parsed = msgspec.convert(message, _OpenAIMessage)
        tool_calls = tuple(tool_call.to_tool_call() for tool_call in parsed.tool_calls or ())
        content = parsed.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if parsed.role == "developer" else parsed.role
        tool_call_id = parsed.tool_call_id or ""
        if role == "tool":
            result = unescape_result(text)
            return cls(role, result, calls=tool_calls, call_id=tool_call_id, status=parse_status(text))
        return cls(role, text, calls=tool_calls, call_id=tool_call_id)


class Request(Value, frozen=True):
    """One request to the LLM."""

    messages: tuple[ChatMessage, ...]
    """System messages come first. One more may come last, with instructions for this reply only."""
    tools: tuple[ToolSpec, ...] = ()
    """The tools of the active agent."""
    may_call: bool = True
    """If false, the LLM must answer in text. `tools` is still set, so that a cached prefix stays valid."""


class _OpenAIFunction(Value, frozen=True):
    name: str
    arguments: str = "{}"


class _OpenAIToolCall(Value, frozen=True):
    id: str
    function: _OpenAIFunction
    extra_content: Any = None

    def to_tool_call(self) -> ToolCall:
        """Return the tool call, with `extra_content` encoded as JSON text."""
        extra = "" if self.extra_content is None else msgspec.json.encode(self.extra_content).decode()
        return ToolCall(self.function.name, self.function.arguments, self.id, extra)


class _OpenAIContentPart(Value, frozen=True):
    type: Literal["text"]
    text: str


class _OpenAIMessage(Value, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_OpenAIContentPart] | None = None
    tool_calls: list[_OpenAIToolCall] | None = None
    tool_call_id: str | None = None
