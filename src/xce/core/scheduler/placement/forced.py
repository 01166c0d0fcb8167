"""Forced placement (`brun`): allocates the hosts that an administrator names, whatever is free there."""

from collections.abc import Mapping
from dataclasses import replace as copy_with

from msgspec.structs import replace

from xce.core.scheduler.request.compiled import CompiledAlternative, CompiledRequest, CompiledTerm, HostTasks
from xce.core.scheduler.resources.ledger import SLOTS, Ledger, ResourceLedgers
from xce.model.errors import XceError
from xce.model.job import Allocation, Bucket, Hold
from xce.model.reasons import Code


def forced_allocation(
    ledgers: ResourceLedgers, compiled: CompiledRequest, hosts: Mapping[str, int | None], by_free_slots: bool
) -> Allocation:
    """The allocation of the first alternative whose GPUs are free on these hosts.

    `hosts` has the tasks for each host, or None to fill it up. Slots, memory, licences and limits may be overdrawn. A
    GPU or a core cannot belong to two jobs: a job is rejected without its GPUs, and runs unpinned without its cores.
    """
    errors = []
    for alternative in compiled.alternatives:
        try:
            allocation = _allocate(ledgers, alternative, _spread(ledgers, alternative, hosts, by_free_slots))
        except XceError as error:
            errors.append(error)
        else:
            return _with_whole_hosts(ledgers, allocation) if compiled.exclusive else allocation
    raise errors[0]


def _spread(
    ledgers: ResourceLedgers, alternative: CompiledAlternative, hosts: Mapping[str, int | None], by_free_slots: bool
) -> HostTasks:
    """Fill the hosts in their order. Tasks that are left over are shared among them evenly."""
    counts = {ledgers.table.ids[name]: count or 0 for name, count in hosts.items()}
    flexible = [host for host, count in counts.items() if not count]
    given, least = sum(counts.values()), alternative.min_tasks
    most = alternative.terms[0].ask.max_tasks if len(alternative.terms) == 1 else least
    if given > most or (given < least and not flexible):
        needed = f"{least:,}" if least == most else f"{least:,} to {most:,}"
        raise XceError(f"The hosts are given {given:,} tasks, and the job has {needed}")
    left = max(0, least - given)
    slots = (ledgers.live if by_free_slots else ledgers.idle).free[SLOTS]
    for host in flexible:
        counts[host] = min(left, max(0, slots[host]))
        left -= counts[host]
    for place, host in enumerate(flexible):
        counts[host] += left // len(flexible) + (place < left % len(flexible))
    return [(host, count) for host, count in counts.items() if count]


def _allocate(ledgers: ResourceLedgers, alternative: CompiledAlternative, host_tasks: HostTasks) -> Allocation:
    """The terms of a compound take their tasks from `host_tasks` in order."""
    ledger, left = ledgers.live.copy(), dict(host_tasks)
    buckets: list[Bucket] = []
    shared: list[Hold] = []
    for term in alternative.terms:
        own = _take_tasks(left, term.ask.min_tasks) if len(alternative.terms) > 1 else host_tasks
        placed = _check_devices(ledgers, term, own, ledger).place_on(own, ledger, ledgers.table.names)
        ledger.take(ledgers.charges(Allocation(placed.buckets)))
        buckets += placed.buckets
        shared += placed.shared
    return Allocation(tuple(buckets), tuple(shared), alternative.text)


def _take_tasks(left: dict[int, int], tasks: int) -> HostTasks:
    host_tasks = []
    for host in left:
        if count := min(tasks, left[host]):
            host_tasks.append((host, count))
            left[host] -= count
            tasks -= count
    return host_tasks


def _check_devices(ledgers: ResourceLedgers, term: CompiledTerm, host_tasks: HostTasks, ledger: Ledger) -> CompiledTerm:
    """Raise if a host is outdated or its GPUs are not free. Returns the term, less an affinity that cannot be met."""
    for place, (host, tasks) in enumerate(host_tasks):
        for check in term.fixed:
            if check.code is Code.HOST_OUTDATED and not check.test(ledger, host):
                raise XceError(f"Host {ledgers.table.names[host]} is {check.message}")
        if term.gpus and term.gpus.room(ledger, host, not place) < tasks:
            wanted, free = term.gpus.wanted(tasks, not place), term.gpus.free(ledger, host)[1]
            raise XceError(f"The job needs {wanted} on {ledgers.table.names[host]}, which has {free} free")
    if term.cores and any(term.cores.room(ledger, host, False) < tasks for host, tasks in host_tasks):
        return copy_with(term, cores=None)
    return term


def _with_whole_hosts(ledgers: ResourceLedgers, allocation: Allocation) -> Allocation:
    """An exclusive job holds every slot of its hosts, so that no later job joins it."""
    tasks, buckets = allocation.tasks_by_host(), []
    for bucket in allocation.buckets:
        slots = ledgers.table.config.hosts[bucket.host].slots
        buckets.append(replace(bucket, slots=bucket.slots + max(0, slots - tasks.pop(bucket.host, slots))))
    return replace(allocation, buckets=tuple(buckets))
