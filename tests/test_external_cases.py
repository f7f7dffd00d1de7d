"""Runs the scenarios and regression scripts that are kept beside the repository, where they exist."""

import subprocess
import sys
from pathlib import Path

import pytest

from cueline.simulator import simulate

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"
CASES_DIRECTORY = SHARED_DIRECTORY / "cases" / "defaults"
SCENARIO_PATHS = sorted([*CASES_DIRECTORY.glob("*.toml"), *SHARED_DIRECTORY.glob("scenarios/*.toml")])

pytestmark = pytest.mark.skipif(not CASES_DIRECTORY.is_dir(), reason=f"{CASES_DIRECTORY} is missing")


@pytest.mark.parametrize("path", SCENARIO_PATHS, ids=lambda path: path.stem)
def test_scenario_passes(path):
    assert simulate(path).problems == []


@pytest.mark.parametrize("path", sorted(CASES_DIRECTORY.glob("*.py")), ids=lambda path: path.stem)
def test_script_exits_with_status_zero(path, tmp_path):
    process = subprocess.run(
        [sys.executable, path], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
