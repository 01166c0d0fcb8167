"""Durable facts and the history of finished jobs."""

from xce.journal.database import JournalError
from xce.journal.store import Journal

__all__ = ["Journal", "JournalError"]
