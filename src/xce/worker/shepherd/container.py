"""Starts and stops a job's container on one host.

The runtime runs only a shell that waits for its input to end. The job's processes are the shepherd's own children,
and enter that shell's namespaces. So their signals, exit codes, terminals and limits need no help from the runtime.
"""

import json
import os
import re
import resource
import shlex
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import Self

from xce.model.container import RUNTIME_FAILED, Container
from xce.model.errors import XceError
from xce.model.job import Job, Term
from xce.protocol.launcher import StartTask
from xce.util.text import duration
from xce.worker.job_setup import container as setup
from xce.worker.job_setup.container_commands import command_mounts, write_commands
from xce.worker.job_setup.failures import CannotStart, HostFault, cannot
from xce.worker.job_setup.rlimits import Limit
from xce.worker.job_setup.shell import SHELL, shell_argv
from xce.worker.os.accounts import Account
from xce.worker.os.linux import memory_file, read
from xce.worker.os.namespaces import Namespaces
from xce.worker.os.spawn import FileAction, spawn
from xce.worker.shepherd.context import ShepherdContext
from xce.worker.shepherd.monitor import JobMonitor, exit_code_and_signal

ENTRY_POINT_COMMAND = b"LSB_DOCKER_PLACE_HOLDER"
SCRIPT_TIMEOUT = 60  # seconds
MAX_OUTPUT = 2**16  # bytes from a script
STOP_TIMEOUT = 60  # seconds for the runtime to remove the container

# So that a flood cannot fill the memory before it is noticed:
_SCRIPT_LIMITS = {resource.RLIMIT_FSIZE: Limit(2**24, 2**24)}
# It prints its pid and the first of its arguments that is a program.
_HOLDER = b'for shell; do [ -x "$shell" ] && break; done; echo "xce-ready $$ $shell"; read line; exit 0'
_READY = re.compile(rb"(?m)^xce-ready (\d+) (.+)\n")


class Helper:
    """A process that is started for the container: the runtime, or a script. Its output goes to files in memory."""

    def __init__(self, files: ExitStack) -> None:
        self.pid = 0
        self.code: int | None = None
        self.fds = (memory_file(), memory_file())
        for fd in self.fds:
            files.callback(os.close, fd)

    def output(self) -> bytes:
        return os.pread(self.fds[0], MAX_OUTPUT + 1, 0)

    def has_flooded(self) -> bool:
        return any(os.fstat(fd).st_size > MAX_OUTPUT for fd in self.fds)

    def complaint(self) -> str:
        """Its last line of errors, or else its exit code."""
        tail = os.pread(self.fds[1], 1000, max(0, os.fstat(self.fds[1]).st_size - 1000))
        lines = re.sub(rb"\x1b\[[\d;]*m", b"", tail).decode(errors="replace").strip().splitlines()
        return " ".join(lines[-1].split()).rstrip(".") if lines else f"it exited with code {self.code}"


class JobContainer:
    """One job's container on this host. It runs for the length of a `with` block."""

    namespaces: Namespaces
    job_shell: str | None  # what replaces the cluster's `job_shell`, which the image may lack
    entry_point: bytes | None = None  # shell text, if the job's command asks for the image's own

    def __init__(
        self, context: ShepherdContext, job: Job, monitor: JobMonitor, account: Account, variables: dict[bytes, bytes]
    ) -> None:
        assert job.spec.program.container
        self._container: Container = job.spec.program.container
        self._context, self._job, self._monitor = context, job, monitor
        self._account, self._variables = account, variables
        self._files = ExitStack()
        is_first_host = job.run and context.settings.host in ("", job.run.allocation.buckets[0].host)
        # Hosts may share the user's storage, in which names must differ.
        self._name = job.container_name if is_first_host else f"{job.container_name}.{context.settings.host}"
        self._runtime: Helper | None = None
        self._is_running = False

    def __enter__(self) -> Self:
        """Start the container, which may first pull its image. Tasks wait meanwhile. Raises CannotStart."""
        monitor, waiting = self._monitor, list[StartTask]()
        connect_task, monitor.on_start_task = monitor.on_start_task, waiting.append
        try:
            self._start()
        except CannotStart:
            self.__exit__()
            raise
        finally:
            monitor.on_start_task = connect_task
            while connect_task and waiting:
                connect_task(waiting.pop(0))
        return self

    def __exit__(self, *_: object) -> None:
        """End the job's processes, have the runtime remove the container, and end whatever it leaves."""
        monitor, runtime = self._monitor, self._runtime
        if was_running := self._is_running:
            monitor.end_remaining_processes()
        self._is_running = False
        with self._context.tree.ending_helpers():
            self._files.close()
            if runtime and was_running:
                monitor.wait_unless_late(lambda: runtime.code is not None, STOP_TIMEOUT)
            monitor.end_remaining_processes()
            if runtime and runtime.code and self._container.is_podman:
                self._remove_by_name()
        self._context.files.helpers.unlink(missing_ok=True)

    def _remove_by_name(self) -> None:
        """Remove what Podman may have left in its storage, because it failed or was killed."""
        with self._files, suppress(CannotStart):
            argv = [self._path, b"rm", b"--force", b"--time=0", b"--ignore", self._name.encode()]
            helper = self._spawn(argv, [], lambda: None, {})
            self._monitor.wait_unless_late(lambda: helper.code is not None, STOP_TIMEOUT)
        self._monitor.end_remaining_processes()

    def _start(self) -> None:
        tree, container = self._context.tree, self._container
        try:
            container.with_users_image(self._job.spec.program.chosen_image)  # filled in already, unless it cannot be
        except XceError as error:
            raise _cannot_start(f"{error}.") from None
        with tree.starting_helpers():
            with self._account.impersonate():
                self._path = setup.find_runtime(container, self._variables)
                self._runtime_variables = setup.runtime_environment(self._path, self._variables)
            options = [word for option in container.options for word in self._option_words(option)]
            self._is_clean = setup.cleans_environment(container, options)
            self._enter(*self._start_runtime(options))
            if self._job.spec.program.command.startswith(ENTRY_POINT_COMMAND):
                self.entry_point = self._find_entry_point()
        self._is_running = True
        assert self._runtime
        with suppress(OSError):  # it only helps the launcher to clean up, should this shepherd be killed
            self._context.files.helpers.write_text(" ".join(map(str, [self._runtime.pid, *tree.helpers])))

    def environment(self, variables: Mapping[bytes, bytes], *, from_inside: bool = False) -> dict[bytes, bytes]:
        """A process's variables in the container. Those that come `from_inside` it have the image's already."""
        if not from_inside:
            variables = setup.merged_environment(variables, self._image_variables, clean=self._is_clean)
        return {**variables, b"LSF_BINDIR": setup.COMMANDS_FOLDER}

    def has_file(self, path: bytes) -> bool:
        """Whether a file of the host is in a folder that the container shares. `path` starts from the job's."""
        with self._account.impersonate():
            path = os.path.join(self._variables[b"PWD"], path)
            return all(setup.is_below(form(path), self._folders) for form in (os.path.abspath, os.path.realpath))

    def _option_words(self, option: str) -> list[bytes]:
        if not option.startswith("@"):
            return [setup.expand(option, self._variables)]
        try:
            output = self._run([os.fsencode(option[1:])], f"The container's options script {option[1:]}")
            return list(map(os.fsencode, shlex.split(os.fsdecode(output))))
        except ValueError as error:
            raise _cannot_start(f"The container's options script {option[1:]} printed no options: {error}.") from None

    def _start_runtime(self, options: list[bytes]) -> tuple[int, bytes]:
        """Run the runtime until the container is up. Return the pid of the shell in it, and the job's shell."""
        container, variables, uid = self._container, self._variables, self._account.uid
        gpus = variables.get(b"CUDA_VISIBLE_DEVICES_ORIG", b"")
        argv = setup.runtime_argv(container, self._name, options, self._mounts(), gpus, uid)
        shells = [shell_argv(self._context.settings.job_shell)[0], b"/bin/bash", b"/usr/bin/bash", SHELL]
        reader, writer = os.pipe()
        self._files.callback(os.close, writer)  # also closed if the shepherd dies, which ends the container
        try:
            argv = [self._path, *argv, SHELL, b"-c", _HOLDER, b"sh", *shells]
            self._runtime = runtime = self._spawn(argv, [(os.POSIX_SPAWN_DUP2, reader, 0)], self._on_runtime_exit, {})
        finally:
            os.close(reader)
        self._wait(lambda: runtime.code is not None or bool(_READY.search(runtime.output())))
        if not (ready := _READY.search(runtime.output())):
            raise self._failure(runtime.complaint())
        return int(ready[1]), ready[2]

    def _mounts(self) -> list[setup.Mount]:
        context, variables = self._context, self._variables
        try:
            write_commands(context.files.commands, context.settings.commands)
        except OSError as error:
            raise HostFault(cannot("write", os.fsencode(context.files.commands), error)) from None
        names = [b"PWD", b"LS_SUBCWD", b"LSB_OUTDIR", b"LSF_ENVDIR", b"TMPDIR", *[b"HOME"] * self._container.is_podman]
        own = map(os.fsencode, (context.files.folder, context.settings.daemon_socket.parent))
        with self._account.impersonate():
            self._folders = setup.shared_folders([*own, *(variables.get(name, b"") for name in names)])
            return [*(setup.Mount(folder, folder) for folder in self._folders), *command_mounts(context.files.commands)]

    def _enter(self, pid: int, shell: bytes) -> None:
        """Open the container's namespaces, and read the variables that the image and the options set."""
        if not self._context.tree.is_descendant(pid):
            raise self._failure("its options must leave it the host's process ids")
        try:
            with self._account.impersonate():
                self.namespaces = Namespaces(pid)
                self._files.callback(self.namespaces.close)
                entries = (entry.partition(b"=") for entry in read(f"/proc/{pid}/environ").split(b"\0"))
        except OSError as error:
            raise self._failure(f"the container cannot be entered ({error.strerror})") from None
        self._image_variables = {name: value for name, sign, value in entries if name and sign}
        if self._container.is_podman:  # it has the job's home directory, and names another
            self._image_variables.pop(b"HOME", None)
        usual = self._context.settings.job_shell
        self.job_shell = usual if shell == shell_argv(usual)[0] else os.fsdecode(shell)

    def _find_entry_point(self) -> bytes:
        if not self._container.is_podman:
            return b"/.singularity.d/runscript"
        image = os.fsencode(self._container.image)
        argv = [self._path, b"image", b"inspect", b"--format={{json .Config}}", b"--", image]
        config = json.loads(self._run(argv, "podman image inspect"))
        has_arguments = self._job.spec.program.command.strip() != ENTRY_POINT_COMMAND
        if not (words := (config.get("Entrypoint") or []) + ([] if has_arguments else config.get("Cmd") or [])):
            raise self._failure("it has no entry point")
        return os.fsencode(shlex.join(words))

    def _run(self, argv: list[bytes], title: str) -> bytes:
        """Run a short program on the host, and return its output."""
        helper, deadline = self._spawn(argv, [], lambda: None, _SCRIPT_LIMITS), monotonic() + SCRIPT_TIMEOUT
        self._wait(lambda: helper.code is not None or helper.has_flooded() or monotonic() > deadline)
        if helper.has_flooded():
            raise _cannot_start(f"{title} printed more than {MAX_OUTPUT // 1024} KB.")
        if helper.code is None:
            raise _cannot_start(f"{title} did not end within {duration(SCRIPT_TIMEOUT, exact=True)}.")
        if helper.code:
            raise _cannot_start(f"{title} failed: {helper.complaint()}.")
        return helper.output()

    def _spawn(
        self, argv: list[bytes], actions: list[FileAction], on_exit: Callable[[], None], limits: dict[int, Limit]
    ) -> Helper:
        helper = Helper(self._files)

        def on_end(status: int) -> None:
            helper.code = exit_code_and_signal(status)[0]
            on_exit()

        actions = [*actions, *((os.POSIX_SPAWN_DUP2, fd, stream) for stream, fd in enumerate(helper.fds, 1))]
        with self._account.impersonate():  # a relative image is in the job's directory, which another host may lack
            directory = self._variables[b"PWD"] if os.path.isdir(self._variables[b"PWD"]) else b"/"
        start = partial(spawn, self._account, argv[0], argv, self._runtime_variables, actions, directory, limits=limits)
        try:
            helper.pid = self._context.tree.spawn_task(start, on_end)
        except (OSError, ValueError) as error:
            raise _cannot_start(cannot("run", argv[0], error)) from None
        return helper

    def _wait(self, condition: Callable[[], bool]) -> None:
        monitor = self._monitor
        monitor.wait_for(lambda: bool(monitor.term) or condition())
        if monitor.term:
            raise CannotStart(f"{monitor.detail} Its container was still starting.".lstrip(), monitor.term)

    def _on_runtime_exit(self) -> None:
        # At the job's memory limit the kernel may kill the runtime, and the monitor then ends the job for that limit.
        if self._is_running and not self._context.tree.killed_for_memory():
            self._monitor.end(Term.OWNER, "The job's container was stopped from outside.")

    def _failure(self, cause: str) -> CannotStart:
        container = self._container
        message = f"{os.path.basename(container.runtime)} cannot start the image {container.image}: {cause}."
        return _cannot_start(message)


def _cannot_start(message: str) -> CannotStart:
    return CannotStart(message, exit_code=RUNTIME_FAILED)
