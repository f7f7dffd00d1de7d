"""Checks that real-time sessions with random hang-ups leak nothing, and that a long session stays fast."""

import argparse
import asyncio
import functools
import gc
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pykka

from bench.fakes import SlotBookingLLM, create_session, create_tts
from bench.soak_length import check_long_session_cost
from cueline import Agent, Session, ToolContext, events, tool
from cueline.runtime.actor import Actor
from cueline.simulator.fakes import FakeTransport

BATCH_COUNT = 20
_WARM_UP_BATCH_COUNT = 5  # The allocator's pools grow during these batches.
_MAX_BLOCK_GROWTH_PER_SESSION = 0.2
_MAX_RSS_GROWTH_RATIO = 0.1
_JOURNAL_PROBABILITY = 0.5
_TRACE_PROBABILITY = 0.25
_CRASH_PROBABILITY = 0.1
_MAX_STEPS_BEFORE_CRASH = 300
_MAX_USER_PAUSE_SECONDS = 3
_THREAD_EXIT_SECONDS = 0.3
_BYTES_PER_MIB = 2**20
_UTTERANCES = ("book Tuesday.", "book Friday.", "check Monday.", "When are you open?", "Okay.", "No, wait.")
_COUNTED_RESOURCES = ("tasks", "threads", "actors", "sessions", "files")


class ResourceUsage(NamedTuple):
    """The memory use and resource counts of the process. The field names are the report's column headers."""

    rss_mb: float
    blocks: int
    """The number of memory blocks that Python's allocator has allocated."""
    tasks: int
    threads: int
    actors: int
    sessions: int
    files: int


def measure_resource_usage() -> ResourceUsage:
    """Return the current usage, after clearing caches and collecting garbage."""
    _clear_bounded_caches()
    gc.collect()
    resident_page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return ResourceUsage(
        rss_mb=resident_page_count * os.sysconf("SC_PAGE_SIZE") / _BYTES_PER_MIB,
        blocks=sys.getallocatedblocks(),
        tasks=len(asyncio.all_tasks()),
        threads=threading.active_count(),
        actors=len(pykka.ActorRegistry.get_all()),
        sessions=len([instance for instance in gc.get_objects() if type(instance) is Session]),
        files=len(list(Path("/proc/self/fd").iterdir())),
    )


def _clear_bounded_caches() -> None:
    """These caches take thousands of sessions to fill, which would resemble a leak and could hide one."""
    sys._clear_internal_caches()
    for instance in gc.get_objects():
        if type(instance) is functools._lru_cache_wrapper and instance.cache_info().maxsize is not None:
            instance.cache_clear()


# In both tools, `ctx.userdata` is the duration in seconds.
@tool(filler="Booking that.")
def book(ctx: ToolContext, slot: str) -> str:
    time.sleep(ctx.userdata)
    return f"Booked {slot}."


@tool(read_only=True)
async def check(ctx: ToolContext, slot: str) -> str:
    await asyncio.sleep(ctx.userdata)
    return f"{slot} is free."


class SoakTest:
    """Runs batches of random sessions.

    Half of the sessions share a SQLite journal, a quarter record a trace, and in a tenth an actor crashes.
    """

    def __init__(self, directory: Path, seed: int, max_session_seconds: float) -> None:
        self._directory = directory
        self._rng = random.Random(seed)
        self._max_session_seconds = max_session_seconds
        self._agent = Agent(greeting="Hello.", tools=[book, check])
        self._llm = SlotBookingLLM(latency_ms=300, record_requests=False)
        # The phrase cache has entries per TTS object, so one object per session would resemble a leak.
        self._tts = create_tts(character_duration_ms=40)
        self.event_counts = Counter[str]()

    async def run_batch(self, session_count: int) -> ResourceUsage:
        """Run `session_count` concurrent sessions, and return the resource usage after all have closed."""
        await asyncio.gather(*(self._run_session() for _ in range(session_count)))
        await asyncio.sleep(_THREAD_EXIT_SECONDS)  # A thread may outlive the delivery of its result.
        return measure_resource_usage()

    async def _run_session(self) -> None:
        rng = self._rng
        max_start_delay_seconds = self._max_session_seconds / 10
        max_tool_seconds = self._max_session_seconds / 5
        await asyncio.sleep(rng.uniform(0, max_start_delay_seconds))
        session, transport = create_session(
            self._agent,
            self._llm,
            self._tts,
            userdata=rng.uniform(0, max_tool_seconds),
            journal=self._directory / "journal.db" if rng.random() < _JOURNAL_PROBABILITY else None,
            trace=self._directory if rng.random() < _TRACE_PROBABILITY else None,
        )
        if rng.random() < _CRASH_PROBABILITY:
            session.instrument = _CrashInjector(rng.randrange(1, _MAX_STEPS_BEFORE_CRASH)).instrument_actor
        session.watch(self._count_event)
        async with session:
            user_task = asyncio.create_task(self._send_utterances(transport))
            await asyncio.sleep(rng.uniform(0, self._max_session_seconds))
            self.event_counts[f"hang-ups while {session.state}"] += 1
            user_task.cancel()
            transport.disconnect()
            await session.wait_closed()

    async def _send_utterances(self, transport: FakeTransport) -> None:
        while True:
            await asyncio.sleep(self._rng.uniform(0, _MAX_USER_PAUSE_SECONDS))
            await transport.send_utterance(self._rng.choice(_UTTERANCES))

    def _count_event(self, event: events.Event) -> None:
        match event:
            case events.TurnCommitted():
                self.event_counts["turns"] += 1
            case events.CallChanged(record) if not record.in_flight:
                self.event_counts[f"tool calls {record.state}"] += 1
            case events.ErrorOccurred(source):
                self.event_counts["crashes" if source == "runtime" else f"errors in {source}"] += 1
            case events.Closed(reason):
                self.event_counts[f"closed by {reason}"] += 1


class _CrashInjector:
    """Raises once, on call number `step_count` of `advance` across all instrumented actors."""

    def __init__(self, step_count: int) -> None:
        self._remaining_step_count = step_count

    def instrument_actor(self, actor: Actor[Any]) -> None:
        original_advance = actor.advance

        def advance_or_raise() -> None:
            self._remaining_step_count -= 1
            if self._remaining_step_count == 0:
                raise RuntimeError("injected crash")
            original_advance()

        actor.advance = advance_or_raise  # type: ignore[method-assign]


def find_leaked_resources(before: ResourceUsage, after: ResourceUsage) -> list[str]:
    """Return the name of each resource whose count is higher in `after` than in `before`."""
    return [name for name in _COUNTED_RESOURCES if getattr(after, name) > getattr(before, name)]


def _has_memory_grown(usage_by_batch: Sequence[ResourceUsage], batch_size: int) -> bool:
    baseline = usage_by_batch[_WARM_UP_BATCH_COUNT - 1]
    final_usage = usage_by_batch[-1]
    session_count = batch_size * (BATCH_COUNT - _WARM_UP_BATCH_COUNT)
    max_block_count = baseline.blocks + _MAX_BLOCK_GROWTH_PER_SESSION * session_count
    max_rss_mb = baseline.rss_mb * (1 + _MAX_RSS_GROWTH_RATIO)
    return final_usage.blocks > max_block_count or final_usage.rss_mb > max_rss_mb


async def _check_for_leaks(session_count: int, seed: int, directory: Path) -> bool:
    """Print the resource usage after each batch, and return whether nothing leaked."""
    soak_test = SoakTest(directory, seed, max_session_seconds=10)
    initial_usage = measure_resource_usage()
    batch_size = session_count // BATCH_COUNT
    print(*(f"{name:>9}" for name in ("calls", *ResourceUsage._fields)))
    usage_by_batch = []
    for batch_number in range(1, BATCH_COUNT + 1):
        usage = await soak_test.run_batch(batch_size)
        usage_by_batch.append(usage)
        print(*(f"{value:>9.0f}" for value in (batch_number * batch_size, *usage)), flush=True)
    for name, count in sorted(soak_test.event_counts.items()):
        print(f"{count:>9} {name}")
    failures = {
        f"{name} leaked" for usage in usage_by_batch for name in find_leaked_resources(initial_usage, usage)
    }
    if _has_memory_grown(usage_by_batch, batch_size):
        failures.add("memory grew")
    print(f"FAILED: {', '.join(sorted(failures))}." if failures else "Memory is flat, and nothing leaked.")
    return not failures


def run_benchmark(session_count: int, seed: int, selected_check: str | None) -> int:
    """Run the "length" check, the "calls" check, or by default both, and return the exit status."""
    check_results = []
    if selected_check != "calls":
        check_results.append(check_long_session_cost())
    if selected_check != "length":
        with tempfile.TemporaryDirectory() as directory:
            check_results.append(asyncio.run(_check_for_leaks(session_count, seed, Path(directory))))
    return 0 if all(check_results) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument(
        "--calls", type=int, default=2000, help=f"total sessions, run in {BATCH_COUNT} batches"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("calls", "length"))
    options = parser.parse_args()
    if options.calls < BATCH_COUNT or options.calls % BATCH_COUNT:
        parser.error(f"--calls must be a positive multiple of {BATCH_COUNT}, got {options.calls}")
    if options.only != "length" and sys.platform != "linux":
        parser.error("the leak check reads /proc, which requires Linux; add --only length")
    sys.exit(run_benchmark(options.calls, options.seed, options.only))
