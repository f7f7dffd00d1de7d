"""Recognizes tool calls that an LLM writes as JSON or as a function call in its text. No I/O."""

import functools
import re

from cueline.providers._output.control_tags import TAG_PATTERN, parse_tag

_TOOL_NAMESPACES = ("", "functions.", "default_api.")
_MIN_TAG_LENGTH = len("<a>")

_NAME_KEY = r"""["'](?:name|tool|tool_name|function|function_name|action|recipient_name)["']\s*:\s*"""
_JSON_NAME = re.compile(rf"""{_NAME_KEY}["']?([\w.-]*)""")
_JSON_ARGUMENTS = re.compile(r"""["'](?:arguments|args|parameters|params|(?:tool_|action_)?input)["']\s*:""")
_JSON_WRAPPER = re.compile(r"""["'](?:tool_calls?|function_call|tool_use)["']""")


@functools.lru_cache(maxsize=64)
def index_tool_names(tool_names: tuple[str, ...]) -> tuple[frozenset[str], frozenset[str]]:
    """Return each name with and without a namespace, and every prefix of those."""
    names = frozenset(namespace + name for name in tool_names for namespace in _TOOL_NAMESPACES)
    prefixes = frozenset(name[:end] for name in names for end in range(1, len(name) + 1))
    return names, prefixes


def contains_tool_call(source: str, tool_names: frozenset[str]) -> bool:
    """Return whether `source`, a JSON-like structure that may be incomplete, counts as a tool call."""
    names = _JSON_NAME.findall(source)
    if not tool_names.isdisjoint(names):
        return True
    if names and _JSON_ARGUMENTS.search(source):
        return True
    if _JSON_WRAPPER.search(source):
        return True
    # An unbalanced structure may extend over a tagged block, which must not be emitted with it.
    tags = TAG_PATTERN.findall(source)
    return any(parse_tag(tag).block_kind for tag in tags if len(tag) >= _MIN_TAG_LENGTH)
