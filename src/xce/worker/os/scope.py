"""The systemd scope in which the launcher and its jobs run, on a machine with cgroup v2.

Version 2 gives a controller only to the children of a group that holds no process, and systemd cannot restart a
service whose children have one. A delegated scope that holds nothing else has neither problem.
"""

import math
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from xce.worker.os.cgroups import SERVICE_GROUP, own_groups
from xce.worker.probes.hardware import cpu_quota
from xce.worker.probes.load import memory_limits

_SYSTEMD_MARK = "/run/systemd/system"


class Scope(NamedTuple):
    """A transient systemd scope, and the systemd-run arguments that create it."""

    unit: str
    options: list[str]  # of systemd-run
    environment: dict[str, str]
    needs_session: bool  # it runs under the user's systemd, which stops at the user's last logout

    def command(self, argv: list[str]) -> list[str]:
        # From version 258 systemd-run expands variables here. Before 254 it lacks the option, so no scope is used.
        literal = ["--expand-environment=no"] if any("${" in word or "$$" in word for word in argv) else []
        return [shutil.which("systemd-run") or "systemd-run", *self.options, *literal, "--", *argv]

    def holds(self, pid: int) -> bool:
        return any(folder.endswith(f"/{self.unit}") for folder in own_groups(f"/proc/{pid}").get("", ()))


def new_scope() -> Scope | None:
    """Describe a scope for the launcher. None without systemd or cgroup v2, or if it must stay in this cgroup."""
    if os.environ.get("XCE_TRACKING") == "process" or not os.path.isdir(_SYSTEMD_MARK):
        return None
    groups = own_groups()
    if "" not in groups or "memory" in groups or not shutil.which("systemd-run"):
        return None
    return scope_beside(Path(groups[""][0].removesuffix(f"/{SERVICE_GROUP}")), os.geteuid())


def scope_beside(group: Path, uid: int) -> Scope | None:
    """A scope for a process of `group`, with that group's limits on memory and CPU time."""
    if group.suffix not in (".service", ".scope"):  # a job of another scheduler, say, which a scope would escape
        return None
    unit = f"xce-jobs-{os.urandom(4).hex()}.scope"
    options = ["--scope", "--quiet", "--collect", f"--unit={unit}", "--description=XCE jobs"]
    properties = ["Delegate=yes", "TasksMax=infinity"]
    properties += [f"MemoryMax={limit.amount}" for limit in memory_limits({"": [str(group)]})]
    if (cores := cpu_quota({"": [str(group)]})) < math.inf:
        properties.append(f"CPUQuota={math.ceil(cores * 100)}%")
    options += [f"--property={each}" for each in properties]
    in_user_manager = f"user@{uid}.service" in group.parts
    if uid == 0:
        if group.parent.suffix == ".slice" and not in_user_manager:
            options.append(f"--slice={group.parent.name}")
        return Scope(unit, options, {}, needs_session=False)
    runtime = f"/run/user/{uid}"
    if f"user-{uid}.slice" not in group.parts or not os.path.exists(f"{runtime}/systemd/private"):
        return None
    return Scope(unit, ["--user", *options], {"XDG_RUNTIME_DIR": runtime}, needs_session=not in_user_manager)


def keep_session_open() -> int:
    """Leave a process in this login session until the returned descriptor is closed in every process that has it.

    Otherwise a logout while the daemon is down would stop the user's systemd, and the jobs with it.
    """
    reader, writer = os.pipe()
    quiet = subprocess.DEVNULL
    try:
        subprocess.run(
            "exec 3<&0; cat <&3 &",
            shell=True,
            stdin=reader,
            stderr=quiet,
            stdout=quiet,
            cwd="/",
            start_new_session=True,
        )
    finally:
        os.close(reader)
    return writer
