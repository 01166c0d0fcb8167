"""Chooses the running jobs (victims) to preempt for a job of a higher queue."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from xce.core.scheduler.advance_reservations.calendar import EVERY_JOB
from xce.core.scheduler.backfill.host_reservations import BackfillReservations
from xce.core.scheduler.preemption.victims import Victim
from xce.core.scheduler.queue.pending import PendingQueue
from xce.core.scheduler.queue.request_classes import RequestClass
from xce.core.scheduler.request.compiled import CompiledRequest, Placement, Unschedulable
from xce.core.scheduler.resources.end_times import RunningJob
from xce.core.scheduler.resources.ledger import SLOTS, Charges, Ledger
from xce.core.scheduler.state import SchedulerState
from xce.model.job import Job
from xce.model.spec import Request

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

    def due(self, now: float) -> Iterator[tuple[RequestClass, int]]:
        """The class and index of each job whose claimed room is now free. Claims that cannot be met are dropped."""
        calendar, leaving = self._state.calendar, _leaving(self._state)
        soon = self._state.ledgers.live.copy()
        soon.give(charge for running_job in leaving for charge in running_job.charges)
        soon.give(self._state.running_jobs.returning_charges())
        for key, (job, compiled, placement, _) in list(self.by_job.items()):
            request_class = self._pending.class_of(job)
            at = (
                request_class.find(job)
                if request_class and request_class.tier and request_class.compiled is compiled
                else None
            )
            usable = calendar.narrow(soon, job.spec.request, now, gone=set(leaving)) if calendar.is_in_use else soon
            if request_class is None or at is None or not placement.fits(usable):
                del self.by_job[key]
            elif self.placement_now(job, now):
                yield request_class, at
                self.by_job.pop(key, None)

    def placement_now(self, job: Job, now: float) -> Placement | None:
        """The placement that a job has claimed, if its victims have ended."""
        claim, calendar = self.by_job.get(job.key), self._state.calendar
        if claim is None:
            return None
        free = calendar.free(job.spec.request, now) if calendar.is_in_use else self._state.ledgers.live
        return claim.placement if claim.placement.fits(free) else None


def most_that_preemption_frees(state: SchedulerState) -> Ledger | None:
    """The live ledger without any possible victim or ending job. None if there are no such jobs."""
    victims = state.running_jobs.victims
    freed = [*(c for each in _leaving(state) for c in each.charges), *state.running_jobs.returning_charges()]
    if not (freed or victims):
        return None
    ledger = state.ledgers.live.copy()
    ledger.give(freed)
    victims.free_all(ledger)
    return ledger


def _leaving(state: SchedulerState) -> list[RunningJob]:
    """The jobs that are already being killed or requeued."""
    return list(takewhile(lambda running_job: running_job.job.ending, state.running_jobs.by_end))


class PreemptionPlanner:
    """Searches for the victims for one job, which would run until `end`.

    A job preempts only jobs of the same advance reservation, or like itself of none. A job of a reservation also
    suspends the ordinary jobs that are on its reserved slots, whatever their queues.
    """

    def __init__(
        self,
        state: SchedulerState,
        reservations: BackfillReservations,
        compiled: CompiledRequest,
        open_alternatives: int,
        request: Request,
        end: float,
        now: float,
    ) -> None:
        self._request, self._queue, self._now = request, state.config.queues[request.queue], now
        self._calendar, self._leaving = state.calendar, _leaving(state)
        self._state, self._reservations = state, reservations
        self._compiled, self._open_alternatives, self._end = compiled, open_alternatives, end

    def plan(self, available: Ledger) -> PreemptionPlan | None:
        """Victims that make room, or None if no set does. The choice is greedy, so not always the cheapest set.

        Victims are added, cheapest first, until the job fits, and those that it does not need are then dropped. Jobs
        that are already ending cost nothing, and count first.
        """
        base = available.copy()
        for running_job in self._leaving:
            base.give(self._reservations.unreserved_part(running_job, running_job.charges, self._end))
        base.give(returning := self._reservations.unreserved_returning(self._end))
        if (self._leaving or returning) and isinstance(placed := self._on(base, []), Placement):
            return PreemptionPlan([], placed, at_once=False)
        candidates = self._candidates()
        first = list(islice(candidates, _FIRST_FEW))
        found = self._cheapest_first(base, first)
        if found is None and len(first) == _FIRST_FEW and self._fits_if_all_preempted(base):
            found = self._cheapest_first(base, chain(first, candidates))
        if found is None:
            return None
        victims, placement = self._one_instead(base, found[0]) or found
        after = available.copy()
        after.give(charge for victim in victims if not victim.requeue for charge in victim.frees)
        if self._calendar.is_in_use:
            after = self._calendar.narrow(after, self._request, self._now, gone={each.running_job for each in victims})
        at_once = not any(victim.requeue for victim in victims) and after.covers(placement.charges)
        return PreemptionPlan(victims, placement, at_once)

    def _usable(self, ledger: Ledger, victims: Iterable[Victim]) -> Ledger:
        """What advance reservations leave to the job, of a ledger on which these victims have been freed."""
        if not self._calendar.is_in_use:
            return ledger
        gone = {*self._leaving, *(victim.running_job for victim in victims)}
        return self._calendar.narrow(ledger, self._request, self._now, gone=gone)

    def _on(self, ledger: Ledger, victims: list[Victim]) -> Placement | Unschedulable:
        return self._state.placer.on(self._usable(ledger, victims), self._compiled, self._open_alternatives)

    def _possible_victims(self) -> Iterable[Victim]:
        index, calendar = self._state.running_jobs.victims, self._calendar
        lower = index.cheapest_first(self._queue, self._now)
        if not calendar.is_in_use:
            return lower
        own = calendar.reservation_of(self._request)
        alike = (each for each in lower if calendar.reservation_of(each.running_job.job.spec.request) == own)
        return chain(index.suspendable(calendar.other_jobs_on(own), self._now), alike) if own else alike

    def _candidates(self) -> Iterator[Victim]:
        """The possible victims, cheapest first. Each counts as freeing only what no reservation needs."""
        reservations = self._reservations
        for victim in self._possible_victims():
            if not (reservations.held or reservations.resources.by_cap):
                yield victim
            elif victim.requeue or not reservations.needs_end_of(victim.running_job):
                yield replace(victim, frees=reservations.unreserved_part(victim.running_job, victim.frees, self._end))

    def _fits_if_all_preempted(self, base: Ledger) -> bool:
        """Whether the job might fit if every possible victim were preempted."""
        if self._request.advance_reservation:
            return True
        ledger = base.copy()
        self._state.running_jobs.victims.free_all(ledger, self._queue)
        if not isinstance(self._on_without_victims(ledger), Placement):
            return False
        reservations = self._reservations
        if self._compiled.volatile or not (reservations.held or reservations.resources.by_cap):
            return True
        reservations.withhold(ledger, base, self._compiled.caps, self._end)
        found = self._on_without_victims(ledger)
        return isinstance(found, Placement) or bool(found.notes)

    def _on_without_victims(self, ledger: Ledger) -> Placement | Unschedulable:
        if self._calendar.is_in_use:
            ledger = self._calendar.narrow(ledger, self._request, self._now, EVERY_JOB)
        return self._state.placer.on(ledger, self._compiled, self._open_alternatives)

    def _one_instead(self, base: Ledger, victims: list[Victim]) -> tuple[list[Victim], Placement] | None:
        """A single larger victim that costs less than these together, if there is one."""
        if len(victims) < 2:
            return None
        total = tuple(map(sum, zip(*(victim.cost for victim in victims), strict=True)))
        cheaper = islice(takewhile(lambda each: each.cost < total, self._candidates()), _SINGLE_VICTIMS_SEEN)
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
            result = self._on(ledger, taken)
            if isinstance(result, Placement):
                return self._needed(ledger, taken, result), result
            last[:] = [result]
        return None

    def _needed(self, ledger: Ledger, victims: list[Victim], placement: Placement) -> list[Victim]:
        """The victims that the placement needs. The others are dropped, most costly first."""
        touched, needed = {charge[:2] for charge in placement.charges}, list[Victim]()
        undecided = [each for each in victims if not touched.isdisjoint([charge[:2] for charge in each.frees])]
        while undecided:
            victim = undecided.pop()
            ledger.take(victim.frees)
            if not placement.fits(self._usable(ledger, chain(undecided, needed))):
                ledger.give(victim.frees)
                needed.append(victim)
        return needed[::-1]
