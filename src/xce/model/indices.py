"""Sets of job array indices, stored as ranges so that their cost does not depend on the number of elements."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from operator import itemgetter

from msgspec import Struct

from xce.model.errors import XceError

MAX_ELEMENTS = 1_000_000
MAX_INDEX = 2**31 - 1

_LAST = itemgetter(1)
_ITEM = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18})(?:\s*:\s*([0-9]{1,18}))?)?\s*")


class Indices(Struct, frozen=True, array_like=True, gc=False):
    """A set of array indices, as ascending runs of (first, last, step). `last` is a member, and runs do not overlap."""

    runs: tuple[tuple[int, int, int], ...]

    @classmethod
    def one(cls, index: int) -> Indices:
        return cls(((index, index, 1),))

    @classmethod
    def of(cls, ascending: Iterable[int]) -> Indices:
        runs: list[tuple[int, int, int]] = []
        for index in ascending:
            _append(runs, index)
        return cls(tuple(runs))

    @classmethod
    def parse(cls, text: str) -> Indices:
        """Read `1-100:2,200`."""
        ranges = sorted((_read_item(item) for item in text.split(",")), key=lambda item: item[0])
        size = sum(map(len, ranges))
        if size > MAX_ELEMENTS:
            raise XceError(f"An array may have {MAX_ELEMENTS:,} elements; this one has {size:,}")
        if all(before[-1] < after[0] for before, after in pairwise(ranges)):
            return cls(_runs(ranges))
        members = sorted(chain.from_iterable(ranges))
        for before, after in pairwise(members):
            if before == after:
                raise XceError(f"Array index {before} is given twice")
        return cls.of(members)

    @property
    def first(self) -> int:
        return self.runs[0][0]

    @property
    def last(self) -> int:
        return self.runs[-1][1]

    def ranges(self) -> Iterator[range]:
        return (range(first, last + 1, step) for first, last, step in self.runs)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges())

    def __len__(self) -> int:
        return sum([(last - first) // step + 1 for first, last, step in self.runs])

    def __bool__(self) -> bool:
        return bool(self.runs)

    def __contains__(self, index: int) -> bool:
        place = bisect_left(self.runs, index, key=_LAST)
        if place == len(self.runs):
            return False
        first, _, step = self.runs[place]
        return index >= first and (index - first) % step == 0

    def __str__(self) -> str:
        return ",".join(
            str(first) if first == last else f"{first}-{last}" + (f":{step}" if step > 1 else "")
            for first, last, step in self.runs
        )

    def position(self, index: int) -> int:
        """How many members come before this one."""
        return sum([len(range(first, min(last + 1, index), step)) for first, last, step in self.runs])

    def at(self, position: int) -> int:
        for run in self.ranges():
            if position < len(run):
                return run[position]
            position -= len(run)
        raise IndexError(position)

    def without(self, index: int) -> Indices:
        if index not in self:
            return self
        return Indices(self.cut(index)[0].runs + self.cut(index + 1)[1].runs)

    def followed_by(self, index: int) -> Indices:
        """Add one index, which must be larger than all members."""
        return Indices(self.runs[:-1] + _joined([*Indices(self.runs[-1:]).ranges(), range(index, index + 1)]).runs)

    def cut(self, index: int) -> tuple[Indices, Indices]:
        """The members below `index`, and the rest."""
        place = bisect_left(self.runs, index, key=_LAST)
        if place == len(self.runs):
            return self, Indices(())
        first, last, step = self.runs[place]
        run = range(first, last + 1, step)
        at = bisect_left(run, index)
        return Indices(self.runs[:place] + _runs([run[:at]])), Indices(_runs([run[at:]]) + self.runs[place + 1 :])

    def split(self, chosen: Indices) -> tuple[Indices, Indices]:
        """The members that are in `chosen`, and the rest."""
        if chosen and chosen.first == chosen.last:
            return (chosen, self.without(chosen.first)) if chosen.first in self else (Indices(()), self)
        if self and self.first == self.last:
            return (self, Indices(())) if self.first in chosen else (Indices(()), self)
        if len(chosen.runs) == 1 and chosen.runs[0][2] == 1:  # a plain range, however long, costs a cut of each run
            cuts = [(run, bisect_left(run, chosen.first), bisect_right(run, chosen.last)) for run in self.ranges()]
            rest = [piece for run, start, end in cuts for piece in (run[:start], run[end:])]
            inside = _runs(run[start:end] for run, start, end in cuts)
            return (Indices(inside), Indices(_runs(rest))) if inside else (Indices(()), self)
        taken, left = [], []
        for run in self.ranges():
            done = 0
            for start, end in chosen._stretches_of(run):
                left.append(run[done:start])
                taken.append(run[start:end])
                done = end
            left.append(run[done:])
        return _joined(taken), _joined(left)

    def _stretches_of(self, run: range) -> Iterator[tuple[int, int]]:
        """The start and end of each slice of `run` that consists of members."""
        for place in range(bisect_left(self.runs, run[0], key=_LAST), len(self.runs)):
            first, last, step = self.runs[place]
            if first > run[-1]:
                return
            own, start, end = range(first, last + 1, step), bisect_left(run, first), bisect_right(run, last)
            if start < end and run[start] in own and run.step % step == 0:
                yield start, end
            else:
                common = (index for index in min(own, run[start:end], key=len) if index in own and index in run)
                yield from ((at, at + 1) for at in map(run.index, common))


def _append(runs: list[tuple[int, int, int]], index: int) -> None:
    if runs and (runs[-1][0] == runs[-1][1] or index - runs[-1][1] == runs[-1][2]):
        runs[-1] = (runs[-1][0], index, index - runs[-1][1])
    else:
        runs.append((index, index, 1))


def _joined(ascending: Iterable[range]) -> Indices:
    """Return `Indices.of` of these ranges' members, without iterating over them all."""
    runs: list[tuple[int, int, int]] = []
    for run in ascending:
        for index in run[:3]:  # after three members, the last run has this range's step
            _append(runs, index)
        if len(run) > 3:
            runs[-1] = (runs[-1][0], run[-1], run.step)
    return Indices(tuple(runs))


def _runs(ranges: Iterable[range]) -> tuple[tuple[int, int, int], ...]:
    return tuple((run[0], run[-1], run.step if len(run) > 1 else 1) for run in ranges if run)


def _read_item(item: str) -> range:
    match = _ITEM.fullmatch(item)
    if not match:
        raise XceError(f"Array indices are written as START, START-END or START-END:STEP, not {item[:40]!r}")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if not 1 <= first <= last <= MAX_INDEX or step < 1:
        raise XceError(f"Array indices must rise, from 1 to at most {MAX_INDEX}: {item.strip()}")
    return range(first, last + 1, step)
