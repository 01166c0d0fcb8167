"""A job's state transitions. Each updates the job's record and the scheduler, and queues the orders for its host."""

import signal
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from xce.core.hosts.quarantine import Quarantine
from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.retries import Retry, automatic_retry
from xce.core.jobs.store import JobStore
from xce.core.jobs.waits import add_waits
from xce.core.outbox import Outbox
from xce.core.scheduler.placement.runner import describe_hosts
from xce.core.scheduler.queue.request_classes import Waits
from xce.core.scheduler.resources.ledger import Charges
from xce.core.scheduler.scheduler import Scheduler
from xce.core.scheduler.session import Readiness
from xce.core.timers import Timers
from xce.model.changes import Transition
from xce.model.errors import WrongState
from xce.model.indices import Indices
from xce.model.job import MAX_EVENTS, WAITING, Ending, Event, EventKind, Job, Outcome, Run, State, Term, Usage
from xce.model.orders import AttemptId, Ended, Launch, Order, Report, Resume, SetLimits, Signal, Suspend, Terminate
from xce.model.reasons import Reason
from xce.model.selection import JobRef

FATAL_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
WINDOW_CLOSED = "The run window of queue"  # how the detail of that event begins

_SUSP_USER_STOP, _SUSP_QUEUE_WINDOW, _SUSP_HOST_LOCK, _SUSP_MBD_PREEMPT, _SUSP_ADMIN_STOP = 0x2, 0x8, 0x20, 0x80, 0x4000
_DEADLINE_PASSED = "The job's termination time has passed."
_PEND, _RUN, _DONE = State.PEND, State.RUN, State.DONE  # looking a member up in its enum is slow


class LifecycleContext(NamedTuple):
    """The parts of the core that state transitions act on."""

    store: JobStore
    eligibility: Eligibility
    scheduler: Scheduler
    timers: Timers
    outbox: Outbox
    quarantine: Quarantine
    propagate: Callable[[], None]  # see `Lifecycles.propagate`


class Lifecycle:
    """The state transitions of an ordinary job or array element. Sweeps and their chunks override what differs."""

    holds_resources = True  # whether a started record has an allocation of its own in the scheduler

    def __init__(self, context: LifecycleContext) -> None:
        self._store, self._eligibility, self._scheduler = context.store, context.eligibility, context.scheduler
        self._timers, self._outbox, self._quarantine = context.timers, context.outbox, context.quarantine
        self._propagate, self._reservations = context.propagate, context.eligibility.reservations

    # Recording

    def set_state(self, job: Job, state: State) -> None:
        self._store.set_state(job, state)
        self._eligibility.state_changed(job)
        self.publish(job)

    def publish(self, job: Job) -> None:
        """Add the job's current state to the event stream, and tell the plugins."""
        if self._outbox.has_transitions:
            code = job.outcome.exit_code if job.outcome else None
            self._outbox.changes.transitions.append(
                Transition(self._timers.now, job.id, job.indices, job.spec.request.user, job.state, code)
            )
        plugins = self._scheduler.scheduler_state.plugins
        if plugins.hooks["job_updated"]:
            plugins.tell("job_updated", job)

    def add_event(self, job: Job, what: EventKind, by: str = "", detail: str = "", state: State | None = None) -> None:
        """Add to the job's history, and go into `state` if one is given."""
        job.events = (*job.events[1 - MAX_EVENTS :], Event(self._timers.now, what, state or job.state, by, detail))
        if state:
            self.set_state(job, state)
        else:
            self._store.touch(job)

    # Before the start

    def submit(self, job: Job) -> None:
        self._store.add(job, is_new=True)
        self._store.touch(job)
        self.publish(job)
        self._eligibility.admit(job)
        if job.spec.deadline is not None:
            self.watch_deadline(job)

    def restore(self, job: Job) -> None:
        """Load an unfinished record after a restart."""
        self._store.add(job)
        if job.spec.deadline is not None:
            self.watch_deadline(job)

    def watch_deadline(self, job: Job) -> None:
        if job.spec.deadline is not None:
            self._timers.at(job.spec.deadline, partial(self._on_deadline, job.id))

    def _on_deadline(self, job_id: int) -> None:
        self._propagate()
        for job in self._store.unfinished(JobRef(job_id)):
            if job.spec.deadline is None or job.spec.deadline > self._timers.now:
                continue
            if job.run:
                self.terminate(job, Ending(Term.DEADLINE, State.EXIT, _DEADLINE_PASSED))
            else:
                self._eligibility.withdraw(job)
                self.finish_unstarted(job, State.EXIT, Term.DEADLINE, _DEADLINE_PASSED)

    def finish_unstarted(self, job: Job, state: State, term: Term, detail: str = "") -> None:
        """End a waiting record, which must have been withdrawn from `Eligibility`."""
        job.outcome = Outcome(self._timers.now, term=term, detail=detail)
        self.set_state(job, state)

    def pending_reasons(self, job: Job) -> list[Reason]:
        """Why an eligible job has not started."""
        return self._eligibility.queue_of(job).reasons(job)

    # Starting

    def readiness(self, job: Job) -> Readiness:
        if not self._store.has(job):
            return "job_not_found"
        if job.state is not _PEND or (job.spec.array_limit and self._eligibility.is_at_limit(job)):
            return "nothing_to_schedule"
        return "ready"

    def set_aside(self, job: Job) -> None:
        """Take a job that is no longer ready out of the scheduler's queue."""
        self._eligibility.withdraw(job)
        if job.state in WAITING:
            self._eligibility.admit(job)

    def starting_label(self, job: Job) -> str:
        """The label of what `start` would start: of several array elements, the first."""
        return f"{job.id}[{job.index}]" if job.indices else job.label

    def check_can_force(self, job: Job) -> None:
        """Raise unless `brun` applies to this kind of job."""

    def start(self, job: Job, run: Run, waits: Waits, charges: Charges) -> Job:
        indices = job.indices
        if indices is not None and indices.first < indices.last:
            job = self._store.split(job, Indices.one(indices.first), indices.without(indices.first))
        if (policy := self._scheduler.resolver.policy(job.spec.request)) and policy.changes_start:
            job.spec = policy.at_start(job.spec)
        if policy:
            run = policy.completed_run(run, job.spec.program)
        if codes := job.spec.requeue_exit_values or (policy and policy.requeue_codes and policy.requeue_codes.value):
            is_last = policy is None or (job.retries >= policy.max_requeues and not self._scheduler.config.strict_lsf)
            run = replace(run, requeue_exit_values=codes, is_last_try=is_last)
        job.run, job.retry_at = run, None
        job.attempt += 1
        if waits:
            add_waits(job, waits)
        self.set_state(job, _RUN)
        self._scheduler.enter(job, charges)
        if self._reservations.tracked:
            self._reservations.started(job)
        self._outbox.orders.append(Launch(AttemptId.of(job), job))
        return job

    # While it runs

    def report(self, job: Job, report: Report) -> None:
        if isinstance(report, Ended):
            self._quarantine.job_ended(job, report.outcome)
            self.ended(job, report.outcome, report.usage)
            if job.indices and not self._store.any_unfinished(job.id):
                self._scheduler.predictor.array_ended(job)
            self._propagate()
        else:
            job.usage = report.usage
            self._scheduler.follow_usage(job)
            self._scheduler.scheduler_state.plugins.tell("usage_reported", job, report.usage)

    def modified(self, job: Job, *, limits_changed: bool) -> None:
        """Pass a started job's new spec on to the scheduler and its host."""
        self._scheduler.update(job)
        if limits_changed:
            request = job.spec.request
            self._outbox.orders.append(SetLimits(AttemptId.of(job), request.run_limit, request.mem_limit))

    def signal(self, job: Job, number: int, by: str) -> None:
        self.add_event(job, EventKind.SIGNALLED, by, _signal_name(number))
        self._outbox.orders.append(Signal(AttemptId.of(job), number))

    def signal_closed_window(self, job: Job, opens: float) -> None:
        number = job.spec.window_signal
        assert job.run and number
        job.run = replace(job.run, signalled_until=opens)
        detail = f"Signal {number}: the run window of queue {job.spec.request.queue} has closed."
        self.add_event(job, EventKind.SIGNALLED, detail=detail)
        self._outbox.orders.append(Signal(AttemptId.of(job), number))

    def suspend(self, job: Job, what: EventKind, by: str, state: State, detail: str = "") -> None:
        was_running = job.state is State.RUN
        self.add_event(job, what, by, detail, state)
        if was_running:
            self._outbox.orders.append(_suspend_order(job))
        self._scheduler.update(job)

    def resume(self, job: Job, by: str = "") -> None:
        self._record_resumption(job, by)
        self._scheduler.update(job)
        self._outbox.orders.append(Resume(AttemptId.of(job)))

    def _record_resumption(self, job: Job, by: str) -> None:
        job.paused += self._timers.now - (job.suspended_since or self._timers.now)
        self.add_event(job, EventKind.RESUMED, by, state=State.RUN)

    def preempt(self, job: Job, by: str, detail: str, *, requeue: bool) -> None:
        """`by` is the label of the preempting job, or empty when a run window closes."""
        if requeue:
            self.displace(job, by, detail, State.PEND)
        else:
            self.suspend(job, EventKind.PREEMPTED if by else EventKind.STOPPED, by, State.SSUSP, detail)

    def displace(self, job: Job, by: str, detail: str, then: State) -> None:
        """End a preempted job's processes, after which it is PEND or EXIT."""
        self.add_event(job, EventKind.PREEMPTED, by, detail)
        self.terminate(job, Ending(Term.PREEMPT, then, detail))

    def vacate_host(self, job: Job, why: str, *, evict: bool) -> None:
        """Requeue or suspend a job on a host that its owner needs. An interactive job cannot be requeued."""
        if evict and not job.spec.program.interactive:
            self.preempt(job, "", why, requeue=True)
        elif job.state is State.RUN:
            self.suspend(job, EventKind.STOPPED, "", State.SSUSP, why)

    # Ending

    def kill(self, job: Job, by: str, then: State, reason: str = "") -> None:
        term = kill_term(by, job)
        if self._can_terminate(job, term):
            self.add_event(job, EventKind.KILLED, by, reason)
            self.terminate(job, Ending(term, then, by=by))

    def _can_terminate(self, job: Job, term: Term) -> bool:
        """A kill overrides a requeue that is under way, and a deadline's warning period. Nothing overrides a kill."""
        if job.ending is None or job.ending.then in WAITING:
            return True
        is_warned = job.ending.term is Term.DEADLINE and self._scheduler.config.strict_lsf
        return is_warned and term in (Term.OWNER, Term.ADMIN)

    def terminate(self, job: Job, ending: Ending) -> None:
        """Begin to end a started job. It keeps its resources until its host reports the end."""
        if self._can_terminate(job, ending.term):
            job.ending = ending
            self._store.touch(job)
            self._stop_processes(job, ending)

    def _stop_processes(self, job: Job, ending: Ending) -> None:
        self._scheduler.update(job)
        self._outbox.orders.append(_terminate_order(job, ending))

    def remove(self, job: Job) -> None:
        """Record the end of a job that is being killed, and free what it holds, before its processes are gone."""
        assert job.run and job.ending
        hosts = tuple(job.run.allocation.tasks_by_host())
        self._outbox.orders.append(Terminate(AttemptId.of(job), job.ending.term, job.ending.detail, hosts))
        detail = "It was removed by bkill -r, which does not wait for its processes to end."
        self.ended(job, Outcome(self._timers.now, detail=detail), job.usage)

    def ended(self, job: Job, outcome: Outcome, usage: Usage | None) -> None:
        """Free an attempt's resources, and finish or requeue the job."""
        self._scheduler.leave(job)
        if job.state is not _RUN:
            job.paused += max(0.0, outcome.ended - (job.suspended_since or outcome.ended))
        self._scheduler.predictor.learn(job, outcome, usage)
        if self._reservations.tracked:
            self._reservations.history_changed(job)
        ending, job.ending, job.usage = job.ending, None, usage
        succeeded = outcome.exit_code == 0 and outcome.term is None
        may_retry = not ending and (not succeeded or job.spec.requeue_exit_values)  # -Q may list 0
        if ending and (ending.term is Term.REQUEUE or not succeeded):  # else it finished before the order reached it
            if ending.then in WAITING:
                self.requeue(job, ending.then, ending.detail, ending.by)
                return
            job.outcome = replace(outcome, term=ending.term, detail=ending.detail or outcome.detail)
            self.set_state(job, ending.then)
        elif may_retry and (retry := automatic_retry(job, outcome, self._scheduler)):
            self._retry(job, retry, outcome)
        else:
            if job.pre_exec_failures and outcome.term is Term.PRE_EXEC_FAIL:
                outcome = replace(outcome, detail=f"{outcome.detail} This was try {job.pre_exec_failures + 1}.".strip())
            job.outcome = outcome
            self.set_state(job, _DONE if succeeded else State.EXIT)

    # Running again

    def check_can_requeue(self, job: Job) -> None:
        """Raise unless `brequeue` applies to this job."""
        if job.spec.program.interactive:
            raise WrongState("An interactive job cannot be requeued")

    def _retry(self, job: Job, retry: Retry, outcome: Outcome) -> None:
        """Failures of the pre-execution command are counted apart from reruns, and from 0 again for each run."""
        if retry.request.mem_limit != job.spec.request.mem_limit:  # it must not go back to the default
            job.spec = job.spec.with_own_values(mem_limit=retry.request.mem_limit)
        job.spec = replace(job.spec, request=retry.request)
        if outcome.term is Term.PRE_EXEC_FAIL:
            job.pre_exec_failures += 1
        else:
            job.pre_exec_failures, job.retries = 0, 0 if retry.hold else job.retries + 1
        job.retry_at = self._timers.now + retry.delay if retry.delay else None
        self.requeue(job, State.PSUSP if retry.hold else State.PEND, retry.why)
        job.restarted = outcome.term is Term.LOST

    def requeue(self, job: Job, state: State, why: str, by: str = "") -> None:
        """Put a record back in the queue. It must hold no resources, and not be queued or blocked already."""
        if job.run:
            start = Event(job.run.started, EventKind.STARTED, State.RUN, "", describe_hosts(job.run.allocation))
            at = max((place + 1 for place, event in enumerate(job.events) if event.state in WAITING), default=0)
            job.events = (*job.events[:at], start, *job.events[at:])
        job.run = job.usage = job.outcome = None
        job.spec = self._scheduler.resolver.waiting(job.spec)
        job.paused, job.restarted = 0.0, False
        self.add_event(job, EventKind.REQUEUED, by, why, state)
        self._eligibility.admit(job)
        self.watch_deadline(job)


def kill_term(by: str, job: Job) -> Term:
    return Term.OWNER if by == job.spec.request.user else Term.ADMIN


def orders_for(job: Job) -> list[Order]:
    """The orders that bring a host up to date with a started job's record."""
    attempt, request = AttemptId.of(job), job.spec.request
    orders: list[Order] = [Launch(attempt, job), SetLimits(attempt, request.run_limit, request.mem_limit)]
    if job.ending:
        return [*orders, _terminate_order(job, job.ending)]
    return [*orders, Resume(attempt) if job.state is State.RUN else _suspend_order(job)]


def _terminate_order(job: Job, ending: Ending) -> Terminate:
    requeues = bool(job.run and job.run.hooks) and ending.then in WAITING
    return Terminate(AttemptId.of(job), ending.term, ending.detail, requeues=requeues)


def _suspend_order(job: Job) -> Suspend:
    """The order for a suspended job. Its reasons are LSF's SUSP_* bits, which a suspend command reads."""
    stops = (event for event in reversed(job.events) if event.what in (EventKind.STOPPED, EventKind.PREEMPTED))
    if not (job.run and job.run.hooks) or (stop := next(stops, None)) is None:
        reasons = 0
    elif stop.what is EventKind.PREEMPTED:
        reasons = _SUSP_MBD_PREEMPT
    elif stop.by:
        reasons = _SUSP_USER_STOP if stop.by == job.spec.request.user else _SUSP_ADMIN_STOP
    else:
        reasons = _SUSP_QUEUE_WINDOW if stop.detail.startswith(WINDOW_CLOSED) else _SUSP_HOST_LOCK
    return Suspend(AttemptId.of(job), reasons)


def _signal_name(number: int) -> str:
    return next((each.name.removeprefix("SIG") for each in signal.Signals if each == number), str(number))
