"""Classifies the tags and special tokens that LLMs put around reasoning and tool calls. No I/O."""

import re
from typing import Literal, NamedTuple

BlockKind = Literal["reasoning", "tool_call"]

TAG_PATTERN = re.compile(r"<(?:[/|｜A-Za-z][^<>◁▷\n]{0,300}>?)?|◁/?[a-z]{0,9}▷?")
"""Matches a tag, and also every prefix of one."""

_REASONING_NAMES = (
    "think thinking thought thoughts reason reasoning reflection analysis scratchpad scratch_pad "
    "inner_monologue internal_monologue inner_thoughts chain_thought"
)
_TOOL_CALL_NAMES = (
    "tool tools tool_call tool_calls toolcall tool_use tool_code function function_call function_calls "
    "functioncall invoke action python python_tag tool_response tool_result tool_output tool_outputs "
    "function_response function_results"
)
_BLOCK_KINDS: dict[str, BlockKind] = {
    **dict.fromkeys(_REASONING_NAMES.split(), "reasoning"),
    **dict.fromkeys(_TOOL_CALL_NAMES.split(), "tool_call"),
}
_AFFIXES = frozenset(("start", "begin", "end", "of", "section", "prefix", "suffix"))
_CHAT_TEMPLATE_TOKENS = ("<start_of_turn>", "<end_of_turn>", "<eos>", "<bos>")
_TAG_NAME = re.compile(r"[<◁][/|｜]*(?:DSML[|｜]+|[\w-]+:)?([\w▁-]*)")


class ControlTag(NamedTuple):
    """The classification of one tag or special token."""

    name: str
    """Lowercase, without a namespace or an affix such as `_begin`."""
    block_kind: BlockKind | None
    """The kind of block that the tag opens or closes, if any."""
    is_closing: bool
    is_special_token: bool
    """Whether it belongs to a chat template, as `<|im_end|>` does."""


def parse_tag(tag: str) -> ControlTag:
    """Classify a complete tag, such as `</think>`, `<function=book>` or `<|tool_call_begin|>`."""
    name_match = _TAG_NAME.match(tag)
    assert name_match
    parts = re.split("[_▁-]", name_match[1].lower())
    name = "_".join(part for part in parts if part not in _AFFIXES) or parts[0]
    has_leading_bar = tag[1] in "|｜"
    has_trailing_bar = tag[-2] in "|｜"
    block_kind = _BLOCK_KINDS.get(name)
    is_address = tag.startswith(("@", ":", "."), name_match.end())  # such as <tools@example.com>
    is_placeholder = name in ("action", "python") and not has_leading_bar
    if name == "channel" and has_leading_bar != has_trailing_bar:  # Gemma: <|channel>thought ... <channel|>
        block_kind = "reasoning"
    elif is_address or is_placeholder:
        block_kind = None
    has_closing_affix = "end" in parts or "suffix" in parts
    return ControlTag(
        name=name,
        block_kind=block_kind,
        is_closing="/" in tag[:3] or has_closing_affix or (has_trailing_bar and not has_leading_bar),
        is_special_token=has_leading_bar or has_trailing_bar or tag in _CHAT_TEMPLATE_TOKENS,
    )


def get_fence_kind(info_string: str) -> BlockKind | None:
    """Return the kind of block that a code fence with this `info_string` opens, if any."""
    return None if info_string == "python" else _BLOCK_KINDS.get(info_string.lower())
