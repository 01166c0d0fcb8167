"""Cleans up after a shepherd that has exited or was killed: its saved result, processes, cgroups and folder."""

import os
import shutil
import signal
from collections.abc import Container

from msgspec import DecodeError, msgpack

from xce.model.orders import Ended
from xce.worker.os import cgroups, processes
from xce.worker.os.processes import Process
from xce.worker.spool import ShepherdFiles


def saved_result(files: ShepherdFiles) -> Ended | None:
    try:
        return msgpack.decode(files.result.read_bytes(), type=Ended)
    except (OSError, DecodeError):
        return None


def kill_strays(files: ShepherdFiles, shepherds: Container[int], *, spare_helpers: bool = False) -> bool:
    """Kill the remaining processes of a dead shepherd's job, and return whether there were any.

    They are in the shepherd's cgroup, were reparented to this launcher, or have the shepherd's host file in their
    environment. `shepherds` are the pids of this launcher's live shepherds, which are spared. With `spare_helpers`, so
    is a container's runtime while it removes the container, as it does when the shepherd dies.
    """
    me = os.getpid()
    group = _group(files)
    members = set(cgroups.members(group)) if group else set()
    mark = b"LSB_DJOB_HOSTFILE=" + files.hosts

    def is_stray(process: Process) -> bool:
        if process.pid in shepherds:
            return False
        return process.pid in members or process.parent == me or processes.has_variable(process.pid, mark)

    everything = processes.all_processes()
    strays = {p.pid for p in processes.with_descendants(everything, is_stray) if not p.dead and p.pid != me}
    helpers = _helpers(files) if spare_helpers else []
    is_removing = bool(helpers) and helpers[0] in strays
    spared = processes.with_descendants(everything, lambda p: p.pid in helpers) if is_removing else []
    processes.send(strays - {p.pid for p in spared}, signal.SIGKILL)
    return bool(strays)


def _helpers(files: ShepherdFiles) -> list[int]:
    try:
        return list(map(int, files.helpers.read_bytes().split()))
    except (OSError, ValueError):
        return []


def remove(files: ShepherdFiles) -> bool:
    """Remove the shepherd's group and folder. False if the group is still busy."""
    if (group := _group(files)) and not cgroups.remove(group):
        return False
    if group and not cgroups.remove_confinement(files.name):
        return False
    shutil.rmtree(files.folder, ignore_errors=True)
    return True


def _group(files: ShepherdFiles) -> str | None:
    try:
        path = os.readlink(files.cgroup)
    except OSError:
        return None
    return path if path.endswith(f"/xce-{files.name}") else None
