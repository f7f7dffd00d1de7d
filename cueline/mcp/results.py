"""Formats the result of an MCP tool as text for the model."""

from contextlib import suppress

import msgspec
from mcp import types


def format_result(result: types.CallToolResult, *, max_chars: int | None) -> str:
    """Return the blocks and structured content of `result`, truncated with a notice at `max_chars`."""
    block_texts = [_format_block(block) for block in result.content]
    if result.structured_content is not None:
        block_texts = _merge_structured_content(block_texts, result.structured_content)
    text = "\n".join(block_texts)
    if max_chars is None or len(text) <= max_chars:
        return text
    return f"{text[:max_chars]}\n[Cut off: {len(text) - max_chars} more characters are not shown.]"


def _merge_structured_content(block_texts: list[str], structured_content: object) -> list[str]:
    value = structured_content
    if isinstance(value, dict) and value.keys() == {
        "result"
    }:  # The SDK wraps any non-object value like this.
        value = value["result"]
    # For older clients, servers repeat the value as text, in one block or in one block per list item.
    known_values = [structured_content, value]
    if isinstance(value, list):
        known_values += value
    merged_texts = [text for text in block_texts if not _is_duplicate(text, known_values)]
    if value is not None:
        merged_texts.append(value if isinstance(value, str) else msgspec.json.encode(value).decode())
    return merged_texts


def _format_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource():
            return f"[A file that cannot be shown: {block.resource.uri}]"
        case types.ResourceLink():
            return f"[A link to {block.name}: {block.uri}]"
        case _:
            return f"[Content that cannot be shown: {block.mime_type}]"


def _is_duplicate(text: str, known_values: list[object]) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        return text in known_values or msgspec.json.decode(text) in known_values
    return False
