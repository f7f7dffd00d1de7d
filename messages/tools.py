"""Messages about tool calls. `execution_id` is the id of one execution of a tool function."""

from typing import Any, Literal

from cueline.messages.base import Message, Value
from cueline.messages.chat import ToolCall
from cueline.messages.end_call import EndCallEffect
from cueline.messages.speech import Say
from cueline.messages.tool_status import ToolStatus

ToolCallState = Literal[
    "queued", "running", "done", "failed", "cancelled", "unknown", "refused", "unconfirmed", "dropped"
]
STOP_TOOL_NAME = "stop_tool"
"""The built-in tool with which the model stops a cancellable one."""


class ToolInfo(Value, frozen=True):
    """The options of a tool that the actors need. It holds no code."""

    name: str
    kind: Literal["write", "repeatable", "read"]
    timeout_ms: int
    filler: str | None = None
    after_speech: bool = False
    cancellable: bool = False
    sensitive: bool = False

    @property
    def can_run_speculatively(self) -> bool:
        """True if the tool may run speculatively, before its draft is committed."""
        return self.kind == "read" and not self.after_speech


class ToolCallValidation(Message, frozen=True):
    """The result of validating a tool call's arguments. Duplicates share a `deduplication_key`."""

    deduplication_key: str = ""
    has_again_flag: bool = False
    validation_error: str | None = None
    confirmation_prompt: str | None = None
    """The confirmation prompt, or None if the tool requires no confirmation."""
    arguments: Any = None
    """The validated arguments. Only the tool function reads them, and traces omit them."""
    prompt_error: str | None = None
    """The reason why the `confirm` function returned no prompt."""


class ToolCallRecord(Value, frozen=True):
    """The state of one tool call. It has not run if that is `refused`, `unconfirmed` or `dropped`."""

    call: ToolCall
    state: ToolCallState
    output: str = ""
    """The text that the model reads: the result, or the latest progress while there is none."""
    verbatim_text: str | None = None
    reply_instructions: str = ""
    """Extra instructions for the reply that reports the result."""
    duplicate_arguments: tuple[str, ...] = ()
    """The arguments of duplicates that were refused while this tool call was in flight."""
    is_awaiting_input: bool = False
    """True while a running tool awaits DTMF input or the result of a sub-agent task."""

    @property
    def in_flight(self) -> bool:
        """True if the tool call is queued or running."""
        return self.state in ("queued", "running")

    @property
    def status(self) -> ToolStatus:
        """The status of the tool message that reports this record to the model."""
        match self.state:
            case "queued" | "running":
                return "running"
            case "refused" | "unconfirmed" | "dropped":
                return "not_run"
            case _:
                return self.state


class CallChanged(Message, frozen=True):
    """A tool call's record has changed. `version` is the ledger version after the change."""

    record: ToolCallRecord
    version: int


class RunSpeculativeReads(Message, frozen=True):
    """Run these read-only tool calls speculatively, for an uncommitted draft."""

    draft_id: str
    turn_id: int
    tool_calls: tuple[ToolCall, ...]


class SpeculativeReadsCompleted(Message, frozen=True):
    """All tool calls of the draft's latest `RunSpeculativeReads` have a result."""

    draft_id: str
    records: tuple[ToolCallRecord, ...]


class SpeculativeReadsNeedCommit(Message, frozen=True):
    """A speculative read has speech or reply instructions, which require its draft to be committed."""

    draft_id: str


class ToolIntentDeclared(Message, frozen=True):
    """A write is about to start. With a durable journal, it waits until this entry is stored."""

    tool_call_id: str
    tool: ToolInfo
    deduplication_key: str
    turn_id: int


class IntentStored(Message, frozen=True):
    """The journal has stored the `ToolIntentDeclared` entry of this tool call, or has failed to."""

    tool_call_id: str
    succeeded: bool


class ToolResultRecovered(Message, frozen=True):
    """An earlier session with the same call id has stored the result of a write that it left running."""

    record: ToolCallRecord


class ToolStarted(Message, frozen=True):
    """The ToolExecutor is starting the tool task."""

    execution_id: int
    tool_call: ToolCall
    draft_id: str


class ToolSpeechRequested(Message, frozen=True):
    """A tool has called `say`."""

    execution_id: int
    say: Say


class ToolReplyRequested(Message, frozen=True):
    """A tool has called `reply`."""

    execution_id: int
    instructions: str


class ToolProgressed(Message, frozen=True):
    """A tool has called `progress`."""

    execution_id: int
    progress: str


class ToolInputWaitChanged(Message, frozen=True):
    """A running tool has entered or left `awaiting_input`, which shifts `started_at_ms` by its duration."""

    execution_id: int
    is_awaiting_input: bool
    started_at_ms: int


class HandoffEffect(Message, frozen=True):
    """The part of a tool result that hands the session off to the agent `agent_id`."""

    agent_id: int
    agent_name: str
    has_result: bool
    """True if `ToolEnded.output` is a result for the new agent to report."""
    is_from_sub_agent: bool


class ToolEnded(Message, frozen=True):
    """A tool task has finished. `declined` means that it raised `ToolError`."""

    execution_id: int
    exit_status: Literal["returned", "declined", "raised", "cancelled"]
    output: str = ""
    verbatim_text: str | None = None
    effect: EndCallEffect | HandoffEffect | None = None
    """The ToolExecutor applies it in the same step in which it records the result."""
