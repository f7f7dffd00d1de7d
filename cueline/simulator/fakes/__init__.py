"""Test doubles for transports and providers.

This module exports the manually driven fakes that the tests, the simulator and the benchmarks share. The
`Scripted*` classes in the other modules of the package are driven by a `Scenario` instead.
"""

from cueline.simulator.fakes.polling import wait_until
from cueline.simulator.fakes.providers import (
    CommandLLM,
    FakeLLM,
    FakeSTT,
    FakeTTS,
    KeywordLLM,
    UnresponsiveLLM,
    build_tool_call,
)
from cueline.simulator.fakes.transport import FRAME_MS, SILENT_FRAME, SPEECH_FRAME, FakeTransport

__all__ = [
    "FRAME_MS",
    "SILENT_FRAME",
    "SPEECH_FRAME",
    "CommandLLM",
    "FakeLLM",
    "FakeSTT",
    "FakeTTS",
    "FakeTransport",
    "KeywordLLM",
    "UnresponsiveLLM",
    "build_tool_call",
    "wait_until",
]
