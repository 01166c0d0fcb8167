"""Keeps the reservations of eligible jobs in step with their predictions.

`Request.mem_reservation` is set only while a job is eligible, so jobs with equal predictions share a request class.
It is worked out again after a restart.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from msgspec.structs import replace

from xce.core.jobs.store import Key
from xce.core.prediction.memory import LEAST_SIMILAR, MIN_JOBS, Peaks
from xce.core.prediction.similarity import keys_of
from xce.core.right_sizing.advice import asked_memory, closest_peaks, may_lower
from xce.core.scheduler.scheduler import Scheduler
from xce.model.job import Job
from xce.model.prediction import Similarity
from xce.model.spec import JobSpec, Request

_FRONT = 1000  # of a group's jobs get a lower reservation at once, and the others as they move up
_GroupKey = tuple[str, int]  # the user, and the predictor's key for a group of similar jobs


@dataclass(slots=True)
class _Members:
    """The eligible jobs of one group and one queue."""

    state: tuple[int, int, bool] | None = None  # their request, its reservation, and whether the group predicts
    jobs: dict[Key, Job] = field(default_factory=dict)  # longest waiting first
    until_review: int = 0  # jobs that may leave before the front is reviewed again; 0: no need


class WaitingReservations:
    """Gives eligible jobs their reservations, and finds those whose predictions have changed."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._groups: dict[_GroupKey, dict[str, _Members]] = {}
        self.is_on = scheduler.config.lowers_reservations
        self.tracked: dict[Key, tuple[str, list[_GroupKey]]] = {}  # each job's queue and groups
        self.outdated: dict[Key, None] = {}

    def track(self, job: Job) -> JobSpec:
        """Follow an eligible job's prediction from now on, and return the spec with which it should wait."""
        spec, scheduler = job.spec, self._scheduler
        if not may_lower(scheduler, job):
            self._forget(job.key)
            return _reserving(spec, None)
        if job.key not in self.tracked:
            queue, keys = self.tracked[job.key] = spec.request.queue, [key for _, key in _groups_of(job)]
            for key in keys:
                queues = self._groups.setdefault(key, {})
                (queues.get(queue) or queues.setdefault(queue, _Members())).jobs[job.key] = job
        if (peaks := closest_peaks(scheduler, job)) and (asked := asked_memory(scheduler, spec.request)):
            better = peaks.reservation(asked.least)
            return _reserving(spec, better if better < asked.least else None)
        return _reserving(spec, None)

    def release(self, job: Job) -> None:
        """Give a record that has left the queue its own request back."""
        self._forget(job.key)
        job.spec = _reserving(job.spec, None)

    def started(self, job: Job) -> None:
        """Record in a job's run that its reservation was lowered."""
        assert job.run
        allocation = job.run.allocation
        asked = asked_memory(self._scheduler, job.spec.request) if job.spec.request.mem_reservation else None
        if asked and allocation.memory < (total := asked.total(allocation)):
            job.run = replace(job.run, asked_mem=total, predicted_mem=allocation.memory)
        self.release(job)

    def history_changed(self, job: Job) -> None:
        """Mark as outdated the eligible jobs whose reservations change with what the predictor learned from `job`."""
        waiting = [(level, queues) for level, key in _groups_of(job) if (queues := self._groups.get(key))]
        similar = dict(self._scheduler.predictor.similar(job)) if waiting else {}
        for level, queues in waiting:
            peaks = similar[level].peaks if level in similar else Peaks()
            for members in queues.values():
                if asked := asked_memory(self._scheduler, next(iter(members.jobs.values())).spec.request):
                    state = (asked.least, peaks.reservation(asked.least), peaks.jobs >= MIN_JOBS)
                    if state != members.state:
                        members.state = state
                        self._review_front(members)
                        for key, member in members.jobs.items():
                            if 0 < (member.spec.request.mem_reservation or 0) < state[1]:
                                self.outdated[key] = None

    def _review_front(self, members: _Members) -> None:
        self.outdated.update(dict.fromkeys(islice(members.jobs, _FRONT)))
        members.until_review = _FRONT // 2 if len(members.jobs) > _FRONT else 0

    def _forget(self, job_key: Key) -> None:
        self.outdated.pop(job_key, None)
        queue, keys = self.tracked.pop(job_key, ("", []))
        for key in keys:
            queues = self._groups[key]
            members = queues[queue]
            del members.jobs[job_key]
            if members.until_review:
                members.until_review -= 1
                if not members.until_review:
                    self._review_front(members)
            if not members.jobs:
                del queues[queue]
                if not queues:
                    del self._groups[key]


def _groups_of(job: Job) -> Iterator[tuple[Similarity, _GroupKey]]:
    return ((level, (job.spec.request.user, key)) for level, key in keys_of(job) if level <= LEAST_SIMILAR)


def _reserving(spec: JobSpec, reservation: int | None) -> JobSpec:
    if spec.request.mem_reservation == reservation:
        return spec
    return replace(spec, request=_shared_request(spec.request, reservation))


@lru_cache(maxsize=4096)
def _shared_request(request: Request, reservation: int | None) -> Request:
    return replace(request, mem_reservation=reservation)
