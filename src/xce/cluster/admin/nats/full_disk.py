"""Detects that a server's disk has filled up and has room again."""

import errno
import shutil
import tempfile
import threading
import time

from xce.cluster.node import Node

POLL_INTERVAL = 1.0
_LEAST_INTERVAL = 0.1
_NEARLY_FULL = 16 * 2**20  # bytes: two of NATS's blocks


class FullDiskWatcher:
    """Examines the disk itself: every second, and whenever the server logs anything."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._check_now = threading.Event()
        self.was_full = False  # set by whoever learns of it in another way

    def check_soon(self) -> None:
        self._check_now.set()

    def wait_for_recovery(self) -> None:
        """Return once the disk has been full, and has room again."""
        while not (self.was_full or self._is_full()):
            time.sleep(_LEAST_INTERVAL)
            self._check_now.wait(POLL_INTERVAL)
            self._check_now.clear()
        time.sleep(POLL_INTERVAL)
        while self._is_full() or not self._node.has_room:
            time.sleep(POLL_INTERVAL)

    def _is_full(self) -> bool:
        """Only a write shows that a quota or the inodes have run out."""
        try:
            with tempfile.TemporaryFile(dir=self._node.folder, buffering=0) as file:
                file.write(bytes(4096))
            return shutil.disk_usage(self._node.folder).free < _NEARLY_FULL
        except OSError as error:
            return error.errno in (errno.ENOSPC, errno.EDQUOT)
