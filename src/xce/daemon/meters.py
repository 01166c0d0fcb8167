"""What the daemon counts and times about itself. It all begins at zero with each start."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from xce.model.changes import Changes
from xce.model.job import FINISHED
from xce.model.orders import Launch, Order

_SHORT = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LONG = (0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def facts(self) -> dict[str, object]:
        return {"bounds": self._bounds, "counts": self._counts, "sum": self._sum}


class DaemonMetrics:
    def __init__(self) -> None:
        self.session = Histogram(_SHORT)
        self.journal_lag = Histogram(_SHORT)
        self.dispatch_latency = Histogram(_SHORT)
        self.wait = Histogram(_LONG)
        self.finished: Counter[str] = Counter(dict.fromkeys(sorted(FINISHED), 0))

    def after_commit(self, changes: Changes, orders: list[Order], now: float) -> None:
        """Call when the changes are durable, and the orders about to leave."""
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

    def facts(self) -> dict[str, object]:
        timed = {name: each.facts() for name, each in vars(self).items() if isinstance(each, Histogram)}
        return {**timed, "finished": self.finished}
