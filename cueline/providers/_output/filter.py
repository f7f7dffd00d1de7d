"""Removes reasoning, and tool calls written as text, from an LLM's text stream. No I/O."""

import re
from collections.abc import Callable

from cueline.providers._output.control_tags import TAG_PATTERN, BlockKind, get_fence_kind, parse_tag
from cueline.providers._output.text_tool_calls import contains_tool_call, index_tool_names

_Step = tuple[int, str] | None
"""The index after the consumed input and the text to emit, or None if more input is needed."""

# Each pattern below also matches every prefix of its marker. A match that reaches the end of the buffer
# may therefore be incomplete.
_SQUARE_BRACKET = re.compile(r"\[\s{0,40}(?P<name>/?[\w.-]{0,80})")
_OPEN_BRACE = re.compile(r"\{\s{0,40}")
_FENCE = re.compile(r"(?P<ticks>`{1,9})(?P<info>[\w+#-]{0,20})")
_FIRST_ARGUMENT = re.compile(r"\(\s{0,40}(?P<keyword>\w{0,64}) ?")

_MARKER_CANDIDATE = re.compile(r"[<◁\[{`]|(?<![\w.-])[\w.-]++(?=[({]|\Z)", re.ASCII)
_BLOCK_MARKER = re.compile(r"[<◁]")
_STRUCTURE_DELIMITER = re.compile(r"""[][{}()"'\\]""")
_MIN_FENCE_LENGTH = 3

_HARMONY_MESSAGE_TOKEN = "<|message|>"
_HARMONY_HEADER_TOKENS = ("<|start|>", "<|channel|>")
_HARMONY_END_TOKENS = ("<|end|>", "<|call|>", "<|return|>", *_HARMONY_HEADER_TOKENS)
# A server that strips special tokens leaves "analysisThe user asks...assistantfinalWe open at ten."
_STRIPPED_HARMONY_OPENERS = ("analysis", "assistantanalysis", "assistantcommentary", "commentary to=")
_STRIPPED_HARMONY_FINAL = "assistantfinal"


class OutputFilter:
    """Filters one response. The output does not depend on how the input is divided into deltas.

    The exception is reasoning with a closing tag only: what earlier deltas emitted cannot be withdrawn.
    """

    def __init__(self, tool_names: tuple[str, ...] = (), *, starts_in_reasoning: bool = False) -> None:
        """With `starts_in_reasoning`, text is buffered until a closing reasoning tag or `finish()`."""
        self.has_tool_call = False
        """Whether the text contained a tool call."""
        self.has_unopened_reasoning = False
        """Whether the first reasoning tag was a closing tag, because the prompt held the opening one."""
        self.text_after_tool_call = ""
        """Not emitted, because it may report the result of a tool call that never ran."""
        self._tool_names, self._tool_name_prefixes = index_tool_names(tool_names)
        self._read_next: Callable[[str, int], _Step] = self._read_start
        self._buffer = " "  # the last consumed character, then the unconsumed input
        self._output: list[str] = []
        self._buffers_output = starts_in_reasoning
        self._has_reasoning = False
        self._is_finished = False
        self._block_kind: BlockKind = "reasoning"
        self._block_parts: list[str] = []
        self._terminators: tuple[str, ...] = ()
        self._depth = 0
        self._quote = ""

    def feed(self, delta: str) -> str:
        """Return the text that is now known to be neither reasoning nor a tool call."""
        text = self._buffer + delta
        index = 1
        while index < len(text):
            step = self._read_next(text, index)
            if step is None:
                break
            index, step_output = step
            self._emit_text(step_output)
        self._buffer = text[index - 1 :]
        if self._buffers_output:
            return ""
        output = "".join(self._output)
        self._output.clear()
        return output

    def finish(self) -> str:
        """Return the remaining text. A block that was never closed is discarded."""
        self._is_finished = True
        output = self.feed("")
        if self._read_next == self._read_structure:
            self._emit_text(self._close_structure())
        elif self._read_next == self._read_harmony_header and "to=" in "".join(self._block_parts):
            self.has_tool_call = True
        return output + "".join(self._output)

    def _emit_text(self, text: str) -> None:
        if self.has_tool_call:
            self.text_after_tool_call += text
        else:
            self._output.append(text)

    def _needs_input(self, text: str, end: int) -> bool:
        return end == len(text) and not self._is_finished

    # States outside a block

    def _read_start(self, text: str, index: int) -> _Step:
        if text[index].isspace():
            return index + 1, text[index]
        for opener in (*_STRIPPED_HARMONY_OPENERS, _STRIPPED_HARMONY_FINAL):
            if opener.startswith(text[index:]) and not self._is_finished:
                return None
            end = index + len(opener)
            if text.startswith(opener, index) and (opener != "analysis" or text[end : end + 1].isupper()):
                self.has_tool_call = "commentary" in opener
                self._read_next = self._read_stripped_harmony
                return index, ""
        self._read_next = self._read_text
        return self._read_text(text, index) or (index, "")

    def _read_text(self, text: str, index: int) -> _Step:
        candidate = _MARKER_CANDIDATE.search(text, index)
        if candidate is None:
            return len(text), text[index:]
        start, end = candidate.span()
        if text[start] not in "<◁[{`" and candidate[0] not in self._tool_name_prefixes:
            return end, text[index:end]
        if start > index:
            return start, text[index:start]
        match text[index]:
            case "<" | "◁":
                return self._read_tag(text, index)
            case "[":
                return self._read_square_bracket(text, index)
            case "{":
                return self._read_open_brace(text, index)
            case "`":
                return self._read_fence(text, index)
        return self._read_tool_name(text, index, end)

    def _match_tag(self, text: str, index: int) -> str | None:
        """Return the tag at `index`, "" if there is none, or None if more input is needed."""
        tag_match = TAG_PATTERN.match(text, index)
        assert tag_match
        if tag_match[0][-1] in ">▷":
            return tag_match[0]
        return None if self._needs_input(text, tag_match.end()) else ""

    def _read_tag(self, text: str, index: int) -> _Step:
        source = self._match_tag(text, index)
        if source is None:
            return None
        if not source:
            return self._read_incomplete_tag(text, index)
        tag = parse_tag(source)
        end = index + len(source)
        if source in _HARMONY_HEADER_TOKENS:
            self._block_parts = []
            self._read_next = self._read_harmony_header
        elif tag.block_kind is None:
            return (end, "") if tag.is_special_token else (index + 1, text[index])
        elif tag.is_closing:
            self._close_unopened_block(tag.block_kind)
        else:
            self._open_block(tag.block_kind)
            self._depth = 1
            self._read_next = self._read_text if source.endswith("/>") else self._read_tagged_block
        return end, ""

    def _read_incomplete_tag(self, text: str, index: int) -> _Step:
        """Handle an opening tag that lacks its `>`, as in `<function=book{...}`."""
        tag_match = TAG_PATTERN.match(text, index)
        assert tag_match
        tag = parse_tag(tag_match[0] + ">")
        if tag.block_kind == "tool_call" and ("=" in tag_match[0] or "_" in tag.name):
            self._open_delimited_block("tool_call", "</function>")
            return tag_match.end(), ""
        return index + 1, text[index]

    def _read_square_bracket(self, text: str, index: int) -> _Step:
        bracket = _SQUARE_BRACKET.match(text, index)
        assert bracket
        name = bracket["name"]
        end = bracket.end()
        if self._needs_input(text, end):
            return None
        match name + text[end : end + 1]:
            case "THINK]":
                self._open_delimited_block("reasoning", "[/THINK]")
            case "/THINK]":
                self._close_unopened_block("reasoning")
            case "TOOL_CALLS]" | "TOOL_CALL]" | "TOOL_REQUEST]":
                self._open_delimited_block("tool_call", f"[/{name}]", f"[END_{name}]")
            case opener if opener == "{" or (opener.endswith("(") and name in self._tool_names):
                if name:
                    self.has_tool_call = True
                return self._open_structure(index)
            case _:
                return index + 1, "["
        return end + 1, ""

    def _read_open_brace(self, text: str, index: int) -> _Step:
        brace = _OPEN_BRACE.match(text, index)
        assert brace
        if self._needs_input(text, brace.end()):
            return None
        if text.startswith(('"', "'"), brace.end()):
            return self._open_structure(index)
        return index + 1, "{"

    def _read_fence(self, text: str, index: int) -> _Step:
        fence = _FENCE.match(text, index)
        assert fence
        backticks_end = fence.end("ticks")
        end = fence.end()
        if len(fence["ticks"]) < _MIN_FENCE_LENGTH:
            return None if self._needs_input(text, backticks_end) else (backticks_end, fence["ticks"])
        if self._needs_input(text, end):
            return None
        if block_kind := get_fence_kind(fence["info"]):
            self._open_delimited_block(block_kind, "```")
            return end, ""
        has_info_string = fence["info"] == "json" or text.startswith(("\r", "\n"), end)
        return (end, "") if has_info_string else (backticks_end, "")

    def _read_tool_name(self, text: str, index: int, end: int) -> _Step:
        """Recognize `book(day="Friday")` and `book{"day": "Friday"}`, but not `book(s)`."""
        if self._needs_input(text, end):
            return None
        name = text[index:end]
        if name not in self._tool_names or end == len(text):
            return end, name
        if argument := _FIRST_ARGUMENT.match(text, end):
            if self._needs_input(text, argument.end()):
                return None
            expected = ("=", ":") if argument["keyword"] else (")", "{", '"', "'")
            if not (text.startswith(expected, argument.end()) or argument["keyword"].isdigit()):
                return end, name
        self.has_tool_call = True
        return self._open_structure(end)

    # Transitions

    def _open_block(self, block_kind: BlockKind) -> None:
        self._block_kind = block_kind
        self._block_parts = []
        if block_kind == "tool_call":
            self.has_tool_call = True
        else:
            self._has_reasoning = True
            self._buffers_output = False

    def _open_delimited_block(self, block_kind: BlockKind, *terminators: str) -> None:
        self._open_block(block_kind)
        self._terminators = terminators
        self._read_next = self._read_delimited_block

    def _close_unopened_block(self, block_kind: BlockKind) -> None:
        if block_kind == "tool_call":
            self.has_tool_call = True
        elif not self._has_reasoning:
            self._has_reasoning = True
            self.has_unopened_reasoning = True
            self._buffers_output = False
            self.has_tool_call = False
            self.text_after_tool_call = ""
            self._output.clear()

    def _open_structure(self, index: int) -> _Step:
        self._block_parts = []
        self._depth = 0
        self._quote = ""
        self._read_next = self._read_structure
        return index, ""

    def _close_structure(self) -> str:
        """Return the buffered structure, unless it is a tool call or follows one."""
        source = "".join(self._block_parts)
        self._read_next = self._read_text
        if contains_tool_call(source, self._tool_names):
            self.has_tool_call = True
        return "" if self.has_tool_call else source

    # States inside a block

    def _read_tagged_block(self, text: str, index: int) -> _Step:
        """Skip input until the tags of the block's kind are balanced."""
        if text[index] not in "<◁":
            marker = _BLOCK_MARKER.search(text, index)
            end = marker.start() if marker else len(text)
            self._block_parts = self._block_parts or text[index:end].split()
            return end, ""
        source = self._match_tag(text, index)
        if source is None:
            return None
        if not source:
            return index + 1, ""
        tag = parse_tag(source)
        if tag.name in ("eom_id", "eot_id"):
            self._depth = 0
        elif tag.block_kind == self._block_kind and not source.endswith("/>"):
            is_repeated_opener = self._block_kind == "reasoning" and not self._block_parts
            if tag.is_closing:
                self._depth -= 1
            elif not is_repeated_opener:
                self._depth += 1
        if self._depth == 0:
            self._read_next = self._read_text
        return index + len(source), ""

    def _read_delimited_block(self, text: str, index: int) -> _Step:
        matches = [(text.find(marker, index), marker) for marker in self._terminators]
        matches = [(start, marker) for start, marker in matches if start >= 0]
        if not matches:
            end = len(text) - max(map(len, self._terminators)) + 1
            return (end, "") if end > index else None
        start, terminator = min(matches)
        self._read_next = self._read_text
        if terminator in _HARMONY_HEADER_TOKENS:  # It starts the next message, so it is not consumed.
            return start, ""
        return start + len(terminator), ""

    def _read_structure(self, text: str, index: int) -> _Step:
        """Buffer a JSON value or an argument list until its brackets are balanced."""
        delimiter = _STRUCTURE_DELIMITER.search(text, index)
        character = delimiter[0] if delimiter else ""
        end = delimiter.end() if delimiter else len(text)
        if character == "\\":
            if self._needs_input(text, end):
                return None
            end = min(end + 1, len(text))
        elif self._quote:
            if character == self._quote:
                self._quote = ""
        elif character in ('"', "'"):
            self._quote = character
        elif character:
            self._depth += 1 if character in "[{(" else -1
        self._block_parts.append(text[index:end])
        output = self._close_structure() if self._depth == 0 else ""
        return end, output

    def _read_harmony_header(self, text: str, index: int) -> _Step:
        """Read the role, channel and recipient of a gpt-oss message, which end at `<|message|>`."""
        end = index + len(_HARMONY_MESSAGE_TOKEN)
        if not text.startswith(_HARMONY_MESSAGE_TOKEN, index):
            if _HARMONY_MESSAGE_TOKEN.startswith(text[index:end]):
                return None
            self._block_parts.append(text[index])
            return index + 1, ""
        header = "".join(self._block_parts)
        if "to=" in header:
            self._open_delimited_block("tool_call", *_HARMONY_END_TOKENS)
        elif "final" in header or "commentary" in header:
            self._read_next = self._read_text
            return end, " "
        else:
            self._open_delimited_block("reasoning", *_HARMONY_END_TOKENS)
        return end, ""

    def _read_stripped_harmony(self, text: str, index: int) -> _Step:
        final_index = text.find(_STRIPPED_HARMONY_FINAL, index)
        block_end = final_index if final_index >= 0 else len(text)
        if "to=functions" in text[index:block_end]:
            self.has_tool_call = True
        if final_index >= 0:
            self._read_next = self._read_text
            return final_index + len(_STRIPPED_HARMONY_FINAL), ""
        end = len(text) - len(_STRIPPED_HARMONY_FINAL) + 1
        return (end, "") if end > index else None
