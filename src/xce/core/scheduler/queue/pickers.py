"""The order in which a session considers jobs."""

import logging
import math
from collections.abc import Callable, Iterator
from heapq import heappop, heappush, heapreplace
from typing import Any, Protocol

from xce.config.schema import Config
from xce.core.scheduler.queue.request_classes import RequestClass
from xce.model.job import Job
from xce.model.spec import Request

log = logging.getLogger(__name__)

Key = tuple[Any, ...]

_UNKNOWN_LENGTH = 24 * 3600  # what `smallest` takes a job with neither limit nor estimate to last


class Picker(Protocol):
    def key(self, job: Job, now: float) -> Any:
        """Lower keys go first, and equal ones in order of arrival. Only each request class's first job is asked."""


class JobOrder(Protocol):
    """How the session sees a picker."""

    def order(self, lines: list[RequestClass], now: float) -> Iterator[RequestClass]:
        """Offer lines, which come in first-come order. Offer one again, in its new place, if `again` gets set."""

    def describe(self, line: RequestClass, now: float) -> str: ...


def expected_length(request: Request) -> int | None:
    if request.run_estimate is None:
        return request.run_limit
    return request.run_estimate if request.run_limit is None else min(request.run_estimate, request.run_limit)


def merge(ordered: list[RequestClass], key: Callable[[RequestClass], Key]) -> Iterator[RequestClass]:
    """Offer lines that are sorted by `key`, and fit those that go on back in among them. No two keys are equal."""
    returning: list[Key] = []  # a heap of keys, each with its line as one more item: flat tuples compare faster
    for line in ordered:
        if returning:
            yield from _offer_again(returning, key, key(line))
        yield line
        if line.again:
            heappush(returning, (*key(line), line))
    if returning:
        yield from _offer_again(returning, key, None)


def _offer_again(
    returning: list[Key], key: Callable[[RequestClass], Key], before: Key | None
) -> Iterator[RequestClass]:
    while returning and (before is None or returning[0] < before):
        line = returning[0][-1]
        yield line
        if line.again:
            heapreplace(returning, (*key(line), line))
        else:
            heappop(returning)


class FirstCome:
    def order(self, lines: list[RequestClass], now: float) -> Iterator[RequestClass]:
        return merge(lines, RequestClass.current_order)

    def describe(self, line: RequestClass, now: float) -> str:
        moved = ", moved by btop or bbot" if line.job.rank else ""
        return f"project priority {-line.precedence[0]}, job priority {line.request.priority}{moved}"


class Smallest:
    def __init__(self, config: Config) -> None:
        self._age = config.starvation_age

    def starves_at(self, line: RequestClass) -> float:
        """The first moment at which the job at the line's cursor has waited long enough to go first."""
        return math.nextafter(line.entries[line.cursor][4] + self._age, math.inf)

    def area(self, line: RequestClass, now: float) -> int:
        if now >= self.starves_at(line):
            return 0
        length = expected_length(line.request)
        return (line.demand.min_tasks if line.demand else 1) * (_UNKNOWN_LENGTH if length is None else length)

    def order(self, lines: list[RequestClass], now: float) -> Iterator[RequestClass]:
        by_area = sorted(lines, key=lambda line: self.area(line, now))
        return merge(by_area, lambda line: (self.area(line, now), line.current_order()))

    def describe(self, line: RequestClass, now: float) -> str:
        area = self.area(line, now)
        return f"tasks x time is {area / 3600:,.2f} slot-hours" if area else "it has waited long enough to go first"


class ByKey:
    """Runs a plugin's picker. A job for which it fails goes last, and the other jobs keep their order."""

    def __init__(self, picker: Picker) -> None:
        self._picker = picker

    def _key(self, line: RequestClass, now: float) -> Key:
        try:
            return (0, _Comparable(self._picker.key(line.job, now)), line.current_order())
        except Exception:
            log.exception("picker %s failed on job %s", type(self._picker).__name__, line.job.label)
            return (1, 0, line.current_order())

    def order(self, lines: list[RequestClass], now: float) -> Iterator[RequestClass]:
        return merge(sorted(lines, key=lambda line: self._key(line, now)), lambda line: self._key(line, now))

    def describe(self, line: RequestClass, now: float) -> str:
        failed, key, _ = self._key(line, now)
        return "the picker failed on it, so it goes last" if failed else f"key {key.value!r}"


class _Comparable:
    """Keys that cannot be compared count as equal."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __lt__(self, other: "_Comparable") -> bool:
        try:
            return bool(self.value < other.value)
        except Exception:
            return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Comparable) and not self < other and not other < self
