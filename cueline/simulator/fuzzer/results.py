"""Generates tool results that are huge, resemble a status, or cannot be encoded."""

from msgspec.structs import replace

from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.scenario import Scenario, ToolScript

STATUS_PREFIXES = ("In progress", "Failed:", "NOT run", "Outcome unknown:", "Cancelled before it finished.")


def vary_results(rng: SeededRandom, scenario: Scenario) -> Scenario:
    """Replace some of the tool results in `scenario`, or return it unchanged."""
    if not rng.draw_bool(0.25):
        return scenario
    return replace(
        scenario,
        tools={name: _vary_result(rng, tool) for name, tool in scenario.tools.items()},
        stand_ins={name: _vary_result(rng, script) for name, script in scenario.stand_ins.items()},
    )


def _vary_result[T: ToolScript](rng: SeededRandom, script: T) -> T:
    if not isinstance(script.returns, str):
        return script
    return rng.draw_one_of(
        script,
        replace(script, result_chars=rng.draw_one_of(9000, 30_000, 200_000)),
        replace(script, returns=f"{rng.choice(STATUS_PREFIXES)} {script.returns}"),
        replace(script, result_defect="lone_surrogate"),
        replace(script, result_defect="unserializable"),
    )
