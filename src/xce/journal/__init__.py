"""Durable facts and the history of finished jobs."""

from xce.journal.commit_mark import lost_commits
from xce.journal.schema import JournalDamaged, JournalError, check_journal, copy_journal, set_aside
from xce.journal.store import Journal

__all__ = ["Journal", "JournalDamaged", "JournalError", "check_journal", "copy_journal", "lost_commits", "set_aside"]
