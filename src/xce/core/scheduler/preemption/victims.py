"""The running jobs that can be preempted, in order of the work that would be lost."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import merge
from operator import attrgetter

from msgspec import Struct

from xce.config.schema import Config, Queue
from xce.core.scheduler.resources.end_times import RunningJob
from xce.core.scheduler.resources.ledger import SLOTS, Charges, ChargeTotals, Ledger
from xce.model.job import State

_Key = tuple[float, int]  # when it would have started had it never paused, and its number, negated
_CHEAPEST = attrgetter("cost", "running_job.number")


class Victim(Struct, frozen=True, eq=False, gc=False):
    """A running job that could be preempted, with what that would free and cost."""

    running_job: RunningJob
    requeue: bool  # it must end first, to be requeued or for good
    frees: Charges
    work: float  # slot-seconds done so far

    @property
    def cost(self) -> tuple[float, float]:
        """The work that is lost, then the work that is paused."""
        return (self.work * self.requeue, self.work)


def _ends_when_preempted(queue: Queue) -> bool:
    return queue.when_preempted == "requeue" or "preempt" in queue.terminate_when


class VictimIndex:
    """The preemptable running jobs, by queue, number of tasks and start time.

    Of two jobs with as many tasks, the later one has always done less work, so the order never needs updating.
    """

    def __init__(self, config: Config, live: Ledger) -> None:
        self._config = config
        self.queues = {lower.name: lower for queue in config.queues.values() for lower in self._below(queue)}
        self._by_size: dict[str, defaultdict[int, list[tuple[_Key, RunningJob]]]] = {}
        self._frees: dict[str, ChargeTotals] = {}
        self._places: dict[RunningJob, tuple[str, int, _Key]] = {}
        for name in self.queues:
            self._by_size[name], self._frees[name] = defaultdict(list), ChargeTotals(live)

    def _below(self, queue: Queue) -> list[Queue]:
        named = (self._config.queues[name] for name in dict.fromkeys(queue.preempts))
        return [lower for lower in named if lower.priority < queue.priority]

    def add(self, running_job: RunningJob) -> None:
        job, queue = running_job.job, running_job.job.spec.request.queue
        if queue not in self.queues or job.state is not State.RUN or job.ending or job.spec.program.interactive:
            return
        assert job.run
        if job.run.forced_by:
            return
        tasks, key = job.run.allocation.tasks, (job.run.started + job.paused, -running_job.number)
        self._places[running_job] = (queue, tasks, key)
        insort(self._by_size[queue][tasks], (key, running_job))
        self._frees[queue].add(self._given_up(running_job, queue))

    def discard(self, running_job: RunningJob) -> None:
        if running_job in self._places:
            queue, tasks, key = self._places.pop(running_job)
            alike = self._by_size[queue][tasks]
            del alike[bisect_left(alike, (key,))]
            self._frees[queue].add(self._given_up(running_job, queue), -1)

    def follow_memory(self, running_job: RunningJob, change: Charges) -> None:
        """Follow a change in a job's charge for the memory that it uses beyond its reservation."""
        queue = running_job.job.spec.request.queue
        if running_job in self._places and _ends_when_preempted(self.queues[queue]):
            self._frees[queue].add(change)

    def _given_up(self, running_job: RunningJob, queue: str) -> Charges:
        """What preemption frees: everything if the job is ended, and only its slots if it is suspended."""
        if _ends_when_preempted(self.queues[queue]):
            return running_job.charges
        return [charge for charge in running_job.charges if charge[0] == SLOTS]

    def cheapest_first(self, by: Queue, now: float) -> Iterable[Victim]:
        """The jobs that queue `by` may preempt, in order of cost."""
        groups = ((lower, tasks) for lower in self._below(by) for tasks in self._by_size[lower.name])
        return merge(*(self._alike(lower, tasks, now) for lower, tasks in groups), key=_CHEAPEST)

    def suspendable(self, running_jobs: Iterable[RunningJob], now: float) -> list[Victim]:
        """Those of these jobs that can be suspended, whatever their queues, in order of cost."""
        victims = []
        for running_job in dict.fromkeys(running_jobs):
            job = running_job.job
            if (
                job.run
                and job.state is State.RUN
                and not (job.ending or job.spec.program.interactive or job.run.forced_by)
            ):
                slots = [charge for charge in running_job.charges if charge[0] == SLOTS]
                victims.append(Victim(running_job, False, slots, job.run_time(now) * job.run.allocation.tasks))
        return sorted(victims, key=_CHEAPEST)

    def _alike(self, queue: Queue, tasks: int, now: float) -> Iterator[Victim]:
        requeue = _ends_when_preempted(queue)
        for (began, _), running_job in reversed(self._by_size[queue.name][tasks]):
            yield Victim(running_job, requeue, self._given_up(running_job, queue.name), (now - began) * tasks)

    def __bool__(self) -> bool:
        return bool(self._places)

    def free_all(self, ledger: Ledger, by: Queue | None = None) -> None:
        """Give a ledger what preempting every victim of queue `by`, or of every queue, would free."""
        for lower in self._below(by) if by else self.queues.values():
            self._frees[lower.name].give_to(ledger)
