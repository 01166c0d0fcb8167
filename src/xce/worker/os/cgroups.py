"""Manages cgroups, v1 and v2: one for each shepherd, always below the launcher's own.

A cgroup lists a job's processes cheaply, and lets the kernel enforce its memory limit. It can also confine the job to
its share of the CPU and to its GPUs.
"""

import errno
import os
import re
from contextlib import suppress
from typing import NamedTuple

from xce.worker.os import device_filter
from xce.worker.os.confinement import Confinement
from xce.worker.os.linux import read, read_counters

SERVICE_GROUP = "xce-service"  # the leaf that holds XCE's own processes under version 2
_SHARES_PER_SLOT, _MAX_SHARES = 1024, 2**18  # version 1
_WEIGHT_PER_SLOT, _MAX_WEIGHT = 25, 10_000  # version 2


class CgroupVersion(NamedTuple):
    """The file and counter names that differ between cgroup v1 and v2."""

    title: str
    join: str
    limit: str
    swap_limit: str
    peak: str
    events: str
    held: tuple[bytes, ...]


V1 = CgroupVersion(
    "cgroup v1",
    "tasks",  # a thread that moves itself skips a machine-wide lock, which takes milliseconds
    "memory.limit_in_bytes",
    "memory.memsw.limit_in_bytes",
    "memory.max_usage_in_bytes",
    "memory.oom_control",
    (b"total_rss", b"total_shmem"),
)
V2 = CgroupVersion(
    "cgroup v2", "cgroup.procs", "memory.max", "memory.swap.max", "memory.peak", "memory.events", (b"anon", b"shmem")
)


class Hierarchy(NamedTuple):
    """Where this launcher can create cgroups, and which controllers they have."""

    version: CgroupVersion
    base: str  # groups are made here
    outside: str  # where a shepherd is when it is not in its group
    has_memory: bool
    # Where groups are made for each controller, if it can be used. Under version 1 each has a tree of its own.
    cpu: str | None = None
    devices: str | None = None


class Cgroup:
    """One shepherd's cgroup. Joining is slow, so the shepherd stays in it, and leaves only to set a memory limit."""

    def __init__(self, hierarchy: Hierarchy, name: str) -> None:
        self.path = f"{hierarchy.base}/xce-{name}"
        self.has_memory = hierarchy.has_memory
        self.was_limited = False
        self.confinement: Confinement | None = None
        self._name = f"xce-{name}"
        self._other_trees: list[str] = []  # in which the shepherd is in a group as well
        self._is_made = False
        self._hierarchy = hierarchy
        self._version = hierarchy.version
        self._inside = False
        self._hard_limit: int | None = None

    def enter(self) -> None:
        """Join the cgroup and lift its memory limit, so that new children start in it."""
        if not self._inside:
            if self._hard_limit is not None:
                self.set_memory_limit(None)
            if _make(self.path) or not self._is_made:  # systemd may remove an empty group
                self._is_made = True
                self._apply_confinement()
            _write(f"{self.path}/{self._version.join}", 0)
            self._inside = True

    def remove(self) -> bool:
        """Remove the cgroup with its limits, and return whether it is gone."""
        self._leave()
        gone = remove(self.path)
        while self._other_trees:
            tree = self._other_trees.pop()
            _write(f"{tree}/{V1.join}", 0)
            gone &= remove(f"{tree}/{self._name}")
        self._hard_limit = None
        self.was_limited = self._is_made = False
        return gone

    def confine(self, confinement: Confinement | None) -> None:
        """Set the confinement for the next `enter`. A change recreates the cgroup, so no earlier setting remains."""
        if confinement != self.confinement:
            if not self.remove() and self.confinement:
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), self.path)
            self.confinement = confinement

    @property
    def denies_devices(self) -> bool:
        return bool(self.confinement and self.confinement.denied and self._hierarchy.devices)

    def members(self) -> list[int]:
        me = os.getpid()
        return [pid for pid in members(self.path) if pid != me]

    def set_memory_limit(self, hard_limit: int | None) -> None:
        """Set the kernel's memory limit, in bytes. The shepherd leaves the cgroup first, so it is never OOM-killed."""
        self._leave()
        v1 = self._version is V1
        unlimited = -1 if v1 else "max"
        memory = unlimited if hard_limit is None else hard_limit
        writes = [(self._version.limit, memory), (self._version.swap_limit, memory if v1 or hard_limit is None else 0)]
        if hard_limit is None or (self._hard_limit is not None and hard_limit > self._hard_limit):
            writes.reverse()  # version 1 wants memory <= memory + swap at every step
        self._hard_limit = hard_limit
        self.was_limited = True
        for name, value in writes:
            with suppress(OSError):  # no swap accounting, or the job is past it already: sampling then ends it
                _write(f"{self.path}/{name}", value)

    def own_memory(self) -> int:
        """The bytes in use, without the page cache."""
        sizes = read_counters(f"{self.path}/memory.stat")
        return sum(sizes.get(name, 0) for name in self._version.held)

    def oom_peak(self) -> int | None:
        """The peak bytes in use if the kernel OOM-killed a member at this cgroup's limit. Otherwise None."""
        try:
            if self._hard_limit is None or not read_counters(f"{self.path}/{self._version.events}").get(b"oom_kill"):
                return None
        except OSError:
            return None
        try:
            peak = int(read(f"{self.path}/{self._version.peak}"))
        except OSError:
            return self._hard_limit
        return peak if peak > self._hard_limit * 0.95 else None  # else the whole machine ran out

    def _apply_confinement(self) -> None:
        if self.confinement is None:
            return
        slots, denied = self.confinement
        cpu, devices = self._hierarchy.cpu, self._hierarchy.devices
        if cpu and self._version is V1:
            _write(f"{self._join(cpu)}/cpu.shares", min(slots * _SHARES_PER_SLOT, _MAX_SHARES))
        elif cpu:
            with suppress(OSError):  # refused while a real-time process runs, on some kernels
                _write(f"{cpu}/cgroup.subtree_control", "+cpu")  # only now, since it changes how all jobs share
                _write(f"{self.path}/cpu.weight", min(slots * _WEIGHT_PER_SLOT, _MAX_WEIGHT))
        if devices and denied and self._version is V1:
            group = self._join(devices)
            for major, minor in denied:
                _write(f"{group}/devices.deny", f"c {major}:{minor} rwm")
        elif devices and denied:
            device_filter.deny(self.path, denied)

    def _join(self, tree: str) -> str:
        """Enter this shepherd's group in another tree of version 1, and return its folder."""
        group = f"{tree}/{self._name}"
        if group != self.path and tree not in self._other_trees:
            _make(group)
            self._other_trees.append(tree)
            _write(f"{group}/{V1.join}", 0)
        return group

    def _leave(self) -> None:
        if self._inside:
            _write(f"{self._hierarchy.outside}/{self._version.join}", 0)
            self._inside = False


def members(path: str) -> list[int]:
    """The processes in a group, and in any that they have made below it."""
    pids: list[int] = []
    with suppress(OSError):
        pids += map(int, read(f"{path}/cgroup.procs").split())
        for child in _children(path):
            pids += members(child)
    return [pid for pid in pids if pid]  # 0 stands for a process of another namespace


def remove(path: str) -> bool:
    """Remove a group with those below it, and say whether it is gone."""
    try:
        for child in _children(path):
            remove(child)
        os.rmdir(path)
    except OSError as error:
        return error.errno != errno.EBUSY
    return True


def remove_confinement(name: str) -> bool:
    """Remove a shepherd's groups in the other trees of version 1, and say whether they are gone."""
    own = own_groups()
    return all(remove(f"{own[tree][0]}/xce-{name}") for tree in ("cpu", "devices") if tree in own)


def own_groups(proc: str = "/proc/self") -> dict[str, list[str]]:
    """The folders of this process's group and of its ancestors, by version 1 controller, and under "" for version 2."""
    try:
        memberships, mounts = (os.fsdecode(read(f"{proc}/{name}")).splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return {}
    paths = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    found: dict[str, list[str]] = {}
    for line in mounts:
        fields = line.split(" ")
        root, point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in fields[3:5])
        controllers_here = {"cgroup2": [""], "cgroup": fields[-1].split(",")}.get(fields[-3], [])
        for controller in paths.keys() & controllers_here:
            parts = [part for part in os.path.relpath(paths[controller], root).split("/") if part != "."]
            if ".." not in parts:
                found[controller] = [os.path.join(point, *parts[:depth]) for depth in range(len(parts), -1, -1)]
    return found


def detect(name: str, service: set[int]) -> Hierarchy | None:
    """The best hierarchy in which groups can be made and joined. `service` is XCE's own processes."""
    choice = os.environ.get("XCE_TRACKING")
    if choice == "process":
        return None
    own = own_groups()
    candidates = []
    if "" in own:
        candidates.append(_unified(own[""][0], service))
    if "memory" in own and choice != "v2":
        cpu, devices = (_if_writable(own.get(tree)) for tree in ("cpu", "devices"))
        candidates.append(Hierarchy(V1, own["memory"][0], own["memory"][0], True, cpu, devices))
    return next((h for h in sorted(candidates, key=lambda h: not h.has_memory) if _usable(h, name)), None)


def _unified(own: str, service: set[int]) -> Hierarchy:
    """Describe the cgroup v2 hierarchy, enabling its memory controller if possible.

    Version 2 gives a controller only to the children of a cgroup without processes. So if XCE has its cgroup to itself,
    as in its systemd scope, it moves into a leaf.
    """
    base = own.removesuffix(f"/{SERVICE_GROUP}")
    devices = base if device_filter.is_available() else None

    def lists_memory(name: str) -> bool:
        return b"memory" in read(f"{base}/{name}").split()

    try:
        if lists_memory("cgroup.controllers") and not lists_memory("cgroup.subtree_control"):
            residents = set(map(int, read(f"{base}/cgroup.procs").split()))
            if residents <= service:
                os.makedirs(f"{base}/{SERVICE_GROUP}", exist_ok=True)
                for pid in residents:
                    _write(f"{base}/{SERVICE_GROUP}/cgroup.procs", pid)
                own = f"{base}/{SERVICE_GROUP}"
                _write(f"{base}/cgroup.subtree_control", "+memory")
        has_memory = lists_memory("cgroup.subtree_control")
        has_cpu = has_memory and b"cpu" in read(f"{base}/cgroup.controllers").split()
        return Hierarchy(V2, base, own, has_memory, base if has_cpu else None, devices)
    except OSError:
        return Hierarchy(V2, base, own, False, None, devices)


def _if_writable(folders: list[str] | None) -> str | None:
    return folders[0] if folders and os.access(folders[0], os.W_OK) else None


def _make(path: str) -> bool:
    """Create the cgroup, and return whether it is new."""
    try:
        os.mkdir(path, 0o755)  # whatever the job's umask
    except FileExistsError:
        return False
    return True


def _usable(hierarchy: Hierarchy, name: str) -> bool:
    trial = f"{hierarchy.base}/xce-{name}"
    try:
        os.mkdir(trial)
        os.rmdir(trial)
    except OSError:
        return False
    join_files = (f"{folder}/{hierarchy.version.join}" for folder in (hierarchy.base, hierarchy.outside))
    return all(os.access(join_file, os.W_OK) for join_file in join_files)


def _children(path: str) -> list[str]:
    if os.stat(path).st_nlink == 2:
        return []
    return [entry.path for entry in os.scandir(path) if entry.is_dir()]


def _write(path: str, value: int | str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)
