"""Starts the daemon of the user's private cluster."""

import _socket
import errno
import fcntl
import os
import stat
import subprocess
import sys
import time

from xce.client.site import check_may_start
from xce.client.wire import JOURNAL_NAME, LOG_NAME, Channel, ClientError, connect_private

READY = b"ready"  # all that the daemon prints to standard output, unless it fails

_MAX_TRIES = 5
_QUIET_WAIT = 10  # seconds
_PYTHON = (sys.executable, "-P", "-X", "utf8", "-m")


def start_or_await(home: str, *, create: bool = True) -> Channel:
    """Start the daemon, or inside one of its jobs wait for it: it would inherit that job's GPUs, limits and end."""
    if not os.environ.get("LSB_DJOB_HOSTFILE", "").startswith(f"{home}/"):
        return start(home) if create or has_cluster(home) else connect_empty_cluster()
    warn_at: float | None = time.monotonic() + _QUIET_WAIT
    while not (channel := connect_private(home)):
        if warn_at and time.monotonic() > warn_at:
            warn_at = None
            print("XCE is down. Waiting for 'xce up', which a job cannot do ...", file=sys.stderr, flush=True)
        time.sleep(0.25)
    return channel


def has_cluster(home: str) -> bool:
    """Whether a private cluster has run in `home`, or is configured to."""
    return any(os.path.lexists(f"{home}/{name}") for name in (JOURNAL_NAME, "xce.toml"))


def connect_empty_cluster() -> Channel:
    """Connect to a temporary process that answers one command as an empty cluster would, and writes no file."""
    ours, theirs = _socket.socketpair()
    try:
        command = [*_PYTHON, "xce.standalone.no_cluster"]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        quiet = subprocess.DEVNULL
        subprocess.run(command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, env=environment, check=False)
    finally:
        theirs.close()
    return Channel(ours)


def start(home: str, options: str | None = None) -> Channel:
    """Connect to the daemon of `home`, starting it if needed: with `options` (JSON), or else with its last ones."""
    check_may_start(home)
    try:
        _prepare(home)
        with open(os.path.join(home, "start.lock"), "ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for _ in range(_MAX_TRIES):
                if channel := connect_private(home):
                    return channel
                _spawn(home, options)
    except OSError as error:
        if error.errno == errno.EAGAIN:
            raise ClientError("Cannot start the daemon: the limit on processes (ulimit -u) is reached") from None
        raise ClientError(f"Cannot use {home}: {error.strerror}. Set XCE_HOME to a folder of your own") from None
    log = os.path.join(home, LOG_NAME)
    raise ClientError(f"The daemon keeps stopping as it starts ({_last_line(log)}). See {log}")


def _last_line(path: str) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 500))
        return file.read().strip().rpartition(b"\n")[2].decode(errors="replace")


def _prepare(home: str) -> None:
    os.makedirs(home, mode=0o700, exist_ok=True)
    status = os.stat(home)
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        raise ClientError(f"{home} is shared or belongs to another user. Set XCE_HOME to a folder of your own")
    if stat.S_IMODE(status.st_mode) != 0o700:
        os.chmod(home, 0o700)


def _spawn(home: str, options: str | None) -> None:
    """Start the daemon. Returns when it listens, or has exited without a message."""
    with open(os.path.join(home, LOG_NAME), "ab") as log:
        output = subprocess.run(
            [*_PYTHON, "xce.daemon", home, *([options] if options else [])],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            check=False,
        ).stdout
    if output not in (READY, b""):
        raise ClientError(output.decode(errors="replace"))
