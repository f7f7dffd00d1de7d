"""Opens, validates and checkpoints a journal's SQLite file. Every function here blocks."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from cueline.journal.format import FORMAT_VERSION, JournalError, check_format_version
from cueline.runtime.serialization import OWNER_ONLY_MODE, open_owner_only

_APPLICATION_ID = int.from_bytes(b"CueJ")
_BUSY_TIMEOUT_SECONDS = 4
_RETRY_INTERVAL_SECONDS = 0.005
_PAGE_BYTES = 4096
_MIN_PAGE_BYTES = 512
# A session waits for the integrity check, so in a larger file only the rows that are read are checked.
_MAX_INTEGRITY_CHECK_BYTES = 16 * 2**20
_PRIMARY_CODE_MASK = 0xFF
_NON_CORRUPTION_CODES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
)
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    call_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    written_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    entry TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    PRIMARY KEY (call_id, position)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def open_database(path: Path) -> sqlite3.Connection:
    """Validate the journal at `path`, or create it, and return a connection in autocommit mode."""
    # An existing file is not opened: closing any descriptor of a file drops SQLite's locks on it.
    with suppress(FileExistsError):
        os.close(open_owner_only(str(path), os.O_CREAT | os.O_EXCL))
    if not path.is_file():
        raise JournalError(f"{path} is not a file")
    if not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise JournalError(f"{path} is read-only")
    is_new = _validate_file(path)
    if is_new:
        with suppress(PermissionError):  # another user created the file, and chose its permissions
            path.chmod(OWNER_ONLY_MODE)
    connection = sqlite3.connect(
        path,
        timeout=_BUSY_TIMEOUT_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=0,
    )
    try:
        # SQLite's busy timeout does not cover this lock, and two processes may be creating the file at once.
        _execute_with_retry(connection, "PRAGMA journal_mode = WAL", path)
        connection.executescript(
            "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY"
        )
        if is_new:
            connection.executescript(_SCHEMA)
    except BaseException:
        connection.close()
        raise
    return connection


def begin_transaction(connection: sqlite3.Connection, path: Path) -> None:
    """Take the write lock. SQLite's own busy handler backs off, which starves the longest waiter."""
    connection.execute("PRAGMA busy_timeout = 0").close()
    try:
        _execute_with_retry(connection, "BEGIN IMMEDIATE", path)
    finally:
        connection.execute(f"PRAGMA busy_timeout = {round(_BUSY_TIMEOUT_SECONDS * 1000)}").close()


def checkpoint_wal(connection: sqlite3.Connection, path: Path) -> None:
    """Copy every commit from the WAL into the database file, sync that, and truncate the WAL.

    SQLite treats a damaged WAL frame as the end of the log and reports no error, so a commit that is only in
    the WAL can be lost silently. Raises `JournalError` if other connections block the checkpoint.
    """
    for _ in _iter_attempts():  # SQLite's busy timeout does not cover another connection's checkpoint
        is_blocked = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        if not is_blocked:
            return
    raise JournalError(
        f"{path}: another connection has held a transaction open for {_BUSY_TIMEOUT_SECONDS} s"
    )


def is_corruption(error: Exception) -> bool:
    """Return whether `error` comes from the file's content, as opposed to a lock or the file system."""
    return (
        isinstance(error, sqlite3.DatabaseError | UnicodeDecodeError)
        and _get_result_code(error) not in _NON_CORRUPTION_CODES
    )


def _validate_file(path: Path) -> bool:
    """Return whether the database at `path` is empty. This only reads, so a rejected file is unchanged."""
    size_bytes = path.stat().st_size
    if size_bytes % _MIN_PAGE_BYTES:  # SQLite would fill in the rest of the page with zeros
        raise JournalError(f"{path} is damaged, or is not a journal: it ends in the middle of a page")
    with closing(
        sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=_BUSY_TIMEOUT_SECONDS, uri=True)
    ) as connection:
        try:
            application_id, version, table_count = connection.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master)"
                " FROM pragma_application_id, pragma_user_version"
            ).fetchone()
        except sqlite3.DatabaseError:
            if size_bytes <= _PAGE_BYTES and Path(f"{path}-journal").exists():
                # A process is creating the file, or was killed and left a transaction that needs write access
                # to roll back.
                return True
            raise
        if not (application_id or version or table_count):
            return True
        if application_id != _APPLICATION_ID:
            raise JournalError(f"{path} is another application's database, not a Cueline journal")
        check_format_version(str(path), version)
        if size_bytes <= _MAX_INTEGRITY_CHECK_BYTES:
            (check_result,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
            if check_result != "ok":
                raise JournalError(f"{path} is damaged: {' '.join(check_result.split())}")
    return False


def _execute_with_retry(connection: sqlite3.Connection, statement: str, path: Path) -> None:
    """Execute `statement`, and retry it at a fixed interval while the database is locked."""
    for _ in _iter_attempts():
        try:
            connection.execute(statement).close()
        except sqlite3.OperationalError as error:
            if _get_result_code(error) != sqlite3.SQLITE_BUSY:
                raise
        else:
            return
    raise JournalError(f"{path}: the database has been locked for {_BUSY_TIMEOUT_SECONDS} s")


def _iter_attempts() -> Iterator[None]:
    """Yield immediately, and then after each retry interval until the busy timeout expires."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _get_result_code(error: Exception) -> int:
    """Return SQLite's primary result code, or 0 if `error` has none."""
    return getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
