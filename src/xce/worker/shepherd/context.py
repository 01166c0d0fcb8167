"""The state that a shepherd keeps from one job to the next, and the files that it writes for jobs."""

import os
from contextlib import suppress
from pathlib import Path

from xce.model.job import Allocation
from xce.protocol.launcher import Settings
from xce.worker.job_setup import open_mpi
from xce.worker.job_setup.environment import (
    affinity_file,
    host_file,
)
from xce.worker.job_setup.failures import HostFault, cannot
from xce.worker.os.accounts import Account
from xce.worker.os.confinement import renumbered
from xce.worker.os.linux import memory_file
from xce.worker.shepherd.connection import LauncherConnection
from xce.worker.shepherd.process_tree import ProcessTree
from xce.worker.spool import ShepherdFiles


class ShepherdContext:
    """A shepherd's connection, process tree and settings, and the next job's environment and script."""

    def __init__(self, home: Path, files: ShepherdFiles, connection: LauncherConnection, tree: ProcessTree) -> None:
        self.home = home
        self.files = files
        self.connection = connection
        self.tree = tree
        self.settings = Settings()
        self.environment = b""
        self.script: bytes | None = None
        self.must_exit = False  # the last job left threads or descriptors behind, so take no other
        self._written: dict[bytes, tuple[bytes, int, int]] = {}

    def write_private_file(self, path: bytes, content: bytes, account: Account) -> bytes:
        """Write a file in the shepherd's folder that only `account` can read, and return its path.

        An identical file is reused, which saves an array's elements the write. On a full disk the file is created in
        memory, unless the job is another user's, who could not open it there.
        """
        with suppress(OSError):
            if self._written.get(path) == (content, account.uid, os.stat(path).st_ctime_ns):
                return path
            os.unlink(path)
        try:
            _fill(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o500), content, account)
            self._written[path] = (content, account.uid, os.stat(path).st_ctime_ns)
        except OSError as error:
            if account.is_other:
                raise HostFault(cannot("write", path, error)) from None
            self.must_exit = True
            fd = memory_file()
            _fill(os.dup(fd), content, account)
            return b"/proc/%d/fd/%d" % (os.getpid(), fd)
        return path

    def write_host_files(self, allocation: Allocation, account: Account, variables: dict[bytes, bytes]) -> None:
        """Write the files that list the job's hosts, and add the variables that name them."""
        if self.tree.hides_gpus:
            variables[b"CUDA_VISIBLE_DEVICES"] = renumbered(variables.get(b"CUDA_VISIBLE_DEVICES", b""))
        hosts = self.write_private_file(self.files.hosts, host_file(allocation), account)
        variables[b"LSB_DJOB_HOSTFILE"] = variables[b"LSB_DJOB_RANKFILE"] = hosts
        if pinned_tasks := affinity_file(allocation):
            variables[b"LSB_AFFINITY_HOSTFILE"] = self.write_private_file(self.files.affinity, pinned_tasks, account)
        listed = open_mpi.host_file(allocation)
        mpi_hosts = listed and self.write_private_file(self.files.mpi_hosts, listed, account)
        variables |= open_mpi.defaults(allocation.tasks, mpi_hosts, variables, strict=self.settings.strict_lsf)


def _fill(fd: int, content: bytes, account: Account) -> None:
    with open(fd, "wb") as file:
        os.fchmod(fd, 0o500)
        file.write(content)
        account.chown(fd)
