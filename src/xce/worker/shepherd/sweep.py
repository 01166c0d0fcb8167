"""Runs one chunk of a sweep in a shepherd: its items run one after another, each under a job's limits."""

import errno
import os
import select
import time
from contextlib import closing
from functools import partial
from signal import SIGKILL, SIGTERM, strsignal

from msgspec.structs import replace

from xce.model.errors import XceError
from xce.model.items import Printed, items_in, pack_output
from xce.model.job import Job, Outcome, Term
from xce.model.orders import AttemptId, Ended, Recall, Running, SetLimits
from xce.model.sweep import MAX_ITEM_OUTPUT, NO_COMMAND, STDERR_TAIL, Failure, Results
from xce.util.text import duration
from xce.worker.job_setup.failures import CannotStart
from xce.worker.job_setup.shell import SHELL, find_program, shell_argv
from xce.worker.os.accounts import Account
from xce.worker.os.spawn import FileAction
from xce.worker.shepherd.command import exec_failure_code
from xce.worker.shepherd.connection import LauncherConnection
from xce.worker.shepherd.context import ShepherdContext
from xce.worker.shepherd.execution import Execution
from xce.worker.shepherd.monitor import JobMonitor, exit_code_and_signal
from xce.worker.shepherd.placeholders import Template

MAX_RESULT_BYTES = 2**20  # bytes of output and failures, after which a chunk returns its remaining items
_FAILURE_SIZE = 200  # estimated bytes, without the item and its stderr
_ITEM_LIMITS = (Term.RUNLIMIT, Term.CPULIMIT, Term.MEMLIMIT, Term.SWAP, Term.PROCESSLIMIT, Term.THREADLIMIT)


class ChunkMonitor(JobMonitor):
    """Monitors a chunk. The run and CPU limits apply to each item, and a Recall order stops it between items."""

    ran = 0
    is_recalled = False

    def next_item(self, timeout: int | None) -> bool:
        """Set the next item's run limit, and return whether it may start."""
        self._run_limit = None
        self._handle_events()
        while self._suspended_at is not None and not self.term:
            self._step(1)
        self._earlier_cpu_time = self._tree.cpu_time
        self._run_limit = None if timeout is None else self.run_time + timeout
        return not (self.term or self.is_recalled)

    def _handle_order(self, order: object) -> None:
        if isinstance(order, Recall):
            self.is_recalled |= order.attempt == self._attempt
        elif not isinstance(order, SetLimits):  # a chunk's limits never change
            super()._handle_order(order)

    def _running(self) -> Running:
        return Running(self._attempt, self._tree.usage(), self.ran)


class OutputCapture:
    """Captures items' stdout and stderr through two reused pipes. Unlike a file, a pipe survives `> /dev/stderr`."""

    def __init__(self, connection: LauncherConnection, monitor: JobMonitor, account: Account) -> None:
        self._connection, self._monitor = connection, monitor
        self._pipes = (os.pipe(), os.pipe())
        self._read = {fd: bytearray() for fd, _ in self._pipes}
        self.actions: list[FileAction] = [(os.POSIX_SPAWN_DUP2, end, n) for n, (_, end) in enumerate(self._pipes, 1)]
        self._poll = select.poll()
        for fd in self._read:
            account.chown(fd)
            self._poll.register(fd, select.POLLIN)
            os.set_blocking(fd, False)
            connection.set_reader(fd, partial(self._take, fd))

    def close(self) -> None:
        for fd, end in self._pipes:
            self._connection.set_reader(fd, None)
            os.close(fd)
            os.close(end)

    def collect(self) -> tuple[bytes, bytes]:
        """Return the item's stdout and stderr. Call it once no process is left."""
        for fd, _ in self._poll.poll(0):
            while self._take(fd):
                pass
        if not any(self._read.values()):
            return b"", b""
        stdout, stderr = map(bytes, self._read.values())
        for kept in self._read.values():
            kept.clear()
        return stdout, stderr

    def _take(self, fd: int) -> bool:
        try:
            data = os.read(fd, 2**16)
        except BlockingIOError:
            return False
        if sum(map(len, self._read.values())) + len(data) <= MAX_ITEM_OUTPUT:
            self._read[fd] += data
        else:
            why = f"It printed more than {MAX_ITEM_OUTPUT // 2**20} MiB. Have it write to a file."
            self._monitor.end(Term.MEMLIMIT, why, SIGKILL)
        return True


class ChunkExecution(Execution):
    """Runs a chunk's items in place of a job's command, and collects their output and failures."""

    _monitor: ChunkMonitor

    def __init__(self, context: ShepherdContext, attempt: AttemptId, job: Job) -> None:
        super().__init__(context, attempt, job)
        assert job.chunk
        self._chunk = job.chunk
        self._monitor = ChunkMonitor(attempt, job, context.settings, context.connection, context.tree)
        self._template = Template(self._program.arguments, job.chunk.placeholder)
        self._path: bytes | None = None  # of the program, unless that depends on the item
        self._results: Results | None = None
        self._printed: list[Printed] = []
        self._failures: list[Failure] = []
        self._size = 0

    def run(self) -> Ended:
        return replace(super().run(), results=self._results)

    def _open_files(self) -> None:
        super()._open_files()
        self._set_sweep_variables()
        if self._spawner.job_starter:  # it may change PATH
            return
        if (program := self._template.program) is not None and not self._program.container:
            self._path = self._find(program)
            if self._path is None:
                self._results = Results(unfit=NO_COMMAND)
                raise CannotStart(f"The host {NO_COMMAND}.")

    def _run_commands(self) -> Outcome:
        chunk, monitor = self._chunk, self._monitor
        assert chunk.items
        assert chunk.piece
        monitor.check_host_lease()
        try:
            items = items_in(chunk.piece, self._context.script, chunk.offset, chunk.items.count)
        except XceError as error:
            raise CannotStart(str(error)) from None
        with self._in_container(), closing(OutputCapture(self._context.connection, monitor, self._account)) as capture:
            # A slow pre_exec or container must not make the chunks smaller.
            began = monitor.run_time if self._site_hooks or self._program.container else 0
            self._use_job_controls()
            for number, item in enumerate(items, chunk.items.first):
                if not monitor.next_item(chunk.timeout):
                    break
                self._run_item(number, item, capture)
                may_halt = chunk.ends_at_failure and self._failures
                if may_halt or monitor.run_time - began > chunk.seconds or self._size > MAX_RESULT_BYTES:
                    break
            seconds = monitor.run_time - began
        self._results = Results(monitor.ran, seconds, tuple(self._failures), pack_output(self._printed))
        return Outcome(time.time(), 0, term=monitor.term, detail=monitor.detail)

    def _set_sweep_variables(self) -> None:
        """Set the LSB_* variables so that items see the sweep as one plain job."""
        variables = self._variables
        variables |= {b"LSB_JOBINDEX": b"0", b"LSB_BATCH_JID": variables[b"LSB_JOBID"]}
        variables[b"LSB_JOBNAME"] = variables[b"LSB_JOBNAME"].rpartition(b"[")[0]
        variables.pop(b"LSB_OUTPUTFILE", None)

    def _find(self, program: bytes) -> bytes | None:
        """Search PATH for the program. Call it as the job's user."""
        return find_program(program, self._variables[b"PATH"])

    def _run_item(self, number: int, item: bytes, capture: OutputCapture) -> None:
        monitor, detail = self._monitor, ""
        try:
            self._start(self._template.fill(item, number, self._variables), capture)
        except (OSError, ValueError) as error:
            code, signal = exec_failure_code(error), None
            detail = f"It could not be run: {getattr(error, 'strerror', error)}."
        else:
            code, signal = exit_code_and_signal(monitor.wait_for_command())
            if signal == SIGTERM:  # at a shutdown, the shepherd's own SIGTERM may come a moment later
                self._context.connection.wait(0.05)
        was_interrupted = self._context.connection.got_sigterm or monitor.term not in (None, *_ITEM_LIMITS)
        monitor.end_remaining_processes()
        stdout, stderr = capture.collect()
        if was_interrupted:
            return
        monitor.ran += 1
        if monitor.term is Term.RUNLIMIT:
            detail = f"It reached its time limit of {duration(self._chunk.timeout or 0, exact=True)}."
        elif monitor.term in _ITEM_LIMITS:
            detail = monitor.detail.replace("The job", "It")
        elif signal:
            detail = f"It was ended by signal {signal} ({strsignal(signal)})."
        has_failed = bool(code or detail)
        if has_failed:
            self._failures.append(Failure(number, item, code, detail, stderr[-STDERR_TAIL:], term=monitor.term or ""))
            self._size += _FAILURE_SIZE + len(item) + min(len(stderr), STDERR_TAIL)
        if (stdout or stderr) and (self._chunk.last_try or not has_failed):
            self._printed.append(Printed(number, stdout, stderr, item))
            self._size += len(stdout) + len(stderr) + len(item)

    def _start(self, argv: list[bytes], capture: OutputCapture) -> None:
        if self._spawner.job_starter:
            argv = self._spawner.through_starter(argv)
            self._spawner.spawn(argv[0], argv, capture.actions)
            return
        if self._program.container:  # only a shell in it can search the image's PATH
            self._spawner.spawn(SHELL, [SHELL, b"-c", b'exec "$@"', SHELL, *argv], capture.actions)
            return
        if (path := self._path) is None:
            with self._account.impersonate():
                path = self._find(argv[0]) or argv[0]
        try:
            self._spawner.spawn(path, argv, capture.actions)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            shell = shell_argv(self._context.settings.job_shell)  # a script without #!, as execvp does
            self._spawner.spawn(shell[0], [*shell, path, *argv[1:]], capture.actions)
