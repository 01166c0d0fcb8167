"""Parses durations and weekly time windows."""

import re
from collections.abc import Iterable, Iterator

from xce.resreq.errors import did_you_mean, quote

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
MAX_DURATION = 100 * 365 * DAY

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("w", "week", "weeks"), WEEK),
    "ms": 0.001,
}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?|\.[0-9]{1,12}"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME = r"[0-9]{1,2}(?::[0-9]{1,2}){0,2}"
_WINDOW = re.compile(rf"(?:([a-z][a-z,-]*) ?)?(?:({_TIME})-({_TIME})(?![0-9:]))?[ ,]?")


def parse_duration(text: str) -> float:
    """The seconds in `90s`, `10m`, `2h`, `7d` or `1h30m`. A bare number is seconds."""
    words = text.strip().lower()
    if re.fullmatch(_NUMBER, words):
        words += "s"
    parts = _PART.findall(words) if len(words) < 100 and not _PART.sub("", words) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(f"{quote(text)} is not a duration; write it like 90s, 10m, 2h, 7d or 1h30m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if seconds > MAX_DURATION:
        raise ValueError(f"{quote(text)} is longer than a hundred years")
    return seconds


def parse_windows(texts: Iterable[str]) -> tuple[tuple[int, int], ...]:
    """Ascending, separate [start, end) spans of seconds since Monday 00:00. A span across that time is split."""
    spans = []
    for text in texts:
        for start, length in _windows(text):
            spans.append((start, min(start + length, WEEK)))
            if start + length > WEEK:
                spans.append((0, start + length - WEEK))
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return tuple(merged)


def _windows(text: str) -> Iterator[tuple[int, int]]:
    """The start and length of each window in one string."""
    rest = re.sub(r" ?([,-]) ?", r"\1", " ".join(text.lower().split()))
    while True:
        match = _WINDOW.match(rest)
        if not match or not any(match.groups()):
            raise ValueError(
                f'{quote(text)} is not a window; write it like "20:00-06:00", "mon-fri 20:00-06:00" or "5:19:00-1:8:30"'
            )
        yield from _window(*match.groups())
        rest = rest[match.end() :]
        if not rest:
            return


def _window(days: str | None, first: str | None, last: str | None) -> list[tuple[int, int]]:
    start, length = 0, DAY
    if first and last:
        weekly = first.count(":") == 2
        if weekly != (last.count(":") == 2) or (weekly and days):
            raise ValueError(f"{first}-{last}: give day numbers at both ends, or name the days in front")
        start, end = _time_of_week(first), _time_of_week(last)
        if start == end:
            raise ValueError(f"{first}-{last} is empty; a whole day is 00:00-24:00")
        length = (end - start) % (WEEK if weekly else DAY) or (WEEK if weekly else DAY)
        if weekly:
            return [(start % WEEK, length)]
    return [((day * DAY + start) % WEEK, length) for day in (_days(days) if days else range(7))]


def _time_of_week(text: str) -> int:
    """`hour`, `hour:minute`, or LSF's `day:hour:minute`, where day 0 is Sunday."""
    fields = [int(field) for field in text.split(":")]
    day, hour, minute = fields if len(fields) == 3 else [1, *fields, 0][:3]
    if day > 7 or minute > 59 or hour * 60 + minute > 24 * 60:
        raise ValueError(f"{text} is not a time; days go from 0 (Sunday) to 6, and hours from 0:00 to 24:00")
    return (day - 1) % 7 * DAY + hour * HOUR + minute * 60


def _days(text: str) -> Iterator[int]:
    for item in text.rstrip(",").split(","):
        first, dash, last = item.partition("-")
        start = _day(first)
        yield from range(start, start + ((_day(last) - start) % 7 if dash else 0) + 1)


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise ValueError(f"{quote(word)} is not a day of the week.{did_you_mean(word, _DAYS)}")
