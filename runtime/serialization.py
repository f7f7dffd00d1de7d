"""JSON encoding, text repair and file permissions that journals and traces share."""

import json
import numbers
import os
import re

import msgspec
from msgspec.structs import replace

from cueline.messages.chat import ToolCall

OWNER_ONLY_MODE = 0o600
_JSON_ESCAPE = re.compile(
    r"\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<lone>ud[89a-f][0-9a-f]{2})|.)", re.IGNORECASE
)


def encode_json(value: object) -> bytes:
    """Encode `value`. Unsupported types and invalid text from a provider are coerced, and do not raise."""
    try:
        return msgspec.json.encode(value, enc_hook=_coerce_to_builtin)
    except UnicodeEncodeError:  # an unpaired surrogate
        text = json.dumps(msgspec.to_builtins(value, enc_hook=_coerce_to_builtin), ensure_ascii=False)
        return msgspec.json.encode(json.loads(replace_lone_surrogates(text)))


def replace_lone_surrogates(text: str) -> str:
    """Return `text` with U+FFFD for each unpaired surrogate, so that it can be encoded as UTF-8."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def repair_tool_call(tool_call: ToolCall) -> ToolCall:
    """Replace each lone surrogate with U+FFFD, whether it is literal or a JSON escape."""
    return replace(
        tool_call,
        name=replace_lone_surrogates(tool_call.name),
        arguments=_repair_json(tool_call.arguments),
        extra=_repair_json(tool_call.extra),
    )


def open_owner_only(path: str, flags: int) -> int:
    """Open `path` so that a new file is accessible only to its owner. It is an `opener` for `open`."""
    return os.open(path, flags, OWNER_ONLY_MODE)


def _repair_json(source: str) -> str:
    source = replace_lone_surrogates(source)
    return _JSON_ESCAPE.sub(lambda escape: r"\ufffd" if escape["lone"] else escape[0], source)


def _coerce_to_builtin(value: object) -> object:
    """Convert a value that msgspec cannot encode, such as a NumPy number or a subclass of `str`."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str):
        return "".join(value)  # `str()` would call a subclass's `__str__`
    return str(value)
