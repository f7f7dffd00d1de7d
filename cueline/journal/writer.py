"""The journal of one session. It is always kept in memory, and also in durable storage if there is one."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from loguru import logger

from cueline.journal.format import FORMAT_VERSION, Journal, JournalError, Row, RowReader, SessionEntry
from cueline.journal.sensitive_speech import (
    SensitiveSpeechRedactor,
    clear_unspoken_withheld_text,
    clear_withheld_text,
)
from cueline.journal.sqlite import SQLiteJournal
from cueline.messages.chat import ChatMessage
from cueline.messages.journal import AgentUpdated, JournalEntry, SessionOpened
from cueline.messages.session import ErrorOccurred
from cueline.messages.tools import CallChanged, IntentStored, ToolIntentDeclared, ToolResultRecovered
from cueline.runtime.dispatcher import Dispatcher
from cueline.runtime.serialization import encode_json
from cueline.runtime.tasks import TaskSet, is_failure

_STORAGE_TIMEOUT_SECONDS = 5
_RETRY_BACKOFF_SECONDS = (0.25, 1, 4)
_SESSION_ID_BYTES = 6
# A session polls the journal for the result of a write that an earlier session left running.
_POLL_INTERVAL_SECONDS = 0.5
_POLL_DURATION_MS = 60_000


class JournalWriter:
    """Collects the entries of one session, and appends them to `journal` in a background task."""

    def __init__(self, journal: Journal | None, call_id: str) -> None:
        self.entries: list[JournalEntry] = []
        """The entries of earlier sessions of the call, followed by those of this session."""
        self.is_durable = journal is not None
        self._journal = journal
        self._call_id = call_id
        self._session_id = os.urandom(_SESSION_ID_BYTES).hex()
        self._reader = RowReader(call_id)
        self._speech_redactor = SensitiveSpeechRedactor()
        self._stored_row_count = 0
        self._pending_rows: list[bytes] = []
        self._pending_intent_ids: list[str] = []  # the tool calls that wait for one of the pending rows
        self._flush_requested = asyncio.Event()
        self._flushed = asyncio.Event()
        self._flush_task: asyncio.Task[None] | None = None

    async def open(self, history: Sequence[ChatMessage]) -> bool:
        """Take ownership of the call, and return whether it is resumed. If it is, `history` is ignored."""
        journal = self._journal
        if journal is None:
            self.entries = [SessionOpened(tuple(history))]
            return False
        if isinstance(journal, SQLiteJournal):
            journal.open_writers.add(self)
        try:
            await self._take_ownership(journal, history)
        except BaseException:
            await self._release_journal()
            raise
        self._flushed.set()
        session_openings = [entry for entry in self.entries if isinstance(entry, SessionOpened)]
        return len(session_openings) > 1

    def start_recording(
        self, dispatcher: Dispatcher, tasks: TaskSet, on_superseded: Callable[[], None]
    ) -> None:
        """Record each entry that `dispatcher` delivers. Call `on_superseded` if ownership is lost."""
        dispatcher.add_listener(JournalEntry, self.append_entries)
        if self._journal is not None:
            self._flush_task = tasks.spawn(self._run_flush_loop(self._journal, dispatcher, on_superseded))

    def append_entries(self, *entries: JournalEntry) -> None:
        """Add `entries` to the journal in memory, and queue them for durable storage."""
        self.entries += entries
        if self._journal is not None:
            for entry in entries:
                self._enqueue_entry(entry)

    async def close(self, timeout_seconds: float) -> str | None:
        """Wait up to `timeout_seconds` for the pending rows. Return an error message if some remain."""
        if self._journal is None:
            return None
        self._flush_requested.set()
        try:
            async with asyncio.timeout(timeout_seconds):
                await self._flushed.wait()
        except TimeoutError:
            error_message = f"the last {len(self._pending_rows)} entries could not be stored"
            logger.error("Call {}: {}", self._call_id, error_message)
            return error_message
        finally:
            await self._release_journal()
        return None

    @property
    def _is_owner(self) -> bool:
        return self._reader.owner_id == self._session_id

    async def _take_ownership(self, journal: Journal, history: Sequence[ChatMessage]) -> None:
        # Read first, so that nothing is appended to a journal that is damaged or too new.
        async with _enforce_storage_timeout():
            earlier_entries = self._reader.read_rows(await journal.read(self._call_id, 0))
        self._enqueue_entry(SessionOpened(() if earlier_entries else tuple(history)))
        new_entries = await self._synchronize_rows(journal)
        self.entries = clear_unspoken_withheld_text([entry for _, entry in (*earlier_entries, *new_entries)])
        if not self._is_owner:
            raise JournalError(f"another session has taken over the call {self._call_id!r}")

    async def _release_journal(self) -> None:
        journal = self._journal
        self._journal = None
        if self._flush_task:
            self._flush_task.cancel()
        if isinstance(journal, SQLiteJournal):
            journal.open_writers.discard(self)
            if not journal.open_writers:
                await journal.close()

    def _enqueue_entry(self, entry: JournalEntry) -> None:
        row = Row(
            version=FORMAT_VERSION,
            session_id=self._session_id,
            sequence_number=self._stored_row_count + len(self._pending_rows),
            entry=self._speech_redactor.redact_entry(entry),
        )
        self._pending_rows.append(encode_json(row))
        if isinstance(entry, ToolIntentDeclared):
            self._pending_intent_ids.append(entry.tool_call_id)
        self._flushed.clear()
        self._flush_requested.set()

    async def _run_flush_loop(
        self, journal: Journal, dispatcher: Dispatcher, on_superseded: Callable[[], None]
    ) -> None:
        failure_count = 0
        while True:
            is_polling = (
                self._reader.is_awaiting_earlier_session and dispatcher.clock.now() < _POLL_DURATION_MS
            )
            await self._wait_for_flush_request(failure_count, is_polling=is_polling)
            intent_ids = self._pending_intent_ids
            self._pending_intent_ids = []
            new_entries = []
            try:
                if self._pending_rows or is_polling:
                    new_entries = await self._synchronize_rows(journal)
            except BaseException as error:
                if not is_failure(error):
                    raise
                failure_count += 1
                if failure_count == 1:
                    logger.error("Call {}: the journal cannot be written: {!r}", self._call_id, error)
                    dispatcher.send(ErrorOccurred("journal", str(error) or repr(error)))
            else:
                failure_count = 0
            if self._is_owner:
                self._forward_earlier_session_entries(new_entries, dispatcher)
            else:
                on_superseded()  # this closes the session, which drops the writes that are waiting
            for tool_call_id in intent_ids:
                dispatcher.send(IntentStored(tool_call_id, succeeded=self._is_owner and failure_count == 0))
            if not self._pending_rows:
                self._flushed.set()

    def _forward_earlier_session_entries(self, entries: list[SessionEntry], dispatcher: Dispatcher) -> None:
        for session_id, entry in entries:
            if session_id == self._session_id:
                continue
            if isinstance(entry, CallChanged):
                dispatcher.send(ToolResultRecovered(clear_withheld_text(entry.record)))
            elif isinstance(entry, AgentUpdated):
                dispatcher.send(entry)

    async def _wait_for_flush_request(self, failure_count: int, *, is_polling: bool) -> None:
        timeout_seconds = None
        if failure_count:
            timeout_seconds = _RETRY_BACKOFF_SECONDS[min(failure_count, len(_RETRY_BACKOFF_SECONDS)) - 1]
        elif is_polling:
            timeout_seconds = _POLL_INTERVAL_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._flush_requested.wait()
        self._flush_requested.clear()

    async def _synchronize_rows(self, journal: Journal) -> list[SessionEntry]:
        """Append the pending rows, and return the call's new entries, from this session or any other."""
        reader = self._reader
        rows = self._pending_rows.copy()
        async with _enforce_storage_timeout():
            total_row_count = await journal.append(self._call_id, rows) if rows else None
            self._stored_row_count += len(rows)
            del self._pending_rows[: len(rows)]
            is_only_writer = total_row_count == reader.row_count + len(rows)
            new_rows = rows if is_only_writer else await journal.read(self._call_id, reader.row_count)
            new_entries = reader.read_rows(new_rows)
        if reader.row_counts_by_session.get(self._session_id) != self._stored_row_count:
            raise JournalError(f"the journal did not return the rows appended to call {self._call_id!r}")
        return new_entries


@asynccontextmanager
async def _enforce_storage_timeout() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_STORAGE_TIMEOUT_SECONDS) as timeout:
            yield
    except TimeoutError:
        if timeout.expired():
            raise JournalError(f"the journal did not respond within {_STORAGE_TIMEOUT_SECONDS} s") from None
        raise
