"""A reply that is being generated, and its state machine."""

import asyncio
from dataclasses import dataclass, field
from enum import StrEnum, auto

from cueline.actors.replies.history import ToolCallBatch
from cueline.actors.replies.prefetch import PrefetchedRequest
from cueline.actors.text import Words
from cueline.messages.chat import Request, ToolCall
from cueline.messages.replies import (
    CommitGranted,
    CommitStale,
    ContextPrepared,
    GenerationEnded,
    LlmTextGenerated,
)
from cueline.messages.tools import SpeculativeReadsCompleted, SpeculativeReadsNeedCommit

GenerationMessage = (
    LlmTextGenerated
    | GenerationEnded
    | ContextPrepared
    | SpeculativeReadsCompleted
    | SpeculativeReadsNeedCommit
)
DraftMessage = GenerationMessage | CommitGranted | CommitStale
"""The messages that are addressed to one draft."""


class DraftState(StrEnum):
    """The progress of a draft. The Speculator can drop a draft in any state."""

    CREATED = auto()
    """No LLM request has been sent yet."""
    AWAITING_OUTPUT = auto()
    """An LLM request is open and has produced no speakable text."""
    TOOL_CALLS_READY = auto()
    """The response has tool calls and no text. Read-only tool calls run speculatively in this state."""
    READS_NEED_COMMIT = auto()
    """A speculative read has something to say, so it cannot stay hidden from the caller."""
    TEXT_STREAMING = auto()
    """Text is streaming to the SpeechQueue, which does not play it yet."""
    TEXT_READY = auto()
    """The response is complete and waits for playout. It may have tool calls too."""
    PLAYING_STREAMING = auto()
    """The draft is committed and playing, while the LLM still generates."""
    PLAYING_COMPLETE = auto()
    """The draft is committed and the response is complete. Its tool calls may still await admission."""


class DraftEvent(StrEnum):
    """An input of the draft's state machine."""

    REQUEST_SENT = auto()
    TEXT_STARTED = auto()
    GENERATION_ENDED = auto()
    READS_REQUESTED_COMMIT = auto()
    PLAYOUT_STARTED = auto()


_TRANSITIONS: dict[DraftState, dict[DraftEvent, DraftState]] = {
    DraftState.CREATED: {
        DraftEvent.REQUEST_SENT: DraftState.AWAITING_OUTPUT,
        DraftEvent.TEXT_STARTED: DraftState.TEXT_STREAMING,  # Verbatim text needs no request.
        DraftEvent.GENERATION_ENDED: DraftState.TOOL_CALLS_READY,  # Neither do confirmed tool calls.
    },
    DraftState.AWAITING_OUTPUT: {
        DraftEvent.TEXT_STARTED: DraftState.TEXT_STREAMING,
        DraftEvent.GENERATION_ENDED: DraftState.TOOL_CALLS_READY,
    },
    DraftState.TOOL_CALLS_READY: {
        DraftEvent.REQUEST_SENT: DraftState.AWAITING_OUTPUT,
        DraftEvent.READS_REQUESTED_COMMIT: DraftState.READS_NEED_COMMIT,
    },
    DraftState.READS_NEED_COMMIT: {
        DraftEvent.REQUEST_SENT: DraftState.AWAITING_OUTPUT,
    },
    DraftState.TEXT_STREAMING: {
        DraftEvent.GENERATION_ENDED: DraftState.TEXT_READY,
        DraftEvent.PLAYOUT_STARTED: DraftState.PLAYING_STREAMING,
    },
    DraftState.TEXT_READY: {
        DraftEvent.PLAYOUT_STARTED: DraftState.PLAYING_COMPLETE,
    },
    DraftState.PLAYING_STREAMING: {
        DraftEvent.GENERATION_ENDED: DraftState.PLAYING_COMPLETE,
    },
    DraftState.PLAYING_COMPLETE: {},
}
_PLAYING_STATES = frozenset({DraftState.PLAYING_STREAMING, DraftState.PLAYING_COMPLETE})
_TEXT_STATES = _PLAYING_STATES | {DraftState.TEXT_STREAMING, DraftState.TEXT_READY}
_GENERATING_STATES = frozenset(
    {DraftState.CREATED, DraftState.AWAITING_OUTPUT, DraftState.TEXT_STREAMING, DraftState.PLAYING_STREAMING}
)


@dataclass(slots=True, eq=False, kw_only=True)
class Draft:
    """One reply. It exists until it is dropped, or until its text plays and its tool calls are admitted."""

    id: str
    epoch: int
    ledger_version: int
    config_number: int
    user_words: Words
    """The normalized transcript that the draft answers."""
    reported_batches: list[ToolCallBatch]
    """The batches whose results this reply reports."""
    uncertain_tool_call_ids: frozenset[str]
    """The tool calls that had no certain result when the draft started."""
    verbatim_tool_call_ids: tuple[str, ...] = ()
    """The tool calls whose verbatim text makes up the draft. Empty if the LLM writes it."""

    state: DraftState = DraftState.CREATED
    read_batches: list[ToolCallBatch] = field(default_factory=list)
    """Completed steps of speculative reads, which are not in the history yet."""
    task: asyncio.Task[None] | None = None
    prefetch: PrefetchedRequest | None = None
    request_count: int = 0
    allows_tool_calls: bool = True
    """Whether the latest request permitted tool calls."""
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def process_event(self, event: DraftEvent) -> None:
        """Move to the next state. Raise `RuntimeError` if `event` is not valid in the current state."""
        next_state = _TRANSITIONS[self.state].get(event)
        if next_state is None:
            raise RuntimeError(f"draft {self.id} cannot process event {event} in state {self.state}")
        self.state = next_state

    @property
    def has_text(self) -> bool:
        """Whether the SpeechQueue holds an utterance for this draft."""
        return self.state in _TEXT_STATES

    @property
    def is_playing(self) -> bool:
        """Whether the draft is committed and its playout has started."""
        return self.state in _PLAYING_STATES

    @property
    def is_generating(self) -> bool:
        """Whether more output may arrive."""
        return self.state in _GENERATING_STATES

    def begin_request(self, *, allows_tool_calls: bool) -> None:
        """Clear the previous response, since a new LLM request is being sent."""
        self.process_event(DraftEvent.REQUEST_SENT)
        self.text = ""
        self.tool_calls = ()
        self.request_count += 1
        self.allows_tool_calls = allows_tool_calls

    def accept_message(self, message: DraftMessage) -> bool:
        """Return whether `message` applies to this draft now. Output of an unadopted prefetch is buffered."""
        prefetch = self.prefetch
        if prefetch is None or message.draft_id != prefetch.id:
            return message.draft_id == self.id
        if not prefetch.is_adopted and isinstance(message, LlmTextGenerated | GenerationEnded):
            prefetch.buffered_messages.append(message)
        return prefetch.is_adopted

    @property
    def reserved_tool_call_ids(self) -> list[str]:
        """The IDs that the prefetched request assumes for the tool calls of the first response."""
        if self.prefetch and not self.read_batches:
            return self.prefetch.tool_call_ids
        return []

    def adopt_prefetch(self, request: Request) -> list[LlmTextGenerated | GenerationEnded] | None:
        """Return the buffered output of the prefetch if it matches `request`. Otherwise cancel it."""
        prefetch = self.prefetch
        if prefetch is None or prefetch.is_adopted or not prefetch.matches_request(request):
            self.cancel_prefetch()
            return None
        prefetch.is_adopted = True
        self.task = prefetch.task
        return prefetch.buffered_messages

    def cancel_prefetch(self) -> None:
        """Cancel the prefetch unless it has been adopted, and add it to `request_count`."""
        if self.prefetch and not self.prefetch.is_adopted:
            self.prefetch.task.cancel()
            self.prefetch = None
            self.request_count += 1

    def cancel_tasks(self) -> None:
        """Cancel the running request or `prepare` hook, and the prefetch."""
        self.cancel_prefetch()
        if self.task:
            self.task.cancel()
