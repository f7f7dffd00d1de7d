"""Writing and reading trace files, and the differences that a replay reports."""

import asyncio
import base64
import errno
import json
import re

import msgspec
import pytest

from cueline import Agent, Settings, Trace, Transcript
from cueline.actors.replies import chat_context
from cueline.actors.tools.scheduler import ToolScheduler
from cueline.messages.base import TimerSet
from cueline.messages.tools import ToolStarted
from cueline.messages.turns import TextTyped
from cueline.simulator import run_virtual
from cueline.simulator.fakes import SPEECH_FRAME, CommandLLM
from cueline.trace import TraceError, read_trace, recorder
from cueline.trace.format import AudioSent, CallerAudio
from cueline.trace.replay import replay
from tests.support.clinic import Clinic, read_errors
from tests.support.commands import assert_one_line_error, run_cli
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


async def run_booking(trace, **options):
    async with open_session(Clinic().agent, llm=CommandLLM(), trace=trace, **options) as (session, transport):
        await session.wait_idle()
        await transport.send_speech(400, Transcript("book Tuesday.", final=True))
        await asyncio.sleep(1.5)
        await run_text_turn(session, "Hello?")
    return session


@pytest.fixture
def trace_path(tmp_path):
    return run_virtual(run_booking(tmp_path / "call.jsonl")).trace_path


def test_no_trace_is_written_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_virtual(run_booking(None)).trace_path is None
    assert list(tmp_path.iterdir()) == []


def test_audio_is_recorded_only_if_requested(trace_path, tmp_path):
    assert b'"pcm"' not in trace_path.read_bytes()
    audio_trace_path = run_virtual(run_booking(Trace(tmp_path / "audio.jsonl", audio=True))).trace_path
    messages = [line.message for line in read_trace(audio_trace_path).lines]
    caller_frames = [
        base64.b64decode(message["pcm"]) for message in messages if message["type"] == CallerAudio.__name__
    ]
    agent_chunks = [message["speech"] for message in messages if message["type"] == AudioSent.__name__]
    assert caller_frames.count(SPEECH_FRAME) == 20
    assert agent_chunks
    assert all(len(base64.b64decode(chunk["pcm"])) == chunk["byte_count"] for chunk in agent_chunks)
    assert replay(audio_trace_path).difference is None


def test_call_id_cannot_escape_directory_and_no_file_is_overwritten(tmp_path):
    paths = [run_virtual(run_booking(f"{tmp_path}/traces/", call_id="../../x")).trace_path for _ in range(2)]
    assert [file.name for file in paths] == ["______x.jsonl", "______x.2.jsonl"]
    assert set(tmp_path.rglob("*.jsonl")) == set(paths) == set((tmp_path / "traces").iterdir())
    assert {file.stat().st_mode & 0o777 for file in paths} == {0o600}


def test_invalid_path_raises_trace_error(tmp_path):
    with pytest.raises(TraceError, match=r"missing/call\.jsonl: cannot write a file there"):
        run_virtual(run_booking(tmp_path / "missing" / "call.jsonl"))


@use_virtual_time
async def test_full_disk_ends_trace_but_not_session(tmp_path, monkeypatch):
    def raise_disk_full(file, *_, **__):
        file.close()
        raise OSError(errno.ENOSPC, "No space left")

    async with open_session(Agent(), trace=tmp_path) as (session, transport):
        monkeypatch.setattr(recorder, "_write_lines", raise_disk_full)
        await asyncio.sleep(1)
        await run_text_turn(session)
    assert transport.played_text == "All done."
    assert await read_errors(session) == [
        ("trace", f"{session.trace_path}: No space left, so the trace ends here")
    ]


def test_trace_truncated_at_any_line_is_read_and_replayed(trace_path):
    content = trace_path.read_bytes()
    line_ends = [match.end() for match in re.finditer(b"\n", content)]
    assert not read_trace(trace_path).is_truncated
    for line_count, line_end in enumerate(line_ends[:-1]):
        partial_line_bytes = line_count % 3 * 7
        zero_padding = bytes(line_count % 2 * 50)  # a power failure may leave zeros
        trace_path.write_bytes(content[: line_end + partial_line_bytes] + zero_padding)
        result = replay(trace_path)
        assert result.difference is None, line_count
        assert result.is_cut_short, line_count
        assert len(read_trace(trace_path).lines) == line_count


@pytest.mark.parametrize(
    ("corrupt_content", "expected_error"),
    [
        (lambda data: data.replace(b'"version":2', b'"version":3', 1), "it has format 3"),
        (lambda data: data.replace(b"\n[", b"\n?", 1), "line 2 is damaged"),
        (
            lambda data: data.replace(b'"outside",{"type":"Transcript"', b'"outside",{"type":"X"'),
            "no message 'X'",
        ),
        (lambda data: data[:40], "ends within its first line"),
        (lambda _: b"", "ends within its first line"),
        (lambda _: b"RIFF\xff\xfe", "not a Cueline trace"),
    ],
)
def test_newer_or_damaged_trace_is_rejected_and_unchanged(trace_path, corrupt_content, expected_error):
    corrupted_content = corrupt_content(trace_path.read_bytes())
    trace_path.write_bytes(corrupted_content)
    with pytest.raises(TraceError, match=expected_error):
        replay(trace_path)
    assert trace_path.read_bytes() == corrupted_content


def test_changed_decision_is_first_difference(trace_path, monkeypatch):
    monkeypatch.setattr(chat_context, "IN_PROGRESS_NOTE", "Wait.")
    difference = replay(trace_path).difference
    assert [field for field, _, _ in difference.fields] == ["request.checksum"]
    assert difference.cause.message == msgspec.to_builtins(TextTyped("Hello?"))
    assert json.loads(trace_path.read_text().splitlines()[difference.line - 1]) == list(difference.recorded)


def test_omitted_decision_is_difference(trace_path, monkeypatch):
    monkeypatch.setattr(ToolScheduler, "_start_execution", lambda *_: None)
    assert replay(trace_path).difference.recorded.message["type"] == ToolStarted.__name__


@pytest.mark.parametrize("delta_ms", [-100, 100])
def test_changed_endpointing_delay_differs_where_timer_is_set(trace_path, delta_ms):
    default_ms = Settings().finished_wait_ms
    trace_path.write_text(
        trace_path.read_text().replace(
            f'"finished_wait_ms":{default_ms}', f'"finished_wait_ms":{default_ms + delta_ms}'
        )
    )
    [(field, recorded_ms, replayed_ms)] = replay(trace_path).difference.fields
    assert (field,) == TimerSet.__struct_fields__
    assert replayed_ms - recorded_ms == delta_ms


def test_new_exception_is_difference(trace_path, monkeypatch):
    monkeypatch.setattr(ToolScheduler, "_start_execution", lambda *_: 1 / 0)
    assert isinstance(replay(trace_path).difference.error, ZeroDivisionError)


def test_recorded_crash_recurs_until_bug_is_fixed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ToolScheduler, "_start_execution", lambda *_: 1 / 0)
        trace_path = run_virtual(run_booking(tmp_path)).trace_path
        result = replay(trace_path)
    assert result.difference is None
    assert type(result.crashes[0][1]) is ZeroDivisionError
    assert replay(trace_path).crashes[0][1] is None


def test_replay_command_reports_result_and_exit_code(trace_path):
    process = run_cli("replay", trace_path)
    assert process.returncode == 0
    assert process.stdout[:14] == "No difference:"

    trace_path.write_text(trace_path.read_text().replace('"write_wait_ms":700', '"write_wait_ms":900'))
    process = run_cli("replay", trace_path)
    assert process.returncode == 1
    assert process.stdout[:26] == "The first difference is at"
    difference = json.loads(run_cli("replay", trace_path, "--json").stdout)["difference"]
    assert f"line {difference['line']}." in process.stdout

    assert_one_line_error(run_cli("replay", trace_path.with_name("none")), "none: No such file")
