"""The status of hosts, queues, users and shared resources, computed on request."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from xce.core.jobs.store import JobStore
from xce.core.scheduler.resources.hosts import SHORT_OF_MEMORY
from xce.core.scheduler.resources.ledger import POOLS, LedgerKey
from xce.core.scheduler.scheduler import Scheduler
from xce.model.changes import ClusterState
from xce.model.job import State
from xce.model.spec import Request
from xce.protocol.cluster import HostState, HostStatus, QueueStatus
from xce.resreq.names import scale


def hosts(scheduler: Scheduler, cluster_state: ClusterState) -> list[HostStatus]:
    table, ledgers = scheduler.scheduler_state.table, scheduler.scheduler_state.ledgers
    tasks: dict[str, Counter[State]] = defaultdict(Counter)
    reserved: dict[str, Counter[str]] = defaultdict(Counter)
    exclusive = set()
    for running_job in scheduler.scheduler_state.running_jobs.by_key.values():
        job = running_job.job
        assert job.run
        for bucket in job.run.allocation.buckets:
            tasks[bucket.host][job.state] += bucket.tasks
            reserved[bucket.host].update({hold.resource: hold.amount for hold in bucket.holds})
            if not job.preempted and (job.spec.request.exclusive or bucket.slots > bucket.tasks):
                exclusive.add(bucket.host)
    accounts = {name: ledgers.live.free[number] for name, number in ledgers.accounts.items() if name not in table.load}
    statuses, (unused, maintenance) = [], _advance_reserved(scheduler)
    for number, host in zip(table.in_config_order(), table.config.hosts.values(), strict=True):
        free = {name: max(0, entries[number]) for name, entries in accounts.items()}
        status: HostState = "ok" if free["slots"] else "closed_Full"
        problem = scheduler.unavailable.get(host.name) or cluster_state.quarantined_hosts.get(host.name, "")
        if problem:
            status = "unavail" if table.unavailable[number] else "closed_Fail"
        elif table.reclaimed[number] and not table.closed[number]:
            status, problem = "closed_Busy", cluster_state.busy_hosts.get(host.name, "")
        elif table.short_of_memory[number] and not table.closed[number]:
            status, problem = "closed_Busy", SHORT_OF_MEMORY
        elif table.outside_windows[number] and not table.closed[number]:
            status = "closed_Wind"
        elif table.closed[number] or host.name in maintenance:
            status = "closed_Adm"
        elif host.name in exclusive:
            status = "closed_Excl"
        load, comment = scheduler.load(host.name), cluster_state.host_comments.get(host.name, "")
        idle = min(unused[host.name], free["slots"])
        statuses.append(
            HostStatus(host, status, tasks[host.name], free, reserved[host.name], load, problem, comment, idle)
        )
    return statuses


def _advance_reserved(scheduler: Scheduler) -> tuple[Counter[str], set[str]]:
    """The slots of active advance reservations that their jobs do not use, by host, and the hosts in maintenance."""
    calendar, hosts = scheduler.scheduler_state.calendar, scheduler.config.hosts
    unused, maintenance = Counter[str](), set[str]()
    for id in calendar.active:
        reservation, used = scheduler.advance_reservations[id], calendar.used(id)
        for host in reservation.hosts.keys() & hosts.keys():
            unused[host] += max(0, reservation.slots_on(host, hosts[host].slots) - used.get(host, 0))
            if not reservation.users:
                maintenance.add(host)
    return unused, maintenance


def queues(scheduler: Scheduler, cluster_state: ClusterState, store: JobStore | None) -> list[QueueStatus]:
    tasks = tasks_by(lambda request: request.queue, scheduler, store) if store else {}
    return [
        QueueStatus(
            queue,
            cluster_state.open_queues.get(queue.name, queue.open),
            scheduler.queue_ineligible_reason(queue.name) is None,
            tasks.get(queue.name, Counter()),
            _queue_comment(cluster_state, queue.name),
        )
        for queue in sorted(scheduler.config.queues.values(), key=lambda queue: -queue.priority)
    ]


def _queue_comment(cluster_state: ClusterState, name: str) -> str:
    comments = (cluster_state.queue_open_comments.get(name), cluster_state.queue_active_comments.get(name))
    return "; ".join(dict.fromkeys(filter(None, comments)))


def tasks_by(owner: Callable[[Request], str], scheduler: Scheduler, store: JobStore) -> dict[str, Counter[State]]:
    """A waiting job counts with the fewest tasks that it could start with."""
    tasks: dict[str, Counter[State]] = defaultdict(Counter)
    min_tasks = scheduler.scheduler_state.compiler.min_tasks
    for request, count in store.packed_counts.items():
        tasks[owner(request)][State.PEND] += count * min_tasks(request)
    for job in store.unpacked():
        request = job.spec.request
        tasks[owner(request)][job.state] += job.run.allocation.tasks if job.run else job.count * min_tasks(request)
    return dict(tasks)


def shared(scheduler: Scheduler) -> Mapping[str, tuple[int, int]]:
    ledgers = scheduler.scheduler_state.ledgers
    live, idle = ledgers.live.free[POOLS], ledgers.idle.free[POOLS]
    unknown = {name for name, licence in scheduler.licences.by_name.items() if licence.use is None}
    amounts = {name: (max(0, live[pool]), 0 if name in unknown else idle[pool]) for name, pool in ledgers.pools.items()}
    for name in ledgers.table.has_value.keys() & amounts.keys():  # jobs may reserve more than an elim now reports
        pool = ledgers.pools[name]
        amounts[name] = (max(0, live[pool]), ledgers.drained.free[POOLS][pool] - min(0, live[pool]))
    return amounts


def shared_demand(scheduler: Scheduler) -> Mapping[str, float]:
    needs: Counter[LedgerKey] = Counter()
    for request_class in scheduler.pending.classes.values():
        if request_class.compiled and request_class.compiled.uses_pools:
            count = sum([entry.count for entry in request_class.entries])
            for place, amount in request_class.compiled.alternatives[0].least_needs.items():
                needs[place] += amount * count
    return {name: needs[POOLS, pool] / scale(name) for name, pool in scheduler.scheduler_state.ledgers.pools.items()}
