"""Schedules the trials. Only the latency trials, which use little CPU, run in parallel."""

import math
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from bench.peers.capacity import CapacitySearch, choose_next_configuration, get_failure_reason
from bench.peers.configurations import (
    HARNESS_ONLY,
    TrialOptions,
    get_runtime_name,
    measure_import_ms,
    run_worker,
)
from bench.peers.scoring import Samples
from bench.peers.trials import LATENCY_TRIALS, LoadResult

_IMPORT_SAMPLE_COUNT = 5
# Pipecat's default configuration passes every frame to a thread and back, so it lags on busy cores. The
# trials in which that could decide a target run after the other configurations have finished.
_CONTENTION_SENSITIVE_CONFIGURATIONS = ("pipecat",)
_ISOLATED_TRIALS = ("reply", "barge_in")
_MAX_LOOP_LAG_MS = 200
_INITIAL_SESSION_COUNT = 100
_FOOTPRINT_SESSION_COUNTS = (_INITIAL_SESSION_COUNT, 40, 10)  # Tried in order, until one is sustained.
_MAX_FOOTPRINT_UTILIZATION = 0.9
_HARNESS_NOTE_SESSION_COUNT = 500  # Above this capacity, the notes also report the harness's CPU use.
_LOAD_TIMEOUT_MARGIN_SECONDS = 45  # Added to the measurement window.
_SECONDS_PER_MINUTE = 60


class _WorkerJob(NamedTuple):
    configuration: str
    options: TrialOptions
    trial_names: Sequence[str]


def _describe_anomaly(samples: Samples) -> str:
    unanswered_count = samples.get("answer_ms", []).count(math.inf)
    if unanswered_count:
        return f"{unanswered_count} turns unanswered"
    max_lag_ms = max(samples["lag_ms"])
    if max_lag_ms > _MAX_LOOP_LAG_MS:
        return f"a stall of {max_lag_ms:.0f} ms"
    return ""


class TrialRunner:
    """Runs trials in worker processes, and collects their samples and notes.

    Args:
        configurations: The configurations to measure.
        options: The options of every worker.
        time_budget_seconds: The time after which the capacity search starts no further load trial.
    """

    def __init__(
        self, configurations: Sequence[str], options: TrialOptions, time_budget_seconds: float
    ) -> None:
        self._configurations = configurations
        self._options = options
        self._start_time = time.monotonic()
        self._deadline = self._start_time + time_budget_seconds
        self._load_results: dict[tuple[str, int], LoadResult] = {}
        self.samples: dict[str, dict[str, Samples]] = {}
        """The samples by trial name, then by configuration."""
        self.notes: list[str] = []

    def run_trials(self, trial_names: Collection[str]) -> None:
        """Run the named trials on every configuration."""
        required_names = set(trial_names)
        if "capacity" in trial_names:
            required_names.add("reply")  # The baseline of the capacity search.
        latency_trial_names = [name for name in LATENCY_TRIALS if name in required_names]
        if latency_trial_names:
            self._run_latency_trials(latency_trial_names)
        microbenchmark_names = [name for name in ("interrupt", "hop") if name in trial_names]
        if microbenchmark_names:
            self._run_microbenchmarks(microbenchmark_names)
        if "import" in trial_names:
            self._measure_imports()
        if "footprint" in trial_names:
            self.samples["footprint"] = {name: self._measure_footprint(name) for name in self._configurations}
        if "capacity" in trial_names:
            self._search_capacity()
        self._log_progress("done")

    def _log_progress(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start_time:4.0f} s] {message}", file=sys.stderr, flush=True)

    def _store_samples(self, configuration: str, samples_by_trial: dict[str, Samples]) -> None:
        for trial_name, samples in samples_by_trial.items():
            self.samples.setdefault(trial_name, {})[configuration] = samples

    def _run_microbenchmarks(self, trial_names: Sequence[str]) -> None:
        for configuration in self._configurations:
            self._log_progress(f"{', '.join(trial_names)}: {configuration}")
            self._store_samples(configuration, run_worker(configuration, self._options, *trial_names))

    def _run_latency_trials(self, trial_names: Sequence[str]) -> None:
        shared_trials: dict[str, Sequence[str]] = {}
        isolated_trials: dict[str, Sequence[str]] = {}
        for configuration in self._configurations:
            if configuration in _CONTENTION_SENSITIVE_CONFIGURATIONS:
                shared_trials[configuration] = [name for name in trial_names if name not in _ISOLATED_TRIALS]
                isolated_trials[configuration] = [name for name in trial_names if name in _ISOLATED_TRIALS]
            else:
                shared_trials[configuration] = trial_names
        self._run_in_parallel(shared_trials)
        self._run_in_parallel(isolated_trials)
        for configuration in self._configurations:
            self._add_anomaly_note(configuration, trial_names)

    def _add_anomaly_note(self, configuration: str, trial_names: Sequence[str]) -> None:
        anomalies = []
        for trial_name in trial_names:
            anomaly = _describe_anomaly(self.samples[trial_name][configuration])
            if anomaly:
                anomalies.append(f"{anomaly} in `{trial_name}`")
        if anomalies:
            self.notes.append(
                f"{configuration} was delayed, by itself or the machine: {', '.join(anomalies)}."
            )

    def _run_in_parallel(self, trials_by_configuration: Mapping[str, Sequence[str]]) -> None:
        jobs = [
            job
            for configuration, trial_names in trials_by_configuration.items()
            for job in self._split_into_jobs(configuration, trial_names)
            if job.trial_names
        ]
        with ThreadPoolExecutor(len(jobs) or 1) as pool:
            futures = []
            for job in jobs:
                self._log_progress(f"{', '.join(job.trial_names)}: {job.configuration}")
                futures.append(pool.submit(run_worker, job.configuration, job.options, *job.trial_names))
            for job, future in zip(jobs, futures, strict=True):
                self._store_samples(job.configuration, future.result())

    def _split_into_jobs(self, configuration: str, trial_names: Sequence[str]) -> list[_WorkerJob]:
        """Use two processes at half the concurrency if the sessions would otherwise delay each other."""
        if configuration not in _CONTENTION_SENSITIVE_CONFIGURATIONS:
            return [_WorkerJob(configuration, self._options, trial_names)]
        options = replace(self._options, at_once=math.ceil(self._options.at_once / 2))
        split_index = math.ceil(len(trial_names) / 2)
        return [
            _WorkerJob(configuration, options, trial_names[:split_index]),
            _WorkerJob(configuration, options, trial_names[split_index:]),
        ]

    def _measure_imports(self) -> None:
        """Interleave the runtimes, so that a temporary slowdown of the machine affects them equally."""
        self._log_progress("import")
        times_ms: dict[str, list[float]] = {get_runtime_name(name): [] for name in self._configurations}
        for runtime_name in times_ms:
            measure_import_ms(runtime_name)  # Writes the bytecode and fills the disk cache.
        for _ in range(_IMPORT_SAMPLE_COUNT):
            for runtime_name, samples in times_ms.items():
                samples.append(measure_import_ms(runtime_name))
        self.samples["import"] = {
            name: {"ms": times_ms[get_runtime_name(name)]} for name in self._configurations
        }

    def _get_load_result(self, configuration: str, session_count: int) -> LoadResult:
        cache_key = (configuration, session_count)
        if cache_key not in self._load_results:
            result = self._run_load_trial(configuration, session_count)
            self._load_results[cache_key] = result
            self._log_progress(
                f"load: {configuration} at {session_count} calls used {result.core_share:.0%} of a core"
            )
        return self._load_results[cache_key]

    def _run_load_trial(self, configuration: str, session_count: int) -> LoadResult:
        timeout_seconds = self._options.window + _LOAD_TIMEOUT_MARGIN_SECONDS
        arguments = ("load", f"--calls={session_count}", "--abandon")
        try:
            output = run_worker(configuration, self._options, *arguments, timeout_seconds=timeout_seconds)
        except subprocess.TimeoutExpired:
            self.notes.append(
                f"{configuration} had not finished {session_count} calls after {timeout_seconds} s,"
                " and failed them."
            )
            return LoadResult(session_count, saturated=True)
        return LoadResult(**output["load"])

    def _measure_footprint(self, configuration: str) -> Samples:
        """Avoid a saturated core, which understates CPU use and, through its backlog, overstates memory."""
        for session_count in _FOOTPRINT_SESSION_COUNTS:
            result = self._get_load_result(configuration, session_count)
            has_unanswered_turn = any(math.isinf(latency_ms) for _, latency_ms, _ in result.turns)
            if result.core_share > _MAX_FOOTPRINT_UTILIZATION or has_unanswered_turn:
                self.notes.append(
                    f"{configuration} cannot sustain {session_count} calls,"
                    " so CPU and memory were read at fewer."
                )
                continue
            harness_result = self._get_load_result(HARNESS_ONLY, session_count)
            runtime_core_share = result.core_share - harness_result.core_share
            return {
                "cpu_s": [_SECONDS_PER_MINUTE * runtime_core_share / session_count],
                "harness_cpu_s": [_SECONDS_PER_MINUTE * harness_result.core_share / session_count],
                "memory_kb": [(result.memory_kb - harness_result.memory_kb) / session_count],
                "calls": [session_count],
            }
        return {}

    def _search_capacity(self) -> None:
        self.samples["capacity"] = {}
        searches = {
            configuration: CapacitySearch(baseline)
            for configuration, baseline in self.samples["reply"].items()
            if math.isfinite(median(baseline["answer_ms"]))  # Otherwise there is no usable baseline.
        }
        for configuration in searches:
            self._get_load_result(configuration, _INITIAL_SESSION_COUNT)
        for (configuration, _), result in self._load_results.items():
            if configuration in searches:
                self._add_to_search(searches[configuration], configuration, result)
        while time.monotonic() < self._deadline:
            next_configuration = choose_next_configuration(searches)
            if next_configuration is None:
                break
            search = searches[next_configuration]
            result = self._get_load_result(next_configuration, search.choose_next_count())
            self._add_to_search(search, next_configuration, result)
        for configuration, search in searches.items():
            self.samples["capacity"][configuration] = {
                "passed": [search.max_passed_count],
                "failed": [search.min_failed_count],
            }
            self.notes.append(self._describe_capacity(configuration, search))

    def _add_to_search(self, search: CapacitySearch, configuration: str, result: LoadResult) -> None:
        search.results.append(result)
        status = get_failure_reason(result, search.baseline) or "passed"
        self._log_progress(f"capacity: {configuration} at {result.calls} calls: {status}")

    def _describe_capacity(self, configuration: str, search: CapacitySearch) -> str:
        if math.isinf(search.min_failed_count):
            return f"{configuration} passed every load that there was time to try."
        failed_result = self._get_load_result(configuration, int(search.min_failed_count))
        reason = get_failure_reason(failed_result, search.baseline)
        note = (
            f"{configuration} passed at {search.max_passed_count} calls. At {failed_result.calls}, {reason}."
        )
        best_result = search.best_result
        if best_result and best_result.calls > _HARNESS_NOTE_SESSION_COUNT:
            harness_result = self._get_load_result(HARNESS_ONLY, best_result.calls)
            note += (
                f" At {best_result.calls} it used {best_result.core_share:.0%} of the core, and the harness"
                f" alone uses {harness_result.core_share:.0%}."
            )
            if harness_result.core_share > best_result.core_share / 2:
                note += " The harness is the larger part of that limit."
        return note
