"""Reads the simulator shell's input from a terminal, with history and completion, or from a script."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from xce.commands import registry
from xce.commands.lsf.output import text
from xce.commands.parsing import supported
from xce.model.changes import Changes
from xce.model.job import STARTED, WAITING, State
from xce.model.orders import AttemptId
from xce.model.selection import Selection
from xce.sim.shell.commands import ACTIONS
from xce.sim.shell.shell import Shell
from xce.util.text import to_bytes

_MAX_EVENTS_SHOWN = 12  # starts and ends that are listed after one command
_JOBS_OFFERED = 200


def run_script(shell: Shell) -> None:
    """Run commands from stdin without a prompt. An error goes to stderr, and the script continues."""
    for line in io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="surrogateescape"):
        _execute(shell, line)
        if shell.is_over:
            return


def run_terminal(shell: Shell) -> None:
    config = shell.cluster.controller.config
    slots = sum(host.slots for host in config.hosts.values())
    print(f"A virtual cluster: {len(config.hosts):,} hosts, {slots:,} slots. 'help' lists the commands.")
    prompt: PromptSession[str] = PromptSession(
        history=_history(), completer=ShellCompleter(shell), complete_while_typing=False
    )
    events = _JobEvents(shell)
    while not shell.is_over:
        try:
            line = prompt.prompt(f"{shell.user} {text.long_time(shell.cluster.now)}> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        for part in line.splitlines():  # of a paste
            _execute(shell, part)
            events.print()


def _execute(shell: Shell, line: str) -> None:
    reply = shell.execute(line)
    for stream, written in ((sys.stdout, reply.out), (sys.stderr, reply.err)):
        if written:
            stream.buffer.write(to_bytes(written))
            stream.buffer.flush()


def _history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "xce", "sim-shell-history")
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        return FileHistory(path)
    return InMemoryHistory()


class _JobEvents:
    """Collects the job starts and ends since the last command, to print after it."""

    def __init__(self, shell: Shell) -> None:
        self._cluster = shell.cluster
        self._cluster.on_commit = self._note
        self._started = set(map(AttemptId.of, self._cluster.controller.started_jobs()))
        self._lines: list[str] = []

    def _note(self, changes: Changes) -> None:
        for job in changes.jobs:
            if job.state is State.RUN and not job.chunk and AttemptId.of(job) not in self._started:
                self._started.add(AttemptId.of(job))
                what = f"starts on {text.tail(':'.join(text.exec_hosts(job)), 60)}"
            elif job.outcome:
                what = f"ends: {job.state} {job.outcome.term or ''}".rstrip()
            else:
                continue
            self._lines.append(f"{text.long_time(self._cluster.now)}  Job <{job.label}> {what}")

    def print(self) -> None:
        more = (
            [f"and {len(self._lines) - _MAX_EVENTS_SHOWN:,} more starts and ends"]
            if len(self._lines) > _MAX_EVENTS_SHOWN
            else []
        )
        for line in self._lines[:_MAX_EVENTS_SHOWN] + more:
            print(line, flush=True)
        self._lines.clear()


class ShellCompleter(Completer):
    """Tab completion of commands, options, queues, hosts and job ids."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        *before, word = document.text_before_cursor.lstrip().split(" ")
        for candidate in self._candidates([each for each in before if each], word):
            if candidate.startswith(word):
                yield Completion(candidate, -len(word))

    def _candidates(self, before: list[str], word: str) -> list[str]:
        controller = self._shell.cluster.controller
        config = controller.config
        match before:
            case []:
                return self._shell.names()
            case ["user"]:
                return sorted(controller.users())
            case ["user", _, *rest]:
                return self._candidates(rest, word)
            case [name, *_] if word.startswith("-") and name in registry.COMMANDS:
                return supported(registry.COMMANDS[name].table)
            case ["config"] | [*_, "<"]:
                folder, slash, _ = word.rpartition("/")
                return sorted(f"{folder}{slash}{path.name}" for path in Path(folder + slash).glob("*"))
            case [*_, "-q"] | ["bqueues", *_] | ["bswitch"]:
                return list(config.queues)
            case [*_, "-m"] | ["host"] | ["bhosts" | "lshosts" | "lsload", *_]:
                return list(config.hosts)
            case ["host", _]:
                return list(ACTIONS)
            case ["bsub" | "advance", *_]:
                return []
        jobs = controller.select(Selection(states=STARTED if before[0] == "finish" else WAITING | STARTED))
        return list(dict.fromkeys(str(job.id) for job, _ in zip(jobs, range(_JOBS_OFFERED), strict=False)))
