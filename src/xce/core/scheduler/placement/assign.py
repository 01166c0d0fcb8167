"""Seats one primary's buckets on hosts: takes its allocator's plans, and finds distinct hosts for each."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count
from operator import index

import numpy as np

from xce.core.scheduler.diagnostics.host_reasons import typical_bucket, why_not
from xce.core.scheduler.diagnostics.trace import Recorder
from xce.core.scheduler.placement.allocators import Pend, Plan
from xce.core.scheduler.placement.candidates import CandidateHosts
from xce.core.scheduler.placement.topology import Units, alike
from xce.core.scheduler.request.compiled import Seats
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.resources.ledger import POOLS, ResourceLedgers

_SURVEY_STEPS = 10  # a pass over all hosts, in steps of the search


class Cancelled(Exception):
    pass


class SearchLimit(Exception):
    pass


class HostAssignment:
    """Yields every way to seat a field, best first. Going beyond the first costs steps, which are limited."""

    __slots__ = ("cancelled", "ledgers", "likeness", "steps", "trace")

    def __init__(self, ledgers: ResourceLedgers, trace: Recorder | None, cancelled: Callable[[], bool] | None) -> None:
        self.ledgers, self.trace, self.cancelled = ledgers, trace, cancelled
        self.steps = ledgers.table.config.search_limit
        # Hosts that this maps to equal values are interchangeable, so one's failure is the other's too.
        self.likeness: Callable[[CandidateHosts, int], Hashable] = lambda field, host: host

    def step(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise SearchLimit
        if self.cancelled and self.cancelled():
            raise Cancelled

    def ways(self, field: CandidateHosts) -> Iterator[Seats]:
        part = field.part
        if part.pools or part.summed:
            field.fit_to_pools()
        if field.max_tasks < field.min_tasks or field.max_hosts < 1:
            return iter(())
        if part.groups is None and part.units is None:
            return self._planned(field, part.has_lead)
        return self._grouped(field)

    def _grouped(self, field: CandidateHosts) -> Iterator[Seats]:
        part, wish = field.part, field.ask.sections.cu
        for scope in [field] if part.groups is None else map(field.within, alike(field, part.groups)):
            if part.units is None or wish is None:
                yield from self._planned(scope, part.has_lead)
            else:
                yield from self._in_units(scope, Units(scope, part.units, wish, self.ledgers.idle))
            self.step(_SURVEY_STEPS)

    def _in_units(self, field: CandidateHosts, units: Units) -> Iterator[Seats]:
        has_room = False
        for shares in units.splits():
            has_room = True
            yield from self._across_units(field, shares)
            self.step(_SURVEY_STEPS * len(shares))
        if has_room and field.part.ties_hosts:
            # The splits go by each unit's own room, so what is left is to try every seating.
            yield from filter(units.allow, self._planned(field.within(units.usable), field.part.has_lead))

    def _across_units(self, field: CandidateHosts, shares: list[CandidateHosts]) -> Iterator[Seats]:
        """Units have no host in common, so each is seated by itself; only the first varies."""
        others: Seats = []
        for share in shares[1:]:
            seats = next(self._planned(share, lead=False), None)
            if seats is None:
                return
            others += seats
        for seats in self._planned(shares[0], field.part.has_lead):
            whole = seats + others
            if _pools_allow(field, [tasks for _, tasks in whole]) and _summed_limits_allow(field, whole):
                yield whole

    def _planned(self, field: CandidateHosts, lead: bool) -> Iterator[Seats]:
        if lead and field.for_lead().best(1) is None:
            self._trace_hopeless(field.for_lead())
            return
        plans, offered = None, False
        while True:
            try:
                assert field.part.allocator
                plans = plans or iter(field.part.allocator.plans(field))
                plan = next(plans, None)
                if plan is None:
                    break
                plan = _checked(plan, field)
            except Pend:
                raise
            except Exception as error:
                raise PluginError(f"allocator {type(field.part.allocator).__name__} failed: {error!r}") from error
            offered = True
            if self.cancelled and self.cancelled():
                raise Cancelled
            if self.trace:
                self.trace.note("plan", describe_plan(plan))
            if len(plan) == 1 and not lead and not self.trace:
                # Most jobs end here. The full search below would offer the same host first.
                if (host := field.best(plan[0])) is None or (field.part.pools and not _pools_allow(field, plan)):
                    self.step()
                    continue
                yield [(host, plan[0])]
                ways = self._seated(field, plan, lead)
                next(ways, None)
                yield from ways
            elif _pools_allow(field, plan):
                yield from self._seated(field, plan, lead)
            self.step(len(plan))
        if not offered:
            self._trace_hopeless(field)

    def _seated(self, field: CandidateHosts, plan: list[int], lead: bool) -> Iterator[Seats]:
        """Large buckets choose first: a host that can take one can take any smaller, so that order never loses."""
        order = sorted(range(len(plan)), key=plan.__getitem__, reverse=True)
        if len(plan) > 1 and (blocked := _first_without_host(field, [plan[place] for place in order])):
            if self.trace:
                size, before = blocked
                self.trace.note("bucket", f"{size} task{'s' * (size > 1)}: {before} such hosts are not enough")
                self._trace_hosts(field, size, {field.nth(size, place) for place in range(before)}, None)
            return
        if not lead:
            for hosts in self._assigned([field] * len(plan), [plan[place] for place in order]):
                by_place = sorted(zip(order, hosts, strict=True))
                yield [(host, plan[place]) for place, host in by_place]
            return
        for size in sorted(set(plan), reverse=True):
            sizes = sorted(plan, reverse=True)
            sizes.insert(0, sizes.pop(sizes.index(size)))
            for hosts in self._assigned([field.for_lead(), *[field] * (len(plan) - 1)], sizes):
                yield list(zip(hosts, sizes, strict=True))

    def _assigned(self, fields: list[CandidateHosts], sizes: list[int]) -> Iterator[list[int]]:
        """Depth first, on a stack of its own: a plan may have thousands of buckets."""
        hosts: list[int] = []
        used: set[int] = set()
        spent = [0] * len(fields[0].part.summed)
        stack = [self._candidates(fields[0], sizes[0], 0, used, spent)]
        while stack:
            found = next(stack[-1], None)
            if found is None:
                stack.pop()
            else:
                place, host = found
                hosts.append(host)
                used.add(host)
                if (depth := len(hosts)) < len(sizes):
                    # Equal buckets take hosts in rank order, or each choice would come up once per permutation.
                    twin = sizes[depth] == sizes[depth - 1] and fields[depth] is fields[depth - 1]
                    stack.append(self._candidates(fields[depth], sizes[depth], place + 1 if twin else 0, used, spent))
                    if self.cancelled and self.cancelled():
                        raise Cancelled
                    continue
                yield hosts
            if hosts:
                used.remove(hosts.pop())
                self.step()

    def _candidates(
        self, field: CandidateHosts, tasks: int, start: int, used: set[int], spent: list[int]
    ) -> Iterator[tuple[int, int]]:
        """One bucket's own forward-only iterator over hosts, with each host's place in the ranking."""
        tried: set[Hashable] = set()
        if self.trace:
            self.trace.note("bucket", f"{tasks} task{'s' * (tasks > 1)}")
        for place in count(start):
            host = field.nth(tasks, place)
            if host is None:
                if self.trace and not tried:
                    self._trace_hosts(field, tasks, used, None)
                return
            if host in used:
                continue
            if tried and self.likeness(field, host) in tried:
                self.step()
                continue
            costs = _costs(field, tasks, host) if field.part.summed else ()
            if costs and any(spent[n] + cost > field.ledger.free[POOLS][pool] for n, pool, cost in costs):
                continue
            if self.trace:
                self._trace_hosts(field, tasks, used, host)
            for number, _, cost in costs:
                spent[number] += cost
            yield place, host
            for number, _, cost in costs:
                spent[number] -= cost
            tried.add(self.likeness(field, host))

    def _trace_hopeless(self, field: CandidateHosts) -> None:
        if self.trace:
            tasks = int(np.min(typical_bucket(field.part)))
            self.trace.note("plan", f"none can fit; the hosts for a bucket of {tasks}:")
            self._trace_hosts(field, tasks, set(), None)

    def _trace_hosts(
        self, field: CandidateHosts, tasks: int, used: set[int] | set[int | None], chosen: int | None
    ) -> None:
        """The hosts that rank above the chosen one, and why each was passed over. The search itself skips them."""
        assert self.trace
        merits, names = field.merits, self.ledgers.table.names
        ahead = np.ones(len(merits), np.bool_) if field.scope is None else field.scope.copy()
        if chosen is not None:
            ahead &= merits > merits[chosen]
            ahead[:chosen] |= (merits[:chosen] == merits[chosen]) & (
                True if field.scope is None else field.scope[:chosen]
            )
        hosts = np.flatnonzero(ahead)
        if not self.trace.has_room:
            self.trace.omit(len(hosts))
            hosts = hosts[:0]
        for done, host in enumerate(hosts[np.argsort(-merits[hosts], kind="stable")].tolist()):
            if not self.trace.has_room:
                self.trace.omit(len(hosts) - done)
                break
            why = why_not(field.part, field.ledger, field.seen, host, tasks, field.lead)
            if host in used:
                why = "already in this plan"
            elif why is None and chosen is not None:
                why = "over a limit with the plan's other hosts" if field.part.summed else "tried before, or its like"
            self.trace.note("host_rejected" if why else "host_passed", f"{names[host]}: {why}" if why else names[host])
        if chosen is not None:
            self.trace.note("host_passed", names[chosen])


def _costs(field: CandidateHosts, tasks: int, host: int) -> list[tuple[int, int, int]]:
    """For each summed limit that a bucket on this host draws on: its number, its pool and the amount."""
    return [
        (number, limit.quota.pool, cost)
        for number, limit in enumerate(field.part.summed)
        if limit.applies(host) and (cost := limit.rate.total(tasks, lead=field.lead))
    ]


def _checked(plan: Plan, field: CandidateHosts) -> list[int]:
    sizes = list(map(index, plan))
    if not sizes or min(sizes) < 1 or not field.min_tasks <= sum(sizes) <= field.max_tasks:
        raise ValueError(f"plan {describe_plan(sizes)} is not {field.min_tasks} to {field.max_tasks} tasks in buckets")
    return sizes


def _first_without_host(field: CandidateHosts, falling: list[int]) -> tuple[int, int] | None:
    """The size of the first bucket that the larger ones leave no host for, and how many hosts could take it."""
    for size, needed in {size: place for place, size in enumerate(falling, 1)}.items():
        if (hosts := field.hosts_with(size)) < needed:
            return size, hosts
    return None


def _pools_allow(field: CandidateHosts, plan: Sequence[int]) -> bool:
    free = field.ledger.free[POOLS]
    return all(need.rate.total(sum(plan), len(plan)) <= free[need.pool] for need in field.part.pools)


def _summed_limits_allow(field: CandidateHosts, seats: Seats) -> bool:
    for limit in field.part.summed:
        inside = [(place, tasks) for place, (host, tasks) in enumerate(seats) if limit.applies(host)]
        if (
            sum(limit.rate.total(n, lead=place == 0) for place, n in inside)
            > field.ledger.free[POOLS][limit.quota.pool]
        ):
            return False
    return True


def describe_plan(plan: Sequence[int]) -> str:
    shown = ", ".join(map(str, plan[:12]))
    return f"[{shown}]" if len(plan) <= 12 else f"[{shown}, ... {len(plan):,} buckets in all]"
