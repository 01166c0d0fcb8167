"""Scheduling sessions: tier by tier, the picker offers lines, and each line's next job starts or stays."""

import logging
import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Literal, Protocol

from xce.core.scheduler.backfill.host_reservations import describe_reservation, expected_end
from xce.core.scheduler.backfill.policy import Backfill
from xce.core.scheduler.diagnostics.session_tracer import SessionTracer
from xce.core.scheduler.diagnostics.trace import Recorder, TraceRecord
from xce.core.scheduler.placement.allocators import Pend
from xce.core.scheduler.placement.runner import NO_REASON_GIVEN, describe_hosts
from xce.core.scheduler.preemption.planner import PreemptionClaim, PreemptionClaims, PreemptionPlanner
from xce.core.scheduler.preemption.resume import resume_preempted_jobs
from xce.core.scheduler.queue.pending import PendingQueue, throttled
from xce.core.scheduler.queue.pruning import Pruner
from xce.core.scheduler.queue.request_classes import PendingJob, PriorityTier, RequestClass, Waits
from xce.core.scheduler.request.compiled import CompiledRequest, Placement, Unschedulable
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.resources.ledger import POOLS, Charges, Ledger
from xce.core.scheduler.session_result import SessionResult
from xce.core.scheduler.state import SchedulerState
from xce.model.job import Job, Run
from xce.model.reasons import Code, Reason

log = logging.getLogger(__name__)

Readiness = Literal["ready", "job_not_found", "nothing_to_schedule"]
# Looking a member up in its enum is slow.
_SLOTS, _ORDER, _RESERVED, _PREEMPTING = Code.SLOTS, Code.ORDER, Code.RESERVED, Code.PREEMPTING
_LOOK_BEHIND = 256


class Dispatcher(Protocol):
    """Carries out a session's decisions. It leaves the backlog alone, except in `set_aside`."""

    def readiness(self, job: Job) -> Readiness: ...

    def set_aside(self, job: Job) -> None:
        """Take a job that has nothing to schedule out of the backlog."""

    def start(self, job: Job, run: Run, waits: Waits, charges: Charges) -> Job:
        """Returns the record that has started: `job`, or the first element, split off from it."""

    def preempt(self, victim: Job, by: Job | None, *, requeue: bool) -> None: ...

    def signal_closed_window(self, job: Job, opens: float) -> None:
        """Send the signal of -s. `opens` is when the queue's next run window opens."""

    def resume(self, job: Job) -> None:
        """Resume a job that gave way."""


class Session:
    """Serves for one session after another, under one version of the configuration."""

    _dispatcher: Dispatcher

    def __init__(
        self,
        scheduler_state: SchedulerState,
        pending: PendingQueue,
        reasons: Callable[[RequestClass, PendingJob], list[Reason]],
    ) -> None:
        self._scheduler_state, self._pending, self._reasons = scheduler_state, pending, reasons
        self._live, self._now = scheduler_state.ledgers.live, 0.0
        self._result = SessionResult()
        self._tracing: SessionTracer | None = None
        self._backfill = backfill = Backfill(scheduler_state, self._now, self._is_ready)
        self._claims = PreemptionClaims(scheduler_state, pending)
        self._pruner: Pruner | None = None  # of this session, if it has served an indexed tier
        self._only_heads = backfill.depth <= 1 and not backfill.strict  # of blocked lines can get a reservation
        self._stuck: dict[
            RequestClass, int
        ] = {}  # the lines whose cursor has moved, and how many of their jobs are blocked

    def _is_ready(self, job: Job) -> bool:
        return self._dispatcher.readiness(job) == "ready"

    def run(
        self,
        dispatcher: Dispatcher,
        now: float,
        result: SessionResult,
        tracing: SessionTracer | None,
        paused_queues: set[str],
        should_stop: Callable[[], bool] | None,
    ) -> bool:
        """Returns False if it was told to stop before its end."""
        self._dispatcher, self._now, self._result, self._tracing = dispatcher, now, result, tracing
        self._backfill.begin(now)
        self._pruner = None
        try:
            for request_class, at in self._claims.due() if self._claims.by_job else ():
                assert request_class.compiled
                request_class.cursor = at
                self._consider(request_class, request_class.compiled)
                request_class.cursor = 0
            for tier in self._pending.tiers:
                if self._scheduler_state.running_jobs.suspended:
                    resume_preempted_jobs(
                        self._scheduler_state,
                        self._pending,
                        tier,
                        self._backfill,
                        paused_queues,
                        dispatcher.resume,
                        now,
                    )
                if not self._serve(tier, should_stop):
                    return False
        finally:
            while self._stuck:
                self._stuck.popitem()[0].cursor = 0
        return not self._pending.unconsidered or self._set_missing_wait_reasons(should_stop)

    def _set_missing_wait_reasons(self, should_stop: Callable[[], bool] | None) -> bool:
        """Give a cause of waiting to the new lines that were not considered. Returns False if told to stop first."""
        unconsidered, usual = self._pending.unconsidered, _ORDER if self._result.barrier else _SLOTS
        pruner = self._pruner if usual is _SLOTS and self._live.free_slots else None
        stop = throttled(should_stop) if self._pending.indexes else None
        while unconsidered:
            request_class = unconsidered.popitem()[0]
            cause = pruner.cause(request_class) if pruner else usual
            if request_class.cause != cause:
                request_class.set_wait_reason(cause, self._now)
            if stop and stop():
                return False
        return True

    def reservation_against(self, request_class: RequestClass, entry: PendingJob) -> Reason | None:
        """What the last session's reservations keep from a job that it skipped."""
        assert request_class.compiled
        end = expected_end(entry.job, self._now)
        view = self._backfill.reservations.view(end, request_class.compiled.caps)
        return self._backfill.reason(request_class.compiled, end) if view else None

    def _offers(self, tier: PriorityTier) -> Iterable[RequestClass]:
        if self._pending.indexes and not self._tracing and (index := self._pending.index_of(tier, self._now)):
            self._pruner = self._pruner or Pruner(
                self._scheduler_state, self._backfill, self._claims, self._result, self._now
            )
            return self._pruner.order(index)
        return self._scheduler_state.plugins.pickers[tier.picker].order(tier.classes(), self._now)

    def _serve(self, tier: PriorityTier, should_stop: Callable[[], bool] | None) -> bool:
        if (widest := self._widest()) == 0 or not tier.size:
            return True
        blocked, host_state_version = self._backfill.blocked, self._scheduler_state.host_state_version
        for request_class in self._offers(tier):
            request_class.again = False
            if request_class.compiled_in != host_state_version:
                self._pending.refresh(request_class)
                if request_class.ineligible_reason:
                    continue
            compiled = request_class.compiled
            assert compiled
            if compiled.min_tasks > widest:
                if request_class.cause is not _SLOTS:
                    request_class.set_wait_reason(_SLOTS, self._now)
                blocked.append((compiled, request_class.entries[request_class.cursor]))
            elif self._consider(request_class, compiled) and should_stop and should_stop():
                return False
            elif (widest := self._widest()) == 0:
                break
        return True

    def _widest(self) -> float:
        """The most tasks that a job may ask for and still be worth considering. The trace wants every job."""
        if self._tracing:
            return math.inf
        if self._backfill.barrier:
            return 0
        if self._scheduler_state.preempting:
            return math.inf
        free = self._live.free_slots
        return free if self._only_heads or not free else math.inf

    def _consider(self, request_class: RequestClass, compiled: CompiledRequest) -> bool:
        """Decide on the job at the line's cursor. Returns whether it started."""
        entry = request_class.entries[request_class.cursor]
        readiness = self._dispatcher.readiness(entry.job)
        if readiness == "ready" and not self._tracing:
            started = self._decide(request_class, compiled, entry, None, None)
        else:
            started = self._consider_closely(request_class, compiled, entry, readiness)
        if request_class.cursor >= len(request_class.entries):
            request_class.again = False
        return started is not None

    def _consider_closely(
        self, request_class: RequestClass, compiled: CompiledRequest, entry: PendingJob, readiness: Readiness
    ) -> Job | None:
        """For a job that may be traced, or that is not ready."""
        job, tracing, started = entry.job, self._tracing, None
        record = tracing.open(request_class) if tracing else None
        if tracing and record and readiness != "job_not_found":
            tracing.note_selection(record, request_class)
        if readiness == "ready":
            trace = None
            if tracing and record:
                tracing.note_limits(record, request_class)
                trace = tracing.recorder(record)
            started = self._decide(request_class, compiled, entry, record, trace)
        else:
            if record:
                record.outcome = readiness
            self._drop(request_class, job, readiness)
        if tracing:
            tracing.close(record, started or job)
        return started

    def _drop(self, request_class: RequestClass, job: Job, readiness: Readiness) -> None:
        if readiness == "job_not_found":
            log.error("Job %s was queued, but has no record", job.label)
            self._pending.remove_at(request_class, request_class.cursor)
        else:
            self._dispatcher.set_aside(job)
        request_class.again = True

    def _decide(
        self,
        request_class: RequestClass,
        compiled: CompiledRequest,
        entry: PendingJob,
        record: TraceRecord | None,
        trace: Recorder | None,
    ) -> Job | None:
        job, run, charges = entry.job, None, None
        try:
            found = self._place(request_class, compiled, entry, trace)
            if isinstance(found, Placement):
                run, charges = self._prepare(job, found), found.charges
            else:
                self._block(request_class, compiled, entry, found, trace)
        except Pend as pend:
            self._pass_over(request_class, job, Reason(Code.PLUGIN, str(pend) or NO_REASON_GIVEN), trace)
        except Exception as error:
            cause = str(error) if isinstance(error, PluginError) else f"the scheduler failed: {error!r}"
            log.error("Job %s: %s", job.label, cause, exc_info=not isinstance(error, PluginError))
            self._pass_over(request_class, job, Reason(Code.ERROR, cause), trace)
        if run is None or charges is None:
            if record:
                self._record_pend(record, request_class, entry)
            return None
        if record:
            record.outcome, record.hosts = "dispatch", run.allocation.tasks_by_host()
        if trace:
            trace.note("commit", describe_hosts(run.allocation))
        return self._start(request_class, compiled, entry, run, charges)

    def _place(
        self, request_class: RequestClass, compiled: CompiledRequest, entry: PendingJob, trace: Recorder | None
    ) -> Placement | str:
        """A placement that may be taken now, or the cause of waiting."""
        backfill, placer = self._backfill, self._scheduler_state.placer
        if backfill.barrier:
            return _ORDER
        if self._stuck and self._stuck.get(request_class):
            self._trace_cache_hit(request_class, entry, trace)
            return request_class.cause
        open_alternatives = compiled.open_alternatives(self._now - entry.since)
        preempts = request_class.request.queue in self._scheduler_state.preempting
        if preempts and (claim := self._claims.by_job.get(entry.job.key)) and claim.placement.fits(self._live):
            return claim.placement
        if compiled.min_tasks > self._live.free_slots and not trace and not preempts:
            return _SLOTS
        failure = compiled.failure and placer.cached_failure(compiled, open_alternatives)
        if failure:
            self._trace_cache_hit(request_class, entry, trace)
            if not preempts:
                return failure.cause
        if backfill.blocked:
            backfill.reserve_for_blocked()
        reservations, end, view = backfill.reservations, math.inf, None
        if reservations.held or (compiled.caps and reservations.resources.by_cap):
            end = expected_end(entry.job, self._now)
            if not trace and not preempts and reservations.leave_too_few(compiled.min_tasks, end):
                return self._give_way(request_class, compiled, end, trace)
            view = reservations.view(end, compiled.caps)
        found: Placement | Unschedulable | None = failure
        if not failure and (view is None or trace or compiled.min_tasks <= view.free_slots):
            found = placer.live(compiled, open_alternatives, trace)
            if isinstance(found, Placement):
                if view is None or view.covers(found.charges):
                    return found
                if found := self._around_reservations(found, compiled, open_alternatives, view, trace):
                    return found
        if preempts and (
            made := self._preempt(request_class, compiled, entry.job, open_alternatives, view or self._live, trace)
        ):
            return made
        return found.cause if isinstance(found, Unschedulable) else self._give_way(request_class, compiled, end, trace)

    def _give_way(
        self, request_class: RequestClass, compiled: CompiledRequest, end: float, trace: Recorder | None
    ) -> str:
        self._result.by_class[request_class] = reason = self._backfill.reason(compiled, end)
        if trace:
            trace.note("reservation", reason.text)
        return _RESERVED

    def _around_reservations(
        self, best: Placement, compiled: CompiledRequest, open_alternatives: int, view: Ledger, trace: Recorder | None
    ) -> Placement | None:
        if trace:
            trace.note("rollback", f"{describe_hosts(best.allocation)} is reserved; trying what is not")
        filter_ledger = view if compiled.exclusive else self._live
        if job_counts := [q.account for q in compiled.quotas if q.resource == "jobs" and q.account != POOLS]:
            filter_ledger = filter_ledger.with_accounts(view, job_counts)  # filters test these
        other = self._scheduler_state.placer.on(view, compiled, open_alternatives, filter_ledger, trace)
        return other if isinstance(other, Placement) and view.covers(other.charges) else None

    def _preempt(
        self,
        request_class: RequestClass,
        compiled: CompiledRequest,
        job: Job,
        open_alternatives: int,
        available: Ledger,
        trace: Recorder | None,
    ) -> Placement | str | None:
        scheduler_state, reservations = self._scheduler_state, self._backfill.reservations
        if job.key in self._claims.by_job:
            return self._await_room(request_class, job)
        if not scheduler_state.placer.fits_drained(compiled):
            return None
        preemption = PreemptionPlanner(
            scheduler_state, reservations, compiled, open_alternatives, expected_end(job, self._now)
        )
        eviction = preemption.plan(scheduler_state.config.queues[request_class.request.queue], available, self._now)
        if eviction is None:
            return None
        if eviction.victims:
            self._prepare(job, eviction.placement)  # nobody gives way to a job that a plugin would hold back
        for victim in eviction.victims:
            self._dispatcher.preempt(victim.running_job.job, job, requeue=victim.requeue)
            if trace:
                how = "requeued" if victim.requeue else "suspended"
                trace.note(
                    "preemption", f"job {victim.running_job.job.label} is {how}, after {victim.work:,.0f} slot-seconds"
                )
        reservations.live_ledger_grew()
        self._result.preempted |= bool(eviction.victims)
        if eviction.at_once:
            return eviction.placement
        self._claims.by_job[job.key] = PreemptionClaim(
            job, compiled, eviction.placement, reservations.lenders(compiled.caps)
        )
        return self._await_room(request_class, job)

    def _await_room(self, request_class: RequestClass, job: Job) -> str:
        self._backfill.reservations.hold_now(job, self._claims.by_job[job.key].placement.charges)
        self._result.by_class[request_class] = Reason(
            Code.PREEMPTING, "it starts when the jobs that are making room have ended"
        )
        return _PREEMPTING

    def _prepare(self, job: Job, placement: Placement) -> Run:
        for hook in self._scheduler_state.plugins.hooks["prepare_allocation"]:
            try:
                hook(job, placement.allocation)
            except Pend:
                raise
            except Exception as error:
                raise PluginError(f"a plugin's prepare_allocation failed: {error!r}") from error
        first = placement.term_placements[0]
        choice = self._scheduler_state.ranking.choice(first.term.ask.sections.order, first.host_tasks[0][0])
        return Run(self._now, placement.allocation, choice)

    def _start(
        self, request_class: RequestClass, compiled: CompiledRequest, entry: PendingJob, run: Run, charges: Charges
    ) -> Job:
        job, reservations = entry.job, self._backfill.reservations
        started = self._dispatcher.start(job, run, request_class.waits(entry, self._now), charges)
        if started is job:
            self._pending.remove_at(request_class, request_class.cursor)
        elif job.spec.array_limit and not self._is_ready(job):
            self._dispatcher.set_aside(job)
        if reservations.held or reservations.resources.by_cap:
            reservations.started(started, charges, compiled.caps, expected_end(started, self._now))
        if self._claims.by_job and (claim := self._claims.by_job.pop(job.key, None)):
            reservations.note_loan(started, claim.lenders)
        if overtaken := self._scheduler_state.running_jobs.overtaken:
            overtaken.pop(job.key, None)
        request_class.again = True
        return started

    def _block(
        self,
        request_class: RequestClass,
        compiled: CompiledRequest,
        entry: PendingJob,
        cause: str,
        trace: Recorder | None,
    ) -> None:
        """The job stays, and so do those behind it in its line. They are visited only for reservations or the trace."""
        backfill, result = self._backfill, self._result
        self._pending.unconsidered.pop(request_class, None)
        if request_class.cause != cause:
            request_class.set_wait_reason(cause, self._now)
        if compiled.volatile and result.volatile_at is None and compiled.min_tasks <= self._live.free_slots:
            result.volatile_at = self._scheduler_state.running_jobs.version
        blocked = self._stuck.get(request_class, 0) + 1
        if blocked <= backfill.depth and cause is not _PREEMPTING and not backfill.barrier:
            backfill.blocked.append((compiled, entry))
            if trace or backfill.strict:
                held = backfill.reserve_for_blocked()
                result.barrier = backfill.barrier
                if trace and held:
                    trace.note("reservation", describe_reservation(held, self._now))
        if compiled.alternatives[-1].delay:
            moments = [
                entry.since + alternative.delay
                for alternative in compiled.alternatives[compiled.open_alternatives(self._now - entry.since) :]
            ]
            result.wake_at = min([*moments, *filter(None, [result.wake_at])], default=None)
            # After a requeue or a btop, a job behind this one may have waited longer, and so have more branches.
            behind = islice(request_class.entries, request_class.cursor + 1, request_class.cursor + _LOOK_BEHIND)
            if moments and blocked == 1 and any(other.since < entry.since for other in behind):
                self._step_past(request_class)
                return
        if blocked < backfill.depth or (self._tracing and not self._tracing.is_full):
            self._stuck[request_class] = blocked
            request_class.cursor += 1
            request_class.again = True
            if self._tracing and blocked >= backfill.depth:
                self._tracing.skip_ahead(request_class)

    def _pass_over(self, request_class: RequestClass, job: Job, reason: Reason, trace: Recorder | None) -> None:
        """A plugin's word, or a failure, is about one job: the next in its line gets its own chance."""
        self._result.by_job[job.key] = reason
        if trace:
            trace.note("rollback", reason.text)
        self._pending.unconsidered.pop(request_class, None)
        request_class.set_wait_reason(reason.code, self._now)
        self._step_past(request_class)

    def _step_past(self, request_class: RequestClass) -> None:
        self._stuck.setdefault(request_class, 0)
        request_class.cursor += 1
        request_class.again = True

    def _trace_cache_hit(self, request_class: RequestClass, entry: PendingJob, trace: Recorder | None) -> None:
        if trace:
            trace.note("cache_hit", "; ".join(reason.text for reason in self._reasons_or_error(request_class, entry)))

    def _reasons_or_error(self, request_class: RequestClass, entry: PendingJob) -> list[Reason]:
        """A failure to explain must not change a decision."""
        try:
            return self._reasons(request_class, entry)
        except Exception as error:
            log.exception("The reasons of job %s could not be found", entry.job.label)
            return [Reason(Code.ERROR, f"the reasons could not be found: {error!r}")]

    def _record_pend(self, record: TraceRecord, request_class: RequestClass, entry: PendingJob) -> None:
        record.reasons = self._reasons_or_error(request_class, entry)
        first = record.reasons[0]
        if first.code is Code.ERROR:
            record.outcome, record.error = "internal_error", first.text
        else:
            record.outcome = "pend_without_reason" if first.text == NO_REASON_GIVEN else "pend"
