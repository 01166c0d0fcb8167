"""The runner: one attempt to place a demand, through its alternatives and the terms of its compounds.

An attempt never writes to the ledger that it is given. What a compound's earlier terms take is held on a copy, so an
attempt that fails, is cancelled or raises leaves no trace, and one that succeeds is committed whole by its caller.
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
    Placement,
    Seats,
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
    """Supplies are read from `ledger` and `select` from `seen`. They differ where a reservation holds amounts back."""

    __slots__ = ("_demand", "_ledger", "_ledgers", "_ranking", "_seating", "_seen", "_trace")

    def __init__(
        self,
        ledgers: ResourceLedgers,
        ranking: Ranking,
        demand: CompiledRequest,
        ledger: Ledger,
        seen: Ledger,
        trace: Recorder | None = None,
        cancelled: Callable[[], bool] | None = None,
    ) -> None:
        self._ledgers, self._ranking, self._demand, self._trace = ledgers, ranking, demand, trace
        self._ledger, self._seen = ledger, seen
        self._seating = HostAssignment(ledgers, trace, cancelled)

    def run(self, open_options: int) -> Placement | Unschedulable:
        """Raises PluginError, or Cancelled."""
        if not self._ledgers.table.size:
            return Unschedulable(Code.SLOTS)
        demand, notes = self._demand, []
        options = demand.options[:open_options]
        for number, option in enumerate(options, 1):
            try:
                pieces = self._traced(option, number) if self._trace else self._most_tasks(option)
            except SearchLimit:
                limit = self._ledgers.table.config.search_limit
                text = f"the search for a placement was cut off after {limit:,} steps; one may exist"
                notes.append(Reason(Code.SEARCH_LIMIT, text, where=option.where))
                self._seating.steps = limit
            except Pend as pend:
                notes.append(Reason(Code.PLUGIN, str(pend) or NO_REASON_GIVEN, where=option.where))
            else:
                if pieces:
                    allocation = self._allocation(option, pieces)
                    return Placement(allocation, pieces, self._ledgers.charges(allocation, demand.quotas))
        shortfalls = [max((self._shortfall(part) for part in option.parts), key=lambda s: s[0]) for option in options]
        cause = notes[0].code if notes else shortfalls[0][1]
        return Unschedulable(cause, min(short for short, _ in shortfalls), tuple(notes))

    def fits_alone(self, part: CompiledTerm) -> bool:
        try:
            return next(self._ways(self.field(part)), None) is not None
        except (SearchLimit, Pend):
            return False

    def field(
        self, part: CompiledTerm, ledger: Ledger | None = None, at_least: int = 0, scope: Mask | None = None
    ) -> CandidateHosts:
        ask, merits = part.ask, self._ranking.merits(part.ask.sections.order, part.avoided)
        least = at_least if at_least > ask.min_tasks else ask.min_tasks
        return CandidateHosts(part, ledger or self._ledger, self._seen, merits, least, ask.max_tasks, scope)

    def _traced(self, option: CompiledAlternative, number: int) -> list[TermPlacement] | None:
        assert self._trace
        options = len(self._demand.options)
        alternative = f"alternative {number} of {options}" * (options > 1 or self._demand.is_alternative)
        compound = "compound" * (len(option.parts) > 1)
        with self._inside(alternative, option.text), self._inside(compound, f"{len(option.parts)} terms"):
            return self._most_tasks(option)

    def _inside(self, name: str, text: str) -> AbstractContextManager[None]:
        return self._trace.inside(name, text) if self._trace and name else _OUTSIDE_ANY_TRACE

    def _most_tasks(self, option: CompiledAlternative) -> list[TermPlacement] | None:
        last = option.parts[-1]
        if len(option.parts) == 1 and option.groups is None:
            if last.ties_hosts:
                self._seating.likeness = partial(self._likeness, option)
            search = partial(self._descend, option.parts, self._ledger, None)
            plans_fall = last.groups is None and not (last.units is not None and last.ties_hosts)
        else:
            self._seating.likeness = partial(self._likeness, option)
            search, plans_fall = partial(self._compound, option), False
        best = search(0)
        # Plans come with the most tasks first, but another group of hosts or another first term may allow more.
        while best and not plans_fall and best[-1].tasks < last.ask.max_tasks:
            try:
                self._seating.step()
                better = search(best[-1].tasks + 1)
            except SearchLimit:
                break
            if better is None:
                break
            best = better
        return best

    def _compound(self, option: CompiledAlternative, at_least: int) -> list[TermPlacement] | None:
        parts = option.parts
        for scope in self._scopes(option):
            found = self._descend(parts, self._ledger.copy(), scope, at_least, greedy=True)
            if found:
                return found
            # An early term may have taken what a later one cannot do without, so let the neediest choose first.
            fields = [self.field(part, None, at_least * (part is parts[-1]), scope) for part in parts]
            fields.sort(
                key=lambda field: (field.ask.min_tasks < field.ask.max_tasks, field.rooms.sum() / field.min_tasks)
            )
            if self._may_fit_together(fields):
                found = self._descend([field.part for field in fields], self._ledger.copy(), scope, at_least)
                if found:
                    return sorted(found, key=lambda piece: parts.index(piece.part))
            self._seating.step(10 * len(parts))
        return None

    def _scopes(self, option: CompiledAlternative) -> Iterator[Mask | None]:
        if option.groups is None:
            yield None
        else:
            yield from alike(self.field(option.parts[0]), option.groups)

    def _may_fit_together(self, fields: list[CandidateHosts]) -> bool:
        """Quick tests that spare the full search most hopeless cases."""
        slots, usable, tasks = self._ledger.vector(SLOTS), np.zeros(self._ledgers.table.size, np.bool_), 0
        wanted: dict[int, int] = {}
        for field in fields:
            usable |= field.rooms > 0
            tasks += field.min_tasks
            if slots[usable].sum() < tasks:
                return False
            for need in field.part.pools:
                wanted[need.pool] = wanted.get(need.pool, 0) + need.rate.total(field.min_tasks)
        if any(amount > self._ledger.free[POOLS][pool] for pool, amount in wanted.items()):
            return False
        if not _host_amounts_suffice(fields, self._ledgers.accounts):
            return False
        trace, self._seating.trace = self._seating.trace, None
        try:
            return all(next(self._ways(field), None) for field in fields)
        finally:
            self._seating.trace = trace

    def _descend(
        self, parts: Sequence[CompiledTerm], ledger: Ledger, scope: Mask | None, at_least: int, greedy: bool = False
    ) -> list[TermPlacement] | None:
        """Seat the first part, then the others on what it leaves. Unless greedy, try every way of seating it."""
        part, rest = parts[0], parts[1:]
        is_elastic = part.ask.min_tasks < part.ask.max_tasks
        field = self.field(part, ledger, at_least if is_elastic else 0, scope)
        if rest and not greedy:
            wanted_later = np.logical_or.reduce([later.rooms(ledger, self._seen) > 0 for later in rest])
            field.merits = field.merits - _CONTESTED * wanted_later
        ways = self._ways(field)
        while seats := self._next_traced(ways, field) if self._trace else next(ways, None):
            piece = part.piece(seats, ledger, self._ledgers.table.names)
            if not rest:
                return [piece]
            quotas = [quota for quota in self._demand.quotas if quota.resource != "jobs"]
            charges = self._ledgers.charges(Allocation(piece.buckets, piece.shared), quotas)
            ledger.take(charges)
            if found := self._descend(rest, ledger, scope, at_least, greedy):
                return [piece, *found]
            ledger.give(charges)
            if self._trace:
                self._trace.note("rollback", f"{part.where}: {describe_hosts(Allocation(piece.buckets))}")
            if greedy:
                break
            self._seating.step(len(seats) + len(rest))
        return None

    def _ways(self, field: CandidateHosts) -> Iterator[Seats]:
        return self._seating.ways(field) if field.part.allocator else iter(())

    def _next_traced(self, ways: Iterator[Seats], field: CandidateHosts) -> Seats | None:
        assert self._trace
        part, ask = field.part, field.ask
        term = part.where.rpartition("term ")[2] if "term " in part.where else ""
        tasks = f"{ask.min_tasks}" + (f" to {ask.max_tasks}" if ask.max_tasks > ask.min_tasks else "")
        with self._trace.inside(f"primary {term}".strip(), f"{tasks} task{'s' * (ask.max_tasks > 1)}"):
            for need in part.pools:
                wanted, free = part.least_of(need), max(0, field.ledger.free[POOLS][need.pool])
                text = f"wants {quantity(need.resource, wanted)}; free: {quantity(need.resource, free)}"
                self._trace.note(*(("limit", f"{need.quota.label} {text}") if need.quota else ("shared", text)))
            return next(ways, None)

    def _likeness(self, option: CompiledAlternative, field: CandidateHosts, host: int) -> Hashable:
        ledger = field.ledger
        return tuple(
            (
                part.room(ledger, self._seen, host),
                *(supply.free(ledger, host)[0] for supply in part.supplies),
                *(supply.room(ledger, host, False) for supply in part.supplies),
                *(limit.applies(host) for limit in part.summed),
                *(column[host] for column in (part.groups, part.units) if column is not None),
                host if part.gpus or part.cores else None,  # equal counts may hide unlike devices
            )
            for part in option.parts
        )

    def _allocation(self, option: CompiledAlternative, pieces: list[TermPlacement]) -> Allocation:
        buckets, shared = pieces[0].buckets, pieces[0].shared
        for piece in pieces[1:]:
            buckets += piece.buckets
            shared += piece.shared
        if self._demand.exclusive or pieces[0].part.units is not None:
            buckets = self._with_whole_hosts(buckets, pieces)
        return Allocation(buckets, shared, option.text)

    def _with_whole_hosts(self, buckets: tuple[Bucket, ...], pieces: list[TermPlacement]) -> tuple[Bucket, ...]:
        """A job that wants hosts or compute units to itself holds all their slots."""
        table, part = self._ledgers.table, pieces[0].part
        hosts = [host for piece in pieces for host, _ in piece.seats]
        if part.units is not None and part.ask.sections.cu and part.ask.sections.cu.exclusive:
            hosts = np.flatnonzero(np.isin(part.units, part.units[hosts])).tolist()
        elif not self._demand.exclusive:
            return buckets
        tasks = Allocation(buckets).tasks_by_host()
        spare = {table.names[host]: table.hosts[host].slots - tasks.get(table.names[host], 0) for host in hosts}
        widened = [replace(bucket, slots=bucket.slots + spare.pop(bucket.host, 0)) for bucket in buckets]
        return (*widened, *(Bucket(name, 0, slots) for name, slots in spare.items()))

    def _shortfall(self, part: CompiledTerm) -> tuple[int, str]:
        """How many tasks the hosts lack room for, and what is most to blame."""
        ledger, wanted, cause = self._ledger, part.ask.min_tasks, ""
        for need in part.short_pools(ledger):
            cause = f"{Code.LIMIT}:{need.quota.limit}" if need.quota else f"{Code.SHARED}:{need.resource}"
        if not part.allocator:
            return wanted, Code.NO_ALLOCATOR
        # Full hosts are left out first: on a busy cluster that is nearly all of them.
        hosts = np.flatnonzero((ledger.vector(SLOTS) >= part.smallest) & part.allowed)
        rooms = ledger.vector(SLOTS)[hosts]
        if rooms.sum() < wanted:
            cause = cause or (Code.SLOTS if part.allowed.any() else Code.SELECT)
        for check in part.filters if len(hosts) else ():
            rooms = rooms * check.passing(self._seen, len(part.allowed))[hosts]
            cause = cause or (check.code if rooms.sum() < wanted else "")
        for supply in part.supplies[1:] if len(hosts) else ():
            rooms = np.minimum(rooms, supply.rooms(ledger, False)[hosts])
            rooms *= rooms >= part.smallest
            cause = cause or (f"{supply.code}:{supply.subject}" if rooms.sum() < wanted else "")
        return max(0, wanted - int(rooms.sum())), cause or Code.SPAN


def _host_amounts_suffice(fields: list[CandidateHosts], accounts: Mapping[str, int]) -> bool:
    """Whether the terms that want one of the hosts' resources could share it, in amount and in number of buckets."""
    rivals: dict[str, list[tuple[CandidateHosts, Rate]]] = {}
    for field in fields:
        for supply in field.part.supplies[1:]:
            if isinstance(supply, Amount | Gpus):
                rivals.setdefault(supply.subject, []).append((field, supply.rate))
    for resource, wishes in rivals.items():
        free = wishes[0][0].ledger.vector(accounts[resource])
        free = np.maximum(free[np.logical_or.reduce([field.rooms > 0 for field, _ in wishes])], 0)
        amount = buckets = 0
        for field, rate in wishes:
            largest = (field.tile if field.part.tiles is None else None) or int(field.rooms.max())
            hosts = -(-field.min_tasks // max(1, largest))
            amount, buckets = amount + rate.total(field.min_tasks, hosts), buckets + hosts
        least = min(rate.total(1, lead=False) for _, rate in wishes)
        if amount > free.sum(dtype=float) or (least and buckets > (free // least).sum(dtype=float)):
            return False
    return True


def describe_hosts(allocation: Allocation) -> str:
    hosts = [f"{tasks}*{host}" if tasks > 1 else host for host, tasks in allocation.tasks_by_host().items()]
    return ":".join(hosts[:20]) + (f" and {len(hosts) - 20:,} more hosts" if len(hosts) > 20 else "")
