"""When the started jobs end in the simulation behind a start estimate."""

import time
from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import count
from math import inf, sqrt

from xce.core import Controller
from xce.model.job import Job, State
from xce.model.orders import AttemptId
from xce.model.prediction import Estimate, Similarity

_MIN_JOBS = 2  # behind a prediction
_OVERRUN_FACTOR = 2
_CLOCK_READ_EVERY = 64  # jobs


def predicted_length(job: Job, prediction: Estimate | None, ran: float) -> float | None:
    """The whole run time to expect of a job that has run for `ran` seconds. None leaves it to its -We or -W.

    One that has outlived its prediction gets the geometric mean of `ran` and its run limit, or else twice `ran`.
    """
    request = job.spec.request
    # That two jobs have the same request says little unless it includes a run limit.
    least_similar = Similarity.REQUEST if request.run_limit else Similarity.NAME
    if (
        prediction is None
        or prediction.jobs < _MIN_JOBS
        or prediction.similarity > least_similar
        or request.run_estimate
    ):
        return None
    if ran < prediction.value:
        return prediction.value
    return round(sqrt(ran * request.run_limit) if request.run_limit else _OVERRUN_FACTOR * ran)


class JobEnds:
    """The next end of a started job: at its predicted time, or else when the scheduler expects it.

    The simulated scheduler is not told the predictions, so it reserves by -We and -W as the real one does.
    """

    def __init__(self, controller: Controller, cpu_time: float) -> None:
        """`cpu_time` bounds the seconds spent on the jobs that run already. The rest of them get no prediction."""
        self._controller = controller
        self._cpu_time: float | None = cpu_time  # None once it has been spent
        self._heap: list[tuple[float, int, AttemptId, float]] = []  # the last is the job's time in suspension
        self._numbers = count()
        self.as_predicted = self.as_requested = 0  # the ends taken so far

    def follow(self, changed: Iterable[Job]) -> None:
        """Predict the ends of the jobs that have started or resumed, and the first time of all that run."""
        if self._cpu_time is not None:
            deadline, self._cpu_time = time.process_time() + self._cpu_time, None
            for number, job in enumerate(self._controller.started(), 1):
                self._add(job)
                if not number % _CLOCK_READ_EVERY and time.process_time() > deadline:
                    break
        for job in changed:
            self._add(job)

    def _add(self, job: Job) -> None:
        if job.run and job.state is State.RUN:
            controller = self._controller
            length = predicted_length(job, controller.predicted_run_time(job), job.run_time(controller.now))
            if length is not None:
                end = job.run.started + job.paused + length
                heappush(self._heap, (end, next(self._numbers), AttemptId.of(job), job.paused))

    def next_time(self) -> float:
        return self._first()[0]

    def take_due(self) -> Job | None:
        """A job whose end has come, which the caller must end."""
        end, job, is_predicted = self._first()
        if end > self._controller.now:
            return None
        self.as_predicted += is_predicted
        self.as_requested += not is_predicted
        return job

    def _first(self) -> tuple[float, Job | None, bool]:
        """The next end, its job, and whether it is a predicted one."""
        expected, expected_job = next(self._controller.inspector.expected_ends(), (inf, None))
        while self._heap and self._heap[0][0] < expected:
            end, _, attempt, paused = self._heap[0]
            job = self._controller.running(attempt)
            if job and job.state is State.RUN and job.paused == paused:
                return end, job, True
            heappop(self._heap)
        return expected, expected_job, False
