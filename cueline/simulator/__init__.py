"""Runs scripted sessions through the real actors on virtual time, and checks the guarantees."""

from cueline.runtime.virtual_time import run_virtual
from cueline.simulator.fuzzer.campaign import Failure, Report, fuzz
from cueline.simulator.runner import Result, simulate
from cueline.simulator.scenario import Scenario, ScenarioError, load_scenario, parse_scenario

__all__ = [
    "Failure",
    "Report",
    "Result",
    "Scenario",
    "ScenarioError",
    "fuzz",
    "load_scenario",
    "parse_scenario",
    "run_virtual",
    "simulate",
]
