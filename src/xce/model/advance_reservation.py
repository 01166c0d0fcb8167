"""Advance reservations: slots on hosts that are set aside at certain times, for some users or for maintenance."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count, groupby, takewhile
from typing import NamedTuple

from msgspec import Struct

Windows = tuple[tuple[int, int], ...]  # ascending [start, end) in seconds since Monday 00:00, local time

WHOLE_HOST = 0  # in place of a number of slots
MIN_LENGTH = 600  # seconds
MAX_RESERVATIONS, MAX_PER_CREATOR = 1000, 100

_DAY, _WEEK = 86400, 7 * 86400
_EPOCH_WEEKDAY = 3 * _DAY  # 1 January 1970 was a Thursday


class Occurrence(NamedTuple):
    """One period in which an advance reservation is active."""

    begin: float
    end: float


class AdvanceReservation(Struct, frozen=True, omit_defaults=True):
    """An advance reservation. It recurs in `windows` if it has any, and otherwise lasts from `begin` to `end`."""

    id: str
    hosts: dict[str, int]  # the slots on each, or WHOLE_HOST. Some may have left the cluster
    users: tuple[str, ...] = ()  # users and groups; none: it is for maintenance
    begin: float = 0
    end: float = 0
    windows: Windows = ()
    is_open: bool = False  # whether its jobs run on after its end
    description: str = ""
    creator: str = ""  # empty if it comes from the configuration
    disabled: tuple[tuple[float, float], ...] = ()  # no occurrence begins in these periods

    def occurrences(self, after: float, utc_offset: float) -> Iterator[Occurrence]:
        """The occurrences that end later than `after`, in order. A recurring reservation has no last one."""
        if not self.windows:
            if self.end > after:
                yield Occurrence(self.begin, self.end)
            return
        shift = utc_offset + _EPOCH_WEEKDAY
        for monday in count((after + shift) // _WEEK * _WEEK - shift - _WEEK, _WEEK):
            for start, end in joined(self.windows):
                if monday + end > after and not any(first <= monday + start < last for first, last in self.disabled):
                    yield Occurrence(monday + start, monday + end)

    def occurrence(self, after: float, utc_offset: float) -> Occurrence | None:
        """The occurrence that is active at this time, or else the next."""
        return next(self.occurrences(after, utc_offset), None)

    def is_active(self, now: float, utc_offset: float) -> bool:
        occurrence = self.occurrence(now, utc_offset)
        return occurrence is not None and occurrence.begin <= now

    def slots_on(self, host: str, capacity: int) -> int:
        return min(capacity, self.hosts[host] or capacity) if host in self.hosts else 0

    def time_window(self, utc_offset: float, *, year: bool = False) -> str:
        """Its times as LSF prints them: `11/12/6/0-11/12/8/0`, or `5:18:0-5:20:0 *` if it recurs."""
        if self.windows:
            return f"{format_windows(self.windows)} *"
        times = (time.gmtime(each + utc_offset)[0 if year else 1 : 5] for each in (self.begin, self.end))
        return "-".join("/".join(map(str, fields)) for fields in times)


class StoredReservations(Struct, omit_defaults=True):
    """What brsvadd, brsvmod and brsvdel have done. The configuration's reservations are here only once changed."""

    by_id: dict[str, AdvanceReservation] = {}
    overridden: dict[str, bytes] = {}  # each changed or deleted table of the configuration, encoded as it was then
    next_numbers: dict[str, int] = {}  # for ids such as ann#0, by the name before the #


@lru_cache(maxsize=2 * MAX_RESERVATIONS)
def joined(windows: Windows) -> Windows:
    """The windows, with the two halves of one that spans Monday 00:00 as one."""
    if len(windows) > 1 and windows[0][0] == 0 and windows[-1][1] == _WEEK:
        return (*windows[1:-1], (windows[-1][0], _WEEK + windows[0][1]))
    return windows


def format_windows(windows: Windows) -> str:
    """LSF's form: `hour:minute` at both ends if they are alike on all days, and else `day:hour:minute`."""
    spans = joined(windows)
    daily = {(start % _DAY, end - start) for start, end in spans}
    is_daily = len(spans) == 7 * len(daily)

    def moment(seconds: int) -> str:
        day = "" if is_daily else f"{(seconds // _DAY + 1) % 7}:"
        return f"{day}{seconds % _DAY // 3600}:{seconds % 3600 // 60}"

    shown = [(start, start + length) for start, length in sorted(daily)] if is_daily else spans
    return ",".join(f"{moment(start)}-{moment(end)}" for start, end in shown)


def distinct_occurrences(
    reservations: Sequence[AdvanceReservation], after: float, utc_offset: float, span: float = _WEEK
) -> set[tuple[Occurrence, int]]:
    """The occurrences, each with its reservation's index, beyond which the same ones only repeat week by week.

    Those are the ones within `span` of `after`, and within a week of each change to the weekly pattern.
    """
    changes = {moment for each in reservations for moment in (each.begin, each.end, *sum(each.disabled, ()))}
    periods = [(after, after + span), *((moment, moment + _WEEK) for moment in sorted(changes) if moment > after)]
    found: set[tuple[Occurrence, int]] = set()
    for index, reservation in enumerate(reservations):
        covered = after
        for first, last in periods if reservation.windows else [(after, math.inf)]:
            coming = reservation.occurrences(max(first, covered), utc_offset)
            found.update((each, index) for each in takewhile(lambda each: each.begin <= last, coming))  # noqa: B023
            covered = max(covered, last)
    return found


def overlaps(
    reservations: Sequence[AdvanceReservation], after: float, utc_offset: float
) -> Iterator[tuple[float, list[AdvanceReservation]]]:
    """Each set of reservations that are active together when one of them begins, with the first time that they are."""
    found = distinct_occurrences(reservations, after, utc_offset)
    ends: dict[int, float] = {}
    seen: set[frozenset[int]] = set()
    for moment, beginning in groupby(sorted(found), lambda item: max(after, item[0].begin)):
        ends = {index: end for index, end in ends.items() if end > moment}
        ends.update((index, occurrence.end) for occurrence, index in beginning)
        if (active := frozenset(ends)) not in seen:
            seen.add(active)
            yield moment, [reservations[index] for index in sorted(active)]
