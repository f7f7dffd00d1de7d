"""The rows of a journal, and which of them are valid when several sessions have written to one call."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import msgspec

from cueline.messages.journal import AgentUpdated, JournalEntry, SessionOpened
from cueline.messages.migration import Fields, migrate_struct
from cueline.messages.tools import CallChanged, ToolIntentDeclared

FORMAT_VERSION = 2
"""The version of the rows that are written. Version 1 is read through `cueline.messages.migration`."""

_RESULT_STATES = ("done", "failed", "cancelled")


class JournalError(Exception):
    """A journal cannot be opened, read or written. The message names the cause."""


class Journal(Protocol):
    """Durable storage with an append-only list of rows for each call. No method may block the event loop."""

    async def read(self, call_id: str, start: int = 0) -> Sequence[bytes]:
        """Return the rows of `call_id` in order, from the index `start`."""

    async def append(self, call_id: str, entries: Sequence[bytes]) -> int:
        """Append all of `entries` or none. Once they are durable, return the row count of `call_id`."""


class _VersionPrefix(msgspec.Struct, frozen=True):
    version: int


class Row(_VersionPrefix, frozen=True):
    """One stored entry, with the session that wrote it."""

    session_id: str
    sequence_number: int
    """Counts the rows of one session. An append that seems to fail is retried, so a row may appear twice."""
    entry: JournalEntry


class SessionEntry(NamedTuple):
    """A valid entry, with the session that wrote it."""

    session_id: str
    entry: JournalEntry


_VERSION_DECODER = msgspec.json.Decoder(_VersionPrefix)
_ROW_DECODER = msgspec.json.Decoder(Row)


class RowReader:
    """Decodes the rows of one call in order.

    The session that opened the call last owns it. From earlier sessions, only tool results and tool
    revocations are valid after that.
    """

    def __init__(self, call_id: str) -> None:
        self.row_count = 0
        self.owner_id: str | None = None
        self.row_counts_by_session: dict[str, int] = {}
        self._call_id = call_id
        self._intent_session_ids: dict[str, str] = {}  # by tool call id
        self._results: dict[str, CallChanged] = {}  # by tool call id

    @property
    def is_awaiting_earlier_session(self) -> bool:
        """Whether an earlier session has stored the intent of a tool call, but no result."""
        return any(
            session_id != self.owner_id and tool_call_id not in self._results
            for tool_call_id, session_id in self._intent_session_ids.items()
        )

    def read_rows(self, encoded_rows: Sequence[bytes]) -> list[SessionEntry]:
        """Return the valid entries in `encoded_rows`, which follow the rows that were read before.

        Raises `JournalError` for an unreadable row. It is never skipped, since it may record a takeover.
        """
        rows = [
            self._decode_row(encoded_row, row_number)
            for row_number, encoded_row in enumerate(encoded_rows, self.row_count + 1)
        ]
        entries: list[SessionEntry] = []
        for row in rows:
            expected_number = self.row_counts_by_session.get(row.session_id, 0)
            is_duplicate = row.sequence_number < expected_number
            if not is_duplicate:
                is_first_row = expected_number == 0
                if row.sequence_number > expected_number or is_first_row != isinstance(
                    row.entry, SessionOpened
                ):
                    raise self._create_corruption_error(self.row_count + 1, "a row before it is missing")
                self.row_counts_by_session[row.session_id] = expected_number + 1
                entries += self._iter_valid_entries(row.session_id, row.entry)
            self.row_count += 1
        return entries

    def _iter_valid_entries(self, session_id: str, entry: JournalEntry) -> Iterator[SessionEntry]:
        is_owner = session_id == self.owner_id
        match entry:
            case SessionOpened():
                # Two sessions may both have read an empty journal, and both have stored an initial history.
                yield SessionEntry(session_id, entry if self.owner_id is None else SessionOpened())
                self.owner_id = session_id
            case ToolIntentDeclared(tool_call_id) if is_owner:
                self._intent_session_ids[tool_call_id] = session_id
                yield SessionEntry(session_id, entry)
            case CallChanged(record) if self._intent_session_ids.get(record.call.id) == session_id:
                has_result = record.state in _RESULT_STATES
                if has_result or (is_owner and record.state == "dropped"):
                    self._results[record.call.id] = entry
                if has_result or is_owner:
                    yield SessionEntry(session_id, entry)
            case CallChanged(record) if is_owner:
                yield SessionEntry(session_id, entry)
                tool_call_id = record.call.id
                if record.state == "unknown" and tool_call_id in self._results:
                    # The result was stored before the owner had read it.
                    yield SessionEntry(self._intent_session_ids[tool_call_id], self._results[tool_call_id])
            case _ if is_owner:
                yield SessionEntry(session_id, entry)
            case AgentUpdated(agent_key, _, tools) if tools is not None:
                yield SessionEntry(session_id, AgentUpdated(agent_key, tools=tools, is_revocation=True))

    def _decode_row(self, encoded_row: bytes, row_number: int) -> Row:
        try:
            version = _VERSION_DECODER.decode(encoded_row).version
            if version == FORMAT_VERSION:
                return _ROW_DECODER.decode(encoded_row)
            check_format_version(f"the journal of call {self._call_id!r}", version)
            fields = msgspec.json.decode(encoded_row, type=Fields)
            return msgspec.convert(migrate_struct("Row", fields), Row)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._create_corruption_error(row_number, str(error)) from None

    def _create_corruption_error(self, row_number: int, cause: str) -> JournalError:
        return JournalError(f"the journal of call {self._call_id!r} is damaged at row {row_number}: {cause}")


def check_format_version(subject: str, version: int) -> None:
    """Raise a `JournalError` that names `subject` if `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise JournalError(
            f"{subject} has format {version}, and this Cueline reads up to {FORMAT_VERSION}; upgrade it"
        )
