"""`cueline timeline`: the file that it writes, and the paths and traces that it rejects."""

import os
import re
import stat

import pytest

from cueline.cli import main
from cueline.messages.turns import UserSpeechStarted
from cueline.trace.format import FORMAT_VERSION
from tests.support.commands import USAGE_ERROR_EXIT_CODE
from tests.support.scripted_session import BOOK_UTTERANCE, BOOKED_RULE
from tests.timeline.traces import record_booking_trace, record_trace


@pytest.fixture(autouse=True)
def _disable_logging_setup(monkeypatch):
    """The log sink would outlive the test, and keep writing to its captured output."""
    monkeypatch.setattr("cueline.cli.start_logging", lambda **_: None)


@pytest.fixture
def trace(tmp_path):
    return record_booking_trace(tmp_path)


@pytest.fixture
def run_failing_command(capsys):
    """A function that runs the command, asserts that it fails with one line, and returns that line."""

    def run_command(*arguments):
        assert main(["timeline", *map(str, arguments)]) == USAGE_ERROR_EXIT_CODE
        [error_line] = capsys.readouterr().err.splitlines()
        return error_line

    return run_command


def test_page_is_written_beside_trace_and_references_no_external_resource(trace, capsys):
    assert main(["timeline", str(trace)]) == 0
    page = trace.with_suffix(".html")
    assert capsys.readouterr().out == f"{page}\n"
    assert "Anything free on Tuesday?" in page.read_text()
    assert not re.search(r"https?:|\b(src|href)=|url\(|@import", page.read_text())
    assert sorted(trace.parent.iterdir()) == [page, trace]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
def test_page_gets_permissions_of_trace_when_replacing_world_readable_file(trace, mode):
    page = trace.with_name("old.html")
    page.write_text("<!DOCTYPE html>old")
    page.chmod(0o666)
    trace.chmod(mode)
    assert main(["timeline", str(trace), "-o", str(page)]) == 0
    assert stat.S_IMODE(page.stat().st_mode) == mode
    assert page.read_text().startswith("<!doctype html>")


@pytest.mark.parametrize(
    "create_link", [None, os.symlink, os.link], ids=["same path", "symlink", "hard link"]
)
def test_trace_is_not_overwritten(trace, run_failing_command, create_link):
    original_content = trace.read_bytes()
    page = trace
    if create_link:
        page = trace.with_name("link.html")
        create_link(trace, page)
    assert "is the trace itself" in run_failing_command(trace, "-o", page)
    assert trace.read_bytes() == original_content


def test_trace_at_default_output_path_is_not_overwritten(trace, run_failing_command):
    assert "is the trace itself" in run_failing_command(trace.rename(trace.with_suffix(".html")))


def test_other_trace_is_not_overwritten(trace, run_failing_command):
    other_trace = trace.with_name("other.jsonl")
    other_trace.write_bytes(trace.read_bytes())
    assert "is another trace" in run_failing_command(trace, "-o", other_trace)
    assert other_trace.read_bytes() == trace.read_bytes()


def test_non_html_file_is_not_overwritten(trace, run_failing_command):
    text_file = trace.with_name("notes.txt")
    text_file.write_text("Call Ana back.")
    assert "not an HTML page" in run_failing_command(trace, "-o", text_file)
    assert text_file.read_text() == "Call Ana back."


def test_unusable_output_path_is_reported(trace, run_failing_command, tmp_path):
    assert "is a directory" in run_failing_command(trace, "-o", tmp_path)
    page = tmp_path / "missing" / "page.html"
    assert "cannot be written: No such file" in run_failing_command(trace, "-o", page)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in run_failing_command(trace, "-o", tmp_path / "pipe")


@pytest.mark.parametrize(
    ("original_text", "replacement", "expected_pattern"),
    [
        ('"cueline-trace"', '"other"', "not a Cueline trace"),
        (f'"version":{FORMAT_VERSION},', '"version":99,', "upgrade"),
        (f'{{"type":"{UserSpeechStarted.__name__}"', "{{", r"line \d+ is damaged"),
        ('"stage":"paused"', '"stage":7', r"line \d+ cannot be drawn: .*stage"),
    ],
)
def test_invalid_trace_is_reported_and_no_page_is_written(
    trace, run_failing_command, original_text, replacement, expected_pattern
):
    trace.write_text(trace.read_text().replace(original_text, replacement, 1))
    assert re.search(expected_pattern, run_failing_command(trace))
    assert list(trace.parent.iterdir()) == [trace]


def test_missing_trace_is_reported(run_failing_command, tmp_path):
    assert run_failing_command(tmp_path / "missing.jsonl").endswith(
        "missing.jsonl: No such file or directory"
    )


def test_sensitive_tool_call_is_redacted(tmp_path):
    rules = [BOOKED_RULE, {"call": [{"tool": "book", "args": {"card": "four-two"}}]}]
    tools = {"book": {"sensitive": True, "returns": "zebra"}}
    trace = record_trace(tmp_path, BOOK_UTTERANCE, tools=tools, model=rules)
    assert main(["timeline", str(trace)]) == 0
    page = trace.with_suffix(".html").read_text()
    assert "[withheld]" in page
    assert not any(secret in page for secret in ("four-two", "zebra", "sealed"))
