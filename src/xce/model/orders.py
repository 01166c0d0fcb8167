"""Orders from the controller to a host, and the host's reports back.

An order is sent only after the change that caused it is committed to the journal.
"""

from typing import NamedTuple

from msgspec import Struct

from xce.model.job import Job, Outcome, Term, Usage
from xce.model.sweep import Results


class AttemptId(NamedTuple):
    """Identifies one run of a job or array element. A requeued job gets a new attempt number."""

    job: int
    element: int  # the array index, or 0
    attempt: int

    @classmethod
    def of(cls, job: Job) -> "AttemptId":
        return tuple.__new__(cls, (job.id, job.index, job.attempt))  # several times faster than calling the class


class _Message(Struct, frozen=True, gc=False):
    attempt: AttemptId


class Launch(_Message, frozen=True, tag="Launch"):
    """Start the job."""

    job: Job


class Terminate(_Message, frozen=True, tag="Terminate"):
    """End the job: catchable signals first, then KILL."""

    term: Term
    detail: str = ""
    hosts: tuple[str, ...] = ()  # where to send it, for a job that is already recorded as finished
    requeues: bool = False  # for LSB_JOBPEND, in a job with hooks


class Signal(_Message, frozen=True, tag="Signal"):
    """Send a signal to all of the job's processes."""

    number: int


class Suspend(_Message, frozen=True, tag="Suspend"):
    """Stop every process, and the run limit's clock."""

    reasons: int = 0  # LSB_SUSP_REASONS, for a job with hooks


class Resume(_Message, frozen=True, tag="Resume"):
    """Continue a suspended job."""


class SetLimits(_Message, frozen=True, tag="SetLimits"):
    """Change a running job's run limit and memory limit, as bmod does."""

    run_limit: int | None
    mem_limit: int | None


class Recall(_Message, frozen=True, tag="Recall"):
    """End a sweep's chunk after its current item."""


Order = Launch | Terminate | Signal | Suspend | Resume | SetLimits | Recall


class Running(_Message, frozen=True, tag="Running"):
    """A periodic report of a running job's usage."""

    usage: Usage
    items: int = 0  # that a chunk has run so far
    is_urgent: bool = False  # the job has outgrown its reservation, or its first host needs it for limits or a report


class Ended(_Message, frozen=True, tag="Ended"):
    """A job's result. It is sent when no process is left and the files are complete, and resent until acknowledged."""

    outcome: Outcome
    usage: Usage
    results: Results | None = None  # a chunk's


Report = Running | Ended
