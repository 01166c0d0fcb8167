"""blaunch: runs a command on the hosts of the current job. This module parses its arguments."""

import os
import shlex
import shutil
from typing import NamedTuple

from xce.client import caller_environment, current_directory
from xce.client.tasks import TaskClient
from xce.client.wire import ClientError
from xce.protocol.resumable import START
from xce.util.encoding import decode
from xce.util.version import __version__

MAX_TASKS = 100_000

# For -h and the man page. The daemon has no such command, so its tables do not describe it.
OPERANDS = "[HOST] COMMAND [ARGUMENTS]"
SUMMARY = "Run a command on this job's hosts: on HOST, on those listed, or else once for each of the job's slots."
OPTIONS = (
    ("-z", "'HOST ...'", "a task for each name"),
    ("-u", "FILE", "a task for each name in the file"),
    ("-n", "", "give the tasks no input"),
    ("-no-shell", "", "pass the arguments as they are, where a shell would read them as rsh's does"),
    ("-h", "", "print this help"),
    ("-V", "", "print the version"),
)


class Arguments(NamedTuple):
    """blaunch's parsed arguments."""

    hosts: list[str]
    command: str
    has_input: bool


def run(argv: list[str]) -> int:
    if print_help_or_version(argv, f"blaunch [options] {OPERANDS}\n{SUMMARY}", OPTIONS):
        return 0
    if not os.environ.get("LSB_JOBID"):
        raise ClientError("It works only inside a job, and LSB_JOBID is not set")
    hosts, command, has_input = parse_args(argv)
    job = f"{os.environ['LSB_JOBID']} {os.environ.get('LSB_JOBINDEX') or 0}"
    common = (current_directory(), os.fsencode(command), caller_environment())
    starts = [(host, (START, b"\0".join([b"%d" % number, *common]))) for number, host in enumerate(hosts, 1)]
    return TaskClient(job, starts, has_input).run()


def print_help_or_version(argv: list[str], usage: str, options: tuple[tuple[str, str, str], ...]) -> bool:
    """Handle -h and -V, and return whether one was given."""
    if argv[:1] == ["-V"]:
        os.write(2, f"XCE {__version__}\n".encode())
    elif argv[:1] in (["-h"], ["--help"]):
        rows = "".join(f"  {f'{name} {value}':<13}  {text}\n" for name, value, text in options)
        os.write(2, f"Usage: {usage}\n\nOptions:\n{rows}".encode())
    else:
        return False
    return True


def parse_args(argv: list[str]) -> Arguments:
    rest, flags = list(argv), set()
    hosts: list[str] | None = None
    while rest:
        if rest[0] in ("-n", "-no-shell"):
            flags.add(rest.pop(0))
        elif rest[0] in ("-z", "-u"):
            if hosts is not None or len(rest) < 2:
                raise ClientError("Give one of HOST, -z 'HOST ...' and -u FILE; see blaunch -h")
            hosts, rest = rest[1].split() if rest[0] == "-z" else _names_in(rest[1]), rest[2:]
        elif rest[0].startswith("-"):
            raise ClientError(f"{rest[0][:40]}: No such option; see blaunch -h")
        elif hosts is None and _is_host(rest):
            hosts = [rest.pop(0)]
        else:
            break
    if not rest:
        raise ClientError("A command must be given; see blaunch -h")
    hosts = _slots() if hosts is None else hosts
    if not 0 < len(hosts) <= MAX_TASKS:
        raise ClientError(f"From 1 to {MAX_TASKS:,} hosts must be named, not {len(hosts):,}")
    return Arguments(hosts, shlex.join(rest) if "-no-shell" in flags else " ".join(rest), "-n" not in flags)


def _is_host(argv: list[str]) -> bool:
    """Whether the first operand is a host. So is any word that is no program, so that the error names it."""
    first = argv[0]
    could_be = first.replace("-", "").replace(".", "").replace("_", "").isalnum()
    return could_be and (first in _slots() or (len(argv) > 1 and not shutil.which(first)))


def _slots() -> list[str]:
    path = os.environ.get("LSB_DJOB_HOSTFILE")
    return _names_in(path) if path else []


def _names_in(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            data = file.read(256 * MAX_TASKS)
    except OSError as error:
        raise ClientError(f"Cannot read {path}: {error.strerror}") from None
    return [name for line in decode(data).splitlines() for name in line.partition("#")[0].split()]
