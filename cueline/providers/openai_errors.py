"""The error type of the OpenAI-compatible providers, and parsers for error responses. No I/O."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

import msgspec


class ServiceError(RuntimeError):
    """A server rejected a request, or its response was malformed or incomplete.

    Attributes:
        status: The HTTP status of a rejected request, or None.
        retry_after_s: The delay that the server requested before a retry, or None.
    """

    def __init__(self, message: str, status: int | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


def parse_error_message(body: str) -> str:
    """Return the message in the `body` of an error response, as a single line."""
    try:
        payload = msgspec.json.decode(body)
    except msgspec.DecodeError:
        payload = body
    if isinstance(payload, list) and payload:  # Gemini wraps the error in a list.
        payload = payload[0]
    for key in ("error", "detail", "message"):
        if isinstance(payload, dict):
            payload = payload.get(key) or payload
    return " ".join(str(payload).split())


def parse_retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Return the delay in `retry-after-ms` or `Retry-After` (seconds or a date), or None."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            return max(0.0, float(headers.get(name, "")) / units_per_second)
    with suppress(ValueError, OverflowError):
        retry_time = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(0.0, retry_time.timestamp() - time.time())
    return None
