"""The core's only clock, which its shell sets, and what is to happen when."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Timers:
    """A timer cannot be cancelled: its action checks whether it still applies."""

    def __init__(self, now: float) -> None:
        self.now = now
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()

    @property
    def next(self) -> float | None:
        return self._heap[0][0] if self._heap else None

    def at(self, time: float, action: Callable[[], None]) -> None:
        heappush(self._heap, (time, next(self._numbers), action))

    def advance(self, now: float) -> None:
        self.now, heap = now, self._heap
        while heap and heap[0][0] <= now:
            heappop(heap)[2]()
