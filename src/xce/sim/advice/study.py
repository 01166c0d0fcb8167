"""Replays a log under each policy, and gathers the figures that `xce sim advise --json` prints."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xce.config.schema import Config
from xce.model.errors import XceError
from xce.sim.advice import policies, rule
from xce.sim.advice.inference import infer_cluster
from xce.sim.parallel import replay_all
from xce.sim.replay import Setup
from xce.sim.results import summary
from xce.sim.results.files import local_time
from xce.sim.results.metrics import LIMITS, plain, size_class, size_name
from xce.sim.study import ReplayResults, first_names, set_up
from xce.sim.workload import Progress, Workload
from xce.util.text import counted, duration

Seconds = NDArray[np.float64]  # a value for each job, in the order of arrival; NaN where it has none
Flags = NDArray[np.bool_]
Stage = Callable[[str], AbstractContextManager[Progress]]  # shows the progress of one stage, under this label

_KEPT = ("jobs", "mean_bsld", "utilisation", "memory")  # of the figures of `xce sim run`


class _Jobs:
    """The log's jobs as columns, from which any replay's waits are summed by period and by group."""

    def __init__(self, workload: Workload) -> None:
        count = len(workload.arrivals)
        self.submit, self.logged = np.empty(count), np.full(count, np.nan)
        self.has_peaks = False
        self._names: dict[str, dict[str, int]] = {key: {} for key in rule.GROUPS}
        self._groups = {key: np.empty(count, np.intp) for key in rule.GROUPS}
        for turn, job in enumerate(workload.arrivals):
            self.submit[turn] = job.submit
            if job.started is not None:
                self.logged[turn] = max(0, job.started - job.submit)
            self.has_peaks |= job.peak_mem > 0
            names = (job.user, job.queue or "default", size_name(size_class(job.tasks)))
            for key, name in zip(rule.GROUPS, names, strict=True):
                self._groups[key][turn] = self._names[key].setdefault(name, len(self._names[key]))
        self._period = np.arange(count) * min(count, rule.PERIODS) // count
        self.period_starts = self.submit[np.unique(self._period, return_index=True)[1]]

    def figures(self, waits: Seconds) -> dict[str, Any]:
        known = waits[~np.isnan(waits)]
        ranks = np.percentile(known, (50, 95, 100), method="inverted_cdf") if len(known) else np.zeros(3)
        return {
            "mean_wait": round(float(known.sum()) / (len(known) or 1), 2),
            **dict(zip(("p50_wait", "p95_wait", "max_wait"), map(plain, ranks.tolist()), strict=True)),
            "periods": _means(self._period, waits)[1],
        }

    def by_group(self, before: Seconds, after: Seconds) -> dict[str, dict[str, tuple[int, float, float]]]:
        """For each user, queue and size: the jobs that have both waits, and their two means."""
        before, after = _common(before, after)
        found = {}
        for key, group in self._groups.items():
            rows = zip(self._names[key], *_means(group, before), _means(group, after)[1], strict=True)
            found[key] = {name: (jobs, one, other) for name, jobs, one, other in rows if jobs}
        return found


def advise(workload: Workload, config: Config, is_given: bool, procs: int | None, progress: Stage) -> dict[str, Any]:
    """`is_given` is whether `config` is the site's. If not, it has the defaults, and the cluster is inferred."""
    jobs, assumed = _Jobs(workload), list[str]()
    if is_given:
        setup = set_up(workload, config, procs)
    else:
        workload, setup, assumed = infer_cluster(workload, config, procs)
    current, others, run, waits = _try_policies(workload, setup, jobs, progress)
    best = rule.choose(current, others)
    return {
        "trace": workload.name,
        "jobs": run["jobs"],
        "procs": setup.slots,
        "best": best and {**best, "toml": policies.as_toml(best["changes"]), **_gains(current, best)},
        "current": current,
        "policies": [_without(policy, "losers") for policy in sorted(others, key=lambda each: each["mean_wait"])],
        "model": _model(jobs, waits),
        "period_starts": [_moment(workload, at, jobs.submit[0]) for at in jobs.period_starts.tolist()],
        "rule": rule.STATEMENT,
        "assumed": assumed,
        "dropped": run["dropped"],
        "never_ran": run["never_ran"],
        "bad_lines": run["bad_lines"],
        "notes": [*run["notes"], *_notes(setup, jobs, run)],
    }


def _try_policies(
    workload: Workload, setup: Setup, jobs: _Jobs, progress: Stage
) -> tuple[dict[str, Any], list[dict[str, Any]], dict[str, Any], Seconds]:
    """Return the current policy's figures, the others' with verdicts, and the current replay's facts and waits."""

    def replay(tried: list[policies.Changes], label: str) -> Iterator[tuple[Any, ...]]:
        with progress(label) as show:
            outputs = replay_all(workload, [policies.with_changes(setup, each) for each in tried], _extract, show)
        return ((changes, *next(output)) for changes, output in zip(tried, outputs, strict=True))

    def describe(changes: policies.Changes, run: dict[str, Any], waits: Seconds) -> dict[str, Any]:
        named = {"settings": policies.settings(setup.config) | changes, "changes": changes}
        return named | {key: run[key] for key in _KEPT} | jobs.figures(waits)

    def judged(changes: policies.Changes, run: dict[str, Any], waits: Seconds, complete: Flags) -> dict[str, Any]:
        broken = (current_complete & ~complete) | (~np.isnan(current_waits) & np.isnan(waits))
        policy = describe(changes, run, waits) | {"broken": int(broken.sum())}
        policy |= _gains_and_losses(jobs, current_waits, waits)
        policy["verdict"], policy["reason"] = rule.judge(current, policy)
        return policy

    tried = policies.candidates(setup.config, jobs.has_peaks)
    replays = replay(tried, f"Replaying under {len(tried)} policies")
    _, current_run, current_waits, current_complete = next(replays)
    if not current_run["jobs"]:
        raise XceError("\n".join(["No job could run", *summary.remarks(current_run)]))
    current = describe({}, current_run, current_waits)
    others = list(starmap(judged, replays))
    if retried := policies.with_shorter_starvation_age(setup.config, current, others):
        replays = replay([policy["changes"] for policy in retried], "Trying a shorter starvation_age")
        pairs = zip(retried, starmap(judged, replays), strict=True)
        others += [again for first, again in pairs if again["periods"] != first["periods"]]  # some pickers ignore it
    return current, others, current_run, current_waits


def _extract(done: ReplayResults) -> Iterator[object]:
    """A replay's figures, each job's wait, and whether it ran to its end."""
    count = len(done.workload.arrivals)
    waits, complete = np.full(count, np.nan), np.zeros(count, bool)
    for result in done.results:
        if result.ending:
            waits[result.turn], complete[result.turn] = result.wait, result.ending not in LIMITS
    yield done.facts(), waits, complete


def _gains_and_losses(jobs: _Jobs, before: Seconds, after: Seconds) -> dict[str, Any]:
    """Count the jobs that start sooner and later, and list the groups whose mean wait grows, by how much it does."""
    losers = {
        key: {
            name: {"jobs": count, "mean_wait_before": was, "mean_wait_after": now}
            for name, (count, was, now) in sorted(groups.items(), key=lambda item: item[1][1] - item[1][2])
            if now - was >= 1
        }
        for key, groups in jobs.by_group(before, after).items()
    }
    return {"sooner": int((before - after >= 1).sum()), "later": int((after - before >= 1).sum()), "losers": losers}


def _gains(current: rule.Figures, best: rule.Figures) -> dict[str, float]:
    """The shares of the mean wait, and of the reserved but unused memory, that are saved."""
    pairs = {"wait_gain": (current["mean_wait"], best["mean_wait"])}
    pairs["memory_gain"] = (rule.unused_memory(current), rule.unused_memory(best))
    return {key: round(1 - after / before, 4) if before else 0.0 for key, (before, after) in pairs.items()}


def _model(jobs: _Jobs, waits: Seconds) -> dict[str, Any] | None:
    """Compare the logged waits with the current policy's. None if the log has no start times."""
    logged, simulated = _common(jobs.logged, waits)
    if not (count := int((~np.isnan(logged)).sum())):
        return None
    figures = {"logged": jobs.figures(logged), "simulated": jobs.figures(simulated)}
    problems = rule.disagreements(figures["logged"], figures["simulated"])
    if (left_out := int(np.isnan(waits).sum())) > rule.MOST_LEFT_OUT * len(waits):
        problems.append(f"{left_out:,} of the log's {counted(len(waits), 'job')} did not run in the replay")
    groups = {
        key: {
            name: {"jobs": own, "mean_wait_logged": one, "mean_wait_simulated": other}
            for name, (own, one, other) in sorted(rows.items(), key=_size if key == "by_size" else _most_jobs_first)
        }
        for key, rows in jobs.by_group(logged, simulated).items()
    }
    return {"agrees": not problems, "disagreements": problems, "jobs": count, **figures, **groups}


def _size(group: tuple[str, object]) -> int:
    return int(group[0].partition("-")[0])


def _most_jobs_first(group: tuple[str, tuple[int, float, float]]) -> int:
    return -group[1][0]


def _notes(setup: Setup, jobs: _Jobs, run: dict[str, Any]) -> Iterator[str]:
    if not jobs.has_peaks:
        yield "The log has no peak memory, so right-sizing was not tried. From sacct, export MaxRSS, without -X"
    elif not run["memory"]["asked"]:
        yield "No job reserved memory, so right-sizing has nothing to lower"
    if setup.is_pool:
        yield "The jobs ran on one pool, where only slots count, so freed memory starts no job sooner"
    for key in ("picker", "right_size"):
        if own := [name for name, queue in setup.config.queues.items() if getattr(queue, key)]:
            yield f"Queues with their own {key} keep it: {first_names(own)}"


def _means(group: NDArray[np.intp], waits: Seconds) -> tuple[list[int], list[float]]:
    """For each group, the number of jobs that have a wait, and their mean."""
    counts = np.bincount(group, ~np.isnan(waits)).astype(int)
    return counts.tolist(), (np.bincount(group, np.nan_to_num(waits)) / np.maximum(counts, 1)).round(2).tolist()


def _common(one: Seconds, other: Seconds) -> tuple[Seconds, Seconds]:
    missing = np.isnan(one) | np.isnan(other)
    return np.where(missing, np.nan, one), np.where(missing, np.nan, other)


def _without(facts: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if name != key}


def _moment(workload: Workload, seconds: float, begin: float) -> str:
    return local_time(workload, seconds).isoformat(" ", "minutes") if workload.dated else duration(seconds - begin)
