"""Estimated start times of many pending jobs, from one forward simulation, for `bjobs`."""

import json
from collections.abc import Iterator
from itertools import chain, islice

from xce.control import Controller
from xce.explain.case import finished_predecessors
from xce.explain.forking import Stopwatch, Work, in_copy
from xce.explain.future import detach, run_forward
from xce.lsf.effects import EstimateStarts, StartTimes
from xce.model.changes import Changes
from xce.model.job import Job, State
from xce.model.selection import JobRef
from xce.sim.history import MemoryHistory

# The copy cannot read the history, so what dependencies need of it is read first, for so many jobs and records.
_JOBS_PREPARED = 200
_PREDECESSORS_READ = 2000


def estimate_starts(controller: Controller, wanted: EstimateStarts) -> StartTimes:
    """For a caller that can wait for the copy."""
    return decode(in_copy(prepare(controller, wanted))) if has_pending(controller, wanted) else {}


def has_pending(controller: Controller, wanted: EstimateStarts) -> bool:
    return next(_pending(controller, wanted), None) is not None


def prepare(controller: Controller, wanted: EstimateStarts) -> Work:
    """The work for a copy of the cluster."""
    first = islice(_pending(controller, wanted), _JOBS_PREPARED)
    dependants = {job.id: job for job in first if job.condition}.values()
    finished = chain.from_iterable(finished_predecessors(controller, job) for job in dependants)
    history = MemoryHistory()
    history.commit(Changes(jobs=list(islice(finished, _PREDECESSORS_READ))))
    return lambda: json.dumps(list(_simulate(controller, wanted, history)))


def decode(answer: str) -> StartTimes:
    return {(job_id, index): start for job_id, index, start in reversed(json.loads(answer))}  # the first start counts


def _pending(controller: Controller, wanted: EstimateStarts) -> Iterator[Job]:
    if wanted.refs:
        return filter(wanted.selection.matches, chain.from_iterable(map(controller.unfinished, wanted.refs)))
    return controller.select(wanted.selection) if controller.pending else iter(())


def _simulate(
    controller: Controller, wanted: EstimateStarts, history: MemoryHistory
) -> Iterator[tuple[int, int, float]]:
    watch = Stopwatch()

    def is_late() -> bool:
        return watch.effort() > wanted.seconds

    detach(controller, history)
    jobs = list(_pending(controller, wanted))
    waiting = {job.id for job in jobs}
    for _ in run_forward(controller, max((job.spec.begin or 0 for job in jobs), default=0), is_late, is_late):
        changes = controller.drain()[0]
        history.commit(changes)
        changed = [job for job in changes.jobs if job.id in waiting and not job.lease]
        yield from ((job.id, job.index, job.run.started) for job in changed if job.run)
        for job_id in {job.id for job in changed}:
            if all(job.state is not State.PEND for job in controller.unfinished(JobRef(job_id))):
                waiting.remove(job_id)
        if not waiting or is_late():
            return
