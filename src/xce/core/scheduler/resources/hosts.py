"""The host table: the hosts' attributes, load and state as NumPy columns, indexed by host id.

A host keeps its id until it is removed or the configuration is reloaded. A removed host leaves a vacant row without
slots. A new host takes the lowest vacant id, and vacant rows at the end are dropped.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xce.config.schema import Config, Cpu, Host
from xce.model.reasons import Code
from xce.resreq.names import BUILT_IN, GPUS, MB, Kind, scale

Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]
Floats = NDArray[np.float64]

_IDLE_MINUTES_OF_A_SILENT_HOST = 1e6
_VACANT = Host("", slots=0, mem=0, type="", model="", cpuf=0)
_CACHED_COLUMNS = 256
_FEW_HOSTS = 64  # a mask of so few is quicker to make than to cache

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


def resized(column: NDArray[Any], size: int) -> NDArray[Any]:
    """A copy of a column, cut off or padded with zeros."""
    copy = np.zeros_like(column, shape=size)
    copy[: len(column)] = column[:size]
    return copy


class HostTable:
    """All that is known of the hosts, apart from what jobs hold on them."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.known = config.known_resources()
        self.hosts = list(config.hosts.values())
        self.names = list(config.hosts)
        self.ids = {name: number for number, name in enumerate(self.names)}
        self.size = len(self.hosts)  # with the vacant rows; 0 only if there is no host
        self.present: Mask = np.ones(self.size, np.bool_)  # the rows that are not vacant
        self.version = 0  # rises whenever a host is added, changed or removed
        self.changed_in: Counts = np.zeros(self.size, np.int64)  # the version of each row's last change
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
        self.unusable: Mask = np.zeros(self.size, np.bool_)  # in any state of UNUSABLE_STATES, as of `update_unusable`
        self._derived: dict[Hashable, tuple[int, NDArray[Any]]] = {}  # each with its version; least recently used first
        self._groups: dict[tuple[str, ...], Counts] = {}

    def set_host(self, config: Config, name: str) -> int:
        """Take up a configuration that differs only in this host, and return its id. Its load and states are reset.

        After a removal, the id may lie beyond the table's end.
        """
        host, number = config.hosts.get(name, _VACANT), self.ids.get(name)
        if number is None:
            number = self.ids[name] = int(self.present.argmin()) if len(self.ids) < self.size else self.size
        self._resize(max(self.size, number + 1))
        self.config, self.version, self._groups = config, self.version + 1, {}
        self.hosts[number], self.names[number] = host, host.name
        self.present[number], self.changed_in[number] = host is not _VACANT, self.version
        for resource, column in self.load.items():
            column[number] = host.resources.get(resource, 0) if resource in config.resources else 0
        self.load["it"][number] = _IDLE_MINUTES_OF_A_SILENT_HOST
        for mask in (*self._states(), *self.in_accept_interval.values()):
            mask[number] = False
        for mask in self.has_value.values():
            mask[number] = True
        self.closed[number] = host.closed
        if host is _VACANT:
            del self.ids[name]
            self._resize(int(np.flatnonzero(self.present)[-1]) + 1 if self.ids else 0)
        return number

    def _resize(self, size: int) -> None:
        if size == self.size:
            return
        self.hosts[size:], self.names[size:] = [], []
        self.hosts += [_VACANT] * (size - self.size)
        self.names += [""] * (size - self.size)
        self.size = size
        for name in ("present", "changed_in", *(name for _, name in UNUSABLE_STATES.values())):
            setattr(self, name, resized(getattr(self, name), size))
        for columns in (self.load, self.in_accept_interval, self.has_value):
            for name, column in columns.items():
                columns[name] = resized(column, size)

    def _states(self) -> list[Mask]:
        return [getattr(self, name) for _, name in UNUSABLE_STATES.values()]

    def update_unusable(self) -> None:
        self.unusable = np.logical_or.reduce(self._states())

    def in_config_order(self) -> list[int]:
        """The hosts' ids, in the order in which hosts are listed."""
        return [*map(self.ids.__getitem__, self.config.hosts)]

    def derived(self, key: Hashable, dtype: DTypeLike, reader: Callable[[], Callable[[Host], Any]]) -> NDArray[Any]:
        """A cached, read-only column with a value for each host. Only the rows that have changed are read again.

        `reader` returns the function that reads one host, and is called only if some must be read.
        """
        version, column = self._derived.pop(key, (-1, None))
        if column is None or version != self.version:
            changed, read = np.flatnonzero(self.changed_in > version), reader()
            values = np.array([read(self.hosts[number]) for number in changed.tolist()], dtype)
            if column is None:
                column = values
            else:
                column = resized(column, self.size).astype(np.result_type(column, values), copy=False)
                column[changed] = values
            column.flags.writeable = False
        if len(self._derived) >= _CACHED_COLUMNS:
            del self._derived[next(iter(self._derived))]
        self._derived[key] = self.version, column
        return column

    def column(self, name: str) -> NDArray[Any]:
        """A resource that does not change, as strings or as numbers in the units that users write."""
        if name == "mg" and name not in self.config.resources:
            return self.mask(self.config.management_hosts).astype(float)
        is_text = self.known[name] is Kind.STRING
        read = _ATTRIBUTES.get(name) or (lambda host: host.resources.get(name, "" if is_text else 0))
        return self.derived(name, np.str_ if is_text else float, lambda: read)

    def defined(self, name: str) -> Mask:
        if name in BUILT_IN or self.known[name] is Kind.SHARED:
            return np.ones(self.size, np.bool_)
        if name in self.has_value:
            hosts = self.config.resources[name].elim_hosts
            return self.mask(hosts) if hosts else np.ones(self.size, np.bool_)
        if name not in self.config.resources:  # mg
            return self.column(name).astype(np.bool_)
        return self.derived(("defined", name), np.bool_, lambda: lambda h: h.resources.get(name, False) is not False)

    def mask(self, hosts_or_groups: Iterable[str]) -> Mask:
        names = tuple(hosts_or_groups)
        if ("hosts", names) not in self._derived and len(hosts := self.config.expand_hosts(names)) <= _FEW_HOSTS:
            mask = np.zeros(self.size, np.bool_)
            mask[[self.ids[name] for name in hosts if name in self.ids]] = True
            return mask

        def reader() -> Callable[[Host], bool]:
            members = self.config.expand_hosts(names)
            return lambda host: host.name in members

        return self.derived(("hosts", names), np.bool_, reader)

    def groups(self, names: tuple[str, ...]) -> Counts:
        """A number for each host, equal where hosts agree on these resources, and rising in the order of ids."""
        if names not in self._groups:
            columns = [self.column(name) for name in names]
            self._groups[names] = number_groups(columns if len(self.ids) == self.size else [*columns, self.present])
        return self._groups[names]


def number_groups(columns: list[NDArray[Any]]) -> Counts:
    numbers: dict[tuple[Any, ...], int] = {}
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return np.array([numbers.setdefault(row, len(numbers)) for row in rows], dtype=np.int64)
