"""Logs an exception with its traceback."""

import traceback

from loguru import logger


def log_failure(
    summary: str, error: BaseException, level: str = "ERROR", *, redact_message: bool = False
) -> None:
    """Log `summary` and the traceback of `error`. With `redact_message`, omit the exception's message.

    The traceback is logged as plain text. Given the exception object, loguru's default sink would print the
    values of variables, which may include API keys.
    """
    if redact_message:
        lines = [*traceback.format_tb(error.__traceback__), f"{type(error).__name__} (its text is withheld)"]
    else:
        lines = traceback.format_exception(error)
    logger.opt(depth=1).log(level, "{}\n{}", summary, "".join(lines).rstrip())
