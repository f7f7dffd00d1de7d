"""Removes markdown, emoji and tags from streaming text, and keeps content that only resembles them.

Emphasis is recognized at its opening delimiter, so speech does not wait for the closing one. Every
repetition in a pattern is bounded, which bounds the buffer.
"""

import re

from cueline.actors.speech.tags import get_tag_replacement, is_element_tag, is_expression_tag

_ParseResult = tuple[int, str] | None
"""The index after the consumed input and the text to emit, or None if more input is needed."""

_EMOJI = (
    "\U0001f000-\U0001faff\u2600-\u27bf\u2b00-\u2bff\u25a0-\u25ff\u2194-\u2199\u21a9\u21aa"
    "\u231a\u231b\u2328\u23cf\u23e9-\u23fa\u203c\u2049\u2139\u24c2\u2934\u2935\u3030\u303d\u3297\u3299"
    "\U000e0020-\U000e007f"  # flag tags
)
_INVISIBLE = "\ufe0e\ufe0f\u20e3\ufffd\ud800-\udfff"  # variation selectors, the keycap and invalid text
_MARKUP_CHARACTERS = rf"\n*_`~\[\]!|<\\#{_EMOJI}{_INVISIBLE}"
_MARKUP_CHARACTER = re.compile(f"[{_MARKUP_CHARACTERS}]")

_FENCE = r"[`~]{3,9}[\w+#-]{0,20}"
_LINE_MARKER = re.compile(
    rf"""
      (?P<unfinished> (?: [-#>*+]{{1,6}} | [>\#][ ]-? | \[[ xX]?\]? | [`~]{{1,2}} | {_FENCE} ) \Z )
    | (?P<content> >[ ]-?[\d$€£¥₹] | \#[ ][a-z] )
    | (?: (?P<heading>\#{{1,6}}) | >{{1,6}} | [-*+] | \[[ xX]\] ) [ \t]
    | {_FENCE} (?=[\r\n])
    | [\s|•]
    """,
    re.VERBOSE,
)

# Each pattern also matches every prefix of its markup, so a match that reaches the end of the buffer may
# be incomplete.
_TOKEN = re.compile(
    rf"""
      (?P<emoji> [{_EMOJI}][\ufe0e\ufe0f]?\u200d? )
    | (?P<stars> \*{{1,20}} )
    | (?P<underscores> _{{1,9}} )
    | (?P<hashes> \#{{1,6}} )
    | (?P<escape> \\(?:[^\w\s]|_) )
    | (?P<silent> [`{_INVISIBLE}] | ~~
        | \] (?: \( (?: [^()\s] | \([^()\s]{{0,99}}\)? ){{0,999}} (?:[ ](?:"[^"\n]{{0,99}}"?)?)? \)? )? )
    | (?P<possible_markup> [~\\]\Z | (?<!\S)!\Z )
    | (?P<bracket> (?:(?<!\S)!)? \[ (?P<label>[^\[\]\n]{{0,60}}) \]? )
    | (?P<pipe> \|[ ]? )
    | (?P<angled> < (?: [/?A-Za-z] [\w:/@.?=&%+-]{{0,300}}
        (?: \s{{0,9}} [\w:-]{{1,40}}+ [ ]?=[ ]?
            (?: "[^"<]{{0,300}}"? | '[^'<]{{0,300}}'? | [^\s<>]{{0,99}} ) ){{0,12}}
        \s{{0,9}} [\w:-]{{0,40}} [ ]? [/?]? >? )? )
    | (?P<plain_text> \n | .[^{_MARKUP_CHARACTERS}]* )
    """,
    re.VERBOSE,
)
_UNTIL_NEXT_STARS = re.compile(r"(?P<text>[^*\n]{0,24})(?P<stars>\*{0,3})")
_REST_OF_WORD = re.compile(r"\S{0,64}")
_SENTENCE_ENDS = "\n.!?…。！？"
_BOLD_STAR_COUNT = 2
_MAX_EMPHASIS_STARS = 3


class MarkdownFilter:
    """A filter whose output does not depend on how its input is divided into deltas."""

    def __init__(self) -> None:
        self.buffered_text = ""
        """Input that may be markup, depending on what follows."""
        self._previous_character = "\n"
        self._last_spoken_character = "\n"
        """The last emitted character other than a space."""
        self._is_at_line_start = True
        self._is_in_heading = False
        self._open_star_count = 0
        self._has_open_underscore = False
        self._is_finished = False

    def feed(self, delta: str) -> str:
        """Consume `delta`, and return the text that is now known to be spoken."""
        if not (self.buffered_text or self._is_at_line_start or _MARKUP_CHARACTER.search(delta)):
            self._previous_character = delta[-1:] or self._previous_character
            self._last_spoken_character = delta.rstrip(" ")[-1:] or self._last_spoken_character
            return delta
        text = self._previous_character + self.buffered_text + delta
        position = 1
        output = []
        while position < len(text) and (result := self._read_token(text, position)):
            position, spoken_text = result
            output.append(spoken_text)
            self._last_spoken_character = spoken_text.rstrip(" ")[-1:] or self._last_spoken_character
            self._is_at_line_start = spoken_text == "\n" or (
                self._is_at_line_start and not spoken_text.strip()
            )
            if spoken_text == "\n":
                self._is_in_heading = False
                self._has_open_underscore = False
                self._open_star_count = 0
        self._previous_character = text[position - 1]
        self.buffered_text = text[position:]
        return "".join(output)

    def finish(self) -> str:
        """Return the remaining text, followed by a newline."""
        self._is_finished = True
        return self.feed("\n").removesuffix("\n") + "\n"

    def flush_exclamation_mark(self) -> str:
        """Return a buffered " !", which ends a French sentence more often than it opens an image."""
        if self.buffered_text != "!":
            return ""
        self._previous_character = "!"
        self.buffered_text = ""
        return "!"

    def _read_token(self, text: str, position: int) -> _ParseResult:
        if self._is_at_line_start and (marker := _LINE_MARKER.match(text, position)):
            if marker["unfinished"]:
                return None
            if marker["heading"]:
                self._is_in_heading = True
            return marker.end(), marker["content"] or ""
        token = _TOKEN.match(text, position)
        assert token
        source = token[0]
        end = token.end()
        if token["plain_text"]:
            return end, source
        if end == len(text) and not self._is_finished:
            return None
        previous_character = text[position - 1]
        next_character = text[end : end + 1]
        match token.lastgroup:
            case "emoji":
                return end, " "
            case "stars":
                return self._read_stars(text, position, end)
            case "underscores":
                return self._read_underscores(text, position, end)
            case "hashes":
                is_heading_markup = (
                    self._is_in_heading and next_character in "\r\n" and previous_character == " "
                )
                lacks_heading_space = self._is_at_line_start and len(source) > 1 and next_character.isalpha()
                return end, "" if is_heading_markup or lacks_heading_space else source
            case "escape":
                return (end - 1, "") if source[1] in "[]<`" else (end, source[1])
            case "bracket":
                return self._read_bracket(token, previous_character, next_character)
            case "pipe":
                return end, "" if next_character in "\r\n" else ", "
            case "angled" if is_element_tag(source):
                return end, "" if next_character in ".,;:!?" else get_tag_replacement(source)
            case "angled" if source.endswith(">") and ("://" in source or "@" in source):
                return end, source[1:-1]
            case "angled":
                return position + 1, "<"
        return end, ""

    def _read_bracket(
        self, token: re.Match[str], previous_character: str, next_character: str
    ) -> _ParseResult:
        """Remove an expression tag, keep a label that may be one intact, and unwrap any other label."""
        label = token["label"]
        is_closed = token[0].endswith("]")
        separator = " " if previous_character.isascii() and previous_character.isalnum() else ""
        if next_character != "(" and (is_closed or next_character == "\n"):
            if is_expression_tag(label, starts_sentence=self._last_spoken_character in _SENTENCE_ENDS):
                return token.end(), separator
            if is_closed and re.fullmatch(r"[^\W\d_]{2}(?:[^\W_]|[ ,:'’=-])*", label):
                return token.end(), f"{separator}[{label}]"
        return token.start("label"), separator

    def _read_stars(self, text: str, start: int, end: int) -> _ParseResult:
        """Distinguish emphasis from a dial code (`*67`), a product (`2*3`), a key or a mask (`**** 12`)."""
        stars = text[start:end]
        previous_character = text[start - 1]
        next_character = text[end]
        is_single = len(stars) == 1
        if (
            previous_character.isdigit() and next_character.isdigit()
        ) or previous_character == next_character == "-":
            return end, stars
        is_after_operand = previous_character.isdigit() or previous_character == ")"
        if (
            is_after_operand
            and not self._open_star_count
            and (next_character.isdigit() or next_character in "(-$€£")
        ):
            return end, stars
        if (
            self._open_star_count
            and not previous_character.isspace()
            and not (is_single and next_character.isdigit())
        ):
            closed_count = min(self._open_star_count, len(stars))
            self._open_star_count -= closed_count
            return end, stars[closed_count:]
        if next_character.isdigit() or next_character == "#":
            return self._read_stars_before_number(text, start, end)
        if (
            next_character.isspace()
            or next_character in ".,;:!?)\ufe0f\u20e3"
            or (previous_character == next_character and next_character in "\"'`")
        ):
            if self._open_star_count and len(stars) >= max(_BOLD_STAR_COUNT, self._open_star_count):
                stars = stars[self._open_star_count :]
                self._open_star_count = 0
            return end, "" if len(stars) == _BOLD_STAR_COUNT or (
                is_single and previous_character.isalpha()
            ) else stars
        is_between_words = (
            previous_character.isalnum()
            and next_character.isalnum()
            and (previous_character + next_character).isascii()
        )
        is_mask = len(stars) > _MAX_EMPHASIS_STARS or (
            len(stars) == _MAX_EMPHASIS_STARS and next_character == "-"
        )
        if is_mask or (is_single and is_between_words):
            return end, stars
        self._open_star_count += len(stars)
        return end, ""

    def _read_stars_before_number(self, text: str, start: int, end: int) -> _ParseResult:
        """Look ahead for a closing delimiter, which distinguishes `*10 am*` from `*67 first`."""
        stars = text[start:end]
        lookahead = _UNTIL_NEXT_STARS.match(text, end)
        assert lookahead
        if lookahead.end() == len(text):
            return None
        following_character = text[lookahead.end()]
        is_code_separator = following_character.isdigit() or following_character == "#"
        if lookahead["stars"] and not (lookahead["text"][-1].isspace() or is_code_separator):
            emphasis_count = min(len(stars), max(0, len(lookahead["stars"]) - self._open_star_count))
        elif len(stars) == _BOLD_STAR_COUNT and not re.fullmatch(
            r"\d+(?:\*[\d#]|#\W).*", lookahead[0] + following_character, re.S
        ):
            emphasis_count = _BOLD_STAR_COUNT
        else:
            emphasis_count = 0
        self._open_star_count += emphasis_count
        return end, stars[emphasis_count:]

    def _read_underscores(self, text: str, start: int, end: int) -> _ParseResult:
        """Distinguish emphasis from the underscores of an address or an identifier."""
        underscores = text[start:end]
        previous_character = text[start - 1]
        next_character = text[end]
        if next_character == "@" or (
            next_character.isalnum() and (previous_character.isalnum() or previous_character in "./@=-")
        ):
            return end, underscores
        if self._has_open_underscore and not previous_character.isspace():
            self._has_open_underscore = False
            return end, ""
        if previous_character.isalnum() or (next_character.isspace() and len(underscores) == 1):
            return end, underscores
        word = _REST_OF_WORD.match(text, end)
        assert word
        if word.end() == len(text):
            return None
        if "@" in word[0] and not word[0].rstrip(".,;:!?)").endswith("_"):
            return end, underscores
        self._has_open_underscore = bool(word[0])
        return end, ""


def get_spoken_text(text: str) -> str:
    """Return a complete `text` without markdown, emoji and tags."""
    markdown_filter = MarkdownFilter()
    return markdown_filter.feed(text) + markdown_filter.finish()
