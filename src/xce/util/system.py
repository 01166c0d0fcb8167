"""What several packages ask of the operating system."""

import os
import pwd
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def user_name(uid: int) -> str:
    """Never remembered: a removed account's number may be given to somebody else."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # common in containers
        return str(uid)


def sync(path: Path) -> None:
    """A file, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_open(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """The file appears whole and durable, or not at all, and is never open to more than `mode` allows."""
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".xce-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "wb") as file:
            yield file
            os.fchmod(descriptor, mode)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    sync(path.parent)


def write_atomic(path: Path, content: bytes, mode: int = 0o600) -> None:
    """An unchanged file is left alone, so a full disk stops no restart."""
    if path.exists() and stat.S_IMODE(path.stat().st_mode) == mode and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_open(path, mode) as file:
        file.write(content)
