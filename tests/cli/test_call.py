"""The `cueline call` command."""

import asyncio
import json
import subprocess
import sys
import wave

import pytest

from cueline.cli import main
from cueline.providers.segmented_stream import SegmentedSTTStream
from cueline.simulator import run_virtual
from tests.support.audio_files import write_tone
from tests.support.commands import assert_one_line_error, run_cli

SLOW_STT_AGENT_SOURCE = """
import asyncio
from cueline import Agent, Speech
from cueline.providers.energy import EnergyVAD
from cueline.simulator.fakes import FakeLLM
from {stream_class.__module__} import {stream_class.__name__}

class SlowSTT:
    def open(self):
        return {stream_class.__name__}(self.transcribe)

    async def transcribe(self, pcm):
        await asyncio.sleep({stt_latency_seconds})
        return "When do you close?"

class ConstantTTS:
    async def synthesize(self, text):
        yield Speech(bytes([0, 32]) * 8000, 16_000)

stt = SlowSTT()
llm = FakeLLM("At five.", latency_ms=0)
tts = ConstantTTS()
vad = EnergyVAD()
agent = Agent()
"""


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [(None, "No such file"), (b"", "empty"), (b"Dear Sir or Madam" * 99, "not audio")],
    ids=["missing", "empty", "text"],
)
def test_invalid_recording_is_a_one_line_error(tmp_path, content, expected_text):
    if content is not None:
        (tmp_path / "in.wav").write_bytes(content)
    assert_one_line_error(run_cli("call", tmp_path / "in.wav"), expected_text)


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("def broken(:", "SyntaxError"),
        ("\nimport not_a_module", "line 2: ModuleNotFoundError"),
        ("x = 1", "name its Agent"),
        ("agent = 3", "gives int"),
        ("async def agent():\n    raise KeyError('TOKEN')", "line 2: KeyError: 'TOKEN'"),
    ],
)
def test_invalid_agent_file_is_a_one_line_error(tmp_path, source, expected_text):
    (tmp_path / "agent.py").write_text(source)
    recording_path = write_tone(tmp_path / "in.wav")
    assert_one_line_error(run_cli("call", recording_path, "--agent", tmp_path / "agent.py"), expected_text)


def test_output_path_is_validated_before_the_session(tmp_path):
    recording_path = write_tone(tmp_path / "in.wav")
    assert_one_line_error(run_cli("call", recording_path, "--out", recording_path), "overwrite the recording")
    assert_one_line_error(
        run_cli("call", recording_path, "--out", tmp_path / "missing" / "out.wav"), "cannot write"
    )


def test_missing_extra_error_has_the_install_command(tmp_path):
    (tmp_path / "av.py").write_text("raise ModuleNotFoundError(name='av')")
    process = run_cli("call", "in.wav", cwd=tmp_path)
    assert_one_line_error(process, "av is not installed. Run: pip install 'cueline[local]'")


def test_importing_the_cli_imports_no_model_library():
    script = "import sys, cueline.cli; print({'numpy', 'httpx', 'av', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("stt_latency_seconds", [0.3, 8, 25])
def test_call_waits_for_a_slow_transcript(stt_latency_seconds, tmp_path, monkeypatch, capsys):
    agent_source = SLOW_STT_AGENT_SOURCE.format(
        stream_class=SegmentedSTTStream, stt_latency_seconds=stt_latency_seconds
    )
    (tmp_path / "agent.py").write_text(agent_source)
    with wave.open(str(tmp_path / "in.wav"), "wb") as recording:
        recording.setparams((1, 2, 16_000, 0, "NONE", ""))
        recording.writeframes(bytes([0, 32, 0, 224]) * 12_000)
    monkeypatch.setattr(asyncio, "run", run_virtual)
    monkeypatch.setattr("cueline.cli.start_logging", lambda **_: None)
    exit_code = main(["call", str(tmp_path / "in.wav"), "--agent", str(tmp_path / "agent.py"), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["turns"] == ["When do you close?"]
    assert report["history"][-1]["content"] == "At five."
    assert report["violations"] == []
    assert exit_code == 0
