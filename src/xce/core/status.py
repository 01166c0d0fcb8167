"""The state of hosts, queues, users and shared resources, summed up when somebody asks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from xce.core.scheduler.resources.ledger import POOLS
from xce.core.scheduler.scheduler import Scheduler
from xce.model.changes import ClusterState
from xce.model.job import Job, State
from xce.model.spec import Request
from xce.protocol.cluster import HostState, HostStatus, QueueStatus
from xce.resreq.names import RISING


def hosts(scheduler: Scheduler, standing: ClusterState) -> list[HostStatus]:
    table, ledgers = scheduler.scheduler_state.table, scheduler.scheduler_state.ledgers
    tasks: dict[str, Counter[State]] = defaultdict(Counter)
    reserved: dict[str, Counter[str]] = defaultdict(Counter)
    taken_whole = set()
    for running_job in scheduler.scheduler_state.running_jobs.by_key.values():
        job = running_job.job
        assert job.run
        for bucket in job.run.allocation.buckets:
            tasks[bucket.host][job.state] += bucket.tasks
            reserved[bucket.host].update({hold.resource: hold.amount for hold in bucket.holds})
            if not job.preempted and (job.spec.request.exclusive or bucket.slots > bucket.tasks):
                taken_whole.add(bucket.host)
    accounts = {name: ledgers.live.free[account] for name, account in ledgers.accounts.items() if name not in RISING}
    statuses = []
    for number, host in enumerate(table.hosts):
        free = {name: max(0, entries[number]) for name, entries in accounts.items()}
        status: HostState = "ok" if free["slots"] else "closed_Full"
        trouble = scheduler.unavailable.get(host.name) or standing.quarantined_hosts.get(host.name, "")
        if trouble:
            status = "unavail" if table.unavailable[number] else "closed_Fail"
        elif table.reclaimed[number] and not table.closed[number]:
            status, trouble = "closed_Busy", standing.busy_hosts.get(host.name, "")
        elif table.outside_windows[number] and not table.closed[number]:
            status = "closed_Wind"
        elif table.closed[number] or host.name in taken_whole:
            status = "closed_Adm" if table.closed[number] else "closed_Excl"
        load, comment = scheduler.load(host.name), standing.host_comments.get(host.name, "")
        statuses.append(HostStatus(host, status, tasks[host.name], free, reserved[host.name], load, trouble, comment))
    return statuses


def queues(scheduler: Scheduler, standing: ClusterState, jobs: Iterable[Job]) -> list[QueueStatus]:
    tasks = tasks_by(lambda request: request.queue, scheduler, jobs)
    return [
        QueueStatus(
            queue,
            standing.open_queues.get(queue.name, queue.open),
            scheduler.queue_ineligible_reason(queue.name) is None,
            tasks.get(queue.name, Counter()),
            _queue_comment(standing, queue.name),
        )
        for queue in sorted(scheduler.config.queues.values(), key=lambda queue: -queue.priority)
    ]


def _queue_comment(standing: ClusterState, name: str) -> str:
    comments = (standing.queue_open_comments.get(name), standing.queue_active_comments.get(name))
    return "; ".join(dict.fromkeys(filter(None, comments)))


def tasks_by(owner: Callable[[Request], str], scheduler: Scheduler, jobs: Iterable[Job]) -> dict[str, Counter[State]]:
    """A waiting job counts with the fewest tasks that it could start with."""
    tasks: dict[str, Counter[State]] = defaultdict(Counter)
    min_tasks = scheduler.scheduler_state.compiler.min_tasks
    for job in jobs:
        request = job.spec.request
        tasks[owner(request)][job.state] += job.run.allocation.tasks if job.run else job.count * min_tasks(request)
    return dict(tasks)


def shared(scheduler: Scheduler) -> Mapping[str, tuple[int, int]]:
    ledgers = scheduler.scheduler_state.ledgers
    live, idle = ledgers.live.free[POOLS], ledgers.idle.free[POOLS]
    return {name: (max(0, live[pool]), idle[pool]) for name, pool in ledgers.pools.items()}


def availability(scheduler: Scheduler) -> list[str]:
    """Of each host, whatever its jobs. Unlike `hosts`, this and the next two take no time for each job."""
    table = scheduler.scheduler_state.table
    return [
        "unavailable" if unavailable else "quarantined" if quarantined else "closed" if closed else "open"
        for unavailable, quarantined, closed in zip(
            table.unavailable, table.quarantined, table.closed | table.outside_windows, strict=True
        )
    ]


def free_by_host(scheduler: Scheduler, resource: str) -> list[int]:
    ledgers = scheduler.scheduler_state.ledgers
    free: list[int] = ledgers.live.vector(ledgers.accounts[resource]).clip(0).tolist()
    return free


def in_use(scheduler: Scheduler, resource: str) -> tuple[int, int]:
    """What jobs hold of a resource that hosts have, and all that there is."""
    ledgers = scheduler.scheduler_state.ledgers
    live, drained, idle = (
        each.vector(ledgers.accounts[resource]) for each in (ledgers.live, ledgers.drained, ledgers.idle)
    )
    return int((drained - live).sum()), int(idle.sum())
