"""Numbers, times and columns as people read them."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from xce.lsf.text import one_line

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_WEEK = 7 * 86400


def duration(seconds: float) -> str:
    """The two largest units: `1 h 20 min`."""
    if seconds < 10:
        return f"{round(max(0, seconds), 1):g} s"
    whole = round(seconds)
    place = next(place for place, (_, size) in enumerate(_UNITS) if whole >= size)
    parts = []
    for name, size in _UNITS[place : place + 2]:
        count, whole = divmod(whole, size)
        parts += [f"{count:,} {name}"] if count else []
    return " ".join(parts)


@dataclass(frozen=True)
class Clock:
    now: float
    utc_offset: float

    def at(self, moment: float) -> str:
        """`14:30` today, else with as much of the date as it takes."""
        then, today = (time.gmtime(each + self.utc_offset) for each in (moment, self.now))
        day = "" if then[:3] == today[:3] else "%a " if abs(moment - self.now) < _WEEK - 86400 else "%Y-%m-%d "
        return time.strftime(f"{day}%H:%M", then)

    def coming(self, moment: float) -> str:
        return f"in {duration(moment - self.now)} ({self.at(moment)})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def columns(rows: Sequence[Sequence[str]], right: Iterable[int] = (), indent: str = "  ") -> Iterator[str]:
    """Rows in aligned columns, of which those numbered in `right` are flush right. An empty column takes no room."""
    widths, flush_right = [max(map(len, column)) for column in zip(*rows, strict=True)], set(right)
    for row in rows:
        cells = [
            cell.rjust(width) if place in flush_right else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        ]
        yield (indent + "  ".join(cells)).rstrip()


def page(lines: Iterable[str]) -> str:
    """Names come from users, and must neither add a line nor steer the terminal."""
    return "".join(f"{one_line(line)}\n" for line in lines)
