"""Enforces the limits of job groups, in front of the scheduler's queue.

An eligible job passes a `Gate` for each limited group that it is in, innermost first, and only then reaches the
scheduler. A gate lets through about as many jobs as its group has room for, so a session's work depends neither on the
number of groups nor on the number of jobs behind them. The gates decide only what is worth considering: a limit holds
because the dispatcher checks `full_groups` before each start.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import attrgetter

from xce.config.schema import Config
from xce.core.job_groups.gate import Candidate, Gate, Order
from xce.core.job_groups.tree import Group, GroupTree
from xce.core.jobs.store import Key
from xce.core.jobs.waits import add_waits
from xce.core.scheduler.queue.pending import throttled
from xce.core.scheduler.queue.request_classes import RequestClass, Waits, place_of
from xce.core.scheduler.scheduler import Scheduler
from xce.core.scheduler.session import Dispatcher
from xce.core.timers import Timers
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.model.spec import JobSpec
from xce.util.text import counted

BATCH = 64  # the most free places that a gate fills at a time
USUAL_SPARE, MAX_SPARE = 16, 1024  # for `Gate.spare`

_ORDER = attrgetter("order")


class GroupLimits:
    """Queues the eligible jobs that have a group. Its queue methods work as the scheduler's do."""

    def __init__(self, tree: GroupTree, scheduler: Scheduler, timers: Timers) -> None:
        self.tree, self._scheduler, self._timers = tree, scheduler, timers
        self.gates = {group: Gate(group) for group in tree.groups.values() if group.record.limit is not None}
        self._needs_refill = False  # a gate's batch has started, so the session must not go on to later jobs
        self._candidates: dict[Key, Candidate] = {}
        self.changed_gates: dict[Gate, None] = {}
        self._crowded: dict[Gate, None] = {}  # they have room, and more requests than they let through
        self.to_requeue: OrderedDict[Key, Job] = OrderedDict()  # a limit above them was added or removed
        self._least_spare = _least_spare(scheduler.config)
        tree.on_limit_change = self._limit_changed
        for gate in self.gates.values():
            gate.update_time_full(timers.now)

    # The queue

    def enqueue(self, job: Job, since: float, cause: str = Code.NEW) -> None:
        gates: tuple[Gate, ...] = ()
        if group := self.tree.find(job.spec.job_group):
            group.eligible[job.key] = job
            gates = tuple([self.gates[each] for each in group.lineage if each in self.gates]) if self.gates else ()
        if gates:
            add_waits(job, {cause: self._timers.now - since})
            self._candidates[job.key] = candidate = Candidate(job, self._order(job), gates)
            self._arrive(candidate)
        else:
            self._scheduler.enqueue(job, since, cause)

    def dequeue(self, job: Job) -> Waits:
        candidate = self._candidates.get(job.key)
        waits = self._leave(candidate) if candidate else self._scheduler.dequeue(job)
        self._forget(job)
        return waits

    def change_spec(self, job: Job, spec: JobSpec) -> None:
        if job.key in self._candidates:
            add_waits(job, self.dequeue(job))
            job.spec = spec
            self.enqueue(job, self._timers.now)
        else:
            self._scheduler.change_spec(job, spec)

    def waits(self, job: Job) -> Waits:
        candidate, now = self._candidates.get(job.key), self._timers.now
        if candidate is None or candidate.level == len(candidate.gates):
            return self._scheduler.waits(job)
        pairs = zip(candidate.gates, candidate.full_before, strict=True)
        full = max([gate.time_full(now) - before for gate, before in pairs])
        return {Code.JOB_GROUP_LIMIT: full, Code.ORDER: now - candidate.since - full}

    def reasons(self, job: Job) -> list[Reason]:
        if full := self.full_groups(job):
            return [Reason(Code.JOB_GROUP_LIMIT, _describe_full(group), subject=group.path) for group in full]
        candidate = self._candidates.get(job.key)
        if candidate is None or candidate.level == len(candidate.gates) or self.needs_review:
            return self._scheduler.reasons(job)
        if alike := candidate.gates[-1].passed.get(job.spec.request):
            return self._scheduler.reasons(next(iter(alike)).job)
        path = candidate.gates[candidate.level].group.path
        return [Reason(Code.ORDER, f"other jobs are next for the free places of job group {path}")]

    def _order(self, job: Job) -> Order:
        config, request = self._scheduler.config, job.spec.request
        priority = config.queues[request.queue].priority if request.queue in config.queues else 0
        return -priority, -config.project_priority(request), -request.priority, place_of(job), *job.key

    def _forget(self, job: Job) -> None:
        if group := self.tree.find(job.spec.job_group):
            group.eligible.pop(job.key, None)
        self.to_requeue.pop(job.key, None)
        if candidate := self._candidates.pop(job.key, None):
            self._set_level(candidate, 0)

    # Moving between gates

    def _move(self, candidate: Candidate, level: int) -> None:
        add_waits(candidate.job, self._leave(candidate))
        self._set_level(candidate, level)
        self._arrive(candidate)

    def _leave(self, candidate: Candidate) -> Waits:
        if candidate.level == len(candidate.gates):
            return self._scheduler.dequeue(candidate.job)
        candidate.gates[candidate.level].remove_waiting(candidate)
        return self.waits(candidate.job)

    def _set_level(self, candidate: Candidate, level: int) -> None:
        for gate in candidate.gates[level : candidate.level]:
            gate.remove_passed(candidate)
            self.changed_gates[gate] = None
        for gate in candidate.gates[candidate.level : level]:
            gate.add_passed(candidate)
        candidate.level = level

    def _arrive(self, candidate: Candidate) -> None:
        now = self._timers.now
        if candidate.level == len(candidate.gates):
            self._scheduler.enqueue(candidate.job, now)
            return
        gate = candidate.gates[candidate.level]
        candidate.since, candidate.full_before = now, tuple([each.time_full(now) for each in candidate.gates])
        gate.add_waiting(candidate)
        if not gate.group.is_full:
            self.changed_gates[gate] = None

    # Events

    def count_started(self, job: Job, change: int) -> None:
        """Follow the start or the end of a job or chunk that has a group."""
        if change > 0:
            self._forget(job)
        for group in self.tree.count_started(job, change):
            if gate := self.gates.get(group):
                gate.update_time_full(self._timers.now)
                gate.starts += change > 0
                self.changed_gates[gate] = None
                self._needs_refill |= gate.starts >= BATCH and bool(gate.waiting)

    def _limit_changed(self, group: Group) -> None:
        had_limit, has_limit = group in self.gates, group.record.limit is not None
        gate = self.gates.setdefault(group, Gate(group)) if has_limit else self.gates.pop(group)
        gate.update_time_full(self._timers.now)
        self.changed_gates[gate] = None
        self._crowded.pop(gate, None)
        if had_limit != has_limit:
            for each in group.subtree():
                self.to_requeue.update(each.eligible)

    def reconfigured(self, before: Config) -> None:
        """Sort the jobs at the gates again if a queue's or a project's priority may have changed."""
        self._least_spare = _least_spare(self._scheduler.config)
        if self._candidates and _priorities(before) != _priorities(self._scheduler.config):
            self.to_requeue.update({key: candidate.job for key, candidate in self._candidates.items()})

    def set_aside(self, job: Job) -> None:
        """Queue a job afresh, so that it waits at the first of its gates."""
        add_waits(job, self.dequeue(job))
        self.enqueue(job, self._timers.now)

    # Sessions

    @property
    def needs_review(self) -> bool:
        return bool(self.changed_gates or self.to_requeue)

    def run_session(self, dispatcher: Dispatcher, should_stop: Callable[[], bool] | None) -> None:
        """Review the gates and run a session. It begins again whenever a gate's batch has started."""
        is_stopped = False

        def should_stop_or_refill() -> bool:
            nonlocal is_stopped
            is_stopped = should_stop is not None and should_stop()
            return is_stopped or self._needs_refill

        while not is_stopped and self._review_all(should_stop):
            self._scheduler.run_session(dispatcher, should_stop_or_refill)
            if not self._needs_refill:
                if not self._scheduler.needs_session:
                    self._widen()
                return

    def _review_all(self, should_stop: Callable[[], bool] | None) -> bool:
        """Let through the jobs that have room, and take back those that have none. Returns False if stopped early."""
        stop, self._needs_refill = throttled(should_stop), False
        while self.needs_review:
            if self.to_requeue:
                self.set_aside(next(iter(self.to_requeue.values())))
                moved = 1
            else:
                gate = self.changed_gates.popitem()[0]
                moved = 1 + self._review(gate) if self.gates.get(gate.group) is gate else 1
                self.changed_gates.pop(gate, None)
            if any(stop() for _ in range(moved)):
                return not self.needs_review
        return True

    def _review(self, gate: Gate) -> int:
        """Returns the number of jobs that it has moved."""
        moves = 0
        for candidate, passes in self._decisions(gate):
            self._move(candidate, candidate.gates.index(gate) + passes)
            moves += 1
        return moves

    def _decisions(self, gate: Gate) -> Iterator[tuple[Candidate, bool]]:
        """Each job that passes the gate, or is taken back. The caller moves it before it asks for the next."""
        places, gate.starts = min((gate.group.record.limit or 0) - gate.group.started, BATCH), 0
        self._crowded.pop(gate, None)
        if places <= 0:
            gate.spare //= 2
            yield from [(candidate, False) for alike in gate.passed.values() for candidate in alike]
            return
        firsts: list[Candidate] = []  # of each request that has passed, in order
        while first := gate.first_of_another_request():
            if len(gate.passed) >= places + max(gate.spare, self._least_spare):
                firsts = firsts or sorted((min(alike, key=_ORDER) for alike in gate.passed.values()), key=_ORDER)
                if firsts[-1].order < first.order:
                    self._crowded[gate] = None
                    break
                yield from [(candidate, False) for candidate in gate.passed[firsts.pop().job.spec.request]]
            yield first, True
        for request, alike in list(gate.passed.items()):
            while first := gate.first_waiting(request):
                last = max(alike, key=_ORDER) if len(alike) >= places else None
                if last and last.order < first.order:
                    break
                yield first, True
                if last:
                    yield last, False

    def _widen(self) -> None:
        """Let more requests compete where a session has left room in a group: many more if slots are free too."""
        most = MAX_SPARE if self._scheduler.scheduler_state.ledgers.live.free_slots else USUAL_SPARE
        for gate in [gate for gate in self._crowded if gate.spare < most and gate not in self.changed_gates]:
            gate.spare = min(max(4 * gate.spare, 4), most)
            self.changed_gates[gate] = None

    # Questions

    def full_groups(self, job: Job) -> list[Group]:
        """The job's groups that have reached their limits, innermost first."""
        group = self.tree.find(job.spec.job_group) if self.gates else None
        return [each for each in group.lineage if each.is_full] if group else []

    def check_room(self, moves: list[tuple[Job, str]]) -> None:
        """Raise unless these started jobs can all move to these groups."""
        arriving: dict[Group, int] = {}
        for job, label in moves:
            before = self.tree.find(job.spec.job_group)
            for group in self.tree.existing_lineage(label):
                if not (before and group in before.lineage):
                    arriving[group] = arriving.get(group, 0) + 1
        for group, count in arriving.items():
            if (limit := group.record.limit) is not None and group.started + count > limit:
                raise XceError(f"There is no room for the job in job group {group.path}, which may run {limit:,}")

    def waiting_classes(self) -> list[RequestClass]:
        """The jobs that wait at a gate, by gate and request."""
        return [alike for gate in self.gates.values() for alike in gate.waiting.values()]

    def jobs_ahead(self, job: Job, group: Group) -> int:
        """How many eligible jobs and elements of this group come before the job."""
        order, others = self._order(job), (other for each in group.subtree() for other in each.eligible.values())
        return sum(other.count for other in others if self._order(other) < order)


def _least_spare(config: Config) -> int:
    """A gate's order is that of `fcfs`. Any other picker needs several jobs to choose from."""
    pickers = {(queue.picker or config.picker).removeprefix("builtin_") for queue in config.queues.values()}
    return 0 if pickers == {"fcfs"} else USUAL_SPARE


def _priorities(config: Config) -> object:
    return {name: queue.priority for name, queue in config.queues.items()}, config.projects


def _describe_full(group: Group) -> str:
    limit = group.record.limit
    if not limit:
        return f"job group {group.path} has a limit of 0 jobs"
    started = "does" if group.started == limit else f"has {group.started:,}"
    return f"job group {group.path} may run {counted(limit, 'job')} at once, and {started}"
