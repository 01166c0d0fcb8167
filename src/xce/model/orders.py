"""What passes between the controller and a worker. An order leaves only once its cause is durable."""

from typing import NamedTuple

from msgspec import Struct

from xce.model.job import Job, Outcome, Term, Usage
from xce.model.sweep import Results


class AttemptId(NamedTuple):
    job: int
    element: int  # the array index, or 0
    attempt: int

    @classmethod
    def of(cls, job: Job) -> "AttemptId":
        return tuple.__new__(cls, (job.id, job.index, job.attempt))  # several times faster than calling the class


class _Message(Struct, frozen=True, gc=False):
    attempt: AttemptId


class Launch(_Message, frozen=True, tag="Launch"):
    job: Job


class Terminate(_Message, frozen=True, tag="Terminate"):
    """Catchable signals first, then KILL."""

    term: Term
    detail: str = ""
    hosts: tuple[str, ...] = ()  # where to send it, for a job that is already recorded as finished


class Signal(_Message, frozen=True, tag="Signal"):
    number: int


class Suspend(_Message, frozen=True, tag="Suspend"):
    """Stop every process, and the run limit's clock."""


class Resume(_Message, frozen=True, tag="Resume"):
    pass


class SetLimits(_Message, frozen=True, tag="SetLimits"):
    run_limit: int | None
    mem_limit: int | None


class Recall(_Message, frozen=True, tag="Recall"):
    """End a lease after the item that is running."""


Order = Launch | Terminate | Signal | Suspend | Resume | SetLimits | Recall


class Running(_Message, frozen=True, tag="Running"):
    usage: Usage
    items: int = 0  # that a lease has run so far
    is_urgent: bool = False  # another host needs it, to hold the job to its limits or to write its report


class Ended(_Message, frozen=True, tag="Ended"):
    """Sent when no process is left and the job's files are complete, and again until it is acknowledged."""

    outcome: Outcome
    usage: Usage
    results: Results | None = None  # a lease's


Report = Running | Ended
