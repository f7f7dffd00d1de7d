"""A SQLite journal under WAL damage, bursts of calls, several writers and `forget`."""

import asyncio
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from cueline import JournalError, SQLiteJournal
from cueline.journal import database, erasure
from cueline.simulator.fakes import CommandLLM
from tests.support.clinic import Clinic, get_history_tool_outputs
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time
from tests.support.paths import GOLDEN_DIRECTORY

GOLDEN_JOURNAL = GOLDEN_DIRECTORY / "journal-1.sqlite"


def copy_directory(source, destination):
    """Copy in a child process, because closing a descriptor in this one would release SQLite's locks."""
    script = "import shutil, sys; shutil.copytree(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, source, destination], check=True)


def read_files(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


@pytest.fixture
def journal_path(tmp_path):
    (tmp_path / "live").mkdir()
    return tmp_path / "live" / "calls.db"


@pytest.mark.parametrize(
    "damage_wal",
    [
        Path.unlink,
        lambda wal: wal.write_bytes(wal.read_bytes()[:40]),
        lambda wal: wal.write_bytes(random.Random(0).randbytes(10_000)),
    ],
    ids=["deleted", "truncated", "corrupted"],
)
@use_virtual_time
async def test_wal_damage_does_not_repeat_a_write(journal_path, tmp_path, damage_wal):
    clinic = Clinic()
    async with open_session(clinic.agent, llm=CommandLLM(), journal=journal_path, call_id="c1") as (
        session,
        _,
    ):
        await run_text_turn(session, "book")
        await asyncio.sleep(1)
        copy_directory(journal_path.parent, tmp_path / "killed")
    damage_wal(tmp_path / "killed" / "calls.db-wal")
    options = {"journal": tmp_path / "killed" / "calls.db", "call_id": "c1"}
    async with open_session(clinic.agent, llm=CommandLLM(), **options) as (session, _):
        await run_text_turn(session, "book")
    assert clinic.booked_days == ["Tuesday"]
    assert get_history_tool_outputs(session)[0] == "Booked Tuesday."


@pytest.mark.parametrize("is_writer_alive", [True, False])
@use_virtual_time
async def test_version_1_journal_with_rows_in_wal_is_read_completely(journal_path, tmp_path, is_writer_alive):
    shutil.copy(GOLDEN_JOURNAL, journal_path)
    with closing(sqlite3.connect(journal_path, isolation_level=None)) as old_writer:
        old_writer.execute("PRAGMA journal_mode = WAL")
        old_writer.execute("UPDATE entries SET call_id = 'only-in-wal'")
        expected_rows = [row for (row,) in old_writer.execute("SELECT CAST(entry AS BLOB) FROM entries")]
        copy_directory(journal_path.parent, tmp_path / "killed")
        assert (tmp_path / "killed" / "calls.db-wal").stat().st_size > 0
        journal = SQLiteJournal(journal_path if is_writer_alive else tmp_path / "killed" / "calls.db")
        assert await journal.read("only-in-wal") == expected_rows
        assert await journal.append("only-in-wal", [b"next"]) == len(expected_rows) + 1
        assert journal.path.with_suffix(".db-wal").stat().st_size == 0
        await journal.close()


@use_virtual_time
async def test_append_and_forget_fail_while_a_reader_blocks_the_checkpoint(journal_path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_SECONDS", 0.05)
    journal = SQLiteJournal(journal_path)
    await journal.append("a", [b"transcript"])
    with closing(sqlite3.connect(journal_path)) as reader:
        reader.executescript("BEGIN; SELECT * FROM entries")
        with pytest.raises(JournalError, match="held a transaction open"):
            await journal.append("b", [b"row"])
        with pytest.raises(JournalError, match="held a transaction open"):
            await journal.forget("a")
    await journal.forget("a")
    assert b"transcript" not in read_files(journal_path.parent)
    await journal.close()


def test_burst_of_500_new_calls_shares_commits(journal_path, monkeypatch):
    commits = []
    connect = sqlite3.connect

    def delay_commit(statement):
        if statement == "COMMIT":
            commits.append(statement)
            time.sleep(0.06)

    def connect_with_slow_commits(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(delay_commit)
        return connection

    async def open_call(call_id):
        async with open_session(journal=journal_path, call_id=call_id):
            pass

    async def run_burst():
        await asyncio.gather(*(open_call(f"c{index}") for index in range(500)))
        journal = SQLiteJournal(journal_path)
        call_ids = await journal.calls()
        await journal.close()
        return call_ids

    monkeypatch.setattr(sqlite3, "connect", connect_with_slow_commits)
    assert len(asyncio.run(run_burst())) == 500
    assert 0 < len(commits) < 100


@use_virtual_time
async def test_invalid_request_does_not_fail_its_batch(journal_path):
    journal = SQLiteJournal(journal_path)
    appends = (journal.append(call_id, [b"x", b"y"]) for call_id in ("a", "\ud800", "a", "b\0c"))
    results = await asyncio.gather(*appends, return_exceptions=True)
    assert isinstance(results.pop(1), UnicodeEncodeError)
    assert results == [2, 4, 2]
    reads = await asyncio.gather(journal.read("a", 3), journal.read("b"), journal.read("b\0c"))
    assert reads == [[b"y"], [], [b"x", b"y"]]
    await journal.close()


@use_virtual_time
async def test_concurrent_connections_get_distinct_positions(journal_path):
    async def append_rows(journal):
        row_counts = [await journal.append("shared", [b"row"]) for _ in range(20)]
        await journal.close()
        return row_counts

    results = await asyncio.gather(*(append_rows(SQLiteJournal(journal_path)) for _ in range(4)))
    assert sorted(count for row_counts in results for count in row_counts) == list(range(1, 81))


@pytest.mark.parametrize("is_large_file", [False, True])
@use_virtual_time
async def test_forget_leaves_no_copy_of_interleaved_rows(journal_path, monkeypatch, is_large_file):
    if is_large_file:
        monkeypatch.setattr(erasure, "MAX_VACUUM_BYTES", 0)
    rng = random.Random(0)
    journal = SQLiteJournal(journal_path)
    rows = []
    for index in range(4000):
        call_index = rng.randrange(index // 100, index // 100 + 15)
        rows.append(
            (f"id-{call_index}.", f"text-{call_index}.".encode() * rng.choice([5, 10, 20, 40, 100, 600]))
        )
    await asyncio.gather(*(journal.append(call_id, [entry]) for call_id, entry in rows))
    call_ids = await journal.calls()
    retained_id = call_ids.pop(3)
    rng.shuffle(call_ids)
    for call_id in call_ids:
        await journal.forget(call_id)
        content = read_files(journal_path.parent)
        assert call_id.replace("id", "text").encode() not in content
        assert is_large_file or call_id.encode() not in content
    assert await journal.calls() == [retained_id]
    assert await journal.read(retained_id) == [entry for call_id, entry in rows if call_id == retained_id]
    await journal.close()
    with closing(sqlite3.connect(journal_path)) as connection:
        assert connection.execute("SELECT count(*) FROM entries").fetchone()[0] < 3000
