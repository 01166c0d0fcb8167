"""The scheduler's interface to the controller: it queues jobs, runs sessions and accounts for running jobs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate

from msgspec.structs import replace

from xce.config.resolver import Resolver
from xce.config.schema import Config
from xce.core.prediction.predictor import Predictor
from xce.core.scheduler.advance_reservations import reasons as advance_reasons
from xce.core.scheduler.diagnostics.pending_reasons import diagnose
from xce.core.scheduler.diagnostics.session_tracer import begin_tracing
from xce.core.scheduler.diagnostics.trace import Tracer
from xce.core.scheduler.plugins import Factories, Plugins
from xce.core.scheduler.queue import windows
from xce.core.scheduler.queue.fairshare import FairShare
from xce.core.scheduler.queue.pending import PendingQueue, invalid
from xce.core.scheduler.queue.request_classes import PendingJob, RequestClass, Waits
from xce.core.scheduler.request.compiled import Unschedulable
from xce.core.scheduler.request.compiler import Ignore, PluginError
from xce.core.scheduler.resources.dynamic import DynamicResources
from xce.core.scheduler.resources.host_use import HostUse
from xce.core.scheduler.resources.hosts import Mask
from xce.core.scheduler.resources.ledger import Charges
from xce.core.scheduler.resources.licences import Licences
from xce.core.scheduler.session import Dispatcher, Session
from xce.core.scheduler.session_result import SessionResult
from xce.core.scheduler.state import SchedulerState
from xce.core.timers import Timers
from xce.model.advance_reservation import AdvanceReservation
from xce.model.changes import ClusterState, PastUse
from xce.model.errors import XceError
from xce.model.job import Allocation, Job, State
from xce.model.orders import Report, Running
from xce.model.reasons import Code, Reason
from xce.model.spec import JobSpec, Request
from xce.util.text import suggestion

DECAY_STEP = 60  # seconds between updates of an amount that decays
REVIEW_DELAY = 60  # seconds until an order that changes with time is first looked at again
REVIEW_PERIOD = 24 * 3600  # for how long after the latest change
_NEXT_SESSION = Reason(Code.NEW, "what it needs is free, and it waits for the next scheduling session")


class Scheduler:
    """Keeps the pending queue and the state of hosts and queues, and knows when a session is needed."""

    def __init__(
        self,
        config: Config,
        timers: Timers,
        cluster_state: ClusterState,
        past: Iterable[PastUse],
        extra: Factories,
        polls_licences: bool = False,
        has_elims: bool = False,
        predictor: Predictor | None = None,
    ) -> None:
        self._timers, self._cluster_state, self._extra = timers, cluster_state, extra
        self._utc_offset = 0.0
        self.fair_share = FairShare(config, past)
        self.predictor = predictor or Predictor()
        self.tracer = Tracer()
        self.dynamic = DynamicResources(has_elims)
        self.sessions = 0
        self.last_result = SessionResult()
        self.unavailable: dict[str, str] = {}  # hosts that cannot be reached, and why
        self.reclaimed: set[str] = set()  # hosts whose owners keep jobs off them for now
        self.short_of_memory: set[str] = set()  # hosts
        self.count_in_group: Callable[[Job, int], None] = lambda job, change: None  # started jobs of a job group
        self.could_run_on_new_hosts: Callable[[Request], bool] = lambda request: False
        self._host_use: HostUse | None = None
        self._due = False  # whether something has changed that a session should look at
        self._last_change = 0.0  # the time of the latest session that found or made a change
        self._review_at: float | None = None
        self._wakes: set[float] = set()
        self._loads: dict[str, Mapping[str, float]] = {}
        self._accept_interval_ends: dict[tuple[str, str], float] = {}  # by queue and host: until when
        self._closed_queues: set[str] = set()  # queues outside their run windows
        self._newly_closed: set[str] = set()
        self.licences = Licences(timers, polls_licences, self._request_session)
        self.advance_reservations: Mapping[str, AdvanceReservation] = {}
        self._install(config, Plugins(config, self.fair_share, extra, None))
        self.pending = PendingQueue(self.scheduler_state, self.predictor)
        self._session = Session(self.scheduler_state, self.pending, self._reasons)

    def _install(self, config: Config, plugins: Plugins) -> None:
        self.config, self.scheduler_state = config, SchedulerState(config, plugins, self.fair_share)
        self.resolver = Resolver(config)
        self.licences.install(self.scheduler_state)
        self._windowed = [queue for queue in config.queues.values() if queue.run_windows]
        self._in_accept_interval = self.scheduler_state.table.in_accept_interval
        table = self.scheduler_state.table
        for name, closed in self._cluster_state.closed_hosts.items():
            if name in table.ids:
                table.closed[table.ids[name]] = closed
        self.dynamic.install(table, self.scheduler_state.running_jobs)
        table.unavailable[:] = table.mask(self.unavailable)
        table.reclaimed[:] = table.mask(self.reclaimed)
        table.short_of_memory[:] = table.mask(self.short_of_memory)
        table.quarantined[:] = table.mask(self._cluster_state.quarantined_hosts)
        self._needs_rebuild = self._due = True
        self.set_advance_reservations(self.advance_reservations)
        self._dispatch_windows = windows.DispatchWindows(config)
        self._follow_dispatch_windows()

    def _request_session(self) -> None:
        self._due = True

    @property
    def utc_offset(self) -> float:
        return self._utc_offset

    @utc_offset.setter
    def utc_offset(self, seconds: float) -> None:
        self._utc_offset = seconds
        self._follow_dispatch_windows()

    def _follow_dispatch_windows(self) -> None:
        """Open and close hosts and queues as their dispatch windows say, and set a timer for the next change."""
        now, table = self._timers.now, self.scheduler_state.table
        change = self._dispatch_windows.update(now, self._utc_offset)
        if change is None:
            return
        for host, is_closed in change.hosts.items():
            self._set_host_state(host, table.outside_windows, is_closed)
        if change.has_queues:
            self._needs_rebuild = self._due = True
        self._timers.at(change.next_edge, self._follow_dispatch_windows)

    def check_config(self, config: Config) -> None:
        """Raise the ConfigError that `reconfigure` would, and change nothing."""
        Plugins(config, self.fair_share, self._extra, self.scheduler_state.plugins)

    def reconfigure(self, config: Config) -> None:
        """Switch to a new configuration. If it raises ConfigError, nothing has changed."""
        plugins = Plugins(config, self.fair_share, self._extra, self.scheduler_state.plugins)
        now, earlier = self._timers.now, self.scheduler_state
        self.fair_share.release_all(now)
        self.fair_share.configure(config)
        self._install(config, plugins)
        self._session = Session(self.scheduler_state, self.pending, self._reasons)
        self.scheduler_state.placer.caching = earlier.placer.caching
        self.scheduler_state.running_jobs.take_over(earlier.running_jobs, now)
        for host, load in self._loads.items():
            self.report_load(host, load)
        for queue, host in self._accept_interval_ends:
            self._set_in_accept_interval(queue, host, True)
        self._apply_pending_changes()
        for name, queue_now in config.queues.items():
            if queue_now != earlier.config.queues.get(name):
                plugins.tell("queue_updated", queue_now)

    # Hosts and queues

    def set_host(self, config: Config, name: str, reservations: Mapping[str, AdvanceReservation]) -> None:
        """Switch to a configuration that differs only in one host, with the advance reservations that follow."""
        state, table, host = self.scheduler_state, self.scheduler_state.table, config.hosts.get(name)
        self.config, self.advance_reservations = config, dict(reservations)
        state.set_host(config, name, reservations, self._timers.now)
        self.dynamic.follow_host(name)
        is_outside_windows = self._dispatch_windows.set_host(name, host.dispatch_windows if host else ())
        if host:
            number = table.ids[name]
            table.closed[number] = self._cluster_state.closed_hosts.get(name, host.closed)
            table.unavailable[number], table.reclaimed[number] = name in self.unavailable, name in self.reclaimed
            table.short_of_memory[number] = name in self.short_of_memory
            table.quarantined[number] = name in self._cluster_state.quarantined_hosts
            table.outside_windows[number] = is_outside_windows
            for queue, mask in self._in_accept_interval.items():
                mask[number] = (queue, name) in self._accept_interval_ends
            if name in self._loads:
                self.report_load(name, self._loads[name])
        else:
            self._loads.pop(name, None)
            self.unavailable.pop(name, None)
        self._follow_dispatch_windows()
        table.update_unusable()
        self._needs_rebuild = self._due = True

    def report_load(self, host: str, load: Mapping[str, float]) -> None:
        if host in self.scheduler_state.table.ids:
            self._loads[host] = load
            self.scheduler_state.running_jobs.report_load(self.scheduler_state.table.ids[host], load)
            self._due = True

    def load(self, host: str) -> Mapping[str, float]:
        load = self._loads.get(host, {})
        return {**load, **self.dynamic.amounts(host)} if self.scheduler_state.table.has_value else load

    def report_elim(self, host: str | None, amounts: Mapping[str, float], missing: Mapping[str, str]) -> None:
        self._due |= self.dynamic.report(host, amounts, missing)

    def set_closed(self, host: str, closed: bool) -> None:
        self._set_host_state(host, self.scheduler_state.table.closed, closed)

    def set_unavailable(self, host: str, why: str | None) -> None:
        if why is None:
            self.unavailable.pop(host, None)
        else:
            self.unavailable[host] = why
        self._set_host_state(host, self.scheduler_state.table.unavailable, why is not None)

    def set_quarantined(self, host: str, quarantined: bool) -> None:
        self._set_host_state(host, self.scheduler_state.table.quarantined, quarantined)

    def set_reclaimed(self, host: str, reclaimed: bool) -> None:
        self.reclaimed = self.reclaimed | {host} if reclaimed else self.reclaimed - {host}
        self._set_host_state(host, self.scheduler_state.table.reclaimed, reclaimed)

    def set_short_of_memory(self, host: str, is_short: bool) -> None:
        (self.short_of_memory.add if is_short else self.short_of_memory.discard)(host)
        self._set_host_state(host, self.scheduler_state.table.short_of_memory, is_short)

    def set_suspended_for_memory(self, host: str, keys: set[tuple[int, int]]) -> None:
        """Set the jobs that may not resume because of this host's memory."""
        by_host = self.scheduler_state.suspended_for_memory
        self._due |= by_host.pop(host, set()) != keys
        if keys:
            by_host[host] = keys

    def _set_host_state(self, host: str, kind: Mask, unusable: bool) -> None:
        number = self.scheduler_state.table.ids.get(host)
        if number is not None and kind[number] != unusable:
            self.scheduler_state.set_host_state(number, kind, unusable)
            self._needs_rebuild = self._due = True

    def set_advance_reservations(self, reservations: Mapping[str, AdvanceReservation]) -> None:
        """Call when an advance reservation has changed, begun or ended."""
        state, self.advance_reservations = self.scheduler_state, dict(reservations)
        if reservations or state.calendar.entries:
            state.calendar.update(reservations, self._timers.now, self._utc_offset)
            state.discard_compiled()
            self._needs_rebuild = self._due = True

    def known_advance_reservation(self, id: str) -> AdvanceReservation:
        if id not in self.advance_reservations:
            raise XceError(f"{id[:100]}: Invalid reservation ID{suggestion(id, self.advance_reservations)}")
        return self.advance_reservations[id]

    def queue_changed(self, name: str) -> None:
        self._needs_rebuild = self._due = True
        self.scheduler_state.plugins.tell("queue_updated", self.config.queues[name])

    def queue_ineligible_reason(self, name: str) -> Reason | None:
        """Why a queue starts no jobs now, or None if it does start them."""
        queue = self.config.queues[name]
        if not self._cluster_state.active_queues.get(name, queue.active):
            comment = self._cluster_state.queue_active_comments.get(name)
            text = f"queue {name} is inactive: it starts no jobs" + (f' ("{comment}")' if comment else "")
            return Reason(Code.QUEUE_INACTIVE, text, subject=name)
        if not windows.is_open(queue, self._timers.now + self.utc_offset):
            return Reason(Code.RUN_WINDOW, f"queue {name} is outside its run windows", subject=name)
        if queue.dispatch_windows and not windows.is_within(queue.dispatch_windows, self._timers.now + self.utc_offset):
            return Reason(Code.DISPATCH_WINDOW, f"queue {name} is outside its dispatch windows", subject=name)
        return None

    def _apply_pending_changes(self) -> None:
        """Follow the run and dispatch windows, and rebuild the pending queue if hosts or queues have changed."""
        if self._dispatch_windows.exist:  # the clock may have been set back
            self._follow_dispatch_windows()
        if self._windowed or self._closed_queues:
            local_time = self._timers.now + self.utc_offset
            closed = {queue.name for queue in self._windowed if not windows.is_open(queue, local_time)}
            if closed != self._closed_queues:
                self._newly_closed = (self._newly_closed | (closed - self._closed_queues)) & closed
                self._closed_queues, self._needs_rebuild, self._due = closed, True, True
        if self._needs_rebuild:
            self._needs_rebuild = False
            eligibility = {
                name: reason for name in self.config.queues if (reason := self.queue_ineligible_reason(name))
            }
            self.pending.rebuild(self.scheduler_state, eligibility, self._timers.now)

    def _set_in_accept_interval(self, queue: str, host: str, in_accept_interval: bool) -> None:
        ids = self.scheduler_state.table.ids
        if queue in self._in_accept_interval and host in ids:
            self._in_accept_interval[queue][ids[host]] = in_accept_interval
            self.scheduler_state.running_jobs.host_changed(ids[host])

    def _end_accept_interval(self, queue: str, host: str) -> None:
        if self._accept_interval_ends.get((queue, host), self._timers.now) <= self._timers.now:
            self._accept_interval_ends.pop((queue, host), None)
            self._set_in_accept_interval(queue, host, False)
            self._due = True

    # Pending jobs

    def enqueue(self, job: Job, since: float, cause: str = Code.NEW) -> None:
        """Add a job that has been eligible to start from `since`."""
        if self._needs_rebuild:
            self._apply_pending_changes()
        self.pending.add(job, since, cause, is_restored=not self.sessions and since < self._timers.now)
        self._due = True

    def dequeue(self, job: Job) -> Waits:
        """Remove a pending job. Returns how long it waited, by cause."""
        self._due = True
        self.last_result.by_job.pop(job.key, None)
        self.scheduler_state.running_jobs.overtaken.pop(job.key, None)
        return self.pending.remove(job, self._timers.now)

    def change_spec(self, job: Job, spec: JobSpec) -> None:
        """Move a pending job to the class of another request. It keeps its place and the time that it has waited."""
        self._due = True
        self.pending.change_spec(job, spec, self._timers.now)

    def waits(self, job: Job) -> Waits:
        return self.pending.waits(job, self._timers.now)

    def reasons(self, job: Job) -> list[Reason]:
        """A queued job's pending reasons, as of now."""
        self._apply_pending_changes()
        found = self.pending.locate(job)
        return self.dynamic.explained(self._reasons(*found)) if found else [_NEXT_SESSION]

    def _reasons(self, request_class: RequestClass, entry: PendingJob) -> list[Reason]:
        result, placer = self.last_result, self.scheduler_state.placer
        if own := request_class.ineligible_reason or result.by_job.get((entry.job_id, entry.last_index)):
            return [own]
        compiled, waited = request_class.compiled, self._timers.now - entry.since
        assert compiled
        alternatives = compiled.open_alternatives(waited)
        blocker = result.by_class.get(request_class)
        try:
            found = placer.cached_failure(compiled, alternatives) or placer.live(compiled, alternatives)
            lacks = placer.reasons(compiled, found, waited) if isinstance(found, Unschedulable) else []
            if self.scheduler_state.calendar.is_in_use and (
                reserved := advance_reasons.pending(
                    self.scheduler_state, compiled, request_class.request, alternatives, found, self._timers.now
                )
            ):
                lacks = [reserved, *lacks]
        except PluginError as error:
            return [Reason(Code.ERROR, str(error))]
        if blocker and blocker.code is Code.PREEMPTING:
            return [blocker, *lacks]
        if result.version not in (None, self.scheduler_state.running_jobs.version):
            blocker = None  # the reservation may be gone
        elif (
            result.skipped_reserved
            and result.version
            and not (lacks or blocker or request_class in self.pending.unconsidered)
        ):
            blocker = self._session.reservation_against(request_class, entry)
        return lacks or [blocker or result.barrier or _NEXT_SESSION]

    def never(self, request: Request) -> list[Reason]:
        """Why the request could not run even on an idle cluster. Empty if it could, or if that is not known."""
        reasons = self._never_on_present_hosts(request)
        return [] if reasons and self.could_run_on_new_hosts(request) else reasons

    def _never_on_present_hosts(self, request: Request) -> list[Reason]:
        ledgers, ranking = self.scheduler_state.ledgers, self.scheduler_state.ranking
        if request.mem_reservation:
            request = replace(request, mem_reservation=None)
        try:
            compiled = self.scheduler_state.compiler.compile(request, Ignore.HOST_STATE | Ignore.ACCEPT_INTERVAL)
            found = self.scheduler_state.placer.on(ledgers.idle, compiled, len(compiled.alternatives))
            if not isinstance(found, Unschedulable):
                reason = advance_reasons.never(self.scheduler_state, compiled, request, self._timers.now)
                return [reason] if reason else []
            if found.notes:
                return []
            reasons = diagnose(ledgers, ranking, compiled, ledgers.idle, found, float("inf"))
            return [] if self.dynamic.may_change(reasons) else self.dynamic.explained(reasons)
        except XceError as error:
            return [invalid(error)]
        except PluginError:
            return []

    # Started jobs

    def host_use(self) -> HostUse:
        """Which hosts have jobs. That is counted only from the first call on."""
        if self._host_use is None:
            started = (each.job for each in self.scheduler_state.running_jobs.by_key.values())
            self._host_use = HostUse(started, self._timers.now)
        return self._host_use

    def enter(self, job: Job, charges: Charges | None = None, *, restored: bool = False) -> None:
        """Account for a job that has started, or that was running before a restart."""
        assert job.run
        self.scheduler_state.running_jobs.enter(job, self._timers.now, charges, restored=restored)
        if self._host_use:
            self._host_use.enter(job)
        if job.spec.job_group:
            self.count_in_group(job, 1)
        allocation, queue = job.run.allocation, job.spec.request.queue
        if queue in self._in_accept_interval:
            until = job.run.started + self.config.queues[queue].accept_interval
            for host in allocation.tasks_by_host() if until > self._timers.now else ():
                self._accept_interval_ends[queue, host] = until
                self._set_in_accept_interval(queue, host, True)
                self._timers.at(until, partial(self._end_accept_interval, queue, host))
        if job.run.forced_by:  # outside a session
            self._due = True
            self._check_run_window(job)
        if allocation.shared and self.licences.by_name and not restored:
            self.licences.job_started(job)
        if _has_phases(allocation):
            self._await_next_phase(job)

    def update(self, job: Job) -> None:
        """Follow a change in a started job's state, limits or usage."""
        self.scheduler_state.running_jobs.update(job, self._timers.now)
        self._due = True
        if self._closed_queues:
            self._check_run_window(job)

    def follow_usage(self, job: Job) -> None:
        """As `update`, when only the job's usage has changed."""
        assert job.run and job.usage
        allocation = job.run.allocation
        if len(allocation.buckets) > 1 or _has_phases(allocation):
            self.update(job)
        else:
            running_jobs = self.scheduler_state.running_jobs
            running_jobs.follow_memory(running_jobs.by_key[job.key], job.usage.mem)
            self._due = True

    def report_usage(self, host: str, reports: Iterable[Report]) -> list[Report]:
        """Apply the reports that need only what `follow_usage` did for their job before, and return the others."""
        running_jobs, number = self.scheduler_state.running_jobs, self.scheduler_state.table.ids.get(host, -1)
        others = []
        for report in reports:
            (job_id, element, attempt), usage = report.attempt, report.usage
            known = running_jobs.by_key.get((job_id, element))
            if (
                isinstance(report, Running)
                and known is not None
                and known.followed_on == number
                and (job := known.job).attempt == attempt
                and not (0 < known.reserved_mem < usage.peak_mem and job.run and job.run.asked_mem)  # it has outgrown
            ):
                job.usage = usage
                running_jobs.follow_memory(known, usage.mem)
            else:
                others.append(report)
        self._due = True
        return others

    def _check_run_window(self, job: Job) -> None:
        """Have the next session suspend a job that brun, bswitch or bresume set running outside its run windows."""
        queue = job.spec.request.queue
        if queue in self._closed_queues and job.state is State.RUN and job.run and not job.run.ignores_run_windows:
            self._newly_closed.add(queue)

    def leave(self, job: Job) -> None:
        """Free the resources of a job that has ended or was requeued."""
        if self.licences.by_name:
            self.licences.job_ending(job)
        self.scheduler_state.running_jobs.leave(job, self._timers.now)
        if self._host_use:
            self._host_use.leave(job, self._timers.now)
        if job.spec.job_group:
            self.count_in_group(job, -1)
        self._due = True

    def _await_next_phase(self, job: Job) -> None:
        """Set a timer for the next change of an `rusage` amount that has a duration or a decay."""
        assert job.run
        now = self._timers.now
        moment = min(_phase_changes(job, now), default=None)
        if moment is not None:
            self._timers.at(moment, partial(self._next_phase, job.key, job.attempt))

    def _next_phase(self, key: tuple[int, int], attempt: int) -> None:
        running_job = self.scheduler_state.running_jobs.by_key.get(key)
        if running_job and running_job.job.attempt == attempt:
            self.update(running_job.job)
            self._await_next_phase(running_job.job)

    # Sessions

    @property
    def needs_session(self) -> bool:
        return self._due and bool(self.pending.classes or self.scheduler_state.running_jobs.suspended or self._windowed)

    def run_session(self, dispatcher: Dispatcher, should_stop: Callable[[], bool] | None) -> None:
        """Run one session, and set timers for the later ones that time alone makes necessary."""
        scheduler_state, now = self.scheduler_state, self._timers.now
        if self._needs_rebuild or self._windowed or self._closed_queues or self._dispatch_windows.exist:
            self._apply_pending_changes()
            self._suspend_outside_windows(dispatcher)
        if not self.pending.prepare(now, should_stop):
            self._due = True
            return
        self.sessions += 1
        version_before, self.last_result = self.last_result.version, (result := SessionResult())
        tracer = self.tracer
        tracing = begin_tracing(tracer, scheduler_state, self.pending, self.sessions, now) if tracer.settings else None
        finished = self._session.run(dispatcher, now, result, tracing, self._closed_queues, should_stop)
        result.version = scheduler_state.running_jobs.version
        self._due = not finished or result.calls_for_another
        if result.version != version_before:
            self._last_change = now
        self._review_at = None
        if self.pending.order_changes and (result.by_class or result.barrier or result.skipped_reserved):
            self._plan_review(now)
        if result.wake_at:
            self._wake_at(result.wake_at)
        for queue in self._windowed:
            if scheduler_state.running_jobs.by_key or (queue.name in self._closed_queues and self.pending.classes):
                self._wake_at(round(now + windows.until_next_edge(queue, now + self.utc_offset)))

    def _plan_review(self, now: float) -> None:
        """Set a timer for another session, since most pickers' order changes with time and some job waits only on that.

        The interval doubles for as long as nothing else happens.
        """
        quiet = now - self._last_change
        if quiet < REVIEW_PERIOD:
            self._review_at = moment = now + max(REVIEW_DELAY, quiet)
            self._timers.at(moment, partial(self._review, moment))

    def _review(self, moment: float) -> None:
        self._due |= moment == self._review_at

    def _suspend_outside_windows(self, dispatcher: Dispatcher) -> None:
        closed, self._newly_closed = self._newly_closed, set()
        for running_job in list(self.scheduler_state.running_jobs.by_key.values()) if closed else ():
            job = running_job.job
            assert job.run
            is_exempt = job.ending or job.run.ignores_run_windows
            if job.spec.request.queue in closed and job.state is State.RUN and not is_exempt:
                if job.spec.window_signal is None or job.chunk:
                    dispatcher.preempt(job, None, requeue=False)
                elif (now := self._timers.now) >= job.run.signalled_until:
                    queue = self.config.queues[job.spec.request.queue]
                    dispatcher.signal_closed_window(job, now + windows.until_next_edge(queue, now + self.utc_offset))

    def _wake_at(self, time: float) -> None:
        if time not in self._wakes:
            self._wakes.add(time)
            self._timers.at(time, partial(self._wake, time))

    def _wake(self, time: float) -> None:
        self._wakes.remove(time)
        self._due = True


def _has_phases(allocation: Allocation) -> bool:
    for bucket in allocation.buckets:
        for hold in bucket.holds:
            if hold.phases:
                return True
    return bool(allocation.shared) and any(hold.phases for hold in allocation.shared)


def _phase_changes(job: Job, now: float) -> Iterator[float]:
    """The next time at which each of the job's `rusage` amounts changes."""
    assert job.run
    allocation = job.run.allocation
    holds = {*allocation.shared, *(hold for bucket in allocation.buckets for hold in bucket.holds)}
    for hold in holds:
        ends = accumulate(duration or 0 for _, duration, _ in hold.phases)
        for (_, duration, decay), end in zip(hold.phases, ends, strict=True):
            if duration and job.run.started + end > now:
                yield min(job.run.started + end, now + DECAY_STEP) if decay else job.run.started + end
                break
