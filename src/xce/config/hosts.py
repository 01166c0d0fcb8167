"""Reads the [hosts] and [host_groups] tables."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

from msgspec.structs import replace

from xce.config import values as v
from xce.config.keys import Ref, readers_of
from xce.config.schema import MAX_CPUS, Cpu, Gpu, Host, HostHardware, Resource
from xce.config.values import Invalid, Table, under
from xce.resreq.errors import quote
from xce.util.text import nearest

MAX_HOSTS = 100_000
SIMULATED_SLOTS = 8  # where there is no machine to take the number from
LOCAL = "localhost"

_GB = 2**30
_RANGE = re.compile(r"\s*([0-9]{1,12})\s*(?:-\s*([0-9]{1,12})\s*)?")
_TOPOLOGY = ("sockets", "numa", "cores", "threads")
_PROBED = {"mem": "mem", "swap": "swp", "tmp": "tmp"}


def expand_names(pattern: str) -> list[str]:
    """Expand a host range: `n[08-10,12]` is n08, n09, n10 and n12. There may be several brackets."""
    pieces = re.split(r"\[([^\[\]]*)\]", pattern)
    ranges = [[_range(item) for item in piece.split(",")] for piece in pieces[1::2]]
    if prod(sum(len(numbers) for numbers, _ in items) for items in ranges) > MAX_HOSTS:
        raise Invalid(f"{quote(pattern)} stands for more than {MAX_HOSTS:,} hosts")
    v.name("0".join(pieces[::2]))
    choices = [[piece] for piece in pieces]
    choices[1::2] = [[f"{n:0{width}}" for numbers, width in items for n in numbers] for items in ranges]
    return ["".join(parts) for parts in product(*choices)]


def check_name_pattern(pattern: str) -> str:
    """Check a host name, a range, or a pattern with `*`, and return one name that it matches."""
    if "*" in pattern and "[" in pattern:
        raise Invalid("a pattern has ranges or *, not both")
    return expand_names(pattern.replace("*", "x"))[0]


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Whether a host name matches one of these patterns, which `check_name_pattern` has passed."""
    return any(fnmatchcase(name, each) if "*" in each else name in _names_in(each) for each in patterns)


@lru_cache(maxsize=64)
def _names_in(pattern: str) -> frozenset[str]:
    return frozenset(expand_names(pattern))


def _range(item: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(item)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise Invalid(f"a range of hosts rises, as in n[001-200] or n[1-4,7]; {quote(item)} is not one")
    return range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])


def read_hosts(
    value: object, resources: Mapping[str, Resource], machine: Host | None, slots: int | None
) -> dict[str, Host]:
    """Read a private or simulated cluster's hosts. `machine` is the local host, and `slots` overrides its slots."""
    declared = v.table(value)
    if machine and slots:
        machine = replace(machine, slots=slots)
    if not declared:
        only = machine or (_host({"slots": slots}, _defaults({"slots": slots}, None)) if slots else None)
        return {only.name: only} if only else {}

    read = _host_reader(resources)
    local_name = machine.name if machine else LOCAL
    hosts: dict[str, Host] = {}
    for pattern, table in declared.items():
        with under(pattern):
            given, template = read(table), None
            for name in expand_names(pattern):
                if name in (LOCAL, local_name):
                    own = given | {"slots": slots} if slots else given
                    host = _host(own, machine or _defaults(own, None))
                else:
                    template = template or _host(given, _defaults(given, machine))
                    host = replace(template, name=name)
                if hosts.setdefault(host.name, host) is not host:
                    raise Invalid(f"host {host.name} is declared twice")
            if len(hosts) > MAX_HOSTS:
                raise Invalid(f"a cluster may have {MAX_HOSTS:,} hosts")
    return hosts


def read_members(value: object, resources: Mapping[str, Resource], members: Mapping[str, Host]) -> dict[str, Host]:
    """Read a shared cluster's hosts: those declared, then the other members. A table overrides what was probed."""
    hosts: dict[str, Host] = {}
    for name, (pattern, given) in declared_members(value, resources).items():
        with under(pattern):
            hosts[name] = member_host(members.get(name) or Host(name, slots=0, mem=0), given, resources)
    return hosts | {name: member_host(host, None, resources) for name, host in members.items() if name not in hosts}


def declared_members(value: object, resources: Mapping[str, Resource]) -> dict[str, tuple[str, Table]]:
    """The pattern and the table of each host that a shared cluster's file declares."""
    read = _host_reader(resources)
    declared: dict[str, tuple[str, Table]] = {}
    for pattern, table in v.table(value).items():
        with under(pattern):
            entry = (pattern, read(table))
            for name in expand_names(pattern):
                if name in declared:
                    raise Invalid(f"host {name} is declared twice")
                declared[name] = entry
            if len(declared) > MAX_HOSTS:
                raise Invalid(f"a cluster may have {MAX_HOSTS:,} hosts")
    return declared


def member_host(probed: Host, given: Table | None, resources: Mapping[str, Resource]) -> Host:
    """A member as it was probed, with its table, if any, over that."""
    base = _with_declared_resources(probed, resources)
    return base if given is None else _host(given, base, strict=False)  # its GPUs may yet be found


def read_template_host(table: Table, resources: Mapping[str, Resource]) -> Host:
    """Read the keys of a template that describe its hosts."""
    given = _host_reader(resources)(table)
    return _host(given, _defaults(given, None))


def _with_declared_resources(host: Host, resources: Mapping[str, Resource]) -> Host:
    """Drop the resources that the host once reported, and that have since been removed or given another type."""
    if not host.resources:
        return host
    types = {"boolean": bool, "number": float, "string": str}
    own = {name: types[resource.type] for name, resource in resources.items() if resource.shared is None}
    return replace(host, resources={name: each for name, each in host.resources.items() if type(each) is own.get(name)})


def _host_reader(resources: Mapping[str, Resource]) -> v.Reader[Table]:
    fields = readers_of(Host, HostHardware, refs={Ref.HOST_RESOURCES: lambda value: _resources(value, resources)})
    read = v.record(fields)

    def read_host(value: object) -> Table:
        for key, item in v.table(value).items():  # two mistakes for which suggesting the nearest key would mislead
            if key not in fields and key in resources:
                raise Invalid(f"a site's resource is given as resources = {{ {key} = ... }}", key)
            if isinstance(item, dict) and not nearest(key, fields):
                raise Invalid('unknown key; a host name with dots goes in quotes, as in [hosts."n1.example.org"]', key)
        return read(value)

    return read_host


def _resources(value: object, resources: Mapping[str, Resource]) -> dict[str, bool | float | str]:
    readers: dict[str, v.Reader[Any]] = {"boolean": v.flag, "number": v.amount, "string": v.text}
    held = {}
    for name, item in v.table(value).items():
        if name not in resources:
            raise Invalid(f"{v.unknown('resource', name, resources)} Resources are declared under [resources].", name)
        with under(name):
            if resources[name].shared is not None:
                raise Invalid("this resource is shared by the cluster, so no host has its own")
            held[name] = readers[resources[name].type](item)
    return held


def _defaults(given: Table, machine: Host | None) -> Host:
    """The values that a host has for the keys that its table leaves out."""
    if machine:
        host = Host(LOCAL, machine.slots, machine.mem, machine.swap, machine.tmp, machine.type, machine.model)
        return replace(host, hostname=machine.hostname)
    slots: int = given.get("slots", SIMULATED_SLOTS)
    return Host(LOCAL, slots, mem=4 * _GB * slots, swap=16 * _GB, tmp=100 * _GB)


def _host(given: Table, base: Host, *, strict: bool = True) -> Host:
    host = replace(base, **{key: value for key, value in given.items() if key in Host.__struct_fields__})
    return replace(
        host,
        gpus=_gpus(given, base.gpus, strict),
        cpus=_cpus(given, host.slots) if any(key in given for key in _TOPOLOGY) else base.cpus,
        resources=base.resources | host.resources,
        measured=base.measured - {resource for key, resource in _PROBED.items() if key in given},
    )


def _gpus(given: Table, probed: tuple[Gpu, ...], strict: bool) -> tuple[Gpu, ...]:
    """The nth GPU in the file amends the nth that was probed, unless it names another."""
    by_id = {gpu.id: gpu for gpu in probed}
    gpus: dict[str, Gpu] = {}
    for place, own in enumerate(given.get("gpus", [{}] * len(probed))):
        id = own.get("id", probed[place].id if place < len(probed) else str(place))
        if id in gpus:
            raise Invalid(f"two GPUs have the id {id}", "gpus")
        base = by_id.get(id, Gpu(id))
        model, memory = given.get("gpu_model", base.model), given.get("gpu_mem", base.memory)
        gpus[id] = Gpu(id, own.get("model", model), own.get("mem", memory))
    for key in ("gpu_model", "gpu_mem"):
        if key in given and "gpus" not in given and not gpus and strict:
            raise Invalid("this host has no GPUs; say how many with gpus", key)
    return tuple(gpus.values())


def _cpus(given: Table, slots: int) -> tuple[Cpu, ...]:
    shape = HostHardware(**{key: given[key] for key in _TOPOLOGY if key in given})
    sockets, threads = shape.sockets, shape.threads
    cores = shape.cores or max(1, -(-slots // sockets))
    nodes, all_cores = shape.numa or sockets, sockets * cores
    if all_cores * threads > MAX_CPUS:
        raise Invalid(f"a host may have {MAX_CPUS:,} hardware threads")
    if all_cores % nodes or (nodes % sockets and sockets % nodes):
        raise Invalid(f"{nodes} NUMA nodes cannot share {sockets} sockets of {cores} cores evenly", "numa")
    return tuple(
        Cpu(core * threads + thread, core, core // cores, core * nodes // all_cores)
        for core in range(all_cores)
        for thread in range(threads)
    )


class HostNames:
    """The host groups, and a reader for lists that name hosts, ranges of hosts and groups."""

    def __init__(self, hosts: Collection[str], local_name: str, groups: object) -> None:
        self._hosts = hosts
        self._local_name = local_name
        self.groups: dict[str, tuple[str, ...]] = {}
        for name, members in v.table(groups).items():
            with under(name):
                if v.name(name) in hosts:
                    raise Invalid("a host has this name already")
                listed = self.read(members)
                self.groups[name] = tuple(dict.fromkeys(h for item in listed for h in self.groups.get(item, (item,))))

    def read(self, value: object) -> tuple[str, ...]:
        names: dict[str, None] = {}
        for pattern in v.many(v.text)(value):
            for written in expand_names(pattern):
                name = self._local_name if written == LOCAL else written
                if name not in self._hosts and name not in self.groups:
                    raise v.unknown("host or host group", written, [*self.groups, *self._hosts])
                names[name] = None
        return tuple(names)
