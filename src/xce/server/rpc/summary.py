"""Handlers of the requests about the whole cluster. They show no more than bjobs, bqueues and bhosts do."""

import time
from collections import Counter, defaultdict
from itertools import pairwise

from xce.explain.finished import waited
from xce.journal.events import STEP
from xce.model.job import STARTED, WAITING, State
from xce.model.reasons import Code
from xce.protocol import requests
from xce.resreq.names import GPUS, scale
from xce.server.pacing import TimeSlice, batches
from xce.server.rpc.context import Context

_POINTS = 120


async def cluster(context: Context, request: requests.ClusterInfo) -> object:
    engine = context.service.engine
    config = engine.controller.config
    return {
        "name": config.name,
        "user": context.user,
        "queues": list(config.queues),
        "problem": engine.failure and str(engine.failure),
    }


async def totals(context: Context, request: requests.Totals) -> object:
    engine, time_slice = context.service.engine, TimeSlice()
    controller = engine.current()
    jobs: dict[str, Counter[State]] = defaultdict(Counter)
    causes: Counter[str] = Counter()
    slots: Counter[str] = Counter()
    for waiting in batches(controller.waiting(), 200):
        for cause, queue, count in waiting:
            jobs[queue][State.PSUSP if cause == Code.HELD else State.PEND] += count
            causes[cause] += count
        await time_slice.yield_if_due()
    chunks = [job for job in controller.started() if job.chunk]  # they hold a sweep's slots
    for started in batches(controller.started_jobs() + chunks, 1000):
        for job in started:
            if job.run and job.state in STARTED:
                queue = job.spec.request.queue
                jobs[queue][job.state] += not job.chunk
                for bucket in () if job.progress or job.preempted else job.run.allocation.buckets:
                    slots[queue] += bucket.slots
        await time_slice.yield_if_due()
    controller = engine.controller
    unfinished = [state for state in State if state in WAITING | STARTED]
    return {
        "jobs": {state: sum(counts[state] for counts in jobs.values()) for state in unfinished},
        "queues": [
            {
                "name": (name := each.queue.name),
                "priority": each.queue.priority,
                "open": each.open,
                "active": each.active,
                "slots": slots[name],
                "jobs": {state: jobs[name][state] for state in unfinished},
            }
            for each in controller.queues(count_tasks=False)
        ],
        "causes": [{"cause": cause, "text": waited(cause), "jobs": count} for cause, count in causes.most_common()],
        "hosts": Counter(controller.inspector.availability()),
        "resources": {name: controller.inspector.in_use(name) for name in ("slots", "mem", GPUS)},
        "shared": {
            name: ((total - free) / scale(name), total / scale(name))
            for name, (free, total) in controller.shared().items()
        },
        "meters": engine.metrics.as_json(),
        "journal_ok": engine.failure is None,
    }


async def hosts(context: Context, request: requests.ListHosts) -> object:
    controller = context.service.engine.controller
    inspector, text, state = controller.inspector, request.text, request.state
    offset, limit = request.offset, request.limit
    known, states = list(controller.config.hosts.values()), inspector.availability()
    free = {name: inspector.free_by_host(name) for name in ("slots", "mem", GPUS)}
    chosen = [n for n, host in enumerate(known) if text.lower() in host.name.lower() and state in ("", states[n])]

    def row(number: int) -> dict[str, object]:
        host = known[number]
        totals = {"slots": host.slots, "mem": host.mem, GPUS: len(host.gpus)}
        return {
            "name": host.name,
            "state": states[number],
            "model": host.model,
            "resources": {name: (total - free[name][number], total) for name, total in totals.items()},
            "load": inspector.load(host.name).get("r1m"),
            "trouble": inspector.unavailable_hosts.get(host.name)
            or controller.cluster_state.quarantined_hosts.get(host.name)
            or inspector.memory_shortage(host.name),
        }

    return {
        "map": [(known[n].name, states[n], known[n].slots - free["slots"][n], known[n].slots) for n in chosen],
        "page": [row(number) for number in chosen[offset : offset + limit]],
    }


async def host_status(context: Context, request: requests.HostStatuses) -> object:
    rows = []
    for each in context.service.engine.current().hosts():
        host, free = each.host, each.free
        slots, gpus = (host.slots, free["slots"] - each.reserved_slots), (len(host.gpus), free[GPUS])
        rows.append((host.name, each.status, *slots, host.mem, free["mem"], *gpus))
    return rows


async def levels(context: Context, request: requests.Levels) -> object:
    width = STEP * max(1, round(request.seconds / _POINTS / STEP))
    await context.service.engine.committed()
    now = time.time()
    first = (now - request.seconds) // width + 1
    edges = [*(width * number for number in range(int(first), int(-(-now // width)))), now]
    sums = context.service.engine.journal.level_sums(edges)
    return [
        (start, end, *((after - before) / (end - start) for before, after in zip(*pair, strict=True)))
        for (start, end), pair in zip(pairwise(edges), pairwise(sums), strict=True)
    ]
