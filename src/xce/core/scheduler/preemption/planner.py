"""Chooses the running jobs (victims) to preempt for a job of a higher queue."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from xce.config.schema import Queue
from xce.core.scheduler.backfill.host_reservations import BackfillReservations
from xce.core.scheduler.preemption.victims import Victim
from xce.core.scheduler.queue.pending import PendingQueue
from xce.core.scheduler.queue.request_classes import RequestClass
from xce.core.scheduler.request.compiled import CompiledRequest, Placement, Unschedulable
from xce.core.scheduler.resources.end_times import RunningJob
from xce.core.scheduler.resources.ledger import SLOTS, Charges, Ledger
from xce.core.scheduler.state import SchedulerState
from xce.model.job import Job

_FIRST_FEW = 16  # victims are added one by one, then in batches that grow by this fraction of those so far
_SINGLE_VICTIMS_SEEN, _SINGLE_VICTIMS_TRIED = 1024, 32


@dataclass(frozen=True, slots=True)
class PreemptionPlan:
    """The victims to preempt, and where the job then runs."""

    victims: list[Victim]
    placement: Placement
    at_once: bool  # whether the job can start without waiting for any process to end


class PreemptionClaim(NamedTuple):
    """The placement of a job that waits for its victims to end."""

    job: Job
    compiled: CompiledRequest
    placement: Placement
    overtaken: list[Job]  # reserved jobs whose caps it will use


class PreemptionClaims:
    """Keeps the room that requeued victims free for the job that preempted them, across sessions.

    Otherwise a reservation could move there, and the victims would backfill it and be preempted again, without end.
    """

    def __init__(self, state: SchedulerState, pending: PendingQueue) -> None:
        self._state, self._pending = state, pending
        self.by_job: dict[tuple[int, int], PreemptionClaim] = {}

    def due(self) -> Iterator[tuple[RequestClass, int]]:
        """The class and index of each job whose claimed room is now free. Claims that cannot be met are dropped."""
        live = self._state.ledgers.live
        soon = live.copy()
        soon.give(charge for running_job in _leaving(self._state) for charge in running_job.charges)
        soon.give(self._state.running_jobs.returning_charges())
        for key, (job, compiled, placement, _) in list(self.by_job.items()):
            request_class = self._pending.class_of(job.spec.request)
            at = (
                request_class.find(job)
                if request_class and request_class.tier and request_class.compiled is compiled
                else None
            )
            if request_class is None or at is None or not placement.fits(soon):
                del self.by_job[key]
            elif placement.fits(live):
                yield request_class, at
                self.by_job.pop(key, None)


def most_that_preemption_frees(state: SchedulerState) -> Ledger | None:
    """The live ledger without any possible victim or ending job. None if there are no such jobs."""
    freed = [
        *state.running_jobs.victims.freeable(),
        *(c for each in _leaving(state) for c in each.charges),
        *state.running_jobs.returning_charges(),
    ]
    if not freed:
        return None
    ledger = state.ledgers.live.copy()
    ledger.give(freed)
    return ledger


def _leaving(state: SchedulerState) -> list[RunningJob]:
    """The jobs that are already being killed or requeued."""
    return list(takewhile(lambda running_job: running_job.job.ending, state.running_jobs.by_end))


class PreemptionPlanner:
    """Searches for the victims for one job, which would run until `end`."""

    def __init__(
        self,
        state: SchedulerState,
        reservations: BackfillReservations,
        compiled: CompiledRequest,
        open_alternatives: int,
        end: float,
    ) -> None:
        self._state, self._reservations = state, reservations
        self._compiled, self._open_alternatives, self._end = compiled, open_alternatives, end

    def plan(self, queue: Queue, available: Ledger, now: float) -> PreemptionPlan | None:
        """Victims that make room, or None if no set does. The choice is greedy, so not always the cheapest set.

        Victims are added, cheapest first, until the job fits, and those that it does not need are then dropped. Jobs
        that are already ending cost nothing, and count first.
        """
        base = available.copy()
        leaving = _leaving(self._state)
        for running_job in leaving:
            base.give(self._reservations.unreserved_part(running_job, running_job.charges, self._end))
        base.give(returning := self._reservations.unreserved_returning(self._end))
        if (leaving or returning) and isinstance(placed := self._on(base), Placement):
            return PreemptionPlan([], placed, at_once=False)
        candidates = self._candidates(queue, now)
        first = list(islice(candidates, _FIRST_FEW))
        found = self._cheapest_first(base, first)
        if found is None and len(first) == _FIRST_FEW and self._fits_if_all_preempted(queue, base):
            found = self._cheapest_first(base, chain(first, candidates))
        if found is None:
            return None
        victims, placement = self._one_instead(queue, now, base, found[0]) or found
        after = available.copy()
        after.give(charge for victim in victims if not victim.requeue for charge in victim.frees)
        at_once = not any(victim.requeue for victim in victims) and after.covers(placement.charges)
        return PreemptionPlan(victims, placement, at_once)

    def _on(self, ledger: Ledger) -> Placement | Unschedulable:
        return self._state.placer.on(ledger, self._compiled, self._open_alternatives)

    def _candidates(self, queue: Queue, now: float) -> Iterator[Victim]:
        """The possible victims, cheapest first. Each counts as freeing only what no reservation needs."""
        reservations = self._reservations
        for victim in self._state.running_jobs.victims.cheapest_first(queue, now):
            if not (reservations.held or reservations.resources.by_cap):
                yield victim
            elif victim.requeue or not reservations.needs_end_of(victim.running_job):
                yield replace(victim, frees=reservations.unreserved_part(victim.running_job, victim.frees, self._end))

    def _fits_if_all_preempted(self, queue: Queue, base: Ledger) -> bool:
        """Whether the job would fit if every possible victim were preempted."""
        ledger = base.copy()
        ledger.give(self._state.running_jobs.victims.freeable_by(queue))
        return isinstance(self._on(ledger), Placement)

    def _one_instead(
        self, queue: Queue, now: float, base: Ledger, victims: list[Victim]
    ) -> tuple[list[Victim], Placement] | None:
        """A single larger victim that costs less than these together, if there is one."""
        if len(victims) < 2:
            return None
        total = tuple(map(sum, zip(*(victim.cost for victim in victims), strict=True)))
        cheaper = islice(takewhile(lambda each: each.cost < total, self._candidates(queue, now)), _SINGLE_VICTIMS_SEEN)
        short = self._compiled.min_tasks - base.free_slots
        large = (each for each in cheaper if sum(n for account, _, n in each.frees if account == SLOTS) >= short)
        found = (self._cheapest_first(base, [victim]) for victim in deque(large, _SINGLE_VICTIMS_TRIED))
        return next(filter(None, found), None)

    def _cheapest_first(self, base: Ledger, candidates: Iterable[Victim]) -> tuple[list[Victim], Placement] | None:
        ledger, others = base.copy(), iter(candidates)
        taken: list[Victim] = []

        def evicting() -> Iterator[tuple[None, Charges]]:
            while batch := list(islice(others, 1 + len(taken) // _FIRST_FEW)):
                taken.extend(batch)
                ledger.give(freed := [charge for victim in batch for charge in victim.frees])
                yield None, freed

        last: list[Unschedulable] = []
        for _ in self._state.placer.worth_trying(self._compiled, ledger, evicting(), last):
            result = self._on(ledger)
            if isinstance(result, Placement):
                return _needed(ledger, taken, result), result
            last[:] = [result]
        return None


def _needed(ledger: Ledger, victims: list[Victim], placement: Placement) -> list[Victim]:
    """The victims that the placement needs. The others are dropped, most costly first."""
    touched, needed = {charge[:2] for charge in placement.charges}, []
    for victim in reversed(victims):
        if not touched.isdisjoint([charge[:2] for charge in victim.frees]):
            ledger.take(victim.frees)
            if not placement.fits(ledger):
                ledger.give(victim.frees)
                needed.append(victim)
    return needed[::-1]
