"""Converts a tool's return value to the text that the model reads."""

import json
import re

import msgspec

from cueline.runtime.serialization import replace_lone_surrogates

_MEMORY_ADDRESS = re.compile(r"<.* at 0x[0-9a-fA-F]+.*>")


class ResultEncodingError(Exception):
    """A tool's return value has no JSON or text form. The message never quotes the value."""


def encode_result(result: object) -> str:
    """Return a string as it is, and any other `result` as JSON. Raises `ResultEncodingError`."""
    if result is None:
        return "Done."
    if isinstance(result, str):
        return replace_lone_surrogates(result)
    try:
        builtins = msgspec.to_builtins(result, str_keys=True, enc_hook=_encode_custom_object)
        text = json.dumps(builtins, ensure_ascii=False, separators=(",", ":"))
    except TypeError, ValueError, RecursionError:  # a cycle, or a key that JSON cannot hold
        text = _encode_custom_object(result)
    return replace_lone_surrogates(text)


def _encode_custom_object(value: object) -> str:
    try:
        text = str(value)
    except Exception as error:
        raise ResultEncodingError(f"{type(value).__name__}.__str__ raised {type(error).__name__}") from None
    if _MEMORY_ADDRESS.search(text):
        raise ResultEncodingError(f"type {type(value).__name__} has no JSON form and no __str__ method")
    return text
