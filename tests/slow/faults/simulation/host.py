"""Starts the real launcher and shepherds as simulated processes. Only a job's own processes are make-believe."""

import shutil
import signal
import time
from types import SimpleNamespace

from tests.slow.faults.simulation.kernel import Listener, Sleeper, here, socket_pair
from xce.model.job import Outcome, Usage
from xce.model.orders import Ended
from xce.model.sweep import Results
from xce.protocol.launcher import Start
from xce.worker.launcher import pool
from xce.worker.launcher.server import Launcher
from xce.worker.shepherd import main as shepherd
from xce.worker.shepherd.connection import LauncherConnection
from xce.worker.shepherd.monitor import JobMonitor, exit_code_and_signal
from xce.worker.spool import ShepherdFiles


async def start_launcher(layout):
    if here().machine.living("launcher"):
        return
    layout.shepherds.mkdir(parents=True, exist_ok=True)
    process = here().machine.spawn("launcher", Sleeper)
    listener = Listener(layout.socket, process)

    def begin():
        process.launcher = Launcher(layout, process.machine.world.folder_fd, listener, None)
        process.open_files.append(process.launcher._job_log)  # a real descriptor
        process.main = go_on
        go_on()

    def go_on():
        process.launcher.run()
        if process.machine.disk_is_full:
            process.machine.world.checks.harmed_hosts.add(process.machine.name)

    process.main = begin
    process.wake()


def fork_shepherd(self):
    """In place of `ShepherdPool._fork`."""
    files = ShepherdFiles(self._layout, next(self._names))
    process = here().machine.spawn("shepherd", Sleeper)
    ours, theirs = socket_pair(here(), process)
    process.files, process.shepherd, process.execution = files, None, None

    def keep():
        if process.shepherd is None:
            files.folder.mkdir()
            process.shepherd = SimpleNamespace(connection=LauncherConnection(theirs, files), must_exit=False)
        connection = process.shepherd.connection
        if process.execution:
            connection.inbox.appendleft(Start(process.execution.attempt, process.execution.record))
        shepherd._serve(process.shepherd)
        if not (connection.orphaned and connection.save_result()):
            shutil.rmtree(files.folder, ignore_errors=True)

    process.main = keep
    process.wake()
    forked = pool.Shepherd(files, -1, None)
    self._connect(forked, ours)
    return forked


def dead_controller(node):
    """In place of `xce.cluster.agent.controller_monitor._dead_controller`."""
    controllers = [each for each in here().machine.processes if each.name == "controller"]
    return len(controllers) if controllers and not controllers[-1].is_alive else None


def kill_strays(files, shepherds, spare_helpers=False):
    """In place of `xce.worker.launcher.cleanup.kill_strays`."""
    for process in here().machine.living("shepherd"):
        if process.files.name == files.name and process.execution:
            process.execution.signal(signal.SIGKILL)


def run_job(execution, context, attempt, job):
    """In place of `xce.worker.shepherd.main._run`. It is called again each time that the shepherd wakes."""
    process = here()
    process.execution = process.execution or execution(process, attempt, job)
    result = process.execution.go_on()
    process.execution = None
    return result


class Execution:
    """The command is `sleep SECONDS EXIT_CODE`. It stands for its own process tree too."""

    def __init__(self, process, attempt, job):
        self.process, self.attempt, self.job = process, attempt, job
        self.record = shepherd.msgpack.encode(job)
        _, seconds, code = job.spec.program.command.split()[:3]
        self._left, self._code = float(seconds), 0 if job.chunk else int(code)
        self.status = self._timer = None
        self.empty = True
        self._monitor = JobMonitor(attempt, job, process.shepherd.settings, process.shepherd.connection, self)
        self._monitor.check_host_lease()
        if not self._monitor.term:
            self.empty = False
            process.open_files.append(self)
            process.machine.world.checks.job_begins(self)
            self.signal(signal.SIGCONT)

    def go_on(self):
        monitor, code, number = self._monitor, None, None
        if self.status is not None or not self.empty:
            code, number = exit_code_and_signal(monitor.wait_for_command())
        outcome = Outcome(time.time(), code, number, monitor.term, monitor.detail)
        chunk = self.job.chunk
        results = Results(chunk.items.count if code == 0 and chunk.items else 0, 1) if chunk else None
        return Ended(self.attempt, outcome, Usage(), results)

    def signal(self, number):
        loop = self.process.loop
        if number == signal.SIGCONT:
            if not (self._timer or self.empty):
                self._timer, self._since = self.process.call_later(self._left, self._exit, self._code << 8), loop.now
        elif number != signal.SIGSTOP:
            self._exit(number)
        elif self._timer:
            self._timer.cancel()
            self._timer, self._left = None, self._left - (loop.now - self._since)

    def _exit(self, status):
        if not self.empty:
            self.status, self.empty = int(status), True
            self.process.wake()

    def close(self):
        """Its shepherd has died. A real job would be killed a moment later, by the launcher."""
        self._exit(signal.SIGKILL)

    def usage(self):
        return Usage()

    total_usage = usage

    def reap(self):
        pass

    def measure(self, limit):
        pass
