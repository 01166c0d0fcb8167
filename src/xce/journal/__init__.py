"""Durable facts and the history of finished jobs."""

from xce.journal.database import JournalError, copy_journal, set_aside
from xce.journal.store import Journal

__all__ = ["Journal", "JournalError", "copy_journal", "set_aside"]
