"""Jobs on several hosts. A host other than the first gets a shepherd for the job, its part, at the first blaunch there.

Nothing of this is in the journal. A part's result stays unacknowledged until the job's end is durable, so a new leader
learns it all again from the hosts.
"""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from xce.cluster.leader.heartbeats import NodeChannel
from xce.core import Controller
from xce.model.errors import WrongState, XceError
from xce.model.job import Job, Term, Usage
from xce.model.orders import AttemptId, Ended, Launch, Order, Report, Running, Terminate
from xce.protocol.launcher import RemoteUsage, StartTask

if TYPE_CHECKING:
    from xce.cluster.leader.hosts import HostManager

ABSENT_TIMEOUT = 10  # seconds for which a job's end waits for a host that is out of touch

_OF_THE_WHOLE_JOB = (Term.MEMLIMIT, Term.CPULIMIT, Term.SWAP, Term.PROCESSLIMIT, Term.THREADLIMIT)


@dataclass
class MultiHostJob:
    first: str
    others: frozenset[str]
    usage: dict[str, Usage] = field(default_factory=dict)
    living: set[str] = field(default_factory=set)  # the hosts that have a part
    results: dict[str, Ended] = field(default_factory=dict)
    patient_until: float = 0.0


class MultiHostJobs:
    def __init__(self, controller: Controller, host_manager: "HostManager") -> None:
        self._controller, self._host_manager = controller, host_manager
        self._crews: dict[AttemptId, MultiHostJob] = {}

    def summon(self, job: Job, order: StartTask) -> None:
        crew = self._crew(job)
        if crew and (result := crew.results.get(order.host) or crew.results.get(crew.first)):
            raise WrongState(f"The job has ended on {order.host}. {result.outcome.detail}".rstrip())
        if self._host_manager.in_touch(order.host) is None:
            raise XceError(f"Host {order.host} does not answer")
        if crew and order.host in crew.others - crew.living:
            crew.living.add(order.host)
            self._send(order.host, *self._controller.orders_for(job))
        self._send(order.host, order)

    def take(self, host: str, job: Job, report: Report) -> bool:
        """Say whether the report was of a job on several hosts, whose acknowledgement is then left to this."""
        crew = self._crew(job)
        if crew is None or (host != crew.first and host not in crew.others):
            return False
        attempt = report.attempt
        crew.usage[host] = report.usage
        if isinstance(report, Ended):
            crew.results[host] = report
            crew.living.discard(host)
            if host == crew.first:
                crew.patient_until = time.monotonic() + ABSENT_TIMEOUT
                self._dismiss(attempt, *crew.living)
            elif report.outcome.term in _OF_THE_WHOLE_JOB:
                self._send(crew.first, Terminate(attempt, report.outcome.term, report.outcome.detail))
        if host != crew.first:
            others = [usage for name, usage in crew.usage.items() if name != crew.first]
            self._send(crew.first, RemoteUsage(attempt, Usage.total(others)))
        self._controller.report(Running(attempt, _total(crew, job)))
        self._review(attempt, crew)
        return True

    def relay(self, order: Order) -> None:
        crew = self._crews.get(order.attempt)
        for host in crew.living if crew else ():
            self._send(host, order)

    def adopt(self, session: NodeChannel) -> None:
        """Take the host's parts out of what it should no longer have, and tell them what they may have missed."""
        for attempt, each in self._crews.items():
            if attempt not in session.known:
                each.living.discard(session.name)
        for attempt in list(session.known):
            job = self._controller.running(attempt)
            crew = self._crew(job) if job else None
            if job and crew and session.name in crew.others:
                session.known.remove(attempt)
                if session.name not in crew.results:
                    crew.living.add(session.name)
                    orders = [order for order in self._controller.orders_for(job) if not isinstance(order, Launch)]
                    for order in [_dismissal(attempt)] if crew.first in crew.results else orders:
                        self._host_manager.hold(session, order)

    def review(self) -> None:
        for attempt, crew in list(self._crews.items()):
            self._review(attempt, crew)

    def _review(self, attempt: AttemptId, crew: MultiHostJob) -> None:
        if job := self._controller.running(attempt):
            if crew.first not in crew.results or any(self._awaits(crew, host) for host in crew.others):
                return
            self._controller.report(replace(crew.results[crew.first], usage=_total(crew, job)))
        del self._crews[attempt]
        self._dismiss(attempt, *crew.living)
        for host in crew.results:
            self._host_manager.acknowledge(host, [attempt])

    def _awaits(self, crew: MultiHostJob, host: str) -> bool:
        if self._host_manager.in_touch(host):
            return host in crew.living
        return host not in crew.results and time.monotonic() < crew.patient_until

    def _crew(self, job: Job) -> MultiHostJob | None:
        assert job.run
        buckets = job.run.allocation.buckets
        if len(buckets) == 1:
            return None
        attempt, first = AttemptId.of(job), buckets[0].host
        if attempt not in self._crews and (others := frozenset(bucket.host for bucket in buckets) - {first}):
            self._crews[attempt] = MultiHostJob(first, others)
        return self._crews.get(attempt)

    def _dismiss(self, attempt: AttemptId, *hosts: str) -> None:
        for host in hosts:
            self._send(host, _dismissal(attempt))

    def _send(self, host: str, *messages: object) -> None:
        """What finds no session is dropped: the host's next adoption repeats what still matters."""
        if session := self._host_manager.in_touch(host):
            for message in messages:
                if isinstance(message, Launch):  # with the job's environment, for battach
                    self._host_manager.launch(session, message)
                else:
                    self._host_manager.hold(session, message)


def _dismissal(attempt: AttemptId) -> Terminate:
    return Terminate(attempt, Term.LOST, "The job has ended.")


def _total(crew: MultiHostJob, job: Job) -> Usage:
    """What was counted under an earlier leader is not taken back while the hosts report again."""
    now, before = Usage.total(list(crew.usage.values())), job.usage or Usage()
    return replace(
        now,
        cpu_time=max(now.cpu_time, before.cpu_time),
        peak_mem=max(now.peak_mem, before.peak_mem),
        peak_swap=max(now.peak_swap, before.peak_swap),
        pid=crew.usage.get(crew.first, before).pid,
    )
