"""The runner: one attempt to place a request, through its alternatives and the terms of its compounds.

An attempt never writes to the ledger that it is given. A compound's earlier terms are charged to a copy, so an attempt
that fails, is cancelled or raises changes nothing, and one that succeeds is committed whole by its caller.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
from msgspec.structs import replace

from xce.core.scheduler.diagnostics.trace import Recorder
from xce.core.scheduler.placement.allocators import Pend
from xce.core.scheduler.placement.assign import HostAssignment, SearchLimit
from xce.core.scheduler.placement.candidates import CandidateHosts
from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.placement.topology import alike
from xce.core.scheduler.request.compiled import (
    CompiledAlternative,
    CompiledRequest,
    CompiledTerm,
    HostTasks,
    Placement,
    TermPlacement,
    Unschedulable,
)
from xce.core.scheduler.request.filters import Amount, Rate, quantity
from xce.core.scheduler.resources.gpus import Gpus
from xce.core.scheduler.resources.hosts import Mask
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, Ledger, ResourceLedgers
from xce.model.job import Allocation, Bucket
from xce.model.reasons import Code, Reason

NO_REASON_GIVEN = "a plugin left the job pending and gave no reason"
_CONTESTED = 4e9  # more than any two scores differ by
_OUTSIDE_ANY_TRACE = nullcontext()


class Attempt:
    """One search for a placement.

    Supplies read `ledger`, and filters read `filter_ledger`. The two differ where amounts are reserved.
    """

    __slots__ = ("_assignment", "_compiled", "_filter_ledger", "_ledger", "_ledgers", "_ranking", "_trace")

    def __init__(
        self,
        ledgers: ResourceLedgers,
        ranking: Ranking,
        compiled: CompiledRequest,
        ledger: Ledger,
        filter_ledger: Ledger,
        trace: Recorder | None = None,
        cancelled: Callable[[], bool] | None = None,
    ) -> None:
        self._ledgers, self._ranking, self._compiled, self._trace = ledgers, ranking, compiled, trace
        self._ledger, self._filter_ledger = ledger, filter_ledger
        self._assignment = HostAssignment(ledgers, trace, cancelled)

    def run(self, open_alternatives: int) -> Placement | Unschedulable:
        """Try the open alternatives in order, and return the first placement. May raise PluginError or Cancelled."""
        if not self._ledgers.table.size:
            return Unschedulable(Code.SLOTS)
        compiled, notes = self._compiled, []
        alternatives = compiled.alternatives[:open_alternatives]
        for number, alternative in enumerate(alternatives, 1):
            try:
                term_placements = self._traced(alternative, number) if self._trace else self._most_tasks(alternative)
            except SearchLimit:
                limit = self._ledgers.table.config.search_limit
                text = f"the search for a placement was cut off after {limit:,} steps; one may exist"
                notes.append(Reason(Code.SEARCH_LIMIT, text, where=alternative.where))
                self._assignment.steps = limit
            except Pend as pend:
                notes.append(Reason(Code.PLUGIN, str(pend) or NO_REASON_GIVEN, where=alternative.where))
            else:
                if term_placements:
                    allocation = self._allocation(alternative, term_placements)
                    return Placement.of(term_placements, allocation, self._ledgers.charges(allocation, compiled.quotas))
        shortfalls = [
            max((self._shortfall(term) for term in alternative.terms), key=lambda s: s[0])
            for alternative in alternatives
        ]
        cause = notes[0].code if notes else shortfalls[0][1]
        return Unschedulable(cause, min(short for short, _ in shortfalls), tuple(notes))

    def fits_alone(self, term: CompiledTerm) -> bool:
        try:
            return next(self._assignments(self.candidates(term)), None) is not None
        except (SearchLimit, Pend):
            return False

    def candidates(
        self, term: CompiledTerm, ledger: Ledger | None = None, at_least: int = 0, scope: Mask | None = None
    ) -> CandidateHosts:
        ask, scores = term.ask, self._ranking.scores(term.ask.sections.order, term.avoided)
        least = at_least if at_least > ask.min_tasks else ask.min_tasks
        return CandidateHosts(term, ledger or self._ledger, self._filter_ledger, scores, least, ask.max_tasks, scope)

    def _traced(self, alternative: CompiledAlternative, number: int) -> list[TermPlacement] | None:
        assert self._trace
        total = len(self._compiled.alternatives)
        label = f"alternative {number} of {total}" * (total > 1 or self._compiled.is_alternative)
        compound = "compound" * (len(alternative.terms) > 1)
        with self._inside(label, alternative.text), self._inside(compound, f"{len(alternative.terms)} terms"):
            return self._most_tasks(alternative)

    def _inside(self, name: str, text: str) -> AbstractContextManager[None]:
        return self._trace.inside(name, text) if self._trace and name else _OUTSIDE_ANY_TRACE

    def _most_tasks(self, alternative: CompiledAlternative) -> list[TermPlacement] | None:
        """Place one alternative, with as many tasks as fit."""
        last = alternative.terms[-1]
        if len(alternative.terms) == 1 and alternative.groups is None:
            if last.ties_hosts:
                self._assignment.equivalence_key = partial(self._equivalence_key, alternative)
            search = partial(self._descend, alternative.terms, self._ledger, None)
            plans_fall = last.groups is None and not (last.units is not None and last.ties_hosts)
        else:
            self._assignment.equivalence_key = partial(self._equivalence_key, alternative)
            search, plans_fall = partial(self._compound, alternative), False
        best = search(0)
        # Plans come with the most tasks first, but another group of hosts or another first term may allow more.
        while best and not plans_fall and best[-1].tasks < last.ask.max_tasks:
            try:
                self._assignment.step()
                better = search(best[-1].tasks + 1)
            except SearchLimit:
                break
            if better is None:
                break
            best = better
        return best

    def _compound(self, alternative: CompiledAlternative, at_least: int) -> list[TermPlacement] | None:
        terms = alternative.terms
        for scope in self._scopes(alternative):
            found = self._descend(terms, self._ledger.copy(), scope, at_least, greedy=True)
            if found:
                return found
            # An early term may have taken what a later one needs, so place the most constrained first.
            all_candidates = [self.candidates(term, None, at_least * (term is terms[-1]), scope) for term in terms]
            all_candidates.sort(
                key=lambda candidates: (
                    candidates.ask.min_tasks < candidates.ask.max_tasks,
                    candidates.rooms.sum() / candidates.min_tasks,
                )
            )
            if self._may_fit_together(all_candidates):
                found = self._descend(
                    [candidates.term for candidates in all_candidates], self._ledger.copy(), scope, at_least
                )
                if found:
                    return sorted(found, key=lambda placed: terms.index(placed.term))
            self._assignment.step(10 * len(terms))
        return None

    def _scopes(self, alternative: CompiledAlternative) -> Iterator[Mask | None]:
        if alternative.groups is None:
            yield None
        else:
            yield from alike(self.candidates(alternative.terms[0]), alternative.groups)

    def _may_fit_together(self, all_candidates: list[CandidateHosts]) -> bool:
        """Quick necessary conditions, which spare the full search most cases that cannot fit."""
        slots, usable, tasks = self._ledger.vector(SLOTS), np.zeros(self._ledgers.table.size, np.bool_), 0
        wanted: dict[int, int] = {}
        for candidates in all_candidates:
            usable |= candidates.rooms > 0
            tasks += candidates.min_tasks
            if slots[usable].sum() < tasks:
                return False
            for need in candidates.term.pools:
                wanted[need.pool] = wanted.get(need.pool, 0) + need.rate.total(candidates.min_tasks)
        if any(amount > self._ledger.free[POOLS][pool] for pool, amount in wanted.items()):
            return False
        if not _host_amounts_suffice(all_candidates, self._ledgers.accounts):
            return False
        trace, self._assignment.trace = self._assignment.trace, None
        try:
            return all(next(self._assignments(candidates), None) for candidates in all_candidates)
        finally:
            self._assignment.trace = trace

    def _descend(
        self, terms: Sequence[CompiledTerm], ledger: Ledger, scope: Mask | None, at_least: int, greedy: bool = False
    ) -> list[TermPlacement] | None:
        """Place the first term, then the others on what it leaves. Unless greedy, try every assignment of the first."""
        term, rest = terms[0], terms[1:]
        is_elastic = term.ask.min_tasks < term.ask.max_tasks
        candidates = self.candidates(term, ledger, at_least if is_elastic else 0, scope)
        if rest and not greedy:
            wanted_later = np.logical_or.reduce([later.rooms(ledger, self._filter_ledger) > 0 for later in rest])
            candidates.scores = candidates.scores - _CONTESTED * wanted_later
        assignments = self._assignments(candidates)
        while host_tasks := self._next_traced(assignments, candidates) if self._trace else next(assignments, None):
            placed = term.place_on(host_tasks, ledger, self._ledgers.table.names)
            if not rest:
                return [placed]
            quotas = [quota for quota in self._compiled.quotas if quota.resource != "jobs"]
            charges = self._ledgers.charges(Allocation(placed.buckets, placed.shared), quotas)
            ledger.take(charges)
            if found := self._descend(rest, ledger, scope, at_least, greedy):
                return [placed, *found]
            ledger.give(charges)
            if self._trace:
                self._trace.note("rollback", f"{term.where}: {describe_hosts(Allocation(placed.buckets))}")
            if greedy:
                break
            self._assignment.step(len(host_tasks) + len(rest))
        return None

    def _assignments(self, candidates: CandidateHosts) -> Iterator[HostTasks]:
        return self._assignment.assignments(candidates) if candidates.term.allocator else iter(())

    def _next_traced(self, assignments: Iterator[HostTasks], candidates: CandidateHosts) -> HostTasks | None:
        assert self._trace
        term, ask = candidates.term, candidates.ask
        nth = term.where.rpartition("term ")[2] if "term " in term.where else ""
        tasks = f"{ask.min_tasks}" + (f" to {ask.max_tasks}" if ask.max_tasks > ask.min_tasks else "")
        with self._trace.inside(f"primary {nth}".strip(), f"{tasks} task{'s' * (ask.max_tasks > 1)}"):
            for need in term.pools:
                wanted, free = term.least_of(need), max(0, candidates.ledger.free[POOLS][need.pool])
                text = f"wants {quantity(need.resource, wanted)}; free: {quantity(need.resource, free)}"
                self._trace.note(*(("limit", f"{need.quota.label} {text}") if need.quota else ("shared", text)))
            return next(assignments, None)

    def _equivalence_key(self, alternative: CompiledAlternative, candidates: CandidateHosts, host: int) -> Hashable:
        ledger = candidates.ledger
        return tuple(
            (
                term.room(ledger, self._filter_ledger, host),
                *(supply.free(ledger, host)[0] for supply in term.supplies),
                *(supply.room(ledger, host, False) for supply in term.supplies),
                *(limit.applies(host) for limit in term.summed),
                *(column[host] for column in (term.groups, term.units) if column is not None),
                host if term.gpus or term.cores else None,  # equal counts may hide unlike devices
            )
            for term in alternative.terms
        )

    def _allocation(self, alternative: CompiledAlternative, term_placements: list[TermPlacement]) -> Allocation:
        buckets, shared = term_placements[0].buckets, term_placements[0].shared
        for placed in term_placements[1:]:
            buckets += placed.buckets
            shared += placed.shared
        if self._compiled.exclusive or term_placements[0].term.units is not None:
            buckets = self._with_whole_hosts(buckets, term_placements)
        return Allocation(buckets, shared, alternative.text)

    def _with_whole_hosts(
        self, buckets: tuple[Bucket, ...], term_placements: list[TermPlacement]
    ) -> tuple[Bucket, ...]:
        """Widen the buckets of a job that wants hosts or compute units to itself to all their slots."""
        table, term = self._ledgers.table, term_placements[0].term
        hosts = [host for placed in term_placements for host, _ in placed.host_tasks]
        if term.units is not None and term.ask.sections.cu and term.ask.sections.cu.exclusive:
            hosts = np.flatnonzero(np.isin(term.units, term.units[hosts])).tolist()
        elif not self._compiled.exclusive:
            return buckets
        tasks = Allocation(buckets).tasks_by_host()
        spare = {table.names[host]: table.hosts[host].slots - tasks.get(table.names[host], 0) for host in hosts}
        widened = [replace(bucket, slots=bucket.slots + spare.pop(bucket.host, 0)) for bucket in buckets]
        return (*widened, *(Bucket(name, 0, slots) for name, slots in spare.items()))

    def _shortfall(self, term: CompiledTerm) -> tuple[int, str]:
        """How many tasks the hosts lack room for, and the main cause."""
        ledger, wanted, cause = self._ledger, term.ask.min_tasks, ""
        for need in term.short_pools(ledger):
            cause = f"{Code.LIMIT}:{need.quota.limit}" if need.quota else f"{Code.SHARED}:{need.resource}"
        if not term.allocator:
            return wanted, Code.NO_ALLOCATOR
        # Full hosts are left out first: on a busy cluster that is nearly all of them.
        hosts = np.flatnonzero((ledger.vector(SLOTS) >= term.smallest) & term.allowed)
        rooms = ledger.vector(SLOTS)[hosts]
        if rooms.sum() < wanted:
            cause = cause or (Code.SLOTS if term.allowed.any() else Code.SELECT)
        for check in term.filters if len(hosts) else ():
            rooms = rooms * check.passing(self._filter_ledger, len(term.allowed))[hosts]
            cause = cause or (check.code if rooms.sum() < wanted else "")
        for supply in term.supplies[1:] if len(hosts) else ():
            rooms = np.minimum(rooms, supply.rooms(ledger, False)[hosts])
            rooms *= rooms >= term.smallest
            cause = cause or (f"{supply.code}:{supply.subject}" if rooms.sum() < wanted else "")
        return max(0, wanted - int(rooms.sum())), cause or Code.SPAN


def _host_amounts_suffice(all_candidates: list[CandidateHosts], accounts: Mapping[str, int]) -> bool:
    """Whether the terms that want one of the hosts' resources could share it, in amount and in number of buckets."""
    competing: dict[str, list[tuple[CandidateHosts, Rate]]] = {}
    for candidates in all_candidates:
        for supply in candidates.term.supplies[1:]:
            if isinstance(supply, Amount | Gpus):
                competing.setdefault(supply.subject, []).append((candidates, supply.rate))
    for resource, rates in competing.items():
        free = rates[0][0].ledger.vector(accounts[resource])
        free = np.maximum(free[np.logical_or.reduce([candidates.rooms > 0 for candidates, _ in rates])], 0)
        amount = buckets = 0
        for candidates, rate in rates:
            largest = (candidates.tile if candidates.term.tiles is None else None) or int(candidates.rooms.max())
            hosts = -(-candidates.min_tasks // max(1, largest))
            amount, buckets = amount + rate.total(candidates.min_tasks, hosts), buckets + hosts
        least = min(rate.total(1, is_first_host=False) for _, rate in rates)
        if amount > free.sum(dtype=float) or (least and buckets > (free // least).sum(dtype=float)):
            return False
    return True


def describe_hosts(allocation: Allocation) -> str:
    hosts = [f"{tasks}*{host}" if tasks > 1 else host for host, tasks in allocation.tasks_by_host().items()]
    return ":".join(hosts[:20]) + (f" and {len(hosts) - 20:,} more hosts" if len(hosts) > 20 else "")
