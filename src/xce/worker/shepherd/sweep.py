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
from xce.worker.job_setup.failures import CannotStart
from xce.worker.job_setup.report import duration
from xce.worker.job_setup.shell import find_program, shell_words
from xce.worker.os.accounts import Account
from xce.worker.os.spawn import FileAction
from xce.worker.shepherd.connection import LauncherConnection
from xce.worker.shepherd.execution import Execution, ShepherdContext
from xce.worker.shepherd.monitor import JobMonitor, exit_code_and_signal
from xce.worker.shepherd.placeholders import Template

ENOUGH_TO_REPORT = 2**20  # bytes of output and failures, after which a chunk returns its remaining items
_FAILURE_SIZE = 200  # estimated bytes, without the item and its stderr
_OWN_FAULTS = (Term.RUNLIMIT, Term.MEMLIMIT, Term.SWAP, Term.PROCESSLIMIT, Term.THREADLIMIT)


class ChunkMonitor(JobMonitor):
    """Monitors a chunk. The run limit applies to each item, and a Recall order stops the chunk between items."""

    ran = 0
    is_recalled = False

    def next_item(self, timeout: int | None) -> bool:
        """Set the next item's run limit, and return whether it may start."""
        self._run_limit = None
        self._act()
        while self._suspended_at is not None and not self.term:
            self._step(1)
        self._run_limit = None if timeout is None else self.run_time + timeout
        return not (self.term or self.is_recalled)

    def _obey(self, order: object) -> None:
        if isinstance(order, Recall):
            self.is_recalled |= order.attempt == self._attempt
        elif not isinstance(order, SetLimits):  # a chunk's limits never change
            super()._obey(order)

    def _running(self) -> Running:
        return Running(self._attempt, self._tree.usage(), self.ran)


class Capture:
    """Captures items' stdout and stderr through two reused pipes. Unlike a file, a pipe survives `> /dev/stderr`."""

    def __init__(self, line: LauncherConnection, watch: JobMonitor, account: Account) -> None:
        self._line, self._watch = line, watch
        self._pipes = (os.pipe(), os.pipe())
        self._read = {fd: bytearray() for fd, _ in self._pipes}
        self.actions: list[FileAction] = [(os.POSIX_SPAWN_DUP2, end, n) for n, (_, end) in enumerate(self._pipes, 1)]
        self._poll = select.poll()
        for fd in self._read:
            account.give(fd)
            self._poll.register(fd, select.POLLIN)
            os.set_blocking(fd, False)
            line.set_reader(fd, partial(self._take, fd))

    def close(self) -> None:
        for fd, end in self._pipes:
            self._line.set_reader(fd, None)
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
            self._watch.end(Term.MEMLIMIT, why, SIGKILL)
        return True


class ChunkExecution(Execution):
    """Runs a chunk's items in place of a job's command, and collects their output and failures."""

    _watch: ChunkMonitor

    def __init__(self, bench: ShepherdContext, attempt: AttemptId, job: Job) -> None:
        super().__init__(bench, attempt, job)
        assert job.chunk
        self._lease = job.chunk
        self._watch = ChunkMonitor(attempt, job, bench.settings, bench.line, bench.tree)
        self._template = Template(self._program.arguments, job.chunk.placeholder)
        self._pid_variables = ()
        self._path: bytes | None = None  # of the program, unless that depends on the item
        self._results: Results | None = None
        self._printed: list[Printed] = []
        self._failures: list[Failure] = []
        self._size = 0

    def run(self) -> Ended:
        return replace(super().run(), results=self._results)

    def _open_files(self) -> None:
        super()._open_files()
        if (program := self._template.program) is not None:
            self._path = self._find(program)
            if self._path is None:
                self._results = Results(unfit=NO_COMMAND)
                raise CannotStart(f"The host {NO_COMMAND}.")

    def _run_commands(self) -> Outcome:
        lease, watch = self._lease, self._watch
        assert lease.items
        assert lease.piece
        self._name_the_sweep()
        watch.check_host_lease()
        try:
            items = items_in(lease.piece, self._bench.script, lease.offset, lease.items.count)
        except XceError as error:
            raise CannotStart(str(error)) from None
        with closing(Capture(self._bench.line, watch, self._account)) as capture:
            for number, item in enumerate(items, lease.items.first):
                if not watch.next_item(lease.timeout):
                    break
                self._run_item(number, item, capture)
                may_halt = lease.ends_at_failure and self._failures
                if may_halt or watch.run_time > lease.seconds or self._size > ENOUGH_TO_REPORT:
                    break
        self._results = Results(watch.ran, watch.run_time, tuple(self._failures), pack_output(self._printed))
        return Outcome(time.time(), 0, term=watch.term, detail=watch.detail)

    def _name_the_sweep(self) -> None:
        """Set the LSB_* variables so that items see the sweep as one plain job."""
        variables = self._variables
        variables |= {b"LSB_JOBINDEX": b"0", b"LSB_BATCH_JID": variables[b"LSB_JOBID"]}
        variables[b"LSB_JOBNAME"] = variables[b"LSB_JOBNAME"].rpartition(b"[")[0]
        variables.pop(b"LSB_OUTPUTFILE", None)

    def _find(self, program: bytes) -> bytes | None:
        """Search PATH for the program. Call it as the job's user."""
        return find_program(program, self._variables[b"PATH"])

    def _run_item(self, number: int, item: bytes, capture: Capture) -> None:
        watch, detail = self._watch, ""
        try:
            self._start(self._template.fill(item, number, self._variables), capture)
        except (OSError, ValueError) as error:
            code, signal = 127 if getattr(error, "errno", None) == errno.ENOENT else 126, None
            detail = f"It could not be run: {getattr(error, 'strerror', error)}."
        else:
            code, signal = exit_code_and_signal(watch.follow_command())
            if signal == SIGTERM:  # at a shutdown, the shepherd's own SIGTERM may come a moment later
                self._bench.line.wait(0.05)
        was_cut_short = self._bench.line.told_to_quit or watch.term not in (None, *_OWN_FAULTS)
        watch.clear_out()
        stdout, stderr = capture.collect()
        if was_cut_short:
            return
        watch.ran += 1
        if watch.term is Term.RUNLIMIT:
            detail = f"It reached its time limit of {duration(self._lease.timeout or 0)}."
        elif watch.term in _OWN_FAULTS:
            detail = watch.detail.replace("The job", "It")
        elif signal:
            detail = f"It was ended by signal {signal} ({strsignal(signal)})."
        has_failed = bool(code or detail)
        if has_failed:
            self._failures.append(Failure(number, item, code, detail, stderr[-STDERR_TAIL:]))
            self._size += _FAILURE_SIZE + len(item) + min(len(stderr), STDERR_TAIL)
        if (stdout or stderr) and (self._lease.last_try or not has_failed):
            self._printed.append(Printed(number, stdout, stderr, item))
            self._size += len(stdout) + len(stderr) + len(item)

    def _start(self, words: list[bytes], capture: Capture) -> None:
        if (path := self._path) is None:
            with self._account.acting():
                path = self._find(words[0]) or words[0]
        try:
            self._spawn_pinned(path, words, capture.actions)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            shell = shell_words(self._bench.settings.job_shell)  # a script without #!, as execvp does
            self._spawn_pinned(shell[0], [*shell, path, *words[1:]], capture.actions)
