"""Seeds are deterministic and keep the guarantees, and a failing seed shrinks to a small scenario."""

import os
import subprocess
import sys

import pytest

from cueline.simulator import fuzz, parse_scenario, simulate
from cueline.simulator.fuzzer.generator import generate_scenario
from cueline.simulator.scenario import serialize_scenario
from tests.support.mutations import disable_duplicate_detection


def test_first_thousand_seeds_pass_and_cover_every_fault_and_feature():
    report = fuzz(seeds=1000).check()
    assert report.calls == 1000
    assert [name for name, count in {**report.faults, **report.features}.items() if not count] == []


def test_seed_result_does_not_depend_on_hash_seed():
    script = (
        "from cueline.simulator import simulate\n"
        "from cueline.simulator.fuzzer.generator import generate_scenario\n"
        "for seed in range(30): print(simulate(generate_scenario(seed)).encode_json())"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": hash_seed}
        )
        for hash_seed in "12"
    }
    assert len(outputs) == 1


def test_generated_scenario_round_trips_through_toml():
    for seed in range(100):
        scenario = generate_scenario(seed)
        assert serialize_scenario(parse_scenario(serialize_scenario(scenario))) == serialize_scenario(
            scenario
        )


def test_shrunk_scenario_is_small_and_fails_only_with_the_mutation(monkeypatch):
    with monkeypatch.context() as patch:
        disable_duplicate_detection(patch)
        report = fuzz(seeds=20)
        failure = report.failures[0]
        toml_text = serialize_scenario(failure.scenario)
        assert failure.guarantee == "writes once"
        assert failure.violation in simulate(parse_scenario(toml_text)).violations
    assert len(toml_text.splitlines()) < min(
        30, len(serialize_scenario(generate_scenario(failure.seed)).splitlines()) / 2
    )
    assert simulate(parse_scenario(toml_text)).violations == []
    with pytest.raises(AssertionError, match=r"of 20 calls failed\n\ntitle = "):
        report.check()


@pytest.mark.parametrize("options", [{"seeds": 0}, {"first_seed": -1}, {"real_tools": "writes"}])
def test_invalid_option_raises_value_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fuzz(**options)
