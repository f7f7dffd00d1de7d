"""The `--journal` and `--trace` options."""

import asyncio

import pytest

from cueline.cli import main
from cueline.simulator import run_virtual
from tests.support import echo_agent
from tests.support.audio_files import write_tone
from tests.support.commands import assert_one_line_error, run_cli


def test_call_command_resumes_by_call_id(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(asyncio, "run", run_virtual)
    monkeypatch.setattr("cueline.cli.start_logging", lambda **_: None)
    write_tone(tmp_path / "in.wav")
    (tmp_path / "agent.py").write_text(
        f"from {echo_agent.__name__} import Agent, llm, stt, tts, vad\nagent = Agent(greeting='Hello.')"
    )
    command = "call in.wav --agent agent.py --journal calls.db --call-id c1 --trace call.jsonl --trace-audio"
    for trace_name, expects_resume in (("call.jsonl", False), ("call.2.jsonl", True)):
        assert main(command.split()) == 0
        output = capsys.readouterr().out
        assert ("resumed after" in output) == expects_resume
        assert f"goes to {trace_name}" in output
        assert 'CallerAudio","pcm' in (tmp_path / trace_name).read_text()


@pytest.mark.parametrize(
    ("subcommand", "options", "expected_text"),
    [
        ("call", ["--trace-audio"], "--trace-audio needs --trace"),
        ("call", ["--trace", "missing/call.jsonl"], "cannot write a file there"),
        ("serve", ["--trace", "in.wav"], "directory cannot be created"),
        ("serve", ["--journal", "in.wav"], "is not a journal"),
        ("livekit", ["--journal", "missing/calls.db"], "No such file"),
    ],
)
def test_invalid_option_stops_the_command_before_any_model_loads(
    subcommand, options, expected_text, tmp_path, monkeypatch
):
    write_tone(tmp_path / "in.wav")
    placeholder_variables = {
        "LIVEKIT_URL": "ws://127.0.0.1:1",
        "LIVEKIT_API_KEY": "-",
        "LIVEKIT_API_SECRET": "-",
    }
    for name, value in placeholder_variables.items():
        monkeypatch.setenv(name, value)
    input_file = "in.wav" if subcommand == "call" else "no-such-agent.py"
    assert_one_line_error(run_cli(subcommand, input_file, *options, cwd=tmp_path), expected_text)
    assert list(tmp_path.iterdir()) == [tmp_path / "in.wav"]
