"""Messages about a tool call that awaits user input. None of them holds the input's value."""

from typing import Literal

from cueline.messages.base import Message

InputKind = Literal["confirmation", "dtmf", "sub_agent"]
InputStage = Literal["queued", "started", "prompting", "listening", "receiving"]
"""In order. Only a DTMF request goes past `started`: its prompt is queued, then ends, then a key arrives."""
InputResolution = Literal["answered", "cancelled", "timed_out", "handed_off"]


class InputRequested(Message, frozen=True):
    """The tool call `tool_call_id` needs a confirmation, DTMF digits or the result of a sub-agent task."""

    request_id: str
    kind: InputKind
    tool_call_id: str
    prompt: str = ""
    """For a confirmation, the text that the user must hear."""
    deduplication_key: str = ""
    """For a confirmation, the tool name and arguments that it covers."""
    timeout_ms: int = 0
    """For DTMF, the silence after which the request times out."""
    agent_id: int = 0
    """For a sub-agent task, the agent that runs it."""
    depth: int = 0
    """For a sub-agent task, its nesting level, from 1."""


class InputProgressed(Message, frozen=True):
    """An open request has reached `stage`. The ToolExecutor sends `started`, and the tool's task the rest."""

    request_id: str
    stage: InputStage


class InputResolved(Message, frozen=True):
    """The response to an `InputRequested`, from the ToolExecutor or from the tool's task."""

    request_id: str
    resolution: InputResolution
