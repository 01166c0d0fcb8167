"""Writes a replay's per-job results: the --starts and --csv files."""

import csv
from datetime import UTC, datetime, timedelta
from itertools import starmap
from typing import Any, TextIO

from xce.sim.replay import Result
from xce.sim.results.metrics import SHORTEST, plain
from xce.sim.study import ReplayResults
from xce.sim.workload import Workload
from xce.util.text import as_cell

_HEADER = ("id", "user", "queue", "tasks", "submit", "start", "end", "wait", "run", "bsld", "outcome", "cause")


def write_starts(study: ReplayResults, file: TextIO) -> None:
    file.writelines(f"{result.id} {plain(result.start)}\n" for result in study.results if result.ending)


def job_row(job: Result) -> dict[str, Any]:
    """Return one job's row. `cause` is the main cause of its wait, or why it never ran."""
    row: dict[str, Any] = dict.fromkeys(_HEADER)
    row |= {"id": job.id, "user": job.user, "queue": job.queue, "tasks": job.tasks, "submit": job.submit}
    if not job.ending:
        return row | {"outcome": "NEVER", "cause": str(job.why_not)}
    return row | {
        "start": job.start,
        "end": job.end,
        "wait": job.wait,
        "run": job.run,
        "bsld": round(max(1.0, (job.wait + job.run) / max(job.run, SHORTEST)), 3),
        "outcome": str(job.ending),
        "cause": str(max(job.causes, key=lambda item: item[1], default=("",))[0]),
    }


def write_jobs(study: ReplayResults, file: TextIO) -> None:
    workload, rows = study.workload, csv.writer(file)

    def cell(column: str, value: str | float | None) -> object:
        if value is None or isinstance(value, str):
            return as_cell(value or "")
        if workload.dated and column in ("submit", "start", "end"):
            return local_time(workload, value).isoformat(" ", "seconds")
        return plain(value)

    rows.writerow(_HEADER)
    rows.writerows(starmap(cell, job_row(job).items()) for job in study.results)


def local_time(workload: Workload, seconds: float) -> datetime:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(seconds=min(seconds + workload.utc_offset, 2.5e11))
    return moment.replace(tzinfo=None)
