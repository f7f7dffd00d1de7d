"""The generator covers every fault, whether or not the runtime keeps its guarantees on it."""

import itertools
from collections import Counter

from cueline.simulator import simulate
from cueline.simulator.fuzzer.coverage import FAULT_NAMES, count_faults
from cueline.simulator.fuzzer.generator import generate_scenario
from cueline.simulator.fuzzer.input_counts import INPUT_KINDS, count_inputs
from tests.support.scenarios import build_utterance, run_scenario

CI_SEEDS = range(1000)
MIN_SEED_COUNT = 2


def test_ci_seeds_cover_every_fault_repeatedly():
    seed_counts = Counter()
    for seed in CI_SEEDS:
        scenario = generate_scenario(seed)
        seed_counts.update((+count_faults(scenario, simulate(scenario))).keys())
        missing_names = [name for name in FAULT_NAMES if seed_counts[name] < MIN_SEED_COUNT]
        if not missing_names:
            break
    assert missing_names == []
    assert seed_counts.keys() <= set(FAULT_NAMES)


def test_fault_free_session_counts_no_input_fault():
    model = [{"if_caller": "book", "call": [{"tool": "book"}], "then": "Booked."}]
    result = run_scenario(
        build_utterance(0, "Hello?"),
        build_utterance(3000, "Book it now."),
        tools={"book": {"returns": "Done."}},
        model=model,
    )
    assert count_inputs(result.record).keys() & set(INPUT_KINDS) == set()


def test_finals_are_up_to_five_seconds_late_and_ordered_without_segments():
    delays_ms = []
    for scenario in map(generate_scenario, CI_SEEDS):
        utterances = [utterance for utterance in scenario.caller if utterance.final_after != "never"]
        delays_ms += (utterance.final_after for utterance in utterances)
        final_times_ms = [utterance.end_ms + utterance.final_after for utterance in utterances]
        assert scenario.segments or all(
            earlier_ms <= later_ms for earlier_ms, later_ms in itertools.pairwise(final_times_ms)
        )
    assert 4900 <= max(delays_ms) <= 5000
