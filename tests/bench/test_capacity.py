"""The search for the number of sessions per core."""

import math

import pytest

from bench.peers.capacity import (
    TARGET_BOUND_RATIO,
    CapacitySearch,
    choose_next_configuration,
    get_failure_reason,
)
from bench.peers.trials import LoadResult

BASELINE = {"answer_ms": [500.0, 900.0], "gap_ms": [0.0, 30.0]}
UNDELAYED_TURN = (0, 500, 0)


@pytest.mark.parametrize(
    ("turn", "should_pass"),
    [
        ((0, 549, 0), True),
        ((1, 900, 45), True),
        ((0, 560, 0), False),
        ((0, 500, 25), False),
        ((1, math.inf, 0), False),
    ],
)
def test_turn_under_load_is_compared_with_its_own_baseline(turn, should_pass):
    result = LoadResult(calls=10, core_share=0.5, saturated=False, turns=[turn])
    assert (get_failure_reason(result, BASELINE) == "") == should_pass


def test_turn_without_baseline_answer_is_ignored():
    result = LoadResult(calls=10, core_share=0.5, saturated=False, turns=[(0, 510, 0), (1, math.inf, 0)])
    assert get_failure_reason(result, BASELINE | {"answer_ms": [500.0, math.inf]}) == ""


@pytest.mark.parametrize("capacity", [1, 7, 95, 100, 3000])
def test_search_converges_on_capacity(capacity):
    search = CapacitySearch(BASELINE)
    session_count = 100
    while search.bound_ratio > TARGET_BOUND_RATIO:
        result = LoadResult(
            calls=session_count,
            core_share=0.6 * session_count / capacity,
            saturated=session_count > capacity,
            turns=[UNDELAYED_TURN],
        )
        search.results.append(result)
        session_count = search.choose_next_count()
    assert capacity / TARGET_BOUND_RATIO <= search.max_passed_count <= capacity
    assert len(search.results) <= 10


def test_search_prioritizes_configuration_that_can_change_ranking():
    def build_search(passed_count, failed_count):
        passed_result = LoadResult(passed_count, core_share=0.5, saturated=False, turns=[UNDELAYED_TURN])
        return CapacitySearch(BASELINE, [passed_result, LoadResult(failed_count, saturated=True)])

    searches = {
        "cueline": build_search(500, 520),
        "livekit_tuned": build_search(100, 160),
        "pipecat": build_search(10, 40),
    }
    assert choose_next_configuration(searches) == "livekit_tuned"
    assert choose_next_configuration(searches | {"livekit_tuned": build_search(100, 105)}) == "pipecat"
    assert choose_next_configuration({"cueline": build_search(500, 520)}) is None
