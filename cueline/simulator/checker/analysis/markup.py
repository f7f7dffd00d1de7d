"""Separates the LLM's output into speakable text and markup (docs/speech.md)."""

import re
from collections.abc import Callable

from cueline.simulator.checker.record import ObservedRequest

_REASONING_PATTERN = re.compile(
    r"<(think|thinking|thought|reasoning|reflection|analysis|scratchpad)>.*?(?:</\1>|\Z)"
    r"|\[THINK\].*?(?:\[/THINK\]|\Z)"
    r"|<\|channel\|>analysis.*?(?:<\|end\|>|\Z)"
    r"|<\|(?:start|channel)\|>\w*",
    re.DOTALL | re.IGNORECASE,
)
_TOOL_CALL_REGEX = (
    r"<(tool_call|function_calls|function|invoke)\b.*?(?:</\1>|\Z)"
    r"|(?:\[TOOL_CALLS\]|<\|python_tag\|>|```tool_code).*"
    r"|(?:```\w*\s*)?(?:\[\s*)?\{\s*\"(?:name|type|tool|function)\"\s*:(?:.*\}|.*)"
)
_LINK_TARGET_PATTERN = re.compile(r"(?<=\])\([^()\s]*\)")
_TAG_PATTERN = re.compile(r"<[/|]?[^\W\d][^<>]*(?:>|\Z)|\[[^\W\d][^\[\]]*(?:\](?!\()|\Z)")


def find_tags(text: str) -> list[str]:
    """Return the tags in angle or square brackets in `text`."""
    return _TAG_PATTERN.findall(text)


def has_tool_call_text(attempt: ObservedRequest) -> bool:
    """Return whether the response has a tool call written as text, outside its reasoning."""
    return _compile_tool_call_pattern(attempt).search(_REASONING_PATTERN.sub(" ", attempt.text)) is not None


def remove_markup(attempt: ObservedRequest, is_spoken_tag: Callable[[str], bool]) -> str:
    """Return the response's text without reasoning, tool calls and tags.

    Unless the response also has a real tool call, the text after a textual tool call is removed too.
    """
    text = _REASONING_PATTERN.sub(" ", attempt.text)
    pattern = _compile_tool_call_pattern(attempt)
    text = pattern.sub(" ", text) if attempt.tool_calls else pattern.split(text, maxsplit=1)[0]
    return remove_tags(text, is_spoken_tag)


def remove_tags(text: str, is_spoken_tag: Callable[[str], bool]) -> str:
    """Remove link targets, and tags for which `is_spoken_tag` is false. Bracketed text may be content."""
    text = _TAG_PATTERN.sub(lambda match: match[0] if is_spoken_tag(match[0]) else " ", text)
    return _LINK_TARGET_PATTERN.sub("", text)


def _compile_tool_call_pattern(attempt: ObservedRequest) -> re.Pattern[str]:
    code_patterns = (
        rf"\b{re.escape(tool.name)}\([^)]*\)?" for tool in attempt.request.tools if "(" in attempt.text
    )
    return re.compile("|".join((_TOOL_CALL_REGEX, *code_patterns)), re.DOTALL)
