"""Ledgers: the free resources of the cluster, as accounts of integers.

Slots, memory, licences, limits, GPU ids and hardware threads are all accounts, and what a job holds is a list of
charges against them. Taking, giving back and looking ahead on a copy therefore work in the same way for all of them.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller

import numpy as np

from xce.core.scheduler.resources.hosts import Counts, HostTable, Mask, capacity
from xce.model.job import Allocation, Bucket, Hold
from xce.resreq import amount_at
from xce.resreq.names import Kind, is_rising, scale

# POOLS has an entry (a pool) for each cluster-wide amount; every other account has one for each host.
# In the two BITS accounts an entry is a bit set, so subtracting a job's bits takes those very devices.
SLOTS, POOLS, GPU_BITS, CPU_BITS = range(4)
ALL_BITS = -1
_BITS = (GPU_BITS, CPU_BITS)

Charge = tuple[int, int, int]  # account, entry, amount
Charges = Sequence[Charge]
LedgerKey = tuple[int, int]  # account, entry
# A cap is a licence or a limit, which can be reserved without reserving a host: a pool, or a limit's whole account.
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
    """What is free in every account, now or at some other moment.

    Dense accounts are `array`s: one entry reads at Python's speed, and NumPy sees them all without a copy.
    """

    __slots__ = ("free", "free_slots")

    def __init__(self, free: list[array[int] | Sparse], free_slots: int) -> None:
        self.free = free
        self.free_slots = free_slots  # over all hosts

    def vector(self, account: int) -> Counts:
        """An account's entries as a NumPy array, by host id."""
        entries = self.free[account]
        if isinstance(entries, array):
            return np.frombuffer(entries, np.int64)
        vector = np.full(len(self.free[SLOTS]), entries.default, np.int64)
        vector[list(entries)] = list(entries.values())
        return vector

    def recount_slots(self) -> None:
        """Call after changing the slots through `vector`."""
        self.free_slots = int(np.maximum(self.vector(SLOTS), 0).sum())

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

    def with_ceilings(self, ceilings: Mapping[LedgerKey, int]) -> Ledger:
        """A view in which some entries, of other accounts than the slots', hold no more than a ceiling."""
        view = self.with_accounts(self, {account for account, _ in ceilings})
        for (account, entry), ceiling in ceilings.items():
            view.free[account][entry] = min(view.free[account][entry], ceiling)
        return view

    def with_slots_up_to(self, ceiling: Counts | None) -> Ledger:
        """A view in which no host has more free slots than its ceiling. Without one, the ledger itself."""
        if ceiling is None:
            return self
        view = self.with_accounts(self, [SLOTS])
        slots = view.vector(SLOTS)
        np.minimum(slots, ceiling, out=slots)
        view.recount_slots()
        return view

    def without_slots_on(self, hosts: Counts) -> Ledger:
        """A view in which these hosts have no free slots."""
        view = self.with_accounts(self, [SLOTS])
        slots = view.vector(SLOTS)
        view.free_slots -= int(np.maximum(slots[hosts], 0).sum())
        slots[hosts] = 0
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


class ChargeTotals:
    """A sum of many charges, kept as columns so that a ledger can be given all of it at once."""

    def __init__(self, ledger: Ledger) -> None:
        self._accounts = ledger.free
        self._dense: dict[int, array[int]] = {}  # by account, up to the last entry that was ever charged
        self._sparse: dict[LedgerKey, int] = {}

    def add(self, charges: Iterable[Charge], sign: int = 1) -> None:
        for account, entry, amount in charges:
            if isinstance(self._accounts[account], Sparse):
                if total := self._sparse.pop((account, entry), 0) + sign * amount:
                    self._sparse[account, entry] = total
                continue
            column = self._dense.get(account) or self._dense.setdefault(account, array("q"))
            if entry >= len(column):
                column.extend([0] * (entry + 1 - len(column)))
            column[entry] += sign * amount

    def columns(self) -> Iterator[tuple[int, Counts]]:
        """The totals of each dense account, by entry. They may end before its last entry."""
        for account, column in self._dense.items():
            yield account, np.frombuffer(column, np.int64)[: len(self._accounts[account])]  # hosts may have gone

    def give_to(self, ledger: Ledger) -> None:
        for account, totals in self.columns():
            ledger.vector(account)[: len(totals)] += totals
        ledger.recount_slots()
        ledger.give([(*place, amount) for place, amount in self._sparse.items()])


def _only_counts(account: array[int] | Sparse) -> bool:
    """Whether the account is of reserved load, which is counted down from zero and cannot run out."""
    return isinstance(account, Sparse) and account.default == 0


@dataclass(slots=True, eq=False)
class Quota:
    """One amount of one limit, for one consumer: a pool if it is summed, else an account with an entry per host."""

    limit: str
    consumer: tuple[tuple[str, str], ...]
    resource: str
    allowed: int
    hosts: Mask | None  # where it applies; None: everywhere
    account: int
    pool: int  # the entry, if the account is POOLS

    @property
    def label(self) -> str:
        whose = ", ".join(f"{dimension} {name}" for dimension, name in self.consumer)
        return f"limit {self.limit}" + (f" for {whose}" if whose else "")


class ResourceLedgers:
    """The cluster's three ledgers (idle, drained and live), and the translation of allocations into charges."""

    def __init__(self, table: HostTable) -> None:
        self.table = table
        slots = array("q", [host.slots for host in table.hosts])
        # All that the hosts have.
        self.idle = Ledger([slots, array("q"), array("q", [ALL_BITS]) * table.size, Sparse(ALL_BITS)], sum(slots))
        self.drained = self.idle.copy()  # less what programs outside XCE use
        self.live = self.idle.copy()  # less what jobs hold as well
        self.accounts = {"slots": SLOTS}
        self.pools: dict[str, int] = {}
        self.licence_problems: dict[str, str] = {}  # why nothing of a pool counts as free, by its name
        self.capped = {POOLS}  # the accounts of licences and limits
        for name, kind in table.known.items():
            if kind is Kind.SHARED:
                self.pools[name] = self.open_pool(round((table.config.resources[name].shared or 0) * scale(name)))
            elif kind is Kind.CONSUMABLE and name != "slots":
                self.accounts[name] = self.open_account(array("q", [capacity(host, name) for host in table.hosts]))

    def reset_host(self, host: int) -> None:
        """Follow `HostTable.set_host`: all that the host has is free. No job may be charged to it."""
        size = self.table.size
        dense = {account: name for name, account in self.accounts.items() if isinstance(self.idle.free[account], array)}
        amounts = {account: capacity(self.table.hosts[host], dense[account]) for account in dense if host < size}
        for ledger in (self.idle, self.drained, self.live):
            for account in (*dense, GPU_BITS):
                entries = ledger.free[account]
                assert isinstance(entries, array)
                if len(entries) != size:  # an array cannot change its length while NumPy has a view of it
                    ledger.free[account] = entries = entries[:size] + array("q", [0]) * (size - len(entries))
                if host < size:
                    entries[host] = amounts.get(account, ALL_BITS)
            ledger.recount_slots()
        for entries in self.live.free:
            if isinstance(entries, Sparse):
                entries.pop(host, None)

    def open_account(self, entries: array[int] | Sparse) -> int:
        for ledger in (self.idle, self.drained, self.live):
            ledger.free.append(entries.__copy__())
        return len(self.idle.free) - 1

    def open_pool(self, amount: int) -> int:
        for ledger in (self.idle, self.drained, self.live):
            pools = ledger.free[POOLS]
            assert isinstance(pools, array)
            pools.append(amount)
        return len(pools) - 1

    def account(self, resource: str) -> int | None:
        if resource not in self.accounts and is_rising(resource, self.table.known):
            self.accounts[resource] = self.open_account(Sparse(0))
        return self.accounts.get(resource)

    def charges(
        self, allocation: Allocation, quotas: Sequence[Quota] = (), elapsed: float = 0, *, with_slots: bool = True
    ) -> Charges:
        """What an allocation holds after `elapsed` seconds. Hosts and resources that are gone cost nothing."""
        charges: list[Charge] = []
        ids, accounts = self.table.ids, self.accounts
        for bucket in allocation.buckets:
            host = ids.get(bucket.host)
            if host is None:
                continue
            if with_slots:
                charges.append((SLOTS, host, bucket.slots))
            for hold in bucket.holds:
                if account := accounts.get(hold.resource) or self.account(hold.resource):
                    charges.append((account, host, _held(hold, elapsed) if hold.phases else hold.amount))
            if bucket.gpus:
                devices = enumerate(self.table.hosts[host].gpus)
                charges.append((GPU_BITS, host, sum(1 << bit for bit, gpu in devices if gpu.id in bucket.gpus)))
            if bucket.cpus:
                charges.append((CPU_BITS, host, sum(1 << cpu for cpu in bucket.cpus)))
        for hold in allocation.shared:
            if hold.resource in self.pools:
                charges.append((POOLS, self.pools[hold.resource], _held(hold, elapsed)))
        for quota in quotas:
            if with_slots or quota.resource != "slots":
                charges += self.against(quota, allocation, elapsed)
        return tuple(charges)

    def caps(self, charges: Charges) -> set[Cap]:
        return {cap_of(account, entry) for account, entry, _ in charges if account in self.capped}

    def against(self, quota: Quota, allocation: Allocation, elapsed: float) -> Iterator[Charge]:
        """What an allocation is charged against one quota."""
        used: dict[int, int] = {}
        for bucket in allocation.buckets:
            host = self.table.ids.get(bucket.host)
            if host is not None and bucket.tasks and (quota.hosts is None or quota.hosts[host]):
                entry = quota.pool if quota.account == POOLS else host
                used[entry] = 1 if quota.resource == "jobs" else used.get(entry, 0) + _use(bucket, quota, elapsed)
        for hold in allocation.shared:
            if hold.resource == quota.resource and quota.account == POOLS:
                used[quota.pool] = used.get(quota.pool, 0) + _held(hold, elapsed)
        return ((quota.account, entry, amount) for entry, amount in used.items() if amount)


def _held(hold: Hold, elapsed: float) -> int:
    return amount_at(hold.phases, elapsed) if hold.phases else hold.amount


def _use(bucket: Bucket, quota: Quota, elapsed: float) -> int:
    if quota.resource == "slots":
        return bucket.tasks
    return sum(_held(hold, elapsed) for hold in bucket.holds if hold.resource == quota.resource)
