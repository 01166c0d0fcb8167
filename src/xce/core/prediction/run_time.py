"""The run-time estimator: a geometric mean in which recent jobs count most."""

from bisect import bisect
from collections.abc import Sequence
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
_ANY_REQUEST = (Similarity.NAME, Similarity.USER)


class RunTimes(Struct, array_like=True, gc=False):
    """The run times of one group of similar jobs. It is stored by position: add fields last, with defaults."""

    jobs: int = 0
    mean_log: float = 0.0
    limited_jobs: int = 0  # those that had a run limit
    mean_log_of_limit: float = 0.0  # of the part of their limits that they used

    def learn(self, observation: Observation) -> None:
        """A job that failed by itself counts, since the next may well do the same."""
        if observation.result in _UNINFORMATIVE:
            return
        value = log(max(1.0, observation.run_time))
        self.jobs += 1
        self.mean_log += _weight(self.jobs) * (value - self.mean_log)
        if limit := observation.request.run_limit:
            self.limited_jobs += 1
            self.mean_log_of_limit += _weight(self.limited_jobs) * (value - log(limit) - self.mean_log_of_limit)


def _weight(jobs: int) -> float:
    return max(_NEWEST_WEIGHT, 1 / jobs)


def estimate(groups: Sequence[tuple[Similarity, RunTimes]], request: Request) -> Estimate | None:
    """Predict from the first group with enough jobs. They come most specific first.

    One similar job says more than many of any kind. Jobs with other requests say what part of its limit a job uses.
    """
    found = next((each for each in groups if each[1].jobs >= MIN_JOBS), None)
    if found is None:
        return None
    if found[0] is Similarity.USER:
        found = next(each for each in groups if each[1].jobs)
    (similarity, times), limit = found, request.run_limit
    value, jobs = times.mean_log, times.jobs
    if similarity in _ANY_REQUEST and limit and times.limited_jobs >= min(MIN_JOBS, jobs):
        value, jobs = times.mean_log_of_limit + log(limit), times.limited_jobs
    seconds = STEPS[bisect(_BOUNDARIES, value)]
    return Estimate(min(seconds, limit or seconds), jobs, similarity)
