"""CPU affinity: chooses a host's threads, cores, sockets and NUMA nodes. A set of threads is an integer bit mask."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from xce.config.schema import Cpu, Host
from xce.core.scheduler.resources.hosts import Counts, HostTable, Mask, threads_of
from xce.core.scheduler.resources.ledger import CPU_BITS, Ledger
from xce.model.reasons import Code
from xce.resreq.tree import Affinity, Level


class Topology:
    """A host's threads, grouped into cores, NUMA nodes and sockets."""

    def __init__(self, cpus: tuple[Cpu, ...]) -> None:
        self.cpus = cpus
        self.everything = sum(1 << cpu.id for cpu in cpus)
        self.units: dict[Level, list[int]] = {
            "thread": [1 << cpu.id for cpu in sorted(cpus, key=lambda cpu: (cpu.socket, cpu.numa, cpu.core))],
            "core": self._sets([(cpu.socket, cpu.numa, cpu.core) for cpu in cpus]),
            "numa": self._sets([(cpu.numa,) for cpu in cpus]),
            "socket": self._sets([(cpu.socket,) for cpu in cpus]),
        }

    def _sets(self, keys: list[tuple[int, ...]]) -> list[int]:
        sets: dict[tuple[int, ...], int] = {}
        for key, cpu in zip(keys, self.cpus, strict=True):
            sets[key] = sets.get(key, 0) | 1 << cpu.id
        return [sets[key] for key in sorted(sets)]

    def within(self, level: Level, threads: int) -> list[int]:
        return [unit for unit in self.units[level] if unit & threads == unit]

    def around(self, level: Level, threads: int) -> int:
        return sum(unit for unit in self.units[level] if unit & threads)

    def ids(self, threads: int) -> tuple[int, ...]:
        return tuple(sorted(cpu.id for cpu in self.cpus if threads >> cpu.id & 1))


_topology = lru_cache(maxsize=256)(Topology)


class Pinning(NamedTuple):
    """The CPUs that a bucket holds, those that each task is bound to, and the NUMA nodes for its memory."""

    cpus: tuple[int, ...]
    pinned: tuple[tuple[int, ...], ...]
    memory_nodes: tuple[int, ...]


def _one_group(topology: Topology, spec: Affinity, free: int) -> int:
    """`spec.count` units out of the free threads, or 0."""
    domains = topology.units[spec.same] if spec.same else [topology.everything]
    if spec.distribute == "balance":
        nodes = max(topology.units["socket"], topology.units["numa"], key=len)
        emptiest_first = sorted(domains if spec.same else nodes, key=lambda domain: -(domain & free).bit_count())
        domains = emptiest_first if spec.same else emptiest_first + domains
    for domain in domains:
        units = topology.within(spec.unit, free & domain)
        if len(units) >= spec.count:
            return sum(units[: spec.count])
    return 0


def _tasks(topology: Topology, spec: Affinity, free: int) -> Iterator[int]:
    """The threads for each task in turn, until too few are free."""
    fence, scope = spec.exclusive, spec.exclusive_scope or "alljobs"
    if fence and scope == "alljobs":
        free = sum(topology.within(fence, free))
    while True:
        task, left = 0, free
        for _ in range(spec.groups):
            group = _one_group(topology, spec, left)
            if not group:
                return
            task |= group
            left &= ~(topology.around(fence, group) if fence and scope == "intask" else group)
        yield task
        free &= ~(task | topology.around(fence, task) if fence and scope != "intask" else task)


def _domains(topology: Topology, spec: Affinity) -> list[int]:
    return topology.units[spec.pack_into] if spec.pack_into else [topology.everything]


@lru_cache(maxsize=2**14)
def _room(topology: Topology, spec: Affinity, free: int) -> int:
    return max(sum(1 for _ in _tasks(topology, spec, free & domain)) for domain in _domains(topology, spec))


def _topology_reader() -> Callable[[Host], Topology]:
    by_shape: dict[tuple[int, int], Topology] = {}

    def read(host: Host) -> Topology:
        shape = (id(host.cpus), host.slots)  # the hosts of one range share their tuple, which is slow to hash
        if shape not in by_shape:
            by_shape[shape] = _topology(threads_of(host))
        return by_shape[shape]

    return read


class Cores:
    """The `Supply` of CPUs for a term with an `affinity` section."""

    code = Code.AFFINITY
    subject = "affinity"

    def __init__(self, table: HostTable, spec: Affinity) -> None:
        self._spec = spec
        self._topologies = table.derived("topologies", object, _topology_reader)

        def reader() -> Callable[[Host], int]:
            topology_of, room = _topology_reader(), cache(lambda topology: _room(topology, spec, topology.everything))
            return lambda host: room(topology_of(host))

        self._when_idle: Counts = table.derived(spec, np.int64, reader)

    def room(self, ledger: Ledger, host: int, is_first_host: bool) -> int:
        topology = self._topologies[host]
        return _room(topology, self._spec, ledger.free[CPU_BITS][host] & topology.everything)

    def rooms(self, ledger: Ledger, is_first_host: bool) -> Counts:
        rooms = self._when_idle.copy()
        for host in ledger.free[CPU_BITS]:
            rooms[host] = self.room(ledger, host, is_first_host)
        return rooms

    def has_room(self, ledger: Ledger, tasks: int, is_first_host: bool) -> Mask:
        return self.rooms(ledger, is_first_host) >= tasks

    def wanted(self, tasks: int, is_first_host: bool) -> str:
        count = tasks * self._spec.count * self._spec.groups
        unit = "NUMA node" if self._spec.unit == "numa" else self._spec.unit
        return f"{count} {unit}{'s' * (count != 1)} placed as its affinity says"

    def free(self, ledger: Ledger, host: int) -> tuple[int, str]:
        count = len(self._topologies[host].within(self._spec.unit, ledger.free[CPU_BITS][host]))
        return count, str(count)

    def choose(self, ledger: Ledger, host: int, tasks: int) -> Pinning:
        topology, spec, free = self._topologies[host], self._spec, ledger.free[CPU_BITS][host]
        # `pack` tries single NUMA nodes and sockets before it lets the job straddle them.
        near = [*topology.units["numa"], *topology.units["socket"]] if spec.distribute == "pack" else []
        domains = _domains(topology, spec) if spec.pack_into else [*near, topology.everything]
        tries = (list(islice(_tasks(topology, spec, free & domain), tasks)) for domain in domains)
        chosen = next(found for found in tries if len(found) == tasks)
        taken = sum(chosen)
        nodes = {cpu.numa for cpu in topology.cpus if taken >> cpu.id & 1} if spec.membind == "localonly" else set()
        if spec.exclusive and (spec.exclusive_scope or "alljobs") == "alljobs":
            taken |= topology.around(spec.exclusive, taken)
        pinned = tuple(topology.ids(topology.around(spec.cpubind or spec.unit, task)) for task in chosen)
        return Pinning(topology.ids(taken), pinned, tuple(sorted(nodes)))
