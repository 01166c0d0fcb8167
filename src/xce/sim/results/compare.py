"""One workload under two configurations: who gains, who loses, and which jobs no longer get through."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from xce.model.job import Term
from xce.sim.replay import Result, Setup
from xce.sim.results.metrics import LIMITS, ReasonCounts, size_class, size_name
from xce.sim.study import Progress, run_replay
from xce.sim.workload import Workload
from xce.util.text import counted

NOTICEABLE = 1.0  # seconds by which a wait must differ to count as changed


@dataclass
class _Shift:
    """Of the jobs that ran both times."""

    jobs: int = 0
    sooner: int = 0
    later: int = 0
    wait_before: float = 0
    wait_after: float = 0

    def add(self, before: float, after: float) -> None:
        self.jobs += 1
        self.sooner += before - after >= NOTICEABLE
        self.later += after - before >= NOTICEABLE
        self.wait_before += before
        self.wait_after += after

    def facts(self) -> dict[str, Any]:
        return {
            "jobs": self.jobs,
            "sooner": self.sooner,
            "later": self.later,
            "mean_wait_before": round(self.wait_before / (self.jobs or 1), 2),
            "mean_wait_after": round(self.wait_after / (self.jobs or 1), 2),
        }


def compare(
    workload: Workload, old: Setup, new: Setup, tolerance: float | None = None, progress: Progress | None = None
) -> dict[str, Any]:
    """`ok` is false if a job no longer gets through, or the mean wait grows by more than `tolerance` percent."""
    tell = progress or (lambda _: None)
    # A queue that the new configuration takes away refuses its jobs, as it would on the live cluster.
    new = replace(new, queues=old.config.queues)
    before = run_replay(workload, old, keep_results=True, progress=lambda part: tell(part / 2))
    after = run_replay(workload, new, keep_results=True, progress=lambda part: tell(0.5 + part / 2))

    overall, broken, mended = _Shift(), ReasonCounts(), 0
    users: dict[str, _Shift] = defaultdict(_Shift)
    queues: dict[str, _Shift] = defaultdict(_Shift)
    sizes: dict[int, _Shift] = defaultdict(_Shift)
    for was, now in _pairs(iter(before.results), iter(after.results)):
        if was.ending and now.ending:
            for shift in (overall, users[was.user], queues[was.queue], sizes[size_class(was.tasks)]):
                shift.add(was.wait, now.wait)
        if was.ending and not now.ending:
            broken.add(now.why_not, now.id)
        elif was.ending and now.ending in LIMITS and (was.ending not in LIMITS or now.run < was.run - NOTICEABLE):
            broken.add(Term(now.ending).meaning.replace(" LSF", " its"), now.id)
        elif now.ending and (not was.ending or (was.ending in LIMITS and now.ending not in LIMITS)):
            mended += 1

    problems = []
    if broken.total:
        problems.append(f"{counted(broken.total, 'job')} no longer get{'s' * (broken.total == 1)} through")
    if tolerance is not None and overall.wait_after > overall.wait_before * (1 + tolerance / 100):
        problems.append(f"the mean wait grows by more than {tolerance:g}%")
    return {
        "ok": not problems,
        "problems": problems,
        "broken": broken.facts(),
        "mended": mended,
        **overall.facts(),
        "by_size": {size_name(size): shift.facts() for size, shift in sorted(sizes.items())},
        "by_queue": _biggest_gain_first(queues),
        "by_user": _biggest_gain_first(users),
        "before": before.facts(),
        "after": after.facts(),
    }


def _pairs(before: Iterator[Result], after: Iterator[Result]) -> Iterator[tuple[Result, Result]]:
    """A job that was wider than one side's pool has no result there."""
    was, now = next(before, None), next(after, None)
    while was or now:
        if was and now and was.turn == now.turn:
            yield was, now
            was, now = next(before, None), next(after, None)
        elif was and (now is None or was.turn < now.turn):
            yield was, _too_wide(was)
            was = next(before, None)
        elif now:
            yield _too_wide(now), now
            now = next(after, None)


def _too_wide(other: Result) -> Result:
    why = "asks for more processors than the machine has"
    return Result(other.turn, other.index, other.id, other.user, other.queue, other.tasks, other.submit, why_not=why)


def _biggest_gain_first(shifts: dict[str, _Shift]) -> dict[str, Any]:
    ranked = sorted(shifts.items(), key=lambda item: (item[1].wait_after - item[1].wait_before, item[0]))
    return {name or "default": shift.facts() for name, shift in ranked}
