"""A journal in one SQLite file, which any number of calls and processes may share."""

import asyncio
import json
import os
import sqlite3
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import batched, chain
from pathlib import Path
from typing import ClassVar, NamedTuple

from cueline.journal.batching import BatchWorker
from cueline.journal.database import begin_transaction, checkpoint_wal, is_corruption, open_database
from cueline.journal.erasure import erase_calls
from cueline.journal.format import Journal, JournalError

_CLOSE_TIMEOUT_SECONDS = 0.5
_MAX_ROWS_PER_STATEMENT = 1000


class _AppendRequest(NamedTuple):
    call_id: str
    entries: Sequence[str]


class _ReadRequest(NamedTuple):
    call_id: str
    start: int


class SQLiteJournal:
    """A journal in the SQLite file at `path`, which is validated, or created, on first use.

    Operations run in one worker thread, and concurrent appends share a commit. A batch uses a fixed number
    of statements, because each step of a statement must regain the GIL from the event loop.

    Raises `ValueError` if `path` is empty or `:memory:`. The methods raise `JournalError` if the file cannot
    be read or written, is damaged, or has a newer format.
    """

    _instances_by_path: ClassVar[weakref.WeakValueDictionary[Path, SQLiteJournal]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError(f"{path!r} is not a file path; pass journal=None to keep the journal in memory")
        self.path = Path(path).expanduser().absolute()
        self.open_writers: weakref.WeakSet[object] = weakref.WeakSet()
        """The writers of the sessions that use this journal. The last one to finish closes it."""
        self._worker = BatchWorker(max_batch_size=_MAX_ROWS_PER_STATEMENT, is_item_error=_is_item_error)
        self._connection: sqlite3.Connection | None = None

    @classmethod
    def get_shared(cls, path: str | os.PathLike[str]) -> SQLiteJournal:
        """Return the instance, and so the connection, that all sessions using `path` share."""
        journal = cls(path)
        return cls._instances_by_path.setdefault(journal.path, journal)

    async def read(self, call_id: str, start: int = 0) -> list[bytes]:
        """Return the rows of `call_id` in order, from the index `start`, and verify their checksums."""
        rows = await self._run_in_worker(self._read_batch, _ReadRequest(call_id, start))
        for position, (entry, checksum) in enumerate(rows, start + 1):
            if entry is None or zlib.crc32(entry) != checksum:
                raise JournalError(f"{self.path} is damaged: row {position} of call {call_id!r} has changed")
        return [entry for entry, _ in rows]

    async def append(self, call_id: str, entries: Sequence[bytes]) -> int:
        """Append all of `entries` or none. Once they are durable, return the row count of `call_id`."""
        return await self._run_in_worker(
            self._append_batch, _AppendRequest(call_id, [entry.decode() for entry in entries])
        )

    async def calls(self, idle_for: timedelta = timedelta()) -> list[str]:
        """Return the ids of the calls that have had no new row for `idle_for`, oldest first."""
        return await self._run_in_worker(self._list_calls_batch, idle_for)

    async def forget(self, call_id: str) -> None:
        """Delete `call_id`, which must have ended, and erase its rows from the database file and the WAL."""
        await self._run_in_worker(self._erase_batch, call_id)

    async def close(self) -> None:
        """Close the connection. Any later operation opens a new one."""
        with suppress(TimeoutError):  # every row is already durable, and the worker disconnects later
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                await asyncio.shield(self._worker.schedule(self._close_batch, None))

    async def _run_in_worker[Item, Result](
        self, handler: Callable[[list[Item]], Sequence[Result]], item: Item
    ) -> Result:
        try:
            return await self._worker.schedule(handler, item)
        except OSError as error:
            raise JournalError(f"{self.path}: {error.strerror}") from None
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if is_corruption(error):
                raise JournalError(f"{self.path} is damaged, or is not a journal: {error}") from None
            raise JournalError(f"{self.path}: {error}") from None

    def _get_connection(self) -> sqlite3.Connection:
        self._connection = self._connection or open_database(self.path)
        return self._connection

    def _read_batch(self, requests: list[_ReadRequest]) -> list[list[tuple[bytes, int]]]:
        query = f"""WITH requests (request_index, call_id, start) AS ({_format_values(len(requests), 3)})
            SELECT request_index, CAST(entry AS BLOB), checksum
            FROM requests CROSS JOIN entries USING (call_id)
            WHERE position >= start ORDER BY request_index, position"""
        parameters = [value for index, request in enumerate(requests) for value in (index, *request)]
        results: list[list[tuple[bytes, int]]] = [[] for _ in requests]
        for request_index, entry, checksum in self._get_connection().execute(query, parameters).fetchall():
            results[request_index].append((entry, checksum))
        return results

    def _append_batch(self, requests: list[_AppendRequest]) -> list[int]:
        connection = self._get_connection()
        results = []
        with connection:
            begin_transaction(connection, self.path)
            row_counts = _count_rows(connection, [request.call_id for request in requests])
            rows = []
            for call_id, entries in requests:
                for position, entry in enumerate(entries, row_counts[call_id]):
                    rows.append((call_id, position, entry, zlib.crc32(entry.encode())))
                row_counts[call_id] += len(entries)
                results.append(row_counts[call_id])
            for chunk in batched(rows, _MAX_ROWS_PER_STATEMENT, strict=False):
                values = _format_values(len(chunk), 4)
                connection.execute(
                    f"INSERT INTO entries (call_id, position, entry, checksum) {values}", [*chain(*chunk)]
                )
        checkpoint_wal(connection, self.path)
        return results

    def _list_calls_batch(self, idle_times: list[timedelta]) -> list[list[str]]:
        query = """SELECT call_id FROM entries WHERE position >= 0 GROUP BY call_id
            HAVING max(written_at) <= datetime('now', ?) ORDER BY min(rowid)"""
        connection = self._get_connection()
        modifiers = (f"{-idle_time.total_seconds():f} seconds" for idle_time in idle_times)
        return [[call_id for (call_id,) in connection.execute(query, (modifier,))] for modifier in modifiers]

    def _erase_batch(self, call_ids: list[str]) -> list[None]:
        connection = self._get_connection()
        erase_calls(connection, call_ids)
        checkpoint_wal(connection, self.path)
        return [None] * len(call_ids)

    def _close_batch(self, requests: list[None]) -> list[None]:
        if connection := self._connection:
            self._connection = None
            connection.close()
        return requests


def resolve_journal(journal: Journal | str | os.PathLike[str] | None) -> Journal | None:
    """Return `journal`, or a shared `SQLiteJournal` if it is a path. Raises `TypeError` for other values."""
    if isinstance(journal, str | os.PathLike):
        return SQLiteJournal.get_shared(journal)
    if journal is not None and not (hasattr(journal, "read") and hasattr(journal, "append")):
        raise TypeError(f"journal must be a path, or an object with read() and append(), not {journal!r}")
    return journal


def _count_rows(connection: sqlite3.Connection, call_ids: Sequence[str]) -> dict[str, int]:
    query = f"""WITH requests (request_index, call_id) AS ({_format_values(len(call_ids), 2)})
        SELECT json_group_array(json_array(request_index, (
            SELECT coalesce(max(position) + 1, 0) FROM entries
            WHERE call_id = requests.call_id AND position >= 0
        ))) FROM requests"""
    (pairs,) = connection.execute(query, [*chain(*enumerate(call_ids))]).fetchone()
    return {call_ids[request_index]: row_count for request_index, row_count in json.loads(pairs)}


def _format_values(row_count: int, column_count: int) -> str:
    """Return a VALUES clause of placeholders."""
    row = f"({', '.join('?' * column_count)})"
    return f"VALUES {', '.join([row] * row_count)}"


def _is_item_error(error: Exception) -> bool:
    """Return whether one request, by its own values or by a damaged page, may have failed its whole batch."""
    return is_corruption(error) or isinstance(error, ValueError | OverflowError)
