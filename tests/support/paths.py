"""Directories that tests read from."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
SCENARIO_DIRECTORY = REPOSITORY_ROOT / "tests" / "scenarios"
GOLDEN_DIRECTORY = REPOSITORY_ROOT / "tests" / "recovery" / "golden"
