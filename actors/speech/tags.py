"""Distinguishes SSML, HTML and expression tags from content in angle or square brackets."""

import re

# These patterns are slow to compile, so `re` compiles them on first use.
_EXPRESSION_WORD = (
    r"(?i)\b(?:laugh|chuckl|giggl|sigh(?!t)|whisper|shout|gasp|groan|cough|sniff|yawn|gulp|exhal|inhal|breath"
    r"|throat|pause|silence|smil|nods|cries|crying|sob(?:s|bing)|hesita|stammer|sympath|empath|apologetic"
    r"|cheerful|excite|happ(?:y|ily)|sad(?:ly)?\b|angr|annoy|calm|warm(?:ly)?\]|soft(?:ly)?\]|softly|gentl[ey]\b"
    r"|quietly|loudly|slowly|friendly|curious|sarcas|surprised|nervous|serious|thoughtful|reassur|concerned"
    r"|confident(?:ly)?\b|enthusias|playful|frustrat|relieved|polite|neutral|tone\b|thinking|emotion"
    r"|ris[ae]s?\b|suspir|susurr|pausa|rires?\b|soupir|chuchot|lacht|lachen|seufz|flüster)"
)
_ELEMENT_NAME = r"</?[A-Za-z][\w-]*(?::[\w-]+)?"
_TAG_CANDIDATE = r"<[^<>\s][^<>]*>|\[[^\[\]\n]+\]"
_INLINE_ELEMENTS = ("b", "i", "u", "em", "strong", "span", "sub", "sup", "code", "a")
_MAX_EXPRESSION_TAG_WORDS = 6


def is_element_tag(source: str) -> bool:
    """Return whether `source`, from `<` to `>`, is markup. `<Enter>` and `<a@example.com>` are content."""
    if source.startswith("<?"):
        return True
    name = re.match(rf"{_ELEMENT_NAME}(?=[\s=>]|/>|\Z)", source)
    if name is None:
        return False
    if "=" in source:
        return True
    if not source.endswith(">"):
        return False
    if source.startswith("</") or source.endswith("/>") or re.search(_EXPRESSION_WORD, source):
        return True
    return not source[name.end() : -1].strip() and (source.islower() or source in ("<BR>", "<P>"))


def get_tag_replacement(source: str) -> str:
    """Return a space if the element tag `source` separates words, else an empty string."""
    return "" if source.lstrip("</").replace(">", " ").split()[0] in _INLINE_ELEMENTS else " "


def is_expression_tag(label: str, *, starts_sentence: bool = False) -> bool:
    """Return whether `[label]` is a direction for the TTS, such as `[sighs]` or `[pause 2s]`."""
    word_count = len(label.split())
    is_proper_name = word_count > 1 and label.istitle() and not starts_sentence  # [Happy Street]
    if word_count > _MAX_EXPRESSION_TAG_WORDS or is_proper_name:
        return False
    if starts_sentence and label.islower() and not any(map(str.isdigit, label)):
        return True
    return bool(re.search(_EXPRESSION_WORD, f"{label}]"))


def find_tag_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end index of each element tag and each known expression tag."""
    if "<" not in text and "[" not in text:
        return []
    return [
        tag.span()
        for tag in re.finditer(_TAG_CANDIDATE, text)
        if (is_element_tag(tag[0]) if tag[0][0] == "<" else is_expression_tag(tag[0][1:-1]))
    ]


def strip_tags(text: str) -> str:
    """Return the words of `text` that a TTS speaks if it supports the tags in it."""
    spans = find_tag_spans(text)
    if not spans:
        return text
    for start, end in reversed(spans):
        separator = "" if text[end : end + 1] in ".,;:!?" else get_tag_replacement(text[start:end])
        text = text[:start] + separator + text[end:]
    return " ".join(text.split())
