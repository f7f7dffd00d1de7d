"""Measures the cost of a feature by running the load trial with and without it."""

import json
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, Literal

from bench.peers.drivers.cueline import Driver, LLMAdapter
from bench.peers.harness.session import HarnessSession, run_scripts
from bench.peers.harness.transport import ends_in_speech
from bench.peers.scenarios import WARM_UP_SCRIPT, ScriptGenerator
from bench.peers.scoring import compute_quantile
from bench.peers.trials import LoadResult, run_load_trial
from bench.real.processes import run_in_subprocess
from bench.reporting import Cell, format_table
from cueline import ChatMessage, Request, Tool, ToolCall, Trace, VADStream, tool
from cueline.providers._openai.request import build_chat_body
from cueline.providers.silero import SileroVAD

_GENERATOR = ScriptGenerator("all", seed=0)
_WINDOW_SECONDS = 10
_SECONDS_PER_MINUTE = 60
_BASE_TOOL_COUNT = 2  # The tools that `Driver` always has.
_METRIC_TITLES = ("% of a core", "CPU per call-minute, s", "Memory per call, KB", "Reply, ms", "At p99, ms")


class _ScriptedSileroStream:
    """Runs the real model for its cost. The audio is not speech, so the script supplies the decision."""

    def __init__(self, stream: VADStream) -> None:
        self._stream = stream

    async def is_speech(self, frame: bytes) -> bool:
        await self._stream.is_speech(frame)
        return ends_in_speech(frame)


class _ScriptedSileroVAD(SileroVAD):
    def open(self) -> Any:
        return _ScriptedSileroStream(super().open())


class SileroDriver(Driver):
    """Runs Silero on every frame."""

    def get_session_options(self, harness: HarnessSession) -> dict[str, Any]:
        return super().get_session_options(harness) | {"vad": _ScriptedSileroVAD()}


class SessionOptionsDriver(Driver):
    """Passes `options` to every `Session`."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = options

    def get_session_options(self, harness: HarnessSession) -> dict[str, Any]:
        return super().get_session_options(harness) | self._options


class _SerializingLLM(LLMAdapter):
    """Serializes each request as an HTTP client would, because that cost grows with the request."""

    def generate(self, request: Request) -> AsyncIterator[str | ToolCall]:
        json.dumps(build_chat_body(request, "openai", {}))
        return super().generate(request)


def _build_unused_tool(tool_index: int) -> Tool:
    async def change_record(
        name: str, day: str, urgency: Literal["low", "high"] = "low", people: int = 1
    ) -> str:
        """Change one kind of record on the caller's behalf.

        Args:
            name: The caller's full name.
            day: The day that it concerns.
        """
        return "done"

    return tool(change_record, name=f"change_{tool_index}")


class LargeContextDriver(Driver):
    """Gives the agent `tool_count` tools in total, and each session a history of `turn_count` turns."""

    def __init__(self, tool_count: int, turn_count: int) -> None:
        super().__init__([_build_unused_tool(index) for index in range(_BASE_TOOL_COUNT, tool_count)])
        self._turn_count = turn_count

    def get_session_options(self, harness: HarnessSession) -> dict[str, Any]:
        history = []
        for turn in islice(cycle(_GENERATOR.turns), self._turn_count):
            history += [ChatMessage("user", turn.text), ChatMessage("assistant", turn.answer)]
        return super().get_session_options(harness) | {"llm": _SerializingLLM(harness), "history": history}


async def _measure_load(create_driver: Callable[[], Driver], session_count: int) -> LoadResult:
    driver = create_driver()
    await run_scripts(driver, [WARM_UP_SCRIPT], concurrency=1)
    async with AsyncExitStack() as stack:
        return await run_load_trial(
            driver, _GENERATOR, stack, session_count=session_count, window_seconds=_WINDOW_SECONDS
        )


def _build_row(result: LoadResult) -> list[Cell]:
    if result.saturated:
        return ["saturated", None, None, None, None]
    latencies_ms = [latency_ms for _, latency_ms, _ in result.turns]
    return [
        100 * result.core_share,
        _SECONDS_PER_MINUTE * result.core_share / result.calls,
        result.memory_kb / result.calls,
        median(latencies_ms),
        compute_quantile(latencies_ms, 0.99),
    ]


def _compare_drivers(driver_factories: Mapping[str, Callable[[], Driver]], *, session_count: int) -> str:
    rows = []
    for title, create_driver in driver_factories.items():
        result = run_in_subprocess(_measure_load, create_driver, session_count)
        rows.append([title, *_build_row(result)])
    return format_table([f"{session_count} calls", *_METRIC_TITLES], rows)


def measure_silero() -> str:
    """Return a table that compares Silero with the harness's VAD."""
    return _compare_drivers({"scripted VAD": Driver, "Silero": SileroDriver}, session_count=200)


def measure_recording() -> str:
    """Return a table of the cost of journals and traces."""
    with tempfile.TemporaryDirectory() as directory:
        trace_directory = f"{directory}/"
        journal_path = Path(directory, "journal.db")
        driver_factories: dict[str, Callable[[], Driver]] = {
            "nothing recorded": Driver,
            "journal": partial(SessionOptionsDriver, journal=journal_path),
            "trace": partial(SessionOptionsDriver, trace=trace_directory),
            "journal and trace": partial(SessionOptionsDriver, journal=journal_path, trace=trace_directory),
            "trace with audio": partial(SessionOptionsDriver, trace=Trace(trace_directory, audio=True)),
        }
        return _compare_drivers(driver_factories, session_count=100)


def measure_context() -> str:
    """Return a table of the cost of many tools and of a long history."""
    driver_factories = {
        f"{tool_count} tools, {turn_count} earlier turns": partial(LargeContextDriver, tool_count, turn_count)
        for turn_count in (0, 200)
        for tool_count in (_BASE_TOOL_COUNT, 50)
    }
    return _compare_drivers(driver_factories, session_count=100)
