"""Detects this machine's CPUs, memory, disk space and GPUs."""

import math
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from xce.config.schema import Cpu, Host
from xce.worker.os.cgroups import own_groups
from xce.worker.probes.gpus import probe_gpus
from xce.worker.probes.load import LoadSampler, memory_limits

__all__ = ["LoadSampler", "probe_host"]


def probe_host(tmp_dir: Path | None = None) -> Host:
    """Describe this machine as a host, limited to what this process's affinity and cgroups allow."""
    system = os.uname()
    groups = own_groups()
    threads = sorted(os.sched_getaffinity(0))
    return Host(
        name=system.nodename.partition(".")[0] or "localhost",
        slots=max(1, int(min(len(threads), cpu_quota(groups)))),
        mem=min([psutil.virtual_memory().total, *(limit.amount for limit in memory_limits(groups))]),
        swap=psutil.swap_memory().total,
        tmp=psutil.disk_usage(str(tmp_dir or tempfile.gettempdir())).total,
        type=system.machine.upper(),
        model=_cpu_model(),
        gpus=probe_gpus(),
        cpus=topology(threads),
        measured=frozenset({"mem", "swp", "tmp"}),
        hostname=system.nodename,
    )


def cpu_quota(groups: dict[str, list[str]]) -> float:
    """The CPU quota, in cores, of the strictest enclosing cgroup."""
    cores = math.inf
    for controller, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for folder in groups.get(controller, ()):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                quota, period = (int(word) for name in names for word in Path(folder, name).read_text().split())
                if quota > 0:
                    cores = min(cores, quota / period)
    return cores


def topology(threads: list[int], sysfs: Path = Path("/sys/devices/system/cpu")) -> tuple[Cpu, ...]:
    """Read the CPU topology. Cores and sockets are renumbered from 0; threads and NUMA nodes keep their numbers."""
    sockets: dict[str, int] = {}
    cores: dict[tuple[str, str], int] = {}
    cpus = []
    for thread in threads:
        folder = sysfs / f"cpu{thread}"
        try:
            # Unlike core_id, the list of a core's threads is unique on every architecture.
            socket, core = (
                (folder / "topology" / n).read_text() for n in ("physical_package_id", "thread_siblings_list")
            )
        except OSError:
            socket, core = "", str(thread)
        numa = next((int(node.name[4:]) for node in folder.glob("node[0-9]*")), 0)
        cpus.append(
            Cpu(thread, cores.setdefault((socket, core), len(cores)), sockets.setdefault(socket, len(sockets)), numa)
        )
    return tuple(cpus)


def _cpu_model() -> str:
    """One word that `select[model == ...]` can name, such as Intel_Xeon_Gold_6230."""
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                name = re.sub(r"\((R|TM)\)|@.*|\bCPU\b|\bProcessor\b|\b\d+-Core\b", " ", line.partition(":")[2])
                return "_".join(re.findall(r"[A-Za-z0-9]+", name)) or "generic"
    return "generic"
