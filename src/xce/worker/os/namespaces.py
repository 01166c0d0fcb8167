"""Enters the namespaces of a running container, as nsenter does."""

import os

from xce.worker.os.linux import set_namespace

_KINDS = ("user", "ipc", "uts", "net", "mnt")  # the user namespace first: it gives the right to enter the others


class Namespaces:
    """A process's root directory, and those of its namespaces that differ from this process's."""

    def __init__(self, pid: int) -> None:
        """Call it as the job's user, so that it opens nothing that the user could not."""
        self._root = os.open(f"/proc/{pid}/root", os.O_RDONLY | os.O_DIRECTORY)
        self._fds: list[int] = []
        try:
            for kind in _KINDS:
                theirs, ours = f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}"
                if os.path.lexists(ours) and os.readlink(theirs) != os.readlink(ours):
                    self._fds.append(os.open(theirs, os.O_RDONLY))
        except OSError:
            self.close()
            raise

    def enter(self) -> None:
        """Move this process into them. Only a shepherd's child may call it, once it has become the job's user."""
        for fd in self._fds:
            set_namespace(fd)
        os.fchdir(self._root)
        os.chroot(".")

    def close(self) -> None:
        for fd in (self._root, *self._fds):
            os.close(fd)
        self._root, self._fds = -1, []  # so that `enter` fails from now on
