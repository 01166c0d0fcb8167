"""The allocator interface and the built-in allocators.

An allocator is policy only: it says which plans to try, and in what order. A plan is a list of buckets, and a bucket is
a number of tasks for one host.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import neg
from typing import Protocol

from xce.resreq.tree import Primary

Plan = Sequence[int]


@dataclass(frozen=True, slots=True)
class Ask:
    """A simple requirement (a primary) with its range of tasks."""

    sections: Primary
    min_tasks: int
    max_tasks: int


class Offer(Protocol):
    """What an allocator may know of the hosts that pass a primary's `select`."""

    @property
    def ask(self) -> Ask: ...

    @property
    def min_tasks(self) -> int:
        """With `max_tasks`, the range that a plan's sum must lie in. It may be narrower than the one asked for."""

    @property
    def max_tasks(self) -> int: ...

    @property
    def max_hosts(self) -> int: ...

    @property
    def tile(self) -> int | None:
        """The tasks for each host that `span[ptile]` means on these hosts."""

    def has_host_for(self, tasks: int) -> bool: ...

    def hosts_with(self, tasks: int) -> int:
        """How many hosts have room for this many tasks."""

    def capacities(self) -> list[int]:
        """The tasks that each of the roomiest hosts can take, largest first."""


class Allocator(Protocol):
    """A plugin that proposes how to divide a job's tasks among hosts.

    It may also have `accepts(ask) -> bool`. Without that, it takes every request.
    """

    def plans(self, offer: Offer) -> Iterator[Plan]:
        """Yield the sizes of the buckets, one bucket for each host, most preferred plan first."""


class Pend(Exception):
    """Raised by a plugin to leave a job pending. The message is the reason that its owner sees."""


class Serial:
    """The allocator for jobs of one task."""

    def accepts(self, ask: Ask) -> bool:
        return ask.max_tasks == 1

    def plans(self, offer: Offer) -> Iterator[Plan]:
        yield (1,)


class Parallel:
    """The allocator for jobs of several tasks.

    It proposes the most tasks first, then the fewest hosts: [3], [2, 1], [1, 1, 1]. It yields only plans that can fit.
    """

    def accepts(self, ask: Ask) -> bool:
        return ask.max_tasks > 1

    def plans(self, offer: Offer) -> Iterator[Plan]:
        span = offer.ask.sections.span
        kind, size = (span.kind, span.size) if span else ("any", None)
        if kind == "ptile":
            yield from _tiled(offer)
            return
        on_one_host = kind == "hosts" and size == 1
        # The commonest case needs no pass over all hosts.
        whole = (offer.max_tasks,) if (kind == "any" or on_one_host) and offer.has_host_for(offer.max_tasks) else None
        if whole:
            yield whole
        if on_one_host and offer.min_tasks == offer.max_tasks:
            return
        capacities = offer.capacities()[: size if kind == "hosts" else None]
        if kind == "stripe" and size:
            capacities = [min(capacity, size) for capacity in capacities]
        for tasks in range(min(offer.max_tasks, sum(capacities)), offer.min_tasks - 1, -1):
            for plan in _plans_for(tasks, capacities, kind, size or 1):
                if tuple(plan) != whole:
                    yield plan


def _tiled(offer: Offer) -> Iterator[Plan]:
    tile = offer.tile
    assert tile
    full_hosts = min(offer.hosts_with(tile), offer.max_hosts)
    for tasks in range(min(offer.max_tasks, (full_hosts + 1) * tile - 1), offer.min_tasks - 1, -1):
        full, rest = divmod(tasks, tile)
        if not rest:
            yield [tile] * full
        elif min(offer.hosts_with(rest), offer.max_hosts) > full:
            yield [tile] * full + [rest]


def _plans_for(tasks: int, capacities: list[int], kind: str, size: int) -> Iterator[Plan]:
    if kind == "block":
        if tasks % size == 0:
            for blocks in partitions(tasks // size, [capacity // size for capacity in capacities]):
                yield [count * size for count in blocks]
    elif kind == "hosts" and size > 1:
        hosts = min(size, tasks)
        if len(capacities) >= hosts:
            yield _even(tasks, capacities[:hosts])
            for extra in partitions(tasks - hosts, [capacity - 1 for capacity in capacities[:hosts]]):
                yield [1 + count for count in extra] + [1] * (hosts - len(extra))
    else:
        if kind == "stripe":
            yield _even(tasks, capacities[:tasks])
        yield from partitions(tasks, capacities)


def _even(tasks: int, capacities: list[int]) -> Plan:
    """The most even plan that the capacities allow, using all of these hosts."""
    plan: list[int] = []
    for capacity in reversed(capacities):
        plan.append(min(capacity, tasks // (len(capacities) - len(plan))))
        tasks -= plan[-1]
    return sorted(plan, reverse=True)


def partitions(total: int, capacities: Sequence[int]) -> Iterator[list[int]]:
    """Each descending sequence that sums to `total` and lies under the descending `capacities`, largest first."""
    before = [0, *accumulate(capacities)]

    def room(start: int, ceiling: int) -> int:
        level = max(start, bisect_right(capacities, -ceiling, key=neg))
        return (level - start) * ceiling + before[-1] - before[level]

    if total > before[-1]:
        return
    plan: list[int] = []
    left, ceiling = total, total
    while True:
        while left:
            plan.append(min(left, ceiling, capacities[len(plan)]))
            left -= plan[-1]
        yield plan.copy()
        # Lower the last part that can be lowered with the rest still fitting behind it.
        while True:
            if not plan:
                return
            ceiling = plan.pop() - 1
            left += ceiling + 1
            if ceiling and room(len(plan), ceiling) >= left:
                break
