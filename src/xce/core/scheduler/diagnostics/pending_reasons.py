"""Works out the full pending reasons of a request that does not fit.

Sessions only decide. This runs when somebody asks, or for the trace.
"""

from collections.abc import Iterator
from copy import copy

import numpy as np

from xce.core.scheduler.diagnostics.host_reasons import has_only_first_host, host_reasons, typical_bucket
from xce.core.scheduler.placement.allocators import Parallel, Serial
from xce.core.scheduler.placement.candidates import CandidateHosts
from xce.core.scheduler.placement.runner import NO_REASON_GIVEN, Attempt
from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.request.compiled import CompiledAlternative, CompiledRequest, Unschedulable
from xce.core.scheduler.request.filters import HostLimit, PoolNeed, quantity
from xce.core.scheduler.resources.ledger import POOLS, Ledger, ResourceLedgers
from xce.model.reasons import Code, Reason
from xce.resreq import canonical, format_amount
from xce.resreq.tree import Primary


def diagnose(
    ledgers: ResourceLedgers,
    ranking: Ranking,
    compiled: CompiledRequest,
    ledger: Ledger,
    failure: Unschedulable,
    waited: float,
) -> list[Reason]:
    """The reasons for each alternative and term: cluster-wide ones first, then those that affect the most hosts."""
    if not ledgers.table.size:
        return [Reason(Code.TOO_FEW_SLOTS, "the cluster has no hosts")]
    reasons: list[Reason] = []
    for alternative in compiled.alternatives:
        if alternative.delay > waited:
            text = f"not tried until the job has waited {alternative.delay / 60:g} min"
            reasons.append(Reason(Code.BRANCH_DELAY, text, where=alternative.where))
        elif noted := [note for note in failure.notes if note.where == alternative.where]:
            reasons += noted
        else:
            reasons += _alternative_reasons(
                ledgers, Attempt(ledgers, ranking, compiled, ledger, ledger), alternative, ledger
            )
    return reasons


def _alternative_reasons(
    ledgers: ResourceLedgers, attempt: Attempt, alternative: CompiledAlternative, ledger: Ledger
) -> Iterator[Reason]:
    failing = (
        alternative.terms
        if len(alternative.terms) == 1
        else [p for p in alternative.terms if not attempt.fits_alone(p)]
    )
    together = list(_short_together(ledgers, alternative, ledger)) if len(alternative.terms) > 1 else []
    yield from together
    if not failing and not together:
        alike = ", on hosts that agree as `same` asks" if alternative.groups is not None else ""
        yield Reason(Code.COMPOUND, f"each term fits by itself, but not all together{alike}", where=alternative.where)
    for term in failing:
        if term.allocator is None:
            yield Reason(Code.NO_ALLOCATOR, "none of the cluster's allocators accepts this request", where=term.where)
        elif short := term.short_pools(ledger):
            yield from (_pool_reason(need, term.least_of(need), term.where, ledgers, ledger) for need in short)
            if not _has_plan(attempt.candidates(term)):
                yield from _host_reasons(ledgers, attempt.candidates(term))
        else:
            yield from _host_reasons(ledgers, attempt.candidates(term))


def _short_together(ledgers: ResourceLedgers, alternative: CompiledAlternative, ledger: Ledger) -> Iterator[Reason]:
    """Reasons for the pools that could serve each term, but not all of them."""
    needs = {need.pool: need for term in alternative.terms for need in term.pools}
    short_for_a_term = {need.pool for term in alternative.terms for need in term.short_pools(ledger)}
    for (_, pool), amount in alternative.least_needs.items():
        if amount > ledger.free[POOLS][pool] and pool not in short_for_a_term:
            yield _pool_reason(needs[pool], amount, alternative.where, ledgers, ledger)


def _host_reasons(ledgers: ResourceLedgers, candidates: CandidateHosts) -> list[Reason]:
    term = candidates.term
    by_host = sorted(
        host_reasons(term, ledgers.table, candidates.ledger, candidates.filter_ledger), key=lambda reason: -reason.hosts
    )
    if sum(reason.hosts for reason in by_host) == len(ledgers.table.ids) and by_host:
        return by_host
    return [_together(ledgers, candidates), *by_host]


def _has_plan(candidates: CandidateHosts) -> bool:
    """Whether the hosts alone have room, by the built-in allocators' rules."""
    if candidates.term.tiles is not None:
        return bool(candidates.rooms.sum() >= candidates.min_tasks)
    return (
        candidates.has_host_for(1)
        if candidates.max_tasks == 1
        else next(Parallel().plans(candidates), None) is not None
    )


def _binding_limit(candidates: CandidateHosts) -> HostLimit | None:
    """The first limit on hosts with which there is no plan, if there is one without any."""
    limits = [supply for supply in candidates.term.supplies if isinstance(supply, HostLimit)]
    if not limits:
        return None

    def has_plan_under(count: int) -> bool:
        term = copy(candidates.term)
        term.supplies = tuple(supply for supply in term.supplies if supply not in limits[count:])
        return _has_plan(
            CandidateHosts(
                term,
                candidates.ledger,
                candidates.filter_ledger,
                candidates.scores,
                candidates.min_tasks,
                candidates.max_tasks,
            )
        )

    first = next((count for count in range(len(limits) + 1) if not has_plan_under(count)), 0)
    return limits[first - 1] if first else None


def _together(ledgers: ResourceLedgers, candidates: CandidateHosts) -> Reason:
    """Why the hosts that pass are not enough."""
    term, sections, tasks = candidates.term, candidates.ask.sections, candidates.min_tasks
    room = int(candidates.rooms.sum())
    passing = candidates.hosts_with(int(np.min(typical_bucket(term))))
    those = f"the {passing:,} usable hosts have" if passing != 1 else "the one usable host has"

    def reason(code: Code, text: str, subject: str = "") -> Reason:
        return Reason(code, text, 0, subject, term.where)

    if limit := _binding_limit(candidates):
        text = f"needs {tasks:,} tasks; under {limit.quota.label}, {those} room for {room:,}"
        return reason(Code.HOST_LIMIT, text + ", but not laid out as it asks" * (room >= tasks), limit.subject)
    if room < tasks and not sections.span:
        return reason(Code.TOO_FEW_SLOTS, f"needs {tasks:,} tasks; {those} room for {room:,}")
    if not _has_plan(candidates):
        span = canonical(Primary(span=sections.span)) if sections.span else "its span"
        return reason(Code.SPAN, f"{tasks:,} tasks cannot be laid out as {span} asks on the usable hosts ({passing:,})")
    if (
        term.has_per_job_usage
        and not has_only_first_host(term)
        and candidates.for_first_host().best(term.smallest) is None
    ):
        return reason(Code.RESOURCE, "no usable host has the amounts that are charged to the job's first host")
    candidates.fit_to_pools()
    if candidates.max_tasks < tasks or candidates.max_hosts < 1 or not _has_plan(candidates):
        for need in term.pools:
            if need.rate.per_host:
                amount = need.rate.total(term.ask.min_tasks, max(0, candidates.max_hosts) + 1)
                return _pool_reason(need, amount, term.where, ledgers, candidates.ledger)
    if term.summed:
        quota = term.summed[0].quota
        return reason(Code.HOST_LIMIT, f"{quota.label} leaves too little on its hosts together", quota.limit)
    if not isinstance(term.allocator, Serial | Parallel):
        return reason(Code.PLUGIN, NO_REASON_GIVEN, type(term.allocator).__name__)
    if sections.cu:
        asked = canonical(Primary(cu=sections.cu, same=sections.same))
        return reason(Code.COMPUTE_UNIT, f"no compute units can hold {tasks:,} tasks as {asked} asks")
    if term.groups is not None:
        agree = " and ".join(sections.same) or "their ptile"
        return reason(Code.SAME, f"no set of hosts that agree on {agree} has room for {tasks:,} tasks")
    return reason(Code.SPAN, f"{those} room for {room:,} tasks, but in no layout that the requirement allows")


def _pool_reason(need: PoolNeed, amount: int, where: str, ledgers: ResourceLedgers, ledger: Ledger) -> Reason:
    name, total, free = need.resource, ledgers.idle.free[POOLS][need.pool], ledger.free[POOLS][need.pool]
    wanted = quantity(name, amount)
    if need.quota is None and name in ledgers.licence_problems and ledger is not ledgers.idle:
        return Reason(Code.LICENCE_SERVER, f"needs {wanted}, but {ledgers.licence_problems[name]}", 0, name, where)
    if need.quota is None:
        if name in ledgers.table.has_value:
            total = max(0, ledgers.drained.free[POOLS][need.pool])
        text = f"needs {wanted}; {format_amount(name, max(0, free))} of {format_amount(name, total)} free"
        return Reason(Code.SHARED, text, 0, name, where)
    used = format_amount(name, total - free)
    text = f"needs {wanted}; {need.quota.label} allows {quantity(name, total)}, with {used} in use"
    return Reason(Code.LIMIT, text, 0, need.quota.limit, where)
