"""Choosing the running jobs that give way to one of a higher queue."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from xce.model.config import Queue
from xce.model.job import State
from xce.sched.books import Books
from xce.sched.demand import Demand, Placement, Refusal
from xce.sched.ledger import SLOTS, Charges, Ledger
from xce.sched.occupancy import Occupancy
from xce.sched.placer import Placer
from xce.sched.timetable import Tenant

Usable = Callable[[Tenant, Charges], Charges]

_SINGLE_VICTIMS_TRIED = 32


@dataclass(frozen=True, slots=True, eq=False)
class Victim:
    tenant: Tenant
    requeue: bool
    frees: Charges  # a suspended job gives up its slots and keeps the rest
    work: float  # slot-seconds done so far

    @property
    def cost(self) -> tuple[float, float]:
        """The work that is lost, then the work that is held up."""
        return (self.work * self.requeue, self.work)


@dataclass(frozen=True, slots=True)
class Eviction:
    victims: list[Victim]
    placement: Placement
    at_once: bool  # whether the job can start without waiting for any process to end


class Preemption:
    """`usable` says which of a tenant's charges the new job would get, since a reservation may be waiting for some."""

    def __init__(self, books: Books, occupancy: Occupancy, placer: Placer, now: float, usable: Usable) -> None:
        self._books, self._occupancy, self._placer, self._now, self._usable = books, occupancy, placer, now, usable

    def plan(self, queue: Queue, demand: Demand, open_options: int, available: Ledger) -> Eviction | None:
        """The victims that make room at the least cost. Jobs that are already ending cost nothing, and count first."""
        base = available.copy()
        leaving = [tenant for tenant in self._occupancy.tenants.values() if tenant.job.ending]
        for tenant in leaving:
            base.give(self._usable(tenant, tenant.charges))
        if leaving and isinstance(placed := self._placer.on(base, demand, open_options), Placement):
            return Eviction([], placed, at_once=False)
        candidates = sorted(self._candidates(queue), key=lambda victim: victim.cost)
        found = self._cheapest_first(base, demand, open_options, candidates)
        if found is None:
            return None
        victims, placement = found
        # One larger victim may lose less than several small ones.
        total = tuple(map(sum, zip(*(victim.cost for victim in victims), strict=True)))
        singles = [victim for victim in candidates if victim.cost < total] if len(victims) > 1 else []
        for victim in singles[-_SINGLE_VICTIMS_TRIED:]:
            if found := self._cheapest_first(base, demand, open_options, [victim]):
                victims, placement = found
                break
        after = available.copy()
        after.give(charge for victim in victims if not victim.requeue for charge in victim.frees)
        at_once = not any(victim.requeue for victim in victims) and after.covers(placement.charges)
        return Eviction(victims, placement, at_once)

    def _candidates(self, queue: Queue) -> Iterator[Victim]:
        queues = self._books.table.config.queues
        lower = {name: queues[name] for name in queue.preempts if queues[name].priority < queue.priority}
        for tenant in self._occupancy.tenants.values():
            job = tenant.job
            theirs = lower.get(job.spec.request.queue)
            if theirs and job.state is State.RUN and job.run and not job.ending and not job.spec.program.interactive:
                requeue = theirs.when_preempted == "requeue"
                frees = tenant.charges if requeue else [charge for charge in tenant.charges if charge[0] == SLOTS]
                work = job.run_time(self._now) * job.run.allocation.tasks
                yield Victim(tenant, requeue, self._usable(tenant, frees), work)

    def _cheapest_first(
        self, base: Ledger, demand: Demand, open_options: int, candidates: list[Victim]
    ) -> tuple[list[Victim], Placement] | None:
        ledger = base.copy()

        def evicting() -> Iterator[tuple[int, Charges]]:
            for count, victim in enumerate(candidates, 1):
                ledger.give(victim.frees)
                yield count, victim.frees

        last: list[Refusal] = []
        for count in self._placer.worth_trying(demand, ledger, evicting(), last):
            result = self._placer.on(ledger, demand, open_options)
            if isinstance(result, Placement):
                return self._needed(ledger, candidates[:count], result), result
            last[:] = [result]
        return None

    def _needed(self, ledger: Ledger, victims: list[Victim], placement: Placement) -> list[Victim]:
        """Spare each victim, dearest first, that the placement can do without."""
        charges, needed = placement.charges, []
        touched = {charge[:2] for charge in charges}
        for victim in reversed(victims):
            ledger.take(victim.frees)
            if not touched.isdisjoint(charge[:2] for charge in victim.frees) and not (
                ledger.covers(charges)
                and all(
                    check.test(ledger, host)
                    for piece in placement.pieces
                    for check in piece.part.filters
                    for host, _ in piece.seats
                )
            ):
                ledger.give(victim.frees)
                needed.append(victim)
        return needed[::-1]
