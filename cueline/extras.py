"""Adds the installation command to the error for a missing optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that the package extra `extra` provides. If nested, the outermost extra is named."""
    try:
        yield
    except ModuleNotFoundError as error:
        # Cueline itself is installed, so pip adds only the extra, wherever Cueline came from.
        message = f"{error.name} is not installed. Run: pip install 'cueline[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error
