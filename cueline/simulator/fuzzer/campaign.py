"""Runs the scenarios of many seeds, and shrinks those that fail."""

import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import get_args

from msgspec.structs import replace

from cueline.agent import Agent
from cueline.runtime.virtual_time import run_virtual
from cueline.simulator.checker import get_guarantee_name
from cueline.simulator.checker.tolerances import TOLERANCES
from cueline.simulator.fuzzer.coverage import FAULT_NAMES, FEATURE_PREDICATES, count_faults
from cueline.simulator.fuzzer.exception_log import ExceptionLog
from cueline.simulator.fuzzer.generator import generate_scenario
from cueline.simulator.fuzzer.shrinker import shrink_scenario
from cueline.simulator.runner import AgentSource, Result, simulate
from cueline.simulator.scenario import RealTools, Scenario, ScenarioError, serialize_scenario

_MAX_SHRUNK_FAILURES = 10
_VARIABLE_TEXT_PATTERN = re.compile(r"""(?<!\w)'.*?'(?!\w)|".*?"|\{.*\}|[\d.]+""")


@dataclass(frozen=True)
class Failure:
    """A seed that violated a guarantee."""

    seed: int
    violation: str
    scenario: Scenario
    """The smallest scenario that the shrinker found to cause `violation`."""

    @property
    def guarantee(self) -> str:
        """The name of the guarantee that was violated."""
        return get_guarantee_name(self.violation)


@dataclass
class Report:
    """The result of `fuzz`."""

    calls: int = 0
    """The number of simulated sessions."""
    failed_seeds: list[int] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    """The first failure with each type of violation, up to ten."""
    faults: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(FAULT_NAMES, 0)))
    """How often each fault occurred."""
    features: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(FEATURE_PREDICATES, 0)))
    """How many sessions used each feature."""
    tool_exceptions: ExceptionLog = field(default_factory=ExceptionLog)
    """The unexpected exceptions in the application's own tools."""
    tolerances: Counter[str] = field(
        default_factory=lambda: Counter({tolerance.name: 0 for tolerance in TOLERANCES})
    )
    """How often the checker applied each tolerance."""
    simulated_seconds: float = 0
    cpu_seconds: float = 0
    """The CPU time of the simulations, excluding shrinking."""

    def check(self) -> Report:
        """Return this report if no seed failed.

        Raises:
            AssertionError: A seed failed. The message has the scenario of each of `failures`.
        """
        __tracebackhide__ = True
        if self.failed_seeds:
            summary = f"{len(self.failed_seeds)} of {self.calls} calls failed"
            scenarios = (serialize_scenario(failure.scenario) for failure in self.failures)
            raise AssertionError("\n\n".join((summary, *scenarios)))
        return self


def fuzz(
    agent: AgentSource | None = None,
    *,
    seeds: int = 1000,
    first_seed: int = 0,
    real_tools: RealTools = "reads",
    make_userdata: Callable[[], object] = lambda: None,
    on_failure: Callable[[Failure], None] = lambda _: None,
) -> Report:
    """Simulate one session for each seed, and check the guarantees in each.

    Args:
        agent: An agent, or an async function that builds one. If None, agents are generated from the seed.
        seeds: The number of consecutive seeds to run.
        first_seed: The first seed.
        real_tools: Which of the agent's own tools really run: "none", "reads" or "all".
        make_userdata: Called for each session, to create its `userdata`.
        on_failure: Called with each of the report's `failures`, as soon as it has been shrunk.

    Raises:
        ValueError: `seeds` is less than 1, `first_seed` is negative, or `real_tools` is not a valid value.
    """
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, got {seeds}")
    if first_seed < 0:
        raise ValueError(f"first_seed must be at least 0, got {first_seed}")
    if real_tools not in get_args(RealTools):
        raise ValueError(f"real_tools must be one of {', '.join(get_args(RealTools))}, got {real_tools!r}")

    def run_scenario(scenario: Scenario) -> Result:
        return simulate(scenario, agent, userdata=make_userdata())

    sample_agent = run_virtual(_resolve_agent(agent))
    report = Report()
    signatures: set[str] = set()
    for seed in range(first_seed, first_seed + seeds):
        start_cpu_seconds = time.process_time()
        scenario = generate_scenario(seed, sample_agent, real_tools)
        result = run_scenario(scenario)
        _add_statistics(report, seed, scenario, result)
        report.cpu_seconds += time.process_time() - start_cpu_seconds
        if not result.violations:
            continue
        report.failed_seeds.append(seed)
        signature = _get_signature(result.violations[0])
        if signature not in signatures and len(signatures) < _MAX_SHRUNK_FAILURES:
            signatures.add(signature)
            failure = _shrink_failure(Failure(seed, result.violations[0], scenario), run_scenario)
            report.failures.append(failure)
            on_failure(failure)
    return report


async def _resolve_agent(source: AgentSource | None) -> Agent | None:
    return await source() if callable(source) else source


def _add_statistics(report: Report, seed: int, scenario: Scenario, result: Result) -> None:
    report.calls += 1
    report.tool_exceptions.add_run(seed, result.tool_exceptions)
    report.faults.update(count_faults(scenario, result))
    report.features.update(name for name, is_used in FEATURE_PREDICATES.items() if is_used(result.record))
    report.tolerances.update(result.tolerances)
    duration_ms = max((time_ms for time_ms, _ in result.record.close_events), default=0)
    report.simulated_seconds += duration_ms / 1000


def _get_signature(violation: str) -> str:
    """Return `violation` without its numbers, quoted text and arguments."""
    return _VARIABLE_TEXT_PATTERN.sub("", violation)


def _shrink_failure(failure: Failure, run_scenario: Callable[[Scenario], Result]) -> Failure:
    signature = _get_signature(failure.violation)
    latest_violation = failure.violation

    def has_same_violation(candidate: Scenario) -> bool:
        nonlocal latest_violation
        try:
            violations = run_scenario(candidate).violations
        except ScenarioError:  # the shrinker removed an agent or a tool that is still referenced
            return False
        for violation in violations:
            if _get_signature(violation) == signature:
                latest_violation = violation
                return True
        return False

    scenario = shrink_scenario(failure.scenario, has_same_violation)
    scenario = replace(scenario, title=f"Seed {failure.seed}: {latest_violation}")
    return Failure(failure.seed, latest_violation, scenario)
