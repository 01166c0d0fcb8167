"""Job references and filters."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct

from xce.model.errors import XceError
from xce.model.indices import Indices
from xce.model.job import Job, State
from xce.model.spec import Request

_REFERENCE = re.compile(r"([0-9]{1,18})(?:\[(.+)\])?")
_ELEMENTS = re.compile(r"\[([0-9]{1,9})(?:-([0-9]{1,9}))?\]\Z")


class JobRef(Struct, frozen=True):
    """A reference to a job, a whole array, or some of an array's elements."""

    id: int
    indices: Indices | None = None

    @classmethod
    def parse(cls, text: str) -> JobRef:
        """Read `7`, `7[3]` or `7[3-9]`."""
        match = _REFERENCE.fullmatch(text)
        if not match:
            raise XceError(f"{text}: Illegal job ID")
        return cls(int(match[1]), None if match[2] in (None, "0", "*") else Indices.parse(match[2]))

    def __str__(self) -> str:
        return str(self.id) if self.indices is None else f"{self.id}[{self.indices}]"


class Selection(Struct, frozen=True):
    """A filter for the b* commands. A job must match every field that is set."""

    users: frozenset[str] | None = None
    states: frozenset[State] | None = None
    queue: str | None = None
    project: str | None = None
    name: str | None = None  # `*` matches anything
    job_group: str | None = None  # with the groups below it
    hosts: frozenset[str] | None = None
    ended_after: float | None = None  # of finished jobs; unfinished ones pass
    application: str | None = None
    advance_reservation: str | None = None

    def matches(self, job: Job) -> bool:
        spec = job.spec
        return (
            (self.states is None or job.state in self.states)
            and self.matches_request(spec.request)
            and (self.name is None or fnmatchcase(job_name(job), as_glob(self.name)))
            and (self.job_group is None or f"{spec.job_group}/".startswith(self.job_group.rstrip("/") + "/"))
            and (self.ended_after is None or job.outcome is None or job.outcome.ended >= self.ended_after)
            and (
                self.hosts is None
                or (job.run is not None and any(bucket.host in self.hosts for bucket in job.run.allocation.buckets))
            )
        )

    def matches_request(self, request: Request) -> bool:
        return (
            (self.users is None or request.user in self.users)
            and (self.queue is None or request.queue == self.queue)
            and (self.project is None or request.project == self.project)
            and (self.application is None or request.application == self.application)
            and (self.advance_reservation is None or request.advance_reservation == self.advance_reservation)
        )


class Search(Struct, frozen=True):
    """A filter for the paged job listings of the API and the dashboard."""

    id: Annotated[int, Meta(ge=0, lt=2**62)] | None = None
    user: str | None = None
    states: frozenset[State] = frozenset(State)
    queue: str | None = None
    project: str | None = None
    host: str | None = None
    text: str = ""  # in the name, in either case. `matches` leaves it out, because it depends on who asks

    def elements(self) -> tuple[str, Indices | None]:
        """The name and the indices of a text such as `arr[63]` or `arr[60-70]`. Other text has no indices."""
        match = _ELEMENTS.search(self.text)
        if not match or (first := int(match[1])) > (last := int(match[2] or first)):
            return self.text, None
        return self.text[: match.start()], Indices(((first, last, 1),))

    def matches(self, job: Job) -> bool:
        request = job.spec.request
        return (
            job.state in self.states
            and (self.user is None or request.user == self.user)
            and (self.queue is None or request.queue == self.queue)
            and (self.project is None or request.project == self.project)
            and (self.id is None or job.id == self.id)
            and (self.host is None or (job.run is not None and self.host in job.run.allocation.tasks_by_host()))
        )


def job_name(job: Job) -> str:
    """Return the job's name without array indices, or its command if it has no name."""
    return job.spec.name or ("" if job.spec.array else job.spec.program.command.decode(errors="backslashreplace"))


def as_glob(pattern: str) -> str:
    """A glob, for fnmatch or SQLite, in which only `*` is special."""
    return pattern.replace("[", "[[]").replace("?", "[?]")
