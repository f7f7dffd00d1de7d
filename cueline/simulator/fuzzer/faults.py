"""Generates faults in the providers, the transport and the journal, and crashes of the actors."""

import functools
from typing import get_args, get_type_hints

import msgspec

from cueline.actors.replies.speculator import Speculator
from cueline.actors.speech.output import AudioOutput
from cueline.actors.speech.queue import SpeechQueue
from cueline.actors.tools.executor import ToolExecutor
from cueline.actors.turns.detector import TurnDetector
from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.scenario import FAULT_KINDS, ActorName, ActorStep, Crash, Fault

_ACTOR_CLASSES_BY_NAME = {
    actor_class.__name__: actor_class
    for actor_class in (TurnDetector, Speculator, ToolExecutor, SpeechQueue, AudioOutput)
}


def generate_faults(rng: SeededRandom, max_start_ms: int, *, has_journal: bool) -> tuple[Fault, ...]:
    """Return up to two provider or transport faults, and with `has_journal` possibly a journal fault."""
    faults = []
    for _ in range(rng.draw_one_of(0, 0, 0, 1, 1, 2)):
        component = rng.draw_one_of("llm", "llm", "llm", "tts", "tts", "stt", "stt", "input", "output")
        faults.append(generate_fault(rng, component, max_start_ms))
    if has_journal and rng.draw_bool(0.5):
        faults.append(generate_fault(rng, "journal", max_start_ms))
    return tuple(faults)


def generate_fault(rng: SeededRandom, component: str, max_start_ms: int) -> Fault:
    """Return a fault in `component` that starts no later than `max_start_ms`."""
    start_ms = 0 if rng.draw_bool(0.08) else rng.draw_ms(0, max_start_ms)
    kind = rng.choice(FAULT_KINDS[component])
    duration_ms = rng.draw_one_of(300, 1500, 1500, 5000, 60_000)
    fields = {"in": component, "kind": kind, "from": start_ms, "to": start_ms + duration_ms}
    if kind == "slow":
        fields["delay"] = rng.draw_one_of(100, 600, 2500, 6000)
    elif component in ("llm", "tts"):
        fields["after"] = rng.draw_one_of(0, 0, 1, 4)
    return msgspec.convert(fields, Fault)


def generate_crashes(rng: SeededRandom, max_start_ms: int) -> tuple[Crash, ...]:
    """Return up to six actor crashes, each enabled no later than `max_start_ms`."""
    crash_count = rng.draw_one_of(*[0] * 9, 1, 1, 1, 2, 3, 6)
    return tuple(_generate_crash(rng, max_start_ms) for _ in range(crash_count))


def _generate_crash(rng: SeededRandom, max_start_ms: int) -> Crash:
    actor_name: ActorName = rng.choice(get_args(ActorName))
    start_ms = rng.draw_ms(0, max_start_ms)
    is_after_step = rng.draw_bool(0.5)
    if rng.draw_bool(0.35):  # selecting by type makes a crash on a rare message as likely as on a common one
        message_name = rng.choice(_list_accepted_message_names(actor_name))
        return Crash(
            actor=actor_name, message=message_name, start=rng.draw_one_of(0, start_ms), after=is_after_step
        )
    step: ActorStep = rng.choice((*get_args(ActorStep), "send"))
    return Crash(actor=actor_name, step=step, start=start_ms, count=rng.randint(1, 6), after=is_after_step)


@functools.cache
def _list_accepted_message_names(actor_name: str) -> list[str]:
    message_union = get_type_hints(_ACTOR_CLASSES_BY_NAME[actor_name].receive)["message"]
    return sorted(message_type.__name__ for message_type in get_args(message_union))
