"""The daemon's client for the launcher: starts it, sends it orders, and receives its reports."""

import asyncio
import fcntl
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Raw
from msgspec.structs import replace

from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.orders import AttemptId, Ended, Report, Running
from xce.protocol.launcher import (
    PROTOCOL,
    Acknowledge,
    Channel,
    Close,
    Control,
    Environment,
    Hello,
    Script,
    Settings,
    Start,
    Upward,
    decode_upward,
    encode,
)
from xce.worker.launcher.log import LauncherLog
from xce.worker.os import sockets
from xce.worker.os.scope import Scope, keep_session_open, new_scope
from xce.worker.probes.gpus import gpu_devices
from xce.worker.spool import LauncherFiles

__all__ = ["LauncherClient", "Settings"]

TIMEOUT = 30  # seconds for the launcher to answer
SCOPE_TIMEOUT = 10
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from xce.worker.launcher import main; main(sys.argv[1])"


class LauncherClient:
    """An asyncio connection to the launcher. Orders are batched into one write per loop iteration, and never block."""

    def __init__(
        self,
        channel: Channel[Upward],
        hello: Hello,
        on_reports: Callable[[list[Report]], None],
        on_lost: Callable[[], None],
    ) -> None:
        self.pid = hello.pid
        self.tracking = hello.tracking
        self.known = set(hello.known)
        """The attempts that were running, or had ended without an acknowledgement, at connection."""
        self.lineage = hello.lineage
        """The id of an unbroken series of launchers. It changes when one of them may have lost a record.

        While it is unchanged, a launch that is not in `known` never arrived, and can safely be sent again.
        """
        self._channel = channel
        self._on_reports = on_reports
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._gone = asyncio.Event()
        self._closing = False
        self._flush_due = False
        self._waiting_for_room = False
        self._loop.add_reader(channel.fd, self._read)

    @classmethod
    async def connect(
        cls,
        home: Path,
        settings: Settings,
        on_reports: Callable[[list[Report]], None],
        on_lost: Callable[[], None],
    ) -> "LauncherClient":
        """Connect to the launcher of `home`, starting or upgrading it if needed. It resends unacknowledged results."""
        layout = LauncherFiles(home.absolute())
        try:
            async with asyncio.timeout(TIMEOUT):
                while (greeted := await _greet(layout)) is None or greeted[1].protocol < PROTOCOL:
                    if greeted:
                        greeted[0].socket.close()
                        await stop_old_launcher(layout, greeted[1])
                    await _start_launcher(layout)
        except TimeoutError:
            raise XceError(f"The job launcher does not answer; see {layout.log}") from None
        client = cls(*greeted, on_reports, on_lost)
        client.configure(settings)
        return client

    def launch(self, job: Job, environment: bytes, script: bytes | None) -> None:
        start = Start(AttemptId.of(job), Raw(encode(job)))
        self._channel.put_start(start, Environment(environment), Script(script))
        self._flush_soon()

    def send(self, order: Control) -> None:
        self._channel.put(order)
        self._flush_soon()

    def acknowledge(self, attempts: Iterable[AttemptId]) -> None:
        """Let the launcher forget these results. Call it only once they are durable."""
        if listed := list(attempts):
            self._channel.put(Acknowledge(listed))
            self._flush_soon()

    def configure(self, settings: Settings) -> None:
        if settings.confine_jobs:
            settings = replace(settings, gpu_devices=gpu_devices())
        self._channel.put(settings)
        self._flush_soon()

    async def close(self) -> None:
        """Disconnect. Running jobs continue. If there are none, wait until the launcher has cleaned up and exited."""
        self._closing = True
        self._channel.put(Close())
        self._flush()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._gone.wait(), TIMEOUT)
        self._disconnect()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self._gone.is_set():
            self._channel.unsent.clear()
        elif self._channel.flush() == self._waiting_for_room:
            self._waiting_for_room = not self._waiting_for_room
            if self._waiting_for_room:
                self._loop.add_writer(self._channel.fd, self._flush)
            else:
                self._loop.remove_writer(self._channel.fd)

    def _read(self) -> None:
        messages = self._channel.receive()
        if messages is None:
            self._disconnect()
            if not self._closing:
                self._on_lost()
        elif not self._closing and (reports := [m for m in messages if isinstance(m, (Running, Ended))]):
            self._on_reports(reports)

    def _disconnect(self) -> None:
        if not self._gone.is_set():
            self._gone.set()
            self._loop.remove_reader(self._channel.fd)
            self._loop.remove_writer(self._channel.fd)
            self._channel.socket.close()


async def _greet(layout: LauncherFiles) -> tuple[Channel[Upward], Hello] | None:
    """Connect and read the greeting. None if no launcher listens, or if it is exiting."""
    try:
        channel = Channel(sockets.connect(layout.socket), decode_upward)
    except (FileNotFoundError, ConnectionError):
        return None
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(channel.fd, readable.set)
    hello = None
    try:
        while (messages := channel.receive()) == []:
            readable.clear()
            await readable.wait()
        if messages and isinstance(messages[0], Hello):
            hello = messages[0]
    finally:
        loop.remove_reader(channel.fd)
        if hello is None:
            channel.socket.close()
    return None if hello is None else (channel, hello)


async def _start_launcher(layout: LauncherFiles) -> None:
    """Start a launcher. Returns when it listens, or when another one turns out to hold the lock."""
    layout.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The launcher ignores PYTHON* variables and the current folder, and uses this process's import path.
    search_path = [entry for entry in sys.path[0 if sys.flags.safe_path else 1 :] if os.path.isabs(entry)]
    command = [sys.executable, "-ISc", _BOOT, str(layout.home), *search_path, str(Path(__file__).parents[2])]
    if (scope := new_scope()) and await _run_starter(layout, command, scope):
        return
    if not await _run_starter(layout, command, None):
        cause = layout.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise XceError(f"The job launcher could not start ({cause}); see {layout.log}")


async def _run_starter(layout: LauncherFiles, command: list[str], scope: Scope | None) -> bool:
    """Run the command that starts the launcher, and return whether it succeeded. systemd gets `SCOPE_TIMEOUT`."""
    environment = {name: os.environ[name] for name in ("XCE_TRACKING", "TZ", "LD_LIBRARY_PATH") if name in os.environ}
    with layout.log.open("ab") as log, ExitStack() as stack:
        inherited = [keep_session_open()] if scope and scope.needs_session else []
        for fd in inherited:
            stack.callback(os.close, fd)
        starter = subprocess.Popen(
            scope.command(command) if scope else command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=inherited,
            cwd="/",
            env={**environment, **scope.environment} if scope else environment,
            start_new_session=True,
        )
    deadline = time.monotonic() + SCOPE_TIMEOUT
    while starter.poll() is None:
        if scope and time.monotonic() > deadline:
            deadline = math.inf
            if not scope.holds(starter.pid):
                starter.kill()
        await asyncio.sleep(0.002)
    return starter.returncode == 0


async def stop_old_launcher(layout: LauncherFiles, hello: Hello) -> None:
    """Kill the launcher of an earlier release, so that new jobs run with this release's code.

    It has no message for exiting while jobs run. They continue, and the next launcher adopts them as after a crash.
    """
    with suppress(ProcessLookupError):
        os.kill(hello.pid, signal.SIGKILL)
    with layout.lock.open("ab") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.005)
        # If its log has every job that it knew, nothing was lost, so the lineage carries over.
        job_log = LauncherLog(layout)
        if all(attempt in job_log for attempt in hello.known):
            job_log.lineage = hello.lineage
            job_log.save_for_successor()
        job_log.close()
