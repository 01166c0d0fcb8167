"""Plans a rerun, applies it to a job or an array, and describes it. The daemon and the simulator's shell share this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from msgspec.structs import replace

from xce.core import Controller
from xce.explain import finished
from xce.explain.failures.causes import ClassSample, Failures, Steps, read_failures
from xce.explain.failures.limits import CannotRaise, Limits
from xce.explain.relaxations import reserved_memory
from xce.model.dependency import has_pairwise
from xce.model.errors import NoSuchJob, NotPermitted, WrongState
from xce.model.indices import Indices
from xce.model.job import FINISHED, Job, State, Term
from xce.model.rerun import RerunClass
from xce.model.selection import JobRef
from xce.model.spec import JobSpec
from xce.protocol.cluster import Truth
from xce.protocol.views import Rerun, RerunGroup
from xce.util.text import counted, duration, listed, size

_CHANGED = ("mem_limit", "run_limit", "requirements")
_NOT_RAISED = (Term.CPULIMIT, Term.SWAP, Term.PROCESSLIMIT, Term.THREADLIMIT)
_GROUPS_SHOWN = 10


@dataclass
class Change:
    """How the records of one class run again."""

    sample: ClassSample
    settings: dict[str, Any]  # new values of attributes, as bmod would give them
    caps: dict[str, str]  # by attribute: what kept it from being raised further
    admitted: JobSpec | None = None  # `spec` with its defaults, once a record has been requeued with it
    requeued: list[range] = field(default_factory=list)  # the elements so far

    @property
    def spec(self) -> JobSpec:
        return self.sample.job.spec.as_submitted().with_own_values(**self.settings)


@dataclass
class Plan:
    """A rerun that the caller may make, before the site's esubs have seen it."""

    ref: JobRef
    changes: dict[RerunClass, Change] = field(default_factory=dict)  # a sweep has one
    notes: list[str] = field(default_factory=list)

    @property
    def first(self) -> Change:
        return next(iter(self.changes.values()))


def plan_rerun(controller: Controller, user: str, ref: JobRef, mem: int | None, time: int | None) -> Steps[Plan]:
    job = controller.any_record(ref)
    if job is None:
        raise NoSuchJob(f"Job <{ref}> is not found")
    if user != job.spec.request.user and not controller.config.administers(user, job.spec.request.queue):
        raise NotPermitted()
    failures = yield from read_failures(controller, job, ref)
    return (yield from plan_for(controller, user, job, failures, mem, time))


def plan_for(
    controller: Controller, user: str, job: Job, failures: Failures, mem: int | None = None, time: int | None = None
) -> Steps[Plan]:
    """Plan the rerun of `failures`, or raise what forbids it. `job` is any record of the job."""
    plan, classes = Plan(failures.ref), failures.classes
    _check_has_failed(user, job, failures)
    wanted = [(each, sample, {each.limit}) for each, sample in classes.items()]
    if job.progress:  # its copy has the same limits for all items
        whole = ClassSample(job, sum(sample.count for sample in classes.values()))
        wanted = [(wanted[0][0], whole, {each.limit for each in classes})]
    refusals = []
    for rerun_class, sample, killed_by in wanted:
        try:
            change = _change(controller, sample, killed_by, mem, time)
        except CannotRaise as error:
            refusals.append((sample, str(error)))
        else:
            controller.check_rerun(user, sample.job, change.spec)
            plan.changes[rerun_class] = change
        yield
    if not plan.changes:
        sample, why = refusals[0]
        controller.check_rerun(user, sample.job, _change(controller, sample, set(), None, None).spec)
        raise CannotRaise(f"Job <{plan.ref}> cannot get more: {why}. With --mem or --time, it reruns with that limit")
    plan.notes += [
        f"{counted(sample.count, 'element')}, such as {job.id}[{sample.job.index}], cannot get more and "
        f"{'is' if sample.count == 1 else 'are'} left out: {why}."
        for sample, why in refusals[:_GROUPS_SHOWN]
    ]
    return plan


def _check_has_failed(user: str, job: Job, failures: Failures) -> None:
    ref = failures.ref
    if job.progress and user != job.spec.request.user:
        raise NotPermitted("Only its owner may rerun a sweep")
    if job.progress and job.state not in FINISHED:
        raise WrongState(f"Sweep {job.id} has not finished")
    if not failures.classes:
        if job.spec.array:
            raise WrongState(f"Job <{ref}>: No element has failed")
        hint = f"; 'brequeue -d {ref}' runs it again" * (job.state is State.DONE and not job.progress)
        raise WrongState(f"Job <{ref}> has not failed: it is in {job.state}{hint}")


def _change(
    controller: Controller, sample: ClassSample, killed_by: set[Term | None], mem: int | None, time: int | None
) -> Change:
    spec, limits, caps = sample.job.spec, Limits(controller, sample.job), {}
    request = limits.with_given(spec.request, mem, time)
    if Term.MEMLIMIT in killed_by and not mem:
        request, caps["mem_limit"] = limits.more_memory(request, sample.peak_mem)
    if Term.RUNLIMIT in killed_by and not time:
        request, caps["run_limit"] = limits.more_time(request)
    settings = {name: getattr(request, name) for name in _CHANGED if getattr(request, name) != spec.value_of(name)}
    if spec.deadline is not None and spec.deadline <= controller.now:
        settings["deadline"] = None
    return Change(sample, settings, caps)


def parts_to_requeue(controller: Controller, plan: Plan) -> list[JobRef]:
    """Make the last checks of a job's or an array's rerun. Returns the parts in which to `requeue` it."""
    for change in plan.changes.values():
        job = change.sample.job
        condition = job.condition if job.spec.end_if_orphaned else None
        if condition and not has_pairwise(condition) and controller.truth(condition) is Truth.NEVER:
            raise WrongState(f"Job <{plan.ref}>: Its dependency can never be met. 'xce why {job.id}' says what to do")
    count = sum(change.sample.count for change in plan.changes.values())
    controller.check_pending(plan.first.sample.job.spec.request.user, count)
    return controller.parts(plan.ref, with_finished=True)


def requeue(controller: Controller, user: str, plan: Plan, part: JobRef) -> None:
    """Requeue the planned records of one part, and note them in the plan."""
    for each, jobs in controller.rerun(user, part, {each: c.spec for each, c in plan.changes.items()}).items():
        change = plan.changes[each]
        if change.admitted is None:
            change.admitted = jobs[0].spec
            plan.notes += warnings(controller, change, jobs[0])
        for job in jobs:
            change.requeued += job.indices.ranges() if job.indices else ()


def result(controller: Controller, plan: Plan) -> Rerun:
    """Describe what has been requeued."""
    alike: dict[RerunGroup, list[range]] = {}  # classes that have changed in the same way are one group
    for change in plan.changes.values():
        if change.admitted:
            alike.setdefault(group_of(controller, change, change.admitted, "", 0), []).extend(change.requeued)
    groups = []
    for group, ranges in alike.items():
        numbers = sorted(chain.from_iterable(ranges))
        ref = JobRef(plan.ref.id, Indices.of(numbers) if numbers else None)
        groups.append(replace(group, job=str(ref), count=len(numbers) or 1))
    if not groups:
        raise WrongState(f"Job <{plan.ref}>: It has been requeued meanwhile")
    count = sum(group.count for group in groups)
    what = f"{counted(count, 'failed element')} of job" if plan.first.sample.job.indices else "Job"
    summary = f"{what} {plan.ref.id} will run again."
    return Rerun(id=plan.ref.id, count=count, summary=summary, groups=groups, notes=list(dict.fromkeys(plan.notes)))


def warnings(controller: Controller, change: Change, job: Job) -> list[str]:
    """What may keep a job that waits again from succeeding."""
    outcome, notes = change.sample.job.outcome, []
    if outcome and outcome.term in _NOT_RAISED:
        notes.append(f"Last time {finished.why_ended(outcome.term, '')}, and that limit is unchanged.")
    if job.state is State.EXIT or controller.doomed(job):
        notes.append(f"Its dependency can never be met as things stand. 'xce why {job.id}' says what to do.")
    elif never := controller.never(job):
        notes.append(f"{never}.")
    return notes


def group_of(controller: Controller, change: Change, spec: JobSpec, label: str, count: int) -> RerunGroup:
    request = spec.request
    return RerunGroup(
        job=label,
        count=count,
        mem_limit=request.mem_limit,
        run_limit=request.run_limit,
        requirement=" ".join(request.requirements),
        text=describe(controller, change, spec),
    )


def describe(controller: Controller, change: Change, spec: JobSpec) -> str:
    """How the admitted `spec` differs from the failed one: `a memory limit of 8 GB instead of 4 GB and ...`."""
    old, new, parts = change.sample.job.spec, spec.request, []

    def compare(what: str, before: str | None, after: str | None, caps: Mapping[str, str], name: str = "") -> None:
        if after and after != before:
            cap = f" ({caps[name]})" if caps.get(name) and change.settings.get(name) == getattr(new, name) else ""
            parts.append(what.format(after) + cap + f" instead of {before}" * bool(before))

    memory = [size(each.mem_limit) if each.mem_limit else None for each in (old.request, new)]
    held = [reserved_memory(controller.inspector.terms(each)) for each in (old.request, new)]
    reserved = [size(amount) if amount else None for amount in held]
    times = [duration(each.run_limit, exact=True) if each.run_limit else None for each in (old.request, new)]
    if memory == reserved:
        compare("a memory limit and reservation of {}", memory[0], memory[1], change.caps, "mem_limit")
    else:
        compare("a memory limit of {}", memory[0], memory[1], change.caps, "mem_limit")
        compare("a reservation of {}", reserved[0], reserved[1], {})
    compare("a run limit of {}", times[0], times[1], change.caps, "run_limit")
    compare("queue {}", old.request.queue, new.queue, {})
    return listed(parts + ["no termination time, since that has passed"] * bool(old.deadline and not spec.deadline))
