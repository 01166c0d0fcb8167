"""Parses the numbers, durations and dates in logs. A bad value raises a ValueError that says how to write it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from xce.config import parse_duration
from xce.resreq.errors import quote
from xce.sim.workload import Workload

MAX_SECONDS = 10**11  # the year 5138
MAX_BYTES = 2**62

_BAD_LINES_NAMED = 3

_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[0-9]{1,3}(?:[ '’_\u00a0\u202f][0-9]{3})+(?:[.,][0-9]+)?")  # noqa: RUF001
_WITH_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
_CLOCK = re.compile(r"(?:([0-9]{1,5})(?:-| days?,? ))?([0-9]{1,6}):([0-9]{1,2})(?::([0-9]{1,2}))?(\.[0-9]+)?")
_SLASHED = re.compile(r"(?<![0-9/.:-])([0-9]{1,2})[/-]([0-9]{1,2})[/-](?:[0-9]{4}|[0-9]{2})(?![0-9:])")
_DAY_NUMBERS = range(32874, 73051)  # the years 1990 to 2099
_DAYS = ("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_MORE_DAYS = ("%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y", "%a %d %b %Y", "%a %b %d %Y", "%A %B %d %Y", "%A %d %B %Y")
_TIMES = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S.%f", " %H:%M:%S %z", " %H:%M:%S%z", "")


class BadLine(Exception):
    """A line of a log that cannot be read. `line` is 0 for an error about the whole file."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def skip_or_raise(workload: Workload, error: BadLine, lines: int = 1) -> None:
    """Raise the error or, with --skip-bad-lines, count its `lines` as skipped."""
    if not workload.skips_bad_lines:
        raise BadLine(error.line, f"{error} (--skip-bad-lines skips such lines)") from None
    if workload.bad_lines < _BAD_LINES_NAMED:
        workload.notes.append(f"Skipped line {error.line}: {error}")
    workload.bad_lines += lines


def number(text: str) -> float:
    if not _NUMBER.fullmatch(text):
        if _GROUPED.fullmatch(text):
            text = re.sub(r"[^0-9.,]", "", text).replace(",", ".")
        elif _WITH_COMMA.fullmatch(text) and text[-4:-3] != ",":
            text = text.replace(",", ".")
        elif re.fullmatch(r"[0-9.,]+", text):
            raise ValueError(f"{quote(text)} can be read in two ways; write it without a thousands separator")
        else:
            raise ValueError(f"{quote(text)} is not a number")
    if abs(value := float(text)) > MAX_SECONDS:
        raise ValueError(f"{quote(text)} is too large")
    return value


def whole(text: str) -> int:
    value = number(text)
    if value != int(value):
        raise ValueError(f"{quote(text)} is not a whole number")
    return int(value)


def seconds(text: str, *, slurm: bool) -> float:
    """A number of seconds, `[days-]hours:minutes:seconds` or `1h30m`."""
    match = _CLOCK.fullmatch(text)
    if not match:
        return parse_duration(text) if text[-1:].isalpha() else number(text)
    days, first, second, third, fraction = match.groups()
    if third is None and not days:
        if not slurm:
            raise ValueError(f"{quote(text)} can be hours or minutes; write it as H:MM:SS, or in seconds")
        first, second, third = "0", first, second
    return int(days or 0) * 86400 + int(first) * 3600 + int(second) * 60 + int(third or 0) + float(fraction or 0)


class TimestampParser:
    """Parses one file's timestamps. A date without a zone is UTC, so results do not depend on the local zone."""

    def __init__(self, sample: Iterable[str]) -> None:
        self.dated: bool | None = None
        self.utc_offset: float | None = None
        self._all_like_days, self._any_fine = True, False
        pairs = [(int(first), int(second)) for line in sample for first, second in _SLASHED.findall(line)]
        day_first, month_first = (any(12 < pair[place] < 32 for pair in pairs) for place in (0, 1))
        orders = [] if day_first == month_first else ["%d/%m/" if day_first else "%m/%d/"]
        slashed = [order.replace("/", mark) + year for order in orders for mark in "/-" for year in ("%Y", "%y")]
        self._order_is_known = bool(orders)
        self._layouts = [day + time for day in (*slashed, *_DAYS, *_MORE_DAYS) for time in _TIMES]
        self._layouts.append("%a %b %d %H:%M:%S %Y")

    @property
    def has_day_numbers(self) -> bool:
        """Whether the times so far seem to be dates that a spreadsheet has turned into 45364.3333."""
        return self._all_like_days and self._any_fine

    def read(self, text: str) -> float:
        dated = not (_NUMBER.fullmatch(text) or _GROUPED.fullmatch(text) or _WITH_COMMA.fullmatch(text))
        value = self._date(text) if dated else number(text)
        if not dated and self._all_like_days:
            self._all_like_days = int(value) in _DAY_NUMBERS
            self._any_fine |= len(text.partition("." if "." in text else ",")[2]) > 3
        if self.dated is None:
            self.dated = dated
        elif dated != self.dated and value >= 0:
            raise ValueError(f"{quote(text)} is not a {'date' if self.dated else 'number'}, as the times before it are")
        return value

    def _date(self, text: str) -> float:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            moment = self._other_spelling(text)
        offset = moment.utcoffset()
        if self.utc_offset is None:
            self.utc_offset = offset.total_seconds() if offset else 0
        if offset is None:
            return moment.replace(tzinfo=UTC).timestamp() - self.utc_offset
        return moment.timestamp()

    def _other_spelling(self, text: str) -> datetime:
        plain = " ".join(re.sub(r"(?<=\d)T(?=\d)|(?<=\d)(?:st|nd|rd|th)\b|,| at ", " ", text[:80]).split())
        plain = re.sub(r" ?(?:UTC|GMT|Z)$", "+0000", plain)
        for place, layout in enumerate(self._layouts):
            with suppress(ValueError):
                moment = datetime.strptime(plain, layout)
                self._layouts.insert(0, self._layouts.pop(place))  # the next date is likely spelled the same
                return moment
        if _SLASHED.match(plain) and not self._order_is_known:
            raise ValueError(f"{quote(text)} can have the day or the month first; write dates like 2024-03-01 14:30:00")
        raise ValueError(f"{quote(text)} is not a time; write it like 2024-03-01 14:30:00, or in seconds")
