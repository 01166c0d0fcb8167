"""The paths of the launcher's and shepherds' files, and of a job's directories and output."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from xce.model.job import Job
from xce.model.paths import fill_directory, fill_file
from xce.worker.job_setup.failures import CannotStart
from xce.worker.os.accounts import account_of

TRAVERSABLE = 0o711  # lets a job reach its own files, but not list the folder
_CLOCK_ERROR = 2  # seconds by which a file's time may lag behind the leader's clock


class LauncherFiles:
    """The paths of the launcher's files in a cluster's folder."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.folder = home / "worker"
        self.lock = self.folder / "lock"
        self.socket = self.folder / "socket"
        self.log = self.folder / "log"
        self.job_log = self.folder / "ledger"
        self.lineage = self.folder / "lineage"
        self.shepherds = self.folder / "keepers"


class ShepherdFiles:
    """The paths in one shepherd's folder, which exists until all of its processes and cgroups are gone."""

    def __init__(self, layout: LauncherFiles, name: str) -> None:
        self.name = name
        self.folder = layout.shepherds / name
        self.socket = self.folder / "socket"  # by which a later launcher adopts it
        self.cgroup = self.folder / "cgroup"  # a link to its group
        self.result = self.folder / "result"  # written only if its launcher has died
        self.script = os.fsencode(self.folder / "script")
        self.starter_command = os.fsencode(self.folder / "command")  # what a job starter is given to run
        self.hosts = os.fsencode(self.folder / "hosts")
        self.affinity = os.fsencode(self.folder / "affinity")
        self.mpi_hosts = os.fsencode(self.folder / "mpi-hosts")
        self.helpers = self.folder / "helpers"  # the pids of a container's runtime, the main one first
        self.commands = self.folder / "commands"  # the b* commands for a container


def make_traversable(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    folder.chmod(TRAVERSABLE)


def output_path(home: Path, job: Job, stream: Literal["stdout", "stderr"]) -> bytes | None:
    """The file that a started job writes `stream` to. None if it joins the other stream or goes to the client."""
    program = job.spec.program
    name = program.stdout if stream == "stdout" else program.stderr
    if name is None:
        if stream == "stderr" or program.interactive:
            return None
        return b"%s/spool/%d/%s.out" % (os.fsencode(home), job.id // 1000, _stem(job))
    path = job_path(job, name)
    if path.endswith(b"/") or os.path.isdir(path):
        return os.path.join(path, _stem(job) + (b".out" if stream == "stdout" else b".err"))
    return path


def peek_path(home: Path, job: Job, stream: Literal["stdout", "stderr"]) -> bytes | None:
    """As `output_path`, but also for a job that strict_lsf ran in /tmp because its directory could not be entered.

    Only the execution host knew of that, so a file there counts if the job's owner has written it since the start.
    """
    path, program = output_path(home, job, stream), job.spec.program
    if stream == "stderr" and program.stderr == program.stdout and path == output_path(home, job, "stdout"):
        return None  # both streams go to one file
    if path is None or job.run is None or os.path.exists(path):
        return path
    with suppress(OSError, CannotStart):
        fallback = output_path(home, moved_to_tmp(job), stream) or path
        status, owner = os.stat(fallback), account_of(job.spec.request.user, allow_root=True)
        is_written = status.st_uid == owner.uid and status.st_mtime >= job.run.started - _CLOCK_ERROR
        if is_written and not os.access(os.path.join(working_directory(job), b""), os.X_OK):
            return fallback
    return path


def moved_to_tmp(job: Job) -> Job:
    return replace(job, spec=replace(job.spec, program=replace(job.spec.program, cwd=b"/tmp")))


def working_directory(job: Job) -> bytes:
    program = job.spec.program
    return program.submit_dir if program.cwd is None else job_directory(job, program.cwd)


def job_directory(job: Job, name: bytes) -> bytes:
    """The value of -cwd or -outdir, made absolute and with its patterns filled in."""
    return os.path.join(job.spec.program.submit_dir, fill_directory(job, name))


def job_path(job: Job, name: bytes) -> bytes:
    """A path that the user gave, made absolute and with %J and %I filled in."""
    return os.path.join(working_directory(job), fill_file(job, name))


def _stem(job: Job) -> bytes:
    return b"%d" % job.id if job.indices is None else b"%d.%d" % (job.id, job.index)
