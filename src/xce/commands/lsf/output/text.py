"""LSF's formats for times, sizes, host lists and wrapped lines. Scripts parse them, so they must stay exact."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from math import floor, log10

from xce.model.job import Job

LINE_WIDTH = 79
INDENT = " " * 21
LOAD_THRESHOLDS = """\
           r15s   r1m  r15m   ut      pg    io   ls    it    tmp    swp    mem
 loadSched   -     -     -     -       -     -    -     -     -      -      -
 loadStop    -     -     -     -       -     -    -     -     -      -      -
"""

_UNITS = "KMGTPE"
_WORD = re.compile(r"[^ ]+ ?| ")


def short_time(moment: float) -> str:
    return time.strftime("%b %e %H:%M", time.localtime(moment))


def numeric_time(moment: float) -> str:
    return time.strftime("%m/%d-%H:%M:%S", time.localtime(moment))


def long_time(moment: float, *, year: bool = False) -> str:
    return time.strftime("%a %b %e %H:%M:%S" + " %Y" * year, time.localtime(moment))


def size(amount: float, suffix: str = "", gap: str = "", unit: str = "S", smallest: str = "M") -> str:
    """Format a size as `512M`, `15.4G` or `9 Mbytes`. The unit S scales to fit, but not below `smallest`."""
    decimals = 0 if unit in "KM" else 1
    if unit == "S":
        fitting = "T" if amount >= 2**40 else "G" if amount >= 2**30 else "K" if 0 < amount < 2**20 else "M"
        unit = max(fitting, smallest, key=_UNITS.index)
    value = amount / 1024 ** (_UNITS.index(unit) + 1)
    if unit == smallest and unit not in "KM" and 0 < value < 0.1:
        decimals = 1 - floor(log10(value))  # a site's large unit must not make a small limit read as 0
    digits = f"{value:.{decimals}f}"
    return f"{digits.rstrip('0').removesuffix('.') if decimals else digits}{gap}{unit}{suffix}"


def memory(amount: float) -> str:
    return size(amount, "bytes", " ")


def exec_hosts(job: Job) -> list[str]:
    """`8*h1`, and a bare name for one task."""
    if job.run is None:
        return []
    return [host if tasks == 1 else f"{tasks}*{host}" for host, tasks in job.run.allocation.tasks_by_host().items()]


def tail(name: str, width: int = 10) -> str:
    """Truncate a name at its start and mark that with `*`, as LSF does."""
    return name if len(name) <= width else "*" + name[len(name) + 1 - width :]


def wrapped(
    clauses: Sequence[str], end: str = "", *, cut: bool = True, indent: str = INDENT, mid_word: bool = False
) -> str:
    """Join clauses with commas and wrap them at LSF's width: `mid_word` as LSF does, or else between clauses or words.

    As with LSF, joining the lines without their indent gives the uncut text.
    """
    pieces = [f"{clause}, " for clause in clauses[:-1]] + [clauses[-1] + end]
    if not cut:
        return "".join(pieces) + "\n"
    room = LINE_WIDTH - len(indent)
    if mid_word:
        whole = "".join(pieces)
        rest = (indent + whole[start : start + room] for start in range(LINE_WIDTH, len(whole), room))
        return "\n".join([whole[:LINE_WIDTH], *rest]) + "\n"
    lines = [""]
    for piece in pieces:
        left = LINE_WIDTH - len(lines[-1])
        for part in [piece] if len(piece) <= max(left, room) else _WORD.findall(piece):
            left = LINE_WIDTH - len(lines[-1])
            if left < len(part) <= room:
                lines.append(indent + part)
            else:
                lines[-1] += part[:left]
                lines += [indent + part[start : start + room] for start in range(left, len(part), room)]
    return "\n".join(lines) + "\n"


def table(header: str, layout: str, rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """The header, then each row in `layout`, with `-` for what is None."""
    yield header + "\n"
    for row in rows:
        yield layout.format(*["-" if cell is None else cell for cell in row]).rstrip() + "\n"
