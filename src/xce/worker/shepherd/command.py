"""Builds the argv of a job's commands, and spawns them as the job's user."""

import errno
import os
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from xce.model.job import Job
from xce.util.text import to_bytes
from xce.worker.job_setup.environment import (
    MAX_VARIABLE,
    PID_VARIABLES,
    pinning,
)
from xce.worker.job_setup.failures import CannotStart, cannot
from xce.worker.job_setup.redirections import open_redirections
from xce.worker.job_setup.rlimits import limits_of
from xce.worker.job_setup.shell import (
    WAIT_FOR_BACKGROUND,
    Redirection,
    command_argv,
    direct_command,
    find_program,
    interpreter_argv,
    login_argv,
    sources_local_file,
    unchanged_script_path,
)
from xce.worker.job_setup.streams import Streams
from xce.worker.os.accounts import Account
from xce.worker.os.spawn import FileAction, pinned, spawn
from xce.worker.shepherd.container import ENTRY_POINT_COMMAND, JobContainer
from xce.worker.shepherd.context import ShepherdContext
from xce.worker.shepherd.monitor import JobMonitor
from xce.worker.shepherd.relay import Relay

USER_COMMAND = b"%USRCMD"


class CommandSpawner:
    """Starts a job's command, its pre- and post-execution commands, or a chunk's items, as children of the shepherd.

    `variables` is the job's environment, which the caller may go on changing. `relay` is set for an interactive job.
    While `container` is set, commands run in it.
    """

    container: JobContainer | None = None

    def __init__(
        self,
        context: ShepherdContext,
        job: Job,
        monitor: JobMonitor,
        account: Account,
        variables: dict[bytes, bytes],
        streams: Streams,
        relay: Relay | None,
    ) -> None:
        """Call it as the job's user, in the job's directory: it looks there for the script and the program."""
        assert job.run is not None
        self._context = context
        self._program = program = job.spec.program
        self._allocation = job.run.allocation
        self._monitor = monitor
        self._account = account
        self._variables = variables
        self._streams = streams
        self._relay = relay
        self.job_starter = next((to_bytes(hook.command) for hook in job.run.hooks if hook.name == "job_starter"), None)
        self._limits = limits_of(job)
        script = context.script or program.command
        # Setting LS_JOBPID needs a fork if other processes start at the same moment, as in an array of short jobs.
        # For another user's job the shepherd forks anyway.
        wants_pid = not job.chunk and (job.indices is None or b"_JOBPID" in script)
        self._pid_variables = PID_VARIABLES if wants_pid or account.is_other else ()
        self._script_in_place = unchanged_script_path(program, context.script or b"")
        self._direct = None if job.chunk or program.container else self._find_direct_command()
        self.is_direct = self._direct is not None  # the job's command needs no shell
        texts = (b"" if self._direct or script.startswith(b"#!") else script, program.pre_exec, program.post_exec)
        self._sh_mode = not any(map(sources_local_file, filter(None, texts)))

    def job_argv(self) -> list[bytes]:
        """The argv that runs the job's command or script. A script, or a very long command, is written to a file."""
        context, program = self._context, self._program
        script, wait = context.script, program.wait_for_background
        in_place = self._script_in_place
        if container := self.container:
            if container.entry_point:
                return self._shell_argv(container.entry_point + program.command.removeprefix(ENTRY_POINT_COMMAND))
            in_place = in_place if in_place and container.has_file(in_place) else None
        if script is None and len(program.command) <= MAX_VARIABLE:
            return self._shell_argv(program.command, wait=wait)
        content = program.command + WAIT_FOR_BACKGROUND * wait if script is None else script
        path = context.write_private_file(context.files.script, content, self._account)
        self._variables[b"LSB_JOBFILENAME"] = path
        interpreter = interpreter_argv(script or b"", self._job_shell, sh_mode=self._sh_mode)
        argv = [*interpreter, in_place or path]
        if program.argument_text is None:
            return [*argv, *program.arguments]
        text = os.fsencode(shlex.join(map(os.fsdecode, argv))) + b" " + program.argument_text
        return self._shell_argv(text, wait=wait)

    def run_job(self, argv: list[bytes] | None) -> int:
        """Run the job's command, and return its wait status.

        It starts without a shell if it needs none, and otherwise as `argv`, or else `job_argv`.
        """
        actions = self._file_actions(with_input=True)
        opened: list[int] = []  # the files of its redirections
        try:
            if self.job_starter:
                self._start(self.through_starter(argv or self.job_argv()), actions)
            elif self._direct and self._start_directly(*self._direct, actions, opened):
                while opened:
                    os.close(opened.pop())
            else:  # they stay open, or a FIFO's reader would see its end before the shell has opened it again
                self._start(argv or self.job_argv(), actions)
            return self._monitor.wait_for_command()
        finally:
            for fd in opened:
                os.close(fd)

    def _start_directly(
        self,
        path: bytes,
        argv: list[bytes],
        redirections: list[Redirection],
        actions: list[FileAction],
        opened: list[int],
    ) -> bool:
        """Start a program without a shell, and return whether that worked. Descriptors to close go in `opened`."""
        if redirections:
            with self._account.impersonate():
                more = self._monitor.run_interruptibly(partial(open_redirections, redirections, opened.append))
            if more is None:
                return False
            actions = [*actions, *more]
        self._variables[b"_"] = path
        try:
            self.spawn(path, argv, actions)
        except OSError:  # such as a script without #!, which the shell can run
            return False
        return True

    def through_starter(self, argv: list[bytes]) -> list[bytes]:
        """The argv that has the job starter run `argv`.

        As in LSF, the starter gets a command's own text. For a script or a sweep's item it gets one word instead: the
        path of a file that runs it. So it does where appended text would run partly outside the starter, as in `a; b`.
        """
        starter, command, wait = self.job_starter, self._program.command, self._program.wait_for_background
        assert starter
        shell_argv = self._shell_argv(command, wait=wait)
        if argv != shell_argv or not (USER_COMMAND in starter or argv[-1] == b"exec " + command):
            content = b"#!%s\nexec %s\n" % (shell_argv[0], os.fsencode(shlex.join(map(os.fsdecode, argv))))
            path = self._context.write_private_file(self._context.files.starter_command, content, self._account)
            command = os.fsencode(shlex.quote(os.fsdecode(path)))
        self._variables[b"LSB_JOB_STARTER"] = starter
        text = starter.replace(USER_COMMAND, command) if USER_COMMAND in starter else starter + b" " + command
        return self._shell_argv(text, wait=wait)

    def start_pre_or_post_exec(self, command: bytes, redirect: Sequence[FileAction] = ()) -> None:
        """Start a shell command that has the job's output files, but not its input."""
        self._start(self._shell_argv(command), [*self._file_actions(with_input=False), *redirect])

    def spawn(self, path: bytes, argv: list[bytes], actions: list[FileAction]) -> None:
        """Spawn a program with the job's environment, limits and CPU affinity. Raises OSError or ValueError."""
        if container := self.container:
            variables = container.environment(self._variables)
            start = partial(spawn, self._account, path, argv, variables, actions, variables[b"PWD"])
            start = partial(start, namespaces=container.namespaces)
        else:
            start = partial(spawn, self._account, path, argv, self._variables, actions)
        start = partial(start, limits=self._limits, pid_variables=self._pid_variables)
        threads, nodes = pinning(self._allocation, self._allocation.buckets[0].host)
        with pinned(threads, nodes) if threads or nodes else nullcontext():
            self._monitor.retry_fork(lambda: self._context.tree.spawn(start))

    def _start(self, argv: list[bytes], actions: list[FileAction]) -> None:
        """Spawn `argv`, through the login shell of -L if there is one. Raises CannotStart."""
        path = argv[0]
        if (shell := self._program.login_shell) is not None:
            path, argv = shell, login_argv(shell, argv)
        try:
            self.spawn(path, argv, actions)
        except (OSError, ValueError) as error:
            why = cannot("run", path, error)
            if self.container and self._program.container:
                if getattr(error, "filename", path) != path:
                    why = cannot("enter the directory", self._variables[b"PWD"], error)
                why += f" The job runs in the image {self._program.container.image}."
            raise CannotStart(why, exit_code=exec_failure_code(error)) from None

    def _find_direct_command(self) -> tuple[bytes, list[bytes], list[Redirection]] | None:
        """The program's path, argv and redirections, if the job's command needs no shell."""
        context, program = self._context, self._program
        if context.script is None and program.pre_exec is None and program.login_shell is None:
            direct = direct_command(program.command, self._variables, context.settings.job_shell)
            argv, redirections = direct or ([], [])
            if argv and (path := find_program(argv[0], self._variables[b"PATH"])):
                return path, argv, redirections
        return None

    @property
    def _job_shell(self) -> str | None:
        return self.container.job_shell if self.container else self._context.settings.job_shell

    def _shell_argv(self, command: bytes, *, wait: bool = False) -> list[bytes]:
        return command_argv(command, self._variables, self._job_shell, wait=wait, sh_mode=self._sh_mode)

    def _file_actions(self, *, with_input: bool) -> list[FileAction]:
        fds = self._streams.fds if self._relay is None else self._relay.fds | self._streams.fds
        if self._relay and self._program.echo_output:  # the relay copies these to the files
            fds |= {stream: self._relay.fds[stream] for stream in (1, 2)}
        actions: list[FileAction] = [(os.POSIX_SPAWN_DUP2, fds[1], 1), (os.POSIX_SPAWN_DUP2, fds.get(2, fds[1]), 2)]
        if with_input and 0 in fds:  # else it has the shepherd's, which is /dev/null
            actions.append((os.POSIX_SPAWN_DUP2, fds[0], 0))
        if self._relay and self._relay.terminal:  # a new session's first opened terminal becomes its controlling one
            actions += [(os.POSIX_SPAWN_OPEN, 3, self._relay.terminal, os.O_RDWR, 0), (os.POSIX_SPAWN_CLOSE, 3)]
        return actions


def exec_failure_code(error: Exception) -> int:
    """The exit code that a shell gives for a program that is missing, or that cannot be executed."""
    return 127 if getattr(error, "errno", None) == errno.ENOENT else 126
