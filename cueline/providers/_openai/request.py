"""Builds the body of a chat completion request in a server's dialect. No I/O."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from cueline.messages.chat import ChatMessage, Request, ToolCall, ToolSpec
from cueline.providers._openai.alternation import enforce_alternation
from cueline.providers._openai.tool_calls import is_json_object
from cueline.providers.vendors import Dialect

# Google's documented placeholder for a tool call that Gemini did not generate.
_PLACEHOLDER_SIGNATURE = {"thought_signature": "skip_thought_signature_validator"}
_MAX_TOOL_NAME_LENGTH = 64


def infer_dialect(model: str) -> Dialect:
    """Return the dialect for `model` behind a gateway, whose URL does not identify the vendor."""
    if "gemini" in model.lower():
        return "gemini"
    if "claude" in model.lower():
        return "strict"
    return "openai"


def build_chat_body(request: Request, dialect: Dialect, body_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON body for `request`. `body_fields` holds the other top-level keys, such as `model`."""
    messages = [
        replace(message, calls=tuple(map(_sanitize_tool_call, message.calls))) for message in request.messages
    ]
    tools = request.tools
    if dialect != "openai":
        tools = tools or _declare_history_tools(messages)
        messages = enforce_alternation(messages)
    body = {**body_fields, "messages": [_serialize_message(message, dialect) for message in messages]}
    if tools:
        body["tools"] = [{"type": "function", "function": _serialize_tool(tool, dialect)} for tool in tools]
        if not (request.may_call and request.tools):
            body["tool_choice"] = "none"
    else:
        # OpenAI rejects these fields in a request without tools.
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)
    return body


def _sanitize_tool_call(tool_call: ToolCall) -> ToolCall:
    """One malformed tool call in the history would make the server reject every later request."""
    name = re.sub(r"[^\w-]|^$", "_", tool_call.name, flags=re.ASCII)[:_MAX_TOOL_NAME_LENGTH]
    arguments = tool_call.arguments if is_json_object(tool_call.arguments) else "{}"
    return replace(tool_call, name=name, arguments=arguments)


def _declare_history_tools(messages: Sequence[ChatMessage]) -> tuple[ToolSpec, ...]:
    """A server may reject a history that contains tool calls if the request declares no tools."""
    names = dict.fromkeys(tool_call.name for message in messages for tool_call in message.calls)
    return tuple(ToolSpec(name, "No longer available.", {"type": "object"}) for name in names)


def _serialize_message(message: ChatMessage, dialect: Dialect) -> dict[str, Any]:
    payload = message.to_openai()
    if dialect != "openai" and not message.content:
        del payload["content"]
    for index, tool_call in enumerate(payload.get("tool_calls", ())):
        # `extra_content` is sent only to Gemini, and only its `google` entry.
        extra_content = tool_call.pop("extra_content", None)
        if dialect == "gemini":
            google_content = extra_content.get("google") if isinstance(extra_content, dict) else None
            if google_content or index == 0:  # The first tool call of a batch must have a signature.
                tool_call["extra_content"] = {"google": google_content or _PLACEHOLDER_SIGNATURE}
    return payload


def _serialize_tool(tool: ToolSpec, dialect: Dialect) -> dict[str, Any]:
    function: dict[str, Any] = msgspec.to_builtins(tool)
    if dialect == "gemini":
        # Gemini supports neither an object without properties nor a boolean `additionalProperties`.
        parameters = function.pop("parameters")
        if parameters.get("properties"):
            function["parameters"] = _remove_additional_properties_flags(parameters)
    return function


def _remove_additional_properties_flags(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return [_remove_additional_properties_flags(subschema) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _remove_additional_properties_flags(value)
        for key, value in schema.items()
        if not (key == "additionalProperties" and isinstance(value, bool))
    }
