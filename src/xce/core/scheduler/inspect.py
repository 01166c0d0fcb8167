"""Read-only questions to the scheduler, for `xce why`, `xce trace`, `xce shares` and the dashboard.

The answers are plain values, so no caller depends on the scheduler's data structures.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from math import inf
from typing import NamedTuple

import numpy as np

from xce.core.scheduler.advance_reservations import reasons as advance_reasons
from xce.core.scheduler.advance_reservations.calendar import EVERY_JOB
from xce.core.scheduler.diagnostics import blockers
from xce.core.scheduler.diagnostics.blockers import Blocker, HeldAmount, QueuePosition, Reserved
from xce.core.scheduler.diagnostics.host_reasons import has_only_first_host, typical_bucket, why_not
from xce.core.scheduler.diagnostics.trace import MAX_LINES, TraceEntry, TraceRecord
from xce.core.scheduler.placement.runner import describe_hosts
from xce.core.scheduler.placement.scoring import describe_choice
from xce.core.scheduler.queue import windows
from xce.core.scheduler.queue.fairshare import RUNNING_SLOT_CHARGE, Share
from xce.core.scheduler.request.compiled import CompiledRequest, CompiledTerm, Placement
from xce.core.scheduler.request.compiler import Ignore, PluginError
from xce.core.scheduler.request.filters import quantity
from xce.core.scheduler.resources.hosts import SHORT_OF_MEMORY
from xce.core.scheduler.resources.ledger import Ledger
from xce.core.scheduler.resources.running import UNKNOWN_END
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.changes import ClusterState
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.reasons import Reason
from xce.model.spec import Request
from xce.model.tracing import DEFAULT_LINES, Level, TraceSettings
from xce.resreq import Span, Usage

__all__ = [
    "DEFAULT_LINES",
    "MAX_LINES",
    "RUNNING_SLOT_CHARGE",
    "Blocker",
    "HeldAmount",
    "Inspector",
    "Level",
    "QueuePosition",
    "RankedHost",
    "Reserved",
    "Share",
    "TermSummary",
    "TraceEntry",
    "TraceRecord",
    "TraceSettings",
    "describe_choice",
    "describe_hosts",
    "quantity",
]


class TermSummary(NamedTuple):
    """What one term of a request asks for, once it is merged with its queue's requirement."""

    min_tasks: int
    span: Span | None
    memory: list[tuple[Usage, str]]  # its rusage[mem], and whether that is for each "task", "host" or "job"
    memory_floors: list[int]  # from tests such as select[mem>N]
    reserved_memory: int  # for its smallest run, on one host


class RankedHost(NamedTuple):
    """One host's result for one term of a request."""

    host: str
    system: int  # the host's id
    eligible: bool
    text: str  # its explained score, or why it is rejected
    where: str  # the branch and term


class Inspector:
    """Answers questions about the scheduler's current state. Keep one only until the controller's next event."""

    def __init__(self, scheduler: Scheduler, timers: Timers, cluster_state: ClusterState) -> None:
        self._scheduler, self._state = scheduler, scheduler.scheduler_state
        self._now, self._cluster_state = timers.now, cluster_state

    # Hosts. Unlike `Queries.hosts`, these take no time for each job

    @property
    def unavailable_hosts(self) -> Mapping[str, str]:
        """The hosts that are out of contact, with the reason."""
        return self._scheduler.unavailable

    def memory_shortage(self, host: str) -> str:
        """Why a host takes no jobs, if that is because it is short of memory."""
        return SHORT_OF_MEMORY if host in self._scheduler.short_of_memory else ""

    @property
    def host_names(self) -> Sequence[str]:
        """The hosts' names by id, which is a sweep's `Pick.system`. An id that is not in use has an empty one."""
        return self._state.table.names

    def load(self, host: str) -> Mapping[str, float]:
        return self._scheduler.load(host)

    def availability(self) -> list[str]:
        """Whether each host is open, closed, quarantined or unavailable, in the configuration's order."""
        table = self._state.table
        closed_hosts = table.closed | table.outside_windows | table.short_of_memory
        states = [
            "unavailable" if unavailable else "quarantined" if quarantined else "closed" if closed else "open"
            for unavailable, quarantined, closed in zip(table.unavailable, table.quarantined, closed_hosts, strict=True)
        ]
        return [states[host] for host in table.in_config_order()]

    def free_by_host(self, resource: str) -> list[int]:
        ledgers = self._state.ledgers
        free: list[int] = (
            ledgers.live.vector(ledgers.accounts[resource]).clip(0)[ledgers.table.in_config_order()].tolist()
        )
        return free

    def in_use(self, resource: str) -> tuple[int, int]:
        """The amount of a host resource that jobs hold, and the cluster's total."""
        ledgers = self._state.ledgers
        live, drained, idle = (
            each.vector(ledgers.accounts[resource]) for each in (ledgers.live, ledgers.drained, ledgers.idle)
        )
        return int((drained - live).sum()), int(idle.sum())

    def closed_host_comments(self) -> dict[str, str]:
        """The `badmin hclose -C` comment of each closed host that has one."""
        table, comments = self._state.table, self._cluster_state.host_comments
        return {host: text for host, text in comments.items() if host in table.ids and table.closed[table.ids[host]]}

    # Time windows

    def next_run_window(self, queue: str) -> float:
        """When a queue that is outside its run windows opens."""
        return self._now + windows.until_next_edge(self._state.config.queues[queue], self._local_time)

    def next_dispatch_window(self, queue: str) -> float:
        """When a queue that is outside its dispatch windows opens."""
        return self._now + windows.until_edge(self._state.config.queues[queue].dispatch_windows, self._local_time)

    def next_host_window(self, request: Request) -> tuple[float, str] | None:
        """The time and host of the next dispatch window to open, among the hosts that the request may use."""
        table = self._state.table
        closed = table.outside_windows
        for names in filter(None, (request.hosts, self._state.config.queues[request.queue].hosts)):
            closed = closed & table.mask(names)
        first = {table.hosts[host].dispatch_windows: table.names[host] for host in closed.nonzero()[0][::-1]}
        openings = [(self._now + windows.until_edge(spans, self._local_time), host) for spans, host in first.items()]
        return min(openings, default=None)

    def advance_reservation_begins(self) -> list[float]:
        """When each advance reservation that is not active next begins."""
        return [occurrence.begin for occurrence, _ in self._state.calendar.coming if occurrence.begin > self._now]

    def last_one_time_change(self) -> float:
        """The time from which the advance reservations only repeat, week by week. 0 if they do already."""
        every = self._scheduler.advance_reservations.values()
        return max((max(each.end, 0, *(end for _, end in each.disabled)) for each in every), default=0)

    @property
    def _local_time(self) -> float:
        return self._now + self._scheduler.utc_offset

    # Requests

    def _compile(self, request: Request) -> CompiledRequest | None:
        try:
            return self._state.compiler.compile(request)
        except (XceError, PluginError):
            return None

    def effective_requirement(self, request: Request) -> str:
        """The requirement merged with its queue's or, if the request is invalid, as it was given."""
        compiled = self._compile(request)
        return compiled.text if compiled else " ".join(request.requirements)

    def terms(self, request: Request) -> list[TermSummary]:
        """The terms of all of the request's alternatives. Empty if the request is invalid."""
        compiled = self._compile(request)
        return [_summarise(term) for term in compiled.terms] if compiled else []

    def never(self, request: Request) -> list[Reason]:
        """Why the idle cluster could not run the request. Empty if it could, or if that is not known."""
        return self._scheduler.never(request)

    def fits_idle(self, request: Request) -> bool:
        """Whether a valid request fits with no job running and every host open."""
        fits = self._fits(request, self._state.ledgers.idle, Ignore.HOST_STATE | Ignore.ACCEPT_INTERVAL)
        return fits and not (self._state.calendar.entries and self.never(request))

    def fits_now(self, request: Request) -> bool:
        """Whether a valid request's queue is dispatching and the request fits, counting all that it might preempt."""
        if self._scheduler.queue_ineligible_reason(request.queue):
            return False
        ledgers, calendar = self._state.ledgers, self._state.calendar
        if request.queue in self._state.preempting or calendar.reservation_of(request):
            return self._fits(request, calendar.narrow(ledgers.drained, request, self._now, EVERY_JOB))
        return self._fits(request, calendar.free(request, self._now))

    def _fits(self, request: Request, ledger: Ledger, *ignore: Ignore) -> bool:
        try:
            compiled = self._state.compiler.compile(request, *ignore)
            return isinstance(self._state.placer.on(ledger, compiled, len(compiled.alternatives)), Placement)
        except PluginError:
            return False

    def usable_hosts(self, request: Request) -> list[str]:
        """The hosts that could take some of a valid request if they were idle."""
        usable = blockers.usable_hosts(self._state.ledgers, self._state.compiler.compile(request))
        return [self._state.table.names[host] for host in np.flatnonzero(usable)]

    def rank_hosts(self, request: Request, reserved_for: Job | None = None) -> list[RankedHost]:
        """Every host for each term: best first, and rejected last. The request may not delay `reserved_for`."""
        compiled = self._compile(request)
        reservation = reserved_for and blockers.host_reservation(self._scheduler, reserved_for, self._now)
        table, live, ranking = self._state.table, self._state.ledgers.live, self._state.ranking
        ranked: list[RankedHost] = []
        for term in compiled.terms if compiled else ():
            sizes, order = np.broadcast_to(typical_bucket(term), table.size).tolist(), term.ask.sections.order
            is_first_host, rejected = has_only_first_host(term), []
            for host in np.argsort(-ranking.scores(order, term.avoided), kind="stable").tolist():
                if not table.names[host]:
                    continue
                why = why_not(term, live, live, host, sizes[host], is_first_host)
                if (
                    not why
                    and reservation
                    and why_not(term, reservation.ledger, live, host, sizes[host], is_first_host)
                ):
                    why = f"reserved for job {reservation.job.label}"
                if why := why or advance_reasons.of_host(self._state, request, host, sizes[host], self._now):
                    rejected.append(RankedHost(table.names[host], host, False, why, term.where))
                else:
                    by = f"; ranked by {describe_choice(ranking.choice(order, host))}" if order else ""
                    ranked.append(RankedHost(table.names[host], host, True, f"{ranking.score(host)}{by}", term.where))
            ranked += sorted(rejected, key=lambda each: each.system)
        return ranked

    # Pending jobs. Each of these takes the core's own record, as `Queries.unfinished` returns it

    def position(self, job: Job, index: int) -> QueuePosition | None:
        """Where an element stands in the order of scheduling. None if sessions do not consider it."""
        return blockers.queue_position(self._scheduler, job, index, self._now)

    def reserved_for(self, job: Job, *, is_first: bool) -> Reserved | None:
        """What backfill reserves for a blocked job, if that is known to be anything."""
        return blockers.reserved_for(self._scheduler, job, is_first, self._now)

    def reserved_start(self, job: Job) -> float | None:
        """When a job's reservation of hosts begins: infinity if that is unknown, and None if it would get none."""
        reservation = blockers.host_reservation(self._scheduler, job, self._now)
        if reservation is None:
            return None
        return reservation.moment if reservation.moment < UNKNOWN_END else inf

    def waits_for_running_jobs(self, job: Job) -> bool:
        """Whether some jobs are running, and their end could make room for this one."""
        found = self._scheduler.pending.locate(job)
        compiled = found and found[0].compiled
        return bool(self._state.running_jobs.by_end) and (not compiled or self._state.placer.fits_drained(compiled))

    def has_other_requests(self, request: Request) -> bool:
        """Whether the same user has eligible jobs with a different request."""
        others = (each.request for each in self._scheduler.pending.classes.values())
        return any(other.user == request.user and other != request for other in others)

    # Running jobs

    def blockers(self, request: Request, reasons: list[Reason]) -> Iterator[Blocker]:
        """The jobs that hold what a valid request lacks according to `reasons`, soonest to end first."""
        return blockers.blockers(self._state, self._state.compiler.compile(request), reasons)

    def expected_ends(self) -> Iterator[tuple[float, Job]]:
        """The running jobs that have a run estimate or limit, with their expected ends, soonest first."""
        running = takewhile(lambda each: each.end < UNKNOWN_END, self._state.running_jobs.by_end)
        return ((each.end, each.job) for each in running)

    # Fair share and tracing

    def share_tree(self, queue: str | None = None, competing_in: Sequence[str] | None = None) -> list[Share]:
        """The cluster's fair share tree, or a queue's own. `competing_in` counts only those queues' eligible jobs."""
        classes = self._scheduler.pending.classes.values()
        if competing_in is None:
            return self._scheduler.fair_share.tree(classes, self._now, queue)
        competing = [each for each in classes if each.tier and each.request.queue in competing_in]
        return self._scheduler.fair_share.tree(competing, self._now, queue)

    @property
    def trace_settings(self) -> TraceSettings | None:
        return self._scheduler.tracer.settings

    @property
    def trace_records(self) -> Sequence[TraceRecord]:
        return self._scheduler.tracer.records


def _summarise(term: CompiledTerm) -> TermSummary:
    holds = term.holds(term.ask.min_tasks, True)
    return TermSummary(
        term.ask.min_tasks,
        term.ask.sections.span,
        [(usage, scope) for usage, scope in term.host_usage if usage.resource == "mem"],
        [check.floor[1] for check in term.filters if check.floor and check.subject == "mem"],
        max((hold.amount for hold in holds if hold.resource == "mem"), default=0),
    )
