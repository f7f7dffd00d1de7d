"""The status of a tool message, and its encoding as a text prefix for formats that have no status field."""

from typing import Literal

ToolStatus = Literal["running", "done", "failed", "cancelled", "unknown", "not_run"]

_STATUS_BY_PREFIX: dict[str, ToolStatus] = {
    "In progress": "running",
    "NOT run": "not_run",
    "Outcome unknown:": "unknown",
    "Failed:": "failed",
    "Cancelled before it finished.": "cancelled",
}
_ESCAPE_PREFIX = "Succeeded, with this result: "
_RESERVED_PREFIXES = (*_STATUS_BY_PREFIX, _ESCAPE_PREFIX)


def parse_status(content: str) -> ToolStatus:
    """Return the status that the prefix of `content` encodes. Content with no status prefix is `done`."""
    matches = (status for prefix, status in _STATUS_BY_PREFIX.items() if content.startswith(prefix))
    return next(matches, "done")


def escape_result(result: str) -> str:
    """Prefix a successful `result` that a model or `parse_status` would read as another status."""
    return _ESCAPE_PREFIX + result if result.startswith(_RESERVED_PREFIXES) else result


def unescape_result(content: str) -> str:
    """Reverse `escape_result`."""
    result = content.removeprefix(_ESCAPE_PREFIX)
    return result if result.startswith(_RESERVED_PREFIXES) else content
