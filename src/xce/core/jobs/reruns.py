"""`xce rerun`: requeues a job's failed records with changed specs, all of them or none."""

from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from xce.core.job_kinds import Lifecycles
from xce.core.jobs.actions import JobActions, count_named
from xce.core.jobs.admission import Admission
from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.modification import changes_between, check_changeable, check_queue_rights
from xce.core.jobs.store import JobStore
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.dependency import All, AnyOf, Condition, Each, Test, id_ranges, needs_success
from xce.model.job import EventKind, Job
from xce.model.reasons import Code
from xce.model.rerun import RerunClass
from xce.model.selection import JobRef
from xce.model.spec import JobSpec


class Reruns:
    """Applies the rules of bmod and brequeue to a rerun, and keeps the dependants of a rerun sweep waiting."""

    def __init__(
        self,
        store: JobStore,
        eligibility: Eligibility,
        lifecycles: Lifecycles,
        admission: Admission,
        actions: JobActions,
        scheduler: Scheduler,
        timers: Timers,
    ) -> None:
        self._store, self._eligibility = store, eligibility
        self._lifecycle_of, self._admission, self._actions = lifecycles.of, admission, actions
        self._scheduler, self._timers = scheduler, timers

    def checked(self, by: str, job: Job, spec: JobSpec) -> JobSpec:
        """`spec` with its defaults, if `by` may run the finished record again with it."""
        self._actions.check_owner(by, job)
        if not spec.sweep:
            self._lifecycle_of(job).check_can_requeue(job)
        check_changeable(by, JobRef(job.id), job.spec, changes_between(job.spec.as_submitted(), spec))
        admitted = self._admission.readmit(spec, self._timers.now)
        check_queue_rights(self._scheduler.config, by, admitted.request)
        return admitted

    def rerun(self, by: str, ref: JobRef, specs: Mapping[RerunClass, JobSpec]) -> dict[RerunClass, list[Job]]:
        chosen: dict[RerunClass, list[Job]] = {}
        for job in self._store.failed(ref):
            if (rerun_class := RerunClass.of(job)) in specs:
                chosen.setdefault(rerun_class, []).append(job)
        if not chosen:
            return chosen
        admitted = {each: self.checked(by, jobs[0], specs[each]) for each, jobs in chosen.items()}
        count = sum(count_named(job, ref) for jobs in chosen.values() for job in jobs)
        self._admission.check_pending(next(iter(chosen)).spec.request.user, count)
        for each, jobs in chosen.items():
            changes = ", ".join(changes_between(each.spec.as_submitted(), specs[each]))
            why = f"Changed for the rerun: {changes.replace('_', ' ')}." if changes else ""
            jobs[:] = [self._actions.requeue_finished(by, job, ref, admitted[each], why=why) for job in jobs]
        return chosen

    def redirect_dependants(self, by: str, old: int, new: int) -> list[int]:
        """Make the jobs that wait for sweep `old` to succeed wait for its copy `new`. Returns their ids."""

        @cache
        def redirected(condition: Condition) -> Condition:
            if not any(old in ids for ids in id_ranges(condition)):
                return condition
            if isinstance(condition, All | AnyOf):
                return type(condition)(tuple(map(redirected, condition.operands)))
            if isinstance(condition, Each) and needs_success(condition.test):
                return replace(condition, jobs=condition.jobs.without(old).followed_by(new))
            return (
                replace(condition, job=new) if isinstance(condition, Test) and needs_success(condition) else condition
            )

        ids: dict[int, None] = {}
        for cause, job in self._eligibility.blocked():
            if cause in (Code.DEPENDENCY, Code.HELD) and job.condition and redirected(job.condition) != job.condition:
                self._eligibility.withdraw(job)
                job.condition = redirected(job.condition)
                self._lifecycle_of(job).add_event(job, EventKind.MODIFIED, by, f"it waits for job {new}, not {old}")
                self._eligibility.admit(job)
                ids[job.id] = None
        return list(ids)
