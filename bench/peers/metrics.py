"""Defines each metric: its trial, the aggregation of its samples, and Cueline's target."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median
from typing import Literal

from bench.peers.configurations import CONFIGURATIONS, DEFAULT_PEERS, PEERS
from bench.peers.scoring import Samples, compute_quantile
from bench.reporting import round_metric

MetricRow = dict[str, float | None]
"""The values of one metric, by configuration."""
MetricTable = dict[str, MetricRow]
"""Rows by metric name."""

_MAX_REQUESTS_PER_TURN = 1.5
_MAX_ADDED_LATENCY_DURING_TOOL_MS = 50


@dataclass(frozen=True)
class Target:
    """A bound on Cueline's value, as a `factor` of the peers' best value."""

    factor: float
    basis: Literal["default", "best"]
    """Whether to compare with the peers' default configurations only, or with the tuned ones too."""
    is_higher_better: bool = False

    def __str__(self) -> str:
        return f"{'≥' if self.is_higher_better else '≤'} {self.factor:g} × {self.basis}"

    def get_reference_value(self, row: MetricRow) -> float | None:
        """Return the best value among the peers that `basis` selects, or None if none was measured."""
        peers = DEFAULT_PEERS if self.basis == "default" else PEERS
        values = [value for peer in peers if (value := row[peer]) is not None]
        if self.is_higher_better:
            return max(values, default=None)
        return min(values, default=None)

    def is_met(self, value: float, reference_value: float) -> bool:
        """Return whether `value` is within the bound."""
        bound = self.factor * reference_value
        return value >= bound if self.is_higher_better else value <= bound


@dataclass(frozen=True)
class Metric:
    """One row of the report, computed as `aggregate` of the samples `sample_key` of a trial."""

    title: str
    trial_name: str
    sample_key: str
    aggregate: Callable[[Sequence[float]], float] = median
    target: Target | None = None


def _compute_percentage(samples: Sequence[float]) -> float:
    return 100 * fmean(samples)


def _compute_unanswered_percentage(latencies_ms: Sequence[float]) -> float:
    return _compute_percentage([math.isinf(latency_ms) for latency_ms in latencies_ms])


_compute_p90 = partial(compute_quantile, fraction=0.9)
_build_default_target = partial(Target, basis="default")
_build_best_target = partial(Target, basis="best")

HEADLINE_METRICS = {
    "reply_ms": Metric("Reply, ms", "reply", "answer_ms", target=_build_default_target(0.8)),
    "reply_slow_stt_ms": Metric(
        "Reply with a slow STT, ms", "slow_stt", "answer_ms", target=_build_default_target(0.5)
    ),
    "first_sound_ms": Metric(
        "First sound with openers, ms", "openers", "first_sound_ms", target=_build_default_target(0.5)
    ),
    "lookup_ms": Metric(
        "Answer after a lookup, ms", "lookup", "answer_ms", target=_build_default_target(0.65)
    ),
    "reply_during_tool_ms": Metric("Reply during a write, ms", "during_write", "answer_ms"),
    "barge_in_ms": Metric(
        "Barge-in to silence, ms", "barge_in", "silence_ms", target=_build_default_target(0.5)
    ),
    "interrupt_us": Metric("Interrupt call, µs", "interrupt", "us", target=_build_best_target(0.33)),
    "hop_us": Metric("One hop, µs", "hop", "us", target=_build_best_target(0.33)),
    "cpu_per_call_minute_s": Metric(
        "CPU per call-minute, s", "footprint", "cpu_s", target=_build_best_target(0.2)
    ),
    "calls_per_core": Metric(
        "Calls per core", "capacity", "passed", target=_build_best_target(5, is_higher_better=True)
    ),
    "memory_per_call_kb": Metric(
        "Memory per call, KB", "footprint", "memory_kb", target=_build_best_target(0.5)
    ),
    "import_ms": Metric("Import, ms", "import", "ms", target=_build_best_target(0.2)),
}
METRICS = HEADLINE_METRICS | {
    "reply_p90_ms": Metric("Reply at p90, ms", "reply", "answer_ms", _compute_p90),
    "reply_gap_ms": Metric("Silence inside a reply, mean ms", "reply", "gap_ms", fmean),
    "unanswered_pct": Metric("Turns never answered, %", "reply", "answer_ms", _compute_unanswered_percentage),
    "llm_requests_per_turn": Metric("LLM requests a turn", "reply", "requests", fmean),
    "wasted_llm_tokens_per_turn": Metric("Wasted LLM tokens a turn", "reply", "wasted_tokens", fmean),
    "wasted_tts_characters_per_turn": Metric(
        "Wasted TTS characters a turn", "reply", "wasted_characters", fmean
    ),
    "misheard_replies_pct": Metric(
        "Replies begun on a misheard interim, %", "reply", "misheard_reply", _compute_percentage
    ),
    "slow_stt_reply_p90_ms": Metric("Slow STT: reply at p90, ms", "slow_stt", "answer_ms", _compute_p90),
    "slow_stt_llm_requests_per_turn": Metric("Slow STT: LLM requests a turn", "slow_stt", "requests", fmean),
    "slow_stt_wasted_llm_tokens_per_turn": Metric(
        "Slow STT: wasted LLM tokens a turn", "slow_stt", "wasted_tokens", fmean
    ),
    "slow_stt_wasted_tts_characters_per_turn": Metric(
        "Slow STT: wasted TTS characters a turn", "slow_stt", "wasted_characters", fmean
    ),
    "slow_stt_misheard_replies_pct": Metric(
        "Slow STT: replies begun on a misheard interim, %", "slow_stt", "misheard_reply", _compute_percentage
    ),
    "reply_with_openers_ms": Metric("Reply with openers, ms", "openers", "answer_ms"),
    "lookup_llm_requests": Metric("LLM requests for a lookup", "lookup", "requests", fmean),
    "writes_cancelled_pct": Metric(
        "Writes cancelled by the question, %", "during_write", "cancelled", _compute_percentage
    ),
    "cut_ins_unfinished_pct": Metric(
        "Cut-ins after unfinished words, %",
        "pauses",
        "unfinished",
        _compute_percentage,
        target=_build_default_target(1),
    ),
    "cut_ins_finished_pct": Metric(
        "Cut-ins after finished words, %", "pauses", "finished", _compute_percentage
    ),
    "calls_per_core_failed_at": Metric("Fewest calls that were too many", "capacity", "failed"),
    "cpu_and_memory_measured_at_calls": Metric(
        "Calls at which CPU and memory were read", "footprint", "calls"
    ),
    "harness_cpu_per_call_minute_s": Metric("Harness's CPU per call-minute, s", "footprint", "harness_cpu_s"),
}


def compute_metrics(samples: Mapping[str, Mapping[str, Samples]]) -> MetricTable:
    """Aggregate `samples`, keyed by trial and then by configuration. A missing or infinite value is None."""
    return {
        name: {
            configuration: _compute_value(metric, samples[metric.trial_name].get(configuration))
            for configuration in CONFIGURATIONS
        }
        for name, metric in METRICS.items()
        if metric.trial_name in samples
    }


def _compute_value(metric: Metric, samples: Samples | None) -> float | None:
    return round_metric(metric.aggregate(samples[metric.sample_key])) if samples else None


@dataclass(frozen=True)
class TargetResult:
    """The comparison of one of Cueline's values with its target, formatted for the report."""

    target_text: str
    measured_text: str
    is_met: bool


def evaluate_target(metric_name: str, table: MetricTable) -> TargetResult | None:
    """Compare Cueline's value with its target. Return None if there is no target or a value is missing."""
    value = table[metric_name]["cueline"]
    if value is None:
        return None
    if metric_name == "llm_requests_per_turn":
        return TargetResult(
            f"≤ {_MAX_REQUESTS_PER_TURN}", f"{value:g}", is_met=value <= _MAX_REQUESTS_PER_TURN
        )
    if metric_name == "reply_during_tool_ms":
        return _evaluate_latency_during_tool(value, table)
    result = _evaluate_relative_target(metric_name, value, table)
    if metric_name == "reply_ms" and result:
        return _add_request_limit(result, table)
    return result


def _evaluate_latency_during_tool(latency_ms: float, table: MetricTable) -> TargetResult | None:
    baseline_ms = table.get("reply_ms", {}).get("cueline")
    if not baseline_ms:
        return None
    added_ms = latency_ms - baseline_ms
    return TargetResult(
        target_text=f"≤ reply + {_MAX_ADDED_LATENCY_DURING_TOOL_MS}",
        measured_text=f"{added_ms:+.0f}",
        is_met=added_ms <= _MAX_ADDED_LATENCY_DURING_TOOL_MS,
    )


def _evaluate_relative_target(metric_name: str, value: float, table: MetricTable) -> TargetResult | None:
    target = METRICS[metric_name].target
    if target is None:
        return None
    reference_value = target.get_reference_value(table[metric_name])
    if reference_value is None:
        return None
    measured_text = f"{value / reference_value:.2f} ×" if reference_value else f"{value:g} to 0"
    return TargetResult(str(target), measured_text, is_met=target.is_met(value, reference_value))


def _add_request_limit(latency_result: TargetResult, table: MetricTable) -> TargetResult:
    """Require the request limit too, because extra speculative requests can lower the latency."""
    request_result = evaluate_target("llm_requests_per_turn", table)
    if request_result is None:
        return latency_result
    return TargetResult(
        target_text=f"{latency_result.target_text}, at {request_result.target_text} requests",
        measured_text=f"{latency_result.measured_text} at {request_result.measured_text}",
        is_met=latency_result.is_met and request_result.is_met,
    )
