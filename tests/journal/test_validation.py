"""The files and rows that a journal accepts, and those that it rejects."""

import asyncio
import json
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from cueline import JournalError, SQLiteJournal
from cueline.journal import read_call
from cueline.simulator import run_virtual
from cueline.simulator.fakes import CommandLLM
from tests.support.clinic import Clinic, MemoryJournal
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time

PAGE_BYTES = 4096


async def run_booking(journal, call_id="c1"):
    """Run a session with one write, and return its history."""
    async with open_session(Clinic().agent, llm=CommandLLM(), journal=journal, call_id=call_id) as (
        session,
        _,
    ):
        await run_text_turn(session, "book")
    return session.history


@pytest.fixture
def journal_path(tmp_path):
    run_virtual(run_booking(tmp_path / "calls.db"))
    return tmp_path / "calls.db"


def corrupt_with_sql(statement):
    def execute_statement(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(statement)

    return execute_statement


def corrupt_bytes(transform):
    return lambda path: path.write_bytes(transform(path.read_bytes()))


@pytest.mark.parametrize(
    ("corrupt_file", "expected_error"),
    [
        (
            corrupt_with_sql("PRAGMA user_version = 3"),
            "has format 3, and this Cueline reads up to 2; upgrade it",
        ),
        (corrupt_with_sql("PRAGMA application_id = 0"), "another application's database"),
        (
            corrupt_with_sql("DELETE FROM entries WHERE position = 3"),
            "damaged at row 4: a row before it is missing",
        ),
        (corrupt_with_sql("DROP TABLE entries"), "is damaged"),
        (corrupt_bytes(lambda data: data.replace(b"Tuesday", b"Tuesdax")), "has changed"),
        (corrupt_bytes(lambda data: data[:-100]), "is damaged"),
        (corrupt_bytes(lambda data: data[:-PAGE_BYTES]), "is damaged"),
        (
            corrupt_bytes(lambda data: data[:PAGE_BYTES] + b"\xff" * PAGE_BYTES + data[2 * PAGE_BYTES :]),
            "is damaged",
        ),
        (corrupt_bytes(lambda _: b"plain text"), "is not a journal"),
        (corrupt_bytes(lambda _: b"x" * PAGE_BYTES), "is not a journal"),
    ],
)
def test_newer_or_damaged_file_is_rejected_and_unchanged(journal_path, corrupt_file, expected_error):
    corrupt_file(journal_path)
    original_content = journal_path.read_bytes()
    with pytest.raises(JournalError, match=expected_error):
        run_virtual(run_booking(journal_path))
    assert journal_path.read_bytes() == original_content


@pytest.mark.parametrize(
    ("changed_fields", "expected_error"),
    [({"version": 3}, "has format 3"), ({"entry": {"type": "Nonsense"}}, "damaged at row 3")],
)
@use_virtual_time
async def test_custom_journal_with_newer_or_damaged_row_is_rejected_and_unchanged(
    changed_fields, expected_error
):
    journal = MemoryJournal()
    await run_booking(journal)
    journal.rows[2] = json.dumps(json.loads(journal.rows[2]) | changed_fields).encode()
    original_rows = journal.rows.copy()
    with pytest.raises(JournalError, match=expected_error):
        await run_booking(journal)
    assert journal.rows == original_rows


@pytest.mark.parametrize(
    ("relative_path", "expected_error"), [("missing/calls.db", "No such file"), ("", "is not a file")]
)
def test_error_names_unusable_path(tmp_path, relative_path, expected_error):
    with pytest.raises(JournalError, match=f"{tmp_path}.*{expected_error}"):
        run_virtual(run_booking(tmp_path / relative_path))


def test_file_is_owner_only_and_no_wal_file_remains(journal_path):
    assert stat.S_IMODE(journal_path.stat().st_mode) == 0o600
    assert list(journal_path.parent.iterdir()) == [journal_path]


@use_virtual_time
async def test_no_statement_runs_on_loop_thread(tmp_path, monkeypatch):
    statement_threads = set()
    original_connect = sqlite3.connect

    def connect_with_tracing(*args, **options):
        connection = original_connect(*args, **options)
        connection.set_trace_callback(lambda _: statement_threads.add(threading.current_thread()))
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_tracing)
    await run_booking(tmp_path / "calls.db")
    assert statement_threads
    assert threading.current_thread() not in statement_threads


@use_virtual_time
async def test_calls_share_file_and_are_deleted_individually(tmp_path):
    journal = SQLiteJournal(tmp_path / "calls.db")
    call_ids = ["a", "../b", "c'; --"]
    histories = await asyncio.gather(*(run_booking(journal, call_id) for call_id in call_ids))
    assert [(await read_call(journal, call_id)).history for call_id in call_ids] == histories
    await journal.forget("a")
    assert sorted(await journal.calls()) == sorted(call_ids[1:])
    with pytest.raises(KeyError):
        await read_call(journal, "a")
    for call_id in call_ids:
        await journal.forget(call_id)
    await journal.close()
    assert b"Tuesday" not in journal.path.read_bytes()
