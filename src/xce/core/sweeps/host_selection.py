"""Chooses the hosts for a sweep's next chunk: each host is eligible with a score, or rejected with a reason."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from xce.config.old_hosts import why_not_on_old_host
from xce.core.scheduler.advance_reservations.reasons import ends_first, of_host
from xce.core.scheduler.diagnostics.host_reasons import has_only_first_host, typical_bucket, why_not
from xce.core.scheduler.placement.scoring import Score
from xce.core.scheduler.request.compiled import CompiledTerm
from xce.core.scheduler.request.compiler import Ignore, PluginError
from xce.core.scheduler.resources.hosts import SHORT_OF_MEMORY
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
    """A host, with the sweep's programs that it can run."""

    system: int  # the host's id
    ways: tuple[Way, ...]  # most wanted first
    unavailable: str = ""  # why it takes no jobs
    exclusion: str = ""  # why it is not a member of the sweep
    no_program: str = "runs none of the sweep's programs"
    busy: str = ""  # why its owner needs it


class Rejection(NamedTuple):
    """Why a host does not meet a program's needs."""

    why: str
    lasting: bool = False  # the end of other jobs would not change it


class HostScorer(Protocol):
    """Scores a host for a program's needs, or rejects it."""

    def score(self, system: int, needs: tuple[str, ...]) -> Score | Rejection: ...


class Pick(NamedTuple):
    """The result of host selection for one host."""

    system: int
    score: Score | None  # None: it is rejected
    rejection: str = ""
    busy: str = ""
    ways: tuple[Way, ...] = ()  # the programs with which it may get a chunk, now or once it has room

    @property
    def text(self) -> str:
        if self.score is None:
            return self.rejection
        return f"{self.score} busy: {self.busy}" if self.busy else str(self.score)

    def __str__(self) -> str:
        return f"pick system {self.system} {'rejected:' if self.score is None else 'eligible'} {self.text}"


def select(candidates: Iterable[Candidate], scorer: HostScorer | None = None) -> list[Pick]:
    """Best score first, ties to the lower id, and the rejected last.

    A busy host stays eligible, but gets no chunk while an idle member could do the work.
    """
    picks = [_pick(candidate, scorer) for candidate in candidates]
    if any(pick.ways and not pick.busy for pick in picks):
        picks = [pick._replace(ways=()) if pick.busy else pick for pick in picks]
    return sorted(picks, key=lambda pick: (pick.score is None, -pick.score.total if pick.score else 0, pick.system))


def _pick(candidate: Candidate, scorer: HostScorer | None) -> Pick:
    system, ways = candidate.system, candidate.ways
    if why := candidate.unavailable or candidate.exclusion or ("" if ways else candidate.no_program):
        return Pick(system, None, why, candidate.busy)
    results = {
        way: UNSCORED if scorer is None or way.needs is None else scorer.score(system, way.needs) for way in ways
    }
    rejected = {way: result for way, result in results.items() if isinstance(result, Rejection)}
    usable = tuple(way for way in ways if way not in rejected or not rejected[way].lasting)
    for result in results.values():
        if isinstance(result, Score):
            return Pick(system, result, "", candidate.busy, usable)
    why = "; ".join(f"{way.program}: " * (len(ways) > 1) + rejection.why for way, rejection in rejected.items())
    return Pick(system, None, why, candidate.busy, usable)


_IN_ID_ORDER = ("order[rexpri]",)  # it is equal on all hosts, so the tie goes to the lower id


def chunk_request(request: Request, needs: tuple[str, ...] | None) -> Request:
    return replace(request, requirements=_IN_ID_ORDER if needs is None else needs, hosts=())


def candidates(
    spec: JobSpec, scheduler: Scheduler, cluster_state: ClusterState, unfit: Mapping[tuple[str, str], str], now: float
) -> Iterator[Candidate]:
    """`unfit` has, by host and program, why a chunk could not run there."""
    assert spec.sweep
    config, table, request = scheduler.config, scheduler.scheduler_state.table, spec.request
    queue, programs = config.queues.get(request.queue), spec.sweep.programs
    members, in_queue = config.expand_hosts(request.hosts), config.expand_hosts(queue.hosts if queue else ())
    needs = (
        request.requirements if request.requirements or request.gpu or any(config.site_requirements(request)) else None
    )
    plain = [] if programs else [Way("", (), needs)]
    for system, host in zip(table.in_config_order(), config.hosts.values(), strict=True):
        offers = cluster_state.programs.get(host.name, {})
        ways = plain + [
            Way(name, offer.words, (*request.requirements, offer.needs) if offer.needs else needs)
            for name in programs
            if (offer := offers.get(name))
        ]
        problems = [unfit[host.name, way.program] for way in ways if (host.name, way.program) in unfit]
        exclusion = ""
        if request.hosts and host.name not in members:
            exclusion = "not a member of the sweep"
        elif queue and not config.queue_may_use(queue, host, in_queue):
            exclusion = f"not in queue {request.queue}"
        elif host.is_outdated:
            exclusion = why_not_on_old_host(config, request)
        yield Candidate(
            system,
            tuple(way for way in ways if (host.name, way.program) not in unfit),
            _why_unavailable(scheduler, system) or ends_first(scheduler.scheduler_state.calendar, request, system, now),
            exclusion,
            "; ".join(problems) or f"does not advertise {' or '.join(programs)}",
            cluster_state.busy_hosts.get(host.name, ""),
        )


def _why_unavailable(scheduler: Scheduler, system: int) -> str:
    table = scheduler.scheduler_state.table
    for applies, why in (
        (table.unavailable[system], "out of touch with the controller"),
        (table.closed[system], "closed by an administrator"),
        (table.outside_windows[system], "closed by its dispatch windows"),
        (table.quarantined[system], "quarantined, because job after job failed to start there"),
        (table.reclaimed[system], "its owner needs it, and its policy keeps all work off"),
        (table.short_of_memory[system], SHORT_OF_MEMORY),
        (not table.hosts[system].slots, "it has no slots"),
    ):
        if applies:
            return why
    return ""


class SchedulerScorer:
    """A `HostScorer` that uses the filters and the score of ordinary jobs."""

    def __init__(self, scheduler: Scheduler, request: Request, now: float) -> None:
        self._scheduler_state, self._request, self._now = scheduler.scheduler_state, request, now

    def score(self, system: int, needs: tuple[str, ...]) -> Score | Rejection:
        compiler, ledgers, request = (
            self._scheduler_state.compiler,
            self._scheduler_state.ledgers,
            chunk_request(self._request, needs),
        )
        try:
            ideal, actual = (
                compiler.compile(request, Ignore.HOST_STATE | Ignore.ACCEPT_INTERVAL),
                compiler.compile(request),
            )
        except (XceError, PluginError) as error:
            return Rejection(str(error).partition("\n")[0].rstrip("."), lasting=True)
        for compiled, ledger in ((ideal, ledgers.idle), (actual, ledgers.live)):
            rejections = [
                why_not(term, ledger, ledger, system, _tasks(term, system), has_only_first_host(term))
                for term in compiled.terms
            ]
            if all(rejections):
                return Rejection(rejections[0] or "", lasting=ledger is ledgers.idle)
        tasks = min(_tasks(term, system) for term in actual.terms)
        if why := of_host(self._scheduler_state, request, system, tasks, self._now):
            return Rejection(why)
        return self._scheduler_state.ranking.score(system)


def _tasks(term: CompiledTerm, system: int) -> int:
    tasks = typical_bucket(term)
    return int(tasks[system] if isinstance(tasks, np.ndarray) else tasks)
