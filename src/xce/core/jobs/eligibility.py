"""Decides which waiting jobs are eligible for scheduling. The others are blocked until what they wait for happens."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import partial
from heapq import nsmallest
from itertools import islice
from typing import NamedTuple

from xce.core.dependencies.tracker import Dependencies
from xce.core.dependencies.watches import AnyWatch, ElementWatch, Watch
from xce.core.job_groups.limits import GroupLimits
from xce.core.jobs.store import JobStore, Key
from xce.core.jobs.waits import add_waits
from xce.core.right_sizing.waiting import WaitingReservations
from xce.core.scheduler.queue.request_classes import Waits, place_of
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.indices import Indices
from xce.model.job import Job, State
from xce.model.reasons import Code, Reason
from xce.model.requeue import MAX_PRE_EXEC_TRIES
from xce.model.selection import JobRef
from xce.model.spec import Request
from xce.protocol.cluster import Truth
from xce.util.text import duration

UNRECORDED = "unrecorded"  # the cause of a wait whose real cause was lost in a restart
_TIMED = (Code.BEGIN_TIME, Code.SCHEDULING_DELAY, Code.PRE_EXEC_FAILED, Code.REQUEUED)
_PSUSP = State.PSUSP  # looking a member up in its enum is slow
_COMPARED = 64  # of the records that wait at an array's limit, the longest waiting compete for each free place
_RESIZED_AT_ONCE = 500  # before each session
_MAX_RUNS = 32  # in the indices of a record that waits element by element: it is written anew for each release


class BlockedJob(NamedTuple):
    """Why a record is not eligible, and since when."""

    cause: Code
    since: float
    watch: AnyWatch | None = None  # of its dependency


class Eligibility:
    """Hands eligible jobs to the scheduler, and keeps those blocked by a hold, dependency, time or array limit."""

    def __init__(
        self,
        store: JobStore,
        dependencies: Dependencies,
        scheduler: Scheduler,
        timers: Timers,
        group_limits: GroupLimits,
    ) -> None:
        self.group_limits = group_limits
        self.reservations = WaitingReservations(scheduler)
        self._store, self._dependencies, self._scheduler, self._timers = store, dependencies, scheduler, timers
        self._blocked: dict[Key, BlockedJob] = {}
        self._limited: dict[int, OrderedDict[Key, Job]] = {}  # by array
        self._changed_arrays: set[int] = set()  # of `_limited`
        self.needs_review = False  # whether a record that blocked jobs wait on has changed since the last review
        self.postponed: OrderedDict[Key, Job] = OrderedDict()  # still blocked, though their dependencies are decided
        self.orphans: list[Job] = []  # to be ended; they are neither blocked nor queued
        self.changed_sweeps: set[int] = set()  # ids of sweeps that `SweepManager` must review

    def admit(self, job: Job, since: float | None = None) -> None:
        """Queue or block a waiting record. `since` is given for one that was waiting before a restart."""
        if job.spec.request.mem_reservation:  # it comes from a stored or copied record
            self.reservations.release(job)
        now, spec = self._timers.now, job.spec
        if job.state is _PSUSP:
            self._block(job, Code.HELD, since)
        elif job.condition is not None:
            self._admit_dependent(job, since)
        elif (wait := self._timed_wait(job, now)) is not None:
            self._block(job, wait[0], since)
            is_retry = job.retry_at == wait[1]  # then it is one element, of an array that may have very many
            self._timers.at(wait[1], partial(self._wake, job.id, job.indices if is_retry else None))
        elif spec.array_limit and self.is_at_limit(job):
            self._block(job, Code.ARRAY_LIMIT, since)
            self._limited.setdefault(job.id, OrderedDict())[job.key] = job
        elif spec.sweep:  # its chunk requests are queued in its place
            self._block(job, Code.SLOTS, since)
            self.changed_sweeps.add(job.id)
        elif since is None:
            if self.reservations.is_on:
                job.spec = self.reservations.track(job)
            (self.group_limits if spec.job_group else self._scheduler).enqueue(job, now)
        else:
            if wait := self._timed_wait(job, since):  # it has ended since the record was written
                add_waits(job, {wait[0]: wait[1] - since})
                self.admit(job, wait[1])
            else:
                if self.reservations.is_on:
                    job.spec = self.reservations.track(job)
                self.queue_of(job).enqueue(job, since, UNRECORDED)

    def queue_of(self, job: Job) -> Scheduler | GroupLimits:
        """Where a job or a sweep's chunk request waits while it is eligible."""
        return self.group_limits if job.spec.job_group else self._scheduler

    def withdraw(self, job: Job) -> None:
        """Remove a record from the queue or the blocked jobs, and add the wait to its `waits`."""
        key = job.key
        blocked = self._blocked.pop(key, None)
        if blocked is None:
            add_waits(job, self.queue_of(job).dequeue(job))
            if self.reservations.tracked:
                self.reservations.release(job)
            return
        add_waits(job, {blocked.cause: self._timers.now - blocked.since})
        if job.spec.sweep:
            self.changed_sweeps.add(job.id)
        if blocked.watch:
            self._dependencies.remove_waiting(blocked.watch, key)
            self.postponed.pop(key, None)
        if blocked.cause is Code.ARRAY_LIMIT:
            del self._limited[job.id][key]
            if not self._limited[job.id]:
                del self._limited[job.id]

    def withdraw_elements(self, job: Job, ref: JobRef) -> Job:
        """Withdraw the elements of a waiting record that `ref` names, and return their record. The others wait on."""
        self.withdraw(job)
        if job.indices is None or ref.indices is None:
            return job
        chosen, rest = job.indices.split(ref.indices)
        if not rest:
            return job
        part = self._store.split(job, chosen, rest)
        self.admit(job)
        return part

    def waits(self, job: Job) -> Waits:
        """The wait that is under way, which is not yet in the record."""
        blocked = self._blocked.get(job.key)
        return {blocked.cause: self._timers.now - blocked.since} if blocked else self.queue_of(job).waits(job)

    def blocked(self) -> Iterator[tuple[Code, Job]]:
        for key in list(self._blocked):
            if (blocked := self._blocked.get(key)) and (job := self._store.holder(*key)):
                yield blocked.cause, job

    def is_sweep_eligible(self, sweep: Job) -> bool:
        return sweep.key in self._blocked and self._blocked[sweep.key].cause is Code.SLOTS

    def is_at_limit(self, job: Job) -> bool:
        return job.spec.array_limit is not None and 0 < job.spec.array_limit <= self._store.running(job.id)

    def reasons(self, job: Job, index: int) -> list[Reason]:
        """Why an element of this record is not eligible. Empty if it is."""
        reasons = []
        if job.state is State.PSUSP:
            reasons.append(Reason(Code.HELD, "it is held until bresume releases it"))
        if job.condition is not None:
            reasons += self._dependencies.reasons(self._dependencies.for_element(job, index))
        if wait := self._timed_wait(job, self._timers.now):
            why = _describe_timed_wait(job, wait[0])
            reasons.append(Reason(wait[0], f"{why} in {duration(wait[1] - self._timers.now)}"))
        if self.is_at_limit(job):
            reasons.append(Reason(Code.ARRAY_LIMIT, f"its array may run {job.spec.array_limit:,} at once, and does"))
        elif job.key in self._limited.get(job.id, ()):
            text = f"its array may run {job.spec.array_limit:,} at once, and other elements are next"
            reasons.append(Reason(Code.ARRAY_LIMIT, text))
        return reasons

    def why_orphaned(self, job: Job) -> str:
        """Why the record's dependency can never be met, in a sentence that holds for all of its elements."""
        condition = self._dependencies.for_element(job, job.index)
        reasons = self._dependencies.reasons(condition) if job.count == 1 or condition == job.condition else []
        text = reasons[0].text if reasons else "its dependency can never be met"
        return f"{text[0].upper()}{text[1:]}."

    def state_changed(self, job: Job) -> None:
        """Call when a record's state has changed."""
        if self._dependencies.state_changed(job):
            self.needs_review = True
        if job.id in self._limited:
            self._changed_arrays.add(job.id)
            self.needs_review = True

    def review(self, limit: float) -> int:
        """Re-evaluate the blocked jobs that the changes since the last review affect. Returns how many dependants.

        Dependants beyond `limit` are postponed, except arrays that wait element by element, whose records split.
        """
        self.needs_review = False
        decided = self._dependencies.take_decided()
        for number, (job, indices) in enumerate(decided):
            if number >= limit and isinstance(self._blocked[job.key].watch, Watch):
                self.postponed[job.key] = job
                continue
            self.withdraw(job)
            self._admit_dependent(job, None, Indices.of(indices) if indices else None)
        arrays, self._changed_arrays = self._changed_arrays, set()
        for job_id in sorted(arrays & self._limited.keys()):
            waiting = self._limited[job_id]
            free = (next(iter(waiting.values())).spec.array_limit or 0) - self._store.running(job_id)
            for job in _next_in_turn(waiting.values(), free) if free > 0 else ():
                self.withdraw(job)
                self._store.touch(job)  # a branch's delay (`@1`) counts from now, also after a restart
                self.admit(job)
        return len(decided)

    def review_postponed(self) -> None:
        """Re-evaluate the dependant that was postponed first."""
        job = next(iter(self.postponed.values()))
        self.withdraw(job)
        self._admit_dependent(job, None)

    def review_scheduling_delays(self) -> None:
        """Re-evaluate the jobs that wait for a queue's scheduling delay, after a reconfiguration."""
        for job_id in {key[0] for key, blocked in self._blocked.items() if blocked.cause is Code.SCHEDULING_DELAY}:
            self._wake(job_id)

    def review_reservations(self) -> None:
        """Give a batch of the eligible jobs whose predictions have changed their new memory reservations."""
        for key in list(islice(self.reservations.outdated, _RESIZED_AT_ONCE)):
            del self.reservations.outdated[key]
            job = self._store.holder(*key)
            if job is None or job.run or job.key in self._blocked:
                continue
            if (spec := self.reservations.track(job)) is not job.spec:
                self.queue_of(job).change_spec(job, spec)

    def reconfigure_reservations(self) -> None:
        reservations = self.reservations
        reservations.is_on = self._scheduler.config.lowers_reservations
        if reservations.is_on or reservations.tracked:
            reservations.outdated = {job.key: None for job in self._store if not job.run}

    def _block(self, job: Job, cause: Code, since: float | None, watch: AnyWatch | None = None) -> None:
        self._blocked[job.key] = BlockedJob(cause, self._timers.now if since is None else since, watch)
        if watch:
            self._dependencies.add_waiting(watch, job)

    def _timed_wait(self, job: Job, now: float) -> tuple[Code, float] | None:
        begin = job.spec.begin
        if begin is not None and begin > now:
            return Code.BEGIN_TIME, begin
        if job.retry_at is not None and job.retry_at > now:
            return Code.PRE_EXEC_FAILED if job.pre_exec_failures else Code.REQUEUED, job.retry_at
        queue = self._scheduler.config.queues.get(job.spec.request.queue)
        if queue and queue.scheduling_delay and job.submitted + queue.scheduling_delay > now:
            return Code.SCHEDULING_DELAY, job.submitted + queue.scheduling_delay
        return None

    def _wake(self, job_id: int, indices: Indices | None = None) -> None:
        for job in self._store.unfinished(JobRef(job_id, indices)):
            blocked = self._blocked.get(job.key)
            if blocked and blocked.cause in _TIMED:
                self.withdraw(job)
                self.admit(job)

    def _admit_dependent(self, job: Job, since: float | None, changed: Indices | None = None) -> None:
        """`changed` has the only elements that can have been decided, if that is known."""
        watch = self._dependencies.watch(job)
        if not isinstance(watch, Watch):
            if not self._release_elements(job, watch, changed):
                self._block_elements(job, watch, since)
                return
        elif watch.node.verdict.holds:
            self._release(job)
        elif watch.node.verdict.final and job.spec.end_if_orphaned:
            self.orphans.append(job)
            return  # `why_orphaned` will use the watch
        else:
            self._block(job, Code.DEPENDENCY, since, watch)
        self._dependencies.close_if_idle(watch)

    def _block_elements(self, job: Job, watch: ElementWatch, since: float | None) -> None:
        assert job.indices
        runs, parts = job.indices.runs, [job]
        if len(runs) > _MAX_RUNS and since is None:
            half = len(runs) // 2
            parts.append(self._store.split(job, Indices(runs[:half]), Indices(runs[half:])))
        for part in parts:
            self._block(part, Code.DEPENDENCY, since, watch)

    def _release(self, job: Job) -> None:
        job.condition = None
        self._store.touch(job)
        self.admit(job)

    def _release_elements(self, job: Job, watch: ElementWatch, changed: Indices | None) -> bool:
        """Split off the elements whose own conditions are decided. Returns whether that was all of them."""
        for truth in (Truth.MET, Truth.NEVER) if job.spec.end_if_orphaned else (Truth.MET,):
            assert job.indices
            decided = watch.having(truth, changed or job.indices)
            chosen, rest = job.indices.split(decided) if decided else (None, None)
            if chosen:
                part = self._store.split(job, chosen, rest) if rest else job
                self._release(part) if truth is Truth.MET else self.orphans.append(part)
                if not rest:
                    return True
        return False


def _describe_timed_wait(job: Job, cause: Code) -> str:
    """The start of a reason, to be followed by "in DURATION"."""
    if cause is Code.PRE_EXEC_FAILED:
        return f"its pre-execution command failed; try {job.pre_exec_failures + 1} of {MAX_PRE_EXEC_TRIES} is"
    if cause is Code.REQUEUED:
        return f"it has been requeued {job.retries:,} times; its next run is"
    return "its begin time is" if cause is Code.BEGIN_TIME else "its queue's scheduling delay ends"


def _next_in_turn(jobs: Iterable[Job], free: int) -> list[Job]:
    """The next records of each request class, since the elements of one may not fit where another's do."""
    classes: dict[Request, list[Job]] = {}
    for job in islice(jobs, free + _COMPARED):
        classes.setdefault(job.spec.request, []).append(job)
    return [job for alike in classes.values() for job in nsmallest(free, alike, key=place_of)]
