"""Runs the pre- and post-execution commands of a job's queue and profile, and starts their job control commands."""

import os
import time
from functools import partial

from xce.model.hooks import Hook
from xce.model.job import Outcome, Term
from xce.util.text import duration, to_bytes
from xce.worker.job_setup.shell import SHELL
from xce.worker.os.accounts import Account
from xce.worker.os.spawn import FileAction, spawn
from xce.worker.shepherd.job_controls import JobControls, Variables
from xce.worker.shepherd.monitor import JobMonitor, exit_code_and_signal
from xce.worker.shepherd.process_tree import ProcessTree

_MINIMAL_PATH = {b"PATH": b"/bin:/usr/bin:/sbin:/usr/sbin", b"PWD": b"/tmp"}
_SHELL_ERRORS = {126: ": a command could not be executed", 127: ": a command was not found"}


class SiteHooks:
    """Runs a site's commands as LSF does: as the job's user, under /bin/sh, with its variables and null streams."""

    def __init__(self, hooks: tuple[Hook, ...], tree: ProcessTree, account: Account, variables: Variables) -> None:
        self._hooks, self._tree, self._account, self._variables = hooks, tree, account, variables
        self.notes: dict[str, None] = {}  # a sentence on each failure that the job's outcome does not tell

    def controls(self) -> JobControls | None:
        hooks = [hook for hook in self._hooks if hook.name.endswith("_control")]
        return JobControls(hooks, self._tree, self._spawn, self._note) if hooks else None

    def pre_exec(self, monitor: JobMonitor) -> Outcome | None:
        """Run the pre-execution commands, and return the job's outcome if one fails."""
        for hook in self._hooks:
            if hook.name == "pre_exec" and not monitor.term:
                result = self._run(hook, monitor, {})
                if result != 0 or monitor.term:
                    monitor.end_remaining_processes()
                    code, number = exit_code_and_signal(result) if isinstance(result, int) else (1, None)
                    detail = monitor.detail if monitor.term else _describe(hook, result)
                    return Outcome(time.time(), code, number, monitor.term or Term.PRE_EXEC_FAIL, detail)
        return None

    def post_exec(self, monitor: JobMonitor, variables: Variables) -> None:
        """Run the post-execution commands. One that fails does not keep the next from running."""
        for hook in self._hooks:
            if hook.name == "post_exec" and not monitor.term:
                if (result := self._run(hook, monitor, variables)) != 0:
                    self._note(hook, result)
                monitor.end_remaining_processes()

    def _run(self, hook: Hook, monitor: JobMonitor, variables: Variables) -> int | OSError | None:
        """Return the wait status, or why the command could not start, or None if it passed its time limit."""
        try:
            monitor.retry_fork(lambda: self._tree.spawn(partial(self._spawn, hook, variables | _MINIMAL_PATH, b"/tmp")))
        except OSError as error:
            return error
        status = monitor.wait_for_command(hook.time_limit)
        return None if monitor.command_was_late else status

    def _spawn(self, hook: Hook, variables: Variables, directory: bytes | None = None) -> int:
        with open(os.devnull, "r+b", buffering=0) as null:
            actions: list[FileAction] = [(os.POSIX_SPAWN_DUP2, null.fileno(), stream) for stream in range(3)]
            argv = [SHELL, b"-c", to_bytes(hook.command)]
            return spawn(self._account, SHELL, argv, self._variables | variables, actions, directory)

    def _note(self, hook: Hook, result: int | OSError | None) -> None:
        self.notes[_describe(hook, result)] = None


def _describe(hook: Hook, result: int | OSError | None) -> str:
    if result is None:
        return f"The {hook} was ended at its time limit of {duration(hook.time_limit, exact=True)}."
    if isinstance(result, OSError):
        return f"The {hook} could not be started: {result.strerror}."
    code, _ = exit_code_and_signal(result)
    return f"The {hook} exited with code {code}{_SHELL_ERRORS.get(code, '')}."
