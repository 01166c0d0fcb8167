"""Suspends, resumes and ends a job with its site's signals or commands: LSF's JOB_CONTROLS."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from signal import SIGCONT, SIGSTOP
from time import monotonic

from xce.model.hooks import Hook, signal_named
from xce.worker.shepherd.process_tree import ProcessTree

Variables = dict[bytes, bytes]


class JobControls:
    """Runs one control at a time. If a command fails or passes its time limit, the default signal takes its place.

    `start` spawns a hook with more variables, and returns its pid. `failed` gets the hook with its wait status, or with
    the error that kept it from starting, or with None if it was too slow.
    """

    def __init__(
        self,
        hooks: Iterable[Hook],
        tree: ProcessTree,
        start: Callable[[Hook, Variables], int],
        failed: Callable[[Hook, int | OSError | None], None],
    ) -> None:
        self._hooks = {hook.name: hook for hook in hooks}
        self._tree, self._start, self._failed = tree, start, failed
        self.deadline = math.inf  # of the running command
        self._running: tuple[Hook, Callable[[bool], None]] | None = None  # with what to tell whether it succeeded
        self._wants_suspension = self._is_suspended = self._is_ending = False
        self._owes_cont = False  # SIGSTOP stood in for a command, so the resume control may not undo it
        self._reasons = 0

    @property
    def has_terminate_control(self) -> bool:
        return "terminate_control" in self._hooks

    @property
    def terminate_signal(self) -> int | None:
        hook = self._hooks.get("terminate_control")
        return signal_named(hook.command) if hook else None

    def suspend(self, reasons: int) -> None:
        self._wants_suspension, self._reasons = True, reasons
        self._catch_up()

    def resume(self) -> None:
        self._wants_suspension = False
        self._catch_up()

    def stop(self) -> None:
        """Kill a running suspend or resume command, and start no other: the job is being ended."""
        self._is_ending = True
        was_running = self._abandon()
        if was_running or self._is_suspended:  # a stopped process cannot catch a signal
            self._tree.signal(SIGCONT)

    def run_terminate_command(self, then: Callable[[bool], None]) -> None:
        """Start the terminate command, and call `then` with whether it succeeded."""
        self._run(self._hooks["terminate_control"], {}, then)

    def end_late_command(self) -> None:
        """Call this when the `deadline` has passed."""
        if running := self._abandon():
            self._failed(running[0], None)
            running[1](False)

    def _abandon(self) -> tuple[Hook, Callable[[bool], None]] | None:
        running, self._running, self.deadline = self._running, None, math.inf
        self._tree.kill_control()
        return running

    def _catch_up(self) -> None:
        """Apply the latest order, unless the command for an earlier one is still running."""
        if self._tree.empty:  # between a chunk's items
            self._is_suspended = False
        elif not (self._running or self._is_ending) and self._wants_suspension != self._is_suspended:
            self._is_suspended = self._wants_suspension
            if self._is_suspended:
                reasons = {b"LSB_SUSP_REASONS": b"%d" % self._reasons, b"LSB_SUSP_SUBREASONS": b"0"}
                self._apply("suspend_control", SIGSTOP, reasons)
            else:
                if self._owes_cont:
                    self._tree.signal(SIGCONT)
                self._apply("resume_control", SIGCONT, {})

    def _apply(self, name: str, default: int, variables: Variables) -> None:
        self._owes_cont = False
        hook = self._hooks.get(name)
        if hook is None or signal_named(hook.command):
            self._tree.signal((hook and signal_named(hook.command)) or default)
        else:
            self._run(hook, variables, partial(self._after_command, default))

    def _after_command(self, default: int, succeeded: bool) -> None:
        if not succeeded:
            self._tree.signal(default)
            self._owes_cont = default == SIGSTOP
        self._catch_up()

    def _run(self, hook: Hook, variables: Variables, then: Callable[[bool], None]) -> None:
        members = [process for process in self._tree.members() if not process.dead]
        variables = variables | {
            b"LSB_JOBPIDS": b" ".join(b"%d" % process.pid for process in members),
            b"LSB_JOBPGIDS": b" ".join(dict.fromkeys(b"%d" % process.group for process in members)),
            **dict.fromkeys((b"LS_JOBPID", b"LSB_JOBPID"), b"%d" % self._tree.pid),
        }
        running = (hook, then)
        try:
            self._tree.spawn_control(partial(self._start, hook, variables), partial(self._on_exit, running))
        except OSError as error:
            self._failed(hook, error)
            then(False)
        else:
            self._running, self.deadline = running, monotonic() + hook.time_limit

    def _on_exit(self, running: tuple[Hook, Callable[[bool], None]], status: int) -> None:
        if running is self._running:  # else it was abandoned
            self._running, self.deadline = None, math.inf
            if status:
                self._failed(running[0], status)
            running[1](not status)
