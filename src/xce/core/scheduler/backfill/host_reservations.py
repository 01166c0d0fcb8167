"""Backfill reservations of hosts, for the first jobs of a session that do not fit.

A reservation is a copy of the ledger at the earliest moment at which its job can start, with that job charged. A later
job that would still be running at that moment must fit that ledger as well as the live one. Reservations last for one
session.

Room that is kept for preemption claims and for suspended jobs is one more reservation, first in the list (`hold_now`).
"""

import math
from bisect import insort
from collections.abc import Collection, Container, Iterable, Iterator
from heapq import merge
from itertools import chain, groupby, repeat
from operator import attrgetter, itemgetter

import numpy as np
from msgspec import Struct

from xce.core.scheduler.advance_reservations.calendar import Calendar
from xce.core.scheduler.backfill.resource_reservations import ResourceReservation, ResourceReservations
from xce.core.scheduler.placement.placer import Placer
from xce.core.scheduler.placement.runner import describe_hosts
from xce.core.scheduler.request.compiled import CompiledRequest, Placement, Unschedulable, expected_length
from xce.core.scheduler.resources.end_times import RunningJob
from xce.core.scheduler.resources.ledger import (
    GPU_BITS,
    POOLS,
    SLOTS,
    Cap,
    Charge,
    Charges,
    ChargeTotals,
    Ledger,
    LedgerKey,
    ResourceLedgers,
)
from xce.core.scheduler.resources.running import UNKNOWN_END, RunningJobs
from xce.model.job import Job, State
from xce.model.reasons import Reason

_ENOUGH_CHARGES = 256
_BY_MOMENT, _WHEN, _ENTRY = attrgetter("moment"), itemgetter(0), itemgetter(1)


class BackfillReservation(Struct, eq=False, gc=False):
    """The hosts and amounts that are reserved for one job, from `moment` until `end`."""

    job: Job
    moment: float  # when it can start; UNKNOWN_END or more if it waits for jobs of unknown length
    end: float
    charges: list[Charge]
    ledger: Ledger
    placement: Placement | None = None
    compiled: CompiledRequest | None = None
    entries: set[int] = set()  # the hosts and pools that it is charged to
    _places: set[LedgerKey] | None = None  # stale for the `hold_now` reservation, where it is unused
    reason: Reason | None = None  # cached, for the jobs that it keeps pending
    totals: ChargeTotals | None = None  # cached, of its charges

    @property
    def places(self) -> set[LedgerKey]:
        self._places = self._places or {charge[:2] for charge in self.charges}
        return self._places


_Moment = tuple[float, Iterable[RunningJob | BackfillReservation]]


def expected_end(job: Job, start: float) -> float:
    """When a job that starts at `start` is expected to end. Infinity if that is not known."""
    length = expected_length(job.spec.request)
    return math.inf if length is None or start >= UNKNOWN_END else start + length


def describe_reservation(held: BackfillReservation | ResourceReservation, now: float) -> str:
    when = "when the jobs in its way have ended" if held.moment >= UNKNOWN_END else f"in {held.moment - now:,.0f} s"
    if isinstance(held, ResourceReservation):
        return f"holds {held.describe()}, but no host; there is enough {when}"
    assert held.placement
    return f"holds {describe_hosts(held.placement.allocation)}, to start {when}"


class BackfillReservations:
    """The reservations of one session: of hosts in `held`, and of licences and limits in `resources`."""

    def __init__(
        self, ledgers: ResourceLedgers, running_jobs: RunningJobs, placer: Placer, calendar: Calendar, now: float
    ) -> None:
        self._calendar = calendar
        self._ledgers, self._running_jobs, self._placer, self._now = ledgers, running_jobs, placer, now
        self.held: list[BackfillReservation] = []  # by moment
        self.resources = ResourceReservations(ledgers, running_jobs, placer)
        self._views: dict[int, Ledger] = {}  # by the number of reservations that they respect
        self._held_now: set[tuple[int, int]] = set()  # the jobs that share the first reservation
        self._live_grew = False
        # A cache across sessions: the latest reservation that was the only one, and the inputs that it came from.
        self._kept: tuple[BackfillReservation, tuple[object, ...]] | None = None

    def begin(self, now: float) -> None:
        """Reset for a new session, with nothing reserved."""
        self._now, self._live_grew = now, False
        if self.held:
            self.held, self._views, self._held_now = [], {}, set()
        if self.resources.by_cap:
            self.resources.clear()

    def leave_too_few_slots(self, slots: int, end: float) -> bool:
        """Whether `view(end)` is sure to have fewer free slots than this. It is quicker than making the view."""
        for reservation in self.held:
            if reservation.moment < end and reservation.ledger.free_slots < slots:
                return not self._live_grew
        return False

    def view(self, end: float, caps: Iterable[Cap] = ()) -> Ledger | None:
        """The free resources that a job may use from now until `end` without delaying a reserved job.

        None if no reservation concerns the job, which may then use all that is free.
        """
        overlapping = 0
        for reservation in self.held:
            overlapping += reservation.moment < end
        view = self._views.get(overlapping) if overlapping else None
        if view is None and overlapping:
            view = self._views[overlapping] = self._lowered(self._ledgers.live, self.held[:overlapping])
        for resource_reservation in self.resources.against(caps, end) if caps else ():
            view = (view or self._ledgers.live).with_ceilings(resource_reservation.spare)
        return view

    def allow(self, job: Job, charges: Charges, caps: Collection[Cap]) -> bool:
        """Whether a job may start now with these charges, which the live ledger covers."""
        if not (caps and self.resources.by_cap) and self._are_unreserved(charges):
            return True
        view = self.view(expected_end(job, self._now), caps)
        return view is None or view.covers(charges)

    def _are_unreserved(self, charges: Charges) -> bool:
        """Whether every view is sure to equal the live ledger in the entries that these charges name."""
        for reservation in self.held:
            for _, entry, _ in charges:
                if entry in reservation.entries:
                    return False
        return not self._live_grew

    def _lowered(self, ledger: Ledger, reservations: list[BackfillReservation]) -> Ledger:
        # A future ledger can be below today's only where some reservation is charged.
        view = ledger.copy()
        for reservation in reservations:
            for other in self.held:
                view.lower_to(reservation.ledger, other.charges)
        return view

    def started(self, job: Job, charges: Charges, caps: Collection[Cap], end: float) -> None:
        """Account for a job that has just been charged to the live ledger."""
        for reservation in self.held:
            if reservation.moment < end:
                reservation.ledger.take(charges)
        if caps:
            self.note_overtaking(job, self.needing(caps))
        if self._views and self._are_unreserved(charges):
            for view in self._views.values():
                view.take(charges)
        elif self._views:
            self._lower_views(charges)
        if self.resources.by_cap:
            self.resources.started(charges if caps else (), end)

    def _lower_views(self, charges: Charges) -> None:
        for overlapping, view in self._views.items():
            view.lower_to(self._ledgers.live, charges)
            for reservation in self.held[:overlapping]:
                view.lower_to(reservation.ledger, charges)

    def needing(self, caps: Collection[Cap]) -> list[Job]:
        """The reserved jobs that need any of these caps. A job that takes those caps first overtakes them."""
        return [held.job for held in self.held if held.compiled and not held.compiled.caps.keys().isdisjoint(caps)]

    def note_overtaking(self, overtaker: Job, overtaken: list[Job]) -> None:
        for reserved in overtaken:
            if reserved.state is State.PEND:
                self._running_jobs.overtaken[reserved.key].overtakers.append(overtaker.key)

    def is_overtaken(self, job: Job) -> bool:
        """Whether jobs that backfilled ahead of this one still hold its caps, such as a licence that it will need.

        If so it keeps its host reservation, since they end before that begins.
        """
        overtaken = self._running_jobs.overtaken.get(job.key)
        overtakers = overtaken.overtakers if overtaken else []
        while overtakers and overtakers[-1] not in self._running_jobs.by_key:
            overtakers.pop()
        return bool(overtakers)

    def unreserved_part(self, running_job: RunningJob, charges: Charges, end: float) -> Charges:
        """The charges of a victim that a job running until `end` may take over. Reservations count on the rest."""
        return self._unreserved(charges, running_job.caps, running_job.end, end)

    def unreserved_returning(self, end: float) -> Charges:
        """As `unreserved_part`, of the licences that ended jobs have yet to return."""
        charges = self._running_jobs.returning_charges()
        return self._unreserved(charges, self._ledgers.caps(charges), self._now, end)

    def _unreserved(self, charges: Charges, caps: Iterable[Cap], freed: float, end: float) -> Charges:
        promised: list[Container[LedgerKey]] = [held.places for held in self.held if freed <= held.moment < end]
        promised += [each.spare for each in self.resources.against(caps, end) if freed <= each.moment]
        for places in promised:
            charges = [charge for charge in charges if charge[:2] not in places]
        return charges

    def withhold(self, freed: Ledger, base: Ledger, caps: Iterable[Cap], end: float) -> None:
        """Lower `freed`, which is `base` without all victims, to a bound on what their `unreserved_part`s add up to.

        Where a reservation is charged, only the jobs that outlast its moment can count.
        """
        for held in self.held:
            if not -math.inf < held.moment < end:
                continue
            if held.totals is None:
                held.totals = ChargeTotals(held.ledger)
                held.totals.add([charge for charge in held.charges if charge[0] != GPU_BITS])
            for account, reserved in held.totals.columns():
                entries, before, drained, spare = (
                    each.vector(account)[: len(reserved)] for each in (freed, base, self._ledgers.drained, held.ledger)
                )
                np.minimum(entries, before + (drained - spare - reserved), out=entries, where=reserved > 0)
        freed.recount_slots()
        for reservation in self.resources.against(caps, end):
            for pool in [entry for account, entry in reservation.spare if account == POOLS]:
                later = self._running_jobs.holders[POOLS, pool].after(reservation.moment)
                charges = (charge for _, ending in later for each in ending for charge in each.charges)
                outlasting = sum([amount for account, entry, amount in charges if account == POOLS and entry == pool])
                freed.free[POOLS][pool] = min(freed.free[POOLS][pool], base.free[POOLS][pool] + outlasting)

    def needs_end_of(self, running_job: RunningJob) -> bool:
        """Whether a reservation counts on resources that a running job would keep if it were suspended."""
        return not all(
            held.ledger.covers(
                charge for charge in running_job.charges if charge[0] != SLOTS and charge[:2] in held.places
            )
            for held in self.held
            if running_job.end <= held.moment
        )

    def live_ledger_grew(self) -> None:
        self._live_grew = True
        self._views.clear()

    def holds_for(self, job: Job) -> bool:
        return job.key in self._held_now

    def hold_now(self, job: Job, charges: Charges) -> None:
        """Reserve these amounts from now on, against every later job of the session.

        This is for jobs that wait to resume, or for victims to end. They all share one reservation.
        """
        if not self._held_now:
            self._add(BackfillReservation(job, -math.inf, math.inf, [], self._ledgers.live.copy()))
        self._held_now.add(job.key)
        self.held[0].charges += charges
        self.held[0].entries.update(map(_ENTRY, charges))
        for reservation in self.held:
            reservation.ledger.take(charges)
        self._lower_views(charges)

    def reserve(self, job: Job, compiled: CompiledRequest, open_alternatives: int) -> BackfillReservation | None:
        """Reserve the earliest placement that delays no earlier reservation."""
        if self.held:
            return self._earliest(job, compiled, open_alternatives)
        accounts = self._ledgers.live.free  # a new consumer of a limit adds to them
        basis = (compiled, open_alternatives, self._running_jobs.version, len(accounts), len(accounts[POOLS]))
        if self._kept and self._kept[1] == basis and self._placer.caching:
            kept = self._kept[0]
            if kept.job is job and kept.moment > self._now and kept.end == expected_end(job, kept.moment):
                self.held.append(kept)
                kept.reason = kept.reason if job.indices is None else None  # an array may have lost elements
                return kept
        reservation = self._earliest(job, compiled, open_alternatives)
        self._kept = (reservation, basis) if reservation else None
        return reservation

    def _earliest(self, job: Job, compiled: CompiledRequest, open_alternatives: int) -> BackfillReservation | None:
        """Free the running jobs' resources in order of their ends, until the job fits."""
        calendar, request = self._calendar, job.spec.request
        first = calendar.first_start(compiled, request, self._now) if calendar.is_in_use else self._now
        if first is None:
            return None
        own = calendar.active.get(request.advance_reservation)
        ledger = self._running_jobs.ledger_at(first) if first > self._now else self._ledgers.live.copy()
        last: list[Unschedulable] = []
        for moment in self._placer.worth_trying(
            compiled, ledger, self._future(ledger, first, compiled.min_tasks), last
        ):
            if own and moment >= own.end:
                break
            if moment < first:
                continue
            if not calendar.is_in_use:
                usable = ledger
            elif moment < UNKNOWN_END:
                usable = calendar.narrow(ledger, request, moment, moment)
            else:
                usable = calendar.without_hosts_ending(ledger, self._now + calendar.longest(request))
            if usable.free_slots < compiled.min_tasks:
                last.clear()
                continue
            end = expected_end(job, moment)
            ahead = [other for other in self.held if moment < other.moment < end] if self.held else None
            result = self._placer.on(
                self._lowered(usable, ahead) if ahead else usable,
                compiled,
                open_alternatives,
                usable if compiled.exclusive else ledger,
            )
            if isinstance(result, Placement):
                charges = _with_floors(result) + ([] if usable is ledger else _withheld(result, ledger, usable))
                return self._add(BackfillReservation(job, moment, end, charges, ledger, result, compiled))
            last[:] = [result]
        return None

    def _add(self, reservation: BackfillReservation) -> BackfillReservation:
        reservation.ledger.take(reservation.charges)
        reservation.entries.update(map(_ENTRY, reservation.charges))
        for other in self.held:
            self._kept = None
            if reservation.moment <= other.moment < reservation.end:
                other.ledger.take(reservation.charges)
        insort(self.held, reservation, key=_BY_MOMENT)
        self._views.clear()
        return reservation

    def _future(self, ledger: Ledger, first: float, slots: int) -> Iterator[tuple[float, Charges | None]]:
        """Advance a ledger in time. Yields each moment of change, with what was freed (None if more than that changed).

        If `first` lies ahead, the ledger is already without the running jobs that are due by then.
        Moments at which fewer than `slots` slots are free may be left out.
        """
        by_end, advance_ends = self._running_jobs.by_end, self._calendar.ends
        is_large, start = len(self._ledgers.table.ids) > _ENOUGH_CHARGES, self._now
        may_skip = self._placer.caching and not (self.held or advance_ends or is_large)
        if may_skip and ledger.free_slots < slots and by_end.ends:
            start = max(start, by_end.first_with_slots(slots - ledger.free_slots))
        moments: Iterator[_Moment] = by_end.after(first) if first > self._now else by_end.by_moment(start)
        if self.held or advance_ends:
            moments = self._with_reserved_moments(moments)
        if self._running_jobs.returning:
            ledger.give(returning := self._running_jobs.returning_charges())
            if not self.held:
                yield self._now, returning
        # Thousands may be due at one moment on a large cluster, where the first few usually make room. To leave the
        # others out only understates what is spare.
        # That also holds ahead of the jobs that wait for an advance reservation to end.
        is_alone = not self.held or self.held[0].moment in advance_ends
        enough = _ENOUGH_CHARGES if is_large and is_alone else math.inf
        for moment, ending in moments:
            if self.held and moment >= self.held[0].moment:
                enough = math.inf
            freed: list[Charge] = []
            for holder in ending:
                freed += holder.charges
                if len(freed) > enough:
                    ledger.give(freed)
                    yield moment, freed
                    freed, enough = [], 2 * enough
            ledger.give(freed)
            only_freed = moment not in advance_ends
            for held in self.held:
                if max(held.moment, self._now) == moment:
                    ledger.take(held.charges)
                    only_freed = False
            yield moment, freed if only_freed else None

    def _with_reserved_moments(self, running: Iterator[_Moment]) -> Iterator[_Moment]:
        """Add the moments at which a reserved job starts or ends, or an advance reservation ends."""
        reserved: list[_Moment] = [(max(held.moment, self._now), ()) for held in self.held]
        reserved += [(self._now, ())] if self._running_jobs.returning else []
        # Reserved jobs of unknown length are younger than any that runs, so they end after all of those.
        reserved += [
            (held.end if held.end < math.inf else 2 * UNKNOWN_END + n, [held]) for n, held in enumerate(self.held)
        ]
        every = merge(running, sorted(reserved, key=_WHEN), zip(self._calendar.ends, repeat(())), key=_WHEN)
        for moment, together in groupby(every, _WHEN):
            yield moment, chain.from_iterable([ending for _, ending in together])


def _withheld(placement: Placement, ledger: Ledger, usable: Ledger) -> list[Charge]:
    """The free slots on a placement's hosts that advance reservations keep from it. No other job may count on them."""
    hosts = {host for account, host, _ in placement.charges if account == SLOTS}
    return [(SLOTS, host, ledger.free[SLOTS][host] - usable.free[SLOTS][host]) for host in sorted(hosts)]


def _with_floors(placement: Placement) -> list[Charge]:
    """A placement's charges, plus what must also stay free for `select[mem>...]` to hold when the job starts."""
    needed: dict[tuple[int, int], int] = {}
    for check, host in placement.checks:
        if check.floor:
            account, amount = check.floor
            needed[account, host] = max(amount, needed.get((account, host), 0))
    if not needed:
        return [*placement.charges]
    for account, host, amount in placement.charges:
        if (account, host) in needed:
            needed[account, host] -= amount
    return [*placement.charges, *((account, host, amount) for (account, host), amount in needed.items() if amount > 0)]
