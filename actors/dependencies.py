"""Everything outside the actors that they can call. A replay substitutes recorded values."""

from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from cueline.messages.agent import AgentDescription, AgentStackState
from cueline.messages.audio import Speech
from cueline.messages.chat import Request, ToolCall
from cueline.messages.speech import TextTransformResult
from cueline.messages.tools import ToolCallValidation


class AudioSink(Protocol):
    """The transport's audio output."""

    def play(self, speech: Speech) -> None:
        """Append `speech` to the transport's playout buffer."""

    def clear(self) -> None:
        """Discard the audio that has not played yet."""

    def unplayed_ms(self) -> float:
        """Return the duration of the buffered audio, or 0 if the transport cannot tell."""


class ModelGateway(Protocol):
    """The providers and hooks of each agent configuration. Only `transform_text` is called outside a task."""

    def transform_text(self, config_number: int, text: str) -> TextTransformResult:
        """Apply the agent's `shape` hook to `text`."""

    def generate(self, config_number: int, request: Request) -> AsyncIterator[str | ToolCall]:
        """Stream the LLM's response to `request`."""

    def synthesize(self, config_number: int, text: str) -> AsyncIterator[Speech]:
        """Stream the audio of `text` from the TTS."""

    async def prime(self, config_number: int, request: Request) -> None:
        """Prewarm the LLM's prompt cache with `request`."""

    async def prepare_context(self, config_number: int, text: str) -> str:
        """Return the `prepare` hook's context for the user's `text`. It never raises, and has a timeout."""


class ToolRunner(Protocol):
    """Runs tool functions in tasks that survive a crash of the actors. Each task sends one `ToolEnded`."""

    def validate_tool_call(self, config_number: int, tool_call: ToolCall) -> ToolCallValidation:
        """Validate the arguments of `tool_call`, and compute its confirmation prompt."""

    def start_task(
        self,
        execution_id: int,
        config_number: int,
        tool_call: ToolCall,
        arguments: Any,
        idempotency_seed: str,
    ) -> None:
        """Start the tool's task. `idempotency_seed` is the same for this attempt after a resume."""

    def cancel_task(self, execution_id: int) -> None:
        """Cancel the tool's task, if it is still running."""


class AgentHost(Protocol):
    """Holds the agents' code, and the agent stack's checkpoint."""

    def describe_agent(self, agent_id: int) -> AgentDescription:
        """Return the agent's configuration with all updates applied."""

    def apply_agent_stack(self, state: AgentStackState) -> None:
        """Store `state`, and run the active agent's `on_enter` hook if `activation_count` has increased."""


PredictEndOfTurn = Callable[[int, str], Coroutine[Any, Any, None]]
"""Takes the number of a pause and the turn's transcript, and sends an `EndOfTurnPredicted`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ActorDependencies:
    """The dependencies that every actor is constructed with."""

    audio_sink: AudioSink
    models: ModelGateway
    tool_runner: ToolRunner
    agent_host: AgentHost
    predict_end_of_turn: PredictEndOfTurn | None
