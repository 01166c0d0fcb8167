"""Runs a copy of the controller forward. Everything here changes the controller that it is given."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from xce.control import Controller
from xce.explain.case import ExplainContext, live_record
from xce.explain.words import Clock
from xce.model.config import WEEK
from xce.model.job import Job, Outcome, Usage
from xce.model.orders import AttemptId, Ended
from xce.model.reasons import Code
from xce.model.selection import JobRef
from xce.sched.occupancy import FAR
from xce.sim.history import MemoryHistory

HORIZON = 366 * 86400

_WATCHING_HOOKS = ("job_updated", "queue_updated", "usage_reported")
_KILLED = 130
_EVERY_WINDOW = WEEK + 86400
_NOBODY_NEW = "if no new job goes first"
_ASSUMPTIONS = "if jobs run until their -We or -W (or else for ever), succeed, and no new job goes first"


class Estimate(NamedTuple):
    start: float | None
    basis: str


def detach(controller: Controller, history: MemoryHistory) -> None:
    """What happens from here on is make-believe: it must reach neither the journal nor the plugins that watch."""
    controller.use_history(history)
    controller.sweeps.expires = False
    controller.scheduler.tracer.settings = None
    controller.scheduler.scheduler_state.plugins.hooks.update({hook: [] for hook in _WATCHING_HOOKS})


def has_started(controller: Controller, element: JobRef) -> bool:
    job = live_record(controller, element)
    return job is not None and job.run is not None


def end(controller: Controller, job: Job) -> None:
    outcome = Outcome(controller.now, _KILLED if job.ending else 0)
    controller.report(Ended(AttemptId.of(job), outcome, Usage()))


def estimate(controller: Controller, case: ExplainContext, is_late: Callable[[], bool]) -> Estimate:
    clock, element = Clock(controller.now, controller.utc_offset), case.first
    begin = case.job.spec.begin or 0
    for _ in run_forward(controller, begin, lambda: has_started(controller, element) or is_late(), is_late):
        if has_started(controller, element):
            return Estimate(controller.now, _NOBODY_NEW if controller.now == clock.now else _ASSUMPTIONS)
        case.history.commit(controller.drain()[0])
        if live_record(controller, element) is None:
            return Estimate(None, f"it would be ended at {clock.at(controller.now)}, before it could start")
        if is_late():
            reached = (
                f"not before {clock.at(controller.now)}, as far as" if controller.now > clock.now else "later than"
            )
            return Estimate(None, f"{reached} there was time to simulate")
    return Estimate(None, _no_ground(controller, element))


def run_forward(
    controller: Controller, begin: float, should_stop: Callable[[], bool], is_late: Callable[[], bool]
) -> Iterator[None]:
    """Simulate job ends and sessions until nothing more will happen, and pause after each session.

    `begin` is the latest start time (-b) that is worth waiting for. `should_stop` cuts a session short.
    """
    horizon, by_end = controller.now + HORIZON, controller.scheduler.scheduler_state.running_jobs.by_end
    # Windows set timers for ever. Once all have come round with no end in sight, more of them will not help.
    has_windows = any(queue.run_windows or queue.dispatch_windows for queue in controller.config.queues.values())
    has_windows = has_windows or any(host.dispatch_windows for host in controller.config.hosts.values())
    hope = max(controller.now, begin) + _EVERY_WINDOW
    _forget_passed_estimates(controller)
    while True:
        controller.schedule(should_stop)
        yield
        if not controller.needs_session:
            timer = controller.next_timer
            moment = min(by_end.ends[0] if by_end and by_end.ends[0] < FAR else inf, inf if timer is None else timer)
            if by_end and by_end.ends[0] < FAR:
                hope = max(hope, controller.now + _EVERY_WINDOW)
            if moment > horizon or (has_windows and moment > hope):
                return
            controller.advance(max(moment, controller.now))
        while by_end and by_end.ends[0] <= controller.now and not is_late():
            end(controller, next(iter(by_end)).job)


def _forget_passed_estimates(controller: Controller) -> None:
    """A job that has outlived its -We is known only to end at its limit."""
    overdue = takewhile(
        lambda running_job: running_job.end < controller.now, controller.scheduler.scheduler_state.running_jobs.by_end
    )
    for job in [running_job.job for running_job in overdue if running_job.job.spec.request.run_estimate]:
        job.spec = replace(job.spec, request=replace(job.spec.request, run_estimate=None))
        controller.scheduler.update(job)


def _no_ground(controller: Controller, element: JobRef) -> str:
    job, scheduler = live_record(controller, element), controller.scheduler
    assert job
    if job.condition is not None:
        return "it is not known when its dependency will be met"
    found, scheduler_state = scheduler.backlog.locate(job), scheduler.scheduler_state
    demand = found and found[0].demand
    failed = any(reason.code in (Code.PLUGIN, Code.ERROR) for reason in controller.reasons(job))
    if (
        failed
        or not scheduler_state.running_jobs.by_end
        or (demand and not scheduler_state.placer.fits_drained(demand))
    ):
        return "it would wait even if every other job ended"
    return "it depends on jobs of unknown length, which have neither -W nor -We"
