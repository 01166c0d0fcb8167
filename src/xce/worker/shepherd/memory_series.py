"""Records a job's memory use over time in bounded space, for the dashboard's chart."""

from xce.model.job import MemorySeries

MAX_INTERVALS = 120
SHORTEST = 5.0  # seconds; a shorter job gets no series


class MemoryRecorder:
    """Keeps the highest sample of each interval. When the intervals run out, neighbours merge, so no peak is lost."""

    def __init__(self) -> None:
        self._interval = 1
        self._peaks: list[int] = []
        self._seconds = 0.0

    def add(self, seconds: float, memory: int) -> None:
        """Add a sample that was taken `seconds` after the start. It also stands for intervals that had none."""
        while seconds >= MAX_INTERVALS * self._interval:
            self._peaks = [max(self._peaks[first : first + 2]) for first in range(0, len(self._peaks), 2)]
            self._interval *= 2
        self._peaks += [memory] * (int(seconds / self._interval) + 1 - len(self._peaks))
        self._peaks[-1] = max(self._peaks[-1], memory)
        self._seconds = seconds

    def series(self) -> MemorySeries | None:
        if self._seconds < SHORTEST:
            return None
        return MemorySeries.of(self._interval, self._seconds, self._peaks)
