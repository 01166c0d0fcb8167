"""In-memory replacements for the journal's job history."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from xce.model.audit import AuditEvent
from xce.model.changes import Changes
from xce.model.errors import XceError
from xce.model.job import FINISHED, Job, State
from xce.model.selection import Selection

_KEY = attrgetter("key")


class MemoryHistory:
    """Keeps finished jobs in memory. Implements `xce.model.changes.History`."""

    def __init__(self) -> None:
        self._jobs: dict[int, dict[int, Job]] = {}  # by the two parts of the key
        self._contents: dict[bytes, bytes] = {}
        self._submissions: dict[str, int] = {}
        self._audit: list[AuditEvent] = []

    def commit(self, changes: Changes) -> None:
        for job_id, last in changes.revived:
            self._jobs.get(job_id, {}).pop(last, None)
        for job in changes.jobs:
            if job.state in FINISHED:
                self._jobs.setdefault(job.id, {})[job.key[1]] = job
        self._contents.update(changes.contents)
        self._submissions.update(changes.submissions)
        self._audit += changes.audit

    def records(self, job_id: int, index: int | None = None) -> Iterator[Job]:
        own = self._jobs.get(job_id, {})
        if index is None:
            found = list(own.values())
        elif index in own:
            found = [own[index]]
        else:
            found = [job for job in own.values() if job.indices and index in job.indices]
        return iter(sorted(found, key=_KEY))

    def records_between(self, job_id: int, first: int, last: int) -> Iterator[Job]:
        return (job for job in self.records(job_id) if job.index <= last and job.key[1] >= first)

    def last_indices(self, job_id: int) -> list[int]:
        return list(self._jobs.get(job_id, ()))

    def counts(self, job_id: int) -> Counter[State]:
        counts: Counter[State] = Counter()
        for job in self._jobs.get(job_id, {}).values():
            counts[job.state] += job.count
        return counts

    def failed(self, job_id: int) -> Iterator[Job]:
        return (job for job in self.records(job_id) if job.state is State.EXIT)

    def finished(self, selection: Selection, newest_first: bool = False) -> Iterator[Job]:
        return (
            job
            for job_id in sorted(self._jobs, reverse=newest_first)
            for job in sorted(filter(selection.matches, self._jobs[job_id].values()), key=_KEY, reverse=newest_first)
        )

    def audit_log(self) -> Iterator[AuditEvent]:
        return iter(self._audit)

    def submitted_as(self, key: str) -> int | None:
        return self._submissions.get(key)

    def content(self, digest: bytes) -> bytes:
        if digest in self._contents:
            return self._contents[digest]
        raise XceError("The job's script and environment were not copied into the simulation")


class NoHistory(MemoryHistory):
    """Discards finished jobs, for a replay whose jobs never refer to one another."""

    def commit(self, changes: Changes) -> None:
        pass
