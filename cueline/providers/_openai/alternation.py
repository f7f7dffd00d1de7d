"""Rewrites a conversation for models that accept one system message and then alternating roles. No I/O."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from cueline.actors.replies.chat_context import CONTINUE_INSTRUCTION
from cueline.messages.chat import ChatMessage

_SESSION_START_NOTE = "The call has begun."
_BRACKETS_TO_PARENTHESES = str.maketrans("[]［］", "()()")
_EMPTY_TOOL_RESULT = "(no output)"


def enforce_alternation(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Return `messages` with no empty message, and with no repeated role other than `tool`.

    The first turn is the user's, and the last turn is not the assistant's.
    """
    normalized = _normalize_tool_batches(messages)
    nonempty_messages = [message for message in normalized if message.content.strip() or message.calls]
    instruction_count = _count_instructions(nonempty_messages)
    turns = [_convert_to_turn(message) for message in nonempty_messages[instruction_count:]]
    if not turns or turns[0].role != "user":
        turns.insert(0, _create_system_note(_SESSION_START_NOTE))
    if turns[-1].role == "assistant":
        turns.append(_create_system_note(CONTINUE_INSTRUCTION))
    return _merge_repeated_roles([*nonempty_messages[:instruction_count], *turns])


def _count_instructions(messages: Sequence[ChatMessage]) -> int:
    """Return how many leading system messages keep the `system` role."""
    system_count = len(list(itertools.takewhile(lambda message: message.role == "system", messages)))
    if system_count > 1 and system_count == len(messages):
        # There is no turn yet, so the last system message is the instruction for this reply.
        return system_count - 1
    return system_count


def _convert_to_turn(message: ChatMessage) -> ChatMessage:
    if message.role == "system":
        # A server would move it to the top, away from the reply that it applies to.
        return _create_system_note(message.content)
    if message.role == "user":
        # Square brackets mark a system note, so typed user input must not contain them.
        return replace(message, content=message.content.translate(_BRACKETS_TO_PARENTHESES))
    return message


def _create_system_note(text: str) -> ChatMessage:
    return ChatMessage("user", f"[A note from the system, which the caller did not say: {text}]")


def _normalize_tool_batches(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Assign new tool call ids, and emit one result for each tool call, in the same order.

    Gemini may pair results with tool calls by position. Anthropic requires unique, alphanumeric ids.
    """
    id_generator = (f"call{number:05}" for number in itertools.count(1))
    for index, message in enumerate(messages):
        if message.role == "tool":
            continue
        results = messages[index + 1 : index + 1 + len(message.calls)]
        results_by_id = {result.call_id: result for result in results if result.content.strip()}
        new_tool_calls = tuple(replace(tool_call, id=next(id_generator)) for tool_call in message.calls)
        yield replace(message, content=message.content.strip(), calls=new_tool_calls)
        for old_tool_call, new_tool_call in zip(message.calls, new_tool_calls, strict=True):
            result = results_by_id.get(old_tool_call.id) or ChatMessage("tool", _EMPTY_TOOL_RESULT)
            yield replace(result, call_id=new_tool_call.id)


def _merge_repeated_roles(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    merged_messages: list[ChatMessage] = []
    for message in messages:
        if merged_messages and message.role != "tool" and message.role == merged_messages[-1].role:
            previous_message = merged_messages.pop()
            message = replace(message, content=f"{previous_message.content}\n\n{message.content}".strip())
        merged_messages.append(message)
    return merged_messages
