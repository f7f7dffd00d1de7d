"""The durable log from which a session resumes after a crash, a restart or a reconnect."""

from cueline.journal.format import Journal, JournalError
from cueline.journal.reader import StoredCall, read_call
from cueline.journal.sqlite import SQLiteJournal

__all__ = ["Journal", "JournalError", "SQLiteJournal", "StoredCall", "read_call"]
