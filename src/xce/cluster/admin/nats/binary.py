"""Finds the nats-server program, and checks its version."""

import os
import re
import shutil
import subprocess
import sys

from xce.cluster.transport.bus import OLDEST_SERVER
from xce.model.errors import XceError

VARIABLE = "XCE_NATS_SERVER"
ADVISED = (2, 12, 7)  # earlier ones have known authentication flaws
TESTED = "2.15.1"  # .ci/fetch-nats-server reads this line

_HOW = (
    f"Install {'.'.join(map(str, ADVISED))} or later (docs/admin/cluster.md says how), on PATH or named by {VARIABLE}"
)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def find() -> tuple[str, tuple[int, ...]]:
    """The path and the version of a server that XCE can use."""
    named = os.environ.get(VARIABLE)
    folders = [os.path.dirname(sys.executable), *os.get_exec_path(), "/usr/local/bin", "/usr/sbin"]
    path = shutil.which(named or "nats-server", path=os.pathsep.join(folders))
    if path is None:
        raise XceError(f"{f'{named} is not an executable' if named else 'nats-server is not installed'}. {_HOW}")
    try:
        said = subprocess.run([path, "--version"], capture_output=True, timeout=20, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise XceError(f"{path} does not run: {error}. {_HOW}") from None
    version = parse_version(said.decode(errors="replace")) if said.startswith(b"nats-server") else ()
    if version < OLDEST_SERVER:
        found = f"version {dotted(version)}, older than {dotted(OLDEST_SERVER)}" if version else "not nats-server"
        raise XceError(f"{path} is {found}. {_HOW}")
    return os.path.abspath(path), version
