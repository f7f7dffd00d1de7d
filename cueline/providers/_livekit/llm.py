"""Adapts a LiveKit LLM plugin to the `LLM` protocol."""

import base64
import hashlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any, cast

import msgspec

from cueline.extras import require_extra
from cueline.messages.chat import Request, ToolCall, ToolSpec
from cueline.providers._livekit.detection import inherits_from_module
from cueline.providers._livekit.invocation import NO_RETRIES, run_in_http_context, wrap_plugin_errors

with require_extra("livekit"):
    from livekit.agents import NOT_GIVEN, llm

_SIGNATURE_DIGEST_LENGTH = 16


class LiveKitLLM:
    """An LLM that sends each request to `plugin`. The plugin's errors are raised as `PluginError`."""

    def __init__(self, plugin: llm.LLM[Any]) -> None:
        self.plugin = plugin
        self._is_google_plugin = inherits_from_module(plugin, "livekit.plugins.google.llm")

    async def load(self) -> None:
        """Prewarm the plugin's connection."""
        with wrap_plugin_errors(self.plugin):
            await run_in_http_context(self.plugin.prewarm)

    async def generate(self, request: Request) -> AsyncGenerator[str | ToolCall]:
        """Yield the text deltas and tool calls for `request`. An empty string reports progress."""
        with wrap_plugin_errors(self.plugin):
            stream = await run_in_http_context(lambda: self._open_stream(request))
            async with stream:
                async for chunk in stream:
                    if chunk.delta:
                        yield chunk.delta.content or ""
                        for tool_call in chunk.delta.tool_calls:
                            yield self._decode_tool_call(tool_call)

    def _open_stream(self, request: Request) -> llm.LLMStream:
        return self.plugin.chat(
            chat_ctx=llm.ChatContext(list(self._encode_messages(request))),
            tools=[_declare_tool(spec) for spec in request.tools],
            tool_choice="none" if request.tools and not request.may_call else NOT_GIVEN,
            conn_options=NO_RETRIES,
        )

    def _encode_messages(self, request: Request) -> Iterator[llm.ChatItem]:
        function_calls_by_id: dict[str, llm.FunctionCall] = {}
        for message in request.messages:
            if message.role == "tool":
                function_call = function_calls_by_id[message.call_id]
                yield llm.FunctionCallOutput(
                    call_id=function_call.call_id,
                    name=function_call.name,
                    output=message.escaped_content,
                    is_error=False,
                )
                continue
            text_message = llm.ChatMessage(role=message.role, content=[message.content])
            if message.content:
                yield text_message
            for tool_call in message.calls:
                function_call = self._encode_tool_call(tool_call, group_id=text_message.id)
                function_calls_by_id[tool_call.id] = function_call
                yield function_call

    @property
    def _google_signatures(self) -> dict[str, bytes]:
        """Google's plugin stores thought signatures privately, by tool call ids that Cueline replaces."""
        signatures: dict[str, bytes] = cast(Any, self.plugin)._thought_signatures
        return signatures

    def _decode_tool_call(self, tool_call: llm.FunctionToolCall) -> ToolCall:
        extra = dict(tool_call.extra or {})
        if self._is_google_plugin:
            signature = self._google_signatures.pop(tool_call.call_id, None)
            if signature:
                extra["google"] = {"thought_signature": base64.b64encode(signature).decode()}
        encoded_extra = msgspec.json.encode(extra).decode() if extra else ""
        return ToolCall(tool_call.name, tool_call.arguments.strip() or "{}", extra=encoded_extra)

    def _encode_tool_call(self, tool_call: ToolCall, *, group_id: str) -> llm.FunctionCall:
        extra = _parse_json_object(tool_call.extra) or {}
        tool_call_id = tool_call.id
        if self._is_google_plugin:
            encoded_signature = extra.get("google", {}).get("thought_signature")
            if encoded_signature:
                signature = base64.b64decode(encoded_signature)
                # Other sessions share the plugin and use the same tool call ids.
                tool_call_id += "_" + hashlib.sha256(signature).hexdigest()[:_SIGNATURE_DIGEST_LENGTH]
                self._google_signatures[tool_call_id] = signature
        # Malformed arguments in the history would make the server reject every later request.
        arguments = "{}" if _parse_json_object(tool_call.arguments) is None else tool_call.arguments
        return llm.FunctionCall(
            call_id=tool_call_id, name=tool_call.name, arguments=arguments, extra=extra, group_id=group_id
        )


def _parse_json_object(text: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError:
        return None


def _declare_tool(spec: ToolSpec) -> llm.Tool:
    # `to_builtins` copies the schema, which some plugins modify for their vendor.
    return llm.function_tool(_reject_execution, raw_schema=msgspec.to_builtins(spec))


async def _reject_execution(raw_arguments: dict[str, object]) -> None:
    raise RuntimeError("a plugin must not run a Cueline tool, because the ledger must record every tool call")
