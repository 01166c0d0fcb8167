"""The daemon's own metrics, for `/metrics` and `badmin perfmon view`. All begin at zero with each start."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from xce.commands.effects import Rate
from xce.model.changes import Changes
from xce.model.job import FINISHED
from xce.model.orders import Launch, Order

_SHORT = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LONG = (0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)


class Histogram:
    """Counts durations in buckets with these upper bounds, as Prometheus does."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def as_json(self) -> dict[str, object]:
        return {"bounds": self._bounds, "counts": self._counts, "sum": self._sum}


class DaemonMetrics:
    """Latencies of sessions, commits and dispatch, and counts of finished jobs."""

    def __init__(self) -> None:
        self.session = Histogram(_SHORT)
        self.journal_lag = Histogram(_SHORT)
        self.dispatch_latency = Histogram(_SHORT)
        self.wait = Histogram(_LONG)
        self.finished: Counter[str] = Counter(dict.fromkeys(sorted(FINISHED), 0))

    def after_commit(self, changes: Changes, orders: list[Order], now: float) -> None:
        """Record a commit. Call it when the changes are durable, just before the orders are sent."""
        if changes.level:
            self.journal_lag.observe(max(0.0, now - changes.level.time))
        for order in orders:
            if isinstance(order, Launch) and (run := order.job.run):
                self.dispatch_latency.observe(max(0.0, now - run.started))
                if order.attempt.attempt == 1:
                    self.wait.observe(run.started - order.job.submitted)
        for transition in changes.transitions:
            if transition.state in FINISHED:
                self.finished[transition.state] += len(transition.indices) if transition.indices else 1

    def as_json(self) -> dict[str, object]:
        timed = {name: each.as_json() for name, each in vars(self).items() if isinstance(each, Histogram)}
        return {**timed, "finished": self.finished}


PERIOD = 60  # seconds

# LSF's names, which monitoring tools look for.
_REQUESTS, _SUBMITTED = "Processed requests: mbatchd", "Jobs submitted"
_DISPATCHED, _COMPLETED = "Jobs dispatched", "Jobs completed"
_BY_COMMAND = {
    "bjobs": "Job information queries",
    "bhosts": "Host information queries",
    "bqueues": "Queue information queries",
    "bsub": "Job submission requests",
}


class PeriodCounter:
    """Counts events, and keeps the last, highest, lowest and mean count of the periods that have ended."""

    def __init__(self) -> None:
        self._period = self._count = self._total = 0
        self._last = self._max = self._min = 0

    def add(self, period: int, count: int) -> None:
        """Count events in `period`, which is the number of whole periods so far and never falls."""
        if period > self._period:
            self._max = max(self._max, self._count)
            self._min = min(self._min, self._count) if self._period else self._count
            self._last = self._count
            if period > self._period + 1:  # a period without events lies between
                self._last = self._min = 0
            self._period, self._count = period, 0
        self._count += count
        self._total += count

    def rate(self, period: int) -> Rate:
        """Return the statistics. Until the first period has ended, they are its count so far."""
        self.add(period, 0)
        if not period:
            return Rate(*[self._count] * 5)
        return Rate(self._last, self._max, self._min, (self._total - self._count) // period, self._total)


class PerformanceMonitor:
    """Counts requests and jobs per minute, for `badmin perfmon view`. Each `now` is from a monotonic clock."""

    def __init__(self, now: float, next_job_id: int) -> None:
        self._started = now
        self._next_job_id = next_job_id
        names = (_REQUESTS, *_BY_COMMAND.values(), _SUBMITTED, _DISPATCHED, _COMPLETED)
        self._counters = {name: PeriodCounter() for name in names}

    def count_command(self, command: str, now: float) -> None:
        for name in filter(None, (_REQUESTS, _BY_COMMAND.get(command))):
            self._counters[name].add(self._period(now), 1)

    def count_commit(self, changes: Changes, orders: list[Order], now: float) -> None:
        submitted = completed = 0
        for transition in changes.transitions:
            count = len(transition.indices) if transition.indices else 1
            if transition.id >= self._next_job_id:
                self._next_job_id = transition.id + 1
                submitted += count
            if transition.state in FINISHED:
                completed += count
        period = self._period(now)
        self._counters[_SUBMITTED].add(period, submitted)
        self._counters[_DISPATCHED].add(period, sum(isinstance(order, Launch) for order in orders))
        self._counters[_COMPLETED].add(period, completed)

    def rates(self, now: float) -> dict[str, Rate]:
        return {name: counter.rate(self._period(now)) for name, counter in self._counters.items()}

    def _period(self, now: float) -> int:
        return int((now - self._started) // PERIOD)
