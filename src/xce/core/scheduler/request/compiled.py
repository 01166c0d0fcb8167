"""The compiled form of a request, and the results of placing one.

A `CompiledRequest` has alternatives (joined by `||`), each alternative has terms (`2*{...} + 4*{...}`), and each term
has filters and supplies. Placing it gives a `Placement` or an `Unschedulable`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from xce.core.scheduler.placement.allocators import Allocator, Ask
from xce.core.scheduler.request.filters import Filter, HostLimit, PoolNeed, Supply
from xce.core.scheduler.resources.affinity import Cores
from xce.core.scheduler.resources.gpus import Gpus
from xce.core.scheduler.resources.hosts import Counts, Floats, Mask
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, Cap, Charges, Ledger, LedgerKey, Quota
from xce.model.job import Allocation, Bucket, Hold
from xce.model.reasons import Reason
from xce.model.spec import Request
from xce.resreq.tree import OrderKey, Scope, Usage

HostTasks = list[tuple[int, int]]  # (host, tasks), the job's first host first


@dataclass(slots=True, eq=False)
class CompiledTerm:
    """One simple requirement (a primary) with its number of tasks, and one choice among its rusage options."""

    ask: Ask
    where: str  # "branch 2, term 1", or empty
    allocator: Allocator | None  # None: no allocator accepts it
    fixed: tuple[Filter, ...]  # those whose answer never changes
    allowed: Mask  # the hosts that pass them
    filters: tuple[Filter, ...]
    supplies: tuple[Supply, ...]  # slots first
    find_penalty: Callable[[CompiledTerm], Floats | None]
    pools: tuple[PoolNeed, ...] = ()
    host_usage: tuple[tuple[Usage, Scope], ...] = ()
    shared_usage: tuple[tuple[Usage, Scope], ...] = ()
    gpus: Gpus | None = None
    cores: Cores | None = None
    summed: tuple[HostLimit, ...] = ()  # limits on several hosts together
    has_per_job_usage: bool = False  # whether amounts with scope `job` are charged to the first host
    tiles: Counts | None = None  # for each host, where ptile depends on the host
    groups: Counts | None = None  # hosts of one plan must have equal numbers here
    units: Counts | None = None  # each host's compute unit
    smallest: int = 1  # no plan has a smaller bucket
    fewest_hosts: int = 1  # no plan has fewer buckets
    avoided: Mask | None = None  # hosts that rank below all others
    _holds: dict[tuple[int, bool], tuple[Hold, ...]] = field(default_factory=dict)
    _penalty: tuple[Floats | None] | None = None

    @property
    def penalty(self) -> Floats | None:
        """Scores to add that exclude the hosts too small even when idle, or None if none is. Computed on first use."""
        if self._penalty is None:
            self._penalty = (self.find_penalty(self),)
        return self._penalty[0]

    def room(self, ledger: Ledger, filter_ledger: Ledger, host: int, is_first_host: bool = False) -> int:
        """The tasks that a host can take. Filters read `filter_ledger`; supplies read `ledger`."""
        room = ledger.free[SLOTS][host]
        if room <= 0 or (self.fixed and not self.allowed[host]):
            return 0
        for supply in self.supplies[1:]:
            if (offered := supply.room(ledger, host, is_first_host)) < room:
                room = offered
        for check in self.filters:
            if not check.test(filter_ledger, host):
                return 0
        return room

    def rooms(self, ledger: Ledger, filter_ledger: Ledger, is_first_host: bool = False) -> Counts:
        """`room` for every host at once."""
        passing = self.allowed
        for check in self.filters:
            passing = passing & check.passing(filter_ledger, len(passing))
        rooms: Counts = ledger.vector(SLOTS) * passing
        for supply in self.supplies[1:]:
            np.minimum(rooms, supply.rooms(ledger, is_first_host), out=rooms)
        np.maximum(rooms, 0, out=rooms)
        return rooms

    def hosts_with_room(self, ledger: Ledger, filter_ledger: Ledger, tasks: int, is_first_host: bool) -> Mask:
        """Where `room` is at least `tasks`. Comparing is several times faster than working out `rooms`."""
        able = self.allowed.copy()
        for check in self.filters:
            able &= check.passing(filter_ledger, len(able))
        for supply in self.supplies:
            able &= supply.has_room(ledger, tasks, is_first_host)
        return able

    @property
    def ties_hosts(self) -> bool:
        """Whether what one host can take depends on which others are in the plan."""
        return bool(self.summed or self.has_per_job_usage or any(need.rate.per_host for need in self.pools))

    def least_of(self, need: PoolNeed) -> int:
        return need.rate.total(self.ask.min_tasks, self.fewest_hosts)

    def short_pools(self, ledger: Ledger) -> list[PoolNeed]:
        """The pools that cannot serve even the smallest placement."""
        free = ledger.free[POOLS]
        return [need for need in self.pools if self.least_of(need) > free[need.pool]]

    def holds(self, tasks: int, is_first_host: bool) -> tuple[Hold, ...]:
        """What a bucket reserves on its host. Equal buckets share one value."""
        holds = self._holds.get((tasks, is_first_host))
        if holds is None:
            holds = self._holds[tasks, is_first_host] = _holds(
                self.host_usage, {"task": tasks, "host": 1, "job": int(is_first_host)}
            )
        return holds

    def shared_holds(self, tasks: int, hosts: int) -> tuple[Hold, ...]:
        return _holds(self.shared_usage, {"task": tasks, "host": hosts, "job": 1})

    def place_on(self, host_tasks: HostTasks, ledger: Ledger, names: list[str]) -> TermPlacement:
        """The term's buckets on these hosts, with GPUs and cores chosen from the ledger."""
        buckets, is_first_host = [], True
        for host, tasks in host_tasks:
            bucket = Bucket(names[host], tasks, tasks, self.holds(tasks, is_first_host) if self.host_usage else ())
            if self.gpus:
                bucket = replace(bucket, gpus=self.gpus.choose(ledger, host, tasks, is_first_host))
            if self.cores:
                bucket = replace(bucket, **self.cores.choose(ledger, host, tasks)._asdict())
            buckets.append(bucket)
            is_first_host = False
        shared = self.shared_holds(sum(tasks for _, tasks in host_tasks), len(host_tasks)) if self.shared_usage else ()
        return TermPlacement(self, host_tasks, tuple(buckets), shared)


def _holds(usages: tuple[tuple[Usage, Scope], ...], factors: dict[Scope, int]) -> tuple[Hold, ...]:
    holds = []
    for usage, scope in usages:
        if factor := factors[scope]:
            changes = usage.phases[0].duration is not None
            phases = tuple((phase.amount * factor, phase.duration, phase.decay) for phase in usage.phases)
            holds.append(Hold(usage.resource, usage.amount * factor, phases if changes else ()))
    return tuple(holds)


@dataclass(frozen=True, slots=True, eq=False)
class CompiledAlternative:
    """One whole way to satisfy a request: a branch of the alternative, with one rusage option for each term."""

    terms: tuple[CompiledTerm, ...]
    text: str
    where: str
    delay: float  # how long the job must have been eligible
    groups: Counts | None  # a compound's `same`
    min_tasks: int
    least_needs: Mapping[LedgerKey, int]  # what its terms together take from each pool, at the least


class TermPlacement(Struct, gc=False):
    """One term's share of a placement."""

    term: CompiledTerm
    host_tasks: HostTasks
    buckets: tuple[Bucket, ...]
    shared: tuple[Hold, ...]

    @property
    def tasks(self) -> int:
        return sum([tasks for _, tasks in self.host_tasks])


class Placement(Struct, frozen=True, gc=False):
    """The hosts and resources that were chosen for a job, and their charges."""

    allocation: Allocation
    charges: Charges
    first_host: int
    order: tuple[OrderKey, ...]  # by which the first host was ranked
    checks: Sequence[tuple[Filter, int]]  # the filters whose answers change, each with a host that had to pass it

    @classmethod
    def of(cls, terms: list[TermPlacement], allocation: Allocation, charges: Charges) -> Placement:
        checks = [(check, host) for each in terms for check in each.term.filters for host, _ in each.host_tasks]
        return cls(allocation, charges, terms[0].host_tasks[0][0], terms[0].term.ask.sections.order, tuple(checks))

    def fits(self, ledger: Ledger) -> bool:
        """Whether this placement is valid on a ledger."""
        return ledger.covers(self.charges) and all(check.test(ledger, host) for check, host in self.checks)


class FastPath(Protocol):
    """Places one request without a search, or gives None. See `first_plan`."""

    def place(self, ledger: Ledger, filter_ledger: Ledger) -> Placement | None: ...


@dataclass(slots=True, eq=False)
class Unschedulable:
    """The result of an attempt that found no placement."""

    cause: str  # for the job's times of waiting: a reason code, then perhaps a colon and its subject
    short: int = 0  # tasks for which hosts must gain room before another attempt can succeed
    notes: tuple[Reason, ...] = ()  # what only the attempt knows: a plugin's reason, or that the search was cut off
    # Set by the placer's cache of failures:
    open_alternatives: int = 0
    version: int = -1
    gains_seen: int = 0
    pool_gains_seen: int = 0
    summed_gains_seen: int = 0


@dataclass(slots=True, eq=False, weakref_slot=True)
class CompiledRequest:
    """A request, compiled. All request classes that ask for the same resources share one, and its caches."""

    alternatives: tuple[CompiledAlternative, ...]  # most preferred first, so with delays rising
    terms: tuple[CompiledTerm, ...]  # of all alternatives
    quotas: tuple[Quota, ...]
    exclusive: bool
    min_tasks: int
    text: str
    is_alternative: bool
    uses_pools: bool
    caps: Mapping[Cap, str]  # the licences and limits that it may use, each with its name
    summed_pools: frozenset[int]  # of limits on some hosts together: a gain there is one on each of those hosts
    volatile: bool  # whether any change at all might help it, not only more room on a host or in a pool
    hosts_version: int  # of the host table
    first_plan: tuple[int, ...]  # buckets that are sure to be the answer if the best hosts take them, or none
    fast_path: FastPath | None = None  # places that plan; made on first use
    failure: Unschedulable | None = None  # the latest, on the live ledger
    fits_drained: tuple[int, bool] = (-1, False)  # with the `host_version` at which it was found

    def open_alternatives(self, waited: float) -> int:
        """How many of the alternatives a job may use after it has been eligible this long."""
        if not self.alternatives[-1].delay:
            return len(self.alternatives)
        return sum(alternative.delay <= waited for alternative in self.alternatives)

    def lacks_pools(self, ledger: Ledger, open_alternatives: int) -> bool:
        """Whether cluster-wide amounts rule out every open alternative, whatever the hosts have."""
        free = ledger.free[POOLS]
        for alternative in self.alternatives[:open_alternatives]:
            for (_, pool), amount in alternative.least_needs.items():
                if amount > free[pool]:
                    break
            else:
                return False
        return True

    def gain_on(self, host: int, ledger: Ledger, filter_ledger: Ledger) -> int:
        """An upper bound on the tasks that any one term could put on a host."""
        best = 0
        for term in self.terms:
            room = term.room(ledger, filter_ledger, host)
            if room > best and room >= term.smallest:
                best = room
        return best


def expected_length(request: Request) -> int | None:
    """A job's expected run time in seconds: the lesser of its estimate and its run limit. None if it has neither."""
    if request.run_estimate is None:
        return request.run_limit
    return request.run_estimate if request.run_limit is None else min(request.run_estimate, request.run_limit)
