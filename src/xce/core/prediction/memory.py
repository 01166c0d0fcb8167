"""The memory estimator: the largest peak so far, with a margin."""

from collections.abc import Iterable

from msgspec import Struct

from xce.core.prediction.observation import Observation, Result
from xce.model.prediction import Estimate, Similarity
from xce.model.spec import Request

MIN_JOBS = 3
_MARGIN = 1.25
_SMALLEST_STEP = 16 * 2**20


class Peaks(Struct, array_like=True, gc=False):
    """The peak memory of one group of similar jobs. It is stored by position: add fields last, with defaults."""

    jobs: int = 0
    largest: int = 0

    def learn(self, observation: Observation) -> None:
        """A job that did not succeed may have stopped short of its peak, so it can only raise the prediction."""
        self.largest = max(self.largest, observation.peak_mem)
        if observation.peak_mem and observation.result is Result.SUCCEEDED:
            self.jobs += 1


def estimate(groups: Iterable[tuple[Similarity, Peaks]], request: Request) -> Estimate | None:
    """Predict from the first group with enough jobs. Jobs with another name or request say too little about memory."""
    for similarity, peaks in groups:
        if similarity <= Similarity.NAME_AND_REQUEST and peaks.jobs >= MIN_JOBS:
            return Estimate(_round_up(int(peaks.largest * _MARGIN)), peaks.jobs, similarity)
    return None


def _round_up(amount: int) -> int:
    """Round up to one of four steps between powers of two."""
    step = max(_SMALLEST_STEP, 2 ** amount.bit_length() // 8)
    return -(-amount // step) * step
