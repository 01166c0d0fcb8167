"""Creates the folders for files that hold keys."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xce.model.errors import XceError


def is_writable(folder: Path) -> bool:
    """Whether the folder is writable, or could be created."""
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.exists(each))
    return os.access(nearest, os.W_OK)


def make_folder(path: Path, mode: int) -> None:
    """Create a folder. Missing parents get mode 755 whatever the umask, so that users can reach a node's socket."""
    if not path.parent.exists():
        make_folder(path.parent, 0o755)
    path.mkdir(mode, exist_ok=True)
    path.chmod(mode)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Yield a private temporary folder in `parent`, since /tmp may be too small for a journal."""
    try:
        folder = tempfile.mkdtemp(dir=parent, prefix=".xce-")
    except OSError as error:
        raise XceError(f"Cannot write in {parent.absolute()}: {error.strerror}") from None
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
