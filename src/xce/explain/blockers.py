"""Who holds what a job waits for.

A job's place in the order, and the reservation that it has or must respect.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from xce.core import Controller
from xce.core.scheduler.backfill.host_reservations import BackfillReservation, BackfillReservations
from xce.core.scheduler.backfill.policy import Backfill
from xce.core.scheduler.backfill.resource_reservations import ResourceReservation
from xce.core.scheduler.diagnostics.host_reasons import has_only_first_host, typical_bucket
from xce.core.scheduler.queue.pickers import FirstCome, JobOrder, next_job
from xce.core.scheduler.queue.request_classes import PendingJob, PriorityTier, RequestClass, job_order
from xce.core.scheduler.request.compiled import CompiledRequest
from xce.core.scheduler.request.filters import Amount, quantity
from xce.core.scheduler.resources.end_times import RunningJob
from xce.core.scheduler.resources.hosts import Mask
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, ResourceLedgers
from xce.core.scheduler.resources.running import UNKNOWN_END
from xce.core.scheduler.scheduler import Scheduler
from xce.core.scheduler.state import SchedulerState
from xce.explain.explanation import Holder, Place
from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.model.selection import JobRef
from xce.resreq.names import GPUS, RISING
from xce.util.text import counted, listed

_ABOUT_SLOTS = frozenset(
    {Code.EXCLUSIVE, Code.AFFINITY, Code.TOO_FEW_SLOTS, Code.SPAN, Code.SAME, Code.COMPUTE_UNIT, Code.COMPOUND}
)


@dataclass(frozen=True)
class _Lack:
    resource: str
    account: int
    entries: frozenset[int]  # hosts, or one pool
    under: str = ""  # a limit


def holders(scheduler_state: SchedulerState, demand: CompiledRequest, reasons: list[Reason]) -> Iterator[Holder]:
    """Those that are expected to end soonest come first."""
    lacks: dict[int, list[_Lack]] = {}
    for lack in _lacks(scheduler_state.ledgers, demand, reasons):
        if lack.entries:
            lacks.setdefault(lack.account, []).append(lack)
    sweeps: set[int] = set()
    for running_job in scheduler_state.running_jobs.by_end if lacks else ():
        end = running_job.end
        for account, entry, amount in () if running_job.job.id in sweeps else running_job.charges:
            if amount and account in lacks and any(entry in lack.entries for lack in lacks[account]):
                holds = _describe(running_job, lacks, scheduler_state.table.names)
                if running_job.job.chunk:
                    sweeps.add(running_job.job.id)
                    holds = f"a sweep's leases, such as {holds}"
                yield Holder(
                    running_job.job.label, running_job.job.spec.request.user, holds, end if end < UNKNOWN_END else None
                )
                break


def usable_hosts(ledgers: ResourceLedgers, demand: CompiledRequest) -> Mask:
    """Those that could take some of the job if they were idle."""
    usable: Mask = np.logical_or.reduce(
        [
            part.rooms(ledgers.idle, ledgers.idle, has_only_first_host(part)) >= typical_bucket(part)
            for part in demand.terms
        ]
    )
    return usable


def _lacks(ledgers: ResourceLedgers, demand: CompiledRequest, reasons: list[Reason]) -> Iterator[_Lack]:
    usable = usable_hosts(ledgers, demand)
    short: dict[str, Mask] = {}

    def add(resource: str, hosts: Mask) -> None:
        short[resource] = short.get(resource, False) | (hosts & usable)

    for code, subject in dict.fromkeys((reason.code, reason.subject) for reason in reasons):
        if code is Code.SHARED and subject in ledgers.pools:
            yield _Lack(subject, POOLS, frozenset({ledgers.pools[subject]}))
        elif code in (Code.LIMIT, Code.HOST_LIMIT):
            for quota in (quota for quota in demand.quotas if quota.limit == subject):
                entries = [quota.pool] if quota.account == POOLS else np.flatnonzero(usable).tolist()
                yield _Lack(quota.resource, quota.account, frozenset(entries), quota.limit)
        elif code in (Code.SLOTS, Code.RESOURCE):
            # A host is blamed only on the first thing that it lacks, but the job waits for them all.
            for part in demand.terms:
                for supply in (each for each in part.supplies if isinstance(each, Amount)):
                    add(supply.subject, supply.rooms(ledgers.live, has_only_first_host(part)) < typical_bucket(part))
        elif code is Code.SELECT:
            for name in (name for name in subject.split() if name in ledgers.accounts and name not in RISING):
                add(name, usable)
        elif code is Code.GPU or code in _ABOUT_SLOTS:
            add(GPUS if code is Code.GPU else "slots", usable)
    for resource, hosts in short.items():
        yield _Lack(resource, ledgers.accounts.get(resource, SLOTS), frozenset(np.flatnonzero(hosts).tolist()))


def _describe(running_job: RunningJob, lacks: dict[int, list[_Lack]], names: list[str]) -> str:
    amounts: dict[_Lack, int] = {}
    hosts: dict[int, None] = {}
    for account, entry, amount in running_job.charges:
        for lack in lacks.get(account, ()):
            if amount and entry in lack.entries:
                amounts[lack] = amounts.get(lack, 0) + amount
                hosts |= {} if account == POOLS else {entry: None}
    where = ", ".join(names[host] for host in hosts) if len(hosts) <= 3 else counted(len(hosts), "host")
    texts: dict[bool, list[str]] = {False: [], True: []}  # by whether it is cluster-wide
    for lack, amount in amounts.items():
        under = f" under limit {lack.under}" if lack.under else ""
        texts[lack.account == POOLS].append(quantity(lack.resource, amount) + under)
    return ", ".join([f"{listed(texts[False])} on {where}"] * bool(hosts) + texts[True])


_LONGEST_WALK = 10_000  # records; a picker other than the first-come one can only be asked job by job


def place(scheduler: Scheduler, line: RequestClass, entry: PendingJob, index: int, now: float) -> Place | None:
    """None if sessions pass the job's line by."""
    tier, tiers, job = line.tier, scheduler.pending.tiers, entry.job
    if tier is None:
        return None
    picker = scheduler.scheduler_state.plugins.pickers[tier.picker]
    higher = sum(_count(other.entries) for above in tiers[: tiers.index(tier)] for other in above.classes())
    within, is_exact = (
        (_before(tier, line, entry), True) if isinstance(picker, FirstCome) else _walk(picker, tier, entry, now)
    )
    ahead = higher + within + (job.indices.position(index) if job.indices else 0)
    standing = picker.describe(line, line.find(job) or 0, now)
    text = f"{'' if is_exact else 'at least '}{counted(ahead, 'job')} ahead of it" if ahead else "first in line"
    if higher:
        text += f", {'all' if higher == ahead else f'{higher:,}'} in queues that go first"
    rule = f"queue {line.request.queue} (priority {tier.priority}) picks by {tier.picker}"
    return Place(ahead, text, f"{rule}: {standing}")


def _count(entries: Iterable[PendingJob]) -> int:
    return sum([entry.job.count if entry.last_index else 1 for entry in entries])


def _before(tier: PriorityTier, line: RequestClass, entry: PendingJob) -> int:
    ahead, own = 0, line.precedence + job_order(entry)
    for other in tier.classes():
        if other.order >= own:
            break
        passed = (
            len(other.entries)
            if other.precedence < line.precedence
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
        ahead += request_class.entries[index].job.count
        reply = index + 1 if index + 1 < len(request_class.entries) else None
    return ahead, False


def kept_for(scheduler: Scheduler, line: RequestClass, entry: PendingJob, is_first: bool, now: float) -> str:
    """What backfill does for a blocked job, if that is known to be anything."""
    job, demand = entry.job, line.compiled
    yielding = (reason for reason in scheduler.last_result.by_class.values() if reason.code is Code.RESERVED)
    if demand is None or not (is_first or any(reason.subject == job.label for reason in yielding)):
        return ""
    backfill = Backfill(scheduler.scheduler_state, now, lambda job: True)
    backfill.blocked.append((demand, entry))
    held = backfill.reserve_for_blocked()
    if isinstance(held, ResourceReservation):
        return f"; it has {held.describe()} reserved, but no host"
    return "; it has a reservation, which no later job may delay" if held else ""


def reservation_against(controller: Controller, reasons: list[Reason]) -> BackfillReservation | None:
    """The reservation that these reasons name, made again. Sessions publish none."""
    scheduler, scheduler_state = controller.scheduler, controller.scheduler.scheduler_state
    label = next((reason.subject for reason in reasons if reason.code is Code.RESERVED), None)
    waiting: list[Job] = [job for job in controller.unfinished(JobRef.parse(label)) if not job.run] if label else []
    found = scheduler.pending.locate(waiting[0]) if waiting else None
    if found is None or (demand := found[0].compiled) is None:
        return None
    reservations = BackfillReservations(
        scheduler_state.ledgers, scheduler_state.running_jobs, scheduler_state.placer, controller.now
    )
    open_options = demand.open_alternatives(controller.now - found[1].since)
    if demand.caps and reservations.resources.lacking(demand, open_options, math.inf, search=True):
        return None  # then no host is kept for it
    return reservations.reserve(waiting[0], demand, open_options)
