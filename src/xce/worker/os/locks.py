"""Locks that survive the deletion of their files, as by a cleaner of temporary folders."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from time import monotonic

CHECK_INTERVAL = 0.5  # seconds between two checks for a deleted file


def lock_folder(folder: Path) -> int:
    """Lock a folder until the returned descriptor is closed. BlockingIOError: another process has it.

    Deleting a file does not undo this lock, and systemd-tmpfiles skips a locked folder. NFS keeps it to one host.
    """
    return _locked(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def is_deleted(descriptor: int) -> bool:
    try:
        return os.fstat(descriptor).st_nlink == 0
    except OSError:  # a stale handle on NFS
        return True


class LockFile:
    """An exclusive lock, held until it is released or the process ends. BlockingIOError: another process has it."""

    def __init__(self, path: Path, content: bytes = b"") -> None:
        self._path, self._content = path, content
        self._descriptor = self._acquire()
        self._absence = MissingFileTimer(path)

    @property
    def is_deleted(self) -> bool:
        return is_deleted(self._descriptor)

    def release(self) -> None:
        os.close(self._descriptor)

    def restore(self) -> None:
        """Create the file again if it was deleted, with its modification time, which identifies a private cluster."""
        if self.is_deleted and (self._path.exists() or self._absence.has_lasted()):
            with suppress(OSError):
                modified = os.fstat(self._descriptor).st_mtime_ns
                old, self._descriptor = self._descriptor, self._acquire()
                os.close(old)
                os.utime(self._descriptor, ns=(modified, modified))

    def _acquire(self) -> int:
        descriptor = _locked(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
        if self._content:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, self._content)
        return descriptor


class MissingFileTimer:
    """Delays recreating a deleted file. Recreating it at once would make `rm -r` of its folder fail."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._since: float | None = None

    def has_lasted(self) -> bool:
        if os.path.lexists(self._path):
            self._since = None
        elif self._since is None:
            self._since = monotonic()
        elif monotonic() - self._since > CHECK_INTERVAL / 2:
            self._since = None
            return True
        return False


def _locked(descriptor: int) -> int:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
