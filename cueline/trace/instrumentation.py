"""Records the calls that the actors make to their dependencies, which are not messages."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

from cueline.actors.dependencies import ActorDependencies
from cueline.messages.agent import AgentDescription, AgentStackState
from cueline.messages.audio import Speech
from cueline.messages.base import Message
from cueline.messages.chat import ToolCall
from cueline.messages.speech import TextTransformResult
from cueline.messages.tools import ToolCallValidation
from cueline.runtime.serialization import encode_json
from cueline.trace.format import (
    READING_SOURCE,
    TOOLS_SOURCE,
    TRANSPORT_SOURCE,
    AudioCleared,
    AudioSent,
    ToolTaskCancelled,
    ToolTaskStarted,
    UnplayedAudioMeasured,
)


def instrument_dependencies(
    dependencies: ActorDependencies, record: Callable[[str, Message], None]
) -> ActorDependencies:
    """Return `dependencies` wrapped so that each synchronous call is passed to `record`, with its source."""
    wrapper = _RecordingDependencies(dependencies, record)
    return dataclasses.replace(
        dependencies, audio_sink=wrapper, models=wrapper, tool_runner=wrapper, agent_host=wrapper
    )


class _RecordingDependencies:
    def __init__(self, inner: ActorDependencies, record: Callable[[str, Message], None]) -> None:
        self._inner = inner
        self._record = record
        # These run in tasks, whose results are messages.
        self.generate = inner.models.generate
        self.synthesize = inner.models.synthesize
        self.prime = inner.models.prime
        self.prepare_context = inner.models.prepare_context

    def transform_text(self, config_number: int, text: str) -> TextTransformResult:
        result = self._inner.models.transform_text(config_number, text)
        self._record(READING_SOURCE, result)
        return result

    def play(self, speech: Speech) -> None:
        self._record(TRANSPORT_SOURCE, AudioSent(speech))
        self._inner.audio_sink.play(speech)

    def clear(self) -> None:
        self._record(TRANSPORT_SOURCE, AudioCleared())
        self._inner.audio_sink.clear()

    def unplayed_ms(self) -> float:
        duration_ms = float(self._inner.audio_sink.unplayed_ms())
        self._record(READING_SOURCE, UnplayedAudioMeasured(duration_ms))
        return duration_ms

    def validate_tool_call(self, config_number: int, tool_call: ToolCall) -> ToolCallValidation:
        validation = self._inner.tool_runner.validate_tool_call(config_number, tool_call)
        self._record(READING_SOURCE, validation)
        return validation

    def start_task(
        self,
        execution_id: int,
        config_number: int,
        tool_call: ToolCall,
        arguments: Any,
        idempotency_seed: str,
    ) -> None:
        self._record(TOOLS_SOURCE, ToolTaskStarted(execution_id, zlib.crc32(encode_json(idempotency_seed))))
        self._inner.tool_runner.start_task(
            execution_id, config_number, tool_call, arguments, idempotency_seed
        )

    def cancel_task(self, execution_id: int) -> None:
        self._record(TOOLS_SOURCE, ToolTaskCancelled(execution_id))
        self._inner.tool_runner.cancel_task(execution_id)

    def describe_agent(self, agent_id: int) -> AgentDescription:
        description = self._inner.agent_host.describe_agent(agent_id)
        self._record(READING_SOURCE, description)
        return description

    def apply_agent_stack(self, state: AgentStackState) -> None:
        self._record(TOOLS_SOURCE, state)
        self._inner.agent_host.apply_agent_stack(state)
