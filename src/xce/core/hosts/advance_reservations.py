"""Adds, changes and deletes advance reservations, and ends or releases their jobs when they end."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from xce.config.advance_reservations import check_length, check_policy, configured, is_for, reserved_by_others
from xce.config.schema import Config
from xce.core.job_kinds import Lifecycles
from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.lifecycle import kill_term
from xce.core.jobs.store import JobStore
from xce.core.outbox import Outbox
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.advance_reservation import (
    MAX_PER_CREATOR,
    MAX_RESERVATIONS,
    WHOLE_HOST,
    AdvanceReservation,
    StoredReservations,
)
from xce.model.audit import RESERVATION
from xce.model.errors import NotPermitted, XceError
from xce.model.job import Ending, EventKind, Job, State, Term
from xce.model.selection import JobRef
from xce.model.spec import Request
from xce.util.text import counted

Audit = Callable[[str, str, str, str, str, str], None]  # `Controller.audit`


class AdvanceReservations:
    """The cluster's advance reservations: those of the configuration, with what commands have done over them.

    A command's change to a configured reservation lasts until its table changes.
    """

    def __init__(
        self,
        stored: StoredReservations,
        scheduler: Scheduler,
        store: JobStore,
        eligibility: Eligibility,
        lifecycles: Lifecycles,
        timers: Timers,
        outbox: Outbox,
        audit: Audit,
    ) -> None:
        self.stored, self._scheduler, self._store, self._eligibility = stored, scheduler, store, eligibility
        self._lifecycles, self._timers, self._outbox, self._audit = lifecycles, timers, outbox, audit
        self._next_review: float | None = None
        self.by_id: dict[str, AdvanceReservation] = {}
        self._load()
        scheduler.set_advance_reservations(self.by_id)

    def _load(self) -> None:
        config, stored = self._scheduler.config, self.stored
        tables = {name: msgpack.encode(table) for name, table in config.advance_reservations.items()}
        for id in {*stored.overridden, *(tables.keys() & stored.by_id)}:
            if stored.overridden.get(id) != tables.get(id):
                stored.overridden.pop(id, None)
                stored.by_id.pop(id, None)
                self._outbox.changes.advance_reservations = stored
        self.by_id = {id: configured(config, id) for id in tables if id not in stored.overridden} | stored.by_id

    def reconfigure(self) -> None:
        before = self.by_id
        self._load()
        for id, reservation in before.items():
            if reservation.users and not (id in self.by_id and self.by_id[id].users):
                self._release_jobs(id, "", "was removed from the configuration", end_running=False)
        self._release_former_users("")
        if before or self.by_id:
            self.review()

    def follow_host(self, config: Config, name: str) -> None:
        """Update the configured reservations for a configuration that differs only in this host."""
        for id, table in config.advance_reservations.items():
            if id in self.by_id and id not in self.stored.by_id:
                hosts = self.by_id[id].hosts
                is_member = name in config.hosts and (not table.hosts or config.is_host_among(name, table.hosts))
                if is_member != (name in hosts):
                    hosts = hosts | {name: table.slots.get(name, WHOLE_HOST)}
                    if not is_member:
                        del hosts[name]
                    self.by_id[id] = replace(self.by_id[id], hosts=hosts)

    # The passing of time

    def review(self) -> None:
        """Act on the reservations that have begun or ended, and set a timer for the next that does."""
        now, utc_offset = self._timers.now, self._scheduler.utc_offset
        edges = []
        for id, reservation in list(self.by_id.items()):
            if occurrence := reservation.occurrence(now, utc_offset):
                edges.append(occurrence.begin if occurrence.begin > now else occurrence.end)
                continue
            del self.by_id[id]
            if reservation.users:
                self._release_jobs(id, "", "has expired", end_running=not reservation.is_open)
            if self.stored.by_id.pop(id, None):
                self._record("", reservation, "expired")
        for job in self._started() if any(each.users and each.windows for each in self.by_id.values()) else ():
            own = self.by_id.get(job.spec.request.advance_reservation)
            if own and self._has_ended_for(job, own):
                self._release(job, "", f"The window of advance reservation {own.id} has closed.", end=not own.is_open)
        self._scheduler.set_advance_reservations(self.by_id)
        if edges and min(edges) != self._next_review:
            self._next_review = min(edges)
            self._timers.at(self._next_review, partial(self._on_timer, self._next_review))

    def _on_timer(self, moment: float) -> None:
        if moment == self._next_review:
            self._next_review = None
            self.review()

    def _has_ended_for(self, job: Job, own: AdvanceReservation) -> bool:
        """Whether the occurrence in which a job started is over. brun may start a job ahead of its occurrence."""
        assert job.run
        now, utc_offset = self._timers.now, self._scheduler.utc_offset
        first = own.occurrence(job.run.started, utc_offset)
        if job.spec.sweep or not first or (first.end > now and not job.run.forced_by):  # a sweep may have paused
            return not own.is_active(now, utc_offset)
        return first.end <= now

    def _started(self) -> list[Job]:
        """The started jobs, sweeps and chunks that have a reservation."""
        running = (each.job for each in self._scheduler.scheduler_state.running_jobs.by_key.values())
        sweeps = (sweep.job for sweep in self._lifecycles.sweeps.states.values() if sweep.job.run)
        return [job for job in (*sweeps, *running) if job.spec.request.advance_reservation]

    def _release_jobs(self, id: str, by: str, what: str, *, end_running: bool) -> None:
        """Make the waiting jobs of a reservation that is gone ordinary ones, and end or keep those that run."""
        self._release_matching(lambda request: request.advance_reservation == id, by, what, end_running=end_running)

    def _release_former_users(self, by: str) -> None:
        """Make ordinary jobs of those whose owners may no longer use their reservations."""

        def is_barred(request: Request) -> bool:
            own = self.by_id.get(request.advance_reservation)
            return own is not None and not is_for(self._scheduler.config, own, request.user)

        if any(each.users for each in self.by_id.values()):
            self._release_matching(is_barred, by, "is no longer for its owner", end_running=False)

    def _release_matching(self, matches: Callable[[Request], bool], by: str, what: str, *, end_running: bool) -> None:
        def why(job: Job) -> str:
            return f"Advance reservation {job.spec.request.advance_reservation} {what}."

        for job in self._started():
            if matches(job.spec.request):
                self._release(job, by, why(job), end=end_running)
        self._store.unpack_where(matches)
        for job in [job for job in self._store.unpacked() if not job.run and matches(job.spec.request)]:
            taken = self._eligibility.withdraw_elements(job, JobRef(job.id))
            self._detach(taken, by, why(taken))
            self._eligibility.admit(taken)

    def _release(self, job: Job, by: str, why: str, *, end: bool) -> None:
        lifecycle = self._lifecycles.of(job)
        if not end:
            self._detach(job, by, why)
            lifecycle.modified(job, limits_changed=False)
        elif not job.ending:
            lifecycle.terminate(job, Ending(kill_term(by, job) if by else Term.DEADLINE, State.EXIT, why, by))

    def _detach(self, job: Job, by: str, why: str) -> None:
        job.spec = replace(job.spec, request=replace(job.spec.request, advance_reservation=""))
        self._lifecycles.of(job).add_event(job, EventKind.MODIFIED, by, why)

    # Commands

    def add(self, by: str, wanted: AdvanceReservation, *, may_overlap: bool) -> AdvanceReservation:
        if wanted.id in self.by_id or wanted.id in self._scheduler.config.advance_reservations:
            raise XceError(f"{wanted.id}: The specified reservation name is already in use")
        if len(self.by_id) >= MAX_RESERVATIONS:
            raise XceError(f"A cluster may have {MAX_RESERVATIONS:,} advance reservations")
        own = Counter(each.creator for each in self.by_id.values())[by]
        if own >= MAX_PER_CREATOR and by not in self._scheduler.config.admins:
            raise XceError(f"A user may create {MAX_PER_CREATOR} advance reservations")
        self._check(by, wanted, may_overlap)
        wanted = replace(wanted, id=wanted.id or self._new_id(wanted), creator=by)
        self._save(by, wanted, "created")
        return wanted

    def _new_id(self, wanted: AdvanceReservation) -> str:
        name, tables = wanted.users[0] if wanted.users else "system", self._scheduler.config.advance_reservations
        number = self.stored.next_numbers.get(name, 0)
        while (id := f"{name}#{number}") in self.by_id or id in tables:
            number += 1
        self.stored.next_numbers[name] = number + 1
        return id

    def modify(
        self, by: str, id: str, change: Callable[[AdvanceReservation], AdvanceReservation], *, may_overlap: bool
    ) -> None:
        old, now, utc_offset = self._changeable(by, id), self._timers.now, self._scheduler.utc_offset
        new = change(old)
        if bool(new.users) != bool(old.users):
            raise XceError(f"{id}: " + ("It must keep a user" if old.users else "A system reservation has no users"))
        if is_moved := (new.begin, new.end, new.windows) != (old.begin, old.end, old.windows):
            was, will_be = old.occurrence(now, utc_offset), new.occurrence(now, utc_offset)
            if was and will_be and was.begin <= now and will_be.begin != was.begin:
                raise XceError(f"{id}: The start time of an active reservation cannot be changed")
        hosts = self._scheduler.config.hosts.values()
        if is_moved or any(new.slots_on(host.name, host.slots) > old.slots_on(host.name, host.slots) for host in hosts):
            self._check(by, new, may_overlap)
        self._save(by, new, "modified")
        if new.users != old.users:
            self._release_former_users(by)

    def delete(self, by: str, id: str, *, keep_jobs: bool) -> None:
        old = self._changeable(by, id)
        del self.by_id[id]
        self.stored.by_id.pop(id, None)
        self._record(by, old, "deleted")
        if old.users:
            self._release_jobs(id, by, "was deleted", end_running=not (keep_jobs or old.is_open))
        self.review()

    def _changeable(self, by: str, id: str) -> AdvanceReservation:
        reservation = self._scheduler.known_advance_reservation(id)
        if by != reservation.creator and by not in self._scheduler.config.admins:
            raise NotPermitted(f"{id}: User permission denied")
        return reservation

    def _check(self, by: str, wanted: AdvanceReservation, may_overlap: bool) -> None:
        """Raise unless the user may have these hosts at these times, and no other reservation has them."""
        config, now, utc_offset = self._scheduler.config, self._timers.now, self._scheduler.utc_offset
        try:
            check_length([(wanted.begin, wanted.end)], wanted.windows)
        except ValueError as error:
            raise XceError(f"Bad time specification: {error}") from None
        if not wanted.occurrence(now, utc_offset):
            raise XceError("Bad time specification: the end time has passed")
        check_policy(config, by, wanted, now, utc_offset)
        if may_overlap and not wanted.users:
            return
        by_others = reserved_by_others(config, wanted, self.by_id.values(), now, utc_offset)
        for host, (taken, other) in sorted(by_others.items()):
            capacity = config.hosts[host].slots
            if taken + wanted.slots_on(host, capacity) > capacity:
                advice = "" if wanted.users else "; -f overrides it"
                raise XceError(f"{host}: Reservation {other} has slots of this host at the same time{advice}")

    def _save(self, by: str, reservation: AdvanceReservation, action: str) -> None:
        self.by_id[reservation.id] = self.stored.by_id[reservation.id] = reservation
        self._record(by, reservation, action)
        self.review()

    def _record(self, by: str, reservation: AdvanceReservation, action: str) -> None:
        """Have a change committed, and add it to the audit log."""
        config, id = self._scheduler.config, reservation.id
        if id in config.advance_reservations:
            self.stored.overridden[id] = msgpack.encode(config.advance_reservations[id])
        self._outbox.changes.advance_reservations = self.stored
        hosts = [host for host in reservation.hosts if host in config.hosts]
        slots = sum(reservation.slots_on(host, config.hosts[host].slots) for host in hosts)
        where = f"{counted(slots, 'slot')} on {hosts[0] if len(hosts) == 1 else counted(len(hosts), 'host')}"
        when = reservation.time_window(self._scheduler.utc_offset, year=True)
        detail = f"{where} for {' '.join(reservation.users) or 'maintenance'}, {when}" + ", open" * reservation.is_open
        detail += f", disabled in {counted(len(reservation.disabled), 'period')}" * bool(reservation.disabled)
        self._audit(by, RESERVATION, id, action, reservation.description, detail)
