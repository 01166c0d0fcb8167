"""A shepherd's main loop: take a job from the launcher, run it, send back its result.

The shepherd is the subreaper of everything that its job forks, so it knows exactly when no process is left. A hung file
system blocks only this shepherd. Reusing it saves each job a fork of Python and a move between cgroups.
"""

import os
import shutil
import socket
from contextlib import suppress

from msgspec import msgpack

from xce.model.job import Job
from xce.model.orders import AttemptId, Ended
from xce.protocol.launcher import Close, Environment, Script, Settings, Start
from xce.worker.os.cgroups import Group, Hierarchy
from xce.worker.os.confinement import confinement_of
from xce.worker.os.linux import become_reaper
from xce.worker.shepherd.connection import LauncherConnection
from xce.worker.shepherd.execution import Execution, ShepherdContext
from xce.worker.shepherd.process_tree import ProcessTree
from xce.worker.shepherd.remote_part import RemotePartExecution
from xce.worker.shepherd.sweep import ChunkExecution
from xce.worker.spool import LauncherFiles, ShepherdFiles, make_traversable

_decode_job = msgpack.Decoder(Job).decode


def keep(sock: socket.socket, layout: LauncherFiles, files: ShepherdFiles, hierarchy: Hierarchy | None) -> None:
    """The entry point, in the launcher's forked child. Returns when the shepherd should exit."""
    become_reaper(b"xce-keeper")
    group = Group(hierarchy, files.name) if hierarchy else None
    with suppress(OSError):  # on a full disk, each job is told which file could not be written
        make_traversable(files.folder)
        if group:
            os.symlink(group.path, files.cgroup)
    line = LauncherConnection(sock, files)
    _serve(ShepherdContext(layout.home, files, line, ProcessTree(group)))
    if group:
        group.remove()
    if not (line.orphaned and line.save_result()):
        shutil.rmtree(files.folder, ignore_errors=True)


def _run(bench: ShepherdContext, attempt: AttemptId, job: Job) -> Ended:
    assert job.run
    bench.tree.confine(confinement_of(job.run.allocation, bench.settings))
    if bench.settings.host not in ("", job.run.allocation.buckets[0].host):
        result = RemotePartExecution(bench, attempt, job).run()
    else:
        result = (ChunkExecution if job.chunk else Execution)(bench, attempt, job).run()
    bench.spent |= bench.tree.lost_group
    return result


def _serve(bench: ShepherdContext) -> None:
    line = bench.line
    while line.inbox or not line.orphaned:
        if not line.inbox:
            line.wait(None)
            if line.told_to_quit and not line.inbox:
                return
            continue
        match line.inbox.popleft():
            case Start(attempt, job):
                result = _run(bench, attempt, _decode_job(job))
                last = bench.spent or line.told_to_quit or line.orphaned
                line.finish(result, last=last)
                if last:
                    return
            case Settings() as settings:
                bench.settings = settings
            case Environment(entries):
                bench.environment = entries
            case Script(text):
                bench.script = text
            case Close():
                return
