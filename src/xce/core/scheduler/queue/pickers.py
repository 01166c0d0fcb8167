"""Pickers: the order in which a session considers the jobs of one tier. See also `fairshare` and `predicted`."""

import logging
import math
from collections.abc import Callable, Generator
from heapq import heappop, heappush, heapreplace
from typing import Any, Protocol

from xce.config.schema import Config
from xce.core.scheduler.queue.request_classes import RequestClass
from xce.core.scheduler.request.compiled import expected_length
from xce.model.job import Job

log = logging.getLogger(__name__)

Key = tuple[Any, ...]

# A tier's jobs in order, each as its class and its index there. It begins with every class's first job. For each job,
# the caller sends back the index of that class's next job, which then comes in its turn, or None for no more of them.
JobSequence = Generator[tuple[RequestClass, int], int | None, None]

UNKNOWN_LENGTH = 24 * 3600  # the run time that is assumed for a job with neither limit nor estimate


class Picker(Protocol):
    """A plugin that orders pending jobs."""

    def key(self, job: Job, now: float) -> Any:
        """Lower keys go first, and equal ones in order of arrival. Only each request class's first job is asked."""


class JobOrder(Protocol):
    """A picker, built-in or plugin, as a session uses it."""

    def order(self, classes: list[RequestClass], now: float) -> JobSequence:
        """The jobs of these classes, which are given in first-come order."""

    def describe(self, request_class: RequestClass, index: int, now: float) -> str:
        """What decides a job's place in the order, for `xce why` and the trace."""


class KeyedOrder(JobOrder, Protocol):
    """A built-in picker that sorts jobs by a key, so that an index can keep them in its order."""

    def key(self, request_class: RequestClass, index: int, now: float) -> Key:
        """A job's sort key. No two are equal."""

    def key_changes_at(self, request_class: RequestClass, now: float) -> float:
        """When waiting next changes the key of a class's first job. Infinite if it never will."""


def next_job(jobs: JobSequence, reply: int | None) -> tuple[RequestClass, int] | None:
    """Send the reply to a sequence's last job, and return its next one. None at its end."""
    try:
        return jobs.send(reply)
    except StopIteration:
        return None


def merge(ordered: list[RequestClass], key: Callable[[RequestClass, int], Key]) -> JobSequence:
    """Merge the jobs of classes that are sorted by their first job's `key`. No two keys may be equal."""
    later: list[Key] = []  # a heap of keys, each followed by its class and index: flat tuples compare faster
    for request_class in ordered:
        if later:
            yield from _later_jobs(later, key, key(request_class, 0))
        if (index := (yield request_class, 0)) is not None:
            heappush(later, (*key(request_class, index), request_class, index))
    if later:
        yield from _later_jobs(later, key, None)


def _later_jobs(later: list[Key], key: Callable[[RequestClass, int], Key], before: Key | None) -> JobSequence:
    while later and (before is None or later[0] < before):
        request_class, index = later[0][-2:]
        if (next_index := (yield request_class, index)) is None:
            heappop(later)
        else:
            heapreplace(later, (*key(request_class, next_index), request_class, next_index))


class FirstCome:
    """The `fcfs` picker: by project priority, then job priority, then order of submission."""

    def key(self, request_class: RequestClass, index: int, now: float) -> Key:
        return request_class.order_at(index)

    def key_changes_at(self, request_class: RequestClass, now: float) -> float:
        return math.inf

    def order(self, classes: list[RequestClass], now: float) -> JobSequence:
        return merge(classes, RequestClass.order_at)

    def describe(self, request_class: RequestClass, index: int, now: float) -> str:
        moved = ", moved by btop or bbot" if request_class.entries[index].job.rank else ""
        return f"project priority {-request_class.precedence[0]}, job priority {request_class.request.priority}{moved}"


class Smallest:
    """The `smallest` picker: the least tasks x run time first. A job older than `starvation_age` goes before all."""

    def __init__(self, config: Config) -> None:
        self._age = config.starvation_age

    def starves_at(self, request_class: RequestClass, index: int) -> float:
        """The first moment at which a job has waited long enough to go first."""
        return math.nextafter(request_class.entries[index].since + self._age, math.inf)

    def area(self, request_class: RequestClass, index: int, now: float) -> int:
        """A job's tasks x run time in slot-seconds, or 0 once it has waited long enough to go first."""
        if now >= self.starves_at(request_class, index):
            return 0
        tasks = request_class.compiled.min_tasks if request_class.compiled else 1
        length = expected_length(request_class.request)
        return tasks * (UNKNOWN_LENGTH if length is None else length)

    def key(self, request_class: RequestClass, index: int, now: float) -> Key:
        return (self.area(request_class, index, now), *request_class.order_at(index))

    def key_changes_at(self, request_class: RequestClass, now: float) -> float:
        return self.starves_at(request_class, 0) if self.area(request_class, 0, now) else math.inf

    def order(self, classes: list[RequestClass], now: float) -> JobSequence:
        by_area = sorted(classes, key=lambda each: self.area(each, 0, now))
        return merge(by_area, lambda each, index: self.key(each, index, now))

    def describe(self, request_class: RequestClass, index: int, now: float) -> str:
        area = self.area(request_class, index, now)
        return f"tasks x time is {area / 3600:,.2f} slot-hours" if area else "it has waited long enough to go first"


class ByKey:
    """Runs a plugin's picker. A job for which it fails goes last, and the other jobs keep their order."""

    def __init__(self, picker: Picker) -> None:
        self._picker = picker

    def _key(self, request_class: RequestClass, index: int, now: float) -> Key:
        job = request_class.entries[index].job
        try:
            return (0, _Comparable(self._picker.key(job, now)), request_class.order_at(index))
        except Exception:
            log.exception("picker %s failed on job %s", type(self._picker).__name__, job.label)
            return (1, 0, request_class.order_at(index))

    def order(self, classes: list[RequestClass], now: float) -> JobSequence:
        by_key = sorted(classes, key=lambda each: self._key(each, 0, now))
        return merge(by_key, lambda each, index: self._key(each, index, now))

    def describe(self, request_class: RequestClass, index: int, now: float) -> str:
        failed, key, _ = self._key(request_class, index, now)
        return "the picker failed on it, so it goes last" if failed else f"key {key.value!r}"


class _Comparable:
    """Wraps a plugin's key, so that keys that cannot be compared count as equal."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __lt__(self, other: "_Comparable") -> bool:
        try:
            return bool(self.value < other.value)
        except Exception:
            return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Comparable) and not self < other and not other < self
