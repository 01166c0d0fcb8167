"""The calendar of advance reservations and hosts' end times, which limit the slots that a job may use by its run."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from xce.config.schema import Host
from xce.config.times import WEEK
from xce.core.scheduler.placement.placer import Placer
from xce.core.scheduler.request.compiled import CompiledRequest, Placement, expected_length
from xce.core.scheduler.resources.end_times import HostJobs, RunningJob
from xce.core.scheduler.resources.hosts import Counts, Floats, HostTable, Mask, resized
from xce.core.scheduler.resources.ledger import SLOTS, Charges, Ledger, ResourceLedgers
from xce.core.scheduler.resources.running import RunningJobs
from xce.model.advance_reservation import AdvanceReservation, Occurrence, distinct_occurrences, overlaps
from xce.model.reasons import Code
from xce.model.spec import Request

EVERY_JOB = math.inf  # as `ended_by`: leave out all running jobs
_TOTALS_CACHED = 64  # for each host
_VIEWS_CACHED = 256
_LOOK_AHEAD = 5 * WEEK  # the end of a recurring reservation is tried as a start time for this long
_SINCE = attrgetter("since")


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    """An advance reservation, with its hosts by id."""

    reservation: AdvanceReservation
    hosts: Mask
    whole: Counts  # the hosts of which it has every slot
    partial: dict[int, int]  # its slots on the others


class _Step(NamedTuple):
    """From `moment`, the reservations on a partly reserved host leave only `spare` slots to other jobs."""

    moment: float
    host: int
    spare: int


@dataclass(slots=True)
class _Outlook:
    """The reservations that lie ahead of a job that starts from `since` until the first of them ends."""

    since: float
    until: float
    coming: list[tuple[Occurrence, Entry]]  # each reservation's current or next occurrence, in order
    steps: list[_Step]  # in order
    moments: list[float]  # of both. Jobs that end between the same two meet the same reservations
    ceilings: dict[int, Counts] = field(default_factory=dict)  # cached for whole hosts, by the moments passed


class Calendar:
    """The advance reservations, and what they leave to a job.

    A job of a reservation may use only its slots, and only while it is active. Any other job must leave free all the
    slots that are reserved at any time in its expected run. A job of unknown length counts `assumed_run_time`.

    No job may start on a host whose end time comes before the job's run limit.
    """

    def __init__(self, ledgers: ResourceLedgers, running_jobs: RunningJobs, placer: Placer) -> None:
        self._ledgers, self._running_jobs, self._placer = ledgers, running_jobs, placer
        self._capacity, self._assumed = ledgers.idle.vector(SLOTS), ledgers.table.config.assumed_run_time
        self.entries: dict[str, Entry] = {}
        self.is_in_use = False  # whether there are reservations or end times. If not, sessions call no method
        self.has_been_in_use = False
        self.active: dict[str, Occurrence] = {}
        self.version = 0
        self._read_end_times()
        self.update({}, 0, 0)

    def _read_end_times(self) -> None:
        self.end_times: Floats = self._ledgers.table.derived("end time", float, lambda: _end_time)  # by host
        ending = np.flatnonzero(self.end_times < math.inf)
        self._by_end_time = ending[np.argsort(self.end_times[ending])]  # the hosts that have one
        self._sorted_end_times: list[float] = self.end_times[self._by_end_time].tolist()

    def reset_host(self, host: int, name: str, reservations: Mapping[str, AdvanceReservation]) -> None:
        """Follow `HostTable.set_host`. The reservations differ from the earlier ones at most in this host."""
        table, was_in_use = self._ledgers.table, self.has_been_in_use
        self._capacity = self._ledgers.idle.vector(SLOTS)
        self._read_end_times()
        self.entries = {id: _with_host(e, reservations[id], table, host, name) for id, e in self.entries.items()}
        self._reset_caches()
        self.version += self.has_been_in_use != was_in_use
        for_users = [e for e in self.entries.values() if e.reservation.users and host < table.size and e.hosts[host]]
        if for_users:
            self._running_jobs.by_host[host] = HostJobs(any(host in entry.partial for entry in for_users))

    def update(self, reservations: Mapping[str, AdvanceReservation], now: float, utc_offset: float) -> None:
        """Call when a reservation has changed, begun or ended."""
        table, earlier = self._ledgers.table, self.entries
        self.entries = {
            id: earlier[id] if id in earlier and earlier[id].reservation is each else _entry(each, table)
            for id, each in reservations.items()
        }
        self.utc_offset, self._updated, self.version = utc_offset, now, self.version + 1
        self._reset_caches()
        self.active = {entry.reservation.id: each for each, entry in self._current.coming if each.begin <= now}
        for_users = {id: entry for id, entry in self.entries.items() if entry.reservation.users}
        hosts = {host: False for entry in for_users.values() for host in entry.whole.tolist()}
        hosts |= {host: True for entry in for_users.values() for host in entry.partial}
        closing = {id: each.end for id, each in self.active.items() if id in for_users and not reservations[id].is_open}
        self._running_jobs.follow_advance_reservations(hosts, closing, now)

    def _reset_caches(self) -> None:
        self.is_in_use = bool(self.entries or self._sorted_end_times)
        self.has_been_in_use |= self.is_in_use
        self._ledgers.table.reserved_hosts = {id: e.hosts for id, e in self.entries.items() if e.reservation.users}
        self._current = self._new_outlook(self._updated)
        self._ends: dict[float, None] | None = None if self.entries else {}
        self._outlooks: list[_Outlook] = []  # later ones, in order
        self._views: dict[tuple[str, int, int], Ledger] = {}
        self._stopped: dict[tuple[CompiledRequest, int, int], bool] = {}
        self._first_starts: dict[tuple[CompiledRequest, float, float], float | None] = {}
        self._ceilings_now: dict[int, Counts | None] = {}
        self._views_basis, self._host_version, self._shared_version = (-1, -1), -1, -1

    # Times

    @property
    def coming(self) -> list[tuple[Occurrence, Entry]]:
        """Each reservation's current or next occurrence, in order."""
        return self._current.coming

    @property
    def ends(self) -> Collection[float]:
        """The coming times at which a reservation ends, in order, and so at which a job might begin to fit."""
        if self._ends is None:
            reservations = [entry.reservation for entry in self.entries.values()]
            found = distinct_occurrences(reservations, self._updated, self.utc_offset, _LOOK_AHEAD)
            self._ends = dict.fromkeys(sorted(occurrence.end for occurrence, _ in found))
        return self._ends

    def length(self, request: Request, run_time: float = 0) -> float:
        """How much longer a job is taken to run."""
        left = (expected_length(request) or 0) - run_time
        return left if left > 0 else self._assumed

    def longest(self, request: Request) -> float:
        """How long a host must last for a job. An estimate counts only if there is no run limit."""
        return request.run_limit or request.run_estimate or self._assumed

    def hosts_ending(self, request: Request, start: float) -> int:
        """How many hosts would end before a job that starts at this time."""
        return bisect_left(self._sorted_end_times, start + self.longest(request)) if self._sorted_end_times else 0

    def reservation_of(self, request: Request) -> str:
        """The id of the job's reservation, or empty. A finished job that is requeued may name one that is gone."""
        return request.advance_reservation if request.advance_reservation in self._ledgers.table.reserved_hosts else ""

    def chief_moments(self, now: float, most: int) -> list[float]:
        """Up to `most` of the coming begins, spread evenly over the hosts that they take, and as many end times."""
        later = [(each.begin, len(entry.reservation.hosts)) for each, entry in self.coming if each.begin > now]
        taken = list(accumulate(hosts for _, hosts in later))
        shares = range(1, most + 1) if later else ()
        moments = {later[bisect_left(taken, taken[-1] * share // most)][0] for share in shares}
        ends = self._sorted_end_times
        if coming := len(ends) - bisect_right(ends, now):
            moments |= {ends[-1 - coming * share // most] for share in range(most)}
        return sorted(moments)

    def _outlook(self, start: float) -> _Outlook:
        if start < self._current.until:
            return self._current
        at = bisect_right(self._outlooks, start, key=_SINCE)
        if not at or self._outlooks[at - 1].until <= start:
            self._outlooks.insert(at, self._new_outlook(start))
            at += 1
        return self._outlooks[at - 1]

    def _new_outlook(self, start: float) -> _Outlook:
        coming = [
            (each, e) for e in self.entries.values() if (each := e.reservation.occurrence(start, self.utc_offset))
        ]
        coming.sort(key=lambda item: item[0])
        sharing: dict[int, list[tuple[Occurrence, Entry]]] = {}
        for occurrence, entry in coming:
            for host in entry.partial:
                sharing.setdefault(host, []).append((occurrence, entry))
        steps = sorted(step for host, entries in sharing.items() for step in self._steps(host, entries, start))
        moments = sorted({each.begin for each, _ in coming} | {step.moment for step in steps})
        return _Outlook(start, min((each.end for each, _ in coming), default=math.inf), coming, steps, moments)

    def _steps(self, host: int, sharing: list[tuple[Occurrence, Entry]], start: float) -> Iterator[_Step]:
        """The moments at which more of a host is reserved than at any earlier one. Running jobs only get fewer."""
        name, capacity, most = self._ledgers.table.names[host], int(self._capacity[host]), 0
        reservations = [entry.reservation for _, entry in sharing]
        alone = [(sharing[0][0].begin, reservations)]
        for moment, active in overlaps(reservations, start, self.utc_offset) if len(sharing) > 1 else alone:
            if (reserved := sum(each.hosts[name] for each in active)) > most:
                most = reserved
                yield _Step(moment, host, capacity - reserved)

    # What a job may use

    def ceiling(
        self, id: str, start: float, end: float, ended_by: float = -math.inf, gone: Container[RunningJob] = ()
    ) -> Counts | None:
        """The most slots that a job may take on each host for this period, or None if no reservation concerns it.

        `id` is the job's reservation, or empty. The running jobs that are `gone`, or due by `ended_by`, do not count.
        """
        outlook = self._outlook(start)
        if id:
            return self._ceiling_within(id, outlook, start, end, ended_by, gone)
        if not (passed := bisect_left(outlook.moments, end)):
            return None
        if (ceiling := outlook.ceilings.get(passed)) is None:
            ceiling = self._capacity.copy()
            for occurrence, entry in outlook.coming:
                if occurrence.begin < end:
                    ceiling[entry.whole] = 0
            if outlook is self._current:
                outlook.ceilings[passed] = ceiling
        ceiling = ceiling.copy() if outlook.steps else ceiling
        for moment, host, spare in outlook.steps:
            if moment >= end:
                break
            if ended_by < EVERY_JOB:
                spare -= self._in_use(host, "", max(moment, ended_by) if moment > start else ended_by, gone)
            if spare < ceiling[host]:
                ceiling[host] = spare
        return ceiling

    def _ceiling_within(
        self, id: str, outlook: _Outlook, start: float, end: float, ended_by: float, gone: Container[RunningJob]
    ) -> Counts:
        own, active, ceiling = self.entries[id], self.active.get(id), np.zeros_like(self._capacity)
        if active is None or start >= active.end:
            return ceiling
        ceiling[own.whole] = self._capacity[own.whole]
        for host, slots in own.partial.items():
            ceiling[host] = slots - self._in_use(host, id, ended_by, gone)
        end = end if own.reservation.is_open else min(end, active.end)
        for occurrence, entry in outlook.coming:
            if occurrence.begin < end and not entry.reservation.users:
                ceiling[entry.whole] = 0
        return ceiling

    def without_hosts_ending(self, ledger: Ledger, end: float) -> Ledger:
        """A view of the ledger with no slots on the hosts that end before this time. Without any, the ledger itself."""
        count = bisect_left(self._sorted_end_times, end)
        return ledger.without_slots_on(self._by_end_time[:count]) if count else ledger

    def _in_use(self, host: int, id: str, after: float, gone: Container[RunningJob]) -> int:
        """The slots that are in use beyond a time by an active reservation's jobs or, without `id`, by all others."""
        on_host = self._running_jobs.by_host[host]
        if gone or (total := on_host.totals.get((id, after))) is None:
            total = 0
            for running_job, slots in on_host.slots.items():
                own = running_job.job.spec.request.advance_reservation
                if running_job.end > after and (own if own in self.active else "") == id and running_job not in gone:
                    total += slots
            if not gone and len(on_host.totals) < _TOTALS_CACHED:
                on_host.totals[id, after] = total
        return total

    def narrow(
        self,
        ledger: Ledger,
        request: Request,
        start: float,
        ended_by: float = -math.inf,
        gone: Container[RunningJob] = (),
    ) -> Ledger:
        """A view of the ledger with only the slots that the job may use if it starts then. See `ceiling`."""
        ceiling = self.ceiling(self.reservation_of(request), start, start + self.length(request), ended_by, gone)
        return self.without_hosts_ending(ledger.with_slots_up_to(ceiling), start + self.longest(request))

    def free(self, request: Request, now: float) -> Ledger:
        """`narrow` of the live ledger, cached."""
        live, basis = self._ledgers.live, (self._running_jobs.version, len(self._ledgers.live.free))
        if basis != self._views_basis or len(self._views) > _VIEWS_CACHED:
            self._views, self._views_basis = {}, basis
        id, end = self.reservation_of(request), now + self.length(request)
        key = (id, passed := bisect_left(self._current.moments, end), self.hosts_ending(request, now))
        if key not in self._views:
            ceiling = self.ceiling(id, now, end) if id else self._ceiling_now(passed, now, end)
            self._views[key] = self.without_hosts_ending(live.with_slots_up_to(ceiling), now + self.longest(request))
        return self._views[key]

    def _ceiling_now(self, passed: int, now: float, end: float) -> Counts | None:
        if self._shared_version != self._running_jobs.shared_version:
            self._ceilings_now, self._shared_version = {}, self._running_jobs.shared_version
        if passed not in self._ceilings_now:
            self._ceilings_now[passed] = self.ceiling("", now, end)
        return self._ceilings_now[passed]

    def cause(self, request: Request, now: float) -> Code:
        """The cause of waiting of a job that the calendar keeps from free slots."""
        is_reserved = self.reservation_of(request) or bisect_left(self._current.moments, now + self.length(request))
        return Code.ADVANCE_RESERVATION if is_reserved or not self.hosts_ending(request, now) else Code.HOST_ENDS

    def usable(self, view: Ledger | None, request: Request, now: float) -> Ledger | None:
        """Narrow a view of the live ledger, for which None stands too. Returns `view` if nothing is taken from it."""
        free = self.free(request, now)
        if free is self._ledgers.live:
            return view
        return view.with_slots_up_to(free.vector(SLOTS)) if view else free

    def fits_now(self, compiled: CompiledRequest, alternatives: int, request: Request, now: float) -> bool:
        return self.fits(self._ledgers.live, compiled, alternatives, self.free(request, now))

    def fits(self, ledger: Ledger, compiled: CompiledRequest, alternatives: int, narrowed: Ledger) -> bool:
        """Whether a request fits a narrowed view of a ledger. `select` tests the hosts as they are."""
        if narrowed.free_slots < compiled.min_tasks:
            return False
        found = self._placer.on(narrowed, compiled, alternatives, narrowed if compiled.exclusive else ledger)
        return isinstance(found, Placement) and narrowed.covers(found.charges)

    def fits_empty(self, ledger: Ledger, compiled: CompiledRequest, request: Request, start: float) -> bool:
        """Whether a job could start at this time, on a ledger that has no jobs."""
        return self.fits(ledger, compiled, len(compiled.alternatives), self.narrow(ledger, request, start, EVERY_JOB))

    # Jobs that wait for a reservation to end

    def stops(self, compiled: CompiledRequest, request: Request, now: float) -> bool:
        """Whether the calendar would keep a job from starting now even if every other job ended."""
        key = (
            compiled,
            bisect_left(self._current.moments, now + self.length(request)),
            self.hosts_ending(request, now),
        )
        if not (key[1] or key[2]):
            return False
        if self._host_version != self._running_jobs.host_version:
            self._stopped, self._first_starts, self._host_version = {}, {}, self._running_jobs.host_version
        if key not in self._stopped:
            self._stopped[key] = not self.fits_empty(self._ledgers.drained, compiled, request, now)
        return self._stopped[key]

    def first_start(self, compiled: CompiledRequest, request: Request, now: float) -> float | None:
        """The first time at which a job could start if every other job ended. None if there is no such time."""
        if not self.stops(compiled, request, now):
            return now
        key = (compiled, self.length(request), self.longest(request))
        if key not in self._first_starts:
            ends = () if self.reservation_of(request) else self.ends
            fitting = (end for end in ends if self.fits_empty(self._ledgers.drained, compiled, request, end))
            self._first_starts[key] = next(fitting, None)
        return self._first_starts[key]

    # Started jobs

    def may_continue(self, running_job: RunningJob, slots: Charges, request: Request, now: float) -> bool:
        """Whether a started job may have these slots for the rest of the run that `request` gives it."""
        end = now + self.length(request, running_job.job.run_time(now))
        return _covers(self.ceiling(self.reservation_of(request), now, end, gone=(running_job,)), slots)

    def may_resume(self, running_job: RunningJob, slots: Charges, now: float) -> bool:
        """As `may_continue`. A job that is too long for every gap between reservations avoids only the active ones."""
        job, request = running_job.job, running_job.job.spec.request
        if self.may_continue(running_job, slots, request, now):
            return True
        if self.reservation_of(request) or not _covers(self.ceiling("", now, now + 1), slots):
            return False
        left = self.length(request, job.run_time(now))
        return not any(_covers(self.ceiling("", end, end + left, EVERY_JOB), slots) for end in self.ends)

    def other_jobs_on(self, id: str) -> Iterator[RunningJob]:
        """The jobs of no active reservation that have slots on this one's hosts. A job may come more than once."""
        entry, by_host = self.entries[id], self._running_jobs.by_host
        for host in (*entry.whole.tolist(), *entry.partial):
            if self._in_use(host, "", -math.inf, ()):
                jobs = by_host[host].slots
                yield from (each for each in jobs if each.job.spec.request.advance_reservation not in self.active)

    def used(self, id: str) -> dict[str, int]:
        """The slots that an active reservation's jobs have, by host."""
        entry, names = self.entries[id], self._ledgers.table.names
        hosts = (*entry.whole.tolist(), *entry.partial) if id in self.active and entry.reservation.users else ()
        return {names[host]: self._in_use(host, id, -math.inf, ()) for host in hosts}


def _entry(reservation: AdvanceReservation, table: HostTable) -> Entry:
    slots = {table.ids[name]: count for name, count in reservation.hosts.items() if name in table.ids}
    partial = {host: count for host, count in slots.items() if 0 < count < table.hosts[host].slots}
    hosts = np.zeros(table.size, np.bool_)
    hosts[list(slots)] = True
    return Entry(reservation, hosts, np.array([host for host in slots if host not in partial], np.int64), partial)


def _with_host(entry: Entry, reservation: AdvanceReservation, table: HostTable, host: int, name: str) -> Entry:
    """The entry after one host was added, changed or removed."""
    hosts, whole, partial = resized(entry.hosts, table.size), entry.whole[entry.whole != host], entry.partial.copy()
    partial.pop(host, None)
    is_reserved = name in table.ids and name in reservation.hosts
    if host < table.size:
        hosts[host] = is_reserved
    if is_reserved and 0 < reservation.hosts[name] < table.hosts[host].slots:
        partial[host] = reservation.hosts[name]
    elif is_reserved:
        whole = np.append(whole, host)
    return Entry(reservation, hosts, whole, partial)


def _end_time(host: Host) -> float:
    return math.inf if host.ends_at is None else host.ends_at


def _covers(ceiling: Counts | None, charges: Charges) -> bool:
    wanted: dict[int, int] = {}
    for account, host, amount in charges:
        if account == SLOTS:
            wanted[host] = wanted.get(host, 0) + amount
    return ceiling is None or all(amount <= ceiling[host] for host, amount in wanted.items())
