"""The journal: the SQLite database that holds every live job, the history, and the cluster's own state.

`store.Journal` is the interface, and `schema` the file's format. `history`, `events`, `prune` and `live_blocks` hold
the queries, and `commit_mark` detects lost commits. A shared cluster replicates the journal through
`xce.cluster.replication`.
"""

from xce.journal.commit_mark import lost_commits
from xce.journal.schema import JournalDamaged, JournalError, check_journal, copy_journal, set_aside
from xce.journal.store import Journal

__all__ = ["Journal", "JournalDamaged", "JournalError", "check_journal", "copy_journal", "lost_commits", "set_aside"]
