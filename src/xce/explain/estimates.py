"""Start time estimates for `xce why` and `bjobs`, from a forward simulation on a copy of the controller."""

import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from math import inf
from typing import NamedTuple

from xce.commands.effects import EstimateStarts, StartTimes
from xce.config.times import WEEK
from xce.core import Controller, Queries, WhatIf
from xce.explain import licences
from xce.explain.context import ExplainContext, finished_predecessors, live_record
from xce.explain.forking import Stopwatch, Work, in_copy
from xce.explain.job_ends import JobEnds
from xce.explain.text import Clock
from xce.model.changes import Changes
from xce.model.job import Job, Outcome, State, Usage
from xce.model.orders import AttemptId, Ended
from xce.model.reasons import Code
from xce.model.selection import JobRef
from xce.sim.history import MemoryHistory
from xce.util.text import counted

HORIZON = 366 * 86400

_KILLED = 130
_EVERY_WINDOW = WEEK + 86400
_NO_NEW_JOBS = "if no new job goes first"
_ASSUMPTIONS = "if jobs run until their -We or -W (or else for ever), succeed, and no new job goes first"
_PREDICTION_CPU_TIME = 0.05  # seconds that `xce why` may spend on predicting the running jobs' ends


class Estimate(NamedTuple):
    """A job's estimated start, with what that assumes or why there is none."""

    start: float | None
    basis: str


def has_started(controller: Controller, element: JobRef) -> bool:
    job = live_record(controller, element)
    return job is not None and job.run is not None


def report_end(controller: Controller, job: Job) -> None:
    outcome = Outcome(controller.now, _KILLED if job.ending else 0)
    controller.report(Ended(AttemptId.of(job), outcome, Usage()))


def estimate(what_if: WhatIf, context: ExplainContext, is_late: Callable[[], bool]) -> Estimate:
    controller = what_if.controller
    clock, element = Clock(controller.now, controller.utc_offset), context.first
    begin = context.job.spec.begin or 0
    ends = JobEnds(controller, _PREDICTION_CPU_TIME)
    for changes in run_forward(what_if, ends, begin, lambda: has_started(controller, element) or is_late(), is_late):
        if has_started(controller, element):
            return Estimate(controller.now, _NO_NEW_JOBS if controller.now == clock.now else _basis(ends))
        context.history.commit(changes)
        if live_record(controller, element) is None:
            return Estimate(None, f"it would be ended at {clock.at(controller.now)}, before it could start")
        if is_late():
            reached = (
                f"not before {clock.at(controller.now)}, as far as" if controller.now > clock.now else "later than"
            )
            return Estimate(None, f"{reached} there was time to simulate")
    return Estimate(None, _why_no_estimate(controller, element))


def _basis(ends: JobEnds) -> str:
    if not ends.as_predicted:
        return _ASSUMPTIONS
    predicted = f"{counted(ends.as_predicted, 'job')} {'ends' if ends.as_predicted == 1 else 'end'}"
    others = f" and {ends.as_requested:,} at -We or -W" if ends.as_requested else ""
    return f"if {predicted} as predicted from similar finished jobs{others}, none fails, and no new job goes first"


def run_forward(
    what_if: WhatIf, ends: JobEnds, begin: float, should_stop: Callable[[], bool], is_late: Callable[[], bool]
) -> Iterator[Changes]:
    """Simulate job ends and sessions until nothing more will happen, and yield the changes after each session.

    `begin` is the latest start time (-b) that is worth waiting for. `should_stop` cuts a session short.
    """
    controller = what_if.controller
    horizon = controller.now + HORIZON
    # Windows set timers for ever. Once all have recurred with no job due to end, more of them will not help.
    has_windows = any(queue.run_windows or queue.dispatch_windows for queue in controller.config.queues.values())
    has_windows = has_windows or any(host.dispatch_windows for host in controller.config.hosts.values())
    has_windows = has_windows or any(each.windows for each in controller.advance_reservations.values())
    last_useful = max(controller.now, begin, controller.inspector.last_one_time_change()) + _EVERY_WINDOW
    what_if.drop_passed_estimates()
    while True:
        controller.schedule(should_stop)
        yield (changes := controller.drain()[0])
        ends.follow(changes.jobs)
        if not controller.needs_session:
            timer, next_end = controller.next_timer, ends.next_time()
            moment = min(next_end, inf if timer is None else timer)
            if next_end < inf:
                last_useful = max(last_useful, controller.now + _EVERY_WINDOW)
            if moment > horizon or (has_windows and moment > last_useful):
                return
            controller.advance(max(moment, controller.now))
        while not is_late() and (job := ends.take_due()):
            report_end(controller, job)


def _why_no_estimate(queries: Queries, element: JobRef) -> str:
    job = live_record(queries, element)
    assert job
    if job.condition is not None:
        return "it is not known when its dependency will be met"
    failed = any(reason.code in (Code.PLUGIN, Code.ERROR) for reason in queries.reasons(job))
    if failed or not queries.inspector.waits_for_running_jobs(job):
        return licences.why_no_estimate(queries, queries.reasons(job)) or "it would wait even if every other job ended"
    return "it depends on jobs of unknown length, which have neither -W nor -We, nor similar finished jobs"


# The copy cannot read the history, so what dependencies need of it is read first, for so many jobs and records.
_JOBS_PREPARED = 200
_PREDECESSORS_READ = 2000


def estimate_starts(controller: Controller, wanted: EstimateStarts) -> StartTimes:
    """Estimate start times in a forked copy, and block until it answers."""
    return decode(in_copy(prepare(controller, wanted))) if has_pending(controller, wanted) else {}


def has_pending(controller: Controller, wanted: EstimateStarts) -> bool:
    return next(_pending(controller, wanted), None) is not None


def prepare(controller: Controller, wanted: EstimateStarts) -> Work:
    """Read what the simulation needs from the history, and return the work for a copy to do."""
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
        return watch.cpu_time() > wanted.seconds

    what_if = controller.start_what_if(history)
    jobs = list(_pending(controller, wanted))
    waiting = {job.id for job in jobs}
    ends, begin = JobEnds(controller, wanted.seconds / 3), max((job.spec.begin or 0 for job in jobs), default=0)
    for changes in run_forward(what_if, ends, begin, is_late, is_late):
        history.commit(changes)
        changed = [job for job in changes.jobs if job.id in waiting and not job.chunk]
        yield from ((job.id, job.index, job.run.started) for job in changed if job.run)
        for job_id in {job.id for job in changed}:
            if all(job.state is not State.PEND for job in controller.unfinished(JobRef(job_id))):
                waiting.remove(job_id)
        if not waiting or is_late():
            return
