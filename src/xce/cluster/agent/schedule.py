"""When a node sends its periodic messages."""

import random
import time

_OFFSETS = 100


class Schedule:
    """Recurs every `interval` seconds, at a random one of a few offsets on the wall clock.

    Thousands of nodes that connect together thus spread out. Those with the same offset send together, if their clocks
    agree, and the leader reads their messages in one go.
    """

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self._offset = random.randrange(_OFFSETS) * interval / _OFFSETS

    def delay(self) -> float:
        """Return the seconds until the next time, skipping one that is only a moment away."""
        least = self.interval / 10
        return least + (self._offset - time.time() - least) % self.interval
