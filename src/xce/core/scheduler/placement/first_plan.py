"""The fast path of placement: puts each bucket of a simple request's first plan on the best remaining host.

The result is what the full search would find. What does not depend on the host is worked out once for each request.
"""

from collections.abc import Sequence
from itertools import repeat

from xce.core.scheduler.placement.ranked_hosts import RankedHosts
from xce.core.scheduler.request.compiled import CompiledRequest, CompiledTerm, FastPath, Placement
from xce.core.scheduler.request.filters import Amount
from xce.core.scheduler.resources.ledger import POOLS, Charge, Ledger, ResourceLedgers
from xce.model.job import Allocation, Bucket

_HOSTS_ASKED_IN_TURN = 12  # after so many that lack room, all are checked at once


def fast_path(ledgers: ResourceLedgers, hosts: RankedHosts, compiled: CompiledRequest) -> FastPath:
    """The fast path of a request that has a first plan."""
    varies_by_host = compiled.terms[0].gpus or any(q.account != POOLS or q.hosts is not None for q in compiled.quotas)
    plan = FirstPlan if varies_by_host or len(compiled.first_plan) > 1 else OneHostPlan
    return plan(ledgers, hosts, compiled)


class PlannedBucket:
    """Finds the best host for some of a term's tasks."""

    __slots__ = ("_has_other_checks", "_hosts", "_is_first_host", "_needs", "_term", "tasks")

    def __init__(self, hosts: RankedHosts, term: CompiledTerm, tasks: int, is_first_host: bool) -> None:
        self._hosts, self._term, self.tasks, self._is_first_host = hosts, term, tasks, is_first_host
        amounts = [supply for supply in term.supplies if isinstance(supply, Amount)]
        needs = [(each.account, total) for each in amounts if (total := each.rate.total(tasks, 1, is_first_host))]
        self._needs = tuple(needs)  # what must be free on the host, by account
        self._has_other_checks = bool(term.filters) or len(amounts) < len(term.supplies)

    def best_host(self, ledger: Ledger, filter_ledger: Ledger, taken: Sequence[int] = ()) -> int | None:
        """One of the best hosts that could ever serve usually can now, and then no other is checked."""
        place = 0
        while place < _HOSTS_ASKED_IN_TURN and (host := self._hosts.at(place)) is not None:
            for account, amount in self._needs:
                if ledger.free[account][host] < amount:
                    break
            else:
                if host not in taken and (
                    not self._has_other_checks
                    or self._term.room(ledger, filter_ledger, host, self._is_first_host) >= self.tasks
                ):
                    return host
            place += 1
        able = self._term.hosts_with_room(ledger, filter_ledger, self.tasks, self._is_first_host)
        for host in taken:
            able[host] = False
        return self._hosts.best_of(able)


class FirstPlan:
    """The fast path of any request that has a first plan."""

    __slots__ = ("_buckets", "_ledgers", "_pool_needs", "_quotas", "_term", "_text")

    def __init__(self, ledgers: ResourceLedgers, hosts: RankedHosts, compiled: CompiledRequest) -> None:
        term, plan = compiled.terms[0], compiled.first_plan
        self._ledgers, self._term, self._pool_needs = ledgers, term, _pool_needs(compiled)
        self._quotas, self._text = compiled.quotas, compiled.alternatives[0].text
        self._buckets = [PlannedBucket(hosts, term, tasks, not place) for place, tasks in enumerate(plan)]

    def place(self, ledger: Ledger, filter_ledger: Ledger) -> Placement | None:
        for pool, amount in self._pool_needs:
            if amount > ledger.free[POOLS][pool]:
                return None
        hosts: list[int] = []
        host_tasks = []
        for bucket in self._buckets:
            if (host := bucket.best_host(ledger, filter_ledger, hosts)) is None:
                return None
            hosts.append(host)
            host_tasks.append((host, bucket.tasks))
        placed = self._term.place_on(host_tasks, ledger, self._ledgers.table.names)
        allocation = Allocation(placed.buckets, placed.shared, self._text)
        return Placement.of([placed], allocation, self._ledgers.charges(allocation, self._quotas))


class OneHostPlan(PlannedBucket):
    """The fast path of most requests: one bucket, whose allocation and charges differ only in the host."""

    __slots__ = (
        "_filters",
        "_first",
        "_first_host",
        "_holds",
        "_host_charges",
        "_names",
        "_order",
        "_pool_charges",
        "_pool_needs",
        "_shared",
        "_text",
    )

    def __init__(self, ledgers: ResourceLedgers, hosts: RankedHosts, compiled: CompiledRequest) -> None:
        term, (tasks,), table = compiled.terms[0], compiled.first_plan, ledgers.table
        super().__init__(hosts, term, tasks, is_first_host=True)
        self._names, self._text, self._pool_needs = table.names, compiled.alternatives[0].text, _pool_needs(compiled)
        self._filters, self._order = term.filters, term.ask.sections.order
        self._holds, self._shared = term.holds(tasks, is_first_host=True), term.shared_holds(tasks, 1)
        anywhere = Allocation((Bucket(next(iter(table.ids)), tasks, tasks, self._holds),), self._shared)
        charges = ledgers.charges(anywhere, compiled.quotas)
        self._pool_charges = tuple([charge for charge in charges if charge[0] == POOLS])
        on_host = tuple([(account, amount) for account, _, amount in charges if account != POOLS])
        self._host_charges = self._needs if on_host == self._needs else on_host  # sharing spares the processor's cache
        self._first: Placement | None = None  # later jobs on its host share it
        self._first_host = -1

    def place(self, ledger: Ledger, filter_ledger: Ledger) -> Placement | None:
        for pool, amount in self._pool_needs:
            if amount > ledger.free[POOLS][pool]:
                return None
        host = self.best_host(ledger, filter_ledger)
        if host is None:
            return None
        if host == self._first_host:
            return self._first
        charges: tuple[Charge, ...] = ()
        for account, amount in self._host_charges:
            charges += ((account, host, amount),)
        bucket = Bucket(self._names[host], self.tasks, self.tasks, self._holds)
        checks = tuple(zip(self._filters, repeat(host))) if self._filters else ()
        allocation = Allocation((bucket,), self._shared, self._text)
        placement = Placement(allocation, charges + self._pool_charges, host, self._order, checks)
        if self._first_host < 0:
            self._first, self._first_host = placement, host
        return placement


def _pool_needs(compiled: CompiledRequest) -> tuple[tuple[int, int], ...]:
    """What the first plan needs of each pool."""
    plan = compiled.first_plan
    return tuple([(need.pool, need.rate.total(sum(plan), len(plan))) for need in compiled.terms[0].pools])
