"""The history of a session, and which tool results have been reported to the caller."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cueline.messages.chat import ChatMessage, ToolCall
from cueline.messages.speech import UtteranceKind
from cueline.messages.tools import ToolCallRecord

ReportStatus = Literal["running", "due", "deferred", "reporting", "interrupted", "truncated", "reported"]
"""How far the results of a batch have been reported to the caller.

A `due` batch triggers a reply. `deferred`, `interrupted` and `truncated` batches are included in the next
reply, but trigger none.
"""
UNREPORTED_STATUSES: tuple[ReportStatus, ...] = ("due", "deferred", "interrupted", "truncated")


@dataclass(slots=True, eq=False)
class UserMessage:
    """A turn or a backchannel of the caller."""

    text: str
    turn_id: int | None = None
    """None for a backchannel."""
    final_text: str | None = None
    """The final part of `text`, if the remainder is an interim transcript."""
    hides_interim: bool = False
    """If true, requests show only `final_text`, so that no later write uses a misrecognized word."""


@dataclass(slots=True, eq=False)
class ToolCallBatch:
    """The tool calls of one LLM response."""

    records: dict[str, ToolCallRecord]
    """By tool call ID."""
    status: ReportStatus = "running"
    consumed_verbatim_ids: set[str] = field(default_factory=set)
    """The tool calls whose verbatim text has been spoken or dropped."""
    deferred_to: ToolCallBatch | None = None
    """The tool calls that the LLM made instead of reporting these results."""
    hides_arguments: bool = False
    """If true, requests omit the arguments of tool calls that did not run.

    Set if the batch was based on an interim transcript that never became final.
    """

    @classmethod
    def from_records(cls, records: Iterable[ToolCallRecord]) -> ToolCallBatch:
        """Return a batch of `records` with the status `running`."""
        return cls({record.call.id: record for record in records})

    @property
    def is_unreported(self) -> bool:
        """Whether the results are complete and the next reply must include them."""
        return self.status in UNREPORTED_STATUSES

    @property
    def has_result(self) -> bool:
        """Whether at least one tool call was not dropped."""
        return any(record.state != "dropped" for record in self.records.values())

    @property
    def is_orphaned(self) -> bool:
        """Whether it was deferred to tool calls that ended with no reply, such as a sub-agent's `finish`."""
        successor = self.deferred_to
        if self.status != "deferred" or successor is None:
            return False
        return successor.status == "reported" and successor.has_result

    @property
    def has_active_tool(self) -> bool:
        """Whether a tool call is in flight and is not waiting for the caller's input."""
        return any(record.in_flight and not record.is_awaiting_input for record in self.records.values())

    @property
    def pending_verbatim_texts(self) -> dict[str, str]:
        """The verbatim texts that have yet to be spoken, by tool call ID."""
        return {
            tool_call_id: record.verbatim_text
            for tool_call_id, record in self.records.items()
            if record.verbatim_text and tool_call_id not in self.consumed_verbatim_ids
        }

    @property
    def has_pending_prompt(self) -> bool:
        """Whether a confirmation prompt has yet to be spoken. No other speech may follow that prompt."""
        records = (self.records[tool_call_id] for tool_call_id in self.pending_verbatim_texts)
        return any(record.state == "unconfirmed" for record in records)

    @property
    def is_fully_verbatim(self) -> bool:
        """Whether every tool call has verbatim text, so that the batch needs no reply from the LLM."""
        return all(record.verbatim_text is not None for record in self.records.values())


@dataclass(slots=True, eq=False)
class AgentMessage:
    """An utterance of the agent."""

    kind: UtteranceKind
    text: str = ""
    """The planned text during playout, and the played text afterwards."""
    has_ended: bool = False
    is_interrupted: bool = False
    reported_batches: list[ToolCallBatch] = field(default_factory=list)
    verbatim_tool_call_ids: tuple[str, ...] = ()
    uncertain_tool_call_ids: frozenset[str] = frozenset()
    """The tool calls that its request showed without a certain result."""
    played_sentences: list[str] = field(default_factory=list)
    """Filled from the journal, to recover the played text after a crash."""

    @property
    def reporting_batches(self) -> list[ToolCallBatch]:
        """`reported_batches`, without those that have received a late result since the commit."""
        return [batch for batch in self.reported_batches if batch.status == "reporting"]


HistoryEntry = ChatMessage | UserMessage | AgentMessage | ToolCallBatch
"""A `ChatMessage` is part of the initial history."""


class History:
    """The entries of a conversation in the order in which the LLM reads them."""

    def __init__(self) -> None:
        self.entries: list[HistoryEntry] = []
        self.open_batches: list[ToolCallBatch] = []
        """Every batch whose status is not `reported`, oldest first."""
        self.revision = 0
        """Incremented when a stable entry changes, which invalidates the cached request prefix."""
        self._batches_by_tool_call_id: dict[str, ToolCallBatch] = {}
        self._unbatched_tool_call_ids: set[str] = set()
        self._uncertain_tool_call_ids: set[str] = set()

    def add_initial_messages(self, messages: Sequence[ChatMessage]) -> None:
        """Append the history that the application supplied, and reserve its tool call IDs."""
        self.entries += messages
        for message in messages:
            self._unbatched_tool_call_ids.update(tool_call.id for tool_call in message.calls)

    def add_before_unreported(self, entry: HistoryEntry) -> None:
        """Add an `entry` that reports no result. See `insert_before_unreported`."""
        insert_before_unreported(self.entries, entry)

    def add_batch(self, batch: ToolCallBatch) -> None:
        """Append `batch`, and make it the successor of all deferred batches."""
        for deferred_batch in self.get_batches("deferred"):
            deferred_batch.deferred_to = batch
        self.entries.append(batch)
        for tool_call_id, record in batch.records.items():
            self._batches_by_tool_call_id[tool_call_id] = batch
            if record.in_flight:
                self._uncertain_tool_call_ids.add(tool_call_id)
        self.open_batches.append(batch)
        self._update_batch_status(batch)

    def get_batch(self, tool_call_id: str) -> ToolCallBatch:
        """Return the batch that holds `tool_call_id`. Raise `KeyError` if there is none."""
        return self._batches_by_tool_call_id[tool_call_id]

    def get_batches(self, *statuses: ReportStatus) -> list[ToolCallBatch]:
        """Return the open batches that have one of `statuses`, oldest first."""
        return [batch for batch in self.open_batches if batch.status in statuses]

    def has_tool_call(self, tool_call_id: str) -> bool:
        """Return whether `tool_call_id` is already in use."""
        return tool_call_id in self._batches_by_tool_call_id or tool_call_id in self._unbatched_tool_call_ids

    def update_record(self, record: ToolCallRecord) -> bool:
        """Store `record` in its batch. Return whether it is a result that the history did not have."""
        tool_call_id = record.call.id
        batch = self._batches_by_tool_call_id.get(tool_call_id)
        if batch is None or tool_call_id not in batch.records:
            # The journal has a record before its batch, and a crash may prevent the batch from following.
            self._unbatched_tool_call_ids.add(tool_call_id)
            return False
        has_completed = batch.records[tool_call_id].state != record.state and not record.in_flight
        if record.state == "dropped" and not record.output:  # A version 1 journal stores no reason.
            del batch.records[tool_call_id]
        else:
            batch.records[tool_call_id] = record
        if not (record.in_flight or record.state == "unknown"):
            self._uncertain_tool_call_ids.discard(tool_call_id)
        if has_completed:
            self._update_batch_status(batch)
        return has_completed and record.state != "dropped"

    def set_status(self, batches: Iterable[ToolCallBatch], status: ReportStatus) -> None:
        """Set the `status` of `batches`, and remove reported batches from `open_batches`."""
        for batch in batches:
            batch.status = status
        self.open_batches = [batch for batch in self.open_batches if batch.status != "reported"]

    def consume_verbatim_texts(self, batches: Sequence[ToolCallBatch]) -> list[ToolCallBatch]:
        """Mark the verbatim texts of `batches` as spoken, and return the batches that this reports.

        If all `batches` are fully verbatim, their text replaces the reply to the deferred batches too.
        """
        for batch in batches:
            batch.consumed_verbatim_ids.update(batch.pending_verbatim_texts)
        reported_batches = [batch for batch in batches if batch.is_fully_verbatim]
        if len(reported_batches) == len(batches):
            reported_batches += self.get_batches("deferred")
        return reported_batches

    def repeat_prompt(self, tool_call_id: str) -> None:
        """Make the confirmation prompt of `tool_call_id` due again, if it has been spoken."""
        batch = self._batches_by_tool_call_id.get(tool_call_id)
        if batch and tool_call_id in batch.consumed_verbatim_ids:
            batch.consumed_verbatim_ids.remove(tool_call_id)
            self.reopen_batch(batch, "due")

    def reopen_batch(self, batch: ToolCallBatch, status: ReportStatus) -> None:
        """Give the unreported `status` to a `batch` that may have been reported."""
        batch.status = status
        if batch not in self.open_batches:
            self.open_batches.append(batch)
            self.revision += 1

    def drop_pending_prompts(self) -> None:
        """Discard the confirmation prompts that have not started to play."""
        for batch in self.get_batches("due"):
            if batch.has_pending_prompt:
                batch.consumed_verbatim_ids.update(batch.pending_verbatim_texts)
                self.set_status([batch], "reported")

    def hide_interim_transcript(self) -> None:
        """Stop showing the interim part of the last turn to the LLM, if it has one."""
        later_batches = []
        for entry in reversed(self.entries):
            if isinstance(entry, ToolCallBatch):
                later_batches.append(entry)
            elif isinstance(entry, UserMessage) and entry.turn_id:
                if entry.final_text is not None and not entry.hides_interim:
                    entry.hides_interim = True
                    self.revision += 1
                    for batch in later_batches:
                        batch.hides_arguments = True
                return

    def amend_turn(self, turn_id: int, text: str, final_text: str | None) -> None:
        """Replace the transcript of a committed turn. Raise `KeyError` if `turn_id` is unknown."""
        user_messages = (entry for entry in reversed(self.entries) if isinstance(entry, UserMessage))
        for later_message_count, user_message in enumerate(user_messages):
            if user_message.turn_id == turn_id:
                user_message.text = text
                user_message.final_text = final_text
                if later_message_count:
                    self.revision += 1
                return
        raise KeyError(f"turn {turn_id} is not in the history")

    def get_uncertain_ids(self) -> frozenset[str]:
        """Return the IDs of the tool calls that are in flight or whose result is unknown."""
        return frozenset(self._uncertain_tool_call_ids)

    def count_stable_entries(self, min_count: int) -> int:
        """Return how many leading entries will not change, given that the first `min_count` will not.

        The last turn is excluded, since it is often amended.
        """
        stable_count = min_count
        for index in range(min_count, len(self.entries)):
            entry = self.entries[index]
            if isinstance(entry, UserMessage) or (isinstance(entry, ChatMessage) and entry.role == "user"):
                stable_count = index
            elif _is_in_progress(entry):
                break
        return stable_count

    def get_unconfirmed_tool_calls(self) -> tuple[ToolCall, ...]:
        """Return the tool calls whose confirmation prompt was the agent's last utterance."""
        for entry in reversed(self.entries):
            if isinstance(entry, AgentMessage) and entry.kind != "filler":
                records = (
                    self.get_batch(tool_call_id).records[tool_call_id]
                    for tool_call_id in entry.verbatim_tool_call_ids
                )
                return tuple(record.call for record in records if record.state == "unconfirmed")
            if not isinstance(entry, UserMessage | AgentMessage):
                break
        return ()

    def _update_batch_status(self, batch: ToolCallBatch) -> None:
        if batch not in self.open_batches:
            self.open_batches.append(batch)
            self.revision += 1
        if any(record.in_flight for record in batch.records.values()):
            return
        # An LLM answers what it read last, so a batch moves to the end when it completes.
        if self.entries[-1] is not batch:
            self.entries.remove(batch)
            self.entries.append(batch)
        self._split_off_prompts(batch)
        if batch.is_fully_verbatim and not batch.pending_verbatim_texts:
            self._close_silent_batch(batch)
        else:
            self.set_status([batch], "due")

    def _close_silent_batch(self, batch: ToolCallBatch) -> None:
        """Mark a `batch` that gets no reply as reported, and make due the batches that awaited its reply."""
        self.set_status([batch], "reported")
        # After dropped tool calls, the interruption causes a reply. So does a tool call that still runs.
        if batch.has_result and not self.get_batches("running"):
            self.set_status(self.get_batches("deferred"), "due")
        if any(record.state == "refused" for record in batch.records.values()):
            self.set_status(self.get_batches("interrupted", "truncated"), "due")

    def _split_off_prompts(self, batch: ToolCallBatch) -> None:
        """Move unconfirmed tool calls to their own batch, whose prompts follow the reply to the others."""
        prompt_batch = ToolCallBatch.from_records(
            record for record in batch.records.values() if record.state == "unconfirmed"
        )
        if 0 < len(prompt_batch.records) < len(batch.records):
            prompt_batch.status = "due"
            for tool_call_id in prompt_batch.records:
                del batch.records[tool_call_id]
                self._batches_by_tool_call_id[tool_call_id] = prompt_batch
            self.entries.insert(-1, prompt_batch)
            self.open_batches.append(prompt_batch)


def insert_before_unreported(entries: list[HistoryEntry], entry: HistoryEntry) -> None:
    """Insert `entry` before the trailing unreported batches of `entries`, so that those stay last."""
    index = len(entries)
    for previous_entry in reversed(entries):
        if not (isinstance(previous_entry, ToolCallBatch) and previous_entry.is_unreported):
            break
        index -= 1
    entries.insert(index, entry)


def _is_in_progress(entry: HistoryEntry) -> bool:
    if isinstance(entry, ToolCallBatch):
        return entry.status != "reported"
    return isinstance(entry, AgentMessage) and not entry.has_ended
