"""Messages about the session's agents, which the actors know only by their configuration."""

from cueline.messages.base import Message, Value
from cueline.messages.chat import ToolSpec
from cueline.messages.settings import Settings
from cueline.messages.tools import ToolInfo

GREETING_ID_PREFIX = "greeting-"
"""The start of the utterance id of each agent's greeting."""


class AgentConfig(Value, frozen=True):
    """One revision of an agent's configuration. `number` identifies its code and its providers."""

    number: int
    name: str
    instructions: str
    tools: dict[str, ToolInfo]
    tool_specs: tuple[ToolSpec, ...]
    has_prepare_hook: bool
    supports_priming: bool
    has_shape_hook: bool
    context_chars: int
    settings: Settings


class AgentConfigChanged(Message, frozen=True):
    """Another agent has become active, or the active one has been updated. Open drafts are stale."""

    config: AgentConfig
    is_on_enter_running: bool = False
    """True if the agent's `on_enter` hook is running, so that its first reply must wait."""


class OnEnterCompleted(Message, frozen=True):
    """The `on_enter` hook of the agent with this configuration number has returned."""

    config_number: int


class AgentChanged(Message, frozen=True):
    """The session has been handed off to the agent called `name`."""

    name: str


class HandoffRequested(Message, frozen=True):
    """The application has called `Session.hand_off`. `sequence_number` counts such requests from 1."""

    sequence_number: int
    agent_id: int


class AgentDescription(Message, frozen=True):
    """The latest configuration of an agent, and what happens when it is activated."""

    config: AgentConfig
    greeting: str
    has_on_enter: bool
    is_on_enter_running: bool


class AgentStackState(Message, frozen=True):
    """The ToolExecutor's checkpoint of the agent stack. An agent's id stays the same across updates."""

    base_agent_id: int
    """The agent that owns the session, below any sub-agent task."""
    active_agent_id: int
    active_config_number: int
    is_activation_pending: bool = True
    """True if the base agent has not been activated since it became the base agent."""
    activated_agent_ids: tuple[int, ...] = ()
    activation_count: int = 0
    """Each increment runs the active agent's `on_enter` hook."""
    greeting_agent_id: int | None = None
    """The agent whose greeting was queued last, until that greeting is withdrawn."""
    handoff_count: int = 0
    last_sequence_number: int = 0
    """That of the last `HandoffRequested` that was applied."""
    last_handoff_execution_id: int | None = None
    """The tool execution whose `HandoffEffect` was applied last."""
    last_handoff_has_greeting: bool = False
