"""Deals the items of sweeps out in leases, and takes their results in.

A sweep's own record is the one job that users see. It passes the gates like any other, but holds nothing itself. Its
bids wait in the scheduler's lines and its leases are the scheduler's tenants, so queues, limits and fair share apply.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import msgpack
from msgspec.structs import replace

from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.store import JobStore, Key
from xce.core.scheduler.scheduler import Scheduler
from xce.core.scheduler.session import Readiness
from xce.core.sweeps import progress
from xce.core.sweeps.chunk_size import Runner
from xce.core.sweeps.host_selection import Pick, SchedulerJudge, candidates, select
from xce.core.sweeps.state import HeldChunk, SweepState
from xce.core.timers import Timers
from xce.model.changes import Changes, ClusterState
from xce.model.job import FINISHED, Ending, EventKind, Job, Outcome, Run, State, Term, Usage
from xce.model.orders import AttemptId, Ended, Launch, Recall, Report, Signal
from xce.model.reasons import Code, Reason
from xce.model.sweep import Failure, Halt, Results, Span, SweepProgress, failures_key, output_key

if TYPE_CHECKING:
    from xce.core.jobs.lifecycle import Lifecycle

CHECK_INTERVAL = 10
SILENT_CHECKS = 6  # counted, not timed, so that a controller that was itself held up expires nothing
UNFIT_FOR = 60  # seconds until hosts that could not run a program are tried again; it doubles each time
LONGEST_UNFIT = 900


class SweepManager:
    def __init__(
        self,
        records: JobStore,
        eligibility: Eligibility,
        lifecycle: Lifecycle,
        scheduler: Scheduler,
        timers: Timers,
        standing: ClusterState,
    ) -> None:
        self._records, self._eligibility, self._lifecycle = records, eligibility, lifecycle
        self._scheduler, self._timers, self._standing = scheduler, timers, standing
        self.courses: dict[int, SweepState] = {}
        self.leases: dict[Key, HeldChunk] = {}  # with the revoked ones, which may outlive their sweep
        self.expires = True  # false where hosts are make-believe, and renew nothing
        self.due: set[int] = set()  # sweeps whose bids may be out of date, or that may have no lease
        self._stirred = eligibility.stirred
        self._shown: set[int] = set()  # sweeps whose hosts have changed since the last drain
        self._dropped: list[Key] = []
        self._batches: dict[bytes, bytes] = {}
        self._compiler = (
            scheduler.scheduler_state.compiler
        )  # the scheduler replaces it whenever a host is barred or added
        self._hosts_version = 0
        self._check_is_due = False

    def open(self, job: Job) -> None:
        assert job.spec.sweep
        count = job.spec.sweep.count
        job.progress = job.progress or SweepProgress((Span(1, count),) if count else ())
        self.courses[job.id] = SweepState(job)
        self._stirred.add(job.id)

    def restore(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.chunk is None:
                self.open(job)
                continue
            held = self.leases[job.key] = HeldChunk(job)
            if job.chunk.items:
                self.courses[job.id].add(held)
            self._await_check()

    @property
    def has_news(self) -> bool:
        return bool(self._shown or self._dropped)

    def drain(self, changes: Changes) -> None:
        for job_id in self._shown & self.courses.keys():
            self.courses[job_id].show_hosts()
        if self._dropped:
            gone = set(self._dropped)
            changes.jobs = [job for job in changes.jobs if job.key not in gone]
        changes.contents.update(self._batches)
        changes.dropped, self._dropped, self._batches, self._shown = self._dropped, [], {}, set()

    # Keeping bids and leases in step with each sweep's own record

    def hosts_changed(self) -> None:
        """In what they advertise, or in which of them are busy."""
        self._hosts_version += 1
        self._stirred.update(self.courses)

    def review(self) -> None:
        if self._compiler is not self._scheduler.scheduler_state.compiler:
            self._compiler = self._scheduler.scheduler_state.compiler
            self.hosts_changed()
        while self._stirred:
            for job_id in sorted(self._stirred):
                if job_id in self.courses:
                    self._review(self.courses[job_id])
                self._stirred.discard(job_id)

    def _review(self, course: SweepState) -> None:
        job = course.job
        may_run = self._may_run(job)
        if not course.leases and (course.is_ending or (not course.tally.waiting and (may_run or job.run))):
            self._finish(course)
        is_over = job.state in FINISHED
        self._queue_bids(course, may_run and not is_over and course.wants_leases)
        if is_over:
            del self.courses[job.id]
        elif may_run and (job.run or course.basis != self._basis(job)):
            self.due.add(job.id)

    def _basis(self, job: Job) -> object:
        return (self._hosts_version, job.spec, job.rank)

    def before_session(self) -> None:
        """Bids are made anew only now, so that news of a thousand hosts costs one selection."""
        self.review()
        for job_id in sorted(self.due & self.courses.keys()):
            self._refresh(self.courses[job_id])

    def _refresh(self, course: SweepState) -> None:
        job, now = course.job, self._timers.now
        laggards, until = course.speeds.laggards(course.left, now)
        if laggards != course.laggards:
            course.laggards, course.basis = laggards, None
        if laggards and not now < course.wake_at <= until:
            course.wake_at = until
            self._timers.at(until, partial(self.due.add, job.id))
        if course.basis != self._basis(job) and self._may_run(job):
            self._queue_bids(course, False)
            course.basis = self._basis(job)
            course.make_bids(self.picks(job), self._scheduler.scheduler_state.table.names)
            self._recall_from_busy_hosts(course)
            self._queue_bids(course, course.wants_leases)

    def _may_run(self, job: Job) -> bool:
        return job.state is State.RUN or self._eligibility.has_passed(job)

    def after_session(self) -> None:
        """A sweep that is left with no lease is pending again, and so has reasons."""
        self.review()  # what the session itself has done calls for no other
        for course in map(self.courses.__getitem__, sorted(self.due & self.courses.keys())):
            if course.job.state is State.RUN and not course.leases and not course.job.ending:
                course.job.run = None
                self._lifecycle.set_state(course.job, State.PEND)
                self._eligibility.admit(course.job)
        self.due.clear()

    def _queue_bids(self, course: SweepState, wanted: bool) -> None:
        for bid in course.bids.values():
            if wanted and not bid.is_queued:
                self._scheduler.enqueue(bid.job, self._timers.now)
            elif bid.is_queued and not wanted:
                self._scheduler.dequeue(bid.job)
            bid.is_queued = wanted

    def _recall_from_busy_hosts(self, course: SweepState) -> None:
        for held in course.leases.values() if self._standing.busy_hosts else ():
            if held.host in self._standing.busy_hosts:
                self._recall(held)

    def _recall(self, held: HeldChunk) -> None:
        if not held.is_recalled:
            held.is_recalled = True
            self._lifecycle.orders.append(Recall(AttemptId.of(held.job)))

    def _finish(self, course: SweepState) -> None:
        job, tally, now = course.job, course.tally, self._timers.now
        ending, job.ending = job.ending, None
        if job.run is None:
            self._eligibility.withdraw(job)
        course.show_hosts()
        job.paused += now - (job.suspended_since or now)
        if ending and tally.waiting:
            job.outcome, state = Outcome(now, 130, term=ending.term, detail=ending.detail), ending.then
        elif tally.halt and tally.waiting:
            job.outcome, state = Outcome(now, tally.halt.exit_code, detail=tally.halt.why), State.EXIT
        elif tally.failed:
            detail = f"{tally.failed:,} of {tally.failed + tally.done:,} items failed."
            job.outcome, state = Outcome(now, 1, detail=detail), State.EXIT
        else:
            job.outcome, state = Outcome(now, 0), State.DONE
        self._lifecycle.set_state(job, state)

    # What befalls a sweep's own record once it has started

    def terminate(self, job: Job, ending: Ending) -> None:
        self._stirred.add(job.id)
        for lease in self.leases_of(job):
            self._lifecycle.terminate(lease, ending)

    def suspend(self, job: Job, by: str) -> None:
        self._stirred.add(job.id)
        for lease in self.leases_of(job):
            if not lease.ending:
                self._lifecycle.suspend(lease, EventKind.STOPPED, by, State.USUSP)

    def resume(self, job: Job, by: str) -> None:
        self._stirred.add(job.id)
        for lease in self.leases_of(job):
            if lease.state is State.USUSP and lease.preempted:
                self._lifecycle.suspend(lease, EventKind.RESUMED, by, State.SSUSP)
            elif lease.state is State.USUSP:
                self._lifecycle.resume(lease, by)

    def signal(self, job: Job, number: int) -> None:
        self._lifecycle.orders += [Signal(AttemptId.of(lease), number) for lease in self.leases_of(job)]

    def leases_of(self, job: Job) -> list[Job]:
        return [held.job for held in self.courses[job.id].leases.values()]

    # In a session

    def readiness(self, bid: Job) -> Readiness:
        return "ready" if self.courses[bid.id].wants_leases else "nothing_to_schedule"

    def set_aside(self, bid: Job) -> None:
        self._scheduler.dequeue(bid)
        self.courses[bid.id].bids[bid.index].is_queued = False

    def start(self, bid: Job, run: Run) -> Job:
        course, is_busy = self.courses[bid.id], run.allocation.buckets[0].host in self._standing.busy_hosts
        job, held = course.job, course.grant(course.bids[bid.index], Run(run.started, run.allocation), is_busy=is_busy)
        self.leases[held.job.key] = held
        course.add(held)
        if job.run is None:
            self._eligibility.withdraw(job)
            began = run.started if course.tally.began is None else course.tally.began
            job.progress, job.run, job.attempt = replace(course.tally, began=began), Run(began, run.allocation), 1
            self._lifecycle.set_state(job, State.RUN)
        self._changed(job)
        self._records.touch(held.job)
        self._scheduler.enter(held.job)
        self._lifecycle.orders.append(Launch(AttemptId.of(held.job), held.job))
        self._await_check()
        return held.job

    # Leases

    def lease(self, job_id: int, index: int) -> Job | None:
        held = self.leases.get((job_id, index))
        return held.job if held else None

    def report(self, lease: Job, report: Report) -> None:
        if isinstance(report, Ended):
            self.ended(lease, report.outcome, report.usage, report.results)
        else:
            held = self.leases[lease.key]
            held.ran, held.silence, lease.usage = report.items, 0, report.usage
            self._scheduler.update(lease)

    def ended(self, lease: Job, outcome: Outcome, usage: Usage | None, results: Results | None = None) -> None:
        """The one place where items get their results. A revoked lease has no items, so its word counts for nothing."""
        held = self.leases.pop(lease.key)
        self._scheduler.leave(lease)
        self._dropped.append(lease.key)
        if (span := held.terms.items) is None:
            return
        course, host = self.courses[lease.id], held.host
        results = results or _results_from(outcome, span, lease.run_time(self._timers.now))
        if results:
            course.remove(held, results.ran, len(results.failures), results.seconds)
            tally, failures = progress.settle(course.tally, span, results, host, last_try=held.terms.last_try)
        else:
            course.remove(held)
            tally, failures = progress.lose(course.tally, span, host, outcome.detail)
        if results and results.unfit:
            self._note_unfit(course, held.runner, results.unfit)
        course.job.progress = self._store(lease.id, tally, failures, results.output if results else b"")
        course.charge(held, usage or Usage(), self._timers.now)
        self._changed(course.job)
        if not course.is_ending and (halt := progress.reason_to_halt(course.job.spec, course.tally, results)):
            self._halt(course, halt)

    def _halt(self, course: SweepState, halt: Halt) -> None:
        course.job.progress = replace(course.tally, halt=halt)
        for held in course.leases.values():
            if course.sweep.halts_now:
                self._lifecycle.terminate(held.job, Ending(Term.OWNER, State.EXIT, halt.why))
            else:
                self._recall(held)

    def _store(self, job_id: int, tally: SweepProgress, failures: list[Failure], output: bytes) -> SweepProgress:
        if not failures and not output:
            return tally
        self._batches[failures_key(job_id, tally.batches)] = msgpack.encode(failures)
        self._batches[output_key(job_id, tally.batches)] = output
        return replace(tally, batches=tally.batches + 1, output_size=tally.output_size + len(output))

    def _changed(self, job: Job) -> None:
        self._records.touch(job)
        self._stirred.add(job.id)
        self._shown.add(job.id)

    def _note_unfit(self, course: SweepState, runner: Runner, why: str) -> None:
        if not course.unfit:
            course.unfit_for = min(max(2 * course.unfit_for, UNFIT_FOR), LONGEST_UNFIT)
            self._timers.at(self._timers.now + course.unfit_for, partial(self._try_again, course))
        if runner not in course.unfit:
            course.unfit[runner], course.basis = why, None

    def _try_again(self, course: SweepState) -> None:
        course.unfit, course.basis = {}, None
        self._stirred.add(course.job.id)

    def _await_check(self) -> None:
        if self.expires and not self._check_is_due:
            self._check_is_due = True
            self._timers.at(self._timers.now + CHECK_INTERVAL, self._check)

    def _check(self) -> None:
        self._check_is_due = False
        for course in self.courses.values() if self.expires else ():
            for held in list(course.leases.values()):
                held.silence += 1
                if held.silence > SILENT_CHECKS:
                    self._revoke(course, held)
                self._await_check()

    def _revoke(self, course: SweepState, held: HeldChunk) -> None:
        """Its items go to others. It keeps its slot until its host says that it has ended, or is given up."""
        lease = held.job
        assert held.terms.items
        course.remove(held)
        course.job.progress = progress.put_back(course.tally, [held.terms.items])
        course.charge(held, lease.usage or Usage(), self._timers.now)
        lease.chunk = replace(held.terms, items=None)
        self._records.touch(lease)
        self._changed(course.job)
        self._lifecycle.terminate(lease, Ending(Term.LOST, State.PEND, "The lease has expired."))

    # Questions

    def picks(self, job: Job) -> list[Pick]:
        course = self.courses[job.id]
        unfit = dict.fromkeys(course.laggards, "so slow that one of the last items would hold up the finish")
        unfit |= course.unfit
        hosts = candidates(job.spec, self._scheduler, self._standing, unfit)
        return select(hosts, SchedulerJudge(self._scheduler, job.spec.request))

    def reasons(self, job: Job) -> list[Reason]:
        """Why a sweep that has passed the gates gets no lease."""
        self._refresh(self.courses[job.id])
        bids, picks = self.courses[job.id].bids.values(), self.picks(job)
        reasons = [reason for bid in bids for reason in self._scheduler.reasons(bid.job)]
        reasons = [reason for reason in dict.fromkeys(reasons) if reason.code is not Code.HOST_NOT_ASKED]
        if not reasons:
            reasons.append(Reason(Code.NO_ELIGIBLE_HOST, "no host is eligible for its leases"))
        return reasons + _left_out(picks)


def _left_out(picks: Iterable[Pick]) -> list[Reason]:
    whys = Counter(pick.rejection or f"busy: {pick.busy}" for pick in picks if not pick.ways)
    return [Reason(Code.HOST_NOT_ELIGIBLE, why, count, why) for why, count in whys.most_common()]


def _results_from(outcome: Outcome, span: Span, seconds: float) -> Results | None:
    """For a lease that ended with no word of its items: it was lost, could not start, or is a simulated one."""
    if outcome.term is Term.LOST:
        return None
    if outcome.term is Term.CWD_NOTEXIST or (outcome.term is None and outcome.exit_code is None):
        return Results(unfit=(outcome.detail[:1].lower() + outcome.detail[1:]).rstrip(".") or "its lease did not start")
    if outcome.term not in (None, Term.RUNLIMIT, Term.MEMLIMIT):
        return Results()
    failed = range(span.first, span.end) if outcome.exit_code else ()
    return Results(span.count, seconds, tuple(Failure(number, b"", outcome.exit_code) for number in failed))
