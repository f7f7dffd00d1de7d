"""The `cueline fuzz` command."""

import json

import pytest

from cueline.cli import main
from tests.support.commands import run_cli
from tests.support.mutations import disable_duplicate_detection

AGENT_SOURCE = '''
from pathlib import Path
from cueline import Agent

print("loading")

async def order(item: str) -> str:
    """Order something."""
    Path(__file__).with_name("ordered").touch()
    return item

agent = Agent(tools=[order])
'''


@pytest.fixture
def agent_path(tmp_path):
    (tmp_path / "shop.py").write_text(AGENT_SOURCE)
    return tmp_path / "shop.py"


def test_stdout_has_only_json_and_writes_run_only_with_real_tools_all(agent_path):
    process = run_cli("fuzz", "--seeds", 20, "--json", "--agent", agent_path)
    report = json.loads(process.stdout)
    assert process.returncode == 0
    assert report["calls"] == 20
    assert report["violations"] == 0
    assert report["faults"]["overlap"] > 0
    assert not agent_path.with_name("ordered").exists()
    assert run_cli("fuzz", "--seeds", 20, "--agent", agent_path, "--real-tools", "all").returncode == 0
    assert agent_path.with_name("ordered").exists()


def test_seed_without_seeds_runs_one_session():
    assert "1 call, 0 with a violation" in run_cli("fuzz", "--seed", 7).stdout


def test_saved_failure_is_reproduced_by_simulate(agent_path, monkeypatch, capsys):
    monkeypatch.setattr("cueline.cli.start_logging", lambda **_: None)
    disable_duplicate_detection(monkeypatch)
    output_directory = agent_path.parent / "failures"
    path_options = ["--agent", str(agent_path), "--out", str(output_directory)]
    assert main(["fuzz", "--seeds", "6", "--json", *path_options]) == 1
    failure = json.loads(capsys.readouterr().out)["failures"][0]
    assert failure["file"] == str(output_directory / f"fuzz-{failure['seed']}.toml")
    assert main(["simulate", failure["file"]]) == 1
    assert failure["violation"] in capsys.readouterr().out
    assert not agent_path.with_name("ordered").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--seeds", "0"], "1 or more"),
        (["--seed", "x"], "whole number"),
        (["--real-tools", "all"], "needs --agent"),
        (["--agent", "missing.py"], "No such file"),
        (["--out", __file__], "cannot save"),
    ],
)
def test_invalid_option_prints_an_error_without_a_traceback(arguments, expected_text):
    process = run_cli("fuzz", *arguments)
    assert process.returncode == 2
    assert expected_text in process.stderr
    assert "Traceback" not in process.stderr
