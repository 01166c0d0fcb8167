"""Keeps a second host from opening a live journal in a shared folder.

SQLite's write-ahead log is indexed in shared memory, which no network file system keeps coherent. Even a read-only
connection from another host may read a torn state, or rebuild the index under the writer. Locks alone do not show a
writer, since some mounts keep them local, so the writer also records its host's name beside the journal.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from xce.client import wire
from xce.model.errors import XceError

FILE_NAME = "journal.host"
_RECORD_TIMEOUT = 3
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}  # mount options of NFS and Lustre


class InUseElsewhere(XceError):
    """The journal is, or may be, open on another host."""


@contextmanager
def recorded(folder: Path) -> Iterator[None]:
    """Record this host as the journal's writer. The caller holds the folder's lock."""
    if _other_host(folder) and _LOCAL_LOCKS.intersection(mount_of(folder)[1]):
        require_no_other_host(folder)
    record = folder / FILE_NAME
    with suppress(OSError):  # a full disk must not stop a start
        record.write_bytes(os.fsencode(os.uname().nodename) + b"\n")
    with ExitStack() as cleanup:
        with suppress(OSError):
            cleanup.callback(_remove, record, record.stat())
        yield


def _remove(record: Path, written: os.stat_result) -> None:
    """Delete the record, unless the folder was deleted and another daemon has written a new one."""
    with suppress(OSError):
        if (now := record.stat()).st_ino == written.st_ino and now.st_mtime_ns == written.st_mtime_ns:
            record.unlink()


@contextmanager
def reading(journal: Path) -> Iterator[None]:
    """Raise InUseElsewhere unless this host may open the journal. Within the block, no daemon can start on it."""
    folder = (journal := journal.resolve()).parent
    with ExitStack() as held:
        if journal.name == wire.JOURNAL_NAME and not _answers_here(folder):
            require_no_other_host(folder)
            for name in (wire.LOCK_NAME, "controller.lock"):
                try:
                    fcntl.flock(held.enter_context((folder / name).open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
                except FileNotFoundError:
                    continue
                except BlockingIOError:
                    if _await_recorded_host(folder) != os.uname().nodename:
                        raise InUseElsewhere(
                            f"The journal in {folder} is in use by a daemon that does not answer on this host. "
                            "Run this on the daemon's host"
                        ) from None
        yield


def require_no_other_host(folder: Path) -> None:
    """Raise InUseElsewhere if another host is recorded as the journal's writer."""
    if host := _other_host(folder):
        raise InUseElsewhere(
            f"The journal in {folder} is in use on {host}, and cannot be opened safely from another host. "
            f"Run this on {host}. If XCE no longer runs there, delete {folder / FILE_NAME}"
        )


def mount_of(folder: Path) -> tuple[str, list[str]]:
    """Return the type and the mount options of the file system that holds `folder`."""
    place = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (mount.fstype, mount.opts.split(",")) if mount else ("", [])


def _recorded_host(folder: Path) -> str:
    try:
        return os.fsdecode((folder / FILE_NAME).read_bytes().strip())
    except FileNotFoundError:
        return ""


def _await_recorded_host(folder: Path) -> str:
    """The recorded host, allowing for a daemon that has just taken its lock."""
    deadline = time.monotonic() + _RECORD_TIMEOUT
    while not (host := _recorded_host(folder)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return host


def _other_host(folder: Path) -> str:
    return "" if (host := _recorded_host(folder)) == os.uname().nodename else host


def _answers_here(folder: Path) -> bool:
    """Say whether the daemon runs on this host: a Unix socket connects only within one kernel."""
    try:
        wire.Channel(str(folder / wire.SOCKET_NAME)).close()
    except OSError:
        return False
    return True
