"""Backs up and restores the journal of a private or shared cluster."""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from xce.admin.lost_jobs import LostJobs, keep_ids_used
from xce.client import site
from xce.cluster.admin import files
from xce.cluster.admin.local_node import require_owner
from xce.cluster.leader.membership import Members
from xce.cluster.node import Node
from xce.journal import Journal, check_journal, copy_journal, set_aside
from xce.model.audit import JOURNAL, AuditEvent
from xce.model.changes import Changes
from xce.model.errors import XceError
from xce.server.process import journal_host
from xce.server.process.home import Home
from xce.util.system import sync, user_name


@dataclass(frozen=True)
class Restored:
    """The outcome of a restore."""

    kept: Path | None  # the journal that was replaced
    losses: LostJobs | None  # None if the replaced journal was missing or unreadable
    lost_jobs: Path | None  # the file that lists them

    @classmethod
    def with_list(cls, kept: Path | None, losses: LostJobs | None) -> "Restored":
        return cls(kept, losses, losses.write_list(kept.with_suffix(".jobs.txt")) if kept and losses else None)


def back_up(cluster: Home | Node, target: Path) -> bool:
    """Copy the journal to `target`. Returns False if NATS was unreachable, so the copy may lack the latest changes."""
    if isinstance(cluster, Node):
        _require_controller(cluster)
    if not cluster.journal.exists():
        raise XceError(f"There is no journal in {cluster.journal.parent} yet")
    if os.path.lexists(target):
        raise XceError(f"{target} exists. Name a new file")
    with files.scratch(target.parent) as scratch:
        draft, current = scratch / "journal.db", True
        if isinstance(cluster, Node):
            from xce.cluster.replication import bootstrap  # a private cluster may lack the libraries

            current = asyncio.run(bootstrap.backup(cluster, draft))
            _require_followed(cluster, draft)
        else:
            with journal_host.reading(cluster.journal):
                copy_journal(cluster.journal, draft)
        _check_and_sync(draft, cluster.journal)
        draft.rename(target)
    sync(target.parent)
    return current


def restore_private(home: Home, source: Path, *, replacing: bool, from_shared: bool = False) -> Restored:
    """Restore a stopped private cluster from `source`. `from_shared` allows the backup of a shared cluster."""
    with _created_folder(home), files.scratch(home.path) as scratch:
        draft = _checked_copy(source, scratch / "journal.db")
        with closing(Journal(draft)) as journal:
            if Members(journal, "").by_token and not from_shared:
                raise _not_joined(source, home)
            by, detail = user_name(os.geteuid()), f"from {source.name}"
            event = AuditEvent(time.time(), by, JOURNAL, str(home.journal), "restored", detail=detail, by_admin=True)
            # With the launcher's own lineage, a job that has ended since the backup would be launched again.
            journal.commit(Changes(audit=[event]), lineage="restored")
        with _stopped(home):
            if home.journal.exists() and not replacing:
                raise XceError(f"{home.path} has a journal. Add --replace to move it aside and restore the backup")
            losses = LostJobs.between(draft, home.journal)
            keep_ids_used(draft, home.journal)
            kept = _set_aside(home.journal, "replaced")
            draft.rename(home.journal)
    sync(home.path)
    return Restored.with_list(kept, losses)


@contextmanager
def _created_folder(home: Home) -> Iterator[None]:
    """Create the cluster's folder, and remove it again if a failed restore leaves it empty."""
    is_new = not home.path.exists()
    files.make_folder(home.path, 0o700)
    try:
        yield
    finally:
        if is_new and not any(home.path.iterdir()):
            home.path.rmdir()


def _not_joined(source: Path, home: Home) -> XceError:
    if site.bypass_warning():
        cause, advice = "XCE_HOME is set", "Unset it, and run this again"
    else:
        cause = "this machine has joined none"
        advice = (
            "Make it a controller first: 'xce cluster renew NAME' where the keys are, then 'xce join NAME.bundle "
            "--no-start' here. Without the keys, run 'xce cluster init NAME --from BACKUP'"
        )
    return XceError(
        f"{source} is the backup of a shared cluster, but {cause}, so nothing was restored. {advice}. "
        f"To run every user's jobs as yourself in the private cluster in {home.path}, add --private"
    )


def restore_node(node: Node, source: Path | None, *, replacing: bool) -> Restored:
    """Leave a seed from which the controller recreates the streams: from `source`, or else from its own journal."""
    from xce.cluster.admin import service
    from xce.cluster.admin.nats import status

    _require_controller(node)
    has_copy = node.journal.exists()
    if source is None and not has_copy:
        raise _no_copy(node)
    with files.scratch(node.folder) as scratch:
        seed = scratch / "seed"
        seed.mkdir(0o700)
        draft = seed_copy(source or node.journal, seed / "journal.db")
        if source is None:
            _require_followed(node, draft)
        if "server" in node.roles:
            service.start(node)
        if not replacing and status.has_journal(node):
            raise XceError("The cluster has its journal. Add --replace to restore the backup anyway")
        kept = losses = None
        if source and has_copy:
            with suppress(XceError):  # the current journal may be the damaged one
                back_up(node, aside := _aside(node.journal, "replaced"))
                losses = LostJobs.between(draft, kept := aside)
                keep_ids_used(draft, kept)
                _check_and_sync(kept, node.journal)
        service.stop(node)
        if source:
            keep_ids_used(draft, node.journal)  # it may have taken jobs until it stopped, or be readable only in part
        if source and not kept and not _is_blank(node.journal):
            kept = _set_aside(node.journal, "damaged")
        if replacing:
            (seed / "replace").touch()
        if node.seed.exists():
            node.seed.rename(scratch / "unused")
        seed.rename(node.seed)
    sync(node.folder)
    return Restored.with_list(kept, losses)


def _is_blank(path: Path) -> bool:
    """Whether a controller's journal is undamaged, and has never followed a stream."""
    from xce.cluster.replication.replica import position_of

    with suppress(XceError), closing(Journal(path)) as journal:
        return position_of(journal) is None
    return False


def seed_copy(source: Path, target: Path, *, is_locked: bool = False) -> Path:
    """Make a checked copy of a journal for a seed. `is_locked` says that the caller holds its daemon's lock."""
    from xce.cluster.replication import bootstrap

    bootstrap.check_seed_journal(_checked_copy(source, target, is_locked=is_locked))
    return target


@contextmanager
def moving_out(home: Home) -> Iterator[Path]:
    """Yield a private cluster's journal, and then move it aside, or its pending jobs would run in both clusters."""
    if not home.journal.exists():
        raise XceError(f"{home.path} holds no journal. Name a private cluster's folder, as 'xce status' shows it")
    with _stopped(home):
        yield home.journal
        _set_aside(home.journal, "moved")


@contextmanager
def _stopped(home: Home) -> Iterator[None]:
    """Hold the daemon's lock, so that no command starts it meanwhile."""
    with home.lock.open("ab") as lock:
        journal_host.require_no_other_host(home.path)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise XceError(f"The private cluster in {home.path} is up. Run 'xce down' first") from None
        yield


def _require_controller(node: Node) -> None:
    if "controller" not in node.roles:
        raise XceError(f"{node.name} holds no journal. Run this on a controller; 'xce cluster hosts' lists them")
    require_owner(node)
    with journal_host.reading(node.journal):  # only the check: the controller must stay free to start
        pass


def _require_followed(node: Node, copy: Path) -> None:
    """Reject the journal of a controller that never read the stream: it would look like an empty cluster."""
    from xce.cluster.replication.replica import position_of

    with closing(Journal(copy)) as journal:
        if position_of(journal) is None:
            raise _no_copy(node)


def _no_copy(node: Node) -> XceError:
    return XceError(f"{node.name} has no copy of the journal. Run this on another controller, or restore a backup")


def _checked_copy(source: Path, target: Path, *, is_locked: bool = False) -> Path:
    if not source.is_file():
        raise XceError(f"There is no backup at {source}")
    with nullcontext() if is_locked else journal_host.reading(source):
        copy_journal(source, target)
    _check_and_sync(target, source)
    return target


def _check_and_sync(copy: Path, origin: Path) -> None:
    """Check every row of a copy, and make it one synced file that can be read on a read-only file system."""
    check_journal(copy, known_as=origin)
    try:
        with closing(sqlite3.connect(copy)) as database:
            database.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.Error as error:
        raise XceError(f"Cannot write {copy}: {error}") from None
    copy.chmod(0o600)  # it holds every user's scripts and environments
    sync(copy)


def _aside(journal: Path, why: str) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (f"{journal.stem}-{why}-{stamp}{f'-{number}' if number else ''}.db" for number in range(1000))
    return next(path for name in names if not (path := journal.with_name(name)).exists())


def _set_aside(journal: Path, why: str) -> Path | None:
    set_aside(journal, aside := _aside(journal, why))
    return aside if aside.exists() else None
