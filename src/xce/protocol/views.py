"""What the Python API and the dashboard see of a cluster. Times are seconds since 1970, and sizes are bytes."""

from msgspec import Struct


class Job(Struct, frozen=True, kw_only=True, gc=False):
    """A job, an array, or some of an array's elements, at the time of the request."""

    id: int
    label: str  # "7", "7[3]" or "7[4-100]"
    name: str
    user: str
    queue: str
    project: str
    state: str  # PEND, PSUSP, RUN, USUSP, SSUSP, DONE or EXIT
    tasks: int  # of one element: those that it got, or else those of -n
    submitted: float
    elements: dict[str, int] = {}  # by state; empty outside arrays
    items: dict[str, int] = {}  # of a sweep: total, done and failed
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    term: str | None = None  # why XCE ended it, such as TERM_MEMLIMIT
    hosts: dict[str, int] = {}  # tasks on each
    run_time: float = 0.0
    cpu_time: float = 0.0
    peak_mem: int = 0
    requirement: str = ""
    starts: int = 0  # so far; after a requeue, `started` and the figures above are of the latest run only
    host_unavailable: bool = False  # so `state` is the last that was known, and bjobs says UNKWN
    # None unless the caller is its owner or an administrator:
    command: str | None = None
    cwd: str | None = None
    stdout_file: str | None = None  # as -o names it; also None without -o, and for several elements
    stderr_file: str | None = None

    @property
    def finished(self) -> bool:
        return self.state in ("DONE", "EXIT")

    def __hash__(self) -> int:
        return hash(self.label)


class Event(Struct, frozen=True, kw_only=True, gc=False):
    """A change of state of a job, or of some of an array's elements."""

    cursor: str
    time: float
    id: int
    label: str
    user: str
    state: str
    exit_code: int | None = None


class Host(Struct, frozen=True, kw_only=True, gc=False):
    """A host, with what it has and what is still free of that."""

    name: str
    status: str  # as `bhosts -w` shows it: ok, unavail, or closed_ and a cause, such as closed_Full
    slots: int
    free_slots: int
    mem: int
    free_mem: int  # what jobs can still reserve
    gpus: int
    free_gpus: int


class Queue(Struct, frozen=True, kw_only=True, gc=False):
    """A queue, with the number of its unfinished jobs."""

    name: str
    priority: int
    open: bool  # whether it accepts jobs
    active: bool  # whether it starts them
    jobs: dict[str, int]  # by state, with every unfinished state as a key. Each element of an array counts

    def __hash__(self) -> int:
        return hash(self.name)


class SweepItem(Struct, frozen=True, gc=False):
    """The result of one item of a sweep."""

    number: int  # from 1
    ok: bool = True
    exit_code: int | None = 0
    stdout: str = ""
    stderr: str = ""


class RerunGroup(Struct, frozen=True, kw_only=True):
    """Elements or items that run again with the same limits."""

    job: str  # "7" or "7[2,5-9]"
    count: int
    mem_limit: int | None
    run_limit: int | None
    requirement: str
    text: str  # what was changed, and why; empty if nothing was


class Rerun(Struct, frozen=True, kw_only=True):
    """What a rerun did."""

    id: int  # of the job that now waits: the same job, or a sweep's copy
    count: int  # jobs, elements or items
    summary: str
    groups: list[RerunGroup] = []
    notes: list[str] = []
