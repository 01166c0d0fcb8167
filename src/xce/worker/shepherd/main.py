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
from xce.worker.os.cgroups import Cgroup, Hierarchy
from xce.worker.os.confinement import confinement_of
from xce.worker.os.linux import become_reaper
from xce.worker.shepherd.connection import LauncherConnection
from xce.worker.shepherd.context import ShepherdContext
from xce.worker.shepherd.execution import Execution
from xce.worker.shepherd.process_tree import ProcessTree
from xce.worker.shepherd.remote_part import RemotePartExecution
from xce.worker.shepherd.sweep import ChunkExecution
from xce.worker.spool import LauncherFiles, ShepherdFiles, make_traversable

_decode_job = msgpack.Decoder(Job).decode


def run_shepherd(sock: socket.socket, layout: LauncherFiles, files: ShepherdFiles, hierarchy: Hierarchy | None) -> None:
    """The entry point, in the launcher's forked child. Returns when the shepherd should exit."""
    become_reaper(b"xce-keeper")
    group = Cgroup(hierarchy, files.name) if hierarchy else None
    with suppress(OSError):  # on a full disk, each job is told which file could not be written
        make_traversable(files.folder)
        if group:
            os.symlink(group.path, files.cgroup)
    connection = LauncherConnection(sock, files)
    _serve(ShepherdContext(layout.home, files, connection, ProcessTree(group)))
    if group:
        group.remove()
    if not (connection.orphaned and connection.save_result()):
        shutil.rmtree(files.folder, ignore_errors=True)


def _run(context: ShepherdContext, attempt: AttemptId, job: Job) -> Ended:
    assert job.run
    context.tree.confine(confinement_of(job.run.allocation, context.settings))
    if context.settings.host not in ("", job.run.allocation.buckets[0].host):
        result = RemotePartExecution(context, attempt, job).run()
    else:
        result = (ChunkExecution if job.chunk else Execution)(context, attempt, job).run()
    context.must_exit |= context.tree.lost_group
    return result


def _serve(context: ShepherdContext) -> None:
    connection = context.connection
    while connection.inbox or not connection.orphaned:
        if not connection.inbox:
            connection.wait(None)
            if connection.got_sigterm and not connection.inbox:
                return
            continue
        match connection.inbox.popleft():
            case Start(attempt, job):
                result = _run(context, attempt, _decode_job(job))
                last = context.must_exit or connection.got_sigterm or connection.orphaned
                connection.finish(result, last=last)
                if last:
                    return
            case Settings() as settings:
                context.settings = settings
            case Environment(entries):
                context.environment = entries
            case Script(text):
                context.script = text
            case Close():
                return
