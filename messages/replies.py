"""Messages about drafts and their commit."""

from typing import Literal

from cueline.messages.base import Message
from cueline.messages.chat import Request, ToolCall
from cueline.messages.tools import ToolCallRecord

DropReason = Literal["new words", "interrupted", "stale", "superseded", "closing"]


class ReplyRequested(Message, frozen=True):
    """Requests a reply without a turn of the caller."""

    instructions: str = ""
    """Sent to the LLM as a system message for this reply."""
    continues_tool_loop: bool = False
    """If true, the reply continues the current tool loop, so the step count is not reset."""


class DraftStarted(Message, frozen=True):
    """The Speculator has started a draft."""

    draft_id: str


class LlmRequestSent(Message, frozen=True):
    """A draft has sent `request` to the LLM."""

    draft_id: str
    request: Request


class ContextPrepared(Message, frozen=True):
    """The `prepare` hook has returned `context` for a draft."""

    draft_id: str
    context: str


class LlmTextGenerated(Message, frozen=True):
    """The LLM has produced a text delta for a draft."""

    draft_id: str
    text: str


class GenerationEnded(Message, frozen=True):
    """The LLM's response to a draft is complete, or has failed."""

    draft_id: str
    tool_calls: tuple[ToolCall, ...] = ()
    failed: bool = False


class DraftDropped(Message, frozen=True):
    """A draft was discarded before it played."""

    reason: DropReason
    requests: int
    """The number of LLM requests that the draft made."""
    characters: int
    """The length of the text that its last request generated."""
    draft: str = ""
    """The ID of the draft."""


class CommitQuery(Message, frozen=True):
    """Asks the ToolExecutor whether a draft may play and its tool calls may start."""

    draft_id: str
    epoch: int
    ledger_version: int
    """The version of the ledger on which the draft is based."""
    turn_id: int
    has_text: bool
    starts_playout: bool
    """Whether the draft has text whose playout has not started."""
    tool_calls: tuple[ToolCall, ...] = ()
    config_number: int = 0
    """The `AgentConfig.number` of the configuration that generated the draft."""
    user_transcript: str = ""
    """The transcript of the turn, if the draft has tool calls."""
    evicted_tool_call_ids: tuple[str, ...] = ()
    """The IDs of the writes that were evicted from the draft's request."""
    allows_tool_calls: bool = True
    """If false, the LLM made the tool calls although its request forbade that."""


class CommitGranted(Message, frozen=True):
    """The draft is valid, and its tool calls have been admitted to the ledger."""

    draft_id: str
    ledger_version: int
    admitted_records: tuple[ToolCallRecord, ...] = ()
    """One record for each tool call of the draft, including those that were refused."""


class CommitStale(Message, frozen=True):
    """The draft is outdated and must be dropped."""

    draft_id: str


class ReplyCommitted(Message, frozen=True):
    """A draft has entered the history."""

    draft_id: str
    has_text: bool
    reported_tool_call_ids: tuple[str, ...] = ()
    """One tool call ID from each batch whose results the draft reports."""
    verbatim_tool_call_ids: tuple[str, ...] = ()
    """The IDs of the tool calls whose verbatim text makes up the draft."""
    read_steps: tuple[tuple[ToolCallRecord, ...], ...] = ()
    """The records of each step of speculative reads that the draft made."""


class ToolCallsAdmitted(Message, frozen=True):
    """A step of tool calls has entered the history. In a version 1 journal, `records` may be empty."""

    records: tuple[ToolCallRecord, ...]


class ReplyTimed(Message, frozen=True):
    """The latency of a reply's first audio, by component. The components add up to `delay_ms`."""

    utterance: str
    """The ID of the reply, as in `SpeechStarted`."""
    since: Literal["turn", "outcome", "request"]
    """The start of the measurement: the caller's last word, a tool's result or a request for a reply."""
    delay_ms: int
    """The total time until the first audio."""
    transcript_ms: int = 0
    """The time until the pause was detected and the transcript had arrived."""
    dropped_ms: int = 0
    """The time spent on drafts that were dropped."""
    prepare_ms: int = 0
    """The time spent in the `prepare` hook."""
    llm_ms: int = 0
    """The time until the LLM had produced a first clause or its tool calls."""
    tools_ms: int = 0
    """The time spent waiting for tools."""
    tts_ms: int = 0
    """The time until the TTS had produced the first audio."""
    turn_end_ms: int = 0
    """The time that ready audio or a ready write waited for the end of the turn."""
    floor_ms: int = 0
    """The time that ready audio waited for another utterance to end."""

    @property
    def parts(self) -> dict[str, int]:
        """The components of `delay_ms`, by field name without the `_ms` suffix."""
        field_names = self.__struct_fields__
        component_names = field_names[field_names.index("delay_ms") + 1 :]
        return {name.removesuffix("_ms"): getattr(self, name) for name in component_names}
