"""Tool calls that the scripted model derives from its request."""

import itertools
import re
from collections.abc import Sequence

import msgspec

from cueline.messages.chat import ChatMessage, ToolCall
from cueline.tools.definition import AGAIN_PARAMETER


def find_quote(pattern: str, messages: Sequence[ChatMessage]) -> str | None:
    """Return the last match of `pattern` in the caller's messages, in lower case."""
    for message in reversed(messages):
        if message.role != "user":
            continue
        matches = list(re.finditer(pattern, message.content, re.IGNORECASE))
        if matches:
            return matches[-1][0].lower()
    return None


def insert_quote(tool_call: ToolCall, value: str) -> ToolCall:
    """Return `tool_call` with each `{quote}` in its arguments replaced by `value`, escaped for JSON."""
    escaped_value = msgspec.json.encode(value).decode()[1:-1]
    return ToolCall(tool_call.name, tool_call.arguments.replace("{quote}", escaped_value))


def get_messages_since_user(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Return the messages that follow the last user message, newest first."""
    return list(itertools.takewhile(lambda message: message.role != "user", reversed(messages)))


def find_rejected_duplicates(messages: Sequence[ChatMessage]) -> list[ToolCall]:
    """Return the tool calls of the latest batch since the caller spoke whose refusal asks for `again`."""
    recent_messages = get_messages_since_user(messages)
    refused_ids = {
        message.call_id
        for message in recent_messages
        if message.status == "not_run" and f'"{AGAIN_PARAMETER}"' in message.content
    }
    latest_batch = next((message.calls for message in recent_messages if message.calls), ())
    return [tool_call for tool_call in latest_batch if tool_call.id in refused_ids]


def build_retries(messages: Sequence[ChatMessage]) -> list[ToolCall]:
    """Return each refused duplicate with `again` set."""
    retries = []
    for tool_call in find_rejected_duplicates(messages):
        try:
            arguments = msgspec.json.decode(tool_call.arguments or "{}", type=dict[str, object])
        except msgspec.DecodeError:
            continue
        retries.append(
            ToolCall(tool_call.name, msgspec.json.encode(arguments | {AGAIN_PARAMETER: True}).decode())
        )
    return retries
