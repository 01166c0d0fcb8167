"""Text helpers for explanations: times in the cluster's time zone, and output that is safe for a terminal."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from xce.util.text import duration, one_line

_WEEK = 7 * 86400


@dataclass(frozen=True)
class Clock:
    """Formats times relative to the present."""

    now: float
    utc_offset: float

    def at(self, moment: float) -> str:
        """`14:30` today, else with as much of the date as it takes."""
        then, today = (time.gmtime(each + self.utc_offset) for each in (moment, self.now))
        day = "" if then[:3] == today[:3] else "%a " if abs(moment - self.now) < _WEEK - 86400 else "%Y-%m-%d "
        return time.strftime(f"{day}%H:%M", then)

    def coming(self, moment: float) -> str:
        return f"in {duration(moment - self.now)} ({self.at(moment)})"


def page(lines: Iterable[str]) -> str:
    """Join lines, without the control characters that users' names and texts may hold."""
    return "".join(f"{one_line(line)}\n" for line in lines)
