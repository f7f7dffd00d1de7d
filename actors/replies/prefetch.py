"""Sends a draft's second LLM request together with its first, if the first is likely to repeat a read.

When the caller adds a few words, the draft is dropped, but the LLM usually makes the same read-only tool
call again. The request that follows that tool call is therefore sent immediately. Its response is used only
if the real second request is identical, so a prefetch saves a round trip and never changes the reply.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from cueline.actors.replies.history import ToolCallBatch
from cueline.actors.text import normalize_words
from cueline.messages.chat import Request
from cueline.messages.replies import GenerationEnded, LlmTextGenerated
from cueline.messages.tools import SpeculativeReadsCompleted, ToolCallRecord


@dataclass(slots=True, eq=False, kw_only=True)
class PrefetchedRequest:
    """An LLM request that was sent before the tool results in it were known."""

    id: str
    request: Request
    tool_call_ids: list[str]
    """The IDs that `request` assumes for the tool calls of the draft's first response."""
    task: asyncio.Task[None]
    buffered_messages: list[LlmTextGenerated | GenerationEnded] = field(default_factory=list)
    """The output that arrived before the draft adopted the request."""
    is_adopted: bool = False

    def matches_request(self, request: Request) -> bool:
        """Return whether `request` equals the prefetched one, ignoring case and punctuation in turns."""
        return _normalize_request(self.request) == _normalize_request(request)


def _normalize_request(request: Request) -> object:
    messages = [
        normalize_words(message.content) if message.role == "user" else message
        for message in request.messages
    ]
    return messages, request.tools, request.may_call


class LastReadCache:
    """The latest first step of speculative reads in the open turn, which may outlive its draft."""

    def __init__(self) -> None:
        self._draft_id = ""
        self._turn_id = 0
        self._records: tuple[ToolCallRecord, ...] = ()

    def record_start(self, draft_id: str, turn_id: int) -> None:
        """Replace the cached results with those that the reads of `draft_id` will return."""
        self._draft_id = draft_id
        self._turn_id = turn_id
        self._records = ()

    def record_results(self, reads: SpeculativeReadsCompleted) -> None:
        """Cache `reads` if they are the first results of the recorded draft."""
        if reads.draft_id == self._draft_id and not self._records:
            self._records = reads.records

    def clear(self) -> None:
        """Discard the cached results and ignore those that are still to arrive."""
        self.record_start(draft_id="", turn_id=0)

    def predict_batch(self, turn_id: int, tool_call_ids: Iterator[str]) -> ToolCallBatch | None:
        """Return the cached reads with new `tool_call_ids`, if they belong to `turn_id` and all succeeded."""
        if turn_id != self._turn_id or not self._records:
            return None
        if any(record.state != "done" for record in self._records):
            return None
        return ToolCallBatch.from_records(
            replace(record, call=replace(record.call, id=next(tool_call_ids))) for record in self._records
        )
