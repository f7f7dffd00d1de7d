"""Writes the page. It contains the transcript, so it gets no wider permissions than the trace has."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from cueline.timeline.html import render_html
from cueline.trace.format import TraceError, read_trace

_READ_WRITE_BITS = 0o666
_FILE_PREFIX_BYTES = 64
_UNCHANGED_OWNER = -1


def write_timeline(trace: str | os.PathLike[str], page: str | os.PathLike[str] | None = None) -> Path:
    """Render the trace at the path `trace` as an HTML file, and return the path of that file.

    `page` is the output path, by default that of the trace with the suffix `.html`. Raises `TraceError` if
    the trace cannot be read, or if `page` cannot be written or is an existing file other than an HTML page.
    """
    recording = read_trace(trace)
    page_path = recording.path.with_suffix(".html") if page is None else Path(page)
    try:
        _check_replaceable(page_path, recording.path)
        content = render_html(recording).encode()
        _write_atomically(Path(os.path.realpath(page_path)), content, trace_stat=recording.path.stat())
    except OSError as error:
        raise TraceError(f"{page_path}: the page cannot be written: {error.strerror}") from None
    return page_path


def _check_replaceable(page_path: Path, trace_path: Path) -> None:
    if not page_path.exists():
        return
    if page_path.samefile(trace_path):
        raise TraceError(f"{page_path}: the output path is the trace itself; choose another path")
    if not page_path.is_file():
        file_type = "a directory" if page_path.is_dir() else "not a regular file"
        raise TraceError(f"{page_path}: the output path is {file_type}; choose the path of a file")
    with page_path.open("rb") as file:
        prefix = file.readline(_FILE_PREFIX_BYTES).lower()
    if prefix and not prefix.startswith(b"<!doctype html>"):
        file_type = "another trace" if b'"cueline-trace"' in prefix else "not an HTML page"
        raise TraceError(f"{page_path}: the existing file is {file_type}; choose another path")


def _write_atomically(path: Path, content: bytes, trace_stat: os.stat_result) -> None:
    """Replace `path` with a complete new file, since the old file may have had wider permissions."""
    descriptor, temporary_name = tempfile.mkstemp(dir=path.parent, prefix=".timeline-")
    temporary_path = Path(temporary_name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        _copy_permissions(trace_stat, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source_stat: os.stat_result, path: Path) -> None:
    if path.stat().st_gid != source_stat.st_gid:
        with suppress(OSError):
            os.chown(path, _UNCHANGED_OWNER, source_stat.st_gid)
    mode = source_stat.st_mode & _READ_WRITE_BITS
    if path.stat().st_gid != source_stat.st_gid:
        mode &= ~stat.S_IRWXG
    path.chmod(mode)
