"""The trials that one worker process runs on one runtime."""

import asyncio
import gc
import mmap
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.peers import scoring
from bench.peers.harness.script import Script
from bench.peers.harness.session import HarnessSession, RuntimeDriver, run_scripts, start_sessions
from bench.peers.scenarios import LOAD_RAMP_SECONDS, TEXT_ONLY_SCRIPT, TEXT_UTTERANCE, ScriptGenerator
from bench.peers.scoring import Samples


class LatencyTrial(NamedTuple):
    """A trial that plays scripts in real time and scores the agent's playout."""

    build_scripts: Callable[[ScriptGenerator], list[Script]]
    score_sessions: Callable[[Sequence[HarnessSession]], Samples]


LATENCY_TRIALS = {
    "reply": LatencyTrial(ScriptGenerator.build_reply_scripts, scoring.score_conversations),
    "slow_stt": LatencyTrial(ScriptGenerator.build_slow_stt_scripts, scoring.score_conversations),
    "openers": LatencyTrial(ScriptGenerator.build_opener_scripts, scoring.score_conversations),
    "barge_in": LatencyTrial(ScriptGenerator.build_barge_in_scripts, scoring.score_barge_ins),
    "lookup": LatencyTrial(ScriptGenerator.build_lookup_scripts, scoring.score_tool_calls),
    "during_write": LatencyTrial(ScriptGenerator.build_during_write_scripts, scoring.score_tool_calls),
    "pauses": LatencyTrial(ScriptGenerator.build_pause_scripts, scoring.score_false_endpoints),
}

_INTERRUPT_COUNT = 40
_HOP_COUNT = 5000
_SPEAKER_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.005
_INTERRUPT_PAUSE_SECONDS = 0.047  # Not a multiple of the frame duration, so the phase varies.
_STEADY_STATE_START_SECONDS = LOAD_RAMP_SECONDS - 1  # The last second of a turn is silent.
_MAX_ANSWER_LATENCY_SECONDS = 1.5
_SATURATION_UTILIZATION = 0.97
_SATURATION_SAMPLE_COUNT = 2


async def run_latency_trial(
    driver: RuntimeDriver, generator: ScriptGenerator, trial_name: str, concurrency: int
) -> Samples:
    """Run one of `LATENCY_TRIALS`. The `lag_ms` samples show how late the event loop delivered frames."""
    trial = LATENCY_TRIALS[trial_name]
    sessions = await run_scripts(driver, trial.build_scripts(generator), concurrency)
    lags_ms = [1000 * session.frame_clock.max_lag_seconds for session in sessions]
    return trial.score_sessions(sessions) | {"lag_ms": lags_ms}


async def run_interrupt_trial(driver: RuntimeDriver) -> Samples:
    """Measure the time from the application's interrupt call until the speaker is cleared."""
    latencies_us: list[float] = []
    async with AsyncExitStack() as stack:
        (session,) = await start_sessions(driver, [TEXT_ONLY_SCRIPT], stack)
        speaker = session.speaker
        for _ in range(_INTERRUPT_COUNT):
            await session.controls.send_text(TEXT_UTTERANCE.text)
            await _wait_for_speaker(lambda: speaker.queued_seconds > 0, "start")
            await asyncio.sleep(_INTERRUPT_PAUSE_SECONDS)
            speaker.cleared_at_ns = 0
            start_ns = time.perf_counter_ns()
            await session.controls.interrupt()
            await _wait_for_speaker(lambda: speaker.cleared_at_ns > 0, "stop")
            latencies_us.append((speaker.cleared_at_ns - start_ns) / 1000)
            await asyncio.sleep(_INTERRUPT_PAUSE_SECONDS)
    return {"us": latencies_us}


async def run_hop_trial(driver: RuntimeDriver) -> Samples:
    """Measure the latency of one message between two stages of the runtime."""
    return {"us": [latency_ns / 1000 for latency_ns in await driver.measure_hops_ns(_HOP_COUNT)]}


async def _wait_for_speaker(predicate: Callable[[], bool], expected_change: str) -> None:
    """Poll `predicate`. The shared `wait_until` is unavailable, as the peers' environments lack Cueline."""
    for _ in range(round(_SPEAKER_TIMEOUT_SECONDS / _POLL_INTERVAL_SECONDS)):
        if predicate():
            return
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    raise TimeoutError(f"playout did not {expected_change} within {_SPEAKER_TIMEOUT_SECONDS} s")


@dataclass
class LoadResult:
    """The result of one load trial. The field names are the keys of the worker's JSON output."""

    calls: int
    """The number of concurrent sessions."""
    core_share: float = 1
    """CPU time divided by wall time, in the steady state."""
    memory_kb: float = 0
    """The growth of the resident set size."""
    saturated: bool = True
    """Whether the core was fully used, so that the sessions got less CPU time than they needed."""
    turns: Sequence[tuple[int, float, float]] = ()
    """For each turn: its index in `ScriptGenerator.turns`, and its answer's latency and gap in ms."""


class _CpuSample(NamedTuple):
    cpu_seconds: float
    """The total of all threads."""
    wall_seconds: float


async def run_load_trial(
    driver: RuntimeDriver,
    generator: ScriptGenerator,
    stack: AsyncExitStack,
    *,
    session_count: int,
    window_seconds: int,
) -> LoadResult:
    """Ramp up to `session_count` sessions, and measure them for `window_seconds`.

    The sessions stay open on `stack`, because closing an overloaded runtime can take minutes.
    """
    end_seconds = _STEADY_STATE_START_SECONDS + window_seconds
    scripts = generator.build_load_scripts(session_count, end_seconds)
    gc.collect()
    initial_rss_kb = _read_rss_kb()
    sessions = await start_sessions(driver, scripts, stack)
    cpu_samples = await _sample_cpu_usage(sessions[-1], window_seconds)
    if cpu_samples is None:
        return LoadResult(session_count, saturated=True)
    memory_kb = _read_rss_kb() - initial_rss_kb
    cpu_seconds = sum(sample.cpu_seconds for sample in cpu_samples)
    wall_seconds = sum(sample.wall_seconds for sample in cpu_samples)
    turn_indices = {turn: index for index, turn in enumerate(generator.turns)}
    turns = [
        (
            turn_indices[timed_utterance.utterance],
            scoring.measure_answer_latency_ms(session, timed_utterance),
            scoring.measure_answer_gap_ms(session, timed_utterance),
        )
        for session, timed_utterance in scoring.iterate_turns(sessions)
        if _STEADY_STATE_START_SECONDS
        <= timed_utterance.end_seconds + _MAX_ANSWER_LATENCY_SECONDS
        <= end_seconds
    ]
    return LoadResult(
        session_count,
        core_share=cpu_seconds / wall_seconds,
        memory_kb=memory_kb,
        saturated=False,
        turns=turns,
    )


async def _sample_cpu_usage(session: HarnessSession, window_seconds: int) -> list[_CpuSample] | None:
    """Return one sample per second of the steady state, or None as soon as the CPU is saturated."""
    max_utilization = _SATURATION_UTILIZATION * len(os.sched_getaffinity(0))
    ramp_sample_count, offset_seconds = divmod(_STEADY_STATE_START_SECONDS, 1)
    await session.sleep_until(offset_seconds)
    samples = []
    saturated_sample_count = 0
    for sample_number in range(1, int(ramp_sample_count) + window_seconds + 1):
        start_cpu_seconds = time.process_time()
        start_seconds = session.get_time_seconds()
        await session.sleep_until(offset_seconds + sample_number)
        sample = _CpuSample(
            cpu_seconds=time.process_time() - start_cpu_seconds,
            wall_seconds=session.get_time_seconds() - start_seconds,
        )
        samples.append(sample)
        if sample.cpu_seconds > max_utilization * sample.wall_seconds:
            saturated_sample_count += 1
        else:
            saturated_sample_count = 0
        if saturated_sample_count == _SATURATION_SAMPLE_COUNT:
            return None
    return samples[-window_seconds:]


def _read_rss_kb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1024
