"""The index of a large tier's request classes, in which a session finds the next class that could fit."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable, Sequence
from heapq import heapify, heappop, heappush
from operator import itemgetter, le
from typing import TypeGuard

from xce.core.scheduler.queue.bounds import Needs, Profile, Profiles
from xce.core.scheduler.queue.fairshare import FairShare
from xce.core.scheduler.queue.pickers import FirstCome, JobOrder, Key, KeyedOrder, Smallest
from xce.core.scheduler.queue.predicted import Predicted
from xce.core.scheduler.queue.request_classes import RequestClass

Row = tuple[Key, Needs, RequestClass]

BLOCK_SIZE = 64  # a block is split when it has twice as many rows
_KEY = itemgetter(0)


class SortedRows:
    """The classes of one profile in the picker's order, in blocks that each know their rows' least needs."""

    __slots__ = ("_blocks", "_first_keys", "_least", "count", "group", "profile")

    def __init__(self, group: Hashable, profile: Profile | None) -> None:
        self.group, self.profile, self.count = group, profile, 0
        self._blocks: list[list[Row]] = []
        self._first_keys: list[Key] = []
        self._least: list[Needs | None] = []  # None: to be worked out again

    @property
    def first(self) -> Row:
        return self._blocks[0][0]

    def add(self, row: Row) -> None:
        self.count += 1
        if not self._blocks:
            self._blocks, self._first_keys, self._least = [[row]], [row[0]], [None]
            return
        at = self._block_of(row[0])
        block = self._blocks[at]
        insort(block, row, key=_KEY)
        self._first_keys[at], self._least[at] = block[0][0], None
        if len(block) >= 2 * BLOCK_SIZE:
            self._blocks[at : at + 1] = block[:BLOCK_SIZE], block[BLOCK_SIZE:]
            self._first_keys.insert(at + 1, block[BLOCK_SIZE][0])
            self._least.insert(at + 1, None)

    def remove(self, key: Key) -> None:
        self.count -= 1
        at = self._block_of(key)
        block = self._blocks[at]
        del block[bisect_left(block, key, key=_KEY)]
        if block:
            self._first_keys[at], self._least[at] = block[0][0], None
        else:
            del self._blocks[at], self._first_keys[at], self._least[at]

    def _block_of(self, key: Key) -> int:
        return max(0, bisect_right(self._first_keys, key) - 1)

    def after(self, key: Key) -> Row | None:
        at = self._block_of(key)
        block = self._blocks[at]
        place = bisect_right(block, key, key=_KEY)
        if place < len(block):
            return block[place]
        return self._blocks[at + 1][0] if at + 1 < len(self._blocks) else None

    def first_within(self, key: Key, ceilings: Sequence[Sequence[float]]) -> Row | None:
        """The first row from `key` on whose needs are all within one of the ceilings."""
        start, blocks, leasts = self._block_of(key), self._blocks, self._least
        for at in range(start, len(blocks)):
            least = leasts[at]
            if least is None:
                least = leasts[at] = tuple(map(min, zip(*[row[1] for row in blocks[at]], strict=True)))
            if is_within(least, ceilings):
                block = blocks[at]
                for row in block[bisect_left(block, key, key=_KEY) :] if at == start else block:
                    if is_within(row[1], ceilings):
                        return row
        return None


def is_within(needs: Needs, ceilings: Sequence[Sequence[float]]) -> bool:
    for ceiling in ceilings:  # noqa: SIM110 - a generator would double the time of a search
        if all(map(le, needs, ceiling)):
            return True
    return False


def can_index(picker: JobOrder) -> TypeGuard[KeyedOrder | FairShare]:
    """Whether a picker's order can be indexed. A plugin's cannot, since its keys may change at any time."""
    return isinstance(picker, FirstCome | FairShare | Smallest | Predicted)


class ClassIndex:
    """A tier's classes by group and profile.

    A group is a set of classes that the picker serves in a fixed order: under fair share, one leaf of the share tree.
    The index changes only in `update`, so not while a session reads it.
    """

    def __init__(self, picker: KeyedOrder | FairShare, profiles: Profiles) -> None:
        self.picker, self._profiles = picker, profiles
        self.groups: dict[Hashable, dict[Profile | None, SortedRows]] = {}
        self.rows: dict[RequestClass, tuple[SortedRows, Row]] = {}
        self._in_group = picker.in_turn if isinstance(picker, FairShare) else picker
        self.key = self._in_group.key  # of one of a class's jobs, within its group
        self._key_changes: list[tuple[float, Key]] = []  # a heap: when waiting will change a class's key
        self._by_key: dict[Key, RequestClass] = {}  # of those classes

    def update(self, changed: dict[RequestClass, None], now: float, should_stop: Callable[[], bool]) -> bool:
        """Re-index the classes in `changed`, and empty it. Returns False if stopped early."""
        while self._key_changes and self._key_changes[0][0] <= now:
            if request_class := self._by_key.get(heappop(self._key_changes)[1]):
                changed[request_class] = None
        # A job that moves to another class takes its key along, so all old keys go before any new one comes.
        for request_class in [request_class for request_class in changed if request_class in self.rows]:
            self._remove(request_class)
            if should_stop():
                return False
        while changed:
            request_class = changed.popitem()[0]
            if request_class.entries and request_class.tier:
                self._add(request_class, now)
            if should_stop():
                return False
        return True

    def _remove(self, request_class: RequestClass) -> None:
        rows, row = self.rows.pop(request_class)
        rows.remove(row[0])
        self._by_key.pop(row[0], None)
        if not rows.count:
            del self.groups[rows.group][rows.profile]
            if not self.groups[rows.group]:
                del self.groups[rows.group]

    def _add(self, request_class: RequestClass, now: float) -> None:
        assert request_class.compiled
        if request_class.bounds is None:
            request_class.bounds = self._profiles.of(request_class.request, request_class.compiled)
        profile, needs = request_class.bounds
        group = self.picker.path(request_class.request) if isinstance(self.picker, FairShare) else None
        by_profile = self.groups.setdefault(group, {})
        rows = by_profile.get(profile) or by_profile.setdefault(profile, SortedRows(group, profile))
        key = self.key(request_class, 0, now)
        rows.add(row := (key, needs, request_class))
        self.rows[request_class] = rows, row
        if (changes_at := self._in_group.key_changes_at(request_class, now)) < math.inf:
            self._by_key[key] = request_class
            heappush(self._key_changes, (changes_at, key))
            if len(self._key_changes) > 2 * len(self._by_key) + BLOCK_SIZE:
                self._key_changes = [change for change in set(self._key_changes) if change[1] in self._by_key]
                heapify(self._key_changes)
