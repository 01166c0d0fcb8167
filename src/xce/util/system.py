"""Operating system helpers: user names and atomic, durable file writes."""

import os
import pwd
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def user_name(uid: int) -> str:
    """Look up a uid's name. It is not cached, because a removed account's uid may be reused."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # common in containers
        return str(uid)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_open(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` atomically and durably. Its permissions never exceed `mode`."""
    try:
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".xce-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "wb") as file:
            yield file
            os.fchmod(descriptor, mode)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    sync(path.parent)


def write_atomic(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a file atomically. An unchanged file is not rewritten, so a restart works on a full disk."""
    if path.exists() and stat.S_IMODE(path.stat().st_mode) == mode and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_open(path, mode) as file:
        file.write(content)
