"""Who holds what a job waits for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xce.explain.explanation import Holder
from xce.model.reasons import Code, Reason
from xce.resreq.names import GPUS, RISING
from xce.sched.books import ResourceLedgers
from xce.sched.constraints import Amount, quantity
from xce.sched.demand import CompiledRequest
from xce.sched.hosts import Mask
from xce.sched.ledger import POOLS, SLOTS
from xce.sched.machinery import SchedulerState
from xce.sched.occupancy import FAR
from xce.sched.timetable import RunningJob
from xce.sched.verdicts import always_leads, typical_bucket
from xce.text import counted, listed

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
                if running_job.job.lease:
                    sweeps.add(running_job.job.id)
                    holds = f"a sweep's leases, such as {holds}"
                yield Holder(
                    running_job.job.label, running_job.job.spec.request.user, holds, end if end < FAR else None
                )
                break


def usable_hosts(ledgers: ResourceLedgers, demand: CompiledRequest) -> Mask:
    """Those that could take some of the job if they were idle."""
    usable: Mask = np.logical_or.reduce(
        [part.rooms(ledgers.idle, ledgers.idle, always_leads(part)) >= typical_bucket(part) for part in demand.parts]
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
            for part in demand.parts:
                for supply in (each for each in part.supplies if isinstance(each, Amount)):
                    add(supply.subject, supply.rooms(ledgers.live, always_leads(part)) < typical_bucket(part))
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
