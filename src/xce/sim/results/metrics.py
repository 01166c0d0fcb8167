"""Computes wait, slowdown and utilisation statistics, in memory that does not grow with the number of jobs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import ceil, inf, log10
from typing import Any

from xce.model.job import Term
from xce.sim.memory import MemoryTotals
from xce.sim.replay import Result

SHORTEST = 10  # seconds: bounded slowdown counts a shorter job as this long
PERCENTILES = (50, 90, 95, 99)
LIMITS = frozenset({Term.RUNLIMIT, Term.MEMLIMIT, Term.DEADLINE})

_EXAMPLES = 10
_MAX_REASONS = 200


def size_class(tasks: int) -> int:
    """The classes are 1, 2-4, 5-16, 17-64 and so on."""
    return ((tasks - 1).bit_length() + 1) // 2


def size_name(size: int) -> str:
    return f"{4 ** (size - 1) + 1}-{4**size}" if size else "1"


def plain(seconds: float) -> float:
    """Round seconds for output, to an int if they are whole."""
    rounded = round(seconds, 3)
    return int(rounded) if rounded == int(rounded) else rounded


class WaitStats:
    """Wait, slowdown and slot time totals for a group of jobs that ran."""

    __slots__ = ("jobs", "longest", "slowdown", "wait", "waits", "work")

    def __init__(self, parts: Iterable["WaitStats"] = ()) -> None:
        self.jobs = 0
        self.wait = self.slowdown = self.work = self.longest = 0.0
        self.waits: dict[float, int] = {}  # how many jobs had each wait above 0, cut to three significant digits
        for part in parts:
            self.jobs += part.jobs
            self.wait += part.wait
            self.slowdown += part.slowdown
            self.work += part.work
            self.longest = max(self.longest, part.longest)
            for wait, count in part.waits.items():
                self.waits[wait] = self.waits.get(wait, 0) + count

    def percentiles(self) -> dict[str, float]:
        found: dict[str, float] = {}
        waits = iter(sorted(self.waits.items()))
        wait, seen = 0.0, self.jobs - sum(self.waits.values())
        for percent in PERCENTILES:
            while seen < ceil(self.jobs * percent / 100):
                wait, count = next(waits)
                seen += count
            found[f"p{percent}_wait"] = plain(wait)
        return found

    def facts(self, capacity: float) -> dict[str, Any]:
        """`capacity` is the slot-seconds that the cluster offered."""
        jobs = self.jobs or 1
        return {
            "jobs": self.jobs,
            "mean_wait": round(self.wait / jobs, 2),
            "mean_bsld": round(self.slowdown / jobs, 3),
            **self.percentiles(),
            "max_wait": plain(self.longest),
            "utilisation": round(self.work / capacity, 4) if capacity else 0.0,
        }


class ReasonCounts:
    """Counts jobs by reason, and keeps the first few job ids for each."""

    def __init__(self) -> None:
        self.total = 0
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, job: str) -> None:
        if reason not in self._counts and len(self._counts) >= _MAX_REASONS:
            reason = "other reasons"
        self.total += 1
        self._counts[reason] += 1
        if len(self._examples[reason]) < _EXAMPLES:
            self._examples[reason].append(job)

    def facts(self) -> list[dict[str, Any]]:
        return [{"reason": why, "jobs": n, "examples": self._examples[why]} for why, n in self._counts.most_common()]


class Metrics:
    """The statistics of a whole replay: overall, and by user, queue and job size."""

    def __init__(self) -> None:
        self._stats: dict[tuple[str, str, int], WaitStats] = defaultdict(WaitStats)  # by user, queue and class of size
        self.causes: dict[str, float] = defaultdict(float)
        self.never_ran = ReasonCounts()
        self.killed = 0  # at a limit
        self.memory = MemoryTotals()
        self.first_submit, self.last_end = inf, -inf

    def add(self, result: Result) -> None:
        if not result.ending:
            self.never_ran.add(result.why_not, result.id)
            return
        wait, run = result.wait, result.run
        slowdown = (wait + run) / (run if run > SHORTEST else SHORTEST)
        if slowdown < 1:
            slowdown = 1
        stats = self._stats[result.user, result.queue, size_class(result.tasks)]
        stats.jobs += 1
        stats.slowdown += slowdown
        stats.work += run * result.tasks
        if wait > 0:
            step = 10 ** int(log10(wait) - 2) if wait >= 1000 else 1
            cut = wait // step * step if wait >= 100 else float(f"{wait:.3g}")
            stats.wait += wait
            stats.waits[cut] = stats.waits.get(cut, 0) + 1
            if wait > stats.longest:
                stats.longest = wait
            for cause, seconds in result.causes:
                self.causes[cause] += seconds
        if result.submit < self.first_submit:
            self.first_submit = result.submit
        if result.end > self.last_end:
            self.last_end = result.end
        if result.ending in LIMITS:
            self.killed += 1
        if result.memory:
            self.memory.add(result.memory, run)

    @property
    def makespan(self) -> float:
        return max(0.0, self.last_end - self.first_submit)

    def overall(self) -> WaitStats:
        return WaitStats(self._stats.values())

    def _summed_by(self, place: int) -> dict[Any, WaitStats]:
        groups: dict[Any, list[WaitStats]] = defaultdict(list)
        for key, stats in self._stats.items():
            groups[key[place]].append(stats)
        return {name: WaitStats(parts) for name, parts in groups.items()}

    def facts(self, slots: int, elastic_slot_seconds: float = 0) -> dict[str, Any]:
        capacity = slots * self.makespan + elastic_slot_seconds
        users, queues, sizes = map(self._summed_by, range(3))

        def heaviest_first(groups: dict[str, WaitStats]) -> dict[str, Any]:
            ranked = sorted(groups.items(), key=lambda item: (-item[1].work, item[0]))
            return {name or "default": stats.facts(capacity) for name, stats in ranked}

        return {
            **self.overall().facts(capacity),
            "makespan": plain(self.makespan),
            "killed_at_limit": self.killed,
            "memory": self.memory.facts(),
            "never_ran": self.never_ran.facts(),
            "wait_causes": {cause: plain(s) for cause, s in sorted(self.causes.items(), key=lambda item: -item[1])},
            "by_size": {size_name(size): stats.facts(capacity) for size, stats in sorted(sizes.items())},
            "by_queue": heaviest_first(queues),
            "by_user": heaviest_first(users),
        }
