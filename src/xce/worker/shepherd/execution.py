"""Runs one attempt at a job in its shepherd, from opening its files to its result."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from signal import SIGXFSZ

from msgspec.structs import replace

from xce.model.hooks import EXEC_TIME_LIMIT
from xce.model.job import Job, Outcome, Term
from xce.model.orders import AttemptId, Ended
from xce.model.requeue import has_pre_exec_tries_left, is_requeue_code, retries_pre_exec
from xce.protocol.launcher import StartTask
from xce.worker.job_setup import report
from xce.worker.job_setup.environment import (
    before_login,
    job_environment,
    job_name,
    post_exec_variables,
)
from xce.worker.job_setup.failures import CannotStart, HostFault
from xce.worker.job_setup.file_copies import Copy, copies_after, copies_before
from xce.worker.job_setup.shell import (
    explain_shell_exit,
)
from xce.worker.job_setup.streams import BufferedOutput, Streams
from xce.worker.os.accounts import account_of, own_account
from xce.worker.shepherd.command import CommandSpawner
from xce.worker.shepherd.container import JobContainer
from xce.worker.shepherd.context import ShepherdContext
from xce.worker.shepherd.monitor import JobMonitor, SetupInterrupted, exit_code_and_signal
from xce.worker.shepherd.relay import Relay
from xce.worker.shepherd.site_hooks import SiteHooks
from xce.worker.shepherd.tasks import TaskServer


class Execution:
    """One attempt at a job on its first host. Start reading at `run`."""

    _spawner: CommandSpawner  # set by `_open_files`
    _site_hooks: SiteHooks | None = None  # set once the job is ready to start, if it has any
    _status = 0  # the wait status of the job's command, once it has ended

    def __init__(self, context: ShepherdContext, attempt: AttemptId, job: Job) -> None:
        assert job.run is not None
        self._context = context
        self._attempt = attempt
        self._job = job
        self._run = job.run
        self._program = job.spec.program
        self._tree = context.tree
        self._monitor = JobMonitor(attempt, job, context.settings, context.connection, context.tree)
        self._streams = Streams(context.home, job, strict=context.settings.strict_lsf)
        self._host = job.run.allocation.buckets[0].host
        self._account = own_account()  # until the owner's has been looked up
        self._variables: dict[bytes, bytes] = {}
        self._relay: Relay | None = None
        self._tasks: TaskServer | None = None
        self._output_copies: list[Copy] = []  # those of -f that must wait for the job report to be written

    def run(self) -> Ended:
        """Set the job up, run its commands, write its report, and return its result."""
        tree, monitor = self._tree, self._monitor
        tree.reset(limited=self._job.spec.request.mem_limit is not None)
        try:
            monitor.run_interruptibly(self._prepare)
            outcome = (self._start_site_hooks() if self._run.hooks else None) or self._run_commands()
        except CannotStart as failure:
            monitor.end_remaining_processes()
            outcome = Outcome(time.time(), failure.exit_code, term=failure.term, detail=str(failure))
            outcome = replace(outcome, host_fault=isinstance(failure, HostFault))
        except SetupInterrupted:
            self._context.must_exit = True
            detail = f"{monitor.detail} The job was still waiting to open its files.".lstrip()
            outcome = Outcome(time.time(), term=monitor.term, detail=detail)
        if self._site_hooks:
            outcome = self._end_site_hooks(self._site_hooks, outcome)
        outcome = self._finish(outcome)
        return Ended(self._attempt, outcome, monitor.usage())

    def _prepare(self) -> None:
        """Look up the account, build the environment and open the job's files. Any of these may block."""
        context, job = self._context, self._job
        self._account = account = account_of(job.spec.request.user, allow_root=context.settings.root_jobs)
        submitted = context.environment
        if self._program.login_environment and self._program.login_shell:
            submitted = before_login(submitted, self._program.login_shell, account)
        self._variables = job_environment(job, self._host, account, submitted, context.settings)
        if self._program.interactive:
            self._connect_client()
        self._streams.open_spool_output(account)
        context.write_host_files(self._run.allocation, account, self._variables)
        hosts = self._variables[b"LSB_DJOB_HOSTFILE"]
        os.umask(self._program.umask)
        with account.impersonate():
            if account.is_other and not os.access(hosts, os.R_OK, effective_ids=True):
                raise HostFault(
                    f"Users cannot reach {context.home}. Run 'chmod o+x' on it and on the folders above it."
                )
            self._open_files()

    def _open_files(self) -> None:
        """Enter the working directory, copy the files of -f, and open the streams. Runs as the job's user."""
        program, variables, streams = self._program, self._variables, self._streams
        streams.enter_directory(must_exist=variables.get(b"LSB_EXIT_IF_CWD_NOTEXIST", b"").upper() == b"Y")
        is_normalized = streams.directory == os.path.normpath(streams.directory)
        variables[b"PWD"] = variables[b"LS_EXECCWD"] = streams.directory if is_normalized else os.getcwdb()
        for copy in copies_before(self._job, streams.directory):
            copy.run()
        streams.open()
        if self._relay and program.echo_output:
            self._relay.copy_output(streams.fds)
        self._spawner = CommandSpawner(
            self._context, self._job, self._monitor, self._account, variables, streams, self._relay
        )
        for stream, path in self._streams.paths.items():
            if stream == 2 or program.stdout is not None:
                self._variables[b"LSB_OUTPUTFILE" if stream == 1 else b"LSB_ERRORFILE"] = path

    def _connect_client(self) -> None:
        context = self._context
        context.must_exit = True
        try:
            terminal = self._program.interactive == "terminal"
            self._relay = relay = Relay(context.settings.daemon_socket, self._attempt, terminal=terminal)
            for fd in relay.fds.values():
                self._account.chown(fd)
        except OSError as error:
            raise CannotStart(f"Cannot open the interactive job's streams: {error.strerror}.") from None

        def on_client_gone() -> None:
            os.eventfd_read(relay.gone_event)
            context.connection.client_gone = relay.link.gone

        context.connection.set_reader(relay.gone_event, on_client_gone)
        relay.wait_for_client()

    def _wants_report(self) -> bool:
        return (
            self._program.stdout is not None
            and self._context.settings.job_report
            and not self._program.mail_report
            and self._variables.get(b"LSB_JOB_REPORT_MAIL", b"").upper() != b"N"
            and self._streams.is_file(1)
        )

    def _start_site_hooks(self) -> Outcome | None:
        """Run the site's pre-execution commands, and return the job's outcome if one fails."""
        self._site_hooks = SiteHooks(self._run.hooks, self._tree, self._account, self._variables)
        self._monitor.check_host_lease()
        return self._site_hooks.pre_exec(self._monitor)

    def _use_job_controls(self) -> None:
        """Call it just before the job's own command starts."""
        self._monitor.controls = self._site_hooks.controls() if self._site_hooks else None

    def _end_site_hooks(self, hooks: SiteHooks, outcome: Outcome) -> Outcome:
        """Run the site's post-execution commands, and add each failure of its commands to the outcome."""
        self._monitor.controls = None
        hooks.post_exec(self._monitor_after_job(run_limit=None), self._post_exec_variables(outcome))
        return reduce(_with_note, hooks.notes, outcome)

    def _post_exec_variables(self, outcome: Outcome) -> dict[bytes, bytes]:
        is_ordered = outcome.term is Term.REQUEUE or self._monitor.is_requeued
        is_requeued = is_ordered or is_requeue_code(self._job, outcome) or retries_pre_exec(self._job, outcome)
        return post_exec_variables(self._status, outcome.term, is_requeued=is_requeued)

    def _run_commands(self) -> Outcome:
        """Run the pre-execution command, the job's command and the post-execution command."""
        program, monitor = self._program, self._monitor
        argv = None if self._spawner.is_direct else self._spawner.job_argv()  # which may fail to write the script
        monitor.on_start_task = self._connect_task
        monitor.check_host_lease()
        if monitor.term:  # the job was ended before it could start
            raise CannotStart(monitor.detail, monitor.term)
        if program.pre_exec is not None and (failure := self._pre_exec(program.pre_exec)):
            return failure
        with self._in_container():
            self._use_job_controls()
            status = self._spawner.run_job(None if program.container else argv)  # a container has its own shell
            self._status = status
            term = monitor.term  # read now: a limit that leftover processes hit is not why the job ended
            monitor.end_remaining_processes()
        code, number = exit_code_and_signal(status)
        outcome = Outcome(time.time(), code, number, term, monitor.detail if term else self._explain_exit(code))
        if program.file_copies:
            copies = copies_after(self._job, self._streams.directory)
            outputs = set(map(os.path.normpath, self._streams.paths.values()))
            self._output_copies = [copy for copy in copies if os.path.normpath(copy.source) in outputs]
            outcome = self._copy_back([copy for copy in copies if copy not in self._output_copies], outcome)
        return outcome if program.post_exec is None else self._post_exec(program.post_exec, outcome)

    @contextmanager
    def _in_container(self) -> Iterator[None]:
        """Start commands and tasks in the job's container, if it has one."""
        if self._program.container is None:
            yield
            return
        container = JobContainer(self._context, self._job, self._monitor, self._account, self._variables)
        try:
            with container as self._spawner.container:
                yield
        finally:
            self._spawner.container = None

    def _pre_exec(self, command: bytes) -> Outcome | None:
        """Run the pre-execution command, and return the job's outcome if it fails.

        The output of a try that will be repeated is discarded.
        """
        monitor, failure = self._monitor, None
        with BufferedOutput(self._streams.fds if has_pre_exec_tries_left(self._job) else {}) as buffered:
            self._spawner.start_pre_or_post_exec(command, buffered.actions())
            code, number = exit_code_and_signal(monitor.wait_for_command())
            if code or monitor.term:
                monitor.end_remaining_processes()
                detail = monitor.detail if monitor.term else f"The pre-execution command exited with code {code}."
                failure = Outcome(time.time(), code, number, monitor.term or Term.PRE_EXEC_FAIL, detail)
            if failure and retries_pre_exec(self._job, failure):
                return _with_note(failure, f"Its last line was: {line}") if (line := buffered.last_line()) else failure
            with self._account.impersonate():  # within the owner's quota
                buffered.release()
        return failure

    def _copy_back(self, copies: list[Copy], outcome: Outcome) -> Outcome:
        """Copy the files of -f back, however the job ended. If a copy fails, the job does not end as DONE."""
        monitor = self._monitor_after_job()
        for copy in copies:
            try:
                with self._account.impersonate():
                    monitor.run_interruptibly(copy.run)
            except CannotStart as failure:
                outcome = replace(_with_note(outcome, str(failure)), exit_code=outcome.exit_code or 1)
            except SetupInterrupted:
                self._context.must_exit = True
                outcome = replace(outcome, exit_code=outcome.exit_code or 1, term=outcome.term or monitor.term)
                return _with_note(outcome, "The job was ended while the files of -f were being copied.")
        return outcome

    def _monitor_after_job(self, run_limit: int | None = EXEC_TIME_LIMIT) -> JobMonitor:
        """Create a monitor for the steps after the job's command, to which the job's own limits do not apply."""
        context, spec = self._context, self._job.spec
        request = replace(spec.request, run_limit=run_limit)
        program = replace(
            spec.program, warning=None, cpu_limit=None, swap_limit=None, process_limit=None, thread_limit=None
        )
        job = replace(self._job, spec=replace(spec, request=request, program=program))
        monitor = JobMonitor(self._attempt, job, context.settings, context.connection, self._tree)
        monitor.follows_client = False
        return monitor

    def _post_exec(self, command: bytes, outcome: Outcome) -> Outcome:
        """Run the post-execution command, however the job ended. It cannot change the job's exit code."""
        monitor = self._monitor_after_job()
        monitor.on_start_task = self._connect_task
        self._variables |= self._post_exec_variables(outcome)
        try:
            self._spawner.start_pre_or_post_exec(command)
        except CannotStart as failure:
            return _with_note(outcome, str(failure))
        code, _ = exit_code_and_signal(monitor.wait_for_command())
        monitor.end_remaining_processes()
        return _with_note(outcome, f"The post-execution command exited with code {code}.") if code else outcome

    def _connect_task(self, order: StartTask) -> None:
        self._tasks = self._tasks or TaskServer(self._context, self._job, lambda: None, lambda: self._spawner.container)
        self._tasks.connect_task(order)

    def _explain_exit(self, code: int) -> str:
        """Explain an exit code that comes from the file size limit or from the shell. Empty for any other."""
        if code == 128 + SIGXFSZ and self._program.file_limit is not None:
            return f"A file reached the job's file size limit of {self._program.file_limit // 1024:,} KB."
        if code not in (1, 2, 126, 127):
            return ""
        with self._account.impersonate():
            return explain_shell_exit(code, self._streams.last_error_line())

    def _run_details(self) -> report.RunDetails:
        return report.RunDetails(
            name=job_name(self._job),
            script=self._context.script,
            cluster=self._context.settings.cluster,
            home=self._variables.get(b"HOME", b""),
            directory=self._streams.directory,
            stderr=self._streams.paths.get(2),
            usage=self._tree.total_usage(),
            run_time=self._monitor.run_time,
            peak_processes=self._tree.peak_count,
            peak_threads=self._tree.peak_threads,
        )

    def _finish(self, outcome: Outcome) -> Outcome:
        """Drain interactive output, write the job report, and restore the shepherd's own state."""
        streams = self._streams
        self._monitor.on_start_task = None
        if self._tasks:
            self._tasks.close()
        for note in streams.notes:
            outcome = _with_note(outcome, note)
        if relay := self._relay:  # first, since it may be copying output to the files
            relay.close_job_side()
            self._monitor.wait_for(relay.delivered, relay.is_cut_off)
            relay.close()
        if outcome.exit_code is not None and (outcome.exit_code or outcome.term) and streams.fds:
            with suppress(CannotStart), self._account.impersonate():
                outcome = replace(outcome, stderr=streams.error_tail())
        if self._wants_report() and not retries_pre_exec(self._job, outcome):  # tools read a report as the job's end
            try:
                with self._account.impersonate():  # within the owner's quota
                    streams.write(report.job_report(self._job, outcome, self._run_details()))
            except CannotStart as failure:
                outcome = _with_note(outcome, str(failure))
        if self._output_copies:
            outcome = self._copy_back(self._output_copies, outcome)
        streams.close()
        os.umask(0o077)
        os.chdir("/")  # else the job's file system could not be unmounted
        return outcome


def _with_note(outcome: Outcome, sentence: str) -> Outcome:
    return replace(outcome, detail=f"{outcome.detail} {sentence}".lstrip())
