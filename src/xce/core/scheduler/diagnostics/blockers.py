"""Finds what stands in a pending job's way: running jobs, the jobs ahead of it, and reservations."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from xce.core.scheduler.backfill.host_reservations import BackfillReservation, BackfillReservations
from xce.core.scheduler.backfill.policy import Backfill
from xce.core.scheduler.backfill.resource_reservations import ResourceReservation
from xce.core.scheduler.diagnostics.host_reasons import has_only_first_host, typical_bucket
from xce.core.scheduler.queue.pickers import FirstCome, JobOrder, next_job
from xce.core.scheduler.queue.request_classes import PendingJob, PriorityTier, RequestClass, job_order
from xce.core.scheduler.request.compiled import CompiledRequest
from xce.core.scheduler.request.filters import Amount
from xce.core.scheduler.resources.end_times import RunningJob
from xce.core.scheduler.resources.hosts import Mask
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, ResourceLedgers
from xce.core.scheduler.resources.running import UNKNOWN_END
from xce.core.scheduler.scheduler import Scheduler
from xce.core.scheduler.state import SchedulerState
from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.resreq.names import GPUS

_ABOUT_SLOTS = frozenset(
    {
        Code.ADVANCE_RESERVATION_FULL,
        Code.EXCLUSIVE,
        Code.AFFINITY,
        Code.TOO_FEW_SLOTS,
        Code.SPAN,
        Code.SAME,
        Code.COMPUTE_UNIT,
        Code.COMPOUND,
    }
)


@dataclass(frozen=True)
class _Shortage:
    resource: str
    account: int
    entries: frozenset[int]  # hosts, or one pool
    limit: str = ""  # a limit


class HeldAmount(NamedTuple):
    """An amount of a resource that a running job holds and a pending job lacks."""

    resource: str
    amount: int
    limit: str  # the limit that it counts against, if that is what is full
    is_cluster_wide: bool


class Blocker(NamedTuple):
    """A running job that holds what a pending job lacks."""

    job: Job
    amounts: list[HeldAmount]
    hosts: list[str]  # on which it holds them
    end: float | None  # when it is expected to end


class QueuePosition(NamedTuple):
    """A pending job's place in the order of scheduling."""

    ahead: int  # jobs that a session considers before it
    is_exact: bool  # else there are at least that many
    in_higher_queues: int  # of those
    priority: int  # its queue's
    picker: str
    picker_note: str  # how the picker ranks it


class Reserved(NamedTuple):
    """What backfill reserves for a job: hosts, or else only shared resources or room under a limit."""

    has_hosts: bool
    resources: str = ""


def blockers(scheduler_state: SchedulerState, compiled: CompiledRequest, reasons: list[Reason]) -> Iterator[Blocker]:
    """The running jobs that hold what `reasons` say is lacking, soonest to end first. Of a sweep, only one chunk."""
    shortages: dict[int, list[_Shortage]] = {}
    for shortage in _shortages(scheduler_state.ledgers, compiled, reasons):
        if shortage.entries:
            shortages.setdefault(shortage.account, []).append(shortage)
    sweeps: set[int] = set()
    for running_job in scheduler_state.running_jobs.by_end if shortages else ():
        for account, entry, amount in () if running_job.job.id in sweeps else running_job.charges:
            if amount and account in shortages and any(entry in shortage.entries for shortage in shortages[account]):
                if running_job.job.chunk:
                    sweeps.add(running_job.job.id)
                yield _blocker(running_job, shortages, scheduler_state.table.names)
                break


def usable_hosts(ledgers: ResourceLedgers, compiled: CompiledRequest) -> Mask:
    """The hosts that could take some of the job if they were idle."""
    usable: Mask = np.logical_or.reduce(
        [
            term.rooms(ledgers.idle, ledgers.idle, has_only_first_host(term)) >= typical_bucket(term)
            for term in compiled.terms
        ]
    )
    return usable


def _shortages(ledgers: ResourceLedgers, compiled: CompiledRequest, reasons: list[Reason]) -> Iterator[_Shortage]:
    usable = usable_hosts(ledgers, compiled)
    short: dict[str, Mask] = {}

    def add(resource: str, hosts: Mask) -> None:
        short[resource] = short.get(resource, False) | (hosts & usable)

    for code, subject in dict.fromkeys((reason.code, reason.subject) for reason in reasons):
        if code is Code.SHARED and subject in ledgers.pools:
            yield _Shortage(subject, POOLS, frozenset({ledgers.pools[subject]}))
        elif code in (Code.LIMIT, Code.HOST_LIMIT):
            for quota in (quota for quota in compiled.quotas if quota.limit == subject):
                entries = [quota.pool] if quota.account == POOLS else np.flatnonzero(usable).tolist()
                yield _Shortage(quota.resource, quota.account, frozenset(entries), quota.limit)
        elif code in (Code.SLOTS, Code.RESOURCE):
            # A reason names only the first thing that a host lacks, but the job waits for them all.
            for term in compiled.terms:
                for supply in (each for each in term.supplies if isinstance(each, Amount)):
                    add(supply.subject, supply.rooms(ledgers.live, has_only_first_host(term)) < typical_bucket(term))
        elif code is Code.SELECT:
            for name in subject.split():
                if name in ledgers.accounts and name not in ledgers.table.load:
                    add(name, usable)
        elif code is Code.GPU or code in _ABOUT_SLOTS:
            add(GPUS if code is Code.GPU else "slots", usable)
    for resource, hosts in short.items():
        yield _Shortage(resource, ledgers.accounts.get(resource, SLOTS), frozenset(np.flatnonzero(hosts).tolist()))


def _blocker(running_job: RunningJob, shortages: dict[int, list[_Shortage]], names: list[str]) -> Blocker:
    amounts: dict[_Shortage, int] = {}
    hosts: dict[int, None] = {}
    for account, entry, amount in running_job.charges:
        for shortage in shortages.get(account, ()):
            if amount and entry in shortage.entries:
                amounts[shortage] = amounts.get(shortage, 0) + amount
                hosts |= {} if account == POOLS else {entry: None}
    held = [
        HeldAmount(shortage.resource, amount, shortage.limit, shortage.account == POOLS)
        for shortage, amount in amounts.items()
    ]
    end = running_job.end if running_job.end < UNKNOWN_END else None
    return Blocker(running_job.job, held, [names[host] for host in hosts], end)


_LONGEST_WALK = 10_000  # records; a picker other than the first-come one can only be asked job by job


def queue_position(scheduler: Scheduler, job: Job, index: int, now: float) -> QueuePosition | None:
    found, tiers = scheduler.pending.locate(job), scheduler.pending.tiers
    if found is None or (tier := found[0].tier) is None:
        return None
    request_class, entry = found
    picker = scheduler.scheduler_state.plugins.pickers[tier.picker]
    higher = sum(_count(other.entries) for above in tiers[: tiers.index(tier)] for other in above.classes())
    within, is_exact = (
        (_before(tier, request_class, entry), True)
        if isinstance(picker, FirstCome)
        else _walk(picker, tier, entry, now)
    )
    ahead = higher + within + (job.indices.position(index) if job.indices else 0)
    note = picker.describe(request_class, request_class.find(job) or 0, now)
    return QueuePosition(ahead, is_exact, higher, tier.priority, tier.picker, note)


def _count(entries: Iterable[PendingJob]) -> int:
    return sum([entry.count for entry in entries])


def _before(tier: PriorityTier, request_class: RequestClass, entry: PendingJob) -> int:
    ahead, own = 0, request_class.precedence + job_order(entry)
    for other in tier.classes():
        if other.order >= own:
            break
        passed = (
            len(other.entries)
            if other.precedence < request_class.precedence
            else bisect_left(other.entries, job_order(entry), key=job_order)
        )
        ahead += _count(islice(other.entries, passed))
    return ahead


def _walk(picker: JobOrder, tier: PriorityTier, entry: PendingJob, now: float) -> tuple[int, bool]:
    """Have the picker offer the jobs as in a session that starts none."""
    ahead, jobs, reply = 0, picker.order(tier.classes(), now), None
    for _ in range(_LONGEST_WALK):
        if (found := next_job(jobs, reply)) is None:
            break
        request_class, index = found
        if request_class.entries[index] is entry:
            return ahead, True
        ahead += request_class.entries[index].count
        reply = index + 1 if index + 1 < len(request_class.entries) else None
    return ahead, False


def reserved_for(scheduler: Scheduler, job: Job, is_first: bool, now: float) -> Reserved | None:
    """A job has a reservation if it is first in the queue, or if the last session held another job back for it."""
    if (found := scheduler.pending.locate(job)) is None:
        return None
    compiled, entry = found[0].compiled, found[1]
    held_back = (reason for reason in scheduler.last_result.by_class.values() if reason.code is Code.RESERVED)
    if compiled is None or not (is_first or any(reason.subject == job.label for reason in held_back)):
        return None
    backfill = Backfill(scheduler.scheduler_state, now, lambda job: True)
    backfill.blocked.append((compiled, entry))
    held = backfill.reserve_for_blocked()
    if isinstance(held, ResourceReservation):
        return Reserved(has_hosts=False, resources=held.describe())
    return Reserved(has_hosts=True) if held else None


def host_reservation(scheduler: Scheduler, job: Job, now: float) -> BackfillReservation | None:
    """Compute a pending job's reservation of hosts again, since sessions do not keep theirs."""
    scheduler_state, found = scheduler.scheduler_state, scheduler.pending.locate(job)
    if found is None or (compiled := found[0].compiled) is None:
        return None
    reservations = BackfillReservations(
        scheduler_state.ledgers, scheduler_state.running_jobs, scheduler_state.placer, scheduler_state.calendar, now
    )
    alternatives = compiled.open_alternatives(now - found[1].since)
    if compiled.caps and reservations.resources.lacking(compiled, alternatives, math.inf, search=True):
        return None  # then no host is reserved for it
    return reservations.reserve(job, compiled, alternatives)
