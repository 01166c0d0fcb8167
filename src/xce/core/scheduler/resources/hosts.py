"""The host table: the hosts' attributes, load and state as NumPy columns, indexed by host id."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xce.config.schema import Config, Cpu, Host
from xce.model.reasons import Code
from xce.resreq.names import BUILT_IN, GPUS, MB, Kind, scale

Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]
Floats = NDArray[np.float64]

_IDLE_MINUTES_OF_A_SILENT_HOST = 1e6

SHORT_OF_MEMORY = "short of memory, because jobs outgrew their predicted memory"
# The states in which a host takes no jobs, each with its pending reason and the name of its mask in the table.
UNUSABLE_STATES = {
    Code.HOST_UNAVAILABLE: ("out of touch with the controller", "unavailable"),
    Code.HOST_CLOSED: ("closed by an administrator", "closed"),
    Code.HOST_DISPATCH_WINDOW: ("closed by its dispatch windows", "outside_windows"),
    Code.HOST_QUARANTINED: ("quarantined, because job after job failed to start there", "quarantined"),
    Code.HOST_BUSY: ("busy, because its owner needs it", "reclaimed"),
    Code.HOST_SHORT_OF_MEMORY: (SHORT_OF_MEMORY, "short_of_memory"),
}


def threads_of(host: Host) -> tuple[Cpu, ...]:
    return host.cpus or tuple(Cpu(number, number) for number in range(host.slots))


def _sockets(host: Host) -> int:
    return len({cpu.socket for cpu in host.cpus}) or 1


def _cores(host: Host) -> int:
    return len({cpu.core for cpu in host.cpus}) or host.slots


_ATTRIBUTES: dict[str, Callable[[Host], float | str]] = {
    "hname": lambda host: host.name,
    "type": lambda host: host.type,
    "model": lambda host: host.model,
    "status": lambda host: "ok",  # a host in any other state is never a candidate
    "server": lambda host: True,
    "affinity": lambda host: True,
    "cpuf": lambda host: host.cpuf,
    "ncpus": _cores,
    "nprocs": _sockets,
    "ncores": lambda host: _cores(host) // _sockets(host),
    "nthreads": lambda host: max(1, len(host.cpus) // max(1, _cores(host))),
    "ndisks": lambda host: 1,
    "rexpri": lambda host: 0,
    "maxslots": lambda host: host.slots,
    "maxmem": lambda host: host.mem / MB,
    "maxswp": lambda host: host.swap / MB,
    "maxtmp": lambda host: host.tmp / MB,
    "ngpus": lambda host: len(host.gpus),
    "gpu_model0": lambda host: "".join(host.gpus[0].model.split()) if host.gpus else "",
    "gpu_mtotal0": lambda host: host.gpus[0].memory / MB if host.gpus else 0,
    "gpu_maxfactor": lambda host: max((gpu.memory / 2**30 for gpu in host.gpus), default=0),
}


def capacity(host: Host, resource: str) -> int:
    """How much of a consumable a host has, in the resource's own units."""
    built_in = {"slots": host.slots, "mem": host.mem, "swp": host.swap, "tmp": host.tmp, GPUS: len(host.gpus)}
    if resource in built_in:
        return built_in[resource]
    return round(float(host.resources.get(resource, 0)) * scale(resource))


class HostTable:
    """All that is known of the hosts, apart from what jobs hold on them."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.known = config.known_resources()
        self.hosts = list(config.hosts.values())
        self.names = list(config.hosts)
        self.ids = {name: number for number, name in enumerate(self.names)}
        self.size = len(self.hosts)
        self.load = {name: np.zeros(self.size) for name, kind in self.known.items() if kind is Kind.LOAD}
        for name in self.load.keys() & config.resources.keys():
            self.load[name][:] = [host.resources.get(name, 0) for host in self.hosts]
        self.load["it"][:] = _IDLE_MINUTES_OF_A_SILENT_HOST
        self.closed: Mask = np.array([host.closed for host in self.hosts], dtype=np.bool_)
        self.unavailable: Mask = np.zeros(self.size, np.bool_)
        self.quarantined: Mask = np.zeros(self.size, np.bool_)
        self.reclaimed: Mask = np.zeros(self.size, np.bool_)  # by their owners
        self.short_of_memory: Mask = np.zeros(self.size, np.bool_)
        self.outside_windows: Mask = np.zeros(self.size, np.bool_)  # closed by their dispatch windows
        # For each queue with an accept interval, the hosts that started one of its jobs too recently.
        self.in_accept_interval: dict[str, Mask] = {
            name: np.zeros(self.size, np.bool_) for name, queue in config.queues.items() if queue.accept_interval
        }
        # For each number that an elim reports, the hosts on which it has a value.
        self.has_value: dict[str, Mask] = {
            name: np.ones(self.size, np.bool_)
            for name, resource in config.resources.items()
            if resource.elim and resource.type == "number"
        }
        self.reserved_hosts: dict[str, Mask] = {}  # of each advance reservation that jobs can name
        self._columns: dict[str, NDArray[Any]] = {}
        if "mg" not in config.resources:
            self._columns["mg"] = np.isin(self.names, config.management_hosts).astype(float)
        self.unusable: Mask = np.zeros(self.size, np.bool_)  # in any state of UNUSABLE_STATES, as of `update_unusable`
        self._groups: dict[tuple[str, ...], Counts] = {}

    def update_unusable(self) -> None:
        self.unusable = np.logical_or.reduce([getattr(self, name) for _, name in UNUSABLE_STATES.values()])

    def column(self, name: str) -> NDArray[Any]:
        """A resource that does not change, as strings or as numbers in the units that users write."""
        if name not in self._columns:
            is_text = self.known[name] is Kind.STRING
            read = _ATTRIBUTES.get(name) or (lambda host: host.resources.get(name, "" if is_text else 0))
            self._columns[name] = np.array([read(host) for host in self.hosts], dtype=np.str_ if is_text else float)
        return self._columns[name]

    def defined(self, name: str) -> Mask:
        if name in BUILT_IN or self.known[name] is Kind.SHARED:
            return np.ones(self.size, np.bool_)
        if name in self.has_value:
            hosts = self.config.resources[name].elim_hosts
            return self.mask(hosts) if hosts else np.ones(self.size, np.bool_)
        if name not in self.config.resources:  # mg
            return self.column(name).astype(np.bool_)
        return np.array([host.resources.get(name, False) is not False for host in self.hosts], dtype=np.bool_)

    def mask(self, hosts_or_groups: Iterable[str]) -> Mask:
        mask = np.zeros(self.size, np.bool_)
        mask[[self.ids[name] for name in self.config.expand_hosts(tuple(hosts_or_groups)) if name in self.ids]] = True
        return mask

    def groups(self, names: tuple[str, ...]) -> Counts:
        """A number for each host, equal where hosts agree on these resources, and rising in configuration order."""
        if names not in self._groups:
            self._groups[names] = number_groups([self.column(name) for name in names])
        return self._groups[names]


def number_groups(columns: list[NDArray[Any]]) -> Counts:
    numbers: dict[tuple[Any, ...], int] = {}
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return np.array([numbers.setdefault(row, len(numbers)) for row in rows], dtype=np.int64)
