"""What an explanation needs from the history. It is read before the fork, since a copy cannot read the journal."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from xce.core import Queries
from xce.explain.explanation import Predicted, PredictedAmount
from xce.model.changes import Changes
from xce.model.dependency import job_ids
from xce.model.errors import NoSuchJob
from xce.model.indices import Indices
from xce.model.job import WAITING, Job, State
from xce.model.reasons import Code, Reason
from xce.model.selection import JobRef, Selection, job_name
from xce.sim.history import MemoryHistory
from xce.util.text import one_line, to_label

_EARLIER_RUNS = 20
_RECORDS_READ = 1000  # of one job
_TRIED_FOR_STUCK = 20  # of each array's records, that differ in their requests or dependencies
_PREDECESSORS = 200
_STATES_TO_EXPLAIN = (State.PEND, State.PSUSP, State.SSUSP, State.USUSP, State.RUN, State.EXIT, State.DONE)


@dataclass(frozen=True)
class EarlierRuns:
    """What the user's earlier jobs of the same name or, without a name, the same command have used."""

    count: int = 0
    peak_mem: int = 0
    longest: float = 0.0  # of those that succeeded


@dataclass
class ExplainContext:
    """The job to explain, with everything about it that comes from the history."""

    job: Job  # of an array, the record that is most in need of an explanation, cut down to the elements asked about
    is_privileged: bool  # whether the user may change the job and read its paths
    elements: Mapping[State, int]  # of the whole array
    is_whole_array: bool = False  # whether that was asked about, rather than some of its elements
    earlier: EarlierRuns = EarlierRuns()
    dependency_reasons: list[Reason] = field(default_factory=list)
    stuck_predecessors: list[str] = field(default_factory=list)  # those that it waits for and that will never start
    problem: str = ""  # why the daemon cannot dispatch
    doomed: tuple[JobRef, Reason] | None = None  # an element whose dependency can never be met
    history: MemoryHistory = field(default_factory=MemoryHistory)
    prediction: Predicted | None = None

    @property
    def first(self) -> JobRef:
        """The element that would start first."""
        return JobRef(self.job.id, self.job.indices and Indices.one(self.job.index))


def find_job(queries: Queries, user: str, text: str) -> JobRef:
    """Read a job's id, or find the user's latest job of that name. Either may be followed by `[INDICES]`."""
    name, bracket, indices = text.rpartition("[") if text.endswith("]") and "[" in text else (text, "", "")
    if name.isdecimal() or not text:
        return JobRef.parse(text)
    if (job_id := queries.latest_named(user, text)) is not None:
        return JobRef(job_id)
    if bracket and (job_id := queries.latest_named(user, name)) is not None:
        return JobRef.parse(f"{job_id}[{indices}")
    raise NoSuchJob(
        f"Job <{one_line(to_label(text[:200]))}> is not found: it is neither an id nor one of your jobs' names"
    )


def load_context(queries: Queries, user: str, ref: JobRef) -> ExplainContext:
    job = record_to_explain(queries, ref)
    is_privileged = user == job.spec.request.user or user in queries.config.admins
    context = ExplainContext(job, is_privileged, queries.counts(job.id) if job.spec.array else {}, ref.indices is None)
    if not (job.outcome or job.spec.sweep):
        context.prediction = _predicted(queries, job, user, is_privileged)
    if job.state in WAITING and is_privileged:
        context.earlier = _earlier_runs(queries, job)
    if job.state in WAITING and job.condition is not None:
        context.dependency_reasons = queries.reasons(job)
        context.stuck_predecessors = list(_stuck_predecessors(queries, context.dependency_reasons))
        context.doomed = queries.doomed(job)
        context.history.commit(Changes(jobs=list(islice(finished_predecessors(queries, job), 10 * _RECORDS_READ))))
    return context


def live_record(queries: Queries, element: JobRef) -> Job | None:
    return next(iter(queries.unfinished(element)), None)


def record_to_explain(queries: Queries, ref: JobRef) -> Job:
    jobs = queries.unfinished(ref)
    if not jobs and ref.indices and len(ref.indices) == 1:
        jobs = queries.find(ref)
    elif not jobs:
        jobs = list(filter(None, [next(queries.failed(ref), None) or queries.any_record(ref)]))
    if not jobs:
        raise NoSuchJob(f"Job <{ref}> is not found")
    job = queries.with_waits(min(jobs, key=lambda job: (_STATES_TO_EXPLAIN.index(job.state), job.index)))
    if job.indices and ref.indices:
        job.indices = job.indices.split(ref.indices)[0]
    return job


def _predicted(queries: Queries, job: Job, user: str, is_privileged: bool) -> Predicted:
    prediction = queries.prediction(job)
    time, memory = (
        PredictedAmount(each.value, each.jobs, each.similarity.name.lower()) if each else None
        for each in (prediction.run_time, prediction.memory)
    )
    text = prediction.describe(job, is_own=user == job.spec.request.user, may_see_command=is_privileged)
    return Predicted(text, time, memory)


def _earlier_runs(queries: Queries, job: Job) -> EarlierRuns:
    name, command = job_name(job), job.spec.program.command
    same_name = queries.history.finished(Selection(frozenset({job.spec.request.user}), name=name), newest_first=True)
    same = (
        other
        for other in islice(same_name, 10 * _EARLIER_RUNS)
        if other.run and job_name(other) == name and (job.spec.name or other.spec.program.command == command)
    )
    runs = list(islice(same, _EARLIER_RUNS))
    peak = max((run.usage.peak_mem for run in runs if run.usage), default=0)
    longest = max((run.run_time(queries.now) for run in runs if run.state is State.DONE), default=0.0)
    return EarlierRuns(len(runs), peak, longest)


def _stuck_predecessors(queries: Queries, reasons: list[Reason]) -> Iterator[str]:
    subjects = (reason.subject for reason in reasons if reason.code is Code.DEPENDENCY and reason.subject)
    for subject in dict.fromkeys(subjects):
        ref = JobRef.parse(subject)
        if found := _stuck_element(queries, ref):
            yield str(found)


def _stuck_element(queries: Queries, ref: JobRef) -> JobRef | None:
    kinds: dict[object, Job] = {}
    for job in queries.unfinished(ref):
        if job.state in WAITING and len(kinds) < _TRIED_FOR_STUCK:
            kinds.setdefault((job.spec.request, id(job.condition)), job)
    for job in kinds.values():
        asked = replace(job, indices=job.indices.split(ref.indices)[0]) if ref.indices and job.indices else job
        if queries.never(asked):
            return JobRef(job.id, asked.indices and Indices.one(asked.index))
        if doomed := queries.doomed(asked):
            return doomed[0]
    return None


def finished_predecessors(queries: Queries, job: Job) -> Iterator[Job]:
    seen, waiting = {job.id}, [job]
    while waiting and len(seen) < _PREDECESSORS:
        condition = waiting.pop().condition
        for job_id in job_ids(condition) - seen if condition else ():
            seen.add(job_id)
            waiting += [other for other in queries.unfinished(JobRef(job_id)) if other.condition]
            yield from islice(queries.history.records(job_id), _RECORDS_READ)
