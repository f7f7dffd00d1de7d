"""Keeps the confirmation prompts and `Verbatim` text of sensitive tools out of durable storage."""

from collections.abc import Sequence

from msgspec.structs import replace

from cueline.messages.journal import ActorsRestarted, JournalEntry
from cueline.messages.replies import ReplyCommitted, ToolCallsAdmitted
from cueline.messages.speech import ReplyTruncated, SentencePlayed, SpeechEnded
from cueline.messages.tool_input import InputRequested
from cueline.messages.tools import CallChanged, ToolCallRecord
from cueline.redaction import TOKEN_START, WITHHELD


class SensitiveSpeechRedactor:
    """Replaces that text, and the transcript of each reply that speaks it, with `WITHHELD`."""

    def __init__(self) -> None:
        self._tool_call_ids: set[str] = set()
        self._playing_reply_ids: set[str] = set()

    def redact_entry(self, entry: JournalEntry) -> JournalEntry:
        """Return the form of `entry` to store. Entries must be passed in the journal's order."""
        match entry:
            case CallChanged():
                return replace(entry, record=self._redact_record(entry.record))
            case ToolCallsAdmitted():
                return replace(entry, records=self._redact_records(entry.records))
            case ReplyCommitted():
                read_steps = tuple(map(self._redact_records, entry.read_steps))
                if not self._tool_call_ids.isdisjoint(entry.verbatim_tool_call_ids):
                    self._playing_reply_ids.add(entry.draft_id)
                return replace(entry, read_steps=read_steps)
            case InputRequested() if entry.prompt and TOKEN_START in entry.deduplication_key:
                return replace(entry, prompt=WITHHELD)
            case SentencePlayed() if self._playing_reply_ids and entry.words:
                return replace(entry, words=(WITHHELD,))
            case ReplyTruncated() if entry.utterance_id in self._playing_reply_ids and entry.text:
                return replace(entry, text=WITHHELD)
            case SpeechEnded() if entry.utterance in self._playing_reply_ids:
                self._playing_reply_ids.remove(entry.utterance)
                return replace(entry, heard=WITHHELD) if entry.heard else entry
            case ActorsRestarted():
                self._playing_reply_ids.clear()
        return entry

    def _redact_records(self, records: Sequence[ToolCallRecord]) -> tuple[ToolCallRecord, ...]:
        return tuple(map(self._redact_record, records))

    def _redact_record(self, record: ToolCallRecord) -> ToolCallRecord:
        is_sensitive = TOKEN_START in record.call.arguments or TOKEN_START in record.output
        if not (is_sensitive and record.verbatim_text):
            return record
        self._tool_call_ids.add(record.call.id)
        return replace(record, verbatim_text=WITHHELD)


def clear_withheld_text(record: ToolCallRecord) -> ToolCallRecord:
    """Return `record` without a `verbatim_text` that was withheld, so that the LLM reports its result."""
    return replace(record, verbatim_text=None) if record.verbatim_text == WITHHELD else record


def clear_unspoken_withheld_text(entries: Sequence[JournalEntry]) -> list[JournalEntry]:
    """Apply `clear_withheld_text` to each result in the stored `entries` whose text is still due."""
    spoken_ids: set[str] = set()
    tool_call_ids_by_reply: dict[str, tuple[str, ...]] = {}
    for entry in entries:
        if isinstance(entry, ReplyCommitted):
            tool_call_ids_by_reply[entry.draft_id] = entry.verbatim_tool_call_ids
        elif isinstance(entry, SpeechEnded) and entry.ending != "failed":
            spoken_ids.update(tool_call_ids_by_reply.get(entry.utterance, ()))

    def clear_records(records: Sequence[ToolCallRecord]) -> tuple[ToolCallRecord, ...]:
        return tuple(
            record if record.call.id in spoken_ids else clear_withheld_text(record) for record in records
        )

    def clear_entry(entry: JournalEntry) -> JournalEntry:
        match entry:
            case CallChanged() if entry.record.call.id not in spoken_ids:
                return replace(entry, record=clear_withheld_text(entry.record))
            case ToolCallsAdmitted():
                return replace(entry, records=clear_records(entry.records))
            case ReplyCommitted():
                return replace(entry, read_steps=tuple(map(clear_records, entry.read_steps)))
        return entry

    return [clear_entry(entry) for entry in entries]
