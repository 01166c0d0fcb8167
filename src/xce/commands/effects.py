"""Effects: the I/O that a command asks its runner to perform.

A command is a generator. It yields effects, is sent each one's answer, and returns its exit code. The daemon and the
simulator's shell both run these generators. The daemon performs an effect only once the command's changes are durable,
and it serves other clients between effects. A long listing is therefore yielded as many `Out` effects.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.selection import JobRef, Selection


@dataclass(frozen=True, slots=True)
class Call:
    """One invocation of a command. Non-UTF-8 bytes are preserved, here and in effects, with `surrogateescape`."""

    command: str
    argv: list[str]
    user: str
    host: str
    cwd: str = "/"
    environment: Mapping[str, str] = field(default_factory=dict)
    umask: int = 0o022
    stdin_is_terminal: bool = False
    stderr_is_terminal: bool = False
    key: str | None = None  # idempotency key: the same in each of a client's retries
    conf_dir: str = ""  # where the cluster keeps lsf.conf
    leader: str | None = None  # the leader's host name, in a shared cluster
    config_file: str | None = None  # a private cluster's configuration file, which may not exist yet
    from_api: bool = False  # called by the Python API, which still sees jobs after their clean period
    keywords: Mapping[str, str | int | bool] = field(default_factory=dict)  # for bmod: those of `Client.modify`
    resume: str | None = None  # the state of the last `ResumePoint`, or "". None: the client knows none
    resume_offset: int | None = None  # how far into its file a `Peek` had come since then


@dataclass(frozen=True, slots=True)
class Out:
    """Write to the client's stdout."""

    text: str


@dataclass(frozen=True, slots=True)
class Err:
    """Write to the client's stderr."""

    text: str
    cause: XceError | None = field(default=None, compare=False)  # the error that the text reports


@dataclass(frozen=True, slots=True)
class Read:
    """Have the client read a regular file, or its standard input if `path` is None.

    Answer: the first `limit` bytes, or a str that says why it cannot be read.
    """

    path: str | None
    limit: int


@dataclass(frozen=True, slots=True)
class ReadFiles:
    """Have the client read several files in one round trip. Answer: a list with what `Read` would give for each."""

    paths: tuple[str, ...]
    limit: int


class NotExecutable(bytes):
    """The answer to a `Read` of a file that the user may read but not run."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Sleep until one of these jobs changes, or the cluster's clock reaches `until`. Callers check and wait again."""

    jobs: frozenset[int]
    until: float | None = None
    is_over: Callable[[], bool] = lambda: True  # if it returns False after a change, the runner may keep sleeping


@dataclass(frozen=True, slots=True)
class Peek:
    """Copy what a started job has written to the client's stdout; with `follow`, until the job ends.

    Answer: None, or a str that says why it cannot be read.
    """

    job: Job
    stream: Literal["stdout", "stderr"]
    follow: bool = False
    last: int = 0  # begin this many bytes before the end; 0: at the beginning
    is_resumable: bool = False  # tell the client each piece's offset
    is_resumed: bool = False  # the client was cut off, so it waits for the job's host too
    resume_offset: int | None = None  # begin here instead


@dataclass(frozen=True, slots=True)
class ResumePoint:
    """Have the client outlast an outage from now on, and call again with `state`. Only if `Call.resume` is not None."""

    state: str
    until: float | None = None  # when the command times out
    interactive_job: int | None = None  # the job whose client this is


@dataclass(frozen=True, slots=True)
class Attach:
    """Connect the client to an interactive job until it ends. The job is killed if the client goes away first."""

    job: Job


@dataclass(frozen=True, slots=True)
class Reconfigure:
    """Read the configuration file again. Answer: None, or a str that says what is wrong with it."""

    check_only: bool = False  # leave the running configuration as it is
    by: str = ""  # for the audit log
    comment: str = ""


@dataclass(frozen=True, slots=True)
class ReadStatistics:
    """Read the daemon's counters. Answer: `Statistics`, or None in the simulator."""

    finished_since: float | None = None  # None: do not count finished jobs


class Rate(NamedTuple):
    """An event count for each sample period: the latest, maximum, minimum and mean, and the total."""

    current: int
    max: int
    min: int
    avg: int
    total: int


@dataclass(frozen=True, slots=True)
class Statistics:
    """The daemon's own counters, for badmin showstatus and perfmon."""

    started: float
    pid: int
    client_hosts: int  # connected hosts that run no jobs
    finished: int
    period: int  # seconds in a sample period
    rates: Mapping[str, Rate]
    open_files: int
    max_open_files: int


@dataclass(frozen=True, slots=True)
class ListHooks:
    """Have the client list the esubs and epsubs in a folder.

    Answer: a `HookListing`, a str that says why the folder cannot be read, or None in the simulator.
    """

    folder: str


class HookListing(NamedTuple):
    """The answer to `ListHooks`."""

    names: frozenset[str]
    method: str  # the caller's LSB_ESUB_METHOD


@dataclass(frozen=True, slots=True)
class RunHooks:
    """Have the client run esubs or epsubs, and show their stderr. Answer: a `HookResult` for each that ran."""

    key: str  # asked again with the same key, a client answers with the earlier results
    folder: str
    programs: list[tuple[str, ...]]  # each a file's name and its arguments
    parameters: str  # the content of LSB_SUB_PARM_FILE
    environment: Mapping[str, str]  # added to the client's own
    timeout: float  # seconds for each


@dataclass(frozen=True, slots=True)
class HookResult:
    """How one esub or epsub ended, and what it wrote."""

    name: str
    problem: str = ""  # why it failed, as the rest of a sentence that begins with its path
    is_aborted: bool = False  # it exited with LSB_SUB_ABORT_VALUE
    changes: str = ""  # the content of LSB_SUB_MODIFY_FILE
    variables: str = ""  # of LSB_SUB_MODIFY_ENVFILE


StartTimes = Mapping[tuple[int, int], float]  # by job id and array index, which is 0 outside arrays


@dataclass(frozen=True, slots=True)
class EstimateStarts:
    """Simulate when these pending jobs will start. Answer: the `StartTimes` that were found in time, or None."""

    selection: Selection
    refs: tuple[JobRef, ...]  # empty: every job of the selection
    seconds: float  # of CPU time that the simulation may take


Effect = (
    EstimateStarts
    | Out
    | Err
    | Read
    | ReadFiles
    | Wait
    | Peek
    | Attach
    | ResumePoint
    | Reconfigure
    | ReadStatistics
    | ListHooks
    | RunHooks
)
Steps = Generator[Effect, Any, int]
