"""Records how long a job has waited, by cause."""

from xce.core.scheduler.queue.request_classes import Waits
from xce.model.job import Job

OTHER = "other"
MAX_CAUSES = 12


def add_waits(job: Job, waits: Waits) -> None:
    if waits:
        totals = dict(job.waits)
        for cause, seconds in waits.items():
            if seconds > 0:
                name = str(cause) if cause in totals or len(totals) < MAX_CAUSES else OTHER
                totals[name] = totals.get(name, 0.0) + seconds
        job.waits = tuple(totals.items())
