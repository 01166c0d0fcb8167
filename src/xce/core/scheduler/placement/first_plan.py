"""The fast path of placement: puts each bucket of a simple request's first plan on the best remaining host."""

from collections.abc import Sequence

from msgspec import Struct

from xce.core.scheduler.placement.ranked_hosts import RankedHosts
from xce.core.scheduler.request.compiled import CompiledRequest, CompiledTerm, Placement
from xce.core.scheduler.request.filters import Amount
from xce.core.scheduler.resources.ledger import POOLS, Ledger, ResourceLedgers
from xce.model.job import Allocation, Bucket

_HOSTS_ASKED_IN_TURN = range(4)  # after so many that lack room, all are checked at once


class _PlannedBucket(Struct, frozen=True, gc=False):
    tasks: int
    is_first_host: bool
    needs: tuple[tuple[int, int], ...]  # the amounts that its host must have free, each after its account


class FirstPlan:
    """Places one request as the full search would, if its first plan fits. What no host changes is worked out once."""

    __slots__ = (
        "_buckets",
        "_can_move",
        "_has_other_checks",
        "_hosts",
        "_known",
        "_ledgers",
        "_pool_needs",
        "_quotas",
        "_term",
        "_text",
    )

    def __init__(self, ledgers: ResourceLedgers, hosts: RankedHosts, compiled: CompiledRequest) -> None:
        term, plan, quotas = compiled.terms[0], compiled.first_plan, compiled.quotas
        self._ledgers, self._hosts, self._term = ledgers, hosts, term
        self._quotas, self._text = quotas, compiled.alternatives[0].text
        self._pool_needs = tuple([(need.pool, need.rate.total(sum(plan), len(plan))) for need in term.pools])
        self._buckets = tuple([_planned(term, tasks, not place) for place, tasks in enumerate(plan)])
        self._has_other_checks = bool(term.filters) or len(self._buckets[0].needs) < len(term.supplies)
        self._can_move = not term.gpus and all(quota.hosts is None for quota in quotas)
        self._known: Placement | None = None  # on one host; later jobs share it, or copy it to another host

    def place(self, ledger: Ledger, filter_ledger: Ledger) -> Placement | None:
        """None if the plan does not fit."""
        for pool, amount in self._pool_needs:
            if amount > ledger.free[POOLS][pool]:
                return None
        if known := self._known:
            host = self._best_host(self._buckets[0], ledger, filter_ledger, ())
            return None if host is None else known if host == known.first_host else self._moved(known, host)
        hosts: list[int] = []
        for bucket in self._buckets:
            if (host := self._best_host(bucket, ledger, filter_ledger, hosts)) is None:
                return None
            hosts.append(host)
        placement = self._placement_on(hosts, ledger)
        if self._can_move and len(hosts) == 1:
            self._known = placement
        return placement

    def _best_host(
        self, bucket: _PlannedBucket, ledger: Ledger, filter_ledger: Ledger, taken: Sequence[int]
    ) -> int | None:
        """One of the best hosts that could ever serve usually can now, and then no other is checked."""
        free = ledger.free
        for place in _HOSTS_ASKED_IN_TURN:
            host = self._hosts.at(place)
            if host is None:
                break
            for account, amount in bucket.needs:
                if free[account][host] < amount:
                    break
            else:
                if host not in taken and (
                    not self._has_other_checks
                    or self._term.room(ledger, filter_ledger, host, bucket.is_first_host) >= bucket.tasks
                ):
                    return host
        return self._search(bucket, ledger, filter_ledger, taken)

    def _search(
        self, bucket: _PlannedBucket, ledger: Ledger, filter_ledger: Ledger, taken: Sequence[int]
    ) -> int | None:
        able = self._term.hosts_with_room(ledger, filter_ledger, bucket.tasks, bucket.is_first_host)
        for host in taken:
            able[host] = False
        return self._hosts.best_of(able)

    def _placement_on(self, hosts: list[int], ledger: Ledger) -> Placement:
        host_tasks = [(host, bucket.tasks) for host, bucket in zip(hosts, self._buckets, strict=True)]
        placed = self._term.place_on(host_tasks, ledger, self._ledgers.table.names)
        allocation = Allocation(placed.buckets, placed.shared, self._text)
        return Placement.of([placed], allocation, self._ledgers.charges(allocation, self._quotas))

    def _moved(self, known: Placement, host: int) -> Placement:
        """A copy of a one-host placement, on another host."""
        before, charges = known.allocation, []
        old = before.buckets[0]
        for account, entry, amount in known.charges:
            charges.append((account, entry if account == POOLS else host, amount))
        bucket = Bucket(self._ledgers.table.names[host], old.tasks, old.slots, old.holds)
        checks = known.checks and [(check, host) for check, _ in known.checks]
        return Placement(Allocation((bucket,), before.shared, self._text), tuple(charges), host, known.order, checks)


def _planned(term: CompiledTerm, tasks: int, is_first_host: bool) -> _PlannedBucket:
    amounts = [supply for supply in term.supplies if isinstance(supply, Amount)]
    needs = [(each.account, total) for each in amounts if (total := each.rate.total(tasks, 1, is_first_host))]
    return _PlannedBucket(tasks, is_first_host, tuple(needs))
