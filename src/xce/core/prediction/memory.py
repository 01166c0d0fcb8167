"""The memory estimator: the largest recent peak, and a reservation with a margin that shrinks as more jobs finish."""

from collections.abc import Iterable
from math import sqrt

from msgspec import Struct

from xce.core.prediction.observation import Observation, Result
from xce.model.prediction import Estimate, Similarity
from xce.model.spec import Request

MIN_JOBS = 2
LEAST_SIMILAR = Similarity.NAME_AND_REQUEST  # jobs with another name or request say too little about memory
_PERIOD = 200  # jobs: a peak is forgotten after one or two of these
_FIXED_MARGIN = 64 * 2**20
_KEPT_SHARE = 0.6  # of the rest of the request, over the square root of the number of jobs
_MAX_REST = 16  # times the peak, so that a request that is wildly off does not decide the margin
_SMALLEST_STEP = 16 * 2**20


class Peaks(Struct, array_like=True, gc=False):
    """The peak memory of one group of similar jobs. It is stored by position: add fields last, with defaults."""

    jobs: int = 0
    largest: int = 0  # in this period and the one before
    largest_in_period: int = 0

    def learn(self, observation: Observation) -> None:
        """A job that did not succeed may have stopped short of its peak, so it can only raise the prediction."""
        if observation.peak_mem:
            self.raise_to(observation.peak_mem)
            if observation.result is Result.SUCCEEDED:
                self.jobs += 1
                if not self.jobs % _PERIOD:
                    self.largest, self.largest_in_period = self.largest_in_period, 0

    def raise_to(self, peak: int) -> None:
        self.largest, self.largest_in_period = max(self.largest, peak), max(self.largest_in_period, peak)

    @property
    def remembered(self) -> int:
        """The number of jobs that `largest` covers."""
        return min(self.jobs, _PERIOD + self.jobs % _PERIOD)

    def reservation(self, asked: int) -> int:
        """Return a safe reservation for a job that asks for this much, which is never more than that.

        The first jobs to finish tend to be the smallest, so their spread says little about the rest. The user's request
        is the only other evidence, and the margin is a share of the distance to it.
        """
        if self.jobs < MIN_JOBS:
            return asked
        least = self.largest + _FIXED_MARGIN
        rest = min(max(0, asked - least), _MAX_REST * least)
        return min(asked, round_up(least + int(rest * _KEPT_SHARE / sqrt(min(self.jobs, _PERIOD)))))


def closest(groups: Iterable[tuple[Similarity, Peaks]]) -> tuple[Similarity, Peaks] | None:
    """Return the first group with enough jobs. They come most specific first."""
    return next((each for each in groups if each[0] <= LEAST_SIMILAR and each[1].jobs >= MIN_JOBS), None)


def estimate(groups: Iterable[tuple[Similarity, Peaks]], request: Request) -> Estimate | None:
    found = closest(groups)
    return found and Estimate(round_up(found[1].largest), found[1].remembered, found[0])


def round_up(amount: int) -> int:
    """Round up to one of eight steps between powers of two."""
    step: int = max(_SMALLEST_STEP, 2 ** amount.bit_length() // 16)
    return -(-amount // step) * step
