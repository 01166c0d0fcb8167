"""Assigns one term's buckets to hosts: takes its allocator's plans, and finds a distinct host for each bucket."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count
from operator import index

import numpy as np

from xce.core.scheduler.diagnostics.host_reasons import typical_bucket, why_not
from xce.core.scheduler.diagnostics.trace import Recorder
from xce.core.scheduler.placement.allocators import Pend, Plan
from xce.core.scheduler.placement.candidates import CandidateHosts
from xce.core.scheduler.placement.topology import ComputeUnits, alike
from xce.core.scheduler.request.compiled import HostTasks
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.resources.ledger import POOLS, ResourceLedgers

_FULL_PASS_STEPS = 10  # a pass over all hosts, in steps of the search


class Cancelled(Exception):
    """The caller has cancelled the search."""


class SearchLimit(Exception):
    """The search has used up the configured `search_limit` of steps."""


class HostAssignment:
    """A backtracking search for hosts. Each assignment after the first costs steps, which are limited."""

    __slots__ = ("cancelled", "equivalence_key", "ledgers", "steps", "trace")

    def __init__(self, ledgers: ResourceLedgers, trace: Recorder | None, cancelled: Callable[[], bool] | None) -> None:
        self.ledgers, self.trace, self.cancelled = ledgers, trace, cancelled
        self.steps = ledgers.table.config.search_limit
        # Hosts that this maps to equal values are interchangeable, so one's failure is the other's too.
        self.equivalence_key: Callable[[CandidateHosts, int], Hashable] = lambda candidates, host: host

    def step(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise SearchLimit
        if self.cancelled and self.cancelled():
            raise Cancelled

    def assignments(self, candidates: CandidateHosts) -> Iterator[HostTasks]:
        """Every way to put a term's tasks on the candidate hosts, best first."""
        term = candidates.term
        if term.pools or term.summed:
            candidates.fit_to_pools()
        if candidates.max_tasks < candidates.min_tasks or candidates.max_hosts < 1:
            return iter(())
        if term.groups is None and term.units is None:
            return self._planned(candidates, term.has_per_job_usage)
        return self._grouped(candidates)

    def _grouped(self, candidates: CandidateHosts) -> Iterator[HostTasks]:
        term, spec = candidates.term, candidates.ask.sections.cu
        for scope in [candidates] if term.groups is None else map(candidates.within, alike(candidates, term.groups)):
            if term.units is None or spec is None:
                yield from self._planned(scope, term.has_per_job_usage)
            else:
                yield from self._in_units(scope, ComputeUnits(scope, term.units, spec, self.ledgers.idle))
            self.step(_FULL_PASS_STEPS)

    def _in_units(self, candidates: CandidateHosts, units: ComputeUnits) -> Iterator[HostTasks]:
        has_room = False
        for shares in units.splits():
            has_room = True
            yield from self._across_units(candidates, shares)
            self.step(_FULL_PASS_STEPS * len(shares))
        if has_room and candidates.term.ties_hosts:
            # The splits go by each unit's own room, so what is left is to try every assignment.
            yield from filter(
                units.allow, self._planned(candidates.within(units.usable), candidates.term.has_per_job_usage)
            )

    def _across_units(self, candidates: CandidateHosts, shares: list[CandidateHosts]) -> Iterator[HostTasks]:
        """Assign each compute unit's share separately, as units have no host in common. Only the first varies."""
        others: HostTasks = []
        for share in shares[1:]:
            host_tasks = next(self._planned(share, is_first_host=False), None)
            if host_tasks is None:
                return
            others += host_tasks
        for host_tasks in self._planned(shares[0], candidates.term.has_per_job_usage):
            whole = host_tasks + others
            if _pools_allow(candidates, [tasks for _, tasks in whole]) and _summed_limits_allow(candidates, whole):
                yield whole

    def _planned(self, candidates: CandidateHosts, is_first_host: bool) -> Iterator[HostTasks]:
        if is_first_host and candidates.for_first_host().best(1) is None:
            self._trace_no_plan(candidates.for_first_host())
            return
        plans, offered = None, False
        while True:
            try:
                assert candidates.term.allocator
                plans = plans or iter(candidates.term.allocator.plans(candidates))
                plan = next(plans, None)
                if plan is None:
                    break
                plan = _checked(plan, candidates)
            except Pend:
                raise
            except Exception as error:
                raise PluginError(f"allocator {type(candidates.term.allocator).__name__} failed: {error!r}") from error
            offered = True
            if self.cancelled and self.cancelled():
                raise Cancelled
            if self.trace:
                self.trace.note("plan", describe_plan(plan))
            if len(plan) == 1 and not is_first_host and not self.trace:
                # Most jobs end here. The full search below would offer the same host first.
                if (host := candidates.best(plan[0])) is None or (
                    candidates.term.pools and not _pools_allow(candidates, plan)
                ):
                    self.step()
                    continue
                yield [(host, plan[0])]
                assignments = self._assign_plan(candidates, plan, is_first_host)
                next(assignments, None)
                yield from assignments
            elif _pools_allow(candidates, plan):
                yield from self._assign_plan(candidates, plan, is_first_host)
            self.step(len(plan))
        if not offered:
            self._trace_no_plan(candidates)

    def _assign_plan(self, candidates: CandidateHosts, plan: list[int], is_first_host: bool) -> Iterator[HostTasks]:
        """The assignments of one plan. Large buckets choose first: a host that fits one fits any smaller one."""
        order = sorted(range(len(plan)), key=plan.__getitem__, reverse=True)
        if len(plan) > 1 and (blocked := _first_without_host(candidates, [plan[place] for place in order])):
            if self.trace:
                size, before = blocked
                self.trace.note("bucket", f"{size} task{'s' * (size > 1)}: {before} such hosts are not enough")
                self._trace_hosts(candidates, size, {candidates.nth(size, place) for place in range(before)}, None)
            return
        if not is_first_host:
            for hosts in self._assigned([candidates] * len(plan), [plan[place] for place in order]):
                by_place = sorted(zip(order, hosts, strict=True))
                yield [(host, plan[place]) for place, host in by_place]
            return
        for size in sorted(set(plan), reverse=True):
            sizes = sorted(plan, reverse=True)
            sizes.insert(0, sizes.pop(sizes.index(size)))
            for hosts in self._assigned([candidates.for_first_host(), *[candidates] * (len(plan) - 1)], sizes):
                yield list(zip(hosts, sizes, strict=True))

    def _assigned(self, all_candidates: list[CandidateHosts], sizes: list[int]) -> Iterator[list[int]]:
        """Hosts for buckets of these sizes, depth first. It does not recurse: a plan may have thousands of buckets."""
        hosts: list[int] = []
        used: set[int] = set()
        spent = [0] * len(all_candidates[0].term.summed)
        stack = [self._candidates(all_candidates[0], sizes[0], 0, used, spent)]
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
                    twin = sizes[depth] == sizes[depth - 1] and all_candidates[depth] is all_candidates[depth - 1]
                    stack.append(
                        self._candidates(all_candidates[depth], sizes[depth], place + 1 if twin else 0, used, spent)
                    )
                    if self.cancelled and self.cancelled():
                        raise Cancelled
                    continue
                yield hosts
            if hosts:
                used.remove(hosts.pop())
                self.step()

    def _candidates(
        self, candidates: CandidateHosts, tasks: int, start: int, used: set[int], spent: list[int]
    ) -> Iterator[tuple[int, int]]:
        """The hosts to try for one bucket, each with its place in the ranking."""
        tried: set[Hashable] = set()
        if self.trace:
            self.trace.note("bucket", f"{tasks} task{'s' * (tasks > 1)}")
        for place in count(start):
            host = candidates.nth(tasks, place)
            if host is None:
                if self.trace and not tried:
                    self._trace_hosts(candidates, tasks, used, None)
                return
            if host in used:
                continue
            if tried and self.equivalence_key(candidates, host) in tried:
                self.step()
                continue
            costs = _costs(candidates, tasks, host) if candidates.term.summed else ()
            if costs and any(spent[n] + cost > candidates.ledger.free[POOLS][pool] for n, pool, cost in costs):
                continue
            if self.trace:
                self._trace_hosts(candidates, tasks, used, host)
            for number, _, cost in costs:
                spent[number] += cost
            yield place, host
            for number, _, cost in costs:
                spent[number] -= cost
            tried.add(self.equivalence_key(candidates, host))

    def _trace_no_plan(self, candidates: CandidateHosts) -> None:
        if self.trace:
            tasks = int(np.min(typical_bucket(candidates.term)))
            self.trace.note("plan", f"none can fit; the hosts for a bucket of {tasks}:")
            self._trace_hosts(candidates, tasks, set(), None)

    def _trace_hosts(
        self, candidates: CandidateHosts, tasks: int, used: set[int] | set[int | None], chosen: int | None
    ) -> None:
        """Trace the hosts that rank above the chosen one, and why each was rejected. The search itself skips them."""
        assert self.trace
        scores, names = candidates.scores, self.ledgers.table.names
        ahead = np.ones(len(scores), np.bool_) if candidates.scope is None else candidates.scope.copy()
        if chosen is not None:
            ahead &= scores > scores[chosen]
            ahead[:chosen] |= (scores[:chosen] == scores[chosen]) & (
                True if candidates.scope is None else candidates.scope[:chosen]
            )
        hosts = np.flatnonzero(ahead & self.ledgers.table.present)
        if not self.trace.has_room:
            self.trace.omit(len(hosts))
            hosts = hosts[:0]
        for done, host in enumerate(hosts[np.argsort(-scores[hosts], kind="stable")].tolist()):
            if not self.trace.has_room:
                self.trace.omit(len(hosts) - done)
                break
            why = why_not(
                candidates.term, candidates.ledger, candidates.filter_ledger, host, tasks, candidates.is_first_host
            )
            if host in used:
                why = "already in this plan"
            elif why is None and chosen is not None:
                why = (
                    "over a limit with the plan's other hosts"
                    if candidates.term.summed
                    else "it or an equivalent host was already tried"
                )
            self.trace.note("host_rejected" if why else "host_passed", f"{names[host]}: {why}" if why else names[host])
        if chosen is not None:
            self.trace.note("host_passed", names[chosen])


def _costs(candidates: CandidateHosts, tasks: int, host: int) -> list[tuple[int, int, int]]:
    """For each summed limit that a bucket on this host draws on: its number, its pool and the amount."""
    return [
        (number, limit.quota.pool, cost)
        for number, limit in enumerate(candidates.term.summed)
        if limit.applies(host) and (cost := limit.rate.total(tasks, is_first_host=candidates.is_first_host))
    ]


def _checked(plan: Plan, candidates: CandidateHosts) -> list[int]:
    sizes = list(map(index, plan))
    if not sizes or min(sizes) < 1 or not candidates.min_tasks <= sum(sizes) <= candidates.max_tasks:
        raise ValueError(
            f"plan {describe_plan(sizes)} is not {candidates.min_tasks} to {candidates.max_tasks} tasks in buckets"
        )
    return sizes


def _first_without_host(candidates: CandidateHosts, falling: list[int]) -> tuple[int, int] | None:
    """The size of the first bucket that the larger ones leave no host for, and how many hosts could take it."""
    for size, needed in {size: place for place, size in enumerate(falling, 1)}.items():
        if (hosts := candidates.hosts_with(size)) < needed:
            return size, hosts
    return None


def _pools_allow(candidates: CandidateHosts, plan: Sequence[int]) -> bool:
    free = candidates.ledger.free[POOLS]
    return all(need.rate.total(sum(plan), len(plan)) <= free[need.pool] for need in candidates.term.pools)


def _summed_limits_allow(candidates: CandidateHosts, host_tasks: HostTasks) -> bool:
    for limit in candidates.term.summed:
        inside = [(place, tasks) for place, (host, tasks) in enumerate(host_tasks) if limit.applies(host)]
        if (
            sum(limit.rate.total(n, is_first_host=place == 0) for place, n in inside)
            > candidates.ledger.free[POOLS][limit.quota.pool]
        ):
            return False
    return True


def describe_plan(plan: Sequence[int]) -> str:
    shown = ", ".join(map(str, plan[:12]))
    return f"[{shown}]" if len(plan) <= 12 else f"[{shown}, ... {len(plan):,} buckets in all]"
