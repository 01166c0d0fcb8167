"""Results for each job, as files."""

import csv
from datetime import UTC, datetime, timedelta
from typing import TextIO

from xce.sim.metrics import SHORTEST, plain
from xce.sim.study import Study
from xce.sim.workload import Workload
from xce.text import as_cell

_HEADER = ("id", "user", "queue", "tasks", "submit", "start", "end", "wait", "run", "bsld", "outcome", "cause")


def write_starts(study: Study, file: TextIO) -> None:
    file.writelines(f"{result.id} {plain(result.start)}\n" for result in study.results if result.ending)


def write_jobs(study: Study, file: TextIO) -> None:
    """`cause` is the chief cause of a job's wait, or why it never ran."""
    workload, rows = study.workload, csv.writer(file)

    def moment(seconds: float) -> object:
        return local_time(workload, seconds).isoformat(" ", "seconds") if workload.dated else plain(seconds)

    rows.writerow(_HEADER)
    for job in study.results:
        known = (*map(as_cell, (job.id, job.user, job.queue)), job.tasks, moment(job.submit))
        if job.ending:
            slowdown = round(max(1, (job.wait + job.run) / max(job.run, SHORTEST)), 3)
            cause = max(job.causes, key=lambda item: item[1], default=("",))[0]
            rows.writerow(
                (
                    *known,
                    moment(job.start),
                    moment(job.end),
                    plain(job.wait),
                    plain(job.run),
                    slowdown,
                    job.ending,
                    cause,
                )
            )
        else:
            rows.writerow((*known, "", "", "", "", "", "NEVER", as_cell(job.why_not)))


def local_time(workload: Workload, seconds: float) -> datetime:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(seconds=min(seconds + workload.utc_offset, 2.5e11))
    return moment.replace(tzinfo=None)
