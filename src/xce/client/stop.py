"""Stops a private cluster's daemon."""

import time
from pathlib import Path

from xce.client.requests import request
from xce.client.wire import Channel, ClientError

_DAEMON_TIMEOUT = 30
_LAUNCHER_TIMEOUT = 5


def stop(channel: Channel, *, kill: bool) -> int:
    """Stop the daemon, wait for it to exit, and return the number of jobs that are still running."""
    stopped = request("down", channel, kill=kill)
    if not _await_exit(stopped["pid"], _DAEMON_TIMEOUT):
        raise ClientError(f"The daemon (pid {stopped['pid']}) has not stopped after {_DAEMON_TIMEOUT} s")
    if stopped["launcher_pid"] and not stopped["still_running"]:
        _await_exit(stopped["launcher_pid"], _LAUNCHER_TIMEOUT)
    return int(stopped["still_running"])


def _await_exit(pid: int, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while is_running(pid):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def is_running(pid: int) -> bool:
    """Whether the process exists and is no zombie. In a container, nothing may ever reap a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False
