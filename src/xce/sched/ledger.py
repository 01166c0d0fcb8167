"""What is free, as accounts of integers.

Slots, memory, licences, limits, GPU ids and hardware threads are all accounts, and whatever a job holds is a list of
charges against them. Taking, giving back, and looking ahead on a copy therefore work the same way for all of them.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping, Sequence
from operator import methodcaller

import numpy as np

from xce.sched.hosts import Counts

# POOLS has an entry for each cluster-wide amount; every other account has one for each host.
# In the two BITS accounts an entry is a bit set, so subtracting a job's bits takes those very devices.
SLOTS, POOLS, GPU_BITS, CPU_BITS = range(4)
ALL_BITS = -1
_BITS = (GPU_BITS, CPU_BITS)

Charge = tuple[int, int, int]  # account, entry, amount
Charges = Sequence[Charge]
Place = tuple[int, int]  # account, entry
# A licence or a limit, which can be kept for a job without keeping a host: a pool, or the whole of a limit's account.
Cap = tuple[int, int]
EVERY_ENTRY = -1

_COPY = methodcaller("__copy__")


def cap_of(account: int, entry: int) -> Cap:
    return (account, entry if account == POOLS else EVERY_ENTRY)


class Sparse(dict[int, int]):
    """An account whose entries nearly all keep their first value."""

    __slots__ = ("default",)

    def __init__(self, default: int, entries: Mapping[int, int] | None = None) -> None:
        if entries:
            self.update(entries)
        self.default = default

    def __missing__(self, entry: int) -> int:
        return self.default

    def __copy__(self) -> Sparse:
        return Sparse(self.default, self)


class Ledger:
    """Dense accounts are `array`s: one entry reads at Python's speed, and NumPy sees them all without a copy."""

    __slots__ = ("free", "free_slots")

    def __init__(self, free: list[array[int] | Sparse], free_slots: int) -> None:
        self.free = free
        self.free_slots = free_slots  # over all hosts

    def vector(self, account: int) -> Counts:
        entries = self.free[account]
        if isinstance(entries, array):
            return np.frombuffer(entries, np.int64)
        vector = np.full(len(self.free[SLOTS]), entries.default, np.int64)
        vector[list(entries)] = list(entries.values())
        return vector

    def take(self, charges: Iterable[Charge]) -> None:
        for account, entry, amount in charges:
            entries = self.free[account]
            entries[entry] = left = entries[entry] - amount
            if account == SLOTS:  # a host that has shrunk may be overdrawn, and counts as having none
                self.free_slots -= amount if left >= 0 else max(0, left + amount)

    def give(self, charges: Iterable[Charge]) -> None:
        for account, entry, amount in charges:
            entries = self.free[account]
            entries[entry] = free = entries[entry] + amount
            if account == SLOTS:
                self.free_slots += amount if free >= amount else max(0, free)

    def covers(self, charges: Iterable[Charge]) -> bool:
        """Whether these charges could be taken together."""
        totals: dict[tuple[int, int], int] = {}
        for account, entry, amount in charges:
            place, entries = (account, entry), self.free[account]
            totals[place] = total = totals.get(place, 0) + amount
            if account in _BITS:
                if entries[entry] & total != total:
                    return False
            elif entries[entry] < total and not _only_counts(entries):
                return False
        return True

    def copy(self) -> Ledger:
        return Ledger([*map(_COPY, self.free)], self.free_slots)

    def with_accounts(self, other: Ledger, accounts: Iterable[int]) -> Ledger:
        """A view with its own copies of these accounts of `other`. It shares the rest, so only read those."""
        view = Ledger(self.free.copy(), self.free_slots)
        for account in accounts:
            view.free[account] = other.free[account].__copy__()
        return view

    def with_ceilings(self, ceilings: Mapping[Place, int]) -> Ledger:
        """A view in which some entries, of other accounts than the slots', hold no more than a ceiling."""
        view = self.with_accounts(self, {account for account, _ in ceilings})
        for (account, entry), ceiling in ceilings.items():
            view.free[account][entry] = min(view.free[account][entry], ceiling)
        return view

    def lower_to(self, other: Ledger, charges: Iterable[Charge]) -> None:
        """In the entries that `charges` names, keep only what is free in `other` too."""
        for account, entry, _ in charges:
            mine, theirs = self.free[account][entry], other.free[account][entry]
            if account in _BITS:
                self.free[account][entry] = mine & theirs
            elif theirs < mine:
                self.free[account][entry] = theirs
                if account == SLOTS and mine > 0:
                    self.free_slots -= mine - theirs if theirs > 0 else mine


def _only_counts(account: array[int] | Sparse) -> bool:
    """Reserved load is counted down from zero, and cannot run out."""
    return isinstance(account, Sparse) and account.default == 0
