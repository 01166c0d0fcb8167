"""Explains the wait of a job whose job group has reached its limit."""

from collections.abc import Iterator
from itertools import chain

from xce.core import Queries
from xce.explain.explanation import Holder
from xce.model.job import Job
from xce.model.job_groups import group_path
from xce.model.reasons import Code, Reason
from xce.protocol.cluster import JobGroupStatus
from xce.util.text import counted


def full_groups(queries: Queries, reasons: list[Reason]) -> list[JobGroupStatus]:
    """The groups whose limits these reasons name, innermost first."""
    return [next(queries.job_groups(reason.subject)) for reason in reasons if reason.code is Code.JOB_GROUP_LIMIT]


def holders(queries: Queries, group: JobGroupStatus) -> Iterator[Holder]:
    """The jobs that count against the group's limit, soonest to end first. Of a sweep, only one chunk."""
    seen: set[str] = set()
    for end, job in chain(queries.inspector.expected_ends(), ((None, job) for job in queries.started())):
        if job.label not in seen and f"{group_path(job.spec.job_group)}/".startswith(f"{group.path}/"):
            seen.add(job.label)
            yield Holder(job.label, job.spec.request.user, f"a place in job group {group.path}", end)


def note(queries: Queries, job: Job, group: JobGroupStatus) -> str:
    ahead = queries.ahead_in_job_group(job, group.path)
    place = f"has {counted(ahead, 'job')} ahead of it" if ahead else "is next"
    who = f"{group.owner} or an administrator" if group.owner else "an administrator"
    return f"It {place} in job group {group.path}, whose limit {who} may change with bgmod -L."


def limits_to_try(queries: Queries, job: Job, group: JobGroupStatus) -> list[int]:
    """Higher limits that may start the job: with room for it alone, and for the jobs ahead of it too."""
    return sorted({group.started + 1, group.started + 1 + queries.ahead_in_job_group(job, group.path)})
