"""Every host's pick for a sweep's next lease.

Puts the cluster in the terms that selection takes: its hosts as candidates, and the scheduler as their judge.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from xce.core.scheduler.diagnostics.host_reasons import has_only_first_host, typical_bucket, why_not
from xce.core.scheduler.placement.scoring import Score
from xce.core.scheduler.request.compiled import CompiledTerm
from xce.core.scheduler.request.compiler import Ignore, PluginError
from xce.core.scheduler.scheduler import Scheduler
from xce.model.changes import ClusterState
from xce.model.errors import XceError
from xce.model.spec import JobSpec, Request

UNSCORED = Score()


class Way(NamedTuple):
    """One of the sweep's programs, as a host would run it."""

    program: str
    words: tuple[bytes, ...] = ()
    needs: tuple[str, ...] | None = None  # requirements; None: it declares no needs


class Candidate(NamedTuple):
    system: int  # the host's id
    ways: tuple[Way, ...]  # most wanted first
    absence: str = ""  # why it is not alive
    exclusion: str = ""  # why it is no member
    lack: str = "runs none of the sweep's programs"
    busy: str = ""  # why its owner needs it


class Rejection(NamedTuple):
    why: str
    lasting: bool = False  # the end of other jobs would not change it


class Judge(Protocol):
    def judge(self, system: int, needs: tuple[str, ...]) -> Score | Rejection: ...


class Pick(NamedTuple):
    system: int
    score: Score | None  # None: it is rejected
    rejection: str = ""
    busy: str = ""
    ways: tuple[Way, ...] = ()  # those in which it may get a lease, now or once it has room

    @property
    def text(self) -> str:
        if self.score is None:
            return self.rejection
        return f"{self.score} busy: {self.busy}" if self.busy else str(self.score)

    def __str__(self) -> str:
        return f"pick system {self.system} {'rejected:' if self.score is None else 'eligible'} {self.text}"


def select(candidates: Iterable[Candidate], judge: Judge | None = None) -> list[Pick]:
    """Best score first, ties to the lower id, and the rejected last.

    A busy host stays eligible, but has no way to a lease while an idle member could do the work.
    """
    picks = [_pick(candidate, judge) for candidate in candidates]
    if any(pick.ways and not pick.busy for pick in picks):
        picks = [pick._replace(ways=()) if pick.busy else pick for pick in picks]
    return sorted(picks, key=lambda pick: (pick.score is None, -pick.score.total if pick.score else 0, pick.system))


def _pick(candidate: Candidate, judge: Judge | None) -> Pick:
    system, ways = candidate.system, candidate.ways
    if why := candidate.absence or candidate.exclusion or ("" if ways else candidate.lack):
        return Pick(system, None, why, candidate.busy)
    verdicts = {way: UNSCORED if judge is None or way.needs is None else judge.judge(system, way.needs) for way in ways}
    refused = {way: verdict for way, verdict in verdicts.items() if isinstance(verdict, Rejection)}
    usable = tuple(way for way in ways if way not in refused or not refused[way].lasting)
    for verdict in verdicts.values():
        if isinstance(verdict, Score):
            return Pick(system, verdict, "", candidate.busy, usable)
    why = "; ".join(f"{way.program}: " * (len(ways) > 1) + rejection.why for way, rejection in refused.items())
    return Pick(system, None, why, candidate.busy, usable)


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
                compiler.compile(request, Ignore.HOST_STATE | Ignore.ACCEPT_INTERVAL),
                compiler.compile(request),
            )
        except (XceError, PluginError) as error:
            return Rejection(str(error).partition("\n")[0].rstrip("."), lasting=True)
        for demand, ledger in ((ideal, ledgers.idle), (actual, ledgers.live)):
            complaints = [
                why_not(part, ledger, ledger, system, _tasks(part, system), has_only_first_host(part))
                for part in demand.terms
            ]
            if all(complaints):
                return Rejection(complaints[0] or "", lasting=ledger is ledgers.idle)
        return self._scheduler_state.ranking.score(system)


def _tasks(part: CompiledTerm, system: int) -> int:
    tasks = typical_bucket(part)
    return int(tasks[system] if isinstance(tasks, np.ndarray) else tasks)
