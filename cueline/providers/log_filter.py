"""Masks providers' credentials in the records that third-party libraries send to `logging`."""

import logging
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from cueline.redaction import redact_credentials

_FORMATTER = logging.Formatter()
_STANDARD_ATTRIBUTES = frozenset(vars(logging.makeLogRecord({})))

_credentials_by_owner: WeakKeyDictionary[object, frozenset[str]] = WeakKeyDictionary()


def mask_credentials_in_logs(owner: object, credentials: Iterable[str], logger_prefix: str) -> None:
    """Mask `credentials`, while `owner` exists, in each logger whose name starts with `logger_prefix`."""
    owner_credentials = frozenset(filter(None, credentials))
    if not owner_credentials:
        return
    _credentials_by_owner[owner] = owner_credentials
    # A logger's filters do not apply to the records of its descendants, so each logger needs its own.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(logger_prefix):
            logging.getLogger(name).addFilter(_redact_log_record)


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Modify only the fields that hold a credential, since handlers may rely on the types of the others."""
    # Longest first, since one credential may contain another.
    credentials = sorted(frozenset().union(*_credentials_by_owner.values()), key=len, reverse=True)
    try:
        message = record.getMessage()
    except TypeError, ValueError, KeyError:  # a filter's exception would propagate to the library
        message = f"{record.msg} {record.args}"
    redacted_message = redact_credentials(message, credentials)
    if redacted_message != message:
        record.msg = redacted_message
        record.args = ()
    if record.exc_info:
        traceback_text = _FORMATTER.formatException(record.exc_info)
        redacted_traceback = redact_credentials(traceback_text, credentials)
        if redacted_traceback != traceback_text:
            record.exc_text = redacted_traceback
            record.exc_info = None
    for name in vars(record).keys() - _STANDARD_ATTRIBUTES:
        value = getattr(record, name)
        for text in (str(value), repr(value)):
            redacted_text = redact_credentials(text, credentials)
            if redacted_text != text:
                setattr(record, name, redacted_text)
                break
    return True
