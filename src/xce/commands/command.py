"""The definition of a command, its run-time context, and helpers for output."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from xce.commands.effects import Call, Effect, Out, Steps
from xce.commands.parsing import Option, ParsedOption
from xce.commands.unsupported import lsf_options
from xce.model.job import Job
from xce.model.spec import Request
from xce.protocol.cluster import Cluster

T = TypeVar("T")

FAILURE = 255
ROWS_IN_CHUNK = 400
RECORDS_IN_STEP = 2000  # jobs that a command reads between two pauses
PAUSE = Out("")  # prints nothing, and lets the daemon serve other clients

_ALWAYS = (Option("-h", "", "print this help"), Option("-V", "", "print the version"))


@dataclass(frozen=True)
class Command:
    """One command: its name, help, options and implementation."""

    name: str
    operands: str  # as the help shows them; empty if it takes none
    summary: str
    run: Callable[[CommandContext], Steps]
    options: tuple[Option, ...] = ()
    error_suffix: str = ""  # the sentence that ends each error message, such as "Job not modified."
    mixed: bool = True  # whether options may follow operands

    @cached_property
    def table(self) -> dict[str, Option]:
        """Its options by name, including those of LSF's command that XCE does not support."""
        own = {option.name: option for option in (*self.options, *_ALWAYS)}
        return own | {
            name: Option(name, "", "", is_supported=False) for name in lsf_options(self.name) if name not in own
        }


class CommandContext:
    """What a running command needs: the call, the cluster, and the parsed options and operands."""

    def __init__(self, call: Call, cluster: Cluster, options: list[ParsedOption], operands: list[str]) -> None:
        self.call = call
        self.cluster = cluster
        self.options = options
        self.operands = operands
        self.values = {option.name: option.value for option in options}
        self._is_admin = call.user in cluster.config.admins
        self._never: dict[Request, str | None] = {}

    def has(self, *names: str) -> bool:
        return any(name in self.values for name in names)

    def may_see(self, job: Job) -> bool:
        """Whether the caller may read the job's commands and output."""
        return self._is_admin or job.spec.request.user == self.call.user

    def never(self, job: Job) -> str | None:
        """Return why the job could not run even on an idle cluster, or None. Cached for each request."""
        request = job.spec.request
        if request not in self._never:
            self._never[request] = self.cluster.never(job)
        return self._never[request]


def stream(rows: Iterable[str], header: str = "", size: int = ROWS_IN_CHUNK) -> Generator[Effect, Any, int]:
    """Print rows in chunks, under a header if there are any, and return how many there were."""
    rest, count = iter(rows), 0
    while chunk := list(islice(rest, size)):
        yield Out(("" if count else header) + "".join(chunk))
        count += len(chunk)
    return count


def collect(items: Iterable[T]) -> Generator[Effect, Any, list[T]]:
    """Build a list in steps, with a pause after each full step."""
    rest, collected = iter(items), list[T]()
    while True:
        collected += (step := list(islice(rest, RECORDS_IN_STEP)))
        if len(step) < RECORDS_IN_STEP:
            return collected
        yield PAUSE


def error_message(message: str, error_suffix: str) -> str:
    """Append a command's closing sentence to an error. After a multi-line error it gets its own line."""
    message = message.rstrip()
    if not error_suffix or message.endswith(error_suffix):
        return message
    return message + ("\n" if "\n" in message else " " if message.endswith((".", "?")) else ". ") + error_suffix
