"""Journals and traces as each release wrote them. Users have such files, so these are never regenerated."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from cueline import Agent, SQLiteJournal
from cueline.journal import read_call
from cueline.journal.format import FORMAT_VERSION
from cueline.runtime.dispatcher import EXTERNAL_SOURCE
from cueline.simulator.fakes import CommandLLM
from cueline.timeline import write_timeline
from cueline.trace import read_trace
from cueline.trace.encoding import decode_message, iter_migrated_lines
from cueline.trace.format import READING_SOURCE, get_message_types
from cueline.trace.replay import replay
from tests.recovery.golden_sessions import (
    CALL_ID,
    run_first_session,
    run_resumed_session,
    write_golden_files,
)
from tests.support.clinic import Clinic, get_history_tool_outputs, read_errors
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time
from tests.support.paths import GOLDEN_DIRECTORY

SESSION_DIRECTORIES = sorted(GOLDEN_DIRECTORY.glob("writes-*"))
TRACES = [
    (GOLDEN_DIRECTORY / "trace-1.jsonl", 1),
    *((path / "trace.jsonl", int(path.name.removeprefix("writes-"))) for path in SESSION_DIRECTORIES),
]

for_each_session = pytest.mark.parametrize("directory", SESSION_DIRECTORIES, ids=lambda path: path.name)
for_each_trace = pytest.mark.parametrize(
    ("path", "version"), TRACES, ids=[str(path.relative_to(GOLDEN_DIRECTORY)) for path, _ in TRACES]
)


def load_expected(directory):
    return json.loads((directory / "expected.json").read_bytes())


@use_virtual_time
async def test_version_1_journal_is_read_completely_and_resumes(tmp_path):
    journal = SQLiteJournal(shutil.copy(GOLDEN_DIRECTORY / "journal-1.sqlite", tmp_path))
    with closing(sqlite3.connect(journal.path)) as connection:
        (row_count,) = connection.execute("SELECT count(*) FROM entries").fetchone()
    assert len(await journal.read(CALL_ID)) == row_count
    stored_call = await read_call(journal, CALL_ID)
    expected_history = json.loads((GOLDEN_DIRECTORY / "history-1.json").read_bytes())
    assert [message.to_openai() for message in stored_call.history] == expected_history
    assert [(write.call.name, write.state) for write in stored_call.writes] == [
        ("pay", "done"),
        ("transfer_to_desk", "done"),
        ("book", "done"),
        ("refer", "unknown"),
    ]

    clinic = Clinic()
    agent = Agent(handoffs=[Agent(name="desk", tools=[clinic.book])])
    async with open_session(agent, llm=CommandLLM(), journal=journal, call_id=CALL_ID) as (session, _):
        await run_text_turn(session, "book")
    assert session.agent.name == "desk"
    assert clinic.idempotency_keys == []
    assert await read_errors(session) == []
    assert get_history_tool_outputs(session)[-1].startswith("NOT run")


@for_each_session
@use_virtual_time
async def test_stored_session_resumes_with_idempotency_keys_of_its_release(directory, tmp_path):
    expected = load_expected(directory)
    journal = SQLiteJournal(shutil.copy(directory / "journal.sqlite", tmp_path))
    stored_call = await read_call(journal, CALL_ID)
    assert [message.to_openai() for message in stored_call.history] == expected["history"]

    assert await run_resumed_session(journal) == expected["resumed_session"]

    # The call now has rows of the golden file's version, followed by rows of the current version.
    assert json.loads((await journal.read(CALL_ID))[-1])["version"] == FORMAT_VERSION
    writes = (await read_call(journal, CALL_ID)).writes
    await journal.close()
    executions = expected["first_session"] + expected["resumed_session"]
    assert [write.call.name for write in writes] == [tool_name for tool_name, _ in executions]


@for_each_session
@use_virtual_time
async def test_new_session_has_idempotency_keys_of_each_release(directory, tmp_path):
    assert await run_first_session(tmp_path / "journal.sqlite") == load_expected(directory)["first_session"]


@use_virtual_time
async def test_golden_file_writer_uses_current_version_and_never_overwrites(tmp_path):
    await write_golden_files(tmp_path / "writes")
    assert read_trace(tmp_path / "writes" / "trace.jsonl").header.version == FORMAT_VERSION
    with pytest.raises(FileExistsError):
        await write_golden_files(tmp_path / "writes")


@for_each_trace
def test_read_trace_returns_lines_exactly_as_stored(path, version):
    recording = read_trace(path)
    assert recording.header.version == version
    assert recording.header.call_id == CALL_ID
    assert not recording.is_truncated
    stored_lines = [json.loads(line) for line in path.read_bytes().splitlines()[1:]]
    assert [list(line) for line in recording.lines] == stored_lines


@for_each_trace
def test_stored_inputs_are_decoded_and_replayed(path, version):
    """The actors' decisions may have changed since, so the replay may report a difference."""
    message_types = get_message_types()
    for _, line in iter_migrated_lines(read_trace(path)):
        if line.source in (EXTERNAL_SOURCE, READING_SOURCE):
            message_type = message_types[line.message["type"]]
            assert type(decode_message(line.message, message_type)) is message_type
    result = replay(path)
    assert result.decisions > 0
    assert result.difference is None or result.difference.error is None


@for_each_trace
def test_stored_trace_is_rendered_as_timeline(path, version, tmp_path):
    page = write_timeline(path, tmp_path / "page.html").read_text()
    assert "book: done" in page
    assert "refer: unknown" in page
    assert '"track":"playout"' in page
