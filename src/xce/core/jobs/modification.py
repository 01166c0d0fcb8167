"""Changes to a submitted job: bmod and bswitch."""

import math
from collections.abc import Callable
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from xce.config.old_hosts import new_option
from xce.config.resolver import LIMITS
from xce.config.schema import Config, Host
from xce.core.dependencies.tracker import Dependencies
from xce.core.job_kinds import Lifecycles
from xce.core.jobs.admission import Admission, check_times
from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.store import JobStore
from xce.core.scheduler.advance_reservations.reasons import against_extension
from xce.core.scheduler.request.compiled import expected_length
from xce.core.scheduler.resources.ledger import Charge, Quota
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.errors import NotPermitted, WrongState, XceError
from xce.model.job import EventKind, Job
from xce.model.paths import attributes_in_directories
from xce.model.selection import JobRef
from xce.model.spec import CHANGEABLE_AFTER_START, FIXED_FIELDS, OWNER_ONLY_FIELDS, JobSpec, Program, Request

_LIVE_LIMITS = ("run_limit", "mem_limit")


class JobModifier:
    """Validates a change to a job's spec, and applies it to all of the job's unfinished records or to none."""

    def __init__(
        self,
        store: JobStore,
        dependencies: Dependencies,
        eligibility: Eligibility,
        lifecycles: Lifecycles,
        admission: Admission,
        scheduler: Scheduler,
        timers: Timers,
    ) -> None:
        self._store, self._dependencies, self._eligibility = store, dependencies, eligibility
        self._lifecycle_of, self._admission, self._scheduler, self._timers = lifecycles.of, admission, scheduler, timers
        self.unresolved: list[int] = []  # ids of jobs that may have the defaults of an earlier configuration

    def modify(self, by: str, ref: JobRef, jobs: list[Job], change: Callable[[JobSpec], JobSpec]) -> None:
        """`jobs` are the unfinished records of `ref`, which `by` may change."""
        is_under_way = all(job.run for job in jobs)
        edits = []
        for job in jobs:
            submitted = job.spec.as_submitted()
            changes = changes_between(submitted, change(submitted))
            check_changeable(by, ref, job.spec, changes)
            live = {name: value for name, value in changes.items() if name in CHANGEABLE_AFTER_START}
            if live != changes and is_under_way:
                raise WrongState("Job has started: only its limits, queue, project, priority and labels can change now")
            if changes := live if job.run else changes:
                edits.append((job, changes, self._changed_spec(job, changes)))
        for _, _, new in edits:
            check_queue_rights(self._scheduler.config, by, new.request)
        moves = [(job, new.request) for job, _, new in edits if self._holds_resources(job)]
        for job, request in moves:
            self._check_share_account(by, job.spec.request, request)
        self._check_room(moves)
        regrouped = [(job, new.job_group) for job, changes, new in edits if "job_group" in changes]
        self._eligibility.group_limits.check_room([move for move in regrouped if self._holds_resources(move[0])])
        for job, _, new in edits if self._scheduler.advance_reservations else ():
            if job.run:
                self._check_advance_reservations(by, job, new.request)
        condition = None
        if spec := next((new for _, changes, new in edits if changes.get("dependency")), None):
            assert spec.dependency
            now = self._timers.now
            condition = self._dependencies.resolve(spec.request.user, spec.dependency, now, spec.array, ref.id)
        for job, changes, new in edits:
            if job.run is None:
                taken = self._eligibility.withdraw_elements(job, ref)
                taken.condition = condition if "dependency" in changes else taken.condition
                self._apply(taken, new, by, changes)
                self._eligibility.admit(taken)
            else:
                self._apply(job, new, by, changes)
                limits_changed = not changes.keys().isdisjoint(("run_limit", "mem_limit", "queue"))
                self._lifecycle_of(job).modified(job, limits_changed=limits_changed)

    def resolve_waiting(self, should_stop: Callable[[], bool] | None = None, limit: float = math.inf) -> None:
        """Give up to `limit` of the `unresolved` jobs the defaults of a new configuration, if they are waiting.

        A restart does the same, so the change is not stored.
        """
        while self.unresolved and limit > 0:
            limit -= 1
            for job in self._store.unfinished(JobRef(self.unresolved.pop())):
                if job.run is None and (spec := self._scheduler.resolver.waiting(job.spec)) is not job.spec:
                    self._eligibility.withdraw(job)
                    job.spec = spec
                    self._eligibility.admit(job)
            if should_stop and should_stop():
                return

    def _holds_resources(self, job: Job) -> bool:
        return job.run is not None and self._lifecycle_of(job).holds_resources

    def _changed_spec(self, job: Job, changes: dict[str, Any]) -> JobSpec:
        # A started job keeps its tasks and what its host was given. Only a new queue gives it new limits.
        old = job.spec.as_submitted(None if job.run is None else _LIVE_LIMITS if "queue" in changes else ())
        spec = old.with_own_values(**changes)
        if "application" in changes:
            spec = self._admission.with_application(spec)
        if changes.get("advance_reservation"):
            spec = self._admission.with_advance_reservation(spec)
        if "requeue_exit_values" in changes and not job.run:
            spec = replace(spec, request=replace(spec.request, excluded_hosts=()))
        if not job.run:
            spec = spec.with_values(new_option=new_option(spec.program))
        if spec.request != job.spec.request or not changes.keys().isdisjoint(LIMITS):
            spec = self._admission.completed(spec)
            if spec.request.queue != old.request.queue:
                self._admission.check_open(spec.request.queue)
                if self._holds_resources(job):
                    self._check_switch(job, spec)
        if changes.keys() & {"begin", "deadline"}:
            check_times(spec, self._timers.now)
        return spec

    def _check_switch(self, job: Job, spec: JobSpec) -> None:
        """A started job keeps its hosts and tasks, and a change of queue must not get it killed."""
        assert job.run
        config, allocation, request = self._scheduler.config, job.run.allocation, spec.request
        queue = config.queues[request.queue]
        listed, hosts = config.expand_hosts(queue.hosts), allocation.tasks_by_host()
        if not all(config.queue_may_use(queue, config.hosts.get(name) or Host(name, 0, 0), listed) for name in hosts):
            raise XceError(f"The job runs on a host that is not used by the queue {queue.name}")
        if queue.max_tasks and allocation.tasks > queue.max_tasks:
            raise XceError(
                f"The job runs {allocation.tasks:,} tasks, and queue {queue.name} allows {queue.max_tasks:,}"
            )
        used = {"run_limit": job.run_time(self._timers.now), "mem_limit": job.usage.mem if job.usage else 0}
        for limit, source in spec.sources().items():
            if limit in used and used[limit] >= getattr(request, limit):
                raise XceError(f"The job is past the {limit.replace('_', '').upper()} that {source} would set")

    def _check_share_account(self, by: str, old: Request, new: Request) -> None:
        """A user could otherwise start jobs on one project's or group's shares, and have another pay for them."""
        config, consumer = self._scheduler.config, self._scheduler.fair_share.consumer
        is_fair = any((queue.picker or config.picker) == "fairshare" for queue in config.queues.values())
        if is_fair and by not in config.admins and consumer(old) != consumer(new):
            raise NotPermitted("Job has started: only an administrator may move its use to another project or group")

    def _check_advance_reservations(self, by: str, job: Job, new: Request) -> None:
        """A started job may only leave its advance reservation, and may not be extended into another."""
        state, old, now = self._scheduler.scheduler_state, job.spec.request, self._timers.now
        if new.advance_reservation != old.advance_reservation:
            if new.advance_reservation:
                raise WrongState("Job has started: it can only be taken out of its advance reservation, with -Un")
            if by not in self._scheduler.config.admins:
                raise NotPermitted("Job has started: only an administrator may take it out of its advance reservation")
        elif self._holds_resources(job) and (expected_length(new) or inf) > (expected_length(old) or inf):
            running_job = state.running_jobs.by_key[job.key]
            if reason := against_extension(state, running_job, new, now):
                raise XceError(f"The job cannot be extended: {reason.text}")

    def _check_room(self, moves: list[tuple[Job, Request]]) -> None:
        """Started jobs may not move to where a limit has no room for them all."""
        scheduler_state = self._scheduler.scheduler_state
        wanted: dict[Quota, list[Charge]] = {}
        for job, request in moves:
            assert job.run
            allocation, before = job.run.allocation, job.spec.request
            for quota in scheduler_state.limits.quotas(request):
                if quota not in scheduler_state.limits.quotas(before):
                    wanted.setdefault(quota, []).extend(scheduler_state.ledgers.against(quota, allocation, 0))
        for quota, charges in wanted.items():
            if not scheduler_state.ledgers.live.covers(charges):
                raise XceError(f"There is no room for the job under {quota.label}")

    def _count_in_group(self, job: Job, sign: int) -> None:
        self._store.count_in_group(job, sign * job.count)
        if self._holds_resources(job):
            self._scheduler.count_in_group(job, sign)

    def _apply(self, job: Job, spec: JobSpec, by: str, changes: dict[str, Any]) -> None:
        lifecycle, before = self._lifecycle_of(job), job.spec
        if "job_group" in changes:
            self._count_in_group(job, -1)
        job.spec = spec
        if "job_group" in changes:
            self._count_in_group(job, 1)
        if changes.keys() == {"queue"}:
            lifecycle.add_event(job, EventKind.SWITCHED, by, f"from <{before.request.queue}> to <{spec.request.queue}>")
        else:
            lifecycle.add_event(job, EventKind.MODIFIED, by, ", ".join(changes).replace("_", " "))
        self._store.note_name(job)
        lifecycle.publish(job)
        if "deadline" in changes:
            lifecycle.watch_deadline(job)


def changes_between(old: JobSpec, new: JobSpec) -> dict[str, Any]:
    """The new values, by the names of their fields in the spec, its request or its program."""
    changes = _differences(old, new) | _differences(old.request, new.request) | _differences(old.program, new.program)
    return {name: value for name, value in changes.items() if name not in ("request", "program")}


def check_changeable(by: str, ref: JobRef, spec: JobSpec, changes: dict[str, Any]) -> None:
    if fixed := changes.keys() & FIXED_FIELDS:
        raise XceError(f"A job's {' and '.join(sorted(fixed))} cannot be changed")
    if by != spec.request.user and changes.keys() & OWNER_ONLY_FIELDS:
        raise NotPermitted("User permission denied: only a job's owner may change what it runs, reads or writes")
    if by != spec.request.user and (used := changes.keys() & attributes_in_directories(spec.program)):
        name = min(used).replace("_", " ")
        raise NotPermitted(
            f"User permission denied: only the job's owner may change its {name}, which names its directory"
        )
    if spec.sweep and changes.keys() & Program.__struct_fields__:
        raise XceError("A sweep's command, directory and streams cannot be changed")
    if "array_limit" in changes and ref.indices:
        raise XceError("The limit on running elements belongs to the whole array")


def check_queue_rights(config: Config, by: str, new: Request) -> None:
    if by != new.user and not config.administers(by, new.queue):
        raise NotPermitted(f"User permission denied: {by} is not an administrator of queue {new.queue}")


def _differences(old: Struct, new: Struct) -> dict[str, Any]:
    return {name: getattr(new, name) for name in old.__struct_fields__ if getattr(old, name) != getattr(new, name)}
