"""Request classes and priority tiers.

Jobs with equal requests form one class. If its first job cannot start, neither can the others, so a session's work
grows with the number of classes and not of jobs.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from xce.core.scheduler.queue.bounds import Needs, Profile
from xce.core.scheduler.request.compiled import CompiledRequest
from xce.model.blocks import decode_job, records_in
from xce.model.job import Job
from xce.model.reasons import Reason
from xce.model.spec import Request, SpecInterner

# Room between the positions of two consecutive ids, for the jobs that btop and bbot move.
PLACES_PER_ID = 2**20

FROM_TEMPLATE = -2  # as `compiled_in`: a class's `compiled` is its template's, with another amount of memory

Waits = dict[str, float]  # seconds, by cause of waiting
# Where jobs are ordered by their predictions, those of one class are also in one group of similar jobs.
ClassKey = Request | tuple[Request, int]


def place_of(job: Job) -> int:
    """A job's position in first-come order: by its id, unless btop or bbot has moved it."""
    return job.rank or job.id * PLACES_PER_ID


class WaitClock(Struct, frozen=True, gc=False):
    """How long a class has waited on each cause. Its jobs share these values, so a change of cause is cheap."""

    cause: str
    since: float
    before: Waits

    def at(self, time: float) -> Waits:
        waits = self.before.copy()
        waits[self.cause] = waits.get(self.cause, 0.0) + time - self.since
        return waits


class QueuedJob(Struct, frozen=True, gc=False):
    """A job in its request class. The garbage collector does not track these, of which there may be a million."""

    position: int
    job_id: int
    last_index: int  # 0 unless it is part of an array
    job: Job
    since: float  # when it joined the class
    clock: WaitClock  # the class's, at that time

    @property
    def count(self) -> int:
        return self.job.count if self.last_index else 1


class PackedJob(Struct, eq=False, gc=False):
    """As `QueuedJob`, for a job whose record is kept in a compressed block until it is needed.

    It is no array, and has not been moved. `JobStore` has the same object, so both get the same record.
    """

    job_id: int
    request: Request
    content: Job | bytes  # the record, or its block
    place: int  # in the block
    since: float
    clock: WaitClock

    last_index: ClassVar[int] = 0
    count: ClassVar[int] = 1

    @property
    def position(self) -> int:
        return self.job_id * PLACES_PER_ID

    @property
    def job(self) -> Job:
        """The record, which stays unpacked from now on."""
        if isinstance(self.content, bytes):
            self.content = self.peek()
            _share(self.content.spec)
        return self.content

    def peek(self) -> Job:
        """The record if it is unpacked, or else a copy of it."""
        if not isinstance(self.content, bytes):
            return self.content
        job = decode_job(records_in(self.content)[self.place])
        force_setattr(job.spec, "request", self.request)
        return job


_share = SpecInterner().share

PendingJob = QueuedJob | PackedJob

# A pending job's sort key within its class.
job_order: Callable[[PendingJob], tuple[int, int, int]] = attrgetter("position", "job_id", "last_index")


class RequestClass:
    """The pending jobs that have one request, in first-come order."""

    __slots__ = (
        "bounds",
        "cause",
        "clock",
        "compiled",
        "compiled_in",
        "entries",
        "first_key",
        "first_key_until",
        "generation",
        "ineligible_reason",
        "key",
        "order",
        "precedence",
        "predicted",
        "request",
        "tier",
    )

    def __init__(self, request: Request, now: float, cause: str, key: ClassKey | None = None) -> None:
        self.request, self.key = request, key or request
        self.predicted: int | None = None  # its jobs' run time, if its key includes their group of similar jobs
        self.first_key: tuple[float, ...] = ()  # the `predicted` picker's key for its first job
        self.first_key_until = -math.inf  # the time from which that is out of date
        self.entries: deque[PendingJob] = deque()
        self.cause = cause
        self.clock = WaitClock(cause, now, {})
        self.compiled: CompiledRequest | None = None  # up to date only after `PendingQueue.refresh`
        self.bounds: tuple[Profile | None, Needs] | None = None  # worked out when it is first indexed
        self.generation = -1  # the last rebuild of the queue that reached it
        self.compiled_in = -1  # the version of the hosts' states for which it was compiled
        self.ineligible_reason: Reason | None = None  # why sessions leave it out
        self.tier: PriorityTier | None = None
        self.precedence: tuple[int, int] = (0, 0)  # from its project's and its own priority; lower goes first
        self.order: tuple[int, ...] = ()  # its first job's sort key, by which its tier is sorted

    def order_at(self, index: int) -> tuple[int, ...]:
        """The first-come sort key of one of its jobs."""
        return self.precedence + job_order(self.entries[index]) if index else self.order

    def set_wait_reason(self, cause: str, now: float) -> None:
        """Count the time that its jobs wait from now on under this cause."""
        clock = self.clock
        self.cause, self.clock = cause, WaitClock(cause, now, clock.at(now) if now > clock.since else clock.before)

    def add(self, job: Job, since: float) -> None:
        entries = self.entries
        job_id, last = job.key
        entry = QueuedJob(place_of(job), job_id, last, job, since, self.clock)
        if not entries or entries[-1].position < entry.position or job_order(entries[-1]) < job_order(entry):
            entries.append(entry)
        else:
            entries.insert(bisect_left(entries, job_order(entry), key=job_order), entry)

    def add_packed(self, packed: list[PackedJob]) -> None:
        """Add jobs that are in first-come order, and all come after the class's first."""
        for entry in packed:
            entry.clock = self.clock
        is_in_order = job_order(self.entries[-1]) < job_order(packed[0])
        self.entries.extend(packed)
        if not is_in_order:
            self.entries = deque(sorted(self.entries, key=job_order))

    def make_last_packable(self, job: Job) -> PackedJob | None:
        """Give a job a `PackedJob` for its entry, if it is the last of several. Its record stays unpacked."""
        last = self.entries[-1]
        if len(self.entries) == 1 or last.job_id != job.id:
            return None
        packed = self.entries[-1] = PackedJob(job.id, job.spec.request, job, 0, last.since, last.clock)
        return packed

    def backdate(self, job: Job, since: float, waits: Waits) -> None:
        """Have a job that has just joined count as eligible from `since`, with these waits up to now."""
        at = self.find(job)
        assert at is not None
        before = self.clock.at(self.entries[at].since)
        for cause, seconds in waits.items():
            before[cause] = before.get(cause, 0.0) - seconds
        self.entries[at] = replace(self.entries[at], since=since, clock=WaitClock(self.cause, since, before))

    def find(self, job: Job) -> int | None:
        """The job's index in `entries`, or None if it is not there."""
        entries = self.entries
        if entries and entries[0].job is job:
            return 0
        at = bisect_left(entries, (place_of(job), *job.key), key=job_order)
        return at if at < len(entries) and entries[at].job is job else None

    def waits(self, entry: PendingJob, now: float) -> Waits:
        """How long a job has waited in this class, by cause."""
        since, then = entry.since, entry.clock
        if then is self.clock:
            return {self.cause: now - since} if now > since else {}
        spent = self.clock.at(now)
        if since != then.since or then.before:
            for cause, seconds in then.at(since).items():
                spent[cause] = spent.get(cause, 0.0) - seconds
        return {cause: seconds for cause, seconds in spent.items() if seconds > 0}


class PlaceholderClass(RequestClass):
    """A class without jobs, which a picker orders in place of one class or of several."""

    __slots__ = ("running",)

    def __init__(self, request_class: RequestClass, order: tuple[int, ...] | None = None) -> None:
        super().__init__(request_class.request, 0.0, request_class.cause)
        self.order = request_class.order if order is None else order
        self.running = 0  # the slots that its classes have started in this session


_ORDER = attrgetter("order")


class PriorityTier:
    """The request classes of the queues that share a priority and a picker, in one advance reservation or in none."""

    __slots__ = ("_classes", "_last", "_tracked_down_to", "advance_reservation", "changed", "picker", "priority")

    def __init__(self, priority: int, picker: str, advance_reservation: str = "") -> None:
        self.priority, self.picker, self.advance_reservation = priority, picker, advance_reservation
        self._classes: dict[RequestClass, None] = {}
        self._last: tuple[int, ...] | None = ()  # the greatest sort key; None once the classes are out of order
        self.changed: dict[RequestClass, None] | None = None  # the classes to re-index, if the tier has an index
        self._tracked_down_to = 0

    @property
    def size(self) -> int:
        return len(self._classes)

    def track_changes(self, down_to: int) -> None:
        """Record every class in `changed`, and each later change, while there are more classes than `down_to`."""
        self.changed, self._tracked_down_to = self._classes.copy(), down_to

    def discard(self, request_class: RequestClass) -> None:
        del self._classes[request_class]
        if self.changed is not None:
            self.changed[request_class] = None
            if len(self._classes) <= self._tracked_down_to:
                self.changed = None

    def classes(self) -> list[RequestClass]:
        """Its classes in first-come order. They are sorted only on demand, since a session may move each many times."""
        if self._last is None:
            self._classes = dict.fromkeys(sorted(self._classes, key=_ORDER))
            self._last = next(reversed(self._classes)).order if self._classes else ()
        return [*self._classes]

    def refile(self, request_class: RequestClass) -> None:
        """Update a class's place after its first job may have changed. An empty class is removed."""
        if not request_class.entries:
            self.discard(request_class)
            return
        if self.changed is not None:
            self.changed[request_class] = None
        request_class.first_key_until = -math.inf
        request_class.order = order = request_class.precedence + job_order(request_class.entries[0])
        if self._last is not None:
            self._last = None if order < self._last or request_class in self._classes else order
        self._classes[request_class] = None
