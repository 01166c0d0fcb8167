"""A workload: the jobs to replay, from a log or from a running cluster."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from msgspec import Struct

from xce.model.prediction import StoredGroup
from xce.model.spec import DEFAULT_PROJECT, JobSpec
from xce.sim.spool import Spool

Progress = Callable[[float], None]  # takes the fraction that is done

NO_SIZE = "asked for no processor"
NO_TIME = "ran for no time"
NO_LENGTH = "had no run time"
NO_SUBMISSION = "had no submission time"
NOT_STARTED = "never started"
NOT_FINISHED = "had not finished"


class Element(Struct, array_like=True, gc=False):
    """The recorded run of one array element."""

    length: float
    exit_code: int
    peak_mem: int


class Arrival(Struct, array_like=True, omit_defaults=True, gc=False):
    """One job to submit in a replay, with its recorded run."""

    id: str
    submit: float
    length: float  # the seconds that it runs if no limit ends it
    tasks: int
    run_limit: int | None
    user: str
    queue: str = ""
    started: float | None = None  # in the log
    project: str = DEFAULT_PROJECT
    exit_code: int = 0
    requirement: str = ""
    peak_mem: int = 0
    spec: JobSpec | None = None  # of a live cluster's job, which is submitted as it was and under its own id
    elements: dict[int, Element] | None = None
    ending: str = ""  # a TERM_ name, or EXIT, if the log says that it failed and `exit_code` does not tell how
    name: str = ""
    command: str = ""
    application: str = ""
    job_group: str = ""
    hosts: dict[str, int] | None = None  # its tasks on each host, in the log


@dataclass
class Workload:
    """The arrivals in submission order, and what the reader learned about their log."""

    name: str
    arrivals: Spool[Arrival] = field(default_factory=lambda: Spool(Arrival, attrgetter("submit")))
    procs: int | None = None  # the size of the machine, if the log says
    utc_offset: float = 0  # seconds to add to its times to get local time
    dated: bool = False  # whether its times are dates rather than seconds from a start
    is_live: bool = False
    has_outcomes: bool = True  # exit codes, endings or peaks of memory
    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    skips_bad_lines: bool = False
    bad_lines: int = 0  # that were skipped
    predictions: list[StoredGroup] = field(default_factory=list)  # what a live cluster has learned

    def peak_use(self) -> int:
        """Return the most processors that were in use at once in the log."""
        steps = Spool(tuple[float, int], itemgetter(0, 1))
        used = peak = 0
        for arrival in self.arrivals:
            if arrival.started is not None:
                peak = max(peak, arrival.tasks)  # it may have run for under a second
                steps.add((arrival.started, arrival.tasks))
                steps.add((arrival.started + arrival.length, -arrival.tasks))
        for _, change in steps:
            used += change
            peak = max(peak, used)
        return peak


def spread(tasks: int, hosts: list[str]) -> dict[str, int] | None:
    """Divide a job's tasks evenly among its hosts, for a log that does not say how they were. None without hosts."""
    return {host: (tasks + place) // len(hosts) for place, host in enumerate(hosts)} or None
