"""Reconstructs the chat history and the writes of a call from its journal entries."""

from collections.abc import Iterable
from typing import NamedTuple

from cueline.actors.replies.chat_context import render_stored_history
from cueline.actors.replies.conversation import Conversation
from cueline.journal.format import Journal, RowReader
from cueline.messages.chat import ChatMessage
from cueline.messages.journal import JournalEntry, SessionOpened
from cueline.messages.tools import CallChanged, ToolCallRecord, ToolIntentDeclared
from cueline.redaction import SecretStore, redact_record


class StoredCall(NamedTuple):
    """What a journal holds of one call. The data of sensitive tools is redacted."""

    history: tuple[ChatMessage, ...]
    """The chat history with which a resumed session would start."""
    writes: tuple[ToolCallRecord, ...]
    """The last record of each tool call with side effects that may have started."""


def build_history(entries: Iterable[JournalEntry]) -> tuple[ChatMessage, ...]:
    """Return the chat history that `entries` produce."""
    return render_stored_history(Conversation.from_entries(entries).history.entries)


async def read_call(journal: Journal, call_id: str) -> StoredCall:
    """Read the call `call_id` from `journal`, without taking ownership of it.

    Raises `KeyError` if the journal has no such call, and `JournalError` if its rows cannot be read.
    """
    rows = await journal.read(call_id, 0)
    entries = [entry for _, entry in RowReader(call_id).read_rows(rows)]
    if not entries:
        raise KeyError(call_id)
    last_records = {entry.record.call.id: entry.record for entry in entries if isinstance(entry, CallChanged)}
    writes = [last_records[entry.tool_call_id] for entry in entries if isinstance(entry, ToolIntentDeclared)]
    resumed_history = build_history([*entries, SessionOpened()])
    return StoredCall(
        history=SecretStore().detokenize_history(
            resumed_history
        ),  # an empty store resolves each token as withheld
        writes=tuple(
            redact_record(record) for record in writes if record.state not in ("dropped", "refused")
        ),
    )
