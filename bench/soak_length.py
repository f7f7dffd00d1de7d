"""Compares the CPU time per turn of a long and a short session. It runs on virtual time."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from bench.fakes import SlotBookingLLM, create_session, create_tts
from cueline import Agent, tool
from cueline.simulator import run_virtual

_SHORT_TURN_COUNT = 20
_LENGTH_RATIO = 10
_LONG_TURN_COUNT = _SHORT_TURN_COUNT * _LENGTH_RATIO
_REPETITION_COUNT = 40
_MICROSECONDS_PER_SECOND = 1e6
_UTTERANCE_TEMPLATES = (
    "What are the hours on day {}?",
    "check day {}.",
    "Is there parking on day {}?",
    "book day {}.",
)


class TurnCost(NamedTuple):
    """CPU time per turn."""

    runtime_us: float
    serialization_us: float
    """The time to encode the turn's requests as JSON, which is the minimum work of any LLM provider."""


async def _describe_slot(slot: str) -> str:
    return f"All is well for {slot}."


async def _measure_session(turn_count: int) -> TurnCost:
    llm = SlotBookingLLM(latency_ms=300)
    agent = Agent(
        tools=[tool(_describe_slot, name="book"), tool(_describe_slot, name="check", read_only=True)]
    )
    session, transport = create_session(agent, llm, create_tts(character_duration_ms=60))
    async with session:
        start_seconds = time.process_time()
        for turn_index in range(turn_count):
            template = _UTTERANCE_TEMPLATES[turn_index % len(_UTTERANCE_TEMPLATES)]
            await transport.send_utterance(template.format(turn_index))
            await session.wait_idle()
        runtime_seconds = time.process_time() - start_seconds
    user_message_count = len([message for message in session.history if message.role == "user"])
    if user_message_count != turn_count:
        raise RuntimeError(f"expected {turn_count} user messages in the history, got {user_message_count}")
    start_seconds = time.process_time()
    for request in llm.requests:
        msgspec.json.encode([message.to_openai() for message in request.messages])
    serialization_seconds = time.process_time() - start_seconds
    return TurnCost(
        runtime_us=runtime_seconds * _MICROSECONDS_PER_SECOND / turn_count,
        serialization_us=serialization_seconds * _MICROSECONDS_PER_SECOND / turn_count,
    )


def _aggregate_costs(costs: Sequence[TurnCost], aggregate: Callable[[list[float]], float]) -> TurnCost:
    return TurnCost(
        runtime_us=aggregate([cost.runtime_us for cost in costs]),
        serialization_us=aggregate([cost.serialization_us for cost in costs]),
    )


def _measure_mean_cost(*, session_count: int, turn_count: int) -> TurnCost:
    costs = [run_virtual(_measure_session(turn_count)) for _ in range(session_count)]
    return _aggregate_costs(costs, statistics.mean)


def check_long_session_cost() -> bool:
    """Print both costs, and return whether the growth of the prompts explains a long session's extra cost."""
    short_costs = []
    long_costs = []
    # Ten short sessions alternate with one long one, so both have the same turn count and system noise.
    for _ in range(_REPETITION_COUNT):
        short_costs.append(_measure_mean_cost(session_count=_LENGTH_RATIO, turn_count=_SHORT_TURN_COUNT))
        long_costs.append(_measure_mean_cost(session_count=1, turn_count=_LONG_TURN_COUNT))
    short_median = _aggregate_costs(short_costs, statistics.median)
    long_median = _aggregate_costs(long_costs, statistics.median)
    print(f"{'turns':>6}{'CPU per turn':>15}{'its prompts as JSON':>22}")
    for turn_count, cost in ((_SHORT_TURN_COUNT, short_median), (_LONG_TURN_COUNT, long_median)):
        print(f"{turn_count:>6}{cost.runtime_us:>12.0f} µs{cost.serialization_us:>19.0f} µs")

    differences_us = [
        long_cost.runtime_us - short_cost.runtime_us
        for short_cost, long_cost in zip(short_costs, long_costs, strict=True)
    ]
    extra_runtime_us = statistics.mean(differences_us)
    standard_error_us = statistics.stdev(differences_us) / math.sqrt(_REPETITION_COUNT)
    error_margin_us = 2 * standard_error_us
    extra_serialization_us = long_median.serialization_us - short_median.serialization_us
    print(
        f"A long call's turn costs {extra_runtime_us:.0f} ± {error_margin_us:.0f} µs more,"
        f" and its prompts {extra_serialization_us:.0f} µs more."
    )
    if extra_runtime_us - error_margin_us > extra_serialization_us:
        print("FAILED: a long call costs too much.")
        return False
    print("A long call costs only what its prompt needs.")
    return True
