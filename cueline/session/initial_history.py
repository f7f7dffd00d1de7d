"""Validates the history that a session starts with, so that every request is well formed."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from cueline.messages.chat import ChatMessage


def validate_history(history: Iterable[ChatMessage | Mapping[str, Any]]) -> tuple[ChatMessage, ...]:
    """Return `history` as `ChatMessage`s. Raises `ValueError` unless each result follows its tool call."""
    messages = []
    unanswered_ids: set[str] = set()
    for index, entry in enumerate(history):
        try:
            message = entry if isinstance(entry, ChatMessage) else ChatMessage.from_openai(entry)
        except msgspec.ValidationError as error:
            raise ValueError(f"history[{index}] is not a chat message: {error}") from None
        if message.role == "tool":
            if message.call_id not in unanswered_ids:
                raise ValueError(
                    f"history[{index}] is the output of {message.call_id!r}, which follows no such call"
                )
            unanswered_ids.remove(message.call_id)
        elif unanswered_ids:
            break
        else:
            unanswered_ids = {tool_call.id for tool_call in message.calls}
        messages.append(message)
    if unanswered_ids:
        raise ValueError(f"history holds the call {min(unanswered_ids)!r} without its output right after it")
    return tuple(messages)
