"""Dispatches the items of sweeps in chunks, and records their results.

A sweep's own record is the one job that users see. It becomes eligible like any other, but holds no resources. Its
chunk requests wait in the scheduler's queue and its chunks are running jobs, so queues, limits and fair share apply.
"""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from xce.core.jobs.lifecycle import Lifecycle, LifecycleContext
from xce.core.jobs.store import Key
from xce.core.sweeps.chunk_size import Runner
from xce.core.sweeps.host_selection import Pick, SchedulerScorer, candidates, select
from xce.core.sweeps.progress import put_back, reason_to_halt, record_loss, record_results
from xce.core.sweeps.state import RunningChunk, SweepState
from xce.model.changes import Changes, ClusterState
from xce.model.job import FINISHED, Ending, Job, Outcome, Run, State, Term, Usage
from xce.model.orders import AttemptId, Ended, Launch, Recall, Report
from xce.model.reasons import Code, Reason
from xce.model.requeue import PRE_EXEC_ABORT_CODE
from xce.model.sweep import Failure, Halt, Results, Span, SweepProgress, failures_key, output_key

CHECK_INTERVAL = 10
MAX_MISSED_CHECKS = 6  # counted, not timed, so that a controller that was itself stalled expires nothing
UNFIT_BACKOFF = 60  # seconds until hosts that could not run a program are tried again; it doubles each time
MAX_UNFIT_BACKOFF = 900


class SweepManager:
    """Keeps each unfinished sweep's chunk requests and running chunks in step with its own record."""

    def __init__(self, context: LifecycleContext, cluster_state: ClusterState, lifecycle: Lifecycle) -> None:
        """`lifecycle` is that of ordinary jobs, which serves for setting a sweep's state and for ending a chunk."""
        self._store, self._eligibility, self._scheduler = context.store, context.eligibility, context.scheduler
        self._timers, self._outbox = context.timers, context.outbox
        self._cluster_state, self._lifecycle = cluster_state, lifecycle
        self.states: dict[int, SweepState] = {}
        self.chunks: dict[Key, RunningChunk] = {}  # with the revoked ones, which may outlive their sweep
        self.chunks_expire = True  # false with simulated hosts, which send no progress reports
        self.due: set[int] = set()  # sweeps whose chunk requests may be out of date, or that may have no chunk
        self._to_review = self._eligibility.changed_sweeps
        self._hosts_to_list: set[int] = set()  # sweeps whose hosts have changed since the last drain
        self._dropped: list[Key] = []
        self._results: dict[bytes, bytes] = {}
        self._compiler = self._scheduler.scheduler_state.compiler  # replaced whenever a host changes state
        self._hosts_version = 0
        self._check_is_due = False

    def add(self, job: Job) -> None:
        assert job.spec.sweep
        count = job.spec.sweep.count
        job.progress = job.progress or SweepProgress((Span(1, count),) if count else ())
        self.states[job.id] = SweepState(job)
        self._to_review.add(job.id)

    def restore_chunk(self, job: Job) -> None:
        """Load a running chunk after a restart. Its sweep, unless it has been revoked, must have been added."""
        running = self.chunks[job.key] = RunningChunk(job)
        if running.chunk.items:
            self.states[job.id].add(running)
        self._schedule_expiry_check()

    @property
    def has_changes(self) -> bool:
        return bool(self._hosts_to_list or self._dropped)

    def drain(self, changes: Changes) -> None:
        for job_id in self._hosts_to_list & self.states.keys():
            self.states[job_id].update_listed_hosts()
        if self._dropped:
            gone = set(self._dropped)
            changes.jobs = [job for job in changes.jobs if job.key not in gone]
        changes.contents.update(self._results)
        changes.dropped, self._dropped, self._results, self._hosts_to_list = self._dropped, [], {}, set()

    # Keeping chunk requests and chunks in step with each sweep's own record

    def hosts_changed(self) -> None:
        """Call when the programs that hosts advertise have changed, or which hosts are busy."""
        self._hosts_version += 1
        self._to_review.update(self.states)

    def review(self) -> None:
        if self._compiler is not self._scheduler.scheduler_state.compiler:
            self._compiler = self._scheduler.scheduler_state.compiler
            self.hosts_changed()
        while self._to_review:
            for job_id in sorted(self._to_review):
                if job_id in self.states:
                    self._review(self.states[job_id])
                self._to_review.discard(job_id)

    def _review(self, sweep: SweepState) -> None:
        job = sweep.job
        may_run = self._may_run(job)
        if not sweep.chunks and (sweep.is_ending or (not sweep.progress.waiting and (may_run or job.run))):
            self._finish(sweep)
        is_over = job.state in FINISHED
        self._set_requests_queued(sweep, may_run and not is_over and sweep.wants_chunks)
        if is_over:
            del self.states[job.id]
        elif may_run and (job.run or sweep.request_inputs != self._request_inputs(job)):
            self.due.add(job.id)

    def _request_inputs(self, job: Job) -> object:
        return (self._hosts_version, job.spec, job.rank)

    def before_session(self) -> None:
        """Rebuild outdated chunk requests. Doing so only here makes changes to a thousand hosts cost one selection."""
        self.review()
        for job_id in sorted(self.due & self.states.keys()):
            self._refresh(self.states[job_id])

    def _refresh(self, sweep: SweepState) -> None:
        job, now = sweep.job, self._timers.now
        stragglers, until = sweep.speeds.stragglers(sweep.left, now)
        if stragglers != sweep.stragglers:
            sweep.stragglers, sweep.request_inputs = stragglers, None
        if stragglers and not now < sweep.wake_at <= until:
            sweep.wake_at = until
            self._timers.at(until, partial(self.due.add, job.id))
        if sweep.request_inputs != self._request_inputs(job) and self._may_run(job):
            self._set_requests_queued(sweep, False)
            sweep.request_inputs = self._request_inputs(job)
            sweep.make_requests(self.picks(job), self._scheduler.scheduler_state.table.names)
            self._recall_from_busy_hosts(sweep)
            self._set_requests_queued(sweep, sweep.wants_chunks)

    def _may_run(self, job: Job) -> bool:
        return job.state is State.RUN or self._eligibility.is_sweep_eligible(job)

    def after_session(self) -> None:
        """Make each sweep that is left with no chunk pending again, so that it has pending reasons."""
        self.review()  # what the session itself has done calls for no other
        for sweep in map(self.states.__getitem__, sorted(self.due & self.states.keys())):
            if sweep.job.state is State.RUN and not sweep.chunks and not sweep.job.ending:
                sweep.job.run = None
                self._lifecycle.set_state(sweep.job, State.PEND)
                self._eligibility.admit(sweep.job)
        self.due.clear()

    def _set_requests_queued(self, sweep: SweepState, wanted: bool) -> None:
        for request in sweep.requests.values():
            if wanted and not request.is_queued:
                self._eligibility.queue_of(request.job).enqueue(request.job, self._timers.now)
            elif request.is_queued and not wanted:
                self._eligibility.queue_of(request.job).dequeue(request.job)
            request.is_queued = wanted

    def _recall_from_busy_hosts(self, sweep: SweepState) -> None:
        for running in sweep.chunks.values() if self._cluster_state.busy_hosts else ():
            if running.host in self._cluster_state.busy_hosts:
                self._recall(running)

    def _recall(self, running: RunningChunk) -> None:
        """Have the host finish the current item, and hand the rest back."""
        if not running.is_recalled:
            running.is_recalled = True
            self._outbox.orders.append(Recall(AttemptId.of(running.job)))

    def _finish(self, sweep: SweepState) -> None:
        job, progress, now = sweep.job, sweep.progress, self._timers.now
        ending, job.ending = job.ending, None
        if job.run is None:
            self._eligibility.withdraw(job)
        sweep.update_listed_hosts()
        job.paused += now - (job.suspended_since or now)
        if ending and progress.waiting:
            job.outcome, state = Outcome(now, 130, term=ending.term, detail=ending.detail), ending.then
        elif progress.halt and progress.waiting:
            job.outcome, state = Outcome(now, progress.halt.exit_code, detail=progress.halt.why), State.EXIT
        elif progress.failed:
            detail = f"{progress.failed:,} of {progress.failed + progress.done:,} items failed."
            job.outcome, state = Outcome(now, 1, detail=detail), State.EXIT
        else:
            job.outcome, state = Outcome(now, 0), State.DONE
        self._lifecycle.set_state(job, state)

    def mark_changed(self, job: Job) -> None:
        self._to_review.add(job.id)

    def chunks_of(self, job: Job) -> list[Job]:
        return [running.job for running in self.states[job.id].chunks.values()]

    # In a session

    def dequeue_request(self, request: Job) -> None:
        self._eligibility.queue_of(request).dequeue(request)
        self.states[request.id].requests[request.index].is_queued = False

    def start_chunk(self, request: Job, run: Run) -> Job:
        sweep, is_busy = self.states[request.id], run.allocation.buckets[0].host in self._cluster_state.busy_hosts
        job, own = sweep.job, Run(run.started, run.allocation)
        if policy := self._scheduler.resolver.policy(job.spec.request):
            own = policy.completed_run(own, job.spec.program)
        running = sweep.cut_chunk(sweep.requests[request.index], own, is_busy=is_busy)
        running.job.spec = self._scheduler.resolver.at_start(running.job.spec)
        self.chunks[running.job.key] = running
        sweep.add(running)
        if job.run is None:
            self._eligibility.withdraw(job)
            began = run.started if sweep.progress.began is None else sweep.progress.began
            job.progress, job.run, job.attempt = replace(sweep.progress, began=began), Run(began, run.allocation), 1
            self._lifecycle.set_state(job, State.RUN)
        self._changed(job)
        self._store.touch(running.job)
        self._scheduler.enter(running.job)
        self._outbox.orders.append(Launch(AttemptId.of(running.job), running.job))
        self._schedule_expiry_check()
        return running.job

    # Running chunks

    def chunk(self, job_id: int, index: int) -> Job | None:
        running = self.chunks.get((job_id, index))
        return running.job if running else None

    def report(self, record: Job, report: Report) -> None:
        if isinstance(report, Ended):
            self.chunk_ended(record, report.outcome, report.usage, report.results)
        else:
            running = self.chunks[record.key]
            running.ran, running.missed_checks, record.usage = report.items, 0, report.usage
            self._scheduler.update(record)

    def chunk_ended(self, record: Job, outcome: Outcome, usage: Usage | None, results: Results | None = None) -> None:
        """Record the results of a chunk's items. A revoked chunk has no items, so its results are ignored."""
        running = self.chunks.pop(record.key)
        self._scheduler.leave(record)
        self._dropped.append(record.key)
        if (span := running.chunk.items) is None:
            return
        sweep, host = self.states[record.id], running.host
        results = results or _results_from(outcome, span, record.run_time(self._timers.now))
        if results:
            sweep.remove(running, results.ran, len(results.failures), results.seconds)
            progress, failures = record_results(sweep.progress, span, results, host, last_try=running.chunk.last_try)
        else:
            sweep.remove(running)
            progress, failures = record_loss(sweep.progress, span, host, outcome.detail)
        if results and results.unfit:
            self._note_unfit(sweep, running.runner, results.unfit)
        sweep.job.progress = self._store_results(record.id, progress, failures, results.output if results else b"")
        sweep.charge(running, usage or Usage(), self._timers.now)
        self._changed(sweep.job)
        is_aborted = outcome.term is Term.PRE_EXEC_FAIL and outcome.exit_code == PRE_EXEC_ABORT_CODE
        halt = Halt(outcome.detail, PRE_EXEC_ABORT_CODE) if is_aborted else None
        if not sweep.is_ending and (halt := halt or reason_to_halt(sweep.job.spec, sweep.progress, results)):
            self._halt(sweep, halt)

    def _halt(self, sweep: SweepState, halt: Halt) -> None:
        sweep.job.progress = replace(sweep.progress, halt=halt)
        for running in sweep.chunks.values():
            if sweep.spec.halts_now:
                self._lifecycle.terminate(running.job, Ending(Term.OWNER, State.EXIT, halt.why))
            else:
                self._recall(running)

    def _store_results(
        self, job_id: int, progress: SweepProgress, failures: list[Failure], output: bytes
    ) -> SweepProgress:
        if not failures and not output:
            return progress
        self._results[failures_key(job_id, progress.batches)] = msgpack.encode(failures)
        self._results[output_key(job_id, progress.batches)] = output
        return replace(progress, batches=progress.batches + 1, output_size=progress.output_size + len(output))

    def _changed(self, job: Job) -> None:
        self._store.touch(job)
        self._to_review.add(job.id)
        self._hosts_to_list.add(job.id)

    def _note_unfit(self, sweep: SweepState, runner: Runner, why: str) -> None:
        if not sweep.unfit:
            sweep.unfit_backoff = min(max(2 * sweep.unfit_backoff, UNFIT_BACKOFF), MAX_UNFIT_BACKOFF)
            self._timers.at(self._timers.now + sweep.unfit_backoff, partial(self._retry_unfit, sweep))
        if runner not in sweep.unfit:
            sweep.unfit[runner], sweep.request_inputs = why, None

    def _retry_unfit(self, sweep: SweepState) -> None:
        sweep.unfit, sweep.request_inputs = {}, None
        self._to_review.add(sweep.job.id)

    def _schedule_expiry_check(self) -> None:
        if self.chunks_expire and not self._check_is_due:
            self._check_is_due = True
            self._timers.at(self._timers.now + CHECK_INTERVAL, self._check_expiry)

    def _check_expiry(self) -> None:
        self._check_is_due = False
        for sweep in self.states.values() if self.chunks_expire else ():
            for running in list(sweep.chunks.values()):
                running.missed_checks += 1
                if running.missed_checks > MAX_MISSED_CHECKS:
                    self._revoke(sweep, running)
                self._schedule_expiry_check()

    def _revoke(self, sweep: SweepState, running: RunningChunk) -> None:
        """Put back an expired chunk's items. It keeps its slot until its host reports its end or is declared lost."""
        record = running.job
        assert running.chunk.items
        sweep.remove(running)
        sweep.job.progress = put_back(sweep.progress, [running.chunk.items])
        sweep.charge(running, record.usage or Usage(), self._timers.now)
        record.chunk = replace(running.chunk, items=None)
        self._store.touch(record)
        self._changed(sweep.job)
        self._lifecycle.terminate(record, Ending(Term.LOST, State.PEND, "The chunk has expired."))

    # Questions

    def picks(self, job: Job) -> list[Pick]:
        sweep = self.states[job.id]
        unfit = dict.fromkeys(sweep.stragglers, "so slow that one of the last items would hold up the finish")
        unfit |= sweep.unfit
        hosts = candidates(job.spec, self._scheduler, self._cluster_state, unfit, self._timers.now)
        return select(hosts, SchedulerScorer(self._scheduler, job.spec.request, self._timers.now))

    def reasons(self, job: Job) -> list[Reason]:
        """Why an eligible sweep gets no chunk."""
        self._refresh(self.states[job.id])
        requests, picks = self.states[job.id].requests.values(), self.picks(job)
        reasons = [reason for request in requests for reason in self._eligibility.queue_of(job).reasons(request.job)]
        reasons = [reason for reason in dict.fromkeys(reasons) if reason.code is not Code.HOST_NOT_ASKED]
        if not reasons:
            reasons.append(Reason(Code.NO_ELIGIBLE_HOST, "no host is eligible for its chunks"))
        return reasons + _rejection_reasons(picks)


def _rejection_reasons(picks: Iterable[Pick]) -> list[Reason]:
    counts = Counter(pick.rejection or f"busy: {pick.busy}" for pick in picks if not pick.ways)
    return [Reason(Code.HOST_NOT_ELIGIBLE, why, count, why) for why, count in counts.most_common()]


def _results_from(outcome: Outcome, span: Span, seconds: float) -> Results | None:
    """Results for a chunk that reported none: it could not start, or is simulated. None if it was lost."""
    if outcome.term is Term.LOST:
        return None
    if outcome.term in (Term.CWD_NOTEXIST, Term.PRE_EXEC_FAIL) or (outcome.term is None and outcome.exit_code is None):
        return Results(unfit=(outcome.detail[:1].lower() + outcome.detail[1:]).rstrip(".") or "its chunk did not start")
    if outcome.term not in (None, Term.RUNLIMIT, Term.MEMLIMIT):
        return Results()
    failed = range(span.first, span.end) if outcome.exit_code else ()
    return Results(span.count, seconds, tuple(Failure(number, b"", outcome.exit_code) for number in failed))
