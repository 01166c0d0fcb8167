"""`python -m xce.cluster FOLDER [ROLE]`: runs a node in the foreground, each role in a process of its own.

SIGTERM stops the node, and leaves its jobs running.
"""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from xce.cluster.admin import server_list
from xce.cluster.admin.service import LOG_NAME
from xce.cluster.node import Node
from xce.cluster.tasks import first_of
from xce.model.errors import XceError
from xce.server.process.logs import keep_rotating, log_to
from xce.util.parent_death import signal_when_parent_dies
from xce.worker.os.locks import CHECK_INTERVAL, LockFile, is_deleted, lock_folder

log = logging.getLogger("xce")

_ROLES = ("agent", "controller", "server")  # in stopping order: the first two need the NATS server to sign off
_RESTART_DELAY = 1
_STOP_TIMEOUT = 35


def main(folder: Path, role: str | None) -> None:
    """Run one role, or with None the supervisor, which starts a process for each of the node's roles."""
    node = Node.read(folder)
    lock = _lock(node.folder / f"{role}.lock" if role else node.lock)
    os.chdir("/")
    os.umask(0o077)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for each core, and none would be used
    if role == "server":
        from xce.cluster.admin.nats import server

        server.main(node)
    elif role == "controller":
        from xce.server.process import journal_host

        with journal_host.recorded(node.folder):
            from xce.cluster.leader import failover  # slow, so it comes after the record, which `reading` waits for

            asyncio.run(_until_stopped(first_of(failover.run(node), server_list.until_changed(node))))
    elif role == "agent":
        from xce.cluster.agent.agent import run

        asyncio.run(_until_stopped(run(node)))
    else:
        asyncio.run(
            _until_stopped(first_of(_keep_lock(node, lock), _supervise(node), keep_rotating(node.folder / LOG_NAME)))
        )


def _lock(path: Path) -> LockFile:
    """Take a lock file, which is held until the process ends."""
    try:
        return LockFile(path, b"%d\n" % os.getpid())
    except BlockingIOError:
        raise XceError(f"Process {path.read_text().strip()} holds {path}: it is running already") from None


async def _keep_lock(node: Node, lock: LockFile) -> None:
    """Create node.lock again if it is deleted, since `xce cluster stop` and `xce doctor` find the node by it."""
    try:
        folder = lock_folder(node.folder)
    except BlockingIOError:
        raise XceError(f"A node or a private cluster is running in {node.folder} already") from None
    while True:
        await asyncio.sleep(CHECK_INTERVAL)
        if not is_deleted(folder):
            lock.restore()


async def _until_stopped(work: Coroutine[Any, Any, None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    await first_of(stopping.wait(), work)


async def _supervise(node: Node) -> None:
    tasks = [asyncio.create_task(_keep_running(node, role)) for role in _ROLES if role in ("agent", *node.roles)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


async def _keep_running(node: Node, role: str) -> None:
    command = (sys.executable, "-P", "-X", "utf8", "-m", "xce.cluster", node.folder, role)
    while True:
        process = await asyncio.create_subprocess_exec(*command, process_group=0, preexec_fn=_die_with_parent)
        try:
            log.warning("The %s exited with status %d, and is being restarted", role, await process.wait())
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                process.terminate()
                try:
                    await asyncio.wait_for(process.wait(), _STOP_TIMEOUT)
                except TimeoutError:
                    process.kill()
            raise
        await asyncio.sleep(_RESTART_DELAY)


def _die_with_parent() -> None:
    """Get SIGTERM when the supervisor dies, so that a killed node's roles release their locks."""
    signal_when_parent_dies(signal.SIGTERM)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], *([role] for role in _ROLES)):
        sys.exit(f"Usage: python -m xce.cluster FOLDER [{' | '.join(_ROLES)}]")
    chosen_role = next(iter(sys.argv[2:]), None)
    log_to(None)
    try:
        main(Path(sys.argv[1]), chosen_role)
    except (XceError, OSError) as error:
        sys.exit(str(error))
    os._exit(0)  # freeing a million jobs takes seconds
