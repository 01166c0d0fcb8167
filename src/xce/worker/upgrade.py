"""Stops a launcher that an earlier release started, so that new jobs run with this release's code."""

import asyncio
import fcntl
import os
import signal
from contextlib import suppress

from xce.worker.ledger import LauncherLog
from xce.worker.spool import Layout
from xce.worker.wire import Hello


async def stop_old_launcher(layout: Layout, hello: Hello) -> None:
    """Its jobs go on, and the next launcher adopts them as it does after a crash. It has no gentler way to exit."""
    with suppress(ProcessLookupError):
        os.kill(hello.pid, signal.SIGKILL)
    with layout.lock.open("ab") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.005)
        # If its log has every job that it knew, nothing was lost, and a launch that never arrived can be sent again.
        ledger = LauncherLog(layout)
        if all(attempt in ledger for attempt in hello.known):
            ledger.lineage = hello.lineage
            ledger.hand_on()
        ledger.close()
