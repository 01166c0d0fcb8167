"""The job record, which the controller changes and the journal stores.

These structures are stored by field name: add fields with defaults, and never rename one.
"""

from enum import StrEnum

from msgspec import Struct, field

from xce.model.dependency import Condition
from xce.model.hooks import Hook
from xce.model.indices import Indices
from xce.model.spec import JobSpec
from xce.model.sweep import Chunk, SweepProgress


class State(StrEnum):
    """A job's state, as bjobs shows it."""

    PEND = "PEND"
    PSUSP = "PSUSP"  # held before it started
    RUN = "RUN"
    USUSP = "USUSP"  # stopped by a user
    SSUSP = "SSUSP"  # stopped by the scheduler
    DONE = "DONE"
    EXIT = "EXIT"


WAITING = frozenset({State.PEND, State.PSUSP})
STARTED = frozenset({State.RUN, State.USUSP, State.SSUSP})
FINISHED = frozenset({State.DONE, State.EXIT})


class Term(StrEnum):
    """LSF's termination reason: why XCE ended a job."""

    OWNER = "TERM_OWNER"
    ADMIN = "TERM_ADMIN"
    RUNLIMIT = "TERM_RUNLIMIT"
    MEMLIMIT = "TERM_MEMLIMIT"
    CPULIMIT = "TERM_CPULIMIT"
    SWAP = "TERM_SWAP"
    PROCESSLIMIT = "TERM_PROCESSLIMIT"
    THREADLIMIT = "TERM_THREADLIMIT"
    DEADLINE = "TERM_DEADLINE"
    PREEMPT = "TERM_PREEMPT"
    REQUEUE = "TERM_REQUEUE_OWNER"
    CWD_NOTEXIST = "TERM_CWD_NOTEXIST"
    PRE_EXEC_FAIL = "TERM_PRE_EXEC_FAIL"
    ORPHAN = "TERM_ORPHAN_SYSTEM"
    LOST = "TERM_ZOMBIE"  # its launcher or its host went away

    @property
    def meaning(self) -> str:
        """LSF's description, which scripts search for in listings and job reports."""
        return _MEANINGS[self]


CLIENT_LOST = "Its bsub"  # how the detail of an interactive job's TERM_ZOMBIE begins, if its client did not return

_MEANINGS = {
    Term.OWNER: "job killed by owner",
    Term.ADMIN: "job killed by root or an administrator",
    Term.RUNLIMIT: "job killed after reaching LSF run time limit",
    Term.MEMLIMIT: "job killed after reaching LSF memory usage limit",
    Term.CPULIMIT: "job killed after reaching LSF CPU usage limit",
    Term.SWAP: "job killed after reaching LSF swap usage limit",
    Term.PROCESSLIMIT: "job killed after reaching LSF process limit",
    Term.THREADLIMIT: "job killed after reaching LSF thread limit",
    Term.DEADLINE: "job killed after deadline expires",
    Term.PREEMPT: "job killed after preemption",
    Term.REQUEUE: "job killed and requeued by owner",
    Term.CWD_NOTEXIST: "current working directory is not accessible or does not exist on the execution host",
    Term.PRE_EXEC_FAIL: "job killed after its pre-execution command failed",
    Term.ORPHAN: "job killed because its dependency can never be satisfied",
    Term.LOST: "job exited while its execution host was unavailable",
}


class Stored(Struct, omit_defaults=True, frozen=True, gc=False):
    """The base class of the immutable parts of a job record."""


class Hold(Stored, frozen=True):
    """A reserved amount of one resource. If it changes over time, `phases` has (amount, seconds or None, decay)."""

    resource: str
    amount: int
    phases: tuple[tuple[int, int | None, bool], ...] = ()


class Bucket(Stored, frozen=True):
    """A job's tasks on one host, with their resources. Each term of a compound requirement has its own buckets."""

    host: str
    tasks: int
    slots: int  # more than `tasks` where the job has the host to itself
    holds: tuple[Hold, ...] = ()
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    cpus: tuple[int, ...] = ()  # hardware threads that no other pinned job gets
    pinned: tuple[tuple[int, ...], ...] = ()  # the threads that each task may run on
    memory_nodes: tuple[int, ...] = ()  # NUMA nodes that memory must come from; empty: any


class Allocation(Stored, frozen=True):
    """The hosts and resources that the scheduler gave a job."""

    buckets: tuple[Bucket, ...]  # the job's command runs on the first one's host
    shared: tuple[Hold, ...] = ()
    requirement: str = ""  # the branch that was placed, merged with the queue's

    @property
    def tasks(self) -> int:
        return sum([bucket.tasks for bucket in self.buckets])

    @property
    def memory(self) -> int:
        """The bytes that it reserves on all of its hosts."""
        return sum([hold.amount for bucket in self.buckets for hold in bucket.holds if hold.resource == "mem"])

    def tasks_by_host(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for bucket in self.buckets:
            if bucket.tasks:
                counts[bucket.host] = counts.get(bucket.host, 0) + bucket.tasks
        return counts


class Choice(Stored, frozen=True):
    """Why the first host was chosen: the terms of its score, or the `order[]` keys that ranked it."""

    ranked_by: str
    values: tuple[float, ...]


class LicenceUse(Stored, frozen=True):
    """The most of a licence that any poll of its server found checked out by a job, in the units of `Hold`."""

    resource: str
    most: int


class Run(Stored, frozen=True):
    """One execution attempt of a job: its start time and allocation."""

    started: float
    allocation: Allocation
    choice: Choice | None = None
    requeue_exit_values: str = ""  # the job's, its profile's or its queue's, for LSB_EXIT_REQUEUE
    forced_by: str = ""  # the administrator who started it with brun
    ignores_run_windows: bool = False  # brun -f
    signalled_until: float = 0.0  # the -s signal was sent for the closed run window that ends at this time
    licences: tuple[LicenceUse, ...] = ()  # of those that it reserved; missing until a poll could judge
    earlier_checkouts: tuple[str, ...] = ()  # ids of those that its user had on its hosts before it started
    is_last_try: bool = False  # no requeue is left for `requeue_exit_values`
    hooks: tuple[Hook, ...] = ()  # its queue's and its profile's
    hard_limits: tuple[tuple[str, int], ...] = ()  # its queue's per-process maxima, as ("STACK", bytes)
    # Set if right-sizing lowered its reservation. Both are bytes on all of its hosts.
    asked_mem: int = 0
    predicted_mem: int = 0  # what it reserved at its start; the allocation grows from there


class MemorySeries(Struct, frozen=True, gc=False, array_like=True):
    """A run's memory use on all of its hosts over time: the peak of each interval, in one byte."""

    interval: int  # seconds
    seconds: float  # from the start to the latest sample, so the last interval may be partial
    peak: int  # bytes
    levels: bytes  # in 255ths of `peak`

    @classmethod
    def of(cls, interval: int, seconds: float, peaks: list[int]) -> "MemorySeries":
        peak = max(peaks)
        return cls(interval, seconds, peak, bytes([round(255 * each / (peak or 1)) for each in peaks]))

    def samples(self) -> list[tuple[float, float, int]]:
        """Each interval's start, end and bytes."""
        return [
            (place * self.interval, min((place + 1) * self.interval, self.seconds), self.peak * level // 255)
            for place, level in enumerate(self.levels)
        ]


class Usage(Stored, frozen=True):
    """A job's measured resource usage. Sizes are in bytes."""

    cpu_time: float = 0.0
    mem: int = 0
    peak_mem: int = 0
    processes: int = 0
    pid: int = 0
    avg_mem: int = 0  # over the time that it has run; 0: not measured
    swap: int = 0  # bytes that are swapped out
    peak_swap: int = 0
    threads: int = 0
    mem_series: MemorySeries | None = None  # kept by the first host, which repeats all of it in each report

    @classmethod
    def total(cls, usages: "list[Usage]") -> "Usage":
        """A job's usage over its hosts."""
        mem = sum(usage.mem for usage in usages)
        peak = max([mem, *(usage.peak_mem for usage in usages)])
        swap = sum(usage.swap for usage in usages)
        return cls(
            cpu_time=sum(usage.cpu_time for usage in usages),
            mem=mem,
            peak_mem=peak,
            processes=sum(usage.processes for usage in usages),
            avg_mem=min(peak, sum(usage.avg_mem for usage in usages)),
            swap=swap,
            peak_swap=max([swap, *(usage.peak_swap for usage in usages)]),
            threads=sum(usage.threads for usage in usages),
        )


class Outcome(Stored, frozen=True):
    """How a job's attempt ended."""

    ended: float
    exit_code: int | None = None  # 128 + n after signal n; None if the command never ran
    signal: int | None = None
    term: Term | None = None
    detail: str = ""  # a sentence on the cause: the limit and the peak, the file that could not be opened
    host_fault: bool = False  # it failed to start because of the host, not because of the submission
    stderr: bytes = b""  # the end of what a failed job wrote there. Only its owner and the administrators may read it


class EventKind(StrEnum):
    """The kinds of event in a job's history."""

    HELD = "held"
    RELEASED = "released"
    STOPPED = "stopped"
    PREEMPTED = "preempted"
    RESUMED = "resumed"
    SIGNALLED = "signalled"
    KILLED = "killed"
    MODIFIED = "modified"
    SWITCHED = "switched"
    MOVED = "moved"
    STARTED = "started"  # of an earlier attempt; the latest is in `Job.run`
    ENDED = "ended"  # of a finished job that was then requeued
    REQUEUED = "requeued"


class Event(Stored, frozen=True):
    """One entry in a job's history, as `bhist -l` shows it."""

    time: float
    what: EventKind
    state: State  # after it
    by: str = ""  # a user, or the job that preempted this one
    detail: str = ""


class Ending(Stored, frozen=True):
    """A pending request to terminate a started job, kept until its processes have exited."""

    term: Term
    then: State  # EXIT, DONE (`bkill -d`), or PEND or PSUSP to requeue
    detail: str = ""
    by: str = ""  # the user who asked for it


class Message(Stored, frozen=True):
    """A text that bpost or bstatus has posted to a job."""

    index: int
    user: str
    time: float
    text: str


class Job(Struct, omit_defaults=True, gc=False):
    """A job record: a plain job, one array element, or several elements that still share one history.

    A record that has started always stands for one element.
    """

    id: int
    spec: JobSpec
    submitted: float
    indices: Indices | None = None
    state: State = State.PEND
    rank: int = 0  # queue position from btop or bbot; 0: ordered by id
    condition: Condition | None = None  # the dependency with names turned into ids, until it is met
    attempt: int = 0  # starts so far
    retries: int = 0  # of those, the automatic retries after a failure
    run: Run | None = None
    usage: Usage | None = None
    paused: float = 0.0  # seconds of this run spent suspended, up to the last resumption
    ending: Ending | None = None
    outcome: Outcome | None = None
    events: tuple[Event, ...] = ()  # the latest MAX_EVENTS
    waits: tuple[tuple[str, float], ...] = ()  # seconds spent waiting, by cause
    progress: SweepProgress | None = field(default=None, name="tally")  # set on a sweep
    chunk: Chunk | None = field(default=None, name="lease")  # set on the hidden records that run a sweep's items
    restarted: bool = False  # it was last requeued because its host was lost
    pre_exec_failures: int = 0  # in a row
    retry_at: float | None = None  # after a failure, it does not start again before this time
    messages: tuple[Message, ...] = ()  # by index

    @property
    def index(self) -> int:
        """The first element's index, or 0 outside arrays."""
        return 0 if self.indices is None else self.indices.runs[0][0]

    @property
    def key(self) -> tuple[int, int]:
        """The record's unique key. It uses the last index, which does not change as the first elements start."""
        return (self.id, 0 if self.indices is None else self.indices.runs[-1][1])

    @property
    def count(self) -> int:
        return 1 if self.indices is None else len(self.indices)

    @property
    def label(self) -> str:
        """`7`, `7[3]` or `7[4-100]`."""
        return str(self.id) if self.indices is None or self.chunk else f"{self.id}[{self.indices}]"

    @property
    def container_name(self) -> str:
        """The name of a started job's container. The start time tells apart attempts, and the jobs of two clusters."""
        assert self.run
        return f"job.{self.id}{f'.{self.index}' if self.index else ''}.{int(self.run.started * 1000):x}"

    def run_time(self, now: float) -> float:
        """Seconds that the latest attempt has run, less suspensions."""
        if self.run is None:
            return 0.0
        until = self.outcome.ended if self.outcome else self.suspended_since or now
        return max(0.0, until - self.run.started - self.paused)

    @property
    def preempted(self) -> bool:
        """Whether the scheduler has suspended it and taken its slots. A later bstop does not change that."""
        if self.state is not State.USUSP:
            return self.state is State.SSUSP
        return next((e.state for e in reversed(self.events) if e.state is not State.USUSP), None) is State.SSUSP

    @property
    def suspended_since(self) -> float | None:
        since = None
        if self.state in (State.USUSP, State.SSUSP):
            for event in reversed(self.events):
                if event.state not in (State.USUSP, State.SSUSP):
                    break
                since = event.time
        return since


MAX_EVENTS = 64
OUTGROWN = "It outgrew its predicted memory"  # begins the event of a job that was suspended for that
