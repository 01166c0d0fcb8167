"""Puts the cluster in the terms that selection takes: its hosts as candidates, and the scheduler as their judge."""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from xce.control.sweeps.selection import Candidate, Rejection, Way
from xce.model.changes import ClusterState
from xce.model.errors import XceError
from xce.model.spec import JobSpec, Request
from xce.sched.compiler import Ignore, PluginError
from xce.sched.demand import CompiledTerm
from xce.sched.ranking import Score
from xce.sched.scheduler import Scheduler
from xce.sched.verdicts import always_leads, typical_bucket, why_not

_IN_ID_ORDER = ("order[rexpri]",)  # it is equal on all hosts, so the tie goes to the lower id


def lease_request(request: Request, needs: tuple[str, ...] | None) -> Request:
    return replace(request, requirements=_IN_ID_ORDER if needs is None else needs, hosts=())


def candidates(
    spec: JobSpec, scheduler: Scheduler, standing: ClusterState, unfit: Mapping[tuple[str, str], str]
) -> Iterator[Candidate]:
    """`unfit` has, by host and program, why a lease could not run there."""
    assert spec.sweep
    config, table, request = scheduler.config, scheduler.scheduler_state.table, spec.request
    queue, programs = config.queues.get(request.queue), spec.sweep.programs
    members, in_queue = config.expand_hosts(request.hosts), config.expand_hosts(queue.hosts if queue else ())
    needs = request.requirements if request.requirements or request.gpu or (queue and queue.requirement) else None
    plain = [] if programs else [Way("", (), needs)]
    for system, host in enumerate(table.hosts):
        offers = standing.programs.get(host.name, {})
        ways = plain + [
            Way(name, offer.words, (*request.requirements, offer.needs) if offer.needs else needs)
            for name in programs
            if (offer := offers.get(name))
        ]
        troubles = [unfit[host.name, way.program] for way in ways if (host.name, way.program) in unfit]
        exclusion = ""
        if members and host.name not in members:
            exclusion = "not a member of the sweep"
        elif in_queue and host.name not in in_queue:
            exclusion = f"not in queue {request.queue}"
        yield Candidate(
            system,
            tuple(way for way in ways if (host.name, way.program) not in unfit),
            _absence(scheduler, system),
            exclusion,
            "; ".join(troubles) or f"does not advertise {' or '.join(programs)}",
            standing.busy_hosts.get(host.name, ""),
        )


def _absence(scheduler: Scheduler, system: int) -> str:
    table = scheduler.scheduler_state.table
    for barred, why in (
        (table.unavailable[system], "out of touch with the controller"),
        (table.closed[system], "closed by an administrator"),
        (table.outside_windows[system], "closed by its dispatch windows"),
        (table.quarantined[system], "quarantined, because job after job failed to start there"),
        (table.reclaimed[system], "its owner needs it, and its policy keeps all work off"),
        (not table.hosts[system].slots, "it has no slots"),
    ):
        if barred:
            return why
    return ""


class SchedulerJudge:
    """Implements `Judge` with the filters and the score of ordinary jobs."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler_state, self._request = scheduler.scheduler_state, request

    def judge(self, system: int, needs: tuple[str, ...]) -> Score | Rejection:
        compiler, ledgers, request = (
            self._scheduler_state.compiler,
            self._scheduler_state.ledgers,
            lease_request(self._request, needs),
        )
        try:
            ideal, actual = (
                compiler.demand(request, Ignore.CIRCUMSTANCES | Ignore.ACCEPT_INTERVAL),
                compiler.demand(request),
            )
        except (XceError, PluginError) as error:
            return Rejection(str(error).partition("\n")[0].rstrip("."), lasting=True)
        for demand, ledger in ((ideal, ledgers.idle), (actual, ledgers.live)):
            complaints = [
                why_not(part, ledger, ledger, system, _tasks(part, system), always_leads(part)) for part in demand.parts
            ]
            if all(complaints):
                return Rejection(complaints[0] or "", lasting=ledger is ledgers.idle)
        return self._scheduler_state.ranking.score(system)


def _tasks(part: CompiledTerm, system: int) -> int:
    tasks = typical_bucket(part)
    return int(tasks[system] if isinstance(tasks, np.ndarray) else tasks)
