"""Size limits for tool results in requests and events. The history keeps every result whole."""

from collections.abc import Sequence

from msgspec.structs import replace

from cueline.messages.chat import ChatMessage

MAX_EVENT_RESULT_CHARS = 8000
_MIN_RESULT_CHARS = 1000
_MIN_SHARED_RESULT_CHARS = 200
_MARKER = "\n[Truncated: this result has {length} characters, and only its start is shown.]"


def get_result_limit(context_chars: int) -> int:
    """Return the maximum length of one tool result in a request with a history of `context_chars`."""
    return max(_MIN_RESULT_CHARS, context_chars // 4)


def truncate_result(result: str, max_chars: int) -> str:
    """Return at most `max_chars` characters, including a marker that reports the truncation."""
    if len(result) <= max_chars:
        return result
    marker = _MARKER.format(length=len(result))
    return result[: max_chars - len(marker)] + marker


def truncate_tool_messages(messages: Sequence[ChatMessage], max_chars: int) -> list[ChatMessage]:
    """Apply `truncate_result` to the content of each tool message."""
    return [
        replace(message, content=truncate_result(message.content, max_chars))
        if message.role == "tool" and len(message.content) > max_chars
        else message
        for message in messages
    ]


def get_shared_result_limit(lengths: Sequence[int], result_limit: int) -> int:
    """Return the highest limit at which results of these `lengths` total at most twice `result_limit`.

    It applies to the recent results that the context window cannot evict yet.
    """
    remaining_chars = 2 * result_limit
    for index, length in enumerate(sorted(lengths)):
        share = remaining_chars // (len(lengths) - index)
        if length > share:
            return min(result_limit, max(share, _MIN_SHARED_RESULT_CHARS))
        remaining_chars -= length
    return result_limit
