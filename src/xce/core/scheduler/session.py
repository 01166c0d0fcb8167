"""Scheduling sessions: tier by tier, the picker offers lines, and each line's next job starts or stays."""

import logging
import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Literal, Protocol

from xce.core.scheduler.backfill.host_reservations import describe_hold, expected_end
from xce.core.scheduler.backfill.policy import Backfill
from xce.core.scheduler.diagnostics.session_tracer import SessionTracer
from xce.core.scheduler.diagnostics.trace import Recorder, TraceRecord
from xce.core.scheduler.placement.allocators import Pend
from xce.core.scheduler.placement.runner import NO_REASON_GIVEN, describe_hosts
from xce.core.scheduler.preemption.planner import PreemptionClaim, PreemptionClaims, PreemptionPlanner
from xce.core.scheduler.preemption.resume import resume
from xce.core.scheduler.queue.pending import PendingQueue, now_and_then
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

    def carry_on(self, job: Job) -> None:
        """Resume a job that gave way."""


class Session:
    """Serves for one session after another, under one version of the configuration."""

    _dispatcher: Dispatcher

    def __init__(
        self,
        scheduler_state: SchedulerState,
        backlog: PendingQueue,
        reasons: Callable[[RequestClass, PendingJob], list[Reason]],
    ) -> None:
        self._scheduler_state, self._backlog, self._reasons = scheduler_state, backlog, reasons
        self._live, self._now = scheduler_state.ledgers.live, 0.0
        self._findings = SessionResult()
        self._tracing: SessionTracer | None = None
        self._backfill = backfill = Backfill(scheduler_state, self._now, self._is_ready)
        self._pledges = PreemptionClaims(scheduler_state, backlog)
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
        findings: SessionResult,
        tracing: SessionTracer | None,
        paused_queues: set[str],
        should_stop: Callable[[], bool] | None,
    ) -> bool:
        """Returns False if it was told to stop before its end."""
        self._dispatcher, self._now, self._findings, self._tracing = dispatcher, now, findings, tracing
        self._backfill.begin(now)
        self._pruner = None
        try:
            for line, at in self._pledges.due() if self._pledges.by_job else ():
                assert line.demand
                line.cursor = at
                self._consider(line, line.demand)
                line.cursor = 0
            for tier in self._backlog.tiers:
                if self._scheduler_state.running_jobs.suspended:
                    resume(
                        self._scheduler_state,
                        self._backlog,
                        tier,
                        self._backfill,
                        paused_queues,
                        dispatcher.carry_on,
                        now,
                    )
                if not self._serve(tier, should_stop):
                    return False
        finally:
            while self._stuck:
                self._stuck.popitem()[0].cursor = 0
        return not self._backlog.unseen or self._blame_unseen(should_stop)

    def _blame_unseen(self, should_stop: Callable[[], bool] | None) -> bool:
        """Give a cause of waiting to the new lines that were not considered. Returns False if told to stop first."""
        unseen, usual = self._backlog.unseen, _ORDER if self._findings.barrier else _SLOTS
        pruner = self._pruner if usual is _SLOTS and self._live.free_slots else None
        stop = now_and_then(should_stop) if self._backlog.indexes else None
        while unseen:
            line = unseen.popitem()[0]
            cause = pruner.cause(line) if pruner else usual
            if line.cause != cause:
                line.blame(cause, self._now)
            if stop and stop():
                return False
        return True

    def reservation_against(self, line: RequestClass, entry: PendingJob) -> Reason | None:
        """What the last session's reservations keep from a job that it skipped."""
        assert line.demand
        end = expected_end(entry[3], self._now)
        view = self._backfill.reservations.view(end, line.demand.caps)
        return self._backfill.reason(line.demand, end) if view else None

    def _offers(self, tier: PriorityTier) -> Iterable[RequestClass]:
        if self._backlog.indexes and not self._tracing and (index := self._backlog.index_of(tier, self._now)):
            self._pruner = self._pruner or Pruner(
                self._scheduler_state, self._backfill, self._pledges, self._findings, self._now
            )
            return self._pruner.order(index)
        return self._scheduler_state.plugins.pickers[tier.picker].order(tier.lines(), self._now)

    def _serve(self, tier: PriorityTier, should_stop: Callable[[], bool] | None) -> bool:
        if (widest := self._widest()) == 0 or not tier.size:
            return True
        blocked, host_states = self._backfill.blocked, self._scheduler_state.host_states
        for line in self._offers(tier):
            line.again = False
            if line.compiled_in != host_states:
                self._backlog.refresh(line)
                if line.gate:
                    continue
            demand = line.demand
            assert demand
            if demand.min_tasks > widest:
                if line.cause is not _SLOTS:
                    line.blame(_SLOTS, self._now)
                blocked.append((demand, line.entries[line.cursor]))
            elif self._consider(line, demand) and should_stop and should_stop():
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

    def _consider(self, line: RequestClass, demand: CompiledRequest) -> bool:
        """Decide on the job at the line's cursor. Returns whether it started."""
        entry = line.entries[line.cursor]
        readiness = self._dispatcher.readiness(entry[3])
        if readiness == "ready" and not self._tracing:
            started = self._decide(line, demand, entry, None, None)
        else:
            started = self._consider_closely(line, demand, entry, readiness)
        if line.cursor >= len(line.entries):
            line.again = False
        return started is not None

    def _consider_closely(
        self, line: RequestClass, demand: CompiledRequest, entry: PendingJob, readiness: Readiness
    ) -> Job | None:
        """For a job that may be traced, or that is not ready."""
        job, tracing, started = entry[3], self._tracing, None
        record = tracing.open(line) if tracing else None
        if tracing and record and readiness != "job_not_found":
            tracing.note_selection(record, line)
        if readiness == "ready":
            trace = None
            if tracing and record:
                tracing.note_limits(record, line)
                trace = tracing.recorder(record)
            started = self._decide(line, demand, entry, record, trace)
        else:
            if record:
                record.outcome = readiness
            self._drop(line, job, readiness)
        if tracing:
            tracing.close(record, started or job)
        return started

    def _drop(self, line: RequestClass, job: Job, readiness: Readiness) -> None:
        if readiness == "job_not_found":
            log.error("Job %s was queued, but has no record", job.label)
            self._backlog.remove_at(line, line.cursor)
        else:
            self._dispatcher.set_aside(job)
        line.again = True

    def _decide(
        self,
        line: RequestClass,
        demand: CompiledRequest,
        entry: PendingJob,
        record: TraceRecord | None,
        trace: Recorder | None,
    ) -> Job | None:
        job, run, charges = entry[3], None, None
        try:
            found = self._place(line, demand, entry, trace)
            if isinstance(found, Placement):
                run, charges = self._prepare(job, found), found.charges
            else:
                self._block(line, demand, entry, found, trace)
        except Pend as pend:
            self._pass_over(line, job, Reason(Code.PLUGIN, str(pend) or NO_REASON_GIVEN), trace)
        except Exception as error:
            cause = str(error) if isinstance(error, PluginError) else f"the scheduler failed: {error!r}"
            log.error("Job %s: %s", job.label, cause, exc_info=not isinstance(error, PluginError))
            self._pass_over(line, job, Reason(Code.ERROR, cause), trace)
        if run is None or charges is None:
            if record:
                self._record_pend(record, line, entry)
            return None
        if record:
            record.outcome, record.hosts = "dispatch", run.allocation.tasks_by_host()
        if trace:
            trace.note("commit", describe_hosts(run.allocation))
        return self._start(line, demand, entry, run, charges)

    def _place(
        self, line: RequestClass, demand: CompiledRequest, entry: PendingJob, trace: Recorder | None
    ) -> Placement | str:
        """A placement that may be taken now, or the cause of waiting."""
        backfill, placer = self._backfill, self._scheduler_state.placer
        if backfill.barrier:
            return _ORDER
        if self._stuck and self._stuck.get(line):
            self._trace_cache_hit(line, entry, trace)
            return line.cause
        open_options = demand.open_options(self._now - entry[4])
        preempts = line.request.queue in self._scheduler_state.preempting
        if preempts and (pledge := self._pledges.by_job.get(entry[3].key)) and pledge.placement.fits(self._live):
            return pledge.placement
        if demand.min_tasks > self._live.free_slots and not trace and not preempts:
            return _SLOTS
        refusal = demand.refusal and placer.still_refused(demand, open_options)
        if refusal:
            self._trace_cache_hit(line, entry, trace)
            if not preempts:
                return refusal.cause
        if backfill.blocked:
            backfill.settle()
        reservations, end, view = backfill.reservations, math.inf, None
        if reservations.held or (demand.caps and reservations.embargoes.on):
            end = expected_end(entry[3], self._now)
            if not trace and not preempts and reservations.leave_too_few(demand.min_tasks, end):
                return self._give_way(line, demand, end, trace)
            view = reservations.view(end, demand.caps)
        found: Placement | Unschedulable | None = refusal
        if not refusal and (view is None or trace or demand.min_tasks <= view.free_slots):
            found = placer.live(demand, open_options, trace)
            if isinstance(found, Placement):
                if view is None or view.covers(found.charges):
                    return found
                if found := self._around_reservations(found, demand, open_options, view, trace):
                    return found
        if preempts and (made := self._preempt(line, demand, entry[3], open_options, view or self._live, trace)):
            return made
        return found.cause if isinstance(found, Unschedulable) else self._give_way(line, demand, end, trace)

    def _give_way(self, line: RequestClass, demand: CompiledRequest, end: float, trace: Recorder | None) -> str:
        self._findings.by_line[line] = reason = self._backfill.reason(demand, end)
        if trace:
            trace.note("reservation", reason.text)
        return _RESERVED

    def _around_reservations(
        self, best: Placement, demand: CompiledRequest, open_options: int, view: Ledger, trace: Recorder | None
    ) -> Placement | None:
        if trace:
            trace.note("rollback", f"{describe_hosts(best.allocation)} is reserved; trying what is not")
        seen = view if demand.exclusive else self._live
        if job_counts := [q.account for q in demand.quotas if q.resource == "jobs" and q.account != POOLS]:
            seen = seen.with_accounts(view, job_counts)  # filters test these
        other = self._scheduler_state.placer.on(view, demand, open_options, seen, trace)
        return other if isinstance(other, Placement) and view.covers(other.charges) else None

    def _preempt(
        self,
        line: RequestClass,
        demand: CompiledRequest,
        job: Job,
        open_options: int,
        available: Ledger,
        trace: Recorder | None,
    ) -> Placement | str | None:
        scheduler_state, reservations = self._scheduler_state, self._backfill.reservations
        if job.key in self._pledges.by_job:
            return self._await_room(line, job)
        if not scheduler_state.placer.fits_drained(demand):
            return None
        preemption = PreemptionPlanner(
            scheduler_state, reservations, demand, open_options, expected_end(job, self._now)
        )
        eviction = preemption.plan(scheduler_state.config.queues[line.request.queue], available, self._now)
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
        self._findings.preempted |= bool(eviction.victims)
        if eviction.at_once:
            return eviction.placement
        self._pledges.by_job[job.key] = PreemptionClaim(
            job, demand, eviction.placement, reservations.lenders(demand.caps)
        )
        return self._await_room(line, job)

    def _await_room(self, line: RequestClass, job: Job) -> str:
        self._backfill.reservations.hold_now(job, self._pledges.by_job[job.key].placement.charges)
        self._findings.by_line[line] = Reason(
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
        first = placement.pieces[0]
        choice = self._scheduler_state.ranking.choice(first.part.ask.sections.order, first.seats[0][0])
        return Run(self._now, placement.allocation, choice)

    def _start(self, line: RequestClass, demand: CompiledRequest, entry: PendingJob, run: Run, charges: Charges) -> Job:
        job, reservations = entry[3], self._backfill.reservations
        started = self._dispatcher.start(job, run, line.waits(entry, self._now), charges)
        if started is job:
            self._backlog.remove_at(line, line.cursor)
        elif job.spec.array_limit and not self._is_ready(job):
            self._dispatcher.set_aside(job)
        if reservations.held or reservations.embargoes.on:
            reservations.started(started, charges, demand.caps, expected_end(started, self._now))
        if self._pledges.by_job and (pledge := self._pledges.by_job.pop(job.key, None)):
            reservations.note_loan(started, pledge.lenders)
        if overtaken := self._scheduler_state.running_jobs.overtaken:
            overtaken.pop(job.key, None)
        line.again = True
        return started

    def _block(
        self, line: RequestClass, demand: CompiledRequest, entry: PendingJob, cause: str, trace: Recorder | None
    ) -> None:
        """The job stays, and so do those behind it in its line. They are visited only for reservations or the trace."""
        backfill, findings = self._backfill, self._findings
        self._backlog.unseen.pop(line, None)
        if line.cause != cause:
            line.blame(cause, self._now)
        if demand.volatile and findings.volatile_at is None and demand.min_tasks <= self._live.free_slots:
            findings.volatile_at = self._scheduler_state.running_jobs.version
        blocked = self._stuck.get(line, 0) + 1
        if blocked <= backfill.depth and cause is not _PREEMPTING and not backfill.barrier:
            backfill.blocked.append((demand, entry))
            if trace or backfill.strict:
                held = backfill.settle()
                findings.barrier = backfill.barrier
                if trace and held:
                    trace.note("reservation", describe_hold(held, self._now))
        if demand.options[-1].delay:
            moments = [
                entry[4] + option.delay for option in demand.options[demand.open_options(self._now - entry[4]) :]
            ]
            findings.wake_at = min([*moments, *filter(None, [findings.wake_at])], default=None)
            # After a requeue or a btop, a job behind this one may have waited longer, and so have more branches.
            behind = islice(line.entries, line.cursor + 1, line.cursor + _LOOK_BEHIND)
            if moments and blocked == 1 and any(other[4] < entry[4] for other in behind):
                self._step_past(line)
                return
        if blocked < backfill.depth or (self._tracing and not self._tracing.is_full):
            self._stuck[line] = blocked
            line.cursor += 1
            line.again = True
            if self._tracing and blocked >= backfill.depth:
                self._tracing.skip_ahead(line)

    def _pass_over(self, line: RequestClass, job: Job, reason: Reason, trace: Recorder | None) -> None:
        """A plugin's word, or a failure, is about one job: the next in its line gets its own chance."""
        self._findings.by_job[job.key] = reason
        if trace:
            trace.note("rollback", reason.text)
        self._backlog.unseen.pop(line, None)
        line.blame(reason.code, self._now)
        self._step_past(line)

    def _step_past(self, line: RequestClass) -> None:
        self._stuck.setdefault(line, 0)
        line.cursor += 1
        line.again = True

    def _trace_cache_hit(self, line: RequestClass, entry: PendingJob, trace: Recorder | None) -> None:
        if trace:
            trace.note("cache_hit", "; ".join(reason.text for reason in self._reasons_or_error(line, entry)))

    def _reasons_or_error(self, line: RequestClass, entry: PendingJob) -> list[Reason]:
        """A failure to explain must not change a decision."""
        try:
            return self._reasons(line, entry)
        except Exception as error:
            log.exception("The reasons of job %s could not be found", entry[3].label)
            return [Reason(Code.ERROR, f"the reasons could not be found: {error!r}")]

    def _record_pend(self, record: TraceRecord, line: RequestClass, entry: PendingJob) -> None:
        record.reasons = self._reasons_or_error(line, entry)
        first = record.reasons[0]
        if first.code is Code.ERROR:
            record.outcome, record.error = "internal_error", first.text
        else:
            record.outcome = "pend_without_reason" if first.text == NO_REASON_GIVEN else "pend"
