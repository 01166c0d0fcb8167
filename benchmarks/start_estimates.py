"""Measures the error of start estimates on each SWF log of a folder, from run limits alone and with predictions.

Each log is replayed twice under EASY. The first replay finds the jobs that had to wait, and their true starts. The
second asks the estimator of `bjobs` and `xce why` about a seeded sample of them, each at its submission.
"""

import argparse
import random
from math import inf
from pathlib import Path
from statistics import median, quantiles
from unittest.mock import patch

from xce.commands.effects import EstimateStarts
from xce.core import Controller
from xce.explain.estimates import estimate_starts
from xce.model.selection import JobRef, Selection
from xce.sim.configs import load_config
from xce.sim.readers import read_workload
from xce.sim.replay import Replay
from xce.sim.study import set_up

CPU_TIME = 2  # seconds for one estimate, as in `bjobs -o`
NEVER = 1e15  # the error of a missing estimate


class AskingReplay(Replay):
    """A replay that estimates the start of each job in `sample` when it is submitted."""

    def __init__(self, workload, setup, sample):
        super().__init__(workload, setup, lambda result: None)
        self.sample, self.by_limits, self.by_predictions = sample, {}, {}

    def _submit(self, turn, arrival):
        super()._submit(turn, arrival)
        if turn in self.sample:
            self.by_predictions[turn] = self._estimate()
            with patch.object(Controller, "predicted_run_time", lambda controller, job: None):
                self.by_limits[turn] = self._estimate()

    def _estimate(self):
        job_id = next(reversed(self._unfinished))
        starts = estimate_starts(self._cluster.controller, EstimateStarts(Selection(), (JobRef(job_id),), CPU_TIME))
        return starts.get((job_id, 0), inf)


def report(log, size, seed):
    workload, results = read_workload(log), []
    setup = set_up(workload, load_config(None), picker="fcfs", backfill="easy")
    Replay(workload, setup, results.append).run(None)
    waited = sorted((each for each in results if each.ending and each.wait), key=lambda each: each.turn)
    if len(waited) < 2:
        print(f"{log.name}: too few jobs had to wait")
        return
    sample = {each.turn: each for each in random.Random(seed).sample(waited, min(size, len(waited)))}
    replay = AskingReplay(workload, setup, sample)
    replay.run(None)
    wait = median(each.wait for each in sample.values())
    print(f"{log.name}: {len(sample):,} of the {len(waited):,} jobs that waited; their median wait is {minutes(wait)}")
    for name, estimates in (("limits", replay.by_limits), ("predictions", replay.by_predictions)):
        errors = [estimates[turn] - each.start for turn, each in sample.items()]  # infinite without an estimate
        sizes = [min(abs(error), NEVER) for error in errors]
        print(
            f"  from {name}: median error {minutes(median(sizes))}, 90th percentile "
            f"{minutes(quantiles(sizes, n=10, method='inclusive')[-1])}; "
            f"{sum(error < 0 for error in errors) / len(errors):.0%} started later than estimated, "
            f"{errors.count(inf)} had no estimate",
            flush=True,
        )


def minutes(seconds):
    return f"{seconds / 60:,.0f} min" if seconds < NEVER / 10 else "unknown"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, help="an SWF log, or a folder of *.swf or *.swf.gz files")
    parser.add_argument("--sample", type=int, default=400, help="jobs of each log")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logs = sorted(arguments.logs.glob("*.swf*")) if arguments.logs.is_dir() else [arguments.logs]
    if not logs:
        parser.error(f"{arguments.logs} holds no SWF log")
    for log in logs:
        report(log, arguments.sample, arguments.seed)


if __name__ == "__main__":
    main()
