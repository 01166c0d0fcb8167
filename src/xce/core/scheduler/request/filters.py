"""Filters and supplies: the tests that a host must pass, for one host or for all at once.

A filter accepts or rejects a host, as it was before the attempt. A supply is a resource that tasks use up: it says for
how many tasks a host has room, after what the attempt's earlier terms took.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from xce.core.scheduler.request.select import EVERY_HOST, Evaluate
from xce.core.scheduler.resources.hosts import Counts, Mask
from xce.core.scheduler.resources.ledger import POOLS, Ledger, Quota
from xce.model.reasons import Code
from xce.resreq import format_amount

UNLIMITED = 2**40  # room for more tasks than any job has


@dataclass(frozen=True, slots=True, eq=False)
class Filter:
    """A yes-or-no test of a host."""

    code: Code
    message: str  # the pending reason for a host that fails
    test: Evaluate
    subject: str = ""
    floor: tuple[int, int] | None = None  # the account and amount that must be free, if that is what the test means

    def passing(self, ledger: Ledger, size: int) -> Mask:
        passing: Mask = np.broadcast_to(np.not_equal(self.test(ledger, EVERY_HOST), 0), size)
        return passing


def mask_filter(code: Code, message: str, mask: Mask) -> Filter:
    return Filter(code, message, lambda ledger, at: mask[at])


class Supply(Protocol):
    """A resource that limits how many tasks a host can take.

    Amounts that are charged once for the job go to its first host, for which `is_first_host` is true.
    """

    @property
    def code(self) -> Code: ...

    @property
    def subject(self) -> str: ...

    def room(self, ledger: Ledger, host: int, is_first_host: bool) -> int: ...

    def rooms(self, ledger: Ledger, is_first_host: bool) -> Counts: ...

    def has_room(self, ledger: Ledger, tasks: int, is_first_host: bool) -> Mask:
        """Where `rooms` is at least `tasks`, which is 1 or more."""

    def wanted(self, tasks: int, is_first_host: bool) -> str:
        """What a bucket of this size needs: "64 GB of mem"."""

    def free(self, ledger: Ledger, host: int) -> tuple[int, str]:
        """What a host has left, as a number to compare and as text."""


@dataclass(frozen=True, slots=True)
class Rate:
    """An amount that grows with a job's tasks and hosts."""

    per_task: int = 0
    per_host: int = 0
    once: int = 0

    def total(self, tasks: int, hosts: int = 1, is_first_host: bool = True) -> int:
        return self.per_task * tasks + self.per_host * hosts + (self.once if is_first_host else 0)

    def room(self, free: int, is_first_host: bool) -> int:
        """The tasks that one host can take with this much free."""
        left = free - self.per_host - (self.once if is_first_host else 0)
        if self.per_task:
            return left // self.per_task if left > 0 else 0
        return UNLIMITED if left >= 0 or not (is_first_host or self.per_host) else 0

    def rooms(self, free: Counts, is_first_host: bool) -> Counts:
        fixed = self.per_host + (self.once if is_first_host else 0)
        if not self.per_task:
            return (free >= fixed) * UNLIMITED if fixed else np.full(len(free), UNLIMITED)
        left = free - fixed if fixed else free
        return left // self.per_task if self.per_task > 1 else left

    def has_room(self, free: NDArray[np.integer], tasks: int, is_first_host: bool) -> Mask:
        total = self.total(tasks, 1, is_first_host)
        return free >= total if total else np.ones(len(free), np.bool_)


def quantity(resource: str, amount: int) -> str:
    if resource in ("slots", "jobs"):
        return f"{amount:,} {resource[:-1] if amount == 1 else resource}"
    return f"{format_amount(resource, amount)} of {resource}"


@dataclass(frozen=True, slots=True, eq=False)
class Amount:
    """The `Supply` of slots, or of a host's consumable resource such as memory."""

    code: Code
    subject: str
    account: int
    rate: Rate

    def room(self, ledger: Ledger, host: int, is_first_host: bool) -> int:
        return self.rate.room(ledger.free[self.account][host], is_first_host)

    def rooms(self, ledger: Ledger, is_first_host: bool) -> Counts:
        return self.rate.rooms(ledger.vector(self.account), is_first_host)

    def has_room(self, ledger: Ledger, tasks: int, is_first_host: bool) -> Mask:
        return self.rate.has_room(ledger.vector(self.account), tasks, is_first_host)

    def wanted(self, tasks: int, is_first_host: bool) -> str:
        return quantity(self.subject, self.rate.total(tasks, is_first_host=is_first_host))

    def free(self, ledger: Ledger, host: int) -> tuple[int, str]:
        free = max(0, ledger.free[self.account][host])
        return free, format_amount(self.subject, free)


@dataclass(frozen=True, slots=True, eq=False)
class HostLimit:
    """The `Supply` of room under a limit that is per host, or summed over some of the hosts."""

    quota: Quota
    rate: Rate
    code = Code.HOST_LIMIT

    @property
    def subject(self) -> str:
        return self.quota.limit

    def applies(self, host: int) -> bool:
        return self.quota.hosts is None or bool(self.quota.hosts[host])

    def room(self, ledger: Ledger, host: int, is_first_host: bool) -> int:
        return self.rate.room(self.free(ledger, host)[0], is_first_host) if self.applies(host) else UNLIMITED

    def rooms(self, ledger: Ledger, is_first_host: bool) -> Counts:
        quota = self.quota
        if quota.account == POOLS:
            rooms = np.int64(self.rate.room(ledger.free[POOLS][quota.pool], is_first_host))
            assert quota.hosts is not None
            return np.where(quota.hosts, rooms, UNLIMITED)
        each = self.rate.rooms(ledger.vector(quota.account), is_first_host)
        return each if quota.hosts is None else np.where(quota.hosts, each, UNLIMITED)

    def has_room(self, ledger: Ledger, tasks: int, is_first_host: bool) -> Mask:
        return self.rooms(ledger, is_first_host) >= tasks

    def wanted(self, tasks: int, is_first_host: bool) -> str:
        amount = self.rate.total(tasks, is_first_host=is_first_host)
        return f"{quantity(self.quota.resource, amount)} within {self.quota.label}"

    def free(self, ledger: Ledger, host: int) -> tuple[int, str]:
        quota = self.quota
        free = max(0, ledger.free[quota.account][quota.pool if quota.account == POOLS else host])
        return free, f"{format_amount(quota.resource, free)} of {format_amount(quota.resource, quota.allowed)}"


@dataclass(frozen=True, slots=True, eq=False)
class PoolNeed:
    """A term's need for a shared resource, or for room under a limit that is summed over the whole cluster."""

    pool: int
    resource: str
    rate: Rate
    quota: Quota | None = None
