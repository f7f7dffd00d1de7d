"""Extracts the samples, links, anchors and source paths from the project's Markdown files."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.paths import REPOSITORY_ROOT

MANUAL_PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CONTRIBUTING.md",
    *sorted(REPOSITORY_ROOT.glob("docs/**/*.md")),
    REPOSITORY_ROOT / "examples" / "README.md",
]

_CODE_BLOCK_PATTERN = re.compile(
    r"^ *(?P<fence>`{3,}|~{3,})(?P<language>.*)\n(?P<code>(?s:.*?))^ *(?P=fence) *$", re.MULTILINE
)
_FILE_NAME_PATTERN = re.compile(r"\bas\s+`([\w/-]+\.(?:py|toml))`")
_LINK_PATTERN = re.compile(
    r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)|\b(?:src|href)=\"([^\"]+)\"", re.MULTILINE
)
_INLINE_CODE_PATTERN = re.compile(r"`[^`\n]*`")
_SOURCE_PATH_PATTERN = re.compile(
    r"(?<=[` ])(?:actors|bench|cueline|examples|messages|runtime|tests)/[\w./-]*"
)
_URL_SCHEME_PATTERN = re.compile(r"\w+:")
_NON_REPOSITORY_PATHS = {"cueline/idempotency-key"}  # This is a key in an MCP request's `_meta`.


@dataclass(kw_only=True)
class Sample:
    """One fenced code block."""

    page: Path
    line_number: int
    """The line of the opening fence."""
    language: str
    code: str
    file_name: str | None
    """The name under which the preceding paragraph says to save the sample."""

    def __str__(self):
        return f"{self.page.name}:{self.line_number}"


def read_samples(page):
    text = page.read_text()
    samples = []
    prose_start = 0
    for block in _CODE_BLOCK_PATTERN.finditer(text):
        preceding_paragraph = text[prose_start : block.start()].rstrip().rpartition("\n\n")[2]
        file_name_match = _FILE_NAME_PATTERN.search(preceding_paragraph)
        sample = Sample(
            page=page,
            line_number=text.count("\n", 0, block.start()) + 1,
            language=block["language"].strip(),
            code=textwrap.dedent(block["code"]),
            file_name=file_name_match[1] if file_name_match else None,
        )
        samples.append(sample)
        prose_start = block.end()
    return samples


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return _CODE_BLOCK_PATTERN.sub("", page.read_text())


def read_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    slug_counts = Counter()
    anchors = set()
    for heading in re.findall(r"^#+ +(.+)", read_prose(page), re.MULTILINE):
        slug = re.sub(r"\]\(.*?\)|[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
        slug_counts[slug] += 1
    return anchors


def find_broken_links(page):
    """Return the relative links in `page` whose file or anchor does not exist."""
    prose = _INLINE_CODE_PATTERN.sub("", read_prose(page))
    links = ["".join(groups) for groups in _LINK_PATTERN.findall(prose)]
    return [link for link in links if not _URL_SCHEME_PATTERN.match(link) and not _is_valid_link(page, link)]


def find_missing_source_paths(page):
    """Return the repository paths in the inline code of `page` that do not exist."""
    inline_code = "".join(_INLINE_CODE_PATTERN.findall(read_prose(page)))
    paths = [path for path in _SOURCE_PATH_PATTERN.findall(inline_code) if path not in _NON_REPOSITORY_PATHS]
    return [path for path in paths if not (REPOSITORY_ROOT / path).exists()]


def _is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    if anchor and target.suffix == ".md":
        return anchor in read_anchors(target)
    return True
