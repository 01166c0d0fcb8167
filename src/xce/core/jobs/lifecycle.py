"""The steps of a job's life, whoever causes them: each changes the record, the scheduler's books and the worker."""

from functools import partial

from msgspec.structs import replace

from xce.core.jobs.eligibility import Eligibility, add_waits
from xce.core.jobs.retries import Retry, automatic_retry, requeue_exit_values
from xce.core.jobs.store import JobStore
from xce.core.scheduler.placement.runner import describe_hosts
from xce.core.scheduler.queue.request_classes import Waits
from xce.core.scheduler.resources.ledger import Charges
from xce.core.scheduler.scheduler import Scheduler
from xce.core.scheduler.session import Readiness
from xce.core.sweeps.manager import SweepManager
from xce.core.timers import Timers
from xce.model.changes import ClusterState, Transition
from xce.model.indices import Indices
from xce.model.job import MAX_EVENTS, WAITING, Ending, Event, EventKind, Job, Outcome, Run, State, Term, Usage
from xce.model.orders import AttemptId, Launch, Order, Resume, SetLimits, Signal, Suspend, Terminate
from xce.model.selection import JobRef

_DEADLINE_PASSED = "The job's termination time has passed."
_PEND, _RUN, _DONE = State.PEND, State.RUN, State.DONE  # looking a member up in its enum is slow


class Lifecycle:
    """Implements the scheduler's `Clerk`."""

    def __init__(
        self, records: JobStore, eligibility: Eligibility, scheduler: Scheduler, timers: Timers, standing: ClusterState
    ) -> None:
        self._records, self._eligibility, self._scheduler, self._timers = records, eligibility, scheduler, timers
        self.sweeps = SweepManager(records, eligibility, self, scheduler, timers, standing)
        self.orders: list[Order] = []
        self.transitions: list[Transition] = []

    def settle(self) -> None:
        """Follow the latest changes through to the jobs that depend on them."""
        eligibility = self._eligibility
        while eligibility.news or eligibility.orphans:
            eligibility.review()
            orphans, eligibility.orphans = eligibility.orphans, []
            for job in orphans:
                self.finish_unstarted(job, State.EXIT, Term.ORPHAN, eligibility.why_orphaned(job))
        if self.sweeps.courses:
            self.sweeps.review()
            if eligibility.news:
                self.settle()

    def set_state(self, job: Job, state: State) -> None:
        self._records.set_state(job, state)
        self._eligibility.notice(job)
        self.announce(job)

    def announce(self, job: Job) -> None:
        if job.chunk:
            return
        code = job.outcome.exit_code if job.outcome else None
        self.transitions.append(
            Transition(self._timers.now, job.id, job.indices, job.spec.request.user, job.state, code)
        )
        plugins = self._scheduler.scheduler_state.plugins
        if plugins.hooks["job_updated"]:
            plugins.tell("job_updated", job)

    def note(self, job: Job, what: EventKind, by: str = "", detail: str = "", state: State | None = None) -> None:
        """Add to the job's history, and go into `state` if one is given."""
        job.events = (*job.events[1 - MAX_EVENTS :], Event(self._timers.now, what, state or job.state, by, detail))
        if state:
            self.set_state(job, state)
        else:
            self._records.touch(job)

    # Waiting

    def watch_deadline(self, job: Job) -> None:
        if job.spec.deadline is not None:
            self._timers.at(job.spec.deadline, partial(self._meet_deadline, job.id))

    def _meet_deadline(self, job_id: int) -> None:
        self.settle()
        for job in self._records.unfinished(JobRef(job_id)):
            if job.spec.deadline is None or job.spec.deadline > self._timers.now:
                continue
            if job.run:
                self.terminate(job, Ending(Term.DEADLINE, State.EXIT, _DEADLINE_PASSED))
            else:
                self._eligibility.withdraw(job)
                self.finish_unstarted(job, State.EXIT, Term.DEADLINE, _DEADLINE_PASSED)

    def finish_unstarted(self, job: Job, state: State, term: Term, detail: str = "") -> None:
        """The record must have been withdrawn."""
        job.outcome = Outcome(self._timers.now, term=term, detail=detail)
        self.set_state(job, state)

    # What a session decides

    def readiness(self, job: Job) -> Readiness:
        if not self._records.has(job):
            return self.sweeps.readiness(job) if job.chunk else "job_not_found"
        if job.state is not _PEND or (job.spec.array_limit and self._eligibility.is_at_limit(job)):
            return "nothing_to_schedule"
        return "ready"

    def set_aside(self, job: Job) -> None:
        if job.chunk:
            self.sweeps.set_aside(job)
            return
        self._eligibility.withdraw(job)
        if job.state in WAITING:
            self._eligibility.admit(job)

    def start(self, job: Job, run: Run, waits: Waits, charges: Charges) -> Job:
        if job.chunk:
            return self.sweeps.start(job, run)
        indices = job.indices
        if indices is not None and indices.first < indices.last:
            job = self._records.split(job, Indices.one(indices.first), indices.without(indices.first))
        if codes := requeue_exit_values(job, self._scheduler.config.queues.get(job.spec.request.queue)):
            run = replace(run, requeue_exit_values=codes)
        job.run, job.retry_at = run, None
        job.attempt += 1
        if waits:
            add_waits(job, waits)
        self.set_state(job, _RUN)
        self._scheduler.enter(job, charges)
        self.orders.append(Launch(AttemptId.of(job), job))
        return job

    def preempt(self, victim: Job, by: Job | None, *, requeue: bool) -> None:
        """`by` is None when the queue's run window closes."""
        label = "" if by is None else f"{by.id}[{by.index}]" if by.indices and not by.chunk else by.label
        if by is None:
            detail = f"The run window of queue {victim.spec.request.queue} has closed."
        else:
            detail = f"Displaced by job {label} of {by.spec.request.user} in queue {by.spec.request.queue}."
        if requeue:
            self.note(victim, EventKind.PREEMPTED, label, detail)
            self.terminate(victim, Ending(Term.PREEMPT, State.PEND, detail))
        else:
            self.suspend(victim, EventKind.PREEMPTED if by else EventKind.STOPPED, label, State.SSUSP, detail)
            if victim.chunk and by:  # its slot is free at once, and other hosts can do its items
                self.terminate(victim, Ending(Term.PREEMPT, State.PEND, detail))

    def signal_closed_window(self, job: Job, opens: float) -> None:
        number = job.spec.window_signal
        assert job.run and number
        job.run = replace(job.run, signalled_until=opens)
        detail = f"Signal {number}: the run window of queue {job.spec.request.queue} has closed."
        self.note(job, EventKind.SIGNALLED, detail=detail)
        self.orders.append(Signal(AttemptId.of(job), number))

    def resume(self, job: Job, by: str = "") -> None:
        job.paused += self._timers.now - (job.suspended_since or self._timers.now)
        self.note(job, EventKind.RESUMED, by, state=State.RUN)
        if job.progress:
            self.sweeps.resume(job, by)
            return
        self._scheduler.update(job)
        self.orders.append(Resume(AttemptId.of(job)))

    # Running

    def suspend(self, job: Job, what: EventKind, by: str, state: State, detail: str = "") -> None:
        if job.progress:
            self.note(job, what, by, detail, state)
            self.sweeps.suspend(job, by)
            return
        if job.state is State.RUN:
            self.orders.append(Suspend(AttemptId.of(job)))
        self.note(job, what, by, detail, state)
        self._scheduler.update(job)

    def can_terminate(self, job: Job, term: Term) -> bool:
        """A kill overrides a requeue that is under way, and a deadline's long warning; nothing overrides a kill."""
        if job.ending is None or job.ending.then in WAITING:
            return True
        is_warned = job.ending.term is Term.DEADLINE and self._scheduler.config.strict_lsf
        return is_warned and term in (Term.OWNER, Term.ADMIN)

    def terminate(self, job: Job, ending: Ending) -> None:
        if self.can_terminate(job, ending.term):
            job.ending = ending
            self._records.touch(job)
            if job.progress:
                self.sweeps.terminate(job, ending)
                return
            self._scheduler.update(job)
            self.orders.append(Terminate(AttemptId.of(job), ending.term, ending.detail))

    def remove(self, job: Job) -> None:
        """Record the end of a job that is being killed, and free what it holds, before its processes are gone."""
        assert job.run and job.ending
        hosts = tuple(job.run.allocation.tasks_by_host())
        self.orders.append(Terminate(AttemptId.of(job), job.ending.term, job.ending.detail, hosts))
        detail = "It was removed by bkill -r, which does not wait for its processes to end."
        self.ended(job, Outcome(self._timers.now, detail=detail), job.usage)

    def ended(self, job: Job, outcome: Outcome, usage: Usage | None) -> None:
        if job.chunk:
            self.sweeps.ended(job, outcome, usage)
            return
        self._scheduler.leave(job)
        if job.state is not _RUN:
            job.paused += max(0.0, outcome.ended - (job.suspended_since or outcome.ended))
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
            if outcome.term is Term.PRE_EXEC_FAIL and job.pre_exec_failures:
                outcome = replace(outcome, detail=f"{outcome.detail} This was try {job.pre_exec_failures + 1}.".strip())
            job.outcome = outcome
            self.set_state(job, _DONE if succeeded else State.EXIT)

    def _retry(self, job: Job, retry: Retry, outcome: Outcome) -> None:
        """The tries of the pre-execution command are counted apart from the reruns, and anew for each run."""
        job.spec = replace(job.spec, request=retry.request)
        if outcome.term is Term.PRE_EXEC_FAIL:
            job.pre_exec_failures += 1
        else:
            job.pre_exec_failures, job.retries = 0, 0 if retry.hold else job.retries + 1
        job.retry_at = self._timers.now + retry.delay if retry.delay else None
        self.requeue(job, State.PSUSP if retry.hold else State.PEND, retry.why)
        job.restarted = outcome.term is Term.LOST

    def requeue(self, job: Job, state: State, why: str, by: str = "") -> None:
        """Begin again with a record that holds nothing and waits nowhere."""
        if job.run:
            start = Event(job.run.started, EventKind.STARTED, State.RUN, "", describe_hosts(job.run.allocation))
            at = max((place + 1 for place, event in enumerate(job.events) if event.state in WAITING), default=0)
            job.events = (*job.events[:at], start, *job.events[at:])
        job.run = job.usage = job.outcome = None
        job.paused, job.restarted = 0.0, False
        self.note(job, EventKind.REQUEUED, by, why, state)
        self._eligibility.admit(job)
        self.watch_deadline(job)


def orders_for(job: Job) -> list[Order]:
    """All that a worker must be told to bring a started job to where its record stands."""
    attempt, request = AttemptId.of(job), job.spec.request
    orders: list[Order] = [Launch(attempt, job), SetLimits(attempt, request.run_limit, request.mem_limit)]
    if job.ending:
        return [*orders, Terminate(attempt, job.ending.term, job.ending.detail)]
    return [*orders, Resume(attempt) if job.state is State.RUN else Suspend(attempt)]
