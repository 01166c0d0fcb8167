"""A scheduling session: one pass over the pending jobs, which decides for each whether it starts now.

Read `Session.run` for the order in which jobs are considered, and `Session._place` for the decision on one job.
"""

import logging
import math
from collections.abc import Callable
from itertools import islice
from typing import Literal, Protocol

from xce.core.scheduler.backfill.host_reservations import BackfillReservation, describe_reservation, expected_end
from xce.core.scheduler.backfill.policy import Backfill
from xce.core.scheduler.diagnostics.session_tracer import SessionTracer
from xce.core.scheduler.diagnostics.trace import Recorder, TraceRecord
from xce.core.scheduler.placement.allocators import Pend
from xce.core.scheduler.placement.runner import NO_REASON_GIVEN, describe_hosts
from xce.core.scheduler.preemption.planner import PreemptionClaim, PreemptionClaims, PreemptionPlanner
from xce.core.scheduler.preemption.resume import resume_preempted_jobs
from xce.core.scheduler.queue.pending import PendingQueue, throttled
from xce.core.scheduler.queue.pickers import JobSequence
from xce.core.scheduler.queue.pruning import Pruner
from xce.core.scheduler.queue.request_classes import PendingJob, PriorityTier, RequestClass, Waits
from xce.core.scheduler.request.compiled import CompiledRequest, Placement, Unschedulable, expected_length
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.resources.ledger import POOLS, Charges, Ledger
from xce.core.scheduler.session_result import SessionResult
from xce.core.scheduler.state import SchedulerState
from xce.model.job import Job, Run, State
from xce.model.reasons import Code, Reason

log = logging.getLogger(__name__)

Readiness = Literal["ready", "job_not_found", "nothing_to_schedule"]
# Why a job stays pending, in short: a reason code, then perhaps a colon and its subject.
Cause = str

# Looking a member up in its enum is slow.
_SLOTS, _ORDER, _RESERVED, _PREEMPTING = Code.SLOTS, Code.ORDER, Code.RESERVED, Code.PREEMPTING
_LOOK_BEHIND = 256  # jobs of a class that are searched for one that has waited longer than its first


class Dispatcher(Protocol):
    """Carries out a session's decisions. It must not change the pending queue, except in `set_aside`.

    The controller's is `xce.core.job_kinds.Lifecycles`.
    """

    def readiness(self, job: Job) -> Readiness:
        """Whether a queued job still exists and has something to run."""

    def set_aside(self, job: Job) -> None:
        """Take a job that has nothing to schedule out of the pending queue."""

    def start(self, job: Job, run: Run, waits: Waits, charges: Charges) -> Job:
        """Start a job. Returns `job`, or the array element that was split off from it and started."""

    def preempt(self, victim: Job, by: Job | None, *, requeue: bool) -> None:
        """Suspend or requeue a running job. `by` is None when its queue's run window has closed."""

    def signal_closed_window(self, job: Job, opens: float) -> None:
        """Send the signal of `bsub -s`. `opens` is when the queue's next run window opens."""

    def resume(self, job: Job) -> None:
        """Resume a job that the scheduler suspended."""


class Session:
    """Runs scheduling sessions. One object is reused until the configuration changes.

    A job is named by its request class and its index there. A method that ends the work on one job returns the index of
    the class's next job to consider, or None if the class is finished for this session.
    """

    _dispatcher: Dispatcher

    def __init__(
        self,
        state: SchedulerState,
        pending: PendingQueue,
        reasons: Callable[[RequestClass, PendingJob], list[Reason]],
    ) -> None:
        self._state, self._pending, self._reasons = state, pending, reasons
        self._live, self._calendar, self._now = state.ledgers.live, state.calendar, 0.0
        self._backfill = backfill = Backfill(state, self._now, self._is_ready)
        self._claims = PreemptionClaims(state, pending)
        self._reserves_for_first_jobs_only = backfill.depth <= 1 and not backfill.in_order
        # Reset by each session:
        self._result = SessionResult()
        self._tracing: SessionTracer | None = None
        self._pruner: Pruner | None = None  # created when the session reaches an indexed tier
        self._advance_reservation = ""  # the one whose jobs are being considered
        self._blocked_jobs: dict[RequestClass, int] = {}  # how many of a class's jobs were found not to fit

    # The pass over the queue

    def run(
        self,
        dispatcher: Dispatcher,
        now: float,
        result: SessionResult,
        tracing: SessionTracer | None,
        closed_queues: set[str],
        should_stop: Callable[[], bool] | None,
    ) -> bool:
        """Run one session, and fill in `result`. Returns False if `should_stop` ended it early."""
        self._dispatcher, self._now, self._result, self._tracing = dispatcher, now, result, tracing
        self._pruner, self._blocked_jobs, self._advance_reservation = None, {}, ""
        self._backfill.begin(now)
        # A job that preempted others in an earlier session goes first once its victims have ended.
        for request_class, index in self._claims.due(now) if self._claims.by_job else ():
            self._consider(request_class, index)
        for tier in self._pending.tiers:
            if tier.advance_reservation != self._advance_reservation:  # its jobs compete only with each other
                self._advance_reservation = tier.advance_reservation
                self._backfill.begin(now)
            if self._state.running_jobs.suspended:
                resume_preempted_jobs(
                    self._state, self._pending, tier, self._backfill, closed_queues, dispatcher.resume, now
                )
            if not self._schedule_tier(tier, should_stop):
                return False
        return not self._pending.unconsidered or self._set_missing_wait_reasons(should_stop)

    def _schedule_tier(self, tier: PriorityTier, should_stop: Callable[[], bool] | None) -> bool:
        """Consider a tier's jobs in its picker's order. Returns False if `should_stop` ended the session."""
        if (task_limit := self._task_limit()) == 0 or not tier.size:
            return True
        backfill, host_state_version = self._backfill, self._state.host_state_version
        jobs, next_index, reservation = self._jobs_in_order(tier), None, None
        is_plain = not (self._tracing or self._calendar.is_in_use or self._state.plugins.hooks["prepare_allocation"])
        while task_limit:
            try:
                request_class, index = jobs.send(next_index)
            except StopIteration:
                break
            next_index = None
            if request_class.compiled_in != host_state_version:
                self._pending.refresh(request_class)
                if request_class.ineligible_reason:
                    continue
            compiled = request_class.compiled
            assert compiled
            if compiled.min_tasks > task_limit:  # most jobs on a busy cluster, so this repeats the least of `_block`
                if request_class.cause is not _SLOTS:
                    request_class.set_wait_reason(_SLOTS, self._now)
                if backfill.reservations_left or compiled.caps:
                    backfill.blocked.append((compiled, request_class.entries[index]))
                continue
            if reservation and self._would_delay(reservation, request_class, compiled):
                continue
            if is_plain and (started := self._start_at_once(request_class, compiled, index)):
                next_index = index if index < len(request_class.entries) else None
            else:
                started, next_index = self._consider(request_class, index)
            if started and should_stop and should_stop():
                return False
            task_limit = self._task_limit()
            if not backfill.reservations_left and task_limit < math.inf:
                reservation = backfill.first_reservation()
        return True

    def _would_delay(
        self, reservation: BackfillReservation, request_class: RequestClass, compiled: CompiledRequest
    ) -> bool:
        """Leave a simple job pending, as `_consider` would, if it needs slots that are reserved before it would end."""
        if compiled.min_tasks <= reservation.ledger.free_slots or self._backfill.blocked:
            return False
        if compiled.caps or compiled.failure or compiled.volatile or compiled.is_alternative:
            return False
        length = expected_length(request_class.request)
        end = math.inf if length is None else self._now + length
        if end <= reservation.moment:
            return False
        self._result.by_class[request_class] = reservation.reason or self._backfill.reason(compiled, end)
        self._pending.unconsidered.pop(request_class, None)
        if request_class.cause is not _RESERVED:
            request_class.set_wait_reason(_RESERVED, self._now)
        return True

    def _start_at_once(self, request_class: RequestClass, compiled: CompiledRequest, index: int) -> Job | None:
        """Start a simple job, as `_consider` would, if its best hosts are free and not reserved. Most jobs start so."""
        live, reservations, job = self._live, self._backfill.reservations, request_class.entries[index].job
        if compiled.fast_path is None or compiled.failure or compiled.min_tasks > live.free_slots:
            return None
        if self._backfill.blocked or self._claims.by_job or request_class in self._blocked_jobs:
            return None
        try:
            placement = compiled.fast_path.place(live, live)
        except Exception:  # `_decide` reports it
            return None
        if placement is None or self._dispatcher.readiness(job) != "ready":
            return None
        charges, caps = placement.charges, compiled.caps
        if (reservations.held or caps) and not reservations.allow(job, charges, caps):
            return None
        run = Run(self._now, placement.allocation, self._state.ranking.choice(placement.order, placement.first_host))
        return self._start(request_class, compiled, index, run, charges)

    def _jobs_in_order(self, tier: PriorityTier) -> JobSequence:
        """The picker's order. In an indexed tier, classes that can neither start nor reserve are left out."""
        if self._pending.indexes and not self._tracing and (index := self._pending.index_of(tier, self._now)):
            self._pruner = self._pruner or Pruner(self._state, self._backfill, self._claims, self._result, self._now)
            return self._pruner.order(index)
        return self._state.plugins.pickers[tier.picker].order(tier.classes(), self._now)

    def _task_limit(self) -> float:
        """The most tasks that a job may ask for and still be worth considering. At 0, the tier is finished."""
        if self._tracing:
            return math.inf
        if self._backfill.barrier:
            return 0
        if self._state.preempting or self._advance_reservation:
            return math.inf
        free = self._live.free_slots
        return free if self._reserves_for_first_jobs_only or not free else math.inf

    def _consider(self, request_class: RequestClass, index: int) -> tuple[Job | None, int | None]:
        """Decide on one job. Returns the job if it started, and the index of its class's next job."""
        job, tracing, record, trace = request_class.entries[index].job, self._tracing, None, None
        readiness = self._dispatcher.readiness(job)
        if tracing and (record := tracing.open(request_class, index)):
            if readiness != "job_not_found":
                tracing.note_selection(record, request_class, index)
            if readiness == "ready":
                tracing.note_limits(record, request_class)
                trace = tracing.recorder(record)
            else:
                record.outcome = readiness
        if readiness == "ready":
            started, next_index = self._decide(request_class, index, record, trace)
        else:
            started, next_index = None, self._drop(request_class, index, readiness)
        if tracing:
            tracing.close(record, started or job)
        return started, None if next_index is None or next_index >= len(request_class.entries) else next_index

    def _decide(
        self, request_class: RequestClass, index: int, record: TraceRecord | None, trace: Recorder | None
    ) -> tuple[Job | None, int | None]:
        """Start a ready job, or leave it pending. An error in a plugin or in the placement affects this job only."""
        entry, compiled, run = request_class.entries[index], request_class.compiled, None
        assert compiled
        try:
            outcome = self._place(request_class, compiled, entry, trace)
            if isinstance(outcome, Placement):
                run, charges = self._prepare(entry.job, outcome), outcome.charges
            else:
                next_index = self._block(request_class, compiled, index, outcome, trace)
        except Pend as pend:
            next_index = self._skip(request_class, index, Reason(Code.PLUGIN, str(pend) or NO_REASON_GIVEN), trace)
        except Exception as error:
            text = str(error) if isinstance(error, PluginError) else f"the scheduler failed: {error!r}"
            log.error("Job %s: %s", entry.job.label, text, exc_info=not isinstance(error, PluginError))
            next_index = self._skip(request_class, index, Reason(Code.ERROR, text), trace)
        if run is None:
            if record:
                self._record_pend(record, request_class, entry)
            return None, next_index
        if record:
            record.outcome, record.hosts = "dispatch", run.allocation.tasks_by_host()
        if trace:
            trace.note("commit", describe_hosts(run.allocation))
        # The class's next job, or the rest of the array, is now at the same index.
        return self._start(request_class, compiled, index, run, charges), index

    # The decision on one job

    def _place(
        self, request_class: RequestClass, compiled: CompiledRequest, entry: PendingJob, trace: Recorder | None
    ) -> Placement | Cause:
        """Find hosts on which a job may start now, or else the cause for which it stays pending."""
        alternatives = compiled.open_alternatives(self._now - entry.since)
        request, calendar = request_class.request, self._calendar
        may_preempt = request.queue in self._state.preempting or request.advance_reservation in calendar.active

        # 1. Shortcuts: most jobs are decided without a search.
        if known := self._known_result(request_class, compiled, entry, may_preempt, trace):
            return known
        failure = compiled.failure and self._cached_failure(request_class, compiled, entry, alternatives, trace)
        if failure and not may_preempt:
            return failure.cause

        # 2. Place now: the best of the hosts that are free. A job that ends before a reservation backfills here.
        # `unreserved` is what backfill leaves, and `usable` what advance reservations leave of that. None: everything.
        reservations, end, unreserved = self._backfill.current_reservations(), math.inf, None
        if reservations.held or (compiled.caps and reservations.resources.by_cap):
            end = expected_end(entry.job, self._now)
            if not may_preempt and not trace and reservations.leave_too_few_slots(compiled.min_tasks, end):
                return self._wait_for_reserved_job(request_class, compiled, end, trace)
            unreserved = reservations.view(end, compiled.caps)
        usable = calendar.usable(unreserved, request, self._now) if calendar.is_in_use else unreserved
        found = failure or self._place_now(compiled, alternatives, usable, trace)

        # 3. Place around reservations: if that would take what is reserved, try what is not.
        if isinstance(found, Placement) and usable and not usable.covers(found.charges):
            found = self._place_around_reservations(found, compiled, alternatives, usable, trace)
        if isinstance(found, Placement):
            return found

        # 4. Preempt: suspend or requeue jobs of lower queues to make room.
        if may_preempt and (
            outcome := self._preempt(request_class, compiled, entry.job, alternatives, unreserved or self._live, trace)
        ):
            return outcome

        # The job stays pending, because it does not fit or because what it needs is reserved.
        if found:
            return found.cause
        if unreserved and (usable is unreserved or calendar.fits_now(compiled, alternatives, request, self._now)):
            return self._wait_for_reserved_job(request_class, compiled, end, trace)
        return self._wait_for_advance_reservation(request_class, entry, trace)

    def _known_result(
        self,
        request_class: RequestClass,
        compiled: CompiledRequest,
        entry: PendingJob,
        may_preempt: bool,
        trace: Recorder | None,
    ) -> Placement | Cause | None:
        """Phase 1: the result, if it follows from earlier decisions or from the number of free slots."""
        if self._backfill.barrier:  # without backfill, no job passes a blocked one
            return _ORDER
        if request_class in self._blocked_jobs:  # an identical job has just failed to fit
            self._trace_cache_hit(request_class, entry, trace)
            return request_class.cause
        if may_preempt:
            return self._claims.placement_now(entry.job, self._now)
        if trace:
            return None
        if compiled.min_tasks > self._live.free_slots:
            return _SLOTS
        if (
            self._calendar.is_in_use
            and compiled.min_tasks > self._calendar.free(request_class.request, self._now).free_slots
        ):
            return self._calendar.cause(request_class.request, self._now)
        return None

    def _cached_failure(
        self,
        request_class: RequestClass,
        compiled: CompiledRequest,
        entry: PendingJob,
        alternatives: int,
        trace: Recorder | None,
    ) -> Unschedulable | None:
        """Phase 1: the request's last failure to fit, unless something has been freed since that could help."""
        failure = self._state.placer.cached_failure(compiled, alternatives)
        if failure and trace:
            self._trace_cache_hit(request_class, entry, trace)
        return failure

    def _place_now(
        self, compiled: CompiledRequest, alternatives: int, unreserved: Ledger | None, trace: Recorder | None
    ) -> Placement | Unschedulable | None:
        """Phase 2: search the free resources, reserved or not. None if too few slots are unreserved to bother."""
        if unreserved and compiled.min_tasks > unreserved.free_slots and not trace:
            return None
        return self._state.placer.live(compiled, alternatives, trace)

    def _place_around_reservations(
        self, best: Placement, compiled: CompiledRequest, alternatives: int, unreserved: Ledger, trace: Recorder | None
    ) -> Placement | None:
        """Phase 3: search again, on only the resources that are not reserved before this job would end."""
        if trace:
            trace.note("rollback", f"{describe_hosts(best.allocation)} is reserved; trying what is not")
        # `select` tests the hosts as they are. Only the filters for -x and for limits on jobs must see reservations.
        filter_ledger = unreserved if compiled.exclusive else self._live
        if job_counts := [q.account for q in compiled.quotas if q.resource == "jobs" and q.account != POOLS]:
            filter_ledger = filter_ledger.with_accounts(unreserved, job_counts)
        other = self._state.placer.on(unreserved, compiled, alternatives, filter_ledger, trace)
        return other if isinstance(other, Placement) and unreserved.covers(other.charges) else None

    def _preempt(
        self,
        request_class: RequestClass,
        compiled: CompiledRequest,
        job: Job,
        alternatives: int,
        available: Ledger,
        trace: Recorder | None,
    ) -> Placement | Cause | None:
        """Phase 4: preempt the cheapest victims that make room. None if no victims would.

        The job starts at once if suspending them is enough. If any job must end first, it claims the room and waits.
        """
        state, reservations = self._state, self._backfill.reservations
        if job.key in self._claims.by_job:
            return self._wait_for_victims(request_class, job)
        if state.placer.is_sure_not_to_fit_drained(compiled):
            return None
        end = expected_end(job, self._now)
        planner = PreemptionPlanner(state, reservations, compiled, alternatives, request_class.request, end, self._now)
        plan = planner.plan(available)
        if plan is None or not state.placer.fits_drained(compiled):
            return None
        if plan.victims:
            self._prepare(job, plan.placement)  # preempt nothing for a job that a plugin would keep pending
        for victim in plan.victims:
            self._dispatcher.preempt(victim.running_job.job, job, requeue=victim.requeue)
            if trace:
                label, how = victim.running_job.job.label, "requeued" if victim.requeue else "suspended"
                if (ending := victim.running_job.job.ending) and ending.then is State.EXIT:
                    how = "ended"
                trace.note("preemption", f"job {label} is {how}, after {victim.work:,.0f} slot-seconds")
        reservations.live_ledger_grew()
        self._result.preempted |= bool(plan.victims)
        if plan.at_once:
            return plan.placement
        overtaken = reservations.needing(compiled.caps)
        self._claims.by_job[job.key] = PreemptionClaim(job, compiled, plan.placement, overtaken)
        return self._wait_for_victims(request_class, job)

    def _wait_for_victims(self, request_class: RequestClass, job: Job) -> Cause:
        self._backfill.reservations.hold_now(job, self._claims.by_job[job.key].placement.charges)
        text = "it starts when the jobs that are making room have ended"
        self._result.by_class[request_class] = Reason(Code.PREEMPTING, text)
        return _PREEMPTING

    def _wait_for_reserved_job(
        self, request_class: RequestClass, compiled: CompiledRequest, end: float, trace: Recorder | None
    ) -> Cause:
        self._result.by_class[request_class] = reason = self._backfill.reason(compiled, end)
        if trace:
            trace.note("reservation", reason.text)
        return _RESERVED

    def _wait_for_advance_reservation(
        self, request_class: RequestClass, entry: PendingJob, trace: Recorder | None
    ) -> Cause:
        if trace:
            trace.note("reservation", self._reasons_or_error(request_class, entry)[0].text)
        if self._advance_reservation:
            return Code.ADVANCE_RESERVATION_FULL
        return self._calendar.cause(request_class.request, self._now)

    # Acting on the decision

    def _prepare(self, job: Job, placement: Placement) -> Run:
        """Call the plugins' `prepare_allocation` hooks, which may raise Pend, and make the record of the run."""
        for hook in self._state.plugins.hooks["prepare_allocation"]:
            try:
                hook(job, placement.allocation)
            except Pend:
                raise
            except Exception as error:
                raise PluginError(f"a plugin's prepare_allocation failed: {error!r}") from error
        return Run(self._now, placement.allocation, self._state.ranking.choice(placement.order, placement.first_host))

    def _start(
        self, request_class: RequestClass, compiled: CompiledRequest, index: int, run: Run, charges: Charges
    ) -> Job:
        """Dispatch a job, and update the queue and the reservations."""
        entry, reservations = request_class.entries[index], self._backfill.reservations
        job = entry.job
        started = self._dispatcher.start(job, run, request_class.waits(entry, self._now), charges)
        if started is job:
            self._pending.remove_at(request_class, index)
        elif job.spec.array_limit and not self._is_ready(job):
            self._dispatcher.set_aside(job)
        resources = reservations.resources
        if reservations.held or resources.not_yet_passed or (compiled.caps and resources.by_cap):
            reservations.started(started, charges, compiled.caps, expected_end(started, self._now))
        if self._claims.by_job and (claim := self._claims.by_job.pop(job.key, None)):
            reservations.note_overtaking(started, claim.overtaken)
        if overtaken := self._state.running_jobs.overtaken:
            overtaken.pop(job.key, None)
        return started

    def _block(
        self, request_class: RequestClass, compiled: CompiledRequest, index: int, cause: Cause, trace: Recorder | None
    ) -> int | None:
        """Leave a job pending, and ask for a reservation for it.

        The later jobs of its class cannot start either, so they are considered only for reservations or the trace.
        """
        backfill, result, entry = self._backfill, self._result, request_class.entries[index]
        self._pending.unconsidered.pop(request_class, None)
        if request_class.cause != cause:
            request_class.set_wait_reason(cause, self._now)
        if compiled.volatile and result.volatile_at is None and compiled.min_tasks <= self._live.free_slots:
            result.volatile_at = self._state.running_jobs.version
        blocked = self._blocked_jobs.get(request_class, 0) + 1
        if blocked <= backfill.depth and cause is not _PREEMPTING and not backfill.barrier:
            if backfill.reservations_left or compiled.caps:
                backfill.blocked.append((compiled, entry))
            if trace or backfill.in_order:  # otherwise the reservation is made only once a later job could start
                reservation = backfill.reserve_for_blocked()
                result.barrier = backfill.barrier
                if trace and reservation:
                    trace.note("reservation", describe_reservation(reservation, self._now))
        if compiled.alternatives[-1].delay and self._wake_for_delayed_alternatives(compiled, entry) and blocked == 1:
            # After a requeue or a btop, a later job may have waited longer, and so have more alternatives open.
            later = islice(request_class.entries, index + 1, index + _LOOK_BEHIND)
            if any(other.since < entry.since for other in later):
                return index + 1
        if blocked >= backfill.depth and (not self._tracing or self._tracing.is_full):
            return None
        self._blocked_jobs[request_class] = blocked
        if self._tracing and blocked >= backfill.depth:
            return self._tracing.skip_ahead(request_class, index + 1)
        return index + 1

    def _wake_for_delayed_alternatives(self, compiled: CompiledRequest, entry: PendingJob) -> bool:
        """Ask for a session when the job's next delayed alternative opens. Returns whether any is still closed."""
        closed = compiled.alternatives[compiled.open_alternatives(self._now - entry.since) :]
        times = [entry.since + alternative.delay for alternative in closed]
        self._result.wake_at = min([*times, *filter(None, [self._result.wake_at])], default=None)
        return bool(times)

    def _skip(self, request_class: RequestClass, index: int, reason: Reason, trace: Recorder | None) -> int:
        """Leave a job pending for a plugin's decision or an error. That says nothing about the rest of its class."""
        self._result.by_job[request_class.entries[index].job.key] = reason
        if trace:
            trace.note("rollback", reason.text)
        self._pending.unconsidered.pop(request_class, None)
        request_class.set_wait_reason(reason.code, self._now)
        return index + 1

    def _drop(self, request_class: RequestClass, index: int, readiness: Readiness) -> int:
        """Take a job that is not ready out of the pending queue."""
        job = request_class.entries[index].job
        if readiness == "job_not_found":
            log.error("Job %s was queued, but has no record", job.label)
            self._pending.remove_at(request_class, index)
        else:
            self._dispatcher.set_aside(job)
        return index

    def _is_ready(self, job: Job) -> bool:
        return self._dispatcher.readiness(job) == "ready"

    # Pending reasons

    def reservation_against(self, request_class: RequestClass, entry: PendingJob) -> Reason | None:
        """The reason, if the last session's reservations keep back a job that the session skipped."""
        assert request_class.compiled
        end = expected_end(entry.job, self._now)
        unreserved = self._backfill.reservations.view(end, request_class.compiled.caps)
        return self._backfill.reason(request_class.compiled, end) if unreserved else None

    def _set_missing_wait_reasons(self, should_stop: Callable[[], bool] | None) -> bool:
        """Set the cause of waiting of new classes that the session did not reach. Returns False if stopped early."""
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

    def _trace_cache_hit(self, request_class: RequestClass, entry: PendingJob, trace: Recorder | None) -> None:
        if trace:
            trace.note("cache_hit", "; ".join(reason.text for reason in self._reasons_or_error(request_class, entry)))

    def _record_pend(self, record: TraceRecord, request_class: RequestClass, entry: PendingJob) -> None:
        record.reasons = self._reasons_or_error(request_class, entry)
        first = record.reasons[0]
        if first.code is Code.ERROR:
            record.outcome, record.error = "internal_error", first.text
        else:
            record.outcome = "pend_without_reason" if first.text == NO_REASON_GIVEN else "pend"

    def _reasons_or_error(self, request_class: RequestClass, entry: PendingJob) -> list[Reason]:
        """A job's pending reasons for the trace. A failure to find them must not change a decision."""
        try:
            return self._reasons(request_class, entry)
        except Exception as error:
            log.exception("The reasons of job %s could not be found", entry.job.label)
            return [Reason(Code.ERROR, f"the reasons could not be found: {error!r}")]
