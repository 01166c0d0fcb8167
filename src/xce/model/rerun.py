"""The classes into which a rerun sorts a job's failed records."""

from typing import NamedTuple

from xce.model.job import Job, Term
from xce.model.spec import JobSpec

RAISED_AFTER = (Term.MEMLIMIT, Term.RUNLIMIT)


class RerunClass(NamedTuple):
    """What decides the spec with which a failed record runs again."""

    spec: JobSpec
    limit: Term | None  # that killed it, if a rerun raises that limit

    @classmethod
    def of(cls, job: Job) -> "RerunClass":
        term = job.outcome.term if job.outcome else None
        return cls(job.spec, term if term in RAISED_AFTER else None)
