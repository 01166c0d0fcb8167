"""The controller, through which every event enters the core. Journal changes and orders come out at `drain`."""

import gc
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from itertools import islice, takewhile
from typing import Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from xce.config.schema import Config, Host
from xce.core.queries import Queries
from xce.core.reconfiguration import apply_config, apply_host
from xce.core.scheduler.diagnostics.trace import TraceRecord
from xce.core.scheduler.plugins import Factories
from xce.core.scheduler.scheduler import Scheduler
from xce.core.sweeps.programs import advertise_program
from xce.core.wiring import Parts
from xce.model.advance_reservation import AdvanceReservation
from xce.model.audit import HOST, JOB_GROUP, QUEUE, AuditEvent
from xce.model.changes import Changes, ClusterState, History, Snapshot, UnixMembers
from xce.model.errors import NotPermitted
from xce.model.job import Job, Outcome, State, Term
from xce.model.job_groups import default_group
from xce.model.licences import FeatureUse
from xce.model.orders import AttemptId, Order, Report
from xce.model.rerun import RerunClass
from xce.model.selection import JobRef, Selection
from xce.model.spec import JobSpec
from xce.model.sweep import Offer
from xce.model.tracing import TraceSettings

_P = ParamSpec("_P")
_R = TypeVar("_R")

_OBSERVER_HOOKS = ("job_updated", "queue_updated", "usage_reported")


def _write_request(method: Callable[Concatenate["Controller", _P], _R]) -> Callable[Concatenate["Controller", _P], _R]:
    """Mark a method as a user's request to change the cluster, which `Controller.write_count` counts."""

    @wraps(method)
    def counted(self: "Controller", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        self._write_count += 1
        return method(self, *args, **kwargs)

    return counted


class Controller(Queries):
    """Applies events to the cluster's state: time, scheduling sessions, hosts' reports and users' requests.

    It adds the methods that change the state to the read-only `Queries`, and so implements `Cluster`. The changes that
    `drain` returns must be in the history before the controller is used again.
    """

    def __init__(
        self,
        config: Config,
        history: History,
        now: float,
        snapshot: Snapshot | None = None,
        utc_offset: float = 0,
        plugins: Factories | None = None,
        *,
        chunks_expire: bool = True,
        review_limit: float = math.inf,
        polls_licences: bool = False,
        has_elims: bool = False,
        has_providers: bool = True,
        packs_jobs: bool = False,
    ) -> None:
        """`chunks_expire` is false with simulated hosts, which send no progress reports for a sweep's chunks.

        One event releases or ends at most `review_limit` dependants, and a reload gives that many jobs their new
        defaults. The rest follow before the next session.
        With `polls_licences`, the caller passes licence servers' answers to `report_licence`.
        With `has_elims`, a dynamic resource has no value until `report_elim` gives it one.
        Without `has_providers`, nothing will ask for elastic hosts, so a job that needs one can never run.
        With `packs_jobs`, the caller calls `pack_jobs` regularly.
        """
        snapshot = snapshot or Snapshot(ClusterState(), ())
        self._parts = parts = Parts(
            config,
            history,
            now,
            snapshot,
            utc_offset,
            plugins or {},
            chunks_expire=chunks_expire,
            review_limit=review_limit,
            polls_licences=polls_licences,
            has_elims=has_elims,
            has_providers=has_providers,
            audit=self.audit,
            evict=self._evict,
        )
        super().__init__(parts)
        self._actions, self._modifier, self._reruns = parts.actions, parts.modifier, parts.reruns
        self._administration, self._owners, self._job_groups = parts.administration, parts.owners, parts.job_groups
        self._advance_reservations, self._growing = parts.advance_reservations, parts.growing
        self.feasibility = parts.feasibility
        self._propagate = parts.lifecycles.propagate
        self._write_count = 0
        self._packer = parts.packer if packs_jobs else None
        parts.restore(snapshot)

    # Time and scheduling

    @property
    def next_timer(self) -> float | None:
        """When `advance` must next be called, if nothing else happens."""
        return self._timers.next

    @property
    def needs_session(self) -> bool:
        """Whether `schedule` has work: jobs to consider, or what an earlier event has deferred to it."""
        # Read after every event, so these are plain attributes and not calls.
        return self._scheduler.needs_session or bool(
            self._sweeps.due
            or self._eligibility.postponed
            or self._group_limits.changed_gates
            or self._group_limits.to_requeue
            or self._modifier.unresolved
            or self._eligibility.reservations.outdated
        )

    def advance(self, now: float) -> None:
        """Set the time, and run the timers that are due."""
        self._timers.advance(now)
        self._propagate()

    def set_utc_offset(self, seconds: float) -> None:
        before, self._scheduler.utc_offset = self.utc_offset, seconds
        if seconds != before:
            self._advance_reservations.review()
            self._propagate()

    def schedule(self, should_stop: Callable[[], bool] | None = None) -> None:
        """Run one session. `should_stop` is called after each start; a session that is cut short needs another."""
        if self._modifier.unresolved:
            self._modifier.resolve_waiting(should_stop)
            if self._modifier.unresolved:
                return
        if self._eligibility.postponed and not self._lifecycles.propagate_postponed(should_stop):
            return
        if self._eligibility.reservations.outdated:
            self._eligibility.review_reservations()
        if self._growing.outgrown:
            self._growing.review_all()
        if self._sweeps.states:
            self._sweeps.before_session()
        # A session allocates long-lived objects, so a collection during one would scan every pending job for nothing.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            if (limits := self._group_limits).gates or limits.changed_gates or limits.to_requeue:
                limits.run_session(self._lifecycles, should_stop)
            else:
                self._scheduler.run_session(self._lifecycles, should_stop)
        finally:
            if was_collecting:
                gc.enable()
        if self._sweeps.due:
            self._sweeps.after_session()
        self._propagate()

    # Output

    @property
    def write_count(self) -> int:
        """The number of users' requests to change the cluster so far. A reply to one must wait for the next commit.

        Rejected and repeated requests count too, since their result may rest on a change that is not yet durable.
        """
        return self._write_count

    def drain(self) -> tuple[Changes, list[Order]]:
        """Take the changes to commit, and the orders to send once they are durable."""
        return self.take_changes(), self.take_orders()

    def take_changes(self) -> Changes:
        changes, self._outbox.changes = self._outbox.changes, Changes()
        changes.jobs, changes.revived = self._store.drain()
        if self._sweeps.has_changes:
            self._sweeps.drain(changes)
        changes.past_use = self._scheduler.fair_share.drain()
        changes.predictions = self._scheduler.predictor.drain()
        return changes

    def take_orders(self) -> list[Order]:
        """Only a caller without a journal may take orders ahead of their changes."""
        orders, self._outbox.orders = self._outbox.orders, []
        return orders

    # Hosts' reports

    def report(self, report: Report) -> None:
        """Apply a job's usage or its end. A report about an earlier attempt, or a repeated one, is ignored."""
        if job := self.running(report.attempt):
            if self._growing.outgrown or (job.run and job.run.asked_mem):
                self._growing.report(job, report)
            else:
                self._lifecycles.of(job).report(job, report)

    def report_usage(self, host: str, reports: list[Report]) -> list[Report]:
        """Apply those of a host's reports that only update the usage of an ordinary job there, and return the others.

        The result is that of `report`. It reads fewer of each job's objects, few of which are in the processor's cache.
        """
        if host in self._growing.outgrown or self._scheduler.scheduler_state.plugins.hooks["usage_reported"]:
            return reports
        return self._scheduler.report_usage(host, reports)

    def lost(self, job: Job, detail: str) -> None:
        """End a started job that no host will report on."""
        if job.run and self.running(AttemptId.of(job)) is job:
            self._lifecycles.of(job).ended(job, Outcome(self.now, term=Term.LOST, detail=detail), job.usage)
            self._propagate()

    def _evict(self, host: str, why: str) -> None:
        """Requeue the jobs of a host that is being returned, except interactive ones and those submitted with -rn."""
        for job in self.started_on(host):
            refuses_rerun = job.spec.rerunnable is False and "rerunnable" not in job.spec.sources()
            can_requeue = not (job.ending or job.spec.program.interactive or refuses_rerun)
            if can_requeue and job.run and host in job.run.allocation.tasks_by_host():
                self._lifecycles.of(job).vacate_host(job, why, evict=True)
        self._propagate()

    def report_load(self, host: str, load: Mapping[str, float]) -> None:
        self._scheduler.report_load(host, load)
        self._growing.review(host)
        self._owners.observe(host, load)
        self._propagate()

    def report_elim(self, host: str | None, amounts: Mapping[str, float], missing: Mapping[str, str]) -> None:
        """Set a host's dynamic resources or, with None, shared ones. `missing` says why others have no value."""
        self._scheduler.report_elim(host, amounts, missing)

    def set_unavailable(self, host: str, why: str | None, *, for_long: bool = False) -> None:
        """Keep new jobs off a host while there is a reason. With `for_long`, its jobs count as unreachable."""
        self._scheduler.set_unavailable(host, why)
        (self._unreachable.add if why and for_long else self._unreachable.discard)(host)

    def report_licence(self, resource: str, use: FeatureUse | str, began: float) -> None:
        """Apply the result of a licence server's poll that began at `began`, or the reason for its failure."""
        for job in self._scheduler.licences.report(resource, use, began):
            self._store.touch(job)

    # Configuration

    def reconfigure(self, config: Config) -> None:
        """Apply a new configuration. A setting that it changes overrides an earlier `badmin` command."""
        apply_config(self._parts, config.with_unix_members(config.unix_members | self.config.unix_members))

    def add_host(self, host: Host, groups: Collection[str] = ()) -> None:
        """Add a host, or change the one of its name. It also joins the host `groups`. `Host.ends_at` is its end time.

        The host is not stored: after a restart or a reload it exists only if the configuration has it.
        """
        self.reconfigure_host(self.config.with_host(host, groups), host.name)

    def remove_host(self, name: str) -> None:
        """Remove a host, if it exists. Its jobs stay started until they are reported or `lost`."""
        if name in self.config.hosts:
            self.reconfigure_host(self.config.without_host(name), name)

    def reconfigure_host(self, config: Config, name: str) -> None:
        """Apply a configuration that differs from `self.config` only in this host, and in the groups that have it.

        Unlike `reconfigure`, it takes time only for that host's jobs, and leaves the other hosts their ids.
        """
        apply_host(self._parts, config, name)

    def set_unix_members(self, members: UnixMembers) -> None:
        config = self.config.with_unix_members(members)
        if config.unix_members != self.config.unix_members:
            apply_config(self._parts, config)

    def set_tracing(self, settings: TraceSettings | None) -> None:
        """Choose whose decisions the following sessions record. None turns tracing off."""
        self._scheduler.tracer.settings = self._cluster_state.tracing = settings
        self._outbox.changes.cluster_state = self._cluster_state

    # Predictions

    def seed_predictions(self, limit: int) -> None:
        """Learn from the history's latest `limit` jobs if nothing has been learned yet, as after an upgrade."""
        if self._scheduler.predictor.is_empty:
            self._scheduler.predictor.learn_from(islice(self.history.finished(Selection(), newest_first=True), limit))

    def stop_learning(self) -> None:
        """Keep the predictions as they are, whatever jobs end from now on."""
        self._scheduler.predictor.learns = False

    # Stored data

    def stop_recording(self) -> None:
        """Record no job events from now on, and no past use unless a picker reads it. It is for a replay."""
        state = self._scheduler.scheduler_state
        self._outbox.has_transitions = False
        self._scheduler.fair_share.counts_past_use = self._scheduler.fair_share in state.plugins.pickers.values()

    def audit(self, by: str, kind: str, name: str, action: str, comment: str = "", detail: str = "") -> None:
        """Add a change that has succeeded to the audit log. `xce.model.audit` has the kinds, and says how it reads."""
        event = AuditEvent(self.now, by, kind, name, action, comment, detail, by in self.config.admins)
        self._outbox.changes.audit.append(event)

    def store_config_checksums(self, checksums: dict[str, int]) -> None:
        """Store them with the audit event about their configuration, so that the next can say what has changed."""
        self._outbox.changes.config_checksums = checksums

    def pack_jobs(self) -> bool:
        """Save memory by packing pending jobs that have not been used lately. Returns whether more are due."""
        return self._packer is not None and self._packer.pack()

    def reserve_ids(self, last: int) -> None:
        """Give no new job an id up to `last`."""
        if last >= self._cluster_state.next_id:
            self._cluster_state.next_id = last + 1
            self._outbox.changes.cluster_state = self._cluster_state

    def forget(self, job_ids: Iterable[int]) -> None:
        """Drop what is cached about finished jobs that are leaving the history."""
        forgotten = set(job_ids)
        self._store.forget(forgotten)
        self._dependencies.forget(forgotten)

    @_write_request
    def store_contents(self, contents: Mapping[bytes, bytes]) -> None:
        self._outbox.changes.contents.update(contents)

    @_write_request
    def delete_contents(self, keys: Iterable[bytes]) -> None:
        self._outbox.changes.forgotten.extend(keys)

    # Users' requests, which `Cluster` documents

    def submit(self, spec: JobSpec, contents: Mapping[bytes, bytes], key: str | None = None) -> Job:
        self._write_count += 1  # not by `_write_request`, whose extra call would slow a large pack of submissions
        changes, state, now = self._outbox.changes, self._cluster_state, self._timers.now
        if key is not None and (known := changes.submissions.get(key) or self.history.submitted_as(key)):
            earlier = self.find(JobRef(known))
            if earlier and earlier[0].spec.request.user == spec.request.user:
                return earlier[0]
        spec = self._admission.admit(spec, now)
        self._admission.check_size(spec)
        if (pattern := self._scheduler.config.default_job_group) and not spec.job_group:
            spec = replace(spec, job_group=default_group(pattern, spec.request.user, spec.request.project))
        job = Job(state.next_id, spec, now, spec.array)
        if spec.hold:
            job.state = State.PSUSP
        if spec.dependency:
            job.condition = self._dependencies.resolve(spec.request.user, spec.dependency, now, spec.array)
        state.next_id += 1
        changes.cluster_state = state
        changes.contents.update(contents)
        if key is not None:
            changes.submissions[key] = job.id
        self._lifecycles.of(job).submit(job)
        if self._packer:
            self._packer.submitted(job)
        self._propagate()
        return job

    @_write_request
    def kill(self, by: str, ref: JobRef, *, as_done: bool = False, reason: str = "", at_once: bool = False) -> None:
        self._actions.kill(by, ref, as_done, reason, at_once)
        self._propagate()

    def end_without_client(self, job: Job, detail: str) -> None:
        """End an interactive job whose client did not return after an outage. Nobody has killed it."""
        self._actions.end_without_client(job, detail)
        self._propagate()

    @_write_request
    def signal(self, by: str, ref: JobRef, number: int) -> None:
        self._actions.signal(by, ref, number)
        self._propagate()

    @_write_request
    def stop(self, by: str, ref: JobRef) -> None:
        self._actions.stop(by, ref)
        self._propagate()

    @_write_request
    def resume(self, by: str, ref: JobRef) -> None:
        self._actions.resume(by, ref)
        self._propagate()

    @_write_request
    def requeue(self, by: str, ref: JobRef, *, states: frozenset[State], hold: bool = False) -> None:
        self._actions.requeue(by, ref, states, hold)
        self._propagate()

    def check_rerun(self, by: str, job: Job, spec: JobSpec) -> JobSpec:
        """Raise unless `by` may run a finished record again with `spec`. Returns `spec` with its defaults."""
        return self._reruns.checked(by, job, spec)

    @_write_request
    def rerun(self, by: str, ref: JobRef, specs: Mapping[RerunClass, JobSpec]) -> dict[RerunClass, list[Job]]:
        """Requeue the failed records of `ref` whose classes have a spec, all or none, and return them."""
        requeued = self._reruns.rerun(by, ref, specs)
        self._propagate()
        return requeued

    def check_pending(self, user: str, count: int) -> None:
        """Raise unless the limits on pending jobs leave room for so many more of the user's."""
        self._admission.check_pending(user, count)

    @_write_request
    def record_rerun(self, key: str, job_id: int) -> None:
        """Note that the request with this key is complete, for `submitted_as`."""
        self._outbox.changes.submissions[key] = job_id

    @_write_request
    def redirect_dependants(self, by: str, old: int, new: int) -> list[int]:
        """Make the jobs that wait for sweep `old` to succeed wait for its copy `new`. Returns their ids."""
        ids = self._reruns.redirect_dependants(by, old, new)
        self._propagate()
        return ids

    @_write_request
    def modify(self, by: str, ref: JobRef, change: Callable[[JobSpec], JobSpec]) -> None:
        self._modifier.modify(by, ref, self._actions.targets(by, ref), change)
        self._propagate()

    @_write_request
    def move(self, by: str, ref: JobRef, *, to_top: bool, position: int = 1) -> None:
        self._actions.move(by, ref, to_top, position)
        self._propagate()

    @_write_request
    def force(
        self,
        by: str,
        ref: JobRef,
        hosts: Mapping[str, int | None],
        *,
        by_free_slots: bool = False,
        ignore_run_windows: bool = False,
    ) -> None:
        self._check_admin(by)
        self._actions.force(by, ref, hosts, by_free_slots, ignore_run_windows)
        self._propagate()

    @_write_request
    def post(self, by: str, ref: JobRef, index: int, text: str) -> None:
        self._actions.post(by, ref, index, text)
        self._propagate()

    @_write_request
    def set_host(self, by: str, name: str, *, closed: bool, comment: str = "") -> None:
        self._check_admin(by)
        self._administration.set_host(name, closed, comment)
        self._audit_hosts(by, [name], "closed" if closed else "opened", comment)

    @_write_request
    def set_queue(
        self, by: str, name: str, *, open: bool | None = None, active: bool | None = None, comment: str = ""
    ) -> None:
        if not self.config.administers(by, name):
            raise NotPermitted()
        self._administration.set_queue(name, open, active, comment)
        if open is not None:
            self.audit(by, QUEUE, name, "opened" if open else "closed", comment)
        if active is not None:
            self.audit(by, QUEUE, name, "activated" if active else "inactivated", comment)

    @_write_request
    def add_job_group(self, by: str, path: str, limit: int | None) -> None:
        self._job_groups.add(by, path, limit)
        self.audit(by, JOB_GROUP, path, "added", detail="no limit" if limit is None else f"limit {limit}")

    @_write_request
    def set_job_group_limit(self, by: str, path: str, limit: int | None) -> None:
        self._job_groups.set_limit(by, path, limit)
        self.audit(by, JOB_GROUP, path, "modified", detail="no limit" if limit is None else f"limit {limit}")

    @_write_request
    def set_job_group_owner(self, by: str, path: str, owner: str) -> None:
        self._job_groups.set_owner(by, path, owner)
        self.audit(by, JOB_GROUP, path, "modified", detail=f"owner {owner}")

    @_write_request
    def delete_job_group(self, by: str, path: str) -> None:
        self._job_groups.delete(by, path)
        self.audit(by, JOB_GROUP, path, "deleted")

    @_write_request
    def add_advance_reservation(self, by: str, wanted: AdvanceReservation, *, may_overlap: bool = False) -> str:
        id = self._advance_reservations.add(by, wanted, may_overlap=may_overlap).id
        self._propagate()
        return id

    @_write_request
    def modify_advance_reservation(
        self, by: str, id: str, change: Callable[[AdvanceReservation], AdvanceReservation], *, may_overlap: bool = False
    ) -> None:
        self._advance_reservations.modify(by, id, change, may_overlap=may_overlap)
        self._propagate()

    @_write_request
    def delete_advance_reservation(self, by: str, id: str, *, keep_jobs: bool = False) -> None:
        self._advance_reservations.delete(by, id, keep_jobs=keep_jobs)
        self._propagate()

    @_write_request
    def claim_hosts(self, by: str, names: Sequence[str], seconds: float) -> None:
        """Mark hosts as needed by their owner for this long. With 0, their owner policies alone decide again."""
        self._owners.claim(by, names, seconds)
        self._audit_hosts(by, names, "claimed" if seconds else "released", detail="xce owner")
        self._propagate()

    @_write_request
    def advertise(self, by: str, names: Sequence[str], program: str, offer: Offer | None) -> None:
        """Add or update a program that these hosts offer to sweeps or, with None, withdraw it."""
        advertise_program(self.config, self._cluster_state, by, names, program, offer)
        self._audit_hosts(by, names, "changed", detail=f"program {program} {'advertised' if offer else 'withdrawn'}")
        self._outbox.changes.cluster_state = self._cluster_state
        self._sweeps.hosts_changed()
        self._propagate()

    def _audit_hosts(self, by: str, names: Sequence[str], action: str, comment: str = "", detail: str = "") -> None:
        for host in sorted(self.config.known_hosts(tuple(names))):
            self.audit(by, HOST, host, action, comment, detail)

    def _check_admin(self, by: str) -> None:
        if by not in self.config.admins:
            raise NotPermitted()

    # What-if runs

    def start_what_if(self, history: History) -> "WhatIf":
        """Turn a forked copy of the controller into a simulation, for good.

        From here on it reads `history` instead of its parent's journal, records no trace, expires no chunk, learns
        from no job, and does not call the plugins that observe jobs and queues.
        """
        self._store.history = history
        self._sweeps.chunks_expire = False
        self.stop_learning()
        self._scheduler.licences.start_what_if()
        self._scheduler.tracer.settings = None
        self._scheduler.scheduler_state.plugins.hooks.update({hook: [] for hook in _OBSERVER_HOOKS})
        return WhatIf(self, self._scheduler)


class WhatIf:
    """A controller that has become a simulation, with the operations that would corrupt a real one."""

    def __init__(self, controller: Controller, scheduler: Scheduler) -> None:
        self.controller, self._scheduler = controller, scheduler

    def drop_passed_estimates(self) -> None:
        """Expect each job that has outlived its -We to run until its run limit."""
        now, running = self.controller.now, self._scheduler.scheduler_state.running_jobs.by_end
        overdue = [each.job for each in takewhile(lambda each: each.end < now, running)]
        for job in overdue:
            if job.spec.request.run_estimate:
                job.spec = replace(job.spec, request=replace(job.spec.request, run_estimate=None))
                self._scheduler.update(job)

    def trace_session(self, settings: TraceSettings) -> list[TraceRecord]:
        """Run one session and return its trace. The placement cache is off, so that every attempt shows in full."""
        tracer = self._scheduler.tracer
        tracer.settings = settings
        tracer.records.clear()
        self._scheduler.scheduler_state.placer.caching = False
        self.controller.schedule()
        return list(tracer.records)
