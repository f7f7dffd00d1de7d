"""Writes the trace of a session as it runs, in a worker thread."""

import asyncio
import errno
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from loguru import logger

from cueline.messages.base import Message
from cueline.runtime.serialization import encode_json, open_owner_only
from cueline.runtime.tasks import TaskSet, run_in_thread
from cueline.trace.encoding import summarize_message
from cueline.trace.format import FORMAT_VERSION, Header, TraceError, get_message_types

_FLUSH_INTERVAL_SECONDS = 0.25
_MAX_BUFFERED_MESSAGES = 100_000
_OPEN_TIMEOUT_SECONDS = 2
_MAX_FILE_STEM_LENGTH = 100
_DIRECTORY_MODE = 0o700
_DISK_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


@dataclass(frozen=True)
class Trace:
    """Where and how to record the trace of a session. Raises `ValueError` if `path` is empty."""

    path: str | os.PathLike[str]
    """A file, or a directory in which the file is named after the call id. A trailing slash marks a
    directory even if it does not exist yet."""
    audio: bool = False
    """Whether to record the audio of the caller and of the agent too."""

    def __post_init__(self) -> None:
        if not os.fspath(self.path):
            raise ValueError("the trace's path is empty; pass None to record nothing")
        # `Path.expanduser` would drop a trailing slash.
        object.__setattr__(self, "path", os.path.expanduser(self.path))  # noqa: PTH111

    @staticmethod
    def from_value(value: Trace | str | os.PathLike[str]) -> Trace:
        """Return `value` if it is a `Trace`, and otherwise a `Trace` with that path."""
        return value if isinstance(value, Trace) else Trace(value)

    def as_directory(self) -> Trace:
        """Return a copy whose `path` is treated as a directory."""
        return Trace(f"{Path(self.path)}{os.sep}", audio=self.audio)

    def prepare_directory(self) -> None:
        """Create the directory that `path` names, if any. Raises `TraceError` if it is not writable."""
        path = Path(self.path)
        try:
            _create_directory(self)
        except OSError as error:
            raise TraceError(f"{path}: the directory cannot be created: {error.strerror}") from None
        directory = path if path.is_dir() else path.parent
        if not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise TraceError(f"{path}: cannot write a file there")


class TraceRecorder:
    """Buffers the messages of one session, and appends them to its trace file in batches."""

    def __init__(self, trace: Trace) -> None:
        self.has_audio = trace.audio
        self.path = Path(trace.path)
        self._trace = trace
        self._file: BinaryIO | None = None
        self._open_failure_reason: str | None = None
        self._buffer: list[tuple[int, str, Message]] = []
        self._flush_requested = asyncio.Event()
        self._close_requested = asyncio.Event()
        self._writer_task: asyncio.Task[None] | None = None

    async def open(self, call_id: str, *, has_turn_model: bool) -> None:
        """Create the file and write its header.

        Raises `TraceError` for an invalid path. A full or slow disk only ends the trace; `start` reports it.
        """
        header = Header(
            format="cueline-trace",
            version=FORMAT_VERSION,
            call_id=call_id,
            began_at=datetime.now(UTC).isoformat(timespec="milliseconds"),
            has_audio=self.has_audio,
            has_turn_model=has_turn_model,
            message_types=tuple(sorted(get_message_types())),
        )
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT_SECONDS):
                self._file = await run_in_thread(lambda: self._create_file(header))
        except TimeoutError:
            self._open_failure_reason = f"the file was not created within {_OPEN_TIMEOUT_SECONDS} s"
        except OSError as error:
            if error.errno not in _DISK_ERROR_CODES:
                raise TraceError(f"{self.path}: {error.strerror}") from None
            self._open_failure_reason = str(error.strerror)

    def start(self, on_failure: Callable[[str], None]) -> None:
        """Start the writer task. If the trace ends early, `on_failure` receives an error message."""
        tasks = TaskSet(asyncio.get_running_loop(), lambda _, error: on_failure(repr(error)))
        self._writer_task = tasks.spawn(self._run_writer(on_failure))

    def record_message(self, timestamp_ms: int, source: str, message: Message) -> None:
        """Buffer `message` for the next batch."""
        if self._file and len(self._buffer) <= _MAX_BUFFERED_MESSAGES:
            self._buffer.append((timestamp_ms, source, message))
            self._flush_requested.set()

    async def close(self, timeout_seconds: float) -> None:
        """Write the buffered messages and close the file, waiting up to `timeout_seconds`."""
        self._close_requested.set()
        self._flush_requested.set()
        if self._writer_task:
            await asyncio.wait([self._writer_task], timeout=timeout_seconds)
            self._writer_task.cancel()
        elif self._file:
            self._file.close()

    def _create_file(self, header: Header) -> BinaryIO:
        """An existing file is never overwritten: a resumed session gets the next numeric suffix."""
        _create_directory(self._trace)
        if self.path.is_dir():
            stem = re.sub(r"[^\w-]", "_", header.call_id, flags=re.ASCII)[:_MAX_FILE_STEM_LENGTH]
            self.path /= f"{stem}.jsonl"
        path = self.path
        suffixes = itertools.count(2)
        while True:
            try:
                file = open(path, "xb", opener=open_owner_only)  # noqa: SIM115  # the writer task closes it
            except FileExistsError:
                path = self.path.with_stem(f"{self.path.stem}.{next(suffixes)}")
            else:
                self.path = path
                _write_lines(file, [header], should_close=False)
                return file

    async def _run_writer(self, on_failure: Callable[[str], None]) -> None:
        failure_reason = self._open_failure_reason
        try:
            if self._file:
                failure_reason = await self._write_until_closed(self._file)
        except OSError as error:
            failure_reason = str(error.strerror)
        finally:
            self._file = None
            self._buffer = []
        if failure_reason:
            error_message = f"{self.path}: {failure_reason}, so the trace ends here"
            logger.error("{}", error_message)
            on_failure(error_message)

    async def _write_until_closed(self, file: BinaryIO) -> str | None:
        """Return the reason if the trace ends before the recorder is closed."""
        while True:
            await self._flush_requested.wait()
            await self._wait_for_flush_interval()
            self._flush_requested.clear()
            batch = self._buffer
            self._buffer = []
            has_overflowed = len(batch) > _MAX_BUFFERED_MESSAGES
            is_last_batch = has_overflowed or self._close_requested.is_set()
            lines = (
                (timestamp_ms, source, summarize_message(message, include_audio=self.has_audio))
                for timestamp_ms, source, message in batch
            )
            await run_in_thread(functools.partial(_write_lines, file, lines, should_close=is_last_batch))
            if has_overflowed:
                return f"more than {_MAX_BUFFERED_MESSAGES} messages were waiting for the disk"
            if is_last_batch:
                return None

    async def _wait_for_flush_interval(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_INTERVAL_SECONDS):
                await self._close_requested.wait()


def _create_directory(trace: Trace) -> None:
    if os.fspath(trace.path).endswith(("/", os.sep)):
        Path(trace.path).mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)


def _write_lines(file: BinaryIO, lines: Iterable[object], *, should_close: bool) -> None:
    """Append `lines` as JSON. The file is also closed if the write fails."""
    try:
        file.write(b"".join(encode_json(line) + b"\n" for line in lines))
        file.flush()
    except BaseException:
        file.close()
        raise
    if should_close:
        file.close()
