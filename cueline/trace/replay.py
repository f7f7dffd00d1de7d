"""Feeds the inputs in a trace through the real actors, and compares their decisions with those recorded."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from typing import Any

import msgspec

from cueline.actors import ACTOR_CLASSES
from cueline.actors.dependencies import ActorDependencies
from cueline.messages.agent import AgentDescription
from cueline.messages.base import Message, TimerFired
from cueline.messages.chat import ToolCall
from cueline.messages.journal import ActorsStarted
from cueline.messages.speech import TextTransformResult
from cueline.messages.tools import ToolCallValidation
from cueline.runtime.actor import Actor
from cueline.runtime.clock import Clock
from cueline.runtime.dispatcher import EXTERNAL_SOURCE, Crash, Dispatcher
from cueline.runtime.serialization import encode_json
from cueline.runtime.tasks import TaskSet
from cueline.runtime.virtual_time import run_virtual
from cueline.trace.encoding import (
    NumberedLine,
    decode_message,
    get_recorded_type_names,
    iter_migrated_lines,
    summarize_message,
)
from cueline.trace.format import (
    READING_SOURCE,
    SESSION_SOURCE,
    Crashed,
    Recording,
    TraceError,
    TraceLine,
    UnplayedAudioMeasured,
    get_message_types,
    read_trace,
)
from cueline.trace.instrumentation import instrument_dependencies


@dataclass(frozen=True)
class Difference:
    """The first decision in which a replay differs from its trace. Messages are in the current format."""

    line: int
    """The line number in the trace file."""
    cause: TraceLine
    """The input that the actors were handling."""
    recorded: TraceLine | None
    """None if the replay made an additional decision."""
    replayed: TraceLine | None
    """None if the replay omitted the recorded decision."""
    error: BaseException | None = None
    """An exception that the replay raised and the recorded session did not."""

    @property
    def fields(self) -> list[tuple[str, Any, Any]]:
        """The path, the recorded value and the replayed value of each field that differs."""
        if self.recorded is None or self.replayed is None:
            return []
        return list(_iter_changed_fields(self.recorded.message, self.replayed.message))


@dataclass
class Replay:
    """The result of `replay`."""

    inputs: int = 0
    """The number of inputs that were replayed."""
    decisions: int = 0
    """The number of decisions that matched the trace."""
    difference: Difference | None = None
    crashes: list[tuple[TraceLine, BaseException | None]] = field(default_factory=list)
    """Each recorded crash, with the exception that the replay raised at that point, if any."""
    is_cut_short: bool = False
    """Whether the trace ends before the session closed."""


def replay(trace: str | os.PathLike[str]) -> Replay:
    """Replay the trace at the path `trace`, up to its first difference. No provider or tool is called.

    Call it outside any running event loop. Raises `TraceError` if the trace cannot be read or decoded.
    """
    return run_virtual(_replay_recording(read_trace(trace)))


async def _replay_recording(recording: Recording) -> Replay:
    replayer = _Replayer(recording)
    try:
        return replayer.replay_steps()
    finally:
        replayer.dispatcher.stop()


class _ManualClock(Clock):
    """A clock whose time the replay sets. Its timers never fire, since the trace records when they did."""

    time_ms = 0

    def now(self) -> int:
        return self.time_ms

    def call_at(
        self, deadline_ms: int, callback: Callable[[], object], context: Context | None = None
    ) -> asyncio.TimerHandle:
        return asyncio.TimerHandle(deadline_ms, callback, (), self.loop)


class _NullTaskSet(TaskSet):
    """Starts no task, since the trace holds every message that the tasks sent."""

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> Any:
        coroutine.close()
        return self._loop.create_future()


class _MissingReadingError(Exception):
    """An actor read a value from a dependency that it did not read in the recorded session."""


class _RecordedDependencies:
    """Replaces every dependency of the actors. It returns recorded readings, and has no side effects."""

    def __init__(self) -> None:
        self.readings: deque[Message] = deque()

    def unplayed_ms(self) -> float:
        return self._pop_reading(UnplayedAudioMeasured).duration_ms

    def validate_tool_call(self, config_number: int, tool_call: ToolCall) -> ToolCallValidation:
        return self._pop_reading(ToolCallValidation)

    def transform_text(self, config_number: int, text: str) -> TextTransformResult:
        return self._pop_reading(TextTransformResult)

    def describe_agent(self, agent_id: int) -> AgentDescription:
        return self._pop_reading(AgentDescription)

    def _pop_reading[T](self, message_type: type[T]) -> T:
        for reading in self.readings:
            if isinstance(reading, message_type):
                self.readings.remove(reading)
                return reading
        raise _MissingReadingError(f"the trace has no reading of {message_type.__name__} for this input")

    def _do_nothing(self, *_: object) -> Any:
        return None

    play = clear = start_task = cancel_task = apply_agent_stack = generate = synthesize = _do_nothing

    async def _fail_if_awaited(self, *_: object) -> Any:
        raise AssertionError("no task may run in a replay")

    prime = prepare_context = predict_end_of_turn = _fail_if_awaited


@dataclass(frozen=True)
class _Step:
    """One input, and the lines from it to the next input."""

    cause: NumberedLine
    consequences: list[NumberedLine] = field(default_factory=list)

    @property
    def crash_line(self) -> TraceLine | None:
        return next((line for _, line in self.consequences if _is_crash(line)), None)

    @property
    def actor_lines(self) -> list[NumberedLine]:
        """The consequences before any crash. Those after it come from the supervisor."""
        return list(takewhile(lambda numbered_line: not _is_crash(numbered_line.line), self.consequences))

    @property
    def last_line_number(self) -> int:
        return self.consequences[-1].number if self.consequences else self.cause.number


class _Replayer:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._message_types = get_message_types()
        self._recorded_type_names = get_recorded_type_names(recording)
        self._result = Replay(is_cut_short=recording.is_truncated)
        self._decisions: list[TraceLine] = []
        self._crash: Crash | None = None
        self._clock = _ManualClock(asyncio.get_running_loop())
        self.dispatcher = Dispatcher(self._clock, self._store_crash, self._store_decision)
        self.dispatcher.tasks = _NullTaskSet(self._clock.loop, lambda *_: None)
        recorded = self._recorded_dependencies = _RecordedDependencies()
        predict_end_of_turn = recorded.predict_end_of_turn if recording.header.has_turn_model else None
        self._dependencies = instrument_dependencies(
            ActorDependencies(
                audio_sink=recorded,
                models=recorded,
                tool_runner=recorded,
                agent_host=recorded,
                predict_end_of_turn=predict_end_of_turn,
            ),
            lambda source, message: self._store_decision(self._clock.time_ms, source, message),
        )

    def replay_steps(self) -> Replay:
        steps = _split_into_steps(iter_migrated_lines(self._recording))
        for step in steps:
            self._result.inputs += 1
            is_truncated = self._result.is_cut_short and step is steps[-1]
            self._result.difference = self._replay_step(step, is_truncated=is_truncated)
            if self._result.difference:
                break
        return self._result

    def _replay_step(self, step: _Step, *, is_truncated: bool) -> Difference | None:
        cause = step.cause.line
        actor_lines = step.actor_lines
        self._recorded_dependencies.readings = deque(
            self._decode_line(reading) for reading in actor_lines if reading.line.source == READING_SOURCE
        )
        self._clock.time_ms = cause.at
        if actual_timer := self._deliver_input(self._decode_line(step.cause)):
            return Difference(line=step.cause.number, cause=cause, recorded=cause, replayed=actual_timer)

        expected = [
            decision
            for decision in actor_lines
            if decision.line.source not in (READING_SOURCE, SESSION_SOURCE)
        ]
        decisions, crash = self._take_output()
        crash_line = step.crash_line
        if crash_line or is_truncated:
            # The recorded decisions and readings end where the session crashed or was killed.
            decisions = decisions[: len(expected)]
            if crash and isinstance(crash.error, _MissingReadingError):
                crash = None
        new_error = None
        if crash_line:
            self._result.crashes.append((crash_line, crash.error if crash else None))
            self.dispatcher.stop_actors()
        elif crash:
            new_error = crash.error
            decisions.append(
                _create_line(cause.at, crash.component_name, Crashed(crash.component_name, repr(new_error)))
            )
        return self._compare_decisions(step, expected, decisions, new_error)

    def _compare_decisions(
        self,
        step: _Step,
        expected: list[NumberedLine],
        decisions: list[TraceLine],
        error: BaseException | None,
    ) -> Difference | None:
        for recorded, replayed in zip_longest(expected, decisions):
            if recorded is None or replayed is None or not _is_same_decision(recorded.line, replayed):
                return Difference(
                    line=recorded.number if recorded else step.last_line_number,
                    cause=step.cause.line,
                    recorded=recorded.line if recorded else None,
                    replayed=replayed,
                    error=error,
                )
            self._result.decisions += 1
        return None

    def _deliver_input(self, message: Message) -> TraceLine | None:
        """If `message` fires a timer that its actor has not set, return the actor's actual timer instead."""
        if isinstance(message, TimerFired):
            return self._fire_timer(message)
        if isinstance(message, ActorsStarted):
            for actor_class in ACTOR_CLASSES:
                if actor_class.__name__ in message.actor_names:
                    actor_class.start(self.dispatcher, self._dependencies, message.config)
        self.dispatcher.send(message)
        return None

    def _fire_timer(self, timer: TimerFired) -> TraceLine | None:
        deadline_ms = None
        for actor in self.dispatcher.actors:
            if isinstance(actor, Actor) and type(actor).__name__ == timer.actor_name:
                deadline_ms = actor.timer_deadline_ms
                if deadline_ms == timer.deadline_ms:
                    actor.fire_timer()
                    return None
        return _create_line(self._clock.time_ms, EXTERNAL_SOURCE, TimerFired(timer.actor_name, deadline_ms))

    def _take_output(self) -> tuple[list[TraceLine], Crash | None]:
        """Return the decisions and the crash that the last input caused, and reset both."""
        output = (self._decisions, self._crash)
        self._decisions = []
        self._crash = None
        return output

    def _decode_line(self, numbered_line: NumberedLine) -> Message:
        fields = numbered_line.line.message
        type_name = fields["type"]
        error_prefix = f"{self._recording.path}: line {numbered_line.number} cannot be replayed"
        if type_name not in self._message_types:
            raise TraceError(f"{error_prefix}: this Cueline has no message {type_name!r}")
        try:
            return decode_message(fields, self._message_types[type_name])
        except msgspec.ValidationError as error:
            raise TraceError(f"{error_prefix}: {error}") from None

    def _store_decision(self, timestamp_ms: int, source: str, message: Message) -> None:
        if (
            source not in (EXTERNAL_SOURCE, READING_SOURCE)
            and type(message).__name__ in self._recorded_type_names
        ):
            self._decisions.append(_create_line(timestamp_ms, source, message))

    def _store_crash(self, crash: Crash) -> Sequence[Message]:
        self._crash = crash
        return ()


def _split_into_steps(lines: Iterable[NumberedLine]) -> list[_Step]:
    steps: list[_Step] = []
    for numbered_line in lines:
        if numbered_line.line.source == EXTERNAL_SOURCE:
            steps.append(_Step(numbered_line))
        elif steps:
            steps[-1].consequences.append(numbered_line)
    return steps


def _create_line(timestamp_ms: int, source: str, message: Message) -> TraceLine:
    return TraceLine(timestamp_ms, source, msgspec.json.decode(encode_json(summarize_message(message))))


def _is_crash(line: TraceLine) -> bool:
    return bool(line.message["type"] == Crashed.__name__)


def _is_same_decision(recorded: TraceLine, replayed: TraceLine) -> bool:
    if recorded.source != replayed.source:
        return False
    return not any(_iter_changed_fields(recorded.message, replayed.message))


def _iter_changed_fields(recorded: Any, replayed: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Audio samples are ignored, and so is a field that was added after the trace was written."""
    if recorded == replayed:
        return
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        for name, value in recorded.items():
            if name != "pcm":
                yield from _iter_changed_fields(value, replayed.get(name), f"{path}.{name}" if path else name)
    elif isinstance(recorded, list) and isinstance(replayed, list) and len(recorded) == len(replayed):
        for index, (recorded_item, replayed_item) in enumerate(zip(recorded, replayed, strict=True)):
            yield from _iter_changed_fields(recorded_item, replayed_item, f"{path}[{index}]")
    else:
        yield path, recorded, replayed
