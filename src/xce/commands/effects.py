"""How a command talks to the shell that runs it.

A command is a generator: it yields effects, is sent each one's answer, and returns its exit code. The daemon and the
simulator's shell both drive these generators. The daemon performs no effect until all that the command has changed is
durable, and serves others between two effects, so a long listing comes as many `Out`s.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.selection import JobRef, Selection


@dataclass(frozen=True, slots=True)
class Call:
    """One run of a command. Text that is not UTF-8 is carried, here and in effects, by `surrogateescape`."""

    command: str
    argv: list[str]
    user: str
    host: str
    cwd: str = "/"
    environment: Mapping[str, str] = field(default_factory=dict)
    umask: int = 0o022
    stdin_is_terminal: bool = False
    stderr_is_terminal: bool = False
    key: str | None = None  # the same in a client's retries
    conf_dir: str = ""  # where the cluster keeps lsf.conf
    leader: str | None = None  # the machine that leads a cluster of many
    config_file: str | None = None  # a private cluster's, whether it exists yet or not
    from_api: bool = False  # the Python API runs it, and still knows a job after its clean period


@dataclass(frozen=True, slots=True)
class Out:
    text: str


@dataclass(frozen=True, slots=True)
class Err:
    text: str
    cause: XceError | None = field(default=None, compare=False)  # the refusal that it tells of


@dataclass(frozen=True, slots=True)
class Read:
    """Have the client read a regular file, or its standard input if `path` is None.

    Answer: the first `limit` bytes, or a str that says why it cannot be read.
    """

    path: str | None
    limit: int


class NotExecutable(bytes):
    """The answer to a `Read` of a file that the user may read but not run."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Sleep until one of these jobs changes, or the cluster's clock reaches `until`. Callers check and wait again."""

    jobs: frozenset[int]
    until: float | None = None
    is_over: Callable[[], bool] = lambda: True  # if it says no after a change, the sleep may go on


@dataclass(frozen=True, slots=True)
class Peek:
    """Copy what a started job has written to the client's stdout; with `follow`, until the job ends.

    Answer: None, or a str that says why it cannot be read.
    """

    job: Job
    stream: Literal["stdout", "stderr"]
    follow: bool = False
    last: int = 0  # begin this many bytes before the end; 0: at the beginning


@dataclass(frozen=True, slots=True)
class Attach:
    """Connect the client to an interactive job until it ends. The job is killed if the client goes away first."""

    job: Job


@dataclass(frozen=True, slots=True)
class Reconfigure:
    """Read the configuration file again. Answer: None, or a str that says what is wrong with it."""

    check_only: bool = False  # leave the running configuration as it is


@dataclass(frozen=True, slots=True)
class ReadStatistics:
    """Ask for the daemon's own figures. Answer: `Statistics`, or None in the simulator."""

    finished_since: float | None = None  # None: do not count finished jobs


class Rate(NamedTuple):
    """Events in the last sample period, the most, fewest and mean in one period, and the total."""

    current: int
    max: int
    min: int
    avg: int
    total: int


@dataclass(frozen=True, slots=True)
class Statistics:
    started: float
    pid: int
    client_hosts: int  # machines in touch that run no jobs
    finished: int
    period: int  # seconds in a sample period
    rates: Mapping[str, Rate]
    open_files: int
    max_open_files: int


StartTimes = Mapping[tuple[int, int], float]  # by job id and array index, which is 0 outside arrays


@dataclass(frozen=True, slots=True)
class EstimateStarts:
    """Simulate when these pending jobs will start. Answer: the `StartTimes` that were found in time, or None."""

    selection: Selection
    refs: tuple[JobRef, ...]  # empty: every job of the selection
    seconds: float  # of CPU time that the simulation may take


Effect = EstimateStarts | Out | Err | Read | Wait | Peek | Attach | Reconfigure | ReadStatistics
Steps = Generator[Effect, Any, int]
