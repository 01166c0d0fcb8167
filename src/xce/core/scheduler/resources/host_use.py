"""Counts the jobs on each host by name, and notes when the last one ended, so that idle elastic hosts can be found."""

from collections import Counter
from collections.abc import Iterable

from xce.model.job import Job


class HostUse:
    """The number of started jobs on each host, and the time of the latest end `since` the counting began."""

    def __init__(self, started: Iterable[Job], now: float) -> None:
        self.since = now
        self.jobs: Counter[str] = Counter()
        self.last_end: dict[str, float] = {}
        for job in started:
            self.enter(job)

    def enter(self, job: Job) -> None:
        assert job.run
        self.jobs.update(job.run.allocation.tasks_by_host().keys())

    def leave(self, job: Job, now: float) -> None:
        assert job.run
        for host in job.run.allocation.tasks_by_host():
            self.jobs[host] -= 1
            if not self.jobs[host]:
                del self.jobs[host]
                self.last_end[host] = now
