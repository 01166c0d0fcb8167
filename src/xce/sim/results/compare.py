"""Replays one workload under two configurations, and compares waits and the jobs that complete."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from xce.model.job import Term
from xce.sim.parallel import replay_all
from xce.sim.replay import Result, Setup
from xce.sim.results.metrics import LIMITS, ReasonCounts, size_class, size_name
from xce.sim.spool import BATCH
from xce.sim.study import ReplayResults
from xce.sim.workload import Progress, Workload
from xce.util.text import counted

NOTICEABLE = 1.0  # seconds by which a wait must differ to count as changed


@dataclass
class _WaitChange:
    """The change in wait for a group of jobs that ran in both replays."""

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
    """Compare two replays.

    `ok` is false if a job no longer completes, or the mean wait grows by more than `tolerance` percent.
    """
    # If the new configuration removes a queue or a profile, its jobs are rejected, as on the live cluster.
    new = replace(new, queues=old.config.queues, applications=old.config.applications)
    before, after = replay_all(workload, [old, new], _facts_and_results, progress)
    facts = {"before": next(before), "after": next(after)}

    overall, broken, fixed = _WaitChange(), ReasonCounts(), 0
    users: dict[str, _WaitChange] = defaultdict(_WaitChange)
    queues: dict[str, _WaitChange] = defaultdict(_WaitChange)
    sizes: dict[int, _WaitChange] = defaultdict(_WaitChange)
    for was, now in _pairs(chain.from_iterable(before), chain.from_iterable(after)):
        if was.ending and now.ending:
            for change in (overall, users[was.user], queues[was.queue], sizes[size_class(was.tasks)]):
                change.add(was.wait, now.wait)
        if was.ending and not now.ending:
            broken.add(now.why_not, now.id)
        elif was.ending and now.ending in LIMITS and (was.ending not in LIMITS or now.run < was.run - NOTICEABLE):
            broken.add(Term(now.ending).meaning.replace(" LSF", " its"), now.id)
        elif now.ending and (not was.ending or (was.ending in LIMITS and now.ending not in LIMITS)):
            fixed += 1

    problems = []
    if broken.total:
        problems.append(f"{counted(broken.total, 'job')} no longer complete{'s' * (broken.total == 1)}")
    if tolerance is not None and overall.wait_after > overall.wait_before * (1 + tolerance / 100):
        problems.append(f"the mean wait grows by more than {tolerance:g}%")
    return {
        "ok": not problems,
        "problems": problems,
        "broken": broken.facts(),
        "mended": fixed,
        **overall.facts(),
        "by_size": {size_name(size): change.facts() for size, change in sorted(sizes.items())},
        "by_queue": _biggest_gain_first(queues),
        "by_user": _biggest_gain_first(users),
        **facts,
    }


def _facts_and_results(done: ReplayResults) -> Iterator[object]:
    yield done.facts()
    results = iter(done.results)
    while batch := list(islice(results, BATCH)):
        yield batch


def _pairs(before: Iterator[Result], after: Iterator[Result]) -> Iterator[tuple[Result, Result]]:
    """Pair each job's two results. A job that was too wide for one pool gets a "did not run" result there."""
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


def _biggest_gain_first(changes: dict[str, _WaitChange]) -> dict[str, Any]:
    ranked = sorted(changes.items(), key=lambda item: (item[1].wait_after - item[1].wait_before, item[0]))
    return {name or "default": change.facts() for name, change in ranked}
