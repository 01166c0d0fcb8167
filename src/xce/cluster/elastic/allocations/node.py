"""`python -m xce.cluster.elastic.allocations.node TICKET`: what an allocation runs.

It joins the cluster from a temporary folder and runs the node. Unlike an ordinary node's jobs, its jobs end with it.
"""

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from xce.cluster.admin import join
from xce.cluster.enrolment.token import JoinToken
from xce.cluster.node import IN_ALLOCATION, Node
from xce.model.errors import XceError
from xce.server.process.logs import log_to
from xce.util.text import duration
from xce.worker import host_lease
from xce.worker.launcher.log import holds_jobs
from xce.worker.os.linux import become_reaper
from xce.worker.spool import LauncherFiles

log = logging.getLogger("xce")

FAILURE = "Cannot start an XCE node: "
# Slurm ends a job with SIGTERM, and LSF with SIGINT or, at its run limit, SIGUSR2.
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGHUP)
_OUTER_VARIABLES = re.compile(r"SLURMD?_|SBATCH_|LSB_|LSF_|LS_|PMIX?_|XCE_(HOME|SERVER)$")
_POLL = 1
_STOP_TIMEOUT = 5


class Ticket(Struct, frozen=True):
    """The file that an allocation starts from."""

    token: str
    host: str
    idle_time: float


def main(path: Path) -> None:
    try:
        ticket = msgspec.json.decode(path.read_bytes(), type=Ticket)
    except FileNotFoundError:
        raise XceError(f"{path} is missing. The allocation is no longer wanted, or the folder is not shared") from None
    for name in list(filter(_OUTER_VARIABLES.match, os.environ)):
        del os.environ[name]
    for number in _ENDING:
        signal.signal(number, _exit_on_signal)
    become_reaper(b"xce-allocation")
    with tempfile.TemporaryDirectory(prefix="xce-", ignore_cleanup_errors=True) as folder:
        node = join.enrol(JoinToken.parse(ticket.token), ticket.host, Path(folder))
        path.unlink(missing_ok=True)
        log.info("Host %s runs on %s, in %s", node.name, os.uname().nodename, folder)
        command = [sys.executable, "-P", "-X", "utf8", "-m", "xce.cluster", folder]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | {IN_ALLOCATION: "1"})
        try:
            _wait(process, node, ticket.idle_time)
        finally:
            _end_everything(process)


def _exit_on_signal(number: int, frame: object) -> None:
    for each in _ENDING:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _wait(process: subprocess.Popen[bytes], node: Node, idle_time: float) -> None:
    """Wait until the node ends, or has had neither a leader nor a job for long, so that nobody would cancel it."""
    timeout, last_needed = max(idle_time, node.timing.host_lease), time.monotonic()
    while process.poll() is None:
        if not host_lease.has_expired(node.host_lease) or holds_jobs(LauncherFiles(node.folder)):
            last_needed = time.monotonic()
        elif time.monotonic() - last_needed > timeout:
            log.warning("The allocation ends: it has had no leader and no job for %s", duration(timeout))
            return
        time.sleep(_POLL)


def _end_everything(process: subprocess.Popen[bytes]) -> None:
    """Stop the node, which tells the leader, and kill the jobs.

    Parents are killed before their children, or a shepherd would report its job's death as the job's own failure.
    """
    node_processes = set()
    with suppress(psutil.Error):
        supervisor = psutil.Process(process.pid)
        node_processes = {supervisor, *supervisor.children()}
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            each.send_signal(signal.SIGTERM if each in node_processes else signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_TIMEOUT)
    deadline = time.monotonic() + _STOP_TIMEOUT
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for each in left:
            with suppress(psutil.Error):
                each.kill()
        psutil.wait_procs(left, 0.1)


if __name__ == "__main__":
    log_to(None)
    try:
        main(Path(sys.argv[1]))
    except (XceError, OSError, msgspec.DecodeError) as error:
        sys.exit(f"{FAILURE}{error}")
