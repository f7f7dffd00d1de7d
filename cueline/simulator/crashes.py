"""Injects the exceptions of a scenario's `[[crash]]` entries into the actors."""

from collections.abc import Callable, Sequence
from typing import Any

from cueline.runtime.actor import Actor
from cueline.runtime.clock import Clock
from cueline.simulator.checker.record import InjectedFault, SessionRecord
from cueline.simulator.scenario import Crash


class ScriptedCrashError(Exception):
    """The exception that a `[[crash]]` entry raises inside an actor."""


class CrashInjector:
    """Raises each crash once. Step counts persist across restarts of the actors."""

    def __init__(self, clock: Clock, crashes: Sequence[Crash], record: SessionRecord) -> None:
        self._clock = clock
        self._crashes = crashes
        self._record = record
        self._remaining_step_counts = [crash.count for crash in crashes]

    def instrument_actor(self, actor: Actor[Any]) -> None:
        """Wrap each method of `actor` that a crash names as its `step`."""
        actor_name = type(actor).__name__
        steps = {crash.step for crash in self._crashes if crash.actor == actor_name}
        for step in steps:
            setattr(actor, step, self._wrap_step(actor_name, step, getattr(actor, step)))

    def _wrap_step(self, actor_name: str, step: str, method: Callable[..., None]) -> Callable[..., None]:
        def run_step(*arguments: object) -> None:
            message_name = type(arguments[0]).__name__ if arguments else None
            crash = self._count_step(actor_name, step, message_name)
            if crash is None or crash.after:
                method(*arguments)
            if crash is not None:
                location = f"{actor_name}.{step}({message_name or ''})"
                now_ms = self._clock.now()
                self._record.faults.append(
                    InjectedFault("actor", actor_name, start_ms=now_ms, end_ms=now_ms, detail=location)
                )
                raise ScriptedCrashError(f"{'after' if crash.after else 'before'} {location}")

        return run_step

    def _count_step(self, actor_name: str, step: str, message_name: str | None) -> Crash | None:
        """Decrement the count of every matching crash, and return the last one that reaches zero."""
        due_crash = None
        now_ms = self._clock.now()
        for index, crash in enumerate(self._crashes):
            matches_step = crash.actor == actor_name and crash.step == step
            if matches_step and crash.message in (None, message_name) and now_ms >= crash.start:
                self._remaining_step_counts[index] -= 1
                if self._remaining_step_counts[index] == 0:
                    due_crash = crash
        return due_crash
