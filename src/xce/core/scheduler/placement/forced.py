"""The allocation of a job that an administrator forces onto named hosts, whatever is free there."""

from collections.abc import Mapping
from dataclasses import replace as copy_with

from msgspec.structs import replace

from xce.core.scheduler.request.compiled import CompiledAlternative, CompiledRequest, CompiledTerm, Seats
from xce.core.scheduler.resources.ledger import SLOTS, Ledger, ResourceLedgers
from xce.model.errors import XceError
from xce.model.job import Allocation, Bucket, Hold


def forced_allocation(
    ledgers: ResourceLedgers, demand: CompiledRequest, hosts: Mapping[str, int | None], by_free_slots: bool
) -> Allocation:
    """`hosts` has the tasks for each host, or None to fill it up. The first option whose GPUs are free is taken.

    Slots, memory, licences and limits may be overdrawn. A GPU or a core cannot belong to two jobs: a job is refused
    without its GPUs, and runs unpinned without its cores.
    """
    refusals = []
    for option in demand.options:
        try:
            allocation = _allocate(ledgers, option, _spread(ledgers, option, hosts, by_free_slots))
        except XceError as error:
            refusals.append(error)
        else:
            return _with_whole_hosts(ledgers, allocation) if demand.exclusive else allocation
    raise refusals[0]


def _spread(
    ledgers: ResourceLedgers, option: CompiledAlternative, hosts: Mapping[str, int | None], by_free_slots: bool
) -> Seats:
    """Fill the hosts in their order. Tasks that are left over are shared among them evenly."""
    counts = {ledgers.table.ids[name]: count or 0 for name, count in hosts.items()}
    flexible = [host for host, count in counts.items() if not count]
    given, least = sum(counts.values()), option.min_tasks
    most = option.parts[0].ask.max_tasks if len(option.parts) == 1 else least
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


def _allocate(ledgers: ResourceLedgers, option: CompiledAlternative, seats: Seats) -> Allocation:
    """The terms of a compound take their tasks from `seats` in order."""
    ledger, left = ledgers.live.copy(), dict(seats)
    buckets: list[Bucket] = []
    shared: list[Hold] = []
    for part in option.parts:
        own = _take_tasks(left, part.ask.min_tasks) if len(option.parts) > 1 else seats
        piece = _check_devices(ledgers, part, own, ledger).piece(own, ledger, ledgers.table.names)
        ledger.take(ledgers.charges(Allocation(piece.buckets)))
        buckets += piece.buckets
        shared += piece.shared
    return Allocation(tuple(buckets), tuple(shared), option.text)


def _take_tasks(left: dict[int, int], tasks: int) -> Seats:
    seats = []
    for host in left:
        if count := min(tasks, left[host]):
            seats.append((host, count))
            left[host] -= count
            tasks -= count
    return seats


def _check_devices(ledgers: ResourceLedgers, part: CompiledTerm, seats: Seats, ledger: Ledger) -> CompiledTerm:
    """Refuse a term whose GPUs are not free, and return it without its affinity if its cores are not."""
    for place, (host, tasks) in enumerate(seats):
        if part.gpus and part.gpus.room(ledger, host, not place) < tasks:
            wanted, free = part.gpus.wanted(tasks, not place), part.gpus.free(ledger, host)[1]
            raise XceError(f"The job needs {wanted} on {ledgers.table.names[host]}, which has {free} free")
    if part.cores and any(part.cores.room(ledger, host, False) < tasks for host, tasks in seats):
        return copy_with(part, cores=None)
    return part


def _with_whole_hosts(ledgers: ResourceLedgers, allocation: Allocation) -> Allocation:
    """An exclusive job holds every slot of its hosts, so that no later job joins it."""
    tasks, buckets = allocation.tasks_by_host(), []
    for bucket in allocation.buckets:
        slots = ledgers.table.config.hosts[bucket.host].slots
        buckets.append(replace(bucket, slots=bucket.slots + max(0, slots - tasks.pop(bucket.host, slots))))
    return replace(allocation, buckets=tuple(buckets))
