"""The core's one door. Events go in; changes for the journal and orders for the workers come out at `drain`."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy, deepcopy

from xce.config.schema import Config
from xce.core import status
from xce.core.dependencies.tracker import Dependencies
from xce.core.hosts.matching import matching_hosts
from xce.core.hosts.quarantine import Quarantine
from xce.core.jobs.actions import JobActions
from xce.core.jobs.admission import Admission
from xce.core.jobs.eligibility import Eligibility, add_waits
from xce.core.jobs.lifecycle import Lifecycle, orders_for
from xce.core.jobs.store import JobStore
from xce.core.scheduler.plugins import Factories
from xce.core.scheduler.queue.request_classes import place_of
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.scheduler import Scheduler
from xce.core.sweeps.requests import SweepRequests
from xce.core.timers import Timers
from xce.model.changes import Changes, ClusterState, History, Snapshot, UnixMembers
from xce.model.dependency import Condition
from xce.model.errors import NotPermitted, XceError
from xce.model.job import WAITING, Job, Outcome, State, Term
from xce.model.orders import AttemptId, Ended, Order, Report
from xce.model.reasons import Code, Reason, never_notice
from xce.model.selection import JobRef, Selection
from xce.model.spec import JobSpec
from xce.protocol.cluster import HostStatus, LimitUse, QueueStatus, ShareStatus, Truth
from xce.resreq import with_size_unit


class Controller:
    """Implements `Cluster`. What `drain` returns must be in the history before the controller is used again."""

    def __init__(
        self,
        config: Config,
        history: History,
        now: float,
        snapshot: Snapshot | None = None,
        utc_offset: float = 0,
        plugins: Factories | None = None,
    ) -> None:
        snapshot = snapshot or Snapshot(ClusterState(), ())
        config = config.with_unix_members(snapshot.unix_members or config.unix_members)
        self.history, self.standing = history, snapshot.standing
        self._timers = timers = Timers(now)
        self.scheduler = scheduler = Scheduler(config, timers, self.standing, snapshot.past_use, plugins or {})
        scheduler.utc_offset = utc_offset
        self._records = records = JobStore(history)
        self._dependencies = Dependencies(records)
        self._admission = Admission(scheduler, self.standing)
        self._eligibility = Eligibility(records, self._dependencies, scheduler, timers)
        self._lifecycle = Lifecycle(records, self._eligibility, scheduler, timers, self.standing)
        self._commands = JobActions(records, self._dependencies, self._eligibility, self._lifecycle, scheduler, timers)
        self._quarantine = Quarantine()
        self._unreachable: set[str] = set()
        self._changes = Changes()
        self.sweeps = self._lifecycle.sweeps
        self.desk = SweepRequests(scheduler, timers, self.standing, self._lifecycle, lambda: self._changes)
        self._restore(snapshot.jobs)

    def _restore(self, stored: Iterable[Job]) -> None:
        jobs = list(stored)
        self.sweeps.restore([job for job in jobs if job.progress or job.chunk])
        for job in jobs:
            if not job.chunk:
                self._records.add(job)
            if job.spec.deadline is not None:
                self._lifecycle.watch_deadline(job)
        for _, _, job in sorted((job.run.started, job.key, job) for job in jobs if job.run and not job.progress):
            self.scheduler.enter(job, restored=True)
        now, admit = self.now, self._eligibility.admit
        for job in jobs:
            if job.run is None:
                since = _accounted_until(job) if job.waits or job.events else job.submitted
                admit(job, since if since < now else now)
        self.desk.owners.review_all()
        self._lifecycle.settle()

    # For the shell

    @property
    def config(self) -> Config:
        return self.scheduler.config

    @property
    def now(self) -> float:
        return self._timers.now

    @property
    def utc_offset(self) -> float:
        return self.scheduler.utc_offset

    @utc_offset.setter
    def utc_offset(self, seconds: float) -> None:
        self.scheduler.utc_offset = seconds

    @property
    def next_timer(self) -> float | None:
        return self._timers.next

    @property
    def needs_session(self) -> bool:
        return self.scheduler.needs_session or bool(self.sweeps.due)

    @property
    def pending(self) -> int:
        """Waiting jobs and array elements."""
        return self._records.pending

    def advance(self, now: float) -> None:
        self._timers.advance(now)
        self._lifecycle.settle()

    def schedule(self, should_stop: Callable[[], bool] | None = None) -> None:
        """Run one session. `should_stop` is asked after each start; a session that is cut short needs another."""
        if self.sweeps.courses:
            self.sweeps.before_session()
        # What a session makes lives on, so a collection in the middle of one would walk every waiting job in vain.
        collects = gc.isenabled()
        gc.disable()
        try:
            self.scheduler.run_session(self._lifecycle, should_stop)
        finally:
            if collects:
                gc.enable()
        if self.sweeps.due:
            self.sweeps.after_session()
        self._lifecycle.settle()

    def report(self, report: Report) -> None:
        """A report about an earlier attempt, or a repeated one, is ignored."""
        job = self.running(report.attempt)
        if job is None:
            return
        if job.chunk:
            self.sweeps.report(job, report)
            self._lifecycle.settle()
        elif isinstance(report, Ended):
            if len(self.config.hosts) > 1:  # the only host has no better one to leave its jobs to
                self._judge_host(job, report.outcome)
            self._lifecycle.ended(job, report.outcome, report.usage)
            self._lifecycle.settle()
        else:
            job.usage = report.usage
            self.scheduler.update(job)
            self.scheduler.scheduler_state.plugins.tell("usage_reported", job, report.usage)

    def running(self, attempt: AttemptId) -> Job | None:
        """The job, if this attempt is the one under way."""
        job = self._records.holder(attempt.job, attempt.element) or self.sweeps.lease(attempt.job, attempt.element)
        return job if job and job.run and job.attempt == attempt.attempt else None

    def _judge_host(self, job: Job, outcome: Outcome) -> None:
        assert job.run
        host = job.run.allocation.buckets[0].host
        if why := self._quarantine.judge(host, job, outcome):
            self.standing.quarantined_hosts[host] = why
            self._changes.standing = self.standing
            self.scheduler.set_quarantined(host, True)

    def set_unavailable(self, host: str, why: str | None, *, for_long: bool = False) -> None:
        """While there is a reason, the host gets no jobs. Those that it has are left as they are."""
        self.scheduler.set_unavailable(host, why)
        (self._unreachable.add if why and for_long else self._unreachable.discard)(host)

    def report_load(self, host: str, load: Mapping[str, float]) -> None:
        self.scheduler.report_load(host, load)
        self.desk.owners.observe(host, load)
        self._lifecycle.settle()

    def lost(self, job: Job, detail: str) -> None:
        """End a started job that no worker will report on."""
        if job.run and self.running(AttemptId.of(job)) is job:
            self._lifecycle.ended(job, Outcome(self.now, term=Term.LOST, detail=detail), job.usage)
            self._lifecycle.settle()

    def started(self) -> list[Job]:
        """What hosts run, in the order of the starts. Of a sweep, that is its leases."""
        return [running_job.job for running_job in self.scheduler.scheduler_state.running_jobs.by_key.values()]

    def started_jobs(self) -> list[Job]:
        """As listings show them: a sweep once."""
        sweeps = [course.job for course in self.sweeps.courses.values() if course.job.run]
        return [job for job in self.started() if not job.chunk] + sweeps

    def orders_for(self, job: Job) -> list[Order]:
        return orders_for(job)

    def reconfigure(self, config: Config) -> None:
        """A setting that the new file changes overrides what an administrator had ordered."""
        self._reconfigure(config.with_unix_members(config.unix_members | self.config.unix_members))

    def set_unix_members(self, members: UnixMembers) -> None:
        config = self.config.with_unix_members(members)
        if config.unix_members != self.config.unix_members:
            self._reconfigure(config)

    def known_users(self) -> set[str]:
        """Those who have jobs or past use."""
        return {*self._records.pending_by_user, *(use.user for use in self.scheduler.fair_share.everything())}

    def _reconfigure(self, config: Config) -> None:
        before, standing, kept = self.config, self.standing, deepcopy(self.standing)
        for ordered, comments, old, new, setting in (
            (standing.closed_hosts, standing.host_comments, before.hosts, config.hosts, "closed"),
            (standing.open_queues, standing.queue_open_comments, before.queues, config.queues, "open"),
            (standing.active_queues, standing.queue_active_comments, before.queues, config.queues, "active"),
        ):
            for name in list(ordered):
                if getattr(old.get(name), setting, None) != getattr(new.get(name), setting, None):
                    del ordered[name]
                    comments.pop(name, None)
        try:
            self.scheduler.reconfigure(config)
        except XceError:
            for field in kept.__struct_fields__:
                setattr(standing, field, getattr(kept, field))
            raise
        self._changes.standing = standing
        if config.unix_members != before.unix_members:
            self._changes.unix_members = config.unix_members
        self._admission = Admission(self.scheduler, standing)
        self._eligibility.review_timed()
        self.desk.owners.review_all()

    def drain(self) -> tuple[Changes, list[Order]]:
        return self.take_changes(), self.take_orders()

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        changes.jobs, changes.revived = self._records.drain()
        if self.sweeps.has_news:
            self.sweeps.drain(changes)
        changes.past_use = self.scheduler.fair_share.drain()
        changes.transitions, self._lifecycle.transitions = self._lifecycle.transitions, []
        return changes

    def take_orders(self) -> list[Order]:
        """Only a shell that has nothing to make durable may take them ahead of their changes."""
        lifecycle = self._lifecycle
        orders, lifecycle.orders = lifecycle.orders, []
        return orders

    def snapshot(self) -> Snapshot:
        """A copy, from which another controller can go its own way."""
        jobs = [self.with_waits(job) for job in self._records]
        jobs += [copy(held.job) for held in self.sweeps.leases.values()]
        return Snapshot(deepcopy(self.standing), jobs, self.scheduler.fair_share.everything(), self.config.unix_members)

    def forget(self, job_ids: Iterable[int]) -> None:
        """These finished jobs leave the history."""
        forgotten = set(job_ids)
        self._records.forget(forgotten)
        self._dependencies.forget(forgotten)

    def use_history(self, history: History) -> None:
        """For a forked copy, which must not read through its parent's connection."""
        self.history = self._records.history = history

    def with_waits(self, job: Job) -> Job:
        """A copy of a record whose `waits` reach to this moment."""
        result = copy(job)
        if job.state in WAITING and (held := self._records.holder(job.id, job.index)):
            add_waits(result, self._eligibility.waits(held))
        return result

    # Submitting and reading

    def check(self, spec: JobSpec) -> None:
        """Raise what `submit` would, but for the dependency, which may name a job that is yet to come."""
        self._admission.check_size(self._admission.admit(spec, self.now), self._records)

    def submit(self, spec: JobSpec, contents: Mapping[bytes, bytes], key: str | None = None) -> Job:
        changes, now = self._changes, self._timers.now
        if key is not None and (known := changes.submissions.get(key) or self.history.submitted_as(key)):
            earlier = self.find(JobRef(known))
            if earlier and earlier[0].spec.request.user == spec.request.user:
                return earlier[0]
        spec = self._admission.admit(spec, now)
        self._admission.check_size(spec, self._records)
        job = Job(self.standing.next_id, spec, now, spec.array, State.PSUSP if spec.hold else State.PEND)
        if spec.dependency:
            job.condition = self._dependencies.resolve(spec.request.user, spec.dependency, now, spec.array)
        self.standing.next_id += 1
        changes.standing = self.standing
        changes.contents.update(contents)
        if key is not None:
            changes.submissions[key] = job.id
        if spec.sweep:
            self.sweeps.open(job)
        self._records.add(job, is_new=True)
        self._records.touch(job)
        self._lifecycle.announce(job)
        self._eligibility.admit(job)
        self._lifecycle.watch_deadline(job)
        self._lifecycle.settle()
        return job

    def reserve_ids(self, last: int) -> None:
        """Give no job an id up to `last`. Jobs that the journal has forgotten had them."""
        if last >= self.standing.next_id:
            self.standing.next_id = last + 1
            self._changes.standing = self.standing

    def find(self, ref: JobRef) -> list[Job]:
        return self._records.find(ref)

    def unfinished(self, ref: JobRef) -> list[Job]:
        """Whole records, which may stand for more elements than `ref` names. The history is not read."""
        return self._records.unfinished(ref)

    def select(self, selection: Selection) -> Iterator[Job]:
        return self._records.select(selection)

    def newest(self, before: tuple[int, int]) -> Iterator[Job]:
        """The unfinished records with lower keys, highest first. The cluster may move on between two of them."""
        return self._records.newest(before)

    def waiting(self) -> Iterator[tuple[str, str, int]]:
        """The present cause, the queue and the number, of groups of waiting jobs. Likewise."""
        for line in list(self.scheduler.pending.classes.values()):
            yield (
                line.cause,
                line.request.queue,
                sum([entry.job.count for entry in line.entries if not entry.job.chunk]),
            )
        for cause, job in self._eligibility.parked():
            yield cause, job.spec.request.queue, job.count

    def counts(self, job_id: int) -> Mapping[State, int]:
        return self._records.counts(job_id)

    def content(self, digest: bytes) -> bytes:
        found = self._changes.contents.get(digest)
        return self.history.content(digest) if found is None else found

    def reasons(self, job: Job) -> list[Reason]:
        held = self._records.holder(job.id, job.index)
        if held is None or held.run:
            return [Reason(Code.NEW, "it has just left the queue")]
        return self._eligibility.reasons(held, job.index) or (self.sweeps if held.progress else self.scheduler).reasons(
            held
        )

    def place_in_queue(self, job: Job) -> tuple[int, ...]:
        return -self.config.project_priority(job.spec.request), -job.spec.request.priority, place_of(job)

    def is_unreachable(self, job: Job) -> bool:
        if job.run is None or job.outcome or job.progress:  # a sweep's work moves to other hosts
            return False
        return job.run.allocation.buckets[0].host in self._unreachable

    def never(self, job: Job) -> str | None:
        reasons = self.scheduler.never(job.spec.request)
        return never_notice(reasons) if reasons else None

    def doomed(self, job: Job) -> tuple[JobRef, Reason] | None:
        return self._dependencies.doomed(job)

    def requirement(self, job: Job) -> str:
        try:
            text = self.scheduler.scheduler_state.compiler.compile(job.spec.request).text
        except (XceError, PluginError):
            text = " ".join(job.spec.request.requirements)
        return text if self.config.unit_for_limits == "MB" else with_size_unit(text, "MB")

    def resolve(self, by: str, dependency: str) -> Condition:
        return self._dependencies.resolve(by, dependency, self.now)

    def truth(self, condition: Condition) -> Truth:
        return self._dependencies.verdict(condition).truth

    def hosts(self) -> list[HostStatus]:
        return status.hosts(self.scheduler, self.standing)

    def matching_hosts(self, requirement: str, origin: str, order: str = "") -> list[str]:
        if self.config.unit_for_limits != "MB":
            requirement = with_size_unit(requirement, self.config.unit_for_limits)
        return matching_hosts(self.scheduler.scheduler_state, requirement, origin, order)

    def attribute(self, host: str, resource: str) -> float:
        table = self.scheduler.scheduler_state.table
        return float(table.column(resource)[table.ids[host]])

    def queues(self) -> list[QueueStatus]:
        return status.queues(self.scheduler, self.standing, self._records)

    def users(self) -> Mapping[str, Mapping[State, int]]:
        return status.tasks_by(lambda request: request.user, self.scheduler, self._records)

    def shares(self, queue: str | None = None) -> list[ShareStatus]:
        tree = self.scheduler.fair_share.tree(self.scheduler.pending.classes.values(), self.now, queue)
        return [ShareStatus(n.path, n.shares, n.running, n.used, n.standing, n.level) for n in tree]

    def shared(self) -> Mapping[str, tuple[int, int]]:
        return status.shared(self.scheduler)

    def limits(self) -> list[LimitUse]:
        return self.scheduler.scheduler_state.limits.in_use()

    # Changing

    def kill(self, by: str, ref: JobRef, *, as_done: bool = False, reason: str = "", at_once: bool = False) -> None:
        self._commands.kill(by, ref, as_done, reason, at_once)
        self._lifecycle.settle()

    def signal(self, by: str, ref: JobRef, number: int) -> None:
        self._commands.signal(by, ref, number)
        self._lifecycle.settle()

    def stop(self, by: str, ref: JobRef) -> None:
        self._commands.stop(by, ref)
        self._lifecycle.settle()

    def resume(self, by: str, ref: JobRef) -> None:
        self._commands.resume(by, ref)
        self._lifecycle.settle()

    def requeue(self, by: str, ref: JobRef, *, states: frozenset[State], hold: bool = False) -> None:
        self._commands.requeue(by, ref, states, hold, self._admission)
        self._lifecycle.settle()

    def modify(self, by: str, ref: JobRef, change: Callable[[JobSpec], JobSpec]) -> None:
        self._commands.modify(by, ref, change, self._admission)
        self._lifecycle.settle()

    def move(self, by: str, ref: JobRef, *, to_top: bool, position: int = 1) -> None:
        self._commands.move(by, ref, to_top, position)
        self._lifecycle.settle()

    def force(
        self,
        by: str,
        ref: JobRef,
        hosts: Mapping[str, int | None],
        *,
        by_free_slots: bool = False,
        ignore_run_windows: bool = False,
    ) -> None:
        self._check_admin(by)
        self._commands.force(by, ref, hosts, by_free_slots, ignore_run_windows, self._admission)
        self._lifecycle.settle()

    def post(self, by: str, ref: JobRef, index: int, text: str) -> None:
        self._commands.post(by, ref, index, text)
        self._lifecycle.settle()

    def set_host(self, by: str, name: str, *, closed: bool, comment: str = "") -> None:
        self._check_admin(by)
        for host in self.config.known_hosts((name,)):
            self.standing.closed_hosts[host] = closed
            _set_comment(self.standing.host_comments, host, comment)
            self.scheduler.set_closed(host, closed)
            if not closed and host in self.standing.quarantined_hosts:
                del self.standing.quarantined_hosts[host]
                self.scheduler.set_quarantined(host, False)
        self._changes.standing = self.standing

    def set_queue(
        self, by: str, name: str, *, open: bool | None = None, active: bool | None = None, comment: str = ""
    ) -> None:
        self._check_admin(by)
        self.config.known_queue(name)
        if open is not None:
            self.standing.open_queues[name] = open
            _set_comment(self.standing.queue_open_comments, name, comment)
        if active is not None:
            self.standing.active_queues[name] = active
            _set_comment(self.standing.queue_active_comments, name, comment)
        self._changes.standing = self.standing
        self.scheduler.queue_changed(name)

    def _check_admin(self, by: str) -> None:
        if by not in self.config.admins:
            raise NotPermitted()


def _set_comment(comments: dict[str, str], name: str, comment: str) -> None:
    if comment:
        comments[name] = comment
    else:
        comments.pop(name, None)


def _accounted_until(job: Job) -> float:
    """The moment up to which a waiting job's record tells of its waiting."""
    accounted = job.submitted + sum([seconds for _, seconds in job.waits])
    return max(accounted, job.events[-1].time) if job.events else accounted
