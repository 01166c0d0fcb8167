"""The run-time estimator: a geometric mean in which recent jobs count most."""

from bisect import bisect
from collections.abc import Iterable
from itertools import pairwise
from math import log

from msgspec import Struct

from xce.core.prediction.observation import Observation, Result
from xce.model.prediction import Estimate, Similarity
from xce.model.spec import Request

MIN_JOBS = 2
_NEWEST_WEIGHT = 0.3
_MINUTES = (1, 2, 3, 5, 8, 12, 20, 30, 45)
_HOURS = (1, 1.5, 2, 3, 5, 8, 12, 18, 24, 36, 48, 72, 120, 168, 336, 720)
STEPS = (1, 3, 10, 30, *(60 * minutes for minutes in _MINUTES), *(int(3600 * hours) for hours in _HOURS))
_BOUNDARIES = [log(lower * upper) / 2 for lower, upper in pairwise(STEPS)]
_UNINFORMATIVE = (Result.MEMORY_LIMIT, Result.INTERRUPTED)


class RunTimes(Struct, array_like=True, gc=False):
    """The run times of one group of similar jobs. It is stored by position: add fields last, with defaults."""

    jobs: int = 0
    mean_log: float = 0.0

    def learn(self, observation: Observation) -> None:
        """A job that failed by itself counts, since the next may well do the same."""
        if observation.result not in _UNINFORMATIVE:
            self.jobs += 1
            weight = max(_NEWEST_WEIGHT, 1 / self.jobs)
            self.mean_log += weight * (log(max(1.0, observation.run_time)) - self.mean_log)


def estimate(groups: Iterable[tuple[Similarity, RunTimes]], request: Request) -> Estimate | None:
    """Predict from the first group with enough jobs. They come most specific first."""
    for similarity, times in groups:
        if times.jobs >= MIN_JOBS:
            seconds = STEPS[bisect(_BOUNDARIES, times.mean_log)]
            return Estimate(min(seconds, request.run_limit or seconds), times.jobs, similarity)
    return None
