"""Measures message latency. One exchange runs at a time, on the open sessions in round-robin order."""

import asyncio
import platform
import statistics
from collections.abc import Callable, Sequence

from bench.mailboxes import ActorGroup, DispatcherActorGroup, Exchange, QueueActorGroup, ThreadedActorGroup
from bench.reporting import describe_hardware, format_cell, format_table

_EXCHANGES: tuple[Exchange, ...] = ("hop", "commit", "interrupt")
_IMPLEMENTATIONS: dict[str, Callable[[], ActorGroup]] = {
    "Cueline dispatcher": DispatcherActorGroup,
    "asyncio.Queue": QueueActorGroup,
    "ThreadingActor": ThreadedActorGroup,
}
_REPORTED_PERCENTILES = (50, 99)


async def _sample_latencies_us(
    groups: Sequence[ActorGroup], exchange: Exchange, sample_count: int
) -> list[float]:
    warm_up_count = len(groups)  # The first exchange of each group is discarded.
    latencies_us = []
    for index in range(warm_up_count + sample_count):
        latency_ns = await groups[index % len(groups)].measure_latency_ns(exchange)
        latencies_us.append(latency_ns / 1000)
    return latencies_us[warm_up_count:]


def _format_percentiles(samples: Sequence[float]) -> str:
    percentiles = statistics.quantiles(samples, n=100, method="inclusive")
    return " / ".join(format_cell(percentiles[rank - 1]) for rank in _REPORTED_PERCENTILES)


async def _measure_exchanges(
    create_group: Callable[[], ActorGroup], session_count: int, sample_count: int
) -> list[str]:
    """Return one table cell per exchange."""
    groups = [create_group() for _ in range(session_count)]
    try:
        return [
            _format_percentiles(await _sample_latencies_us(groups, exchange, sample_count))
            for exchange in _EXCHANGES
        ]
    finally:
        for group in groups:
            await group.close()


def run_benchmark(session_counts: Sequence[int], sample_count: int) -> int:
    """Print the latency of each mailbox implementation at each session count, and return the exit status."""
    rows = []
    for session_count in session_counts:
        for name, create_group in _IMPLEMENTATIONS.items():
            cells = asyncio.run(_measure_exchanges(create_group, session_count, sample_count))
            rows.append([str(session_count), name, *cells])
    print(format_table(["Open calls", "Mailbox", "One hop, µs", "Commit query, µs", "Interrupt, µs"], rows))
    print(f"\nEach is p50 / p99. Python {platform.python_version()}. {describe_hardware()}.")
    return 0
