"""Makes bsub, blaunch and the other commands work in any image, by running them with the host's Python."""

import os
import re
import shlex
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from xce.worker.job_setup.container import COMMANDS_FOLDER, Mount, is_below
from xce.worker.os.linux import read

_HOST = b"/.xce/host"  # the host's folders are below it, so that they keep their places relative to each other
_PACKAGE = os.fsencode(Path(__file__).resolve().parents[2])
_MAIN = b"import sys; sys.path.append(sys.argv.pop(1)); from xce.client.command import main; main(sys.argv.pop(1))"


def write_commands(folder: Path, names: Iterable[str]) -> None:
    """Create the folder of commands: one script, and a link to it for each command."""
    if folder.exists():
        return
    python, libraries = _interpreter()
    words = [_HOST + python, b"-ISBc", _MAIN, _HOST + os.path.dirname(_PACKAGE)]
    if loader := next((path for path in libraries if os.path.basename(path).startswith((b"ld-", b"ld64"))), None):
        search_path = b":".join(_HOST + each for each in dict.fromkeys(map(os.path.dirname, libraries)))
        words = [_HOST + loader, b"--library-path", search_path, *words]
    folder.mkdir()
    folder.chmod(0o755)
    script = folder / ".run"
    line = shlex.join(map(os.fsdecode, words))
    script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {line} "${{0##*/}}" "$@"\n'))
    script.chmod(0o755)
    for name in names:
        (folder / name).symlink_to(script.name)


def command_mounts(folder: Path) -> list[Mount]:
    """The mounts that the commands need. None if the caller, who should be the job's user, cannot reach them all."""
    python, libraries = _interpreter()
    needed = {_PACKAGE, *map(os.path.dirname, (python, os.fsencode(os.path.realpath(os.__file__)), *libraries))}
    if not all(os.access(path, os.X_OK, effective_ids=True) for path in needed):
        return []
    host = [Mount(path, _HOST + path, True) for path in sorted(needed) if not is_below(path, needed)]
    return [Mount(os.fsencode(folder), COMMANDS_FOLDER, True), *host]


@cache
def _interpreter() -> tuple[bytes, list[bytes]]:
    """The path of this Python, and of the shared libraries that it has loaded, with their loader."""
    libraries = re.findall(rb"(?m) (/.*/(?:lib|ld)[^/\n]*\.so[.\d]*)(?: \(deleted\))?$", read("/proc/self/maps"))
    return os.readlink(b"/proc/self/exe").removesuffix(b" (deleted)"), list(dict.fromkeys(libraries))
