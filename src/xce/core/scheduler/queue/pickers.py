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

    def order(self, classes: list[RequestClass], now: float) -> Iterator[RequestClass]:
        """Offer lines, which come in first-come order. Offer one again, in its new place, if `again` gets set."""

    def describe(self, request_class: RequestClass, now: float) -> str: ...


def expected_length(request: Request) -> int | None:
    if request.run_estimate is None:
        return request.run_limit
    return request.run_estimate if request.run_limit is None else min(request.run_estimate, request.run_limit)


def merge(ordered: list[RequestClass], key: Callable[[RequestClass], Key]) -> Iterator[RequestClass]:
    """Offer lines that are sorted by `key`, and fit those that go on back in among them. No two keys are equal."""
    returning: list[Key] = []  # a heap of keys, each with its line as one more item: flat tuples compare faster
    for request_class in ordered:
        if returning:
            yield from _offer_again(returning, key, key(request_class))
        yield request_class
        if request_class.again:
            heappush(returning, (*key(request_class), request_class))
    if returning:
        yield from _offer_again(returning, key, None)


def _offer_again(
    returning: list[Key], key: Callable[[RequestClass], Key], before: Key | None
) -> Iterator[RequestClass]:
    while returning and (before is None or returning[0] < before):
        request_class = returning[0][-1]
        yield request_class
        if request_class.again:
            heapreplace(returning, (*key(request_class), request_class))
        else:
            heappop(returning)


class FirstCome:
    def order(self, classes: list[RequestClass], now: float) -> Iterator[RequestClass]:
        return merge(classes, RequestClass.current_order)

    def describe(self, request_class: RequestClass, now: float) -> str:
        moved = ", moved by btop or bbot" if request_class.job.rank else ""
        return f"project priority {-request_class.precedence[0]}, job priority {request_class.request.priority}{moved}"


class Smallest:
    def __init__(self, config: Config) -> None:
        self._age = config.starvation_age

    def starves_at(self, request_class: RequestClass) -> float:
        """The first moment at which the job at the line's cursor has waited long enough to go first."""
        return math.nextafter(request_class.entries[request_class.cursor].since + self._age, math.inf)

    def area(self, request_class: RequestClass, now: float) -> int:
        if now >= self.starves_at(request_class):
            return 0
        length = expected_length(request_class.request)
        return (request_class.compiled.min_tasks if request_class.compiled else 1) * (
            _UNKNOWN_LENGTH if length is None else length
        )

    def order(self, classes: list[RequestClass], now: float) -> Iterator[RequestClass]:
        by_area = sorted(classes, key=lambda request_class: self.area(request_class, now))
        return merge(by_area, lambda request_class: (self.area(request_class, now), request_class.current_order()))

    def describe(self, request_class: RequestClass, now: float) -> str:
        area = self.area(request_class, now)
        return f"tasks x time is {area / 3600:,.2f} slot-hours" if area else "it has waited long enough to go first"


class ByKey:
    """Runs a plugin's picker. A job for which it fails goes last, and the other jobs keep their order."""

    def __init__(self, picker: Picker) -> None:
        self._picker = picker

    def _key(self, request_class: RequestClass, now: float) -> Key:
        try:
            return (0, _Comparable(self._picker.key(request_class.job, now)), request_class.current_order())
        except Exception:
            log.exception("picker %s failed on job %s", type(self._picker).__name__, request_class.job.label)
            return (1, 0, request_class.current_order())

    def order(self, classes: list[RequestClass], now: float) -> Iterator[RequestClass]:
        return merge(
            sorted(classes, key=lambda request_class: self._key(request_class, now)),
            lambda request_class: self._key(request_class, now),
        )

    def describe(self, request_class: RequestClass, now: float) -> str:
        failed, key, _ = self._key(request_class, now)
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
