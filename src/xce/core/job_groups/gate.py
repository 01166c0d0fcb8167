"""The state of one job group's limit: the jobs that wait at it, and the few that it has let through."""

from __future__ import annotations

from dataclasses import dataclass
from heapq import heapify, heappop, heappush

from xce.core.job_groups.tree import Group
from xce.core.jobs.store import Key
from xce.core.scheduler.queue.request_classes import RequestClass
from xce.model.job import Job
from xce.model.reasons import Code
from xce.model.spec import Request

Order = tuple[int, ...]  # lower goes first; it ends with the job's key


@dataclass(slots=True, eq=False)
class Candidate:
    """An eligible job under one or more limits."""

    job: Job
    order: Order
    gates: tuple[Gate, ...]  # innermost first
    level: int = 0  # how many of them it has passed. After the last, it is in the scheduler's queue
    since: float = 0.0  # when it came to the gate that it waits at
    full_before: tuple[float, ...] = ()  # each gate's `time_full` then


class Gate:
    """The jobs at one limit, by request."""

    __slots__ = (
        "_full_since",
        "_heads",
        "_time_full",
        "group",
        "passed",
        "spare",
        "starts",
        "waiting",
        "waiting_by_key",
    )

    def __init__(self, group: Group) -> None:
        self.group = group
        self.waiting: dict[Request, RequestClass] = {}
        self.waiting_by_key: dict[Key, Candidate] = {}
        self.passed: dict[Request, dict[Candidate, None]] = {}  # and not started yet
        self.spare = 0  # different requests that compete for its free places, beyond one for each place
        self.starts = 0  # since its last review
        self._heads: list[Order] = []  # a heap with each request's first waiting job, and some that no longer are
        self._full_since: float | None = None
        self._time_full = 0.0

    def time_full(self, now: float) -> float:
        """For how many seconds in all the group has been at its limit."""
        return self._time_full + (0 if self._full_since is None else now - self._full_since)

    def update_time_full(self, now: float) -> None:
        self._time_full, self._full_since = self.time_full(now), now if self.group.is_full else None

    def add_waiting(self, candidate: Candidate) -> None:
        job, request = candidate.job, candidate.job.spec.request
        if (alike := self.waiting.get(request)) is None:
            alike = self.waiting[request] = RequestClass(request, candidate.since, Code.JOB_GROUP_LIMIT)
        alike.add(job, candidate.since)
        self.waiting_by_key[job.key] = candidate
        if alike.entries[0].job is job:
            self._note_head(request)

    def remove_waiting(self, candidate: Candidate) -> None:
        job, request = candidate.job, candidate.job.spec.request
        alike = self.waiting[request]
        at = alike.find(job)
        assert at is not None
        del alike.entries[at], self.waiting_by_key[job.key]
        if not alike.entries:
            del self.waiting[request]
        elif not at:
            self._note_head(request)

    def add_passed(self, candidate: Candidate) -> None:
        self.passed.setdefault(candidate.job.spec.request, {})[candidate] = None

    def remove_passed(self, candidate: Candidate) -> None:
        request = candidate.job.spec.request
        del self.passed[request][candidate]
        if not self.passed[request]:
            del self.passed[request]
            self._note_head(request)

    def first_waiting(self, request: Request) -> Candidate | None:
        alike = self.waiting.get(request)
        return self.waiting_by_key[alike.entries[0].job.key] if alike else None

    def first_of_another_request(self) -> Candidate | None:
        """The first waiting job of the requests of which none has passed."""
        while self._heads:
            order = self._heads[0]
            candidate = self.waiting_by_key.get((order[-2], order[-1]))
            if candidate and candidate.order == order and candidate.job.spec.request not in self.passed:
                return candidate
            heappop(self._heads)
        return None

    def _note_head(self, request: Request) -> None:
        if request not in self.passed and (first := self.first_waiting(request)):
            heappush(self._heads, first.order)
            if len(self._heads) > 2 * len(self.waiting) + 64:
                self._heads = [self.waiting_by_key[alike.entries[0].job.key].order for alike in self.waiting.values()]
                heapify(self._heads)
