"""Infers a cluster from a log, for a site that has no configuration yet."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter, itemgetter

from msgspec.structs import replace as replace_fields

from xce.config.schema import MAX_SLOTS, Config, Host
from xce.model.errors import XceError
from xce.resreq import Primary, ResreqError, Usage, branches, canonical, parse
from xce.sim.configs import POOL, on_one_pool
from xce.sim.replay import Setup
from xce.sim.spool import Spool
from xce.sim.workload import Arrival, Workload
from xce.util.text import counted, size

_UNLIMITED_MEMORY = 2**56  # bytes, of a pool whose log does not say when its jobs ran


@dataclass(frozen=True)
class _Needs:
    """The parts of a job's requirement that an inferred cluster can model."""

    requirement: str
    memory: Usage | None
    is_partial: bool  # it also asked for something else


def infer_cluster(workload: Workload, defaults: Config, procs: int | None) -> tuple[Workload, Setup, list[str]]:
    """Return the workload with the requirements that can be modelled, a cluster for it, and what was assumed.

    Each host that the log names gets the most slots and memory that its jobs held at once. If the log does not name
    every job's hosts, or `procs` is given, the cluster is one pool.
    """
    is_pool = procs is not None or not all(job.hosts and job.started is not None for job in workload.arrivals)
    simplified = replace(workload, arrivals=Spool(Arrival, attrgetter("submit")))
    steps = Spool(tuple[float, str, int, int], itemgetter(0, 2))  # at one time, ends come before starts
    slots, memory, partial = Counter[str](), Counter[str](), 0
    for job in workload.arrivals:
        needs = _needs(job.requirement, is_pool)
        partial += needs.is_partial
        simplified.arrivals.add(replace_fields(job, requirement=needs.requirement, hosts=None))
        for place, (host, tasks) in enumerate(({POOL: job.tasks} if is_pool else job.hosts or {}).items()):
            reserved = _reserved(needs.memory, tasks, is_first_host=not place)
            slots[host], memory[host] = max(slots[host], tasks), max(memory[host], reserved)
            if job.started is not None and job.length:
                steps.extend(
                    [(job.started, host, tasks, reserved), (job.started + job.length, host, -tasks, -reserved)]
                )
    used_slots, used_memory = Counter[str](), Counter[str]()
    for _, host, tasks, reserved in steps:
        used_slots[host] += tasks
        used_memory[host] += reserved
        slots[host], memory[host] = max(slots[host], used_slots[host]), max(memory[host], used_memory[host])

    if is_pool:
        setup, assumed = _pool(workload, defaults, procs, (slots[POOL], memory[POOL]) if len(steps) else None)
    else:
        hosts = {name: Host(name, min(slots[name], MAX_SLOTS), memory[name]) for name in sorted(slots)}
        setup = Setup(replace_fields(defaults, hosts=hosts))
        totals = counted(setup.slots, "slot") + f" and {size(memory.total(), 1)}" * bool(memory.total())
        assumed = [
            f"The cluster is the log's {counted(len(hosts), 'host')}, each as large as the most that its jobs held at "
            f"once: {totals} in all"
        ]
    assumed.append(
        f'The current policy is picker = "{defaults.picker}" with backfill = "{defaults.backfill}", in one queue '
        "without priorities, limits or shares"
    )
    if partial:
        assumed.append(f"Requirements of {counted(partial, 'job')} for GPUs, licences or kinds of host are ignored")
    return simplified, setup, assumed


def _pool(
    workload: Workload, defaults: Config, procs: int | None, peak: tuple[int, int] | None
) -> tuple[Setup, list[str]]:
    """`peak` is the most slots and memory in use at once, if the log says when its jobs ran."""
    if procs is not None:
        source = "from --procs"
    elif workload.procs:
        procs, source = workload.procs, "as the log states"
    elif peak:
        procs, source = peak[0], "the log's peak use"
    else:
        raise XceError(f"{workload.name} does not state its machine's size; give --procs or --config")
    config = on_one_pool(defaults, procs)
    is_memory_known = bool(peak and peak[1] and procs == peak[0])
    memory = peak[1] if peak and is_memory_known else _UNLIMITED_MEMORY
    setup = Setup(replace_fields(config, hosts={POOL: Host(POOL, procs, memory)}))
    held = (
        f"and {size(memory, 1)}, the most that was reserved at once" if is_memory_known else "with no limit on memory"
    )
    return setup, [f"The cluster is one pool of {counted(procs, 'slot')} ({source}), {held}"]


@lru_cache(maxsize=4096)
def _needs(text: str, is_pool: bool) -> _Needs:
    try:
        first = branches(parse(text))[0].requirement
    except ResreqError:
        return _Needs("", None, True)
    primary = first if isinstance(first, Primary) else first.terms[0].primary
    usages = primary.rusage[0] if primary.rusage else ()
    memory = next((usage for usage in usages if usage.resource == "mem"), None)
    span = None if is_pool or (primary.span and primary.span.tiles) else primary.span
    kept = Primary(rusage=((memory,),) if memory else (), span=span)
    is_partial = primary.select is not None or len(usages) > bool(memory)
    return _Needs(canonical(kept) if memory or span else "", memory, is_partial)


def _reserved(memory: Usage | None, tasks: int, is_first_host: bool) -> int:
    """The bytes that a job reserves on one of its hosts."""
    if memory is None or (memory.scope == "job" and not is_first_host):
        return 0
    return memory.amount * (tasks if memory.scope == "task" else 1)
