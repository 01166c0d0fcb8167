"""Detects commits that were acknowledged and are no longer in the journal.

SQLite treats a damaged, truncated or deleted WAL as an interrupted commit, and silently drops the rest. So the journal
counts its commits, and copies the count to a small file, the mark, after each is durable. The mark is never ahead of an
intact journal. It is synced separately from commits, so only a crash of the machine can leave it behind.
"""

import os
import shutil
import sqlite3
import time
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from struct import Struct as Layout
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct, msgpack

from xce.journal import schema
from xce.journal.schema import MARK_SUFFIX, check_journal, read_only, trying_to
from xce.util.system import sync
from xce.util.text import counted

COMMITS = "commits"  # names in the table of facts
LOSS = "loss"
SKIPPED_IDS = 100_000  # more than can be given out between two syncs of the mark

_LAYOUT = Layout("<QQ36s")


class Mark(NamedTuple):
    """The journal's commit count and next job id, and the boot in which they were written."""

    commits: int
    next_id: int
    boot_id: bytes


class Loss(Struct, frozen=True):
    """Acknowledged commits that the journal lacks."""

    commits: int
    first_id: int  # of the lost jobs, if it is below `next_id`
    next_id: int
    is_exact: bool  # False: the machine restarted, so more may be missing
    copy: str = ""  # the name under which the damaged journal is kept, in its folder

    def describe(self, journal: Path) -> str:
        text = f"The journal lost {'' if self.is_exact else 'at least '}{counted(self.commits, 'acknowledged commit')}"
        text += f", because {journal}-wal was damaged or deleted. "
        if self.next_id == self.first_id + 1:
            text += f"Job {self.first_id} is lost. "
        elif self.next_id > self.first_id:
            text += f"Jobs {self.first_id} to {self.next_id - 1} are lost. "
        text += "Earlier jobs are back in an earlier state, and may run again. No job id is reused"
        if self.copy:
            text += f". The damaged journal is kept as {journal.with_name(self.copy)}; delete it to clear this message"
        return text


def boot_id() -> bytes:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    except OSError:
        return b""


@lru_cache(maxsize=1)  # every commit needs it
def mark_path(journal: Path) -> Path:
    return Path(f"{journal}{MARK_SUFFIX}")


def read_mark(journal: Path) -> Mark | None:
    """Read the mark. None if it is missing or damaged, which says nothing about the journal."""
    try:
        stored = mark_path(journal).read_bytes()
    except FileNotFoundError:
        return None
    body = stored[: _LAYOUT.size]
    return Mark(*_LAYOUT.unpack(body)) if stored[_LAYOUT.size :] == crc32(body).to_bytes(4) else None


def write_mark(journal: Path, mark: Mark, *, create: bool = False) -> None:
    """Overwrite the mark in place, without a sync. After a failure it lags, which causes no false alarm."""
    body = _LAYOUT.pack(*mark)
    with suppress(OSError):
        descriptor = os.open(mark_path(journal), os.O_WRONLY | (os.O_CREAT | os.O_TRUNC if create else 0), 0o600)
        try:
            os.pwrite(descriptor, body + crc32(body).to_bytes(4), 0)
        finally:
            os.close(descriptor)


def stored_mark(database: sqlite3.Connection) -> Mark:
    """The mark that matches what the journal holds."""
    facts: dict[str, bytes] = dict(schema.read(database, "facts"))
    commits = msgpack.decode(facts[COMMITS], type=int) if COMMITS in facts else 0
    return Mark(commits, schema.cluster_state(facts).next_id, boot_id())


def find_loss(journal: Path) -> Loss | None:
    """Compare the journal with its mark. Nothing is changed."""
    mark = read_mark(journal)  # first, since a running daemon moves both forward
    if mark is None or not journal.exists():
        return None
    with closing(read_only(journal)) as database:
        found = stored_mark(database)
    if found.commits >= mark.commits:
        return None
    is_exact = mark.boot_id == found.boot_id
    return Loss(mark.commits - found.commits, found.next_id, max(mark.next_id, found.next_id), is_exact)


def keep_copy(journal: Path) -> str:
    """Copy a journal that has lost commits, and its WAL, before a write replaces them. Returns the copy's name."""
    check_journal(journal)  # after a checkpoint, the start of a WAL does not fit the rest of the file
    copy = journal.with_name(f"{journal.stem}-damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.db")
    suffixes = [suffix for suffix in ("", "-wal") if os.path.exists(f"{journal}{suffix}")]
    try:
        for suffix in suffixes:
            shutil.copy(f"{journal}{suffix}", f"{copy}{suffix}")
            sync(Path(f"{copy}{suffix}"))
    except OSError:
        for suffix in suffixes:
            Path(f"{copy}{suffix}").unlink(missing_ok=True)
        raise
    sync(journal.parent)
    return copy.name


def recorded_loss(database: sqlite3.Connection) -> Loss | None:
    row = schema.first(database, "facts", "WHERE name = ?", LOSS)
    return msgpack.decode(row[1], type=Loss) if row else None


def describe_if_kept(loss: Loss | None, journal: Path) -> str | None:
    """Describe a recorded loss, until the user deletes the damaged copy."""
    return loss.describe(journal) if loss and journal.with_name(loss.copy).exists() else None


def lost_commits(journal: Path) -> str | None:
    """Describe the journal's lost commits, if any, whether or not a daemon has recorded them. Read-only."""
    with trying_to("read", journal):
        if loss := find_loss(journal):
            return loss.describe(journal)
        with closing(read_only(journal)) as database:
            return describe_if_kept(recorded_loss(database), journal)
