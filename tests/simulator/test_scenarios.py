"""Runs the scenario files in tests/scenarios."""

import pytest
from msgspec.structs import replace

from cueline.simulator import load_scenario, simulate
from cueline.simulator.scenario import Expectations
from tests.support.paths import REPOSITORY_ROOT, SCENARIO_DIRECTORY

SCENARIO_PATHS = sorted(SCENARIO_DIRECTORY.glob("*.toml"))
FUZZER_FINDING_PATHS = sorted((SCENARIO_DIRECTORY / "fuzzer_findings").glob("*.toml"))
"""These depend on their exact timing, so they are not run with shifted utterances."""
EXAMPLE_PATHS = sorted((REPOSITORY_ROOT / "examples" / "scenarios").rglob("*.toml"))
MAX_SHIFT_MS = 1000


def parametrize_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def shift_utterances(scenario, indices, shift_ms):
    utterances = list(scenario.caller)
    for index in indices:
        utterances[index] = replace(utterances[index], at=utterances[index].at + shift_ms)
    return replace(scenario, caller=tuple(utterances))


@parametrize_paths([*SCENARIO_PATHS, *FUZZER_FINDING_PATHS])
def test_scenario_passes(path):
    assert simulate(path).problems == []


@parametrize_paths([*SCENARIO_PATHS, *FUZZER_FINDING_PATHS, *EXAMPLE_PATHS])
def test_scenario_has_title_and_expectations(path):
    scenario = load_scenario(path)
    assert scenario.title
    assert scenario.expect != Expectations()


@parametrize_paths(SCENARIO_PATHS)
def test_guarantees_hold_when_utterances_are_shifted(path):
    """Shifts each timed utterance separately, and then all of them together."""
    scenario = replace(load_scenario(path), expect=Expectations())
    timed_indices = [index for index, utterance in enumerate(scenario.caller) if utterance.is_timed]
    index_groups = [(index,) for index in timed_indices]
    if len(timed_indices) > 1:
        index_groups.append(tuple(timed_indices))
    is_from_fuzzer = path.read_text().startswith("# Found by the fuzzer.")
    step_ms = 100 if len(timed_indices) > 3 or is_from_fuzzer else 20
    for indices in index_groups:
        earliest_start_ms = min(scenario.caller[index].at for index in indices)
        for shift_ms in range(-MAX_SHIFT_MS, MAX_SHIFT_MS + 1, step_ms):
            if earliest_start_ms + shift_ms >= 0:
                result = simulate(shift_utterances(scenario, indices, shift_ms))
                assert result.violations == [], f"utterances {indices} shifted by {shift_ms} ms"


def test_simulation_is_deterministic():
    assert len({simulate(SCENARIO_PATHS[0]).encode_json() for _ in range(3)}) == 1
