"""Join bundles: ZIP files with the keys and settings that one machine needs to join the cluster."""

import os
import shutil
import tomllib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from xce.cluster import node as nodes
from xce.cluster.admin import files, plan
from xce.cluster.admin.plan import Plan
from xce.cluster.node import Node
from xce.model.errors import XceError
from xce.util.system import atomic_open, write_atomic

SUFFIX = ".bundle"
GROWS = "grows"  # an empty file, for which a release that cannot move the journal rejects the bundle

_REQUIRED = {nodes.FILE_NAME, plan.FILE_NAME, "ca.pem", "node.pem", "node.key"}
_SERVER_FILES = {"server.pem", "server.key", "route-ca.pem", "route.pem", "route.key"}
_SEEDS = {"seed/roster.json", "seed/xce.toml", "seed/journal.db"}
_MAX_BYTES = 32 * 2**20  # of any file but a journal


def write(path: Path, contents: Mapping[str, bytes | Path]) -> None:
    with atomic_open(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in contents.items():
            if isinstance(content, Path):
                archive.write(content, name)
            else:
                archive.writestr(name, content)


@contextmanager
def unpacked(path: Path, near: Path) -> Iterator[Node]:
    """Unpack a bundle in a temporary folder and yield it as a node, so that it is checked before anything changes."""
    with files.scratch(near) as folder:
        try:
            with zipfile.ZipFile(path) as archive:
                _unpack(archive, folder)
            Plan.read(folder)
            node = Node.read(folder)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, XceError) as error:
            cause = str(error).replace(f"{folder}/", "")
            raise XceError(f"{path} is not a bundle from 'xce cluster', or is damaged ({cause})") from None
        yield node


def _unpack(archive: zipfile.ZipFile, folder: Path) -> None:
    names = set(archive.namelist())
    if missing := _REQUIRED - names:
        raise XceError(f"it has no {min(missing)}")
    if foreign := names - _REQUIRED - _SERVER_FILES - _SEEDS - {GROWS}:
        raise XceError(f"it holds {min(foreign)[:80]!a}")
    for name in names:
        room = shutil.disk_usage(folder).free if name.endswith(".db") else _MAX_BYTES
        if archive.getinfo(name).file_size > room:
            raise XceError(f"its {name} is larger than the {room // 2**20:,} MiB available")
        (folder / name).parent.mkdir(0o700, exist_ok=True)
        mode = 0o600 if name.endswith(".key") or name in _SEEDS else 0o644
        with archive.open(name) as source, atomic_open(folder / name, mode) as target:
            shutil.copyfileobj(source, target)


def install(new: Node, folder: Path) -> Node:
    """Move an unpacked bundle into `folder`. A node that is there keeps its jobs, its journal and its own settings."""
    settings = folder / nodes.FILE_NAME
    table = _table(new.folder)
    if settings.exists():
        table = _table(folder) | table
    elif new.seed.exists():  # only on the first install, or it could recreate an empty cluster after the stream's loss
        shutil.rmtree(folder / new.seed.name, ignore_errors=True)
        new.seed.rename(folder / new.seed.name)
    for name in (_REQUIRED | _SERVER_FILES) - {nodes.FILE_NAME}:
        if (new.folder / name).exists():
            os.replace(new.folder / name, folder / name)
    write_atomic(settings, tomli_w.dumps(table).encode(), 0o644)
    return Node.read(folder)


def _table(folder: Path) -> dict[str, object]:
    return tomllib.loads((folder / nodes.FILE_NAME).read_text(encoding="utf-8-sig"))
