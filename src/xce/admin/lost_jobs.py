"""Finds the jobs that a restore loses: those that were submitted or started after the backup."""

from __future__ import annotations

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from xce.journal import Journal, JournalError
from xce.journal.commit_mark import read_mark
from xce.model.changes import Changes
from xce.model.job import STARTED, Job
from xce.model.orders import AttemptId
from xce.util.system import write_atomic
from xce.util.text import columns, one_line


@dataclass(frozen=True)
class LostJobs:
    """The job ids and unfinished jobs that the replaced journal has, and the backup lacks."""

    new_ids: range  # given out since the backup
    running: list[Job]  # in a run that began after the backup
    waiting: list[Job]  # submitted after the backup

    @classmethod
    def between(cls, backup: Path, later: Path) -> LostJobs | None:
        """Compare a backup with a later journal. None if the later one is missing or unreadable."""
        if not later.exists():
            return None
        with closing(Journal(backup)) as journal:
            snapshot = journal.snapshot()
            first_new = snapshot.cluster_state.next_id
            known_runs = {AttemptId.of(job) for job in snapshot.jobs if job.state in STARTED}
        running, waiting = [], []
        try:
            with closing(Journal(later)) as journal:
                snapshot = journal.snapshot()
                for job in snapshot.jobs:
                    if job.state in STARTED:
                        if AttemptId.of(job) not in known_runs and not job.chunk:
                            running.append(job)
                    elif job.id >= first_new and not job.chunk:
                        waiting.append(job)
        except JournalError:
            return None
        return cls(range(first_new, snapshot.cluster_state.next_id), running, waiting)

    def write_list(self, path: Path) -> Path | None:
        """List the unfinished jobs in a file, so that their users can be told. None if there are none."""
        if not self.running and not self.waiting:
            return None
        heading = ("JOBID", "USER", "STAT", "EXEC_HOST", "SUBMIT_TIME", "JOB_NAME")
        lines = columns([heading, *map(_cells, [*self.running, *self.waiting])], indent="")
        write_atomic(path, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
        return path


def _cells(job: Job) -> tuple[str, ...]:
    host = job.run.allocation.buckets[0].host if job.run and job.run.allocation.buckets else "-"
    submitted = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(job.submitted))
    name = one_line(job.spec.name)[:200] or "-"
    return job.label, job.spec.request.user, job.state.value, host, submitted, name


def keep_ids_used(backup: Path, later: Path) -> None:
    """Advance the backup's next job id past those given out since, as far as the later journal or its mark tells."""
    next_id = mark.next_id if (mark := read_mark(later)) else 1
    if later.exists():
        with suppress(JournalError), closing(Journal(later)) as journal:
            next_id = max(next_id, journal.cluster_state().next_id)
    with closing(Journal(backup)) as journal:
        state = journal.snapshot().cluster_state
        journal.commit(Changes(cluster_state=replace(state, next_id=max(next_id, state.next_id))))
