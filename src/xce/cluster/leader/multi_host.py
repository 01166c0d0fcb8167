"""Jobs that span several hosts.

The command runs on the first host. Each other host gets a shepherd for the job, called a part, at the first blaunch
there. Parts are not in the journal. Their results stay unacknowledged until the job's end is durable, so a new leader
rebuilds this state from the hosts.
"""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec.structs import replace

from xce.cluster.leader.node_channel import NodeChannel
from xce.core import Controller
from xce.model.errors import WrongState, XceError
from xce.model.job import Job, Term, Usage
from xce.model.orders import AttemptId, Ended, Launch, Order, Report, Running, Terminate
from xce.protocol.launcher import RemoteUsage, StartTask

ABSENT_TIMEOUT = 10  # seconds for which a job's end waits for an unreachable host

_JOB_WIDE_LIMITS = (Term.MEMLIMIT, Term.CPULIMIT, Term.SWAP, Term.PROCESSLIMIT, Term.THREADLIMIT)


class Sender(Protocol):
    """The part of `HostManager` that sends messages to hosts."""

    def ready_channel(self, name: str) -> NodeChannel | None: ...

    def launch(self, channel: NodeChannel, order: Launch) -> None: ...

    def enqueue(self, channel: NodeChannel, message: Any) -> None: ...

    def acknowledge(self, name: str, ended: list[AttemptId]) -> None: ...


@dataclass
class MultiHostJob:
    """The hosts of one running job, with the usage and results that each has reported."""

    first: str
    others: frozenset[str]
    usage: dict[str, Usage] = field(default_factory=dict)
    running_on: set[str] = field(default_factory=set)  # the hosts that have a part
    results: dict[str, Ended] = field(default_factory=dict)
    wait_until: float = 0.0


class MultiHostJobs:
    """Starts and ends the parts of multi-host jobs, and merges their reports into one for the controller."""

    def __init__(self, controller: Controller, host_manager: Sender) -> None:
        self._controller, self._host_manager = controller, host_manager
        self._jobs: dict[AttemptId, MultiHostJob] = {}

    def start_task(self, job: Job, order: StartTask) -> None:
        """Send a blaunch task to a host, first starting the job's part there if need be."""
        state = self._state_of(job)
        if state and (result := state.results.get(order.host) or state.results.get(state.first)):
            raise WrongState(f"The job has ended on {order.host}. {result.outcome.detail}".rstrip())
        if self._host_manager.ready_channel(order.host) is None:
            raise XceError(f"Host {order.host} does not answer")
        if state and order.host in state.others - state.running_on:
            state.running_on.add(order.host)
            self._send(order.host, *self._controller.orders_for(job))
        self._send(order.host, order)

    def take(self, host: str, job: Job, report: Report) -> bool:
        """Handle a report and return True if it is of a multi-host job. This class then acknowledges it."""
        state = self._state_of(job)
        if state is None or (host != state.first and host not in state.others):
            return False
        attempt = report.attempt
        state.usage[host] = report.usage
        if isinstance(report, Ended):
            state.results[host] = report
            state.running_on.discard(host)
            if host == state.first:
                state.wait_until = time.monotonic() + ABSENT_TIMEOUT
                self._end_parts(attempt, *state.running_on)
            elif report.outcome.term in _JOB_WIDE_LIMITS:
                self._send(state.first, Terminate(attempt, report.outcome.term, report.outcome.detail))
        if host != state.first:
            others = [usage for name, usage in state.usage.items() if name != state.first]
            self._send(state.first, RemoteUsage(attempt, Usage.total(others)))
        self._controller.report(Running(attempt, _total(state, job)))
        self._review(attempt, state)
        return True

    def relay(self, order: Order) -> None:
        """Pass an order for a job on to its parts."""
        state = self._jobs.get(order.attempt)
        for host in state.running_on if state else ():
            self._send(host, order)

    def reconcile(self, channel: NodeChannel) -> None:
        """Remove the host's valid parts from `channel.known`, and repeat the orders that they may have missed."""
        for attempt in map(AttemptId.of, self._controller.started_on(channel.name)) if self._jobs else ():
            if attempt in self._jobs and attempt not in channel.known:
                self._jobs[attempt].running_on.discard(channel.name)
        for attempt in list(channel.known):
            job = self._controller.running(attempt)
            state = self._state_of(job) if job else None
            if job and state and channel.name in state.others:
                channel.known.remove(attempt)
                if channel.name not in state.results:
                    state.running_on.add(channel.name)
                    orders = [order for order in self._controller.orders_for(job) if not isinstance(order, Launch)]
                    for order in [_end_order(attempt)] if state.first in state.results else orders:
                        self._host_manager.enqueue(channel, order)

    def review(self) -> None:
        """End the jobs whose first host has finished and whose other hosts have finished or timed out."""
        for attempt, state in list(self._jobs.items()):
            self._review(attempt, state)

    def _review(self, attempt: AttemptId, state: MultiHostJob) -> None:
        if job := self._controller.running(attempt):
            if state.first not in state.results or any(self._awaits(state, host) for host in state.others):
                return
            self._controller.report(replace(state.results[state.first], usage=_total(state, job)))
        del self._jobs[attempt]
        self._end_parts(attempt, *state.running_on)
        for host in state.results:
            self._host_manager.acknowledge(host, [attempt])

    def _awaits(self, state: MultiHostJob, host: str) -> bool:
        if self._host_manager.ready_channel(host):
            return host in state.running_on
        return host not in state.results and time.monotonic() < state.wait_until

    def _state_of(self, job: Job) -> MultiHostJob | None:
        assert job.run
        buckets = job.run.allocation.buckets
        if len(buckets) == 1:
            return None
        attempt, first = AttemptId.of(job), buckets[0].host
        if attempt not in self._jobs and (others := frozenset(bucket.host for bucket in buckets) - {first}):
            self._jobs[attempt] = MultiHostJob(first, others)
        return self._jobs.get(attempt)

    def _end_parts(self, attempt: AttemptId, *hosts: str) -> None:
        for host in hosts:
            self._send(host, _end_order(attempt))

    def _send(self, host: str, *messages: object) -> None:
        """Queue messages for a host. If it is absent they are dropped, and reconciling repeats what matters."""
        if channel := self._host_manager.ready_channel(host):
            for message in messages:
                if isinstance(message, Launch):  # with the job's environment, for battach
                    self._host_manager.launch(channel, message)
                else:
                    self._host_manager.enqueue(channel, message)


def _end_order(attempt: AttemptId) -> Terminate:
    return Terminate(attempt, Term.LOST, "The job has ended.")


def _total(state: MultiHostJob, job: Job) -> Usage:
    """Sum the hosts' usage. Cumulative values never fall while hosts report again after a failover."""
    now, before = Usage.total(list(state.usage.values())), job.usage or Usage()
    first = state.usage.get(state.first, before)
    return replace(
        now,
        cpu_time=max(now.cpu_time, before.cpu_time),
        peak_mem=max(now.peak_mem, before.peak_mem),
        peak_swap=max(now.peak_swap, before.peak_swap),
        pid=first.pid,
        mem_series=first.mem_series,
    )
