"""battach: starts a shell inside a running job, as a task like those of blaunch."""

import os
import re
import signal
from contextlib import nullcontext

from xce.client.blaunch import print_help_or_version
from xce.client.streams import raw_terminal, window_size
from xce.client.tasks import FATAL, Task, TaskClient
from xce.client.wire import ClientError
from xce.protocol import resumable

DEFAULT_SHELL = "/bin/sh"
START_TIMEOUT = 30  # seconds

_JOB = re.compile(r"([1-9][0-9]{0,17})(?:\[([0-9]{1,18})\])?")

# For -h and the man page. The daemon has no such command, so its tables do not describe it.
OPERANDS = "ID | ID[INDEX]"
SUMMARY = "Start a shell inside a running job of yours, with the job's directory, environment and limits."
OPTIONS = (
    ("-m", "HOST", "on this one of the job's hosts; the first by default"),
    ("-L", "/SHELL", "the shell; LSB_BATTACH_DEFAULT_SHELL or /bin/sh by default"),
    ("-h", "", "print this help"),
    ("-V", "", "print the version"),
)


class AttachClient(TaskClient):
    """Runs battach's one task. It also forwards the window size, and times out if the job does not answer."""

    def __init__(self, job: str, host: str, shell: str, *, has_terminal: bool) -> None:
        size = window_size() if has_terminal else b""
        first = b"\0".join([os.fsencode(shell), size, os.environb.get(b"TERM", b"")])
        super().__init__(job, [(host, (resumable.ATTACH, first))], has_input=True)
        for number in (signal.SIGWINCH, signal.SIGALRM):
            signal.signal(number, lambda *_: None)
        signal.alarm(START_TIMEOUT)

    def _signal(self, number: int) -> None:
        task = self._tasks[0]
        if number == signal.SIGWINCH:
            task.stream.put(resumable.WINDOW, window_size())
        elif number == signal.SIGALRM:
            if not task.stream.received:
                self._fail(
                    task, task.last_error or "The job does not answer. An XCE without battach may have started it"
                )
        else:  # an interactive shell ignores INT and TERM
            super()._signal(signal.SIGHUP if number in FATAL else number)

    def _fail(self, task: Task, why: str) -> None:
        raise ClientError(why)  # printed once the terminal is restored


def run(argv: list[str]) -> int:
    if print_help_or_version(argv, f"battach [options] {OPERANDS}\n{SUMMARY}", OPTIONS):
        return 0
    job, host, shell = _parse_args(argv)
    has_terminal = os.isatty(0)
    with raw_terminal() if has_terminal else nullcontext():
        return AttachClient(job, host, shell, has_terminal=has_terminal).run()


def _parse_args(argv: list[str]) -> tuple[str, str, str]:
    """Parse the arguments into the job as `ID INDEX`, the host (empty for the job's first) and the shell."""
    given = {"-m": "", "-L": os.environ.get("LSB_BATTACH_DEFAULT_SHELL") or DEFAULT_SHELL}
    operands, rest = [], iter(argv)
    for word in rest:
        if not word.startswith("-"):
            operands.append(word)
        elif word[:2] not in given:
            raise ClientError(f"{word[:40]}: No such option; see battach -h")
        elif value := word[2:] or next(rest, ""):
            given[word[:2]] = value
        else:
            raise ClientError(f"{word} needs a value; see battach -h")
    if len(operands) != 1:
        raise ClientError("Give one job ID, or one element of an array; see battach -h")
    job = _JOB.fullmatch(operands[0])
    if not job:
        raise ClientError(f"{operands[0][:40]}: Illegal job ID")
    if not os.path.isabs(given["-L"]):
        raise ClientError(f"{given['-L'][:100]}: The shell must be given by its absolute path")
    return f"{job[1]} {job[2] or 0}", given["-m"], given["-L"]
