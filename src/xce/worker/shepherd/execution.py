"""Runs one attempt at a job in its shepherd, from opening its files to its result."""

import errno
import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from signal import SIGXFSZ

from msgspec.structs import replace

from xce.model.job import Allocation, Job, Outcome, Term
from xce.model.orders import AttemptId, Ended
from xce.model.requeue import has_pre_exec_tries_left, retries_pre_exec
from xce.protocol.launcher import Settings, StartTask
from xce.worker.job_setup import environment, report
from xce.worker.job_setup.environment import (
    MAX_VARIABLE,
    PID_VARIABLES,
    affinity_file,
    before_login,
    host_file,
    job_environment,
    job_name,
    pinning,
    post_exec_variables,
)
from xce.worker.job_setup.failures import CannotStart, HostFault, cannot
from xce.worker.job_setup.file_copies import Copy, copies_after, copies_before
from xce.worker.job_setup.rlimits import soft_limits
from xce.worker.job_setup.shell import (
    WAIT_FOR_BACKGROUND,
    bash_advice,
    command_words,
    find_program,
    interpreter_words,
    login_words,
    plain_words,
    sources_local_file,
    unchanged_script_path,
)
from xce.worker.job_setup.streams import HeldOutput, Streams
from xce.worker.os.accounts import Account, account_of, own_account
from xce.worker.os.confinement import renumbered
from xce.worker.os.linux import memory_file
from xce.worker.os.spawn import FileAction, pinned, spawn
from xce.worker.shepherd.connection import LauncherConnection
from xce.worker.shepherd.monitor import Abandoned, JobMonitor, exit_code_and_signal
from xce.worker.shepherd.process_tree import ProcessTree
from xce.worker.shepherd.relay import Relay
from xce.worker.shepherd.tasks import Tasks
from xce.worker.spool import ShepherdFiles

POST_EXEC_LIMIT = 3600


class ShepherdContext:
    """The state that a shepherd keeps from one job to the next."""

    def __init__(self, home: Path, files: ShepherdFiles, line: LauncherConnection, tree: ProcessTree) -> None:
        self.home = home
        self.files = files
        self.line = line
        self.tree = tree
        self.settings = Settings()
        self.environment = b""
        self.script: bytes | None = None
        self.spent = False  # the last job left threads or descriptors behind, so take no other
        self._written: dict[bytes, tuple[bytes, int, int]] = {}

    def provide(self, path: bytes, content: bytes, account: Account) -> bytes:
        """Write a file in the shepherd's folder that only `account` can read, and return its path.

        An identical file is reused, which saves an array's elements the write. On a full disk the file is created in
        memory, unless the job is another user's, who could not open it there.
        """
        with suppress(OSError):
            if self._written.get(path) == (content, account.uid, os.stat(path).st_ctime_ns):
                return path
            os.unlink(path)
        try:
            _fill(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o500), content, account)
            self._written[path] = (content, account.uid, os.stat(path).st_ctime_ns)
        except OSError as error:
            if account.is_other:
                raise HostFault(cannot("write", path, error)) from None
            self.spent = True
            fd = memory_file()
            _fill(os.dup(fd), content, account)
            return b"/proc/%d/fd/%d" % (os.getpid(), fd)
        return path

    def describe_allocation(self, allocation: Allocation, account: Account, variables: dict[bytes, bytes]) -> None:
        """Write the files that list the job's hosts, and add the variables that name them."""
        if self.tree.hides_gpus:
            variables[b"CUDA_VISIBLE_DEVICES"] = renumbered(variables.get(b"CUDA_VISIBLE_DEVICES", b""))
        hosts = self.provide(self.files.hosts, host_file(allocation), account)
        variables[b"LSB_DJOB_HOSTFILE"] = variables[b"LSB_DJOB_RANKFILE"] = hosts
        if pinned_tasks := affinity_file(allocation):
            variables[b"LSB_AFFINITY_HOSTFILE"] = self.provide(self.files.affinity, pinned_tasks, account)
        listed = environment.open_mpi_host_file(allocation)
        mpi_hosts = listed and self.provide(self.files.mpi_hosts, listed, account)
        variables |= environment.defaults(allocation.tasks, mpi_hosts, variables, strict=self.settings.strict_lsf)


class Execution:
    """One attempt at a job on its first host. Start reading at `run`."""

    def __init__(self, bench: ShepherdContext, attempt: AttemptId, job: Job) -> None:
        assert job.run is not None
        self._bench = bench
        self._attempt = attempt
        self._job = job
        self._run = job.run
        self._program = job.spec.program
        self._tree = bench.tree
        self._watch = JobMonitor(attempt, job, bench.settings, bench.line, bench.tree)
        self._streams = Streams(bench.home, job, strict=bench.settings.strict_lsf)
        self._host = job.run.allocation.buckets[0].host
        self._account = own_account()  # until the owner's has been looked up
        self._variables: dict[bytes, bytes] = {}
        self._script_in_place: bytes | None = None
        self._sh_mode = True
        self._plain: tuple[bytes, list[bytes]] | None = None  # the program's path and argv, if it needs no shell
        self._limits = soft_limits(self._program)
        # Setting LS_JOBPID needs fork instead of posix_spawn, which would slow down an array of short jobs.
        wants_pid = job.indices is None or b"_JOBPID" in (bench.script or self._program.command)
        self._pid_variables: tuple[bytes, ...] = PID_VARIABLES if wants_pid else ()
        self._relay: Relay | None = None
        self._tasks: Tasks | None = None
        self._output_copies: list[Copy] = []  # those of -f that must wait for the job report to be written

    def run(self) -> Ended:
        """Set the job up, run its commands, write its report, and return its result."""
        tree, watch = self._tree, self._watch
        tree.reset(limited=self._job.spec.request.mem_limit is not None)
        try:
            watch.during(self._prepare)
            outcome = self._run_commands()
        except CannotStart as failure:
            watch.clear_out()
            outcome = Outcome(time.time(), failure.exit_code, term=failure.term, detail=str(failure))
            outcome = replace(outcome, host_fault=isinstance(failure, HostFault))
        except Abandoned:
            self._bench.spent = True
            detail = f"{watch.detail} The job was still waiting to open its files.".lstrip()
            outcome = Outcome(time.time(), term=watch.term, detail=detail)
        outcome = self._finish(outcome)
        return Ended(self._attempt, outcome, tree.usage())

    def _prepare(self) -> None:
        """Look up the account, build the environment and open the job's files. Any of these may block."""
        bench, job = self._bench, self._job
        self._account = account = account_of(job.spec.request.user, allow_root=bench.settings.root_jobs)
        if account.is_other:  # the shepherd forks anyway
            self._pid_variables = PID_VARIABLES
        submitted = bench.environment
        if self._program.login_environment and self._program.login_shell:
            submitted = before_login(submitted, self._program.login_shell, account)
        self._variables = job_environment(job, self._host, account, submitted, bench.settings)
        if self._program.interactive:
            self._connect_client()
        self._streams.open_kept(account)
        bench.describe_allocation(self._run.allocation, account, self._variables)
        hosts = self._variables[b"LSB_DJOB_HOSTFILE"]
        os.umask(self._program.umask)
        with account.acting():
            if account.is_other and not os.access(hosts, os.R_OK, effective_ids=True):
                raise HostFault(f"Users cannot reach {bench.home}. Run 'chmod o+x' on it and on the folders above it.")
            self._open_files()

    def _open_files(self) -> None:
        """Enter the working directory, copy the files of -f, and open the streams. Runs as the job's user."""
        program, variables, streams = self._program, self._variables, self._streams
        streams.enter_directory(must_exist=variables.get(b"LSB_EXIT_IF_CWD_NOTEXIST", b"").upper() == b"Y")
        is_tidy = streams.directory == os.path.normpath(streams.directory)
        variables[b"PWD"] = variables[b"LS_EXECCWD"] = streams.directory if is_tidy else os.getcwdb()
        for copy in copies_before(self._job, streams.directory):
            copy.run()
        self._script_in_place = unchanged_script_path(program, self._bench.script or b"")
        script = self._bench.script or program.command
        texts = (b"" if script.startswith(b"#!") else script, program.pre_exec, program.post_exec)
        self._sh_mode = not any(map(sources_local_file, filter(None, texts)))
        streams.open()
        if self._relay and program.echo_output:
            self._relay.copy_output(streams.fds)
        self._find_plain_command()
        for stream, path in self._streams.paths.items():
            if stream == 2 or program.stdout is not None:
                self._variables[b"LSB_OUTPUTFILE" if stream == 1 else b"LSB_ERRORFILE"] = path

    def _find_plain_command(self) -> None:
        bench, program = self._bench, self._program
        if bench.script is None and program.pre_exec is None and program.login_shell is None and not self._job.chunk:
            words = plain_words(program.command, self._variables, bench.settings.job_shell)
            if words and (path := find_program(words[0], self._variables[b"PATH"])):
                self._plain = path, words

    def _connect_client(self) -> None:
        bench = self._bench
        bench.spent = True
        try:
            terminal = self._program.interactive == "terminal"
            self._relay = Relay(bench.settings.daemon_socket, self._attempt, terminal=terminal)
            for fd in self._relay.fds.values():
                self._account.give(fd)
        except OSError as error:
            raise CannotStart(f"Cannot reach the interactive client: {error.strerror}.") from None
        bench.line.watch_client(self._relay.socket)
        self._relay.wait_for_client()

    def _wants_report(self) -> bool:
        return (
            self._program.stdout is not None
            and self._bench.settings.job_report
            and not self._program.mail_report
            and self._variables.get(b"LSB_JOB_REPORT_MAIL", b"").upper() != b"N"
            and self._streams.is_file(1)
        )

    def _run_commands(self) -> Outcome:
        """Run the pre-execution command, the job's command and the post-execution command."""
        program, watch = self._program, self._watch
        argv = self._command()
        watch.on_summon = self._summon
        watch.check_host_lease()
        if watch.term:  # the job was ended before it could start
            raise CannotStart(watch.detail, watch.term)
        if program.pre_exec is not None and (failure := self._pre_exec(program.pre_exec)):
            return failure
        if not self._spawn_plain():
            self._spawn(argv)
        status = watch.follow_command()
        term = watch.term  # read now: a limit that leftover processes hit is not why the job ended
        watch.clear_out()
        code, number = exit_code_and_signal(status)
        outcome = Outcome(time.time(), code, number, term, watch.detail if term else self._explain(code))
        if program.file_copies:
            copies = copies_after(self._job, self._streams.directory)
            outputs = set(map(os.path.normpath, self._streams.paths.values()))
            self._output_copies = [copy for copy in copies if os.path.normpath(copy.source) in outputs]
            outcome = self._copy_back([copy for copy in copies if copy not in self._output_copies], outcome)
        return outcome if program.post_exec is None else self._post_exec(program.post_exec, status, outcome)

    def _pre_exec(self, command: bytes) -> Outcome | None:
        """Run the pre-execution command, and return the job's outcome if it fails.

        The output of a try that will be repeated is discarded.
        """
        watch, failure = self._watch, None
        with HeldOutput(self._streams.fds if has_pre_exec_tries_left(self._job) else {}) as held:
            self._spawn(self._shell_command(command), with_input=False, redirect=held.actions())
            code, number = exit_code_and_signal(watch.follow_command())
            if code or watch.term:
                watch.clear_out()
                detail = watch.detail if watch.term else f"The pre-execution command exited with code {code}."
                failure = Outcome(time.time(), code, number, watch.term or Term.PRE_EXEC_FAIL, detail)
            if failure and retries_pre_exec(self._job, failure):
                return _noting(failure, f"Its last line was: {line}") if (line := held.last_line()) else failure
            with self._account.acting():  # within the owner's quota
                held.release()
        return failure

    def _copy_back(self, copies: list[Copy], outcome: Outcome) -> Outcome:
        """Copy the files of -f back, however the job ended. If a copy fails, the job does not end as DONE."""
        watch = self._watch_after_job()
        for copy in copies:
            try:
                with self._account.acting():
                    watch.during(copy.run)
            except CannotStart as failure:
                outcome = replace(_noting(outcome, str(failure)), exit_code=outcome.exit_code or 1)
            except Abandoned:
                self._bench.spent = True
                outcome = replace(outcome, exit_code=outcome.exit_code or 1, term=outcome.term or watch.term)
                return _noting(outcome, "The job was ended while the files of -f were being copied.")
        return outcome

    def _watch_after_job(self) -> JobMonitor:
        """Create a monitor for the steps after the job's command, to which the job's own limits do not apply."""
        bench, spec = self._bench, self._job.spec
        request = replace(spec.request, run_limit=POST_EXEC_LIMIT)
        program = replace(
            spec.program, warning=None, cpu_limit=None, swap_limit=None, process_limit=None, thread_limit=None
        )
        job = replace(self._job, spec=replace(spec, request=request, program=program))
        return JobMonitor(self._attempt, job, bench.settings, bench.line, self._tree)

    def _post_exec(self, command: bytes, status: int, outcome: Outcome) -> Outcome:
        """Run the post-execution command, however the job ended. It cannot change the job's exit code."""
        watch = self._watch_after_job()
        watch.on_summon = self._summon
        self._variables |= post_exec_variables(status, outcome.term)
        try:
            self._spawn(self._shell_command(command), with_input=False)
        except CannotStart as failure:
            return _noting(outcome, str(failure))
        code, _ = exit_code_and_signal(watch.follow_command())
        watch.clear_out()
        return _noting(outcome, f"The post-execution command exited with code {code}.") if code else outcome

    def _summon(self, order: StartTask) -> None:
        self._tasks = self._tasks or Tasks(self._bench, self._job, lambda: None)
        self._tasks.summon(order)

    def _command(self) -> list[bytes]:
        bench, program = self._bench, self._program
        script, wait = bench.script, program.wait_for_background
        if script is None and len(program.command) <= MAX_VARIABLE:
            return self._shell_command(program.command, wait=wait)
        content = program.command + WAIT_FOR_BACKGROUND * wait if script is None else script
        path = self._variables[b"LSB_JOBFILENAME"] = bench.provide(bench.files.script, content, self._account)
        interpreter = interpreter_words(script or b"", bench.settings.job_shell, sh_mode=self._sh_mode)
        words = [*interpreter, self._script_in_place or path]
        if program.argument_text is None:
            return [*words, *program.arguments]
        text = os.fsencode(shlex.join(map(os.fsdecode, words))) + b" " + program.argument_text
        return self._shell_command(text, wait=wait)

    def _shell_command(self, command: bytes, *, wait: bool = False) -> list[bytes]:
        return command_words(command, self._variables, self._bench.settings.job_shell, wait=wait, sh_mode=self._sh_mode)

    def _spawn_plain(self) -> bool:
        """Start the command without a shell if possible. After a failure, such as no #! line, the shell is tried."""
        if self._plain is None:
            return False
        self._variables[b"_"] = self._plain[0]
        try:
            self._spawn_pinned(*self._plain, self._file_actions(with_input=True))
        except OSError:
            return False
        return True

    def _spawn(self, argv: list[bytes], *, with_input: bool = True, redirect: Sequence[FileAction] = ()) -> None:
        path = argv[0]
        if (shell := self._program.login_shell) is not None:
            path, argv = shell, login_words(shell, argv)
        try:
            self._spawn_pinned(path, argv, [*self._file_actions(with_input), *redirect])
        except (OSError, ValueError) as error:
            code = 127 if getattr(error, "errno", None) == errno.ENOENT else 126
            raise CannotStart(cannot("run", path, error), exit_code=code) from None

    def _spawn_pinned(self, path: bytes, argv: list[bytes], actions: list[FileAction]) -> None:
        start = partial(spawn, self._account, path, argv, self._variables, actions)
        with pinned(*pinning(self._run.allocation, self._host)):
            start = partial(start, limits=self._limits, pid_variables=self._pid_variables)
            self._watch.retry_fork(lambda: self._tree.spawn(start))

    def _file_actions(self, with_input: bool) -> list[FileAction]:
        fds = self._streams.fds if self._relay is None else self._relay.fds | self._streams.fds
        if self._relay and self._program.echo_output:  # the relay copies these to the files
            fds |= {stream: self._relay.fds[stream] for stream in (1, 2)}
        actions: list[FileAction] = [(os.POSIX_SPAWN_DUP2, fds[1], 1), (os.POSIX_SPAWN_DUP2, fds.get(2, fds[1]), 2)]
        if with_input and 0 in fds:  # else it has the shepherd's, which is /dev/null
            actions.append((os.POSIX_SPAWN_DUP2, fds[0], 0))
        if self._relay and self._relay.terminal:  # a new session's first opened terminal becomes its controlling one
            actions += [(os.POSIX_SPAWN_OPEN, 3, self._relay.terminal, os.O_RDWR, 0), (os.POSIX_SPAWN_CLOSE, 3)]
        return actions

    def _explain(self, code: int) -> str:
        """Explain an exit code that comes from the shell or from the file size limit, quoting stderr if possible."""
        if code == 128 + SIGXFSZ and self._program.file_limit is not None:
            return f"A file reached the job's file size limit of {self._program.file_limit // 1024:,} KB."
        if code not in (1, 2, 126, 127):
            return ""
        with self._account.acting():
            words = self._streams.last_error_line()
        if advice := bash_advice(words):
            return f"{words}. {advice}"
        if code in (1, 2):
            return ""
        cause = "A command was not found" if code == 127 else "A command could not be executed"
        signs = ("not found", "No such file", "Permission denied", "Is a directory", "format error")
        return f"{cause}: {words}" if any(sign in words for sign in signs) else f"{cause} (exit code {code})."

    def _report_facts(self) -> report.Facts:
        return report.Facts(
            name=job_name(self._job),
            script=self._bench.script,
            cluster=self._bench.settings.cluster,
            home=self._variables.get(b"HOME", b""),
            directory=self._streams.directory,
            stderr=self._streams.paths.get(2),
            usage=self._tree.whole_usage(),
            run_time=self._watch.run_time,
            peak_processes=self._tree.peak_count,
            peak_threads=self._tree.peak_threads,
        )

    def _finish(self, outcome: Outcome) -> Outcome:
        """Drain interactive output, write the job report, and restore the shepherd's own state."""
        streams = self._streams
        self._watch.on_summon = None
        if self._tasks:
            self._tasks.close()
        for note in streams.notes:
            outcome = _noting(outcome, note)
        if relay := self._relay:  # first, since it may be copying output to the files
            relay.close_job_side()
            self._watch.wait_for(relay.delivered)
            relay.close()
        if self._wants_report() and not retries_pre_exec(self._job, outcome):  # tools read a report as the job's end
            try:
                with self._account.acting():  # within the owner's quota
                    streams.write(report.job_report(self._job, outcome, self._report_facts()))
            except CannotStart as failure:
                outcome = _noting(outcome, str(failure))
        if self._output_copies:
            outcome = self._copy_back(self._output_copies, outcome)
        streams.close()
        os.umask(0o077)
        os.chdir("/")  # else the job's file system could not be unmounted
        return outcome


def _fill(fd: int, content: bytes, account: Account) -> None:
    with open(fd, "wb") as file:
        os.fchmod(fd, 0o500)
        file.write(content)
        account.give(fd)


def _noting(outcome: Outcome, sentence: str) -> Outcome:
    return replace(outcome, detail=f"{outcome.detail} {sentence}".lstrip())
