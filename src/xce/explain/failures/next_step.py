"""Finds the `xce rerun` command that would help a failed job, or one whose dependency can never be met."""

import shlex
from dataclasses import dataclass, field

from msgspec.structs import replace

from xce.core import Controller
from xce.explain.explanation import Advice
from xce.explain.failures.causes import Failures, Steps, read_failures
from xce.explain.failures.limits import CannotRaise
from xce.explain.failures.rerun import Plan, describe, plan_for, plan_rerun
from xce.model.dependency import All, AnyOf, Condition, Each, Not, needs_success
from xce.model.errors import XceError
from xce.model.job import Job, Term
from xce.model.selection import JobRef
from xce.protocol.cluster import Truth
from xce.util.text import counted, listed

MAX_PREDECESSORS = 100  # that one command reruns
_LABELS_SHOWN = 5
_RECORDS_TRIED = 100  # of a waiting array, to find one whose dependency can never be met


@dataclass
class FailureReport:
    """What `xce why` says about a job's failures."""

    failures: Failures | None = None
    next_step: Advice | None = None
    notes: list[str] = field(default_factory=list)


def report_failures(controller: Controller, user: str, ref: JobRef) -> Steps[FailureReport]:
    report, job = FailureReport(), controller.any_record(ref)
    if job is None:
        return report
    is_privileged = user == job.spec.request.user or user in controller.config.admins
    try:
        report.failures = yield from read_failures(controller, job, ref, with_stderr=is_privileged)
    except XceError:  # a simulation's copy of a live sweep has no results
        report.notes.append("Its failures cannot be read.")
        return report
    if not is_privileged:
        return report
    try:
        if report.failures.classes and (job.outcome or not job.progress):
            report.next_step = yield from _after_failure(controller, user, job, report)
        else:
            report.next_step = yield from _after_dead_dependency(controller, user, ref)
    except CannotRaise as error:
        report.notes.append(f"{error}.")
    except XceError as error:
        report.notes.append(f"A rerun is not possible now. {str(error).rstrip('.')}.")
    return report


def _after_failure(controller: Controller, user: str, job: Job, report: FailureReport) -> Steps[Advice | None]:
    assert report.failures
    plan = yield from plan_for(controller, user, job, report.failures)
    report.notes += plan.notes
    predecessors = _Predecessors(controller, user)
    if not (yield from predecessors.add_those_of(plan)):
        return None
    changes = list(plan.changes.values())
    count = sum(change.sample.count for change in changes)
    what = f"the {counted(count, 'failed element')}" if job.spec.array and count > 1 else "it"
    what = f"the {counted(count, 'item')} that did not succeed" if job.progress else what
    if predecessors.plans:
        text = f"Run {predecessors.labels()} again, and then {what}"
    elif raised := [change for change in changes if change.caps]:
        how = describe(controller, raised[0], controller.check_rerun(user, raised[0].sample.job, raised[0].spec))
        text = f"Run {what} again, with {how if len(changes) == 1 else 'higher limits for those that reached one'}"
    elif all(_was_interrupted(change.sample.job) for change in changes):
        text = f"Run {what} again"
    else:
        text = f"Once the cause is fixed, run {what} again"
    return Advice(text, _command([*predecessors.plans, plan.ref]))


def _was_interrupted(job: Job) -> bool:
    return bool(job.outcome and job.outcome.term in (Term.OWNER, Term.ADMIN, Term.LOST, Term.PREEMPT, Term.DEADLINE))


def _after_dead_dependency(controller: Controller, user: str, ref: JobRef) -> Steps[Advice | None]:
    waiting = [job for job in controller.unfinished(ref) if job.condition][:_RECORDS_TRIED]
    job = next(filter(controller.doomed, waiting), None)
    predecessors = _Predecessors(controller, user)
    if not (job and job.condition and (yield from predecessors.add(job.condition, is_waiting=True))):
        return None
    if not predecessors.plans:
        return None
    text = f"Run {predecessors.labels()} again, so that this job's dependency can be met"
    return Advice(text, _command(list(predecessors.plans)))


def _command(refs: list[JobRef]) -> str:
    return shlex.join(["xce", "rerun", *map(str, refs)])


class _Predecessors:
    """The failed jobs whose rerun lets a dependency be met, each after those that it depends on."""

    def __init__(self, controller: Controller, user: str) -> None:
        self._controller, self._user = controller, user
        self.plans: dict[JobRef, Plan] = {}
        self._tried = 0

    def labels(self) -> str:
        labels = list(map(str, self.plans))
        if len(labels) > _LABELS_SHOWN:
            return f"the {len(labels)} failed jobs that it depends on"
        return f"job{'s' * (len(labels) > 1)} {listed(labels)}"

    def add_those_of(self, plan: Plan) -> Steps[bool]:
        for condition in dict.fromkeys(change.sample.job.condition for change in plan.changes.values()):
            if condition and not (yield from self.add(condition, is_waiting=False)):
                return False
        return True

    def add(self, condition: Condition, *, is_waiting: bool) -> Steps[bool]:
        """Add the reruns that `condition` needs, and return whether they are enough."""
        if isinstance(condition, All | Each):
            for operand in condition.operands if isinstance(condition, All) else condition.tests():
                if not (yield from self.add(operand, is_waiting=is_waiting)):
                    return False
            return True
        yield
        if self._controller.truth(_for_whole_arrays(condition)) is not Truth.NEVER:
            return True
        if isinstance(condition, AnyOf):
            before = dict(self.plans)
            for operand in condition.operands:
                if (yield from self.add(operand, is_waiting=is_waiting)):
                    return True
                self.plans = dict(before)
            return False
        if isinstance(condition, Not) or not needs_success(condition):
            return False
        return (yield from self._add_job(JobRef(int(condition.job), condition.indices), is_waiting))

    def _add_job(self, ref: JobRef, is_waiting: bool) -> Steps[bool]:
        if ref in self.plans or JobRef(ref.id) in self.plans:
            return True
        self._tried += 1
        if self._tried > MAX_PREDECESSORS:
            return False
        try:
            plan = yield from plan_rerun(self._controller, self._user, ref, None, None)
        except XceError:
            return False
        # Only a job that still waits follows a sweep to its copy.
        if (
            plan.notes
            or (plan.first.sample.job.progress and not is_waiting)
            or not (yield from self.add_those_of(plan))
        ):
            return False
        self.plans[ref] = plan
        return True


def _for_whole_arrays(condition: Condition) -> Condition:
    """The condition with each `[*]` standing for the whole array."""
    if isinstance(condition, All | AnyOf):
        return type(condition)(tuple(map(_for_whole_arrays, condition.operands)))
    if isinstance(condition, Not):
        return Not(_for_whole_arrays(condition.operand))
    return condition if isinstance(condition, Each) else replace(condition, pairwise=False)
