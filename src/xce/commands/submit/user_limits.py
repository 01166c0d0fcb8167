"""bsub -ul: the submitting shell's soft resource limits, which the client inherits and reads from /proc."""

from collections.abc import Generator
from typing import Any

from xce.commands.effects import Effect, Read
from xce.model.errors import XceError

_PATH = "/proc/self/limits"
_NAMES = {
    b"Max address space": "AS",
    b"Max core file size": "CORE",
    b"Max cpu time": "CPU",
    b"Max data size": "DATA",
    b"Max file size": "FSIZE",
    b"Max locked memory": "MEMLOCK",
    b"Max open files": "NOFILE",
    b"Max processes": "NPROC",
    b"Max resident set": "RSS",
    b"Max stack size": "STACK",
}


def read_user_limits() -> Generator[Effect, Any, tuple[tuple[str, int], ...]]:
    """Have the client read its soft limits, for `Program.user_limits`."""
    table = yield Read(_PATH, 2**13)
    if isinstance(table, str):
        raise XceError(f"-ul: Cannot read {_PATH}: {table}")
    limits = {}
    for row in table.splitlines():
        title, _, rest = row.partition(b"  ")
        soft = rest.lstrip().partition(b" ")[0]
        if title in _NAMES:
            limits[_NAMES[title]] = int(soft) if soft.isdigit() and len(soft) < 19 else -1
    return tuple(limits.items())
