"""The core's clock and timers. The server or the simulator sets the time; the core never reads a real clock."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Timers:
    """The current time, and actions to run at later times.

    A timer cannot be cancelled: its action checks whether it still applies.
    """

    def __init__(self, now: float) -> None:
        self.now = now
        self.next: float | None = None  # when the first timer is due
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()

    def at(self, time: float, action: Callable[[], None]) -> None:
        heappush(self._heap, (time, next(self._numbers), action))
        self.next = self._heap[0][0]

    def advance(self, now: float) -> None:
        """Set the time, and run the actions that are due, earliest first."""
        self.now = now
        while self.next is not None and self.next <= now:
            action = heappop(self._heap)[2]
            self.next = self._heap[0][0] if self._heap else None
            action()
