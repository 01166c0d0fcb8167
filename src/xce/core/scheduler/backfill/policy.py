"""The backfill policy: which of a session's blocked jobs get a reservation.

Under `backfill = "easy"` the first `reservation_depth` do. Under "greedy" none does, and under "none" the first blocked
job stops all later ones.

Reservations are made only when a later job might start. The live ledger cannot change before then, so the result is the
same, and most sessions on a busy cluster never make any.
"""

import logging
from collections.abc import Callable

from xce.core.scheduler.backfill.host_reservations import BackfillReservation, BackfillReservations, expected_end
from xce.core.scheduler.backfill.resource_reservations import ResourceReservation
from xce.core.scheduler.queue.request_classes import PendingJob
from xce.core.scheduler.request.compiled import CompiledRequest, Unschedulable
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.state import SchedulerState
from xce.model.job import Job
from xce.model.reasons import Code, Reason

log = logging.getLogger(__name__)


class Backfill:
    """One session's blocked jobs, and the reservations that are made for them."""

    def __init__(self, state: SchedulerState, now: float, is_ready: Callable[[Job], bool]) -> None:
        config = state.config
        self._state, self._now, self._is_ready = state, now, is_ready
        self.greedy, self.in_order = config.backfill == "greedy", config.backfill == "none"
        # How many jobs a session may reserve hosts for, and how many more this session may.
        self.depth = self.reservations_left = (
            config.reservation_depth if config.backfill == "easy" else int(self.in_order)
        )
        # Jobs that must wait for an advance reservation to end have as many again. They may wait for weeks, and would
        # leave none for the jobs that could start before it.
        self.deferred_left = self.depth
        self.reservations = BackfillReservations(state.ledgers, state.running_jobs, state.placer, state.calendar, now)
        self.blocked: list[tuple[CompiledRequest, PendingJob]] = []  # not yet considered for a reservation
        self.barrier: Reason | None = None  # in strict order, what holds back every later job

    def begin(self, now: float) -> None:
        """Reset for a new session."""
        self._now, self.reservations_left, self.barrier = now, self.depth, None
        self.deferred_left = self.depth
        self.blocked.clear()
        self.reservations.begin(now)

    def current_reservations(self) -> BackfillReservations:
        """The reservations of all the jobs that this session has found blocked so far."""
        if self.blocked:
            self.reserve_for_blocked()
        return self.reservations

    def first_reservation(self) -> BackfillReservation | None:
        """The earliest reservation of hosts. None also with advance reservations, which are a job's first reason."""
        held = self.reservations.held
        return held[0] if held and not self._state.calendar.is_in_use else None

    def reserve_for_blocked(self) -> BackfillReservation | ResourceReservation | None:
        """Create reservations for the blocked jobs. Returns the last job's, if it got one."""
        held = None
        if self.greedy:
            self.blocked.clear()
        for compiled, entry in self.blocked:
            held = None
            if self.reservations_left or compiled.caps:
                try:
                    held = self._reserve_for(entry.job, compiled, compiled.open_alternatives(self._now - entry.since))
                except PluginError as error:
                    log.warning("No reservation for job %s: %s", entry.job.label, error)
        self.blocked.clear()
        return held

    def _reserve_for(
        self, job: Job, compiled: CompiledRequest, open_alternatives: int
    ) -> BackfillReservation | ResourceReservation | None:
        """Reserve the licence or limit that a job lacks, or else hosts. A job that could never fit gets nothing."""
        if not self._is_ready(job) or not self._state.placer.fits_drained(compiled):
            return None
        calendar = self._state.calendar
        if calendar.is_in_use and calendar.stops(compiled, job.spec.request, self._now):
            return self._reserve_deferred(job, compiled, open_alternatives)
        keeps_hosts = compiled.caps and self.reservations_left and self.reservations.is_overtaken(job)
        if compiled.caps and not keeps_hosts:
            resources, end = self.reservations.resources, expected_end(job, self._now)
            if lacking := resources.lacking(compiled, open_alternatives, end, search=bool(self.reservations_left)):
                # Reserving hosts would only keep them idle while it waits for the cap.
                is_first = resources.by_cap.keys().isdisjoint(lacking)
                return resources.reserve(job, compiled, open_alternatives, self._now) if is_first else None
        if not self.reservations_left:
            return None
        if self.in_order:
            text = f"job {job.label} is ahead of it, and jobs start in strict order"
            self.barrier, self.reservations_left = Reason(Code.ORDER, text, subject=job.label), 0
            return None
        reservation = self.reservations.reserve(job, compiled, open_alternatives)
        self.reservations_left -= reservation is not None
        return reservation

    def _reserve_deferred(
        self, job: Job, compiled: CompiledRequest, open_alternatives: int
    ) -> BackfillReservation | None:
        """Reserve hosts for after an advance reservation. In strict order, such a job holds back no other."""
        if self.in_order or not (self.reservations_left and self.deferred_left):
            return None
        reservation = self.reservations.reserve(job, compiled, open_alternatives)
        self.deferred_left -= reservation is not None
        return reservation

    def reason(self, compiled: CompiledRequest, end: float) -> Reason:
        """The pending reason of a job that fits now, but would delay a reserved job by running until `end`."""
        held = self.reservations.held
        holder = held[0] if held and held[0].moment < end else None
        applying = self.reservations.resources.against(compiled.caps, end) if compiled.caps else []
        for reservation in applying:
            if (holder is None and reservation is applying[-1]) or self._stops(reservation, compiled):
                return _reserved_for(reservation.job, f" ({reservation.describe(compiled.caps)})")
        assert holder
        holder.reason = holder.reason or _reserved_for(holder.job)
        return holder.reason

    def _stops(self, reservation: ResourceReservation, compiled: CompiledRequest) -> bool:
        """Whether this reservation alone keeps the request from fitting."""
        ledger, alternatives = (
            self._state.ledgers.live.with_ceilings(reservation.spare),
            len(compiled.alternatives),
        )
        return compiled.lacks_pools(ledger, alternatives) or isinstance(
            self._state.placer.on(ledger, compiled, alternatives), Unschedulable
        )


def _reserved_for(job: Job, what: str = "") -> Reason:
    text = f"what it needs is free, but reserved for job {job.label}, which it would delay{what}"
    return Reason(Code.RESERVED, text, 0, job.label)
