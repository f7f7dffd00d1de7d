"""Deletes calls so that no copy of their rows stays in the database file.

`PRAGMA secure_delete` is not enough. A DELETE makes SQLite rebalance pages, which moves the rows of other
calls and leaves stale copies of them in unallocated space. Those copies outlive a later DELETE of the rows.

A small file is therefore rebuilt with VACUUM. For a large file that would block live calls, so each row is
overwritten in place with a tombstone, which moves no other row. A tombstone has a negative `position`.
"""

import sqlite3
from collections.abc import Sequence

MAX_VACUUM_BYTES = 16 * 2**20
_MARGIN_ROWS = 500  # exceeds the tombstones that fit in three pages, the most that one rebalancing reads


def erase_calls(connection: sqlite3.Connection, call_ids: Sequence[str]) -> None:
    """Erase every row of `call_ids`. The WAL still holds old pages until the next checkpoint."""
    query = """SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    can_vacuum = connection.execute(query).fetchone()[0] <= MAX_VACUUM_BYTES
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        row_ids = [row_id for call_id in call_ids for row_id in _write_tombstones(connection, call_id)]
        if can_vacuum:
            connection.execute("DELETE FROM entries WHERE call_id = '' AND position < 0")
        else:
            _delete_interior_tombstones(connection, row_ids)
    if can_vacuum:
        connection.execute("VACUUM")


def _write_tombstones(connection: sqlite3.Connection, call_id: str) -> list[int]:
    """Overwrite the rows of `call_id`, and return their row ids. `written_at` keeps its length, on which
    `_MARGIN_ROWS` depends.
    """
    condition = "call_id = ? AND position >= 0"
    rows = connection.execute(f"SELECT rowid FROM entries WHERE {condition}", (call_id,)).fetchall()
    changes = "call_id = '', position = -rowid, written_at = '0000-00-00 00:00:00', entry = '', checksum = 0"
    connection.execute(f"UPDATE entries SET {changes} WHERE {condition}", (call_id,))
    return [row_id for (row_id,) in rows]


def _delete_interior_tombstones(connection: sqlite3.Connection, row_ids: Sequence[int]) -> None:
    """Free the pages of each run of tombstones around `row_ids`, except `_MARGIN_ROWS` at either end."""
    bounds_query = """SELECT
        coalesce((SELECT max(rowid) FROM entries WHERE rowid < :row_id AND position >= 0), 0),
        coalesce(
            (SELECT min(rowid) FROM entries WHERE rowid > :row_id AND position >= 0),
            (SELECT max(rowid) + 1 FROM entries)
        )"""
    statement = """DELETE FROM entries
        WHERE rowid >= (SELECT rowid FROM entries WHERE rowid > :start ORDER BY rowid LIMIT 1 OFFSET :margin)
        AND rowid <= (SELECT rowid FROM entries WHERE rowid < :end ORDER BY rowid DESC LIMIT 1 OFFSET :margin)
    """
    end = 0
    for row_id in sorted(row_ids):
        if row_id > end:
            start, end = connection.execute(bounds_query, {"row_id": row_id}).fetchone()
            if end - start > 2 * _MARGIN_ROWS:
                connection.execute(statement, {"start": start, "end": end, "margin": _MARGIN_ROWS})
