"""The private daemon's process: its lock, its log, its signals and its reply to the command that started it."""

import asyncio
import logging
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from xce.client.start import READY
from xce.client.wire import connect_private
from xce.journal import Journal
from xce.model.errors import XceError
from xce.server.clients.connection import allow_many_descriptors
from xce.server.clients.listener import serve
from xce.server.process import journal_host
from xce.server.process.home import Home, Options
from xce.server.process.logs import log_to
from xce.standalone.service import PrivateService
from xce.worker.os.locks import CHECK_INTERVAL, LockFile, lock_folder

log = logging.getLogger("xce")

_LOCK_TIMEOUT = 60
_MARK_SYNC_INTERVAL = 1.0


def run(folder: Path, options: str | None) -> int:
    """Run the daemon in `folder` until it is stopped, and return the exit code. `options` is JSON, if given."""
    starter = _Starter()
    home = Home(folder)
    try:
        log_to(home.log)
        lock = _lock(home)
        if lock is None:
            starter.reply(READY)
            return 0
        chosen = home.last_options() if options is None else Options.decode(options)
        with journal_host.recorded(home.path):
            asyncio.run(_serve(home, chosen, lock, starter))
    except (XceError, OSError) as error:
        log.error("%s", error)
        starter.reply(str(error).encode(errors="backslashreplace"))
        return 1
    except Exception as error:
        log.exception("The daemon failed")
        starter.reply(f"The daemon failed to start: {error!a}. See {home.log}".encode(errors="replace"))
        return 1
    return 0


class _Starter:
    """The pipe on which the starting command waits for one message. No child process may inherit it."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)

    def reply(self, message: bytes) -> None:
        if not self._pipe.closed:
            with suppress(BrokenPipeError), self._pipe:
                self._pipe.write(message)


async def _serve(home: Home, options: Options, lock: LockFile, starter: _Starter) -> None:
    service = PrivateService(home, options)
    await service.start()
    allow_many_descriptors()  # only now, so that the launcher and its jobs keep the usual limit
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, service.stopping.set)
    loop.add_signal_handler(signal.SIGHUP, service.reload_or_log)
    journal = home.journal.stat()
    syncing = asyncio.create_task(_keep_mark_synced(service.engine.journal))
    async with serve(service):
        log.info("Serving %s as process %d", home.path, os.getpid())
        starter.reply(READY)
        while not service.stopping.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(service.stopping.wait(), CHECK_INTERVAL / 2)
            if lock.is_deleted and not _is_still_there(home.journal, journal):
                return  # the folder was deleted: nobody can reach this daemon, and its paths may be another's by now
            lock.restore()
    syncing.cancel()
    await service.close()
    service.engine.journal.sync_mark()
    log.info("Stopped")


async def _keep_mark_synced(journal: Journal) -> None:
    """Flush the journal's commit mark to disk once a second."""
    while True:
        await asyncio.sleep(_MARK_SYNC_INTERVAL)
        if not journal.is_mark_synced:
            try:
                await asyncio.to_thread(journal.sync_mark)
            except RuntimeError:  # the limit on processes allows no thread
                journal.sync_mark()


def _is_still_there(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except OSError:
        return False


def _lock(home: Home) -> LockFile | None:
    """Lock the folder until the process ends, or return None if another daemon serves it.

    A daemon that is starting or stopping is waited for.
    """
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            folder = lock_folder(home.path)  # which holds even if the file is deleted
            try:
                return LockFile(home.lock)
            except BlockingIOError:
                os.close(folder)
        if channel := connect_private(str(home.path)):
            channel.close()
            return None
        time.sleep(0.02)
    raise XceError(f"Another daemon holds {home.lock} and does not answer. Each host needs an XCE_HOME of its own")
