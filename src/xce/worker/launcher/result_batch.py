"""Decides when the launcher sends results, so that very short jobs that ran together are reported together.

In a shared cluster every message wakes the agent, one or two NATS servers and the leader, which costs about as much CPU
time as running a short job. In a private cluster it costs a scheduling session and a commit.
"""

from itertools import islice
from math import inf

from xce.model.orders import AttemptId


class ResultBatch:
    """A job is *new* for `window` seconds after its start. Its result waits while it and enough running jobs are new.

    So the result of a job that runs alone, or for longer than the window, is never delayed.
    """

    def __init__(self) -> None:
        self._new_until: dict[AttemptId, float] = {}  # of the running jobs, the latest last
        self._due = inf  # when the first of the waiting results' jobs is no longer new

    def note_start(self, attempt: AttemptId, now: float, window: float) -> None:
        self._new_until[attempt] = now + window

    def note_result(self, attempt: AttemptId) -> None:
        self._due = min(self._due, self._new_until.pop(attempt, -inf))

    def delay(self, now: float, min_new_jobs: int = 1) -> float | None:
        """Return the seconds for which the results wait yet, or None if there are none. After 0, they count as sent."""
        if self._due == inf:
            return None
        enough_until = next(islice(reversed(self._new_until.values()), min_new_jobs - 1, None), -inf)
        delay = min(self._due, enough_until) - now
        if delay > 0:
            return delay
        self._due = inf
        return 0
