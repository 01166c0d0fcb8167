"""Running jobs, indexed by their expected end times."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter

from msgspec import Struct

from xce.core.scheduler.queue.fairshare import Account
from xce.core.scheduler.resources.ledger import Cap, Charges
from xce.model.job import Bucket, Job

_NUMBER = attrgetter("number")
_FEW_ENDS = 100  # inserting so many takes about as long as sorting them in


class RunningJob(Struct, eq=False, gc=False):
    """A started job, with what it holds and when it is expected to end."""

    job: Job
    number: int  # rises with each start
    buckets: tuple[Bucket, ...] = ()  # as it started
    charges: Charges = ()
    caps: Iterable[Cap] = ()  # the licences and limits among the charges
    end: float = 0.0
    used_mem: int = 0  # as last reported
    account: Account | None = None  # for fair share; None while the job is preempted
    slots: int = 0
    followed_on: int | None = None  # its host, if `follow_memory` has had it since it was last charged
    reserved_mem: int = 0  # there


class HostJobs(Struct, gc=False):
    """The running jobs that have slots on one host."""

    is_shared: bool  # whether some advance reservation has only part of it
    slots: dict[RunningJob, int] = {}
    totals: dict[tuple[str, float], int] = {}  # the calendar's sums over them, dropped at each change


class EndTimeIndex:
    """Running jobs in order of expected end. They are grouped by end, since many jobs share the same few limits."""

    def __init__(self) -> None:
        self._ends: list[float] = []  # rising
        self._new_ends: list[float] = []  # not yet among those
        self._due: dict[float, list[RunningJob]] = {}  # oldest first

    @property
    def ends(self) -> list[float]:
        """The expected ends, rising. They are sorted only now, since a restart or a reload adds all jobs at once."""
        if new := self._new_ends:
            if len(new) > _FEW_ENDS:
                self._ends += new
                self._ends.sort()
            else:
                for end in new:
                    insort(self._ends, end)
            new.clear()
        return self._ends

    def __bool__(self) -> bool:
        return bool(self._due)

    def __iter__(self) -> Iterator[RunningJob]:
        return chain.from_iterable(map(self._due.__getitem__, self.ends))

    def by_moment(self, now: float) -> Iterator[tuple[float, Iterable[RunningJob]]]:
        """Each expected end, with the jobs that end then. Overdue jobs are taken to end now."""
        if overdue := bisect_right(self.ends, now):
            yield now, chain.from_iterable(map(self._due.__getitem__, islice(self.ends, overdue)))
        for end in islice(self.ends, overdue, None):
            yield end, self._due[end]

    def first_with_slots(self, slots: int) -> float:
        """The first end by which jobs with this many slots in all are due, or else the last end. There must be one."""
        for end in self.ends:
            for running_job in self._due[end]:
                slots -= running_job.slots
            if slots <= 0:
                break
        return end

    def after(self, moment: float) -> Iterator[tuple[float, Iterable[RunningJob]]]:
        """As `by_moment`, for only the jobs that end later than this."""
        return ((end, self._due[end]) for end in islice(self.ends, bisect_right(self.ends, moment), None))

    def add(self, running_job: RunningJob) -> None:
        together = self._due.get(running_job.end)
        if together is None:
            self._due[running_job.end] = [running_job]
            self._new_ends.append(running_job.end)
        elif together[-1].number < running_job.number:
            together.append(running_job)
        else:
            insort(together, running_job, key=_NUMBER)

    def remove(self, running_job: RunningJob) -> None:
        together = self._due[running_job.end]
        if len(together) > 1:
            del together[bisect_left(together, running_job.number, key=_NUMBER)]
        else:
            ends = self.ends
            del self._due[running_job.end], ends[bisect_left(ends, running_job.end)]
