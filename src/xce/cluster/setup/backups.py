"""Copying a journal out of a cluster, private or not, and putting one back."""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from xce.cluster.node import Node
from xce.cluster.setup import files
from xce.cluster.setup.local import require_owner
from xce.daemon.home import Home
from xce.journal import Journal, JournalError, check_journal, copy_journal, set_aside
from xce.model.changes import Changes
from xce.model.errors import XceError
from xce.system import sync


def back_up(cluster: Home | Node, target: Path) -> bool:
    """False if NATS was out of reach, so that the copy may lack the latest changes."""
    if isinstance(cluster, Node):
        _require_controller(cluster)
    if not cluster.journal.exists():
        raise XceError(f"There is no journal in {cluster.journal.parent} yet")
    if os.path.lexists(target):
        raise XceError(f"{target} exists. Name a new file")
    with files.scratch(target.parent) as scratch:
        draft, current = scratch / "journal.db", True
        if isinstance(cluster, Node):
            from xce.cluster import founding  # a private cluster may lack the libraries

            current = asyncio.run(founding.backup(cluster, draft))
            _require_followed(cluster, draft)
        else:
            copy_journal(cluster.journal, draft)
        _seal(draft, cluster.journal)
        draft.rename(target)
    sync(target.parent)
    return current


def restore_private(home: Home, source: Path, *, replacing: bool) -> Path | None:
    """Returns where the journal that was there is kept."""
    files.make_folder(home.path, 0o700)
    with _stopped(home), files.scratch(home.path) as scratch:
        draft = _checked_copy(source, scratch / "journal.db")
        if home.journal.exists() and not replacing:
            raise XceError(f"{home.path} has a journal. Add --replace to set it aside and go back to the backup")
        _keep_ids_unique(draft, home.journal)
        kept = _set_aside(home.journal, "replaced")
        draft.rename(home.journal)
    sync(home.path)
    return kept


def restore_node(node: Node, source: Path | None, *, replacing: bool) -> Path | None:
    """Make the stream anew from `source`, or from the controller's own copy. Returns where that copy is kept."""
    from xce.cluster.setup import service, survey

    _require_controller(node)
    if source is None and not node.journal.exists():
        raise _no_copy(node)
    with files.scratch(node.folder) as scratch:
        seed = scratch / "seed"
        seed.mkdir(0o700)
        draft = seed_copy(source or node.journal, seed / "journal.db")
        if source is None:
            _require_followed(node, draft)
        if "server" in node.roles:
            service.start(node)
        if not replacing and survey.has_journal(node):
            raise XceError("The cluster has its journal. Add --replace to go back to the backup all the same")
        kept = None
        if source and node.journal.exists():
            with suppress(XceError):  # it may be the very thing that is damaged
                back_up(node, aside := _aside(node.journal, "replaced"))
                _keep_ids_unique(draft, kept := aside)
                _seal(kept, node.journal)
        service.stop(node)
        if source and not kept:
            kept = _set_aside(node.journal, "damaged")
        if replacing:
            (seed / "replace").touch()
        if node.seed.exists():
            node.seed.rename(scratch / "unused")
        seed.rename(node.seed)
    sync(node.folder)
    return kept


def seed_copy(source: Path, target: Path) -> Path:
    """A checked copy of a journal that a cluster can start from."""
    from xce.cluster import founding

    founding.check_seed_journal(_checked_copy(source, target))
    return target


@contextmanager
def moving_out(home: Home) -> Iterator[Path]:
    """A private cluster's journal. Afterwards it is set aside, or its waiting jobs would run in both clusters."""
    if not home.journal.exists():
        raise XceError(f"{home.path} holds no journal. Name a private cluster's folder, as 'xce status' shows it")
    with _stopped(home):
        yield home.journal
        _set_aside(home.journal, "moved")


@contextmanager
def _stopped(home: Home) -> Iterator[None]:
    """Holds the daemon's lock, so that no command starts it meanwhile."""
    with home.lock.open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise XceError(f"The private cluster in {home.path} is up. Run 'xce down' first") from None
        yield


def _require_controller(node: Node) -> None:
    if "controller" not in node.roles:
        raise XceError(f"{node.name} holds no journal. Run this on a controller; 'xce cluster hosts' lists them")
    require_owner(node)


def _require_followed(node: Node, copy: Path) -> None:
    """A controller that has never read the stream has an empty file, which must not pass for an empty cluster."""
    from xce.cluster.replica import position_of

    with closing(Journal(copy)) as journal:
        if position_of(journal) is None:
            raise _no_copy(node)


def _no_copy(node: Node) -> XceError:
    return XceError(f"{node.name} has no copy of the journal. Run this on another controller, or restore a backup")


def _checked_copy(source: Path, target: Path) -> Path:
    if not source.is_file():
        raise XceError(f"There is no backup at {source}")
    copy_journal(source, target)
    _seal(target, source)
    return target


def _seal(copy: Path, origin: Path) -> None:
    """Check every row, and leave one durable file that can be read where nothing may be written."""
    check_journal(copy, known_as=origin)
    try:
        with closing(sqlite3.connect(copy)) as database:
            database.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.Error as error:
        raise XceError(f"Cannot write {copy}: {error}") from None
    copy.chmod(0o600)  # it holds every user's scripts and environments
    sync(copy)


def _keep_ids_unique(backup: Path, later: Path) -> None:
    """Ids that were given since the backup stay used, if the journal that knows them can still be read."""
    if not later.exists():
        return
    try:
        with closing(Journal(later)) as journal:
            next_id = journal.snapshot().standing.next_id
    except JournalError:
        return
    with closing(Journal(backup)) as journal:
        standing = journal.snapshot().standing
        journal.commit(Changes(standing=replace(standing, next_id=max(next_id, standing.next_id))))


def _aside(journal: Path, why: str) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (f"{journal.stem}-{why}-{stamp}{f'-{number}' if number else ''}.db" for number in range(1000))
    return next(path for name in names if not (path := journal.with_name(name)).exists())


def _set_aside(journal: Path, why: str) -> Path | None:
    set_aside(journal, aside := _aside(journal, why))
    return aside if aside.exists() else None
