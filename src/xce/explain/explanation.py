"""The result of `xce why`. The fields are its JSON keys. Times are seconds, and sizes are bytes."""

from msgspec import Struct

from xce.model.job import State
from xce.model.licences import OtherHolder


class Cause(Struct, frozen=True):
    """One reason why a job is pending or suspended."""

    code: str
    text: str
    hosts: int = 0  # how many it rules out
    where: str = ""  # the branch and term


class Advice(Struct, frozen=True):
    """A change that would help the job, with the command that makes it."""

    text: str
    command: str


class Holder(Struct, frozen=True):
    """A running job that holds what the job waits for."""

    job: str
    user: str
    holds: str
    until: float | None


class Place(Struct, frozen=True):
    """A pending job's place in the order of scheduling."""

    ahead: int  # jobs that a session considers before it
    text: str
    rule: str  # its queue's priority and picker, and what the picker makes of it


class Pick(Struct, frozen=True):
    """One host's eligibility for the job, with its score or the reason for its rejection."""

    host: str
    system: int  # the host's place in the configuration
    eligible: bool
    text: str  # its explained score, or why it is rejected
    where: str = ""


class Wait(Struct, frozen=True):
    """How long the job has waited for one cause."""

    cause: str
    text: str
    seconds: float


class Use(Struct, frozen=True):
    """What the job requested of one resource, and what it used."""

    resource: str  # mem, time or cpu
    asked: float | None
    used: float | None


class Receipt(Struct, frozen=True):
    """Where a started job ran, what it used, what happened to it and how it ended."""

    hosts: dict[str, int]
    choice: str  # why the first host won
    use: list[Use]
    events: list[str]
    ending: str
    container: str = ""  # its image and runtime, and where they came from


class PredictedAmount(Struct, frozen=True):
    """A predicted run time or amount of memory, and the finished jobs that it comes from."""

    value: int
    jobs: int
    basis: str  # what they share with the job: array, command, name_and_request, name, request or user


class Predicted(Struct, frozen=True):
    """What an unfinished job is expected to need. None means that too few similar jobs have finished."""

    text: str
    run_time: PredictedAmount | None
    memory: PredictedAmount | None


class FailureGroup(Struct, frozen=True):
    """A failed job, or the elements of an array or items of a sweep that failed in the same way."""

    text: str
    count: int
    indices: str  # the first few ranges; empty for a plain job
    example: str  # whose stderr is shown: "7", "7[3]" or "item 3"
    stderr: list[str]  # its last lines, with control characters escaped


class BetterMemory(Struct, frozen=True):
    """A smaller memory request that similar jobs justify."""

    asked: int
    better: int
    requirement: str
    applied: bool  # XCE will reserve only this much
    text: str
    command: str  # that changes a waiting job's request; else empty


class Explanation(Struct, kw_only=True):
    """Why a job is pending and when it may start or, once it has started, what became of it."""

    job: str
    state: State
    summary: str
    never: bool = False
    reasons: list[Cause] = []
    advice: list[Advice] = []
    start_estimate: float | None = None
    estimate_basis: str = ""  # what the estimate assumes, or why there is none
    never_reasons: list[Cause] = []  # on the idle cluster
    holders: list[Holder] = []
    place: Place | None = None
    waits: list[Wait] = []
    receipt: Receipt | None = None
    notes: list[str] = []
    picks: list[Pick] = []
    other_holders: list[OtherHolder] = []  # of licences
    failures: list[FailureGroup] = []  # most common first
    next_step: Advice | None = None  # after a failure, or for a dependency that can never be met
    prediction: Predicted | None = None
    better_memory: BetterMemory | None = None
