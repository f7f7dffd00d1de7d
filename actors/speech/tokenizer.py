"""Splits streaming text into chunks for the TTS: a short first clause, then whole sentences.

Each candidate boundary is classified once, from a fixed window of the text around it, so the chunks do not
depend on how the text was divided into deltas.
"""

import re
import unicodedata
from enum import Enum, auto

import sentencex

from cueline.actors.speech.abbreviations import AbbreviationKind, get_abbreviation_kind
from cueline.actors.speech.markdown import MarkdownFilter
from cueline.messages.base import Value

_MAX_FIRST_CHUNK_WORDS = 8
MAX_CHUNK_CHARS = 250
_MIN_FORCED_CHUNK_CHARS = MAX_CHUNK_CHARS // 4
_CONTEXT_CHARS = 40
"""How many characters the segmenter sees on each side of a boundary."""
_MAX_UNLISTED_ABBREVIATION_CHARS = 5
_PROBABLE_BOUNDARY_CHARS = 3
_ORDINAL_OR_INITIAL_CHARS = 4

# Unambiguous marks need no following space. The others also occur inside numbers and addresses.
_UNAMBIGUOUS_TERMINATORS = "。｡！？।॥؟۔።։။។"
_TERMINATORS = f".!?…．{_UNAMBIGUOUS_TERMINATORS}"
_UNAMBIGUOUS_SEPARATORS = "，、；：،؛—"
_SEPARATORS = f",;:–{_UNAMBIGUOUS_SEPARATORS}"
_CLOSING_MARKS = "\"'”’»)）」』】》"
_CJK = "\u3040-\u30ff\u3400-\u9fff"

_CLOSING_SUFFIX = f"[{_CLOSING_MARKS}]{{0,4}}"
_TERMINATOR = f"(?P<terminator>[{_TERMINATORS}]{{1,6}}){_CLOSING_SUFFIX}"
_SEPARATOR = f"(?P<separator>[{_SEPARATORS}]{{1,2}}|(?<= )--?|--){_CLOSING_SUFFIX}"
_WORD_BREAK = r"(?<![\s\d.#$€£¥₹]) "
"""A space, but not the one in "3 p.m.", "Dr. Lee" or "€ 5"."""

_LATER_BOUNDARY = re.compile(rf"\n|{_TERMINATOR}")
_FIRST_BOUNDARY = re.compile(rf"\n|{_TERMINATOR}|{_SEPARATOR}|(?P<word_break>{_WORD_BREAK})|-\Z")
_CLAUSE_END = rf"[{_SEPARATORS}]{_CLOSING_SUFFIX}(?=\s)|(?<!\d)[{_UNAMBIGUOUS_SEPARATORS}]"
_FORCED_SPLIT_PATTERNS = [
    re.compile(f".{{{_MIN_FORCED_CHUNK_CHARS},}}(?:{boundary})") for boundary in (_CLAUSE_END, _WORD_BREAK)
]
_WHOLE_WORDS = re.compile(
    rf".*(?:\s|[{_UNAMBIGUOUS_SEPARATORS}](?<!\d.)"
    rf"|(?:(?<!\d)[{_TERMINATORS},;]|[!?{_UNAMBIGUOUS_TERMINATORS}]){_CLOSING_SUFFIX}\Z)"
)

_PROBABLE_BOUNDARY = re.compile(rf"[^\W\d]{{2}}[{_TERMINATORS}{_SEPARATORS}]")
_FINAL_TERMINATOR = re.compile(rf"{_TERMINATOR}\s*\Z")
_FINAL_TITLE = re.compile(r"\b(?!No\.)[A-Z][a-z]{1,4}\.\s*\Z")
_LIST_NUMBER = re.compile(r"\s*\d{1,2}")
_ORDINAL_OR_INITIAL = re.compile(r"(?:^|\s)(?:\d{1,2}|\w)\.\Z")
_NEXT_WORD = re.compile(r"[^\w\n]*(?:\w+\W|\n)")
_CJK_PAIR = re.compile(f"[{_CJK}]{{2}}")
_SPEAKABLE = re.compile(r"[^\W_]")
_SPEAKABLE_SYMBOL = re.compile(r"[*#%$€£]")
_REMOVE_ENCLOSING_MARKS = str.maketrans("", "", f"{_CLOSING_MARKS}“‘«(（「『【《")

# The segmenter needs text on both sides of a boundary. These substitute for text that has not arrived.
_SAMPLE_NAME = "Lee"
_SAMPLE_SENTENCE_START = "Then"
_UNLIKELY_SENTENCE_STARTS = ("and", "5")


class TextChunk(Value, frozen=True):
    """Text for one TTS request: stripped, single-spaced, with a letter, a digit or a symbol such as `#`."""

    text: str
    ends_sentence: bool


class _BoundaryKind(Enum):
    SENTENCE = auto()
    CLAUSE = auto()
    NONE = auto()
    UNDECIDED = auto()
    """More text is needed."""


class SentenceTokenizer:
    """Splits the text of one reply, and removes its markup.

    Args:
        language: The code that selects the abbreviations and the segmenter's rules.
        whole_sentences: If true, the first clause is not returned ahead of its sentence.
    """

    def __init__(self, language: str = "en", *, whole_sentences: bool = False) -> None:
        self._language = re.split("[-_]", language)[0].lower()
        # A removed emoji or table separator leaves a space before punctuation. French has one before ! and ?.
        self._stray_space_pattern = re.compile(
            r" (?=[,.](?: |$))" if self._language == "fr" else r" (?=[,.!?](?: |$))"
        )
        self._markdown_filter = MarkdownFilter()
        self._emits_whole_sentences = whole_sentences
        self._boundary_pattern = _LATER_BOUNDARY if whole_sentences else _FIRST_BOUNDARY
        self._buffer = ""
        self._scan_index = 0
        """The buffer has no boundary before this index."""
        self._is_mid_sentence = False

    @property
    def has_buffered_text(self) -> bool:
        """Whether unspoken text is buffered."""
        return bool(_SPEAKABLE.search(self._buffer + self._markdown_filter.buffered_text))

    @property
    def probable_first_chunk(self) -> str | None:
        """The first chunk, if only the next token is needed to confirm its boundary."""
        is_first_chunk = self._boundary_pattern is _FIRST_BOUNDARY
        if is_first_chunk and _PROBABLE_BOUNDARY.search(self._buffer[-_PROBABLE_BOUNDARY_CHARS:]):
            return self._normalize_spaces(self._buffer)
        return None

    def feed(self, delta: str) -> list[TextChunk]:
        """Consume `delta`, and return the chunks whose boundaries are now certain."""
        if len(delta) > MAX_CHUNK_CHARS:  # A short buffer keeps the running time linear.
            starts = range(0, len(delta), MAX_CHUNK_CHARS)
            return [chunk for start in starts for chunk in self.feed(delta[start : start + MAX_CHUNK_CHARS])]
        return self._split_text(self._markdown_filter.feed(delta))

    def _split_text(self, text: str) -> list[TextChunk]:
        self._buffer += text
        chunks: list[TextChunk] = []
        while boundary := self._find_next_boundary():
            length, ends_sentence = boundary
            chunks += self._take_chunk(length, ends_sentence=ends_sentence)
        return chunks

    def flush_words(self) -> list[TextChunk]:
        """Return the complete words in the buffer, because the stream has stalled. More text may follow."""
        self._buffer += self._markdown_filter.flush_exclamation_mark()
        words = _WHOLE_WORDS.match(self._buffer)
        text = _trim_open_bracket(words[0]) if words else ""
        stripped_text = text.rstrip()
        if stripped_text.endswith(".") and self._get_abbreviation_kind(stripped_text[:-1]):
            text = stripped_text.removesuffix(stripped_text.split()[-1])
        title = _FINAL_TITLE.search(text)
        if title and not self._is_sentence_boundary(title[0], _SAMPLE_NAME):
            text = text[: title.start()]
        if not _SPEAKABLE.search(text):
            return []
        has_terminator = bool(_FINAL_TERMINATOR.search(text))
        ends_sentence = has_terminator and self._is_sentence_boundary(text, _SAMPLE_SENTENCE_START)
        if self._emits_whole_sentences and not ends_sentence:
            return []
        return self._take_chunk(len(text), ends_sentence=ends_sentence)

    def finish(self) -> list[TextChunk]:
        """Return the remaining chunks, because the text has ended."""
        return self._split_text(self._markdown_filter.finish())

    def _find_next_boundary(self) -> tuple[int, bool] | None:
        """Return the length of the next chunk and whether it ends a sentence, once both are certain."""
        buffer = self._buffer
        while candidate := self._boundary_pattern.search(buffer, self._scan_index):
            if candidate.start() > MAX_CHUNK_CHARS:
                break
            boundary_kind = self._classify_boundary(candidate)
            if boundary_kind is _BoundaryKind.UNDECIDED:
                return None
            if boundary_kind is not _BoundaryKind.NONE:
                return candidate.end(), boundary_kind is _BoundaryKind.SENTENCE
            self._scan_index = candidate.end()
        self._scan_index = len(buffer)
        if self._scan_index > MAX_CHUNK_CHARS:
            length = _find_forced_split_index(buffer[: MAX_CHUNK_CHARS + 1])
            return len(_trim_open_bracket(buffer[:length])) or length, False
        return None

    def _classify_boundary(self, candidate: re.Match[str]) -> _BoundaryKind:
        if candidate[0] == "\n":
            return _BoundaryKind.SENTENCE
        preceding_text = self._buffer[: candidate.start()]
        following_text = self._buffer[candidate.end() : candidate.end() + _CONTEXT_CHARS]
        if _trim_open_bracket(preceding_text) != preceding_text:
            return _BoundaryKind.NONE
        if candidate.lastgroup == "word_break":
            is_long_enough = len(preceding_text.split()) >= _MAX_FIRST_CHUNK_WORDS
            return _BoundaryKind.CLAUSE if is_long_enough else _BoundaryKind.NONE
        if not following_text:
            return _BoundaryKind.UNDECIDED
        if candidate.lastgroup == "terminator":
            return self._classify_terminator(preceding_text, candidate["terminator"], following_text)
        if _is_clause_boundary(preceding_text, candidate["separator"], following_text[0]):
            return _BoundaryKind.CLAUSE
        return _BoundaryKind.NONE

    def _classify_terminator(
        self, preceding_text: str, terminator: str, following_text: str
    ) -> _BoundaryKind:
        adjacent_characters = preceding_text[-1:] + following_text[0]
        if terminator[-1] in _UNAMBIGUOUS_TERMINATORS or _CJK_PAIR.match(adjacent_characters):
            return _BoundaryKind.SENTENCE
        text = preceding_text + terminator
        if not following_text[0].isspace():
            return _BoundaryKind.NONE
        if terminator == ".":
            boundary_kind = self._classify_abbreviation(preceding_text, following_text)
            if boundary_kind is not None:
                return boundary_kind
        # If even an unlikely word would start a sentence here, the next word is not needed.
        if not _ORDINAL_OR_INITIAL.search(text[-_ORDINAL_OR_INITIAL_CHARS:]) and all(
            self._is_sentence_boundary(text, next_word) for next_word in _UNLIKELY_SENTENCE_STARTS
        ):
            return _BoundaryKind.SENTENCE
        word = _NEXT_WORD.match(following_text)
        if not word and len(following_text) < _CONTEXT_CHARS:
            return _BoundaryKind.UNDECIDED
        is_boundary = self._is_sentence_boundary(text, word[0] if word else following_text)
        return _BoundaryKind.SENTENCE if is_boundary else _BoundaryKind.NONE

    def _classify_abbreviation(self, preceding_text: str, following_text: str) -> _BoundaryKind | None:
        """Classify the period after `preceding_text`, or return None to leave that to the segmenter."""
        kind = self._get_abbreviation_kind(preceding_text)
        if kind == "prefix" or (not self._is_mid_sentence and _LIST_NUMBER.fullmatch(preceding_text)):
            return _BoundaryKind.NONE
        last_word = preceding_text[preceding_text.rfind(" ") + 1 :]
        may_be_unlisted = (
            len(last_word) <= _MAX_UNLISTED_ABBREVIATION_CHARS
            and last_word.istitle()
            and last_word != preceding_text.lstrip()
        )
        if not (kind or may_be_unlisted):
            return None
        next_text = following_text.lstrip(" ")
        if not next_text and len(following_text) < _CONTEXT_CHARS:
            return _BoundaryKind.UNDECIDED
        if next_text[:1].islower() or next_text[:1].isdigit() or next_text.startswith(tuple("#$€£")):
            return _BoundaryKind.NONE
        if kind is None:
            return None
        next_word = _NEXT_WORD.match(following_text)
        if next_word is None:
            return _BoundaryKind.UNDECIDED if len(following_text) < _CONTEXT_CHARS else None
        word = next_word[0].strip()
        is_abbreviation = word.endswith(".") and self._get_abbreviation_kind(word[:-1]) == "ambiguous"
        is_identifier = re.fullmatch(r"(?:[B-HJ-Z]|[NS][EW]|[A-Z]\d\w*|Apt|Ste|Suite|Unit)\W?", word)
        return _BoundaryKind.NONE if is_abbreviation or is_identifier else None

    def _get_abbreviation_kind(self, text: str) -> AbbreviationKind | None:
        """Classify the last word of `text`, which a period follows."""
        last_word = text[text.rfind(" ") + 1 :]
        return get_abbreviation_kind(last_word.translate(_REMOVE_ENCLOSING_MARKS), self._language)

    def _is_sentence_boundary(self, preceding_text: str, following_text: str) -> bool:
        # The segmenter never splits inside quotes or brackets, and treats two apostrophes as a quote.
        preceding_text = preceding_text[-_CONTEXT_CHARS:].translate(_REMOVE_ENCLOSING_MARKS).strip()
        following_text = following_text.translate(_REMOVE_ENCLOSING_MARKS).strip()
        segments: list[str] = sentencex.segment(self._language, f"{preceding_text} {following_text}")
        return bool(segments) and segments[-1].strip() == following_text

    def _take_chunk(self, length: int, *, ends_sentence: bool) -> list[TextChunk]:
        text = self._buffer[:length]
        self._buffer = self._buffer[length:]
        self._scan_index = 0
        continues_sentence = self._is_mid_sentence
        self._is_mid_sentence = not ends_sentence
        if not (_SPEAKABLE.search(text) or (continues_sentence and _SPEAKABLE_SYMBOL.search(text))):
            return []
        self._boundary_pattern = _LATER_BOUNDARY
        return [TextChunk(self._normalize_spaces(text), ends_sentence)]

    def _normalize_spaces(self, text: str) -> str:
        return self._stray_space_pattern.sub("", " ".join(text.split()))


def split_sentences(text: str, language: str = "en") -> list[TextChunk]:
    """Split a complete `text` into whole sentences, with no early first clause."""
    tokenizer = SentenceTokenizer(language, whole_sentences=True)
    return tokenizer.feed(text) + tokenizer.finish()


def _trim_open_bracket(text: str) -> str:
    """Return `text` without a final `[` that it does not close, so that no chunk holds part of a label."""
    index = text.rfind("[")
    return text[:index] if index > text.rfind("]") else text


def _is_clause_boundary(preceding_text: str, separator: str, next_character: str) -> bool:
    if next_character == "\n":  # The newline is the better boundary.
        return False
    follows_digit = preceding_text.rstrip()[-1:].isdigit()
    if follows_digit and (next_character.isdigit() or separator[0] in "-–"):  # A time or a range.
        return False
    if separator[-1] in _UNAMBIGUOUS_SEPARATORS or next_character.isspace():
        return True
    return bool(_CJK_PAIR.match(preceding_text[-1:] + next_character))


def _find_forced_split_index(text: str) -> int:
    """Return the best index at which to split `text`, which exceeds `MAX_CHUNK_CHARS`."""
    for pattern in _FORCED_SPLIT_PATTERNS:
        if match := pattern.match(text):
            return match.end()
    if " " in text:
        return text.rindex(" ") + 1
    # A script with no spaces: keep numbers and Latin words whole, and marks with their letters.
    for index in range(MAX_CHUNK_CHARS, 0, -1):
        if not text[index - 1 : index + 1].isascii() and unicodedata.category(text[index])[0] == "L":
            return index
    return MAX_CHUNK_CHARS
