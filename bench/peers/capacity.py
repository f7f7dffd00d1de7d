"""Searches for the maximum number of sessions that one core serves without degrading latency."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from bench.peers.configurations import PEERS
from bench.peers.scoring import Samples, compute_quantile
from bench.peers.trials import LoadResult

TARGET_BOUND_RATIO = 1.1
"""A search is complete when its upper bound is at most this multiple of its lower bound."""

_MAX_ADDED_LATENCY_MS = 50
_MAX_ADDED_GAP_MS = 20
_TARGET_CORE_UTILIZATION = 0.8
_MIN_GROWTH_FACTOR = 1.3
_DOMINATED_PEER_WEIGHT = 0.25


def get_failure_reason(result: LoadResult, baseline: Samples) -> str:
    """Return why `result` fails, or "" if it passes.

    Turns have different latencies by design, so each is compared with the same turn in `baseline`.
    """
    if result.saturated:
        return "the core was full"
    added_latencies_ms = []
    gap_count = 0
    for turn_index, latency_ms, gap_ms in result.turns:
        baseline_latency_ms = baseline["answer_ms"][turn_index]
        if not math.isfinite(baseline_latency_ms):
            continue
        added_latencies_ms.append(latency_ms - baseline_latency_ms)
        if gap_ms - baseline["gap_ms"][turn_index] > _MAX_ADDED_GAP_MS:
            gap_count += 1
    if not added_latencies_ms:
        return "there was nothing to compare"
    p99_added_latency_ms = compute_quantile(added_latencies_ms, 0.99)
    if p99_added_latency_ms > _MAX_ADDED_LATENCY_MS:
        return f"p99 was {p99_added_latency_ms:.0f} ms late"
    if gap_count:
        return f"{gap_count} of {len(added_latencies_ms)} answers had a gap"
    return ""


@dataclass
class CapacitySearch:
    """The bounds on one configuration's capacity, given its load results so far."""

    baseline: Samples
    """The samples of the `reply` trial, which runs without load."""
    results: list[LoadResult] = field(default_factory=list)

    @property
    def min_failed_count(self) -> float:
        """The lowest session count that failed, or infinity."""
        failed_counts = [result.calls for result in self.results if get_failure_reason(result, self.baseline)]
        return min(failed_counts, default=math.inf)

    @property
    def best_result(self) -> LoadResult | None:
        """The result with the highest session count below `min_failed_count`."""
        passed_results = [result for result in self.results if result.calls < self.min_failed_count]
        return max(passed_results, key=lambda result: result.calls, default=None)

    @property
    def max_passed_count(self) -> int:
        """The highest session count that passed. A single session is the baseline, so it always passes."""
        return self.best_result.calls if self.best_result else 1

    @property
    def bound_ratio(self) -> float:
        """The upper bound divided by the lower bound, or 1 if the bounds are adjacent."""
        if self.min_failed_count <= self.max_passed_count + 1:
            return 1
        return self.min_failed_count / self.max_passed_count

    def choose_next_count(self) -> int:
        """Return the session count to try next: the geometric mean of the bounds, once both are known."""
        best_result = self.best_result
        if best_result is None:
            return max(2, round(self.min_failed_count / 2))
        if math.isinf(self.min_failed_count):
            growth_factor = max(_MIN_GROWTH_FACTOR, _TARGET_CORE_UTILIZATION / best_result.core_share)
            return math.ceil(best_result.calls * growth_factor)
        return round(math.sqrt(best_result.calls * self.min_failed_count))


def choose_next_configuration(searches: Mapping[str, CapacitySearch]) -> str | None:
    """Return the configuration with the widest bounds, or None if every search is complete.

    The time budget is limited, so a peer that can no longer be the best peer has a lower priority.
    """
    best_peer_count = max((searches[peer].max_passed_count for peer in PEERS if peer in searches), default=0)

    def get_priority(configuration: str) -> float:
        search = searches[configuration]
        is_dominated = configuration in PEERS and search.min_failed_count <= best_peer_count
        weight = _DOMINATED_PEER_WEIGHT if is_dominated else 1
        return math.log(search.bound_ratio) * weight

    incomplete_names = [name for name, search in searches.items() if search.bound_ratio > TARGET_BOUND_RATIO]
    return max(incomplete_names, key=get_priority, default=None)
