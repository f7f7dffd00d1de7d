"""`ToolExecution`, the entry type of the ledger, and its state machine."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cueline.messages.chat import ToolCall
from cueline.messages.speech import Say
from cueline.messages.tools import ToolCallRecord, ToolCallState, ToolInfo

ExecutionState = ToolCallState | Literal["storing_intent", "intent_stored", "awaiting_input"]
"""`ToolExecution.public_state` maps the three extra states to the documented ones."""

Visibility = Literal["speculative", "outdated", "committed"]
"""An `outdated` execution is a speculative read that no other draft may reuse."""

_NOT_STARTED: set[ExecutionState] = {"failed", "refused", "dropped"}
_RESULTS: set[ExecutionState] = {"done", "failed", "cancelled", "unknown"}

# A write goes through queued, storing_intent, intent_stored and running to a result. A read skips the intent.
# Before the start, `awaiting_input` means a confirmation. It always ends in `unconfirmed`, because the
# user's agreement applies to the next tool call with the same arguments. After the start, it means DTMF
# input or a sub-agent task. `unknown` is replaced by a late result. A state with no row is final.
_TRANSITIONS: dict[ExecutionState, set[ExecutionState]] = {
    "queued": {"storing_intent", "intent_stored", "running", "awaiting_input", *_NOT_STARTED},
    "storing_intent": {"intent_stored", "awaiting_input", *_NOT_STARTED},
    "intent_stored": {"running", "awaiting_input", *_NOT_STARTED},
    "running": {"awaiting_input", *_RESULTS},
    "awaiting_input": {"running", "unconfirmed", *_RESULTS},
    "unknown": _RESULTS,
}


class InvalidTransitionError(Exception):
    """A state machine was asked for a transition that its table does not have."""


@dataclass(slots=True, eq=False, kw_only=True)
class ToolExecution:
    """One tool call, from its validation to its result."""

    id: int = 0
    """0 if the execution has no task in this session."""
    tool_call: ToolCall
    tool: ToolInfo
    deduplication_key: str
    draft_id: str = ""
    turn_id: int = 0
    config_number: int = 0
    arguments: Any = None
    has_again_flag: bool = False
    requires_confirmation: bool = False
    confirmed_prompt: str | None = None
    """The confirmation prompt that the user agreed to."""

    state: ExecutionState = "queued"
    visibility: Visibility = "speculative"
    output: str = ""
    verbatim_text: str | None = None
    reply_instructions: str = ""
    duplicate_arguments: tuple[str, ...] = ()

    is_inherited: bool = False
    """True if an earlier session with the same call id made the tool call."""
    is_transcript_corrected: bool = False
    """True if the transcript that caused the tool call has been corrected since."""
    refused_duplicate: ToolExecution | None = None
    """The latest duplicate whose refusal showed this execution's result to the model."""
    is_stop_requested: bool = False
    stop_targets: list[ToolExecution] = field(default_factory=list)
    blocking_utterance_ids: set[str] = field(default_factory=set)
    """The utterances that must end before an `after_speech` tool starts."""
    hold_deadline_ms: int | None = None
    """Set while a write waits for its agent's `on_enter` hook: when that wait times out."""
    deferred_says: list[Say] = field(default_factory=list)
    """The speech that a speculative read requested, which is sent on commit."""
    pending_filler: str | None = None
    started_at_ms: int | None = None
    """The start of the tool's timeout, which is shifted by the time spent awaiting input."""
    input_wait_start_ms: int = 0

    def transition_to(self, state: ExecutionState) -> None:
        """Set `state`. Raises `InvalidTransitionError` if it cannot follow the current one."""
        if state not in _TRANSITIONS.get(self.state, ()):
            raise InvalidTransitionError(
                f"tool call {self.tool_call.id} cannot go from {self.state} to {state}"
            )
        self.state = state

    @property
    def public_state(self) -> ToolCallState:
        """The state as events and the journal report it."""
        match self.state:
            case "storing_intent" | "intent_stored":
                return "queued"
            case "awaiting_input":
                return "unconfirmed" if self.started_at_ms is None else "running"
            case _:
                return self.state

    @property
    def is_committed(self) -> bool:
        """True once the execution's draft has been committed."""
        return self.visibility == "committed"

    @property
    def is_read(self) -> bool:
        """True if the tool has no side effects."""
        return self.tool.kind == "read"

    @property
    def is_in_flight(self) -> bool:
        """True if the tool call is queued or running."""
        return self.public_state in ("queued", "running")

    @property
    def has_started(self) -> bool:
        """True if the execution counts as an attempt, which gives the next one a new idempotency key."""
        return self.public_state not in ("queued", "dropped", "refused", "unconfirmed")

    @property
    def has_withheld_arguments(self) -> bool:
        """True if the arguments were never stored, and the session that knew them has ended."""
        return self.is_inherited and self.tool.sensitive

    def may_equal(self, other: ToolExecution) -> bool:
        """Return whether `other` has the same tool, and the same arguments as far as those are known."""
        if self.has_withheld_arguments and self.tool.name == other.tool.name:
            return True
        return self.deduplication_key == other.deduplication_key

    def to_record(self) -> ToolCallRecord:
        """Return the execution's current state as a message field."""
        public_state = self.public_state
        return ToolCallRecord(
            call=self.tool_call,
            state=public_state,
            output=self.output,
            verbatim_text=self.verbatim_text,
            reply_instructions=self.reply_instructions,
            duplicate_arguments=self.duplicate_arguments,
            is_awaiting_input=self.state == "awaiting_input" and public_state == "running",
        )

    def load_record(self, record: ToolCallRecord) -> None:
        """Overwrite the state and the result with those of a stored `record`."""
        self.state = record.state
        self.output = record.output
        self.verbatim_text = record.verbatim_text
        self.reply_instructions = record.reply_instructions
        self.duplicate_arguments = record.duplicate_arguments


def get_record(admission: ToolExecution | ToolCallRecord) -> ToolCallRecord:
    """Return the record of an admitted execution, or the record of a rejection unchanged."""
    return admission.to_record() if isinstance(admission, ToolExecution) else admission
