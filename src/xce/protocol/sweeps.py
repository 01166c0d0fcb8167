"""The arguments and replies of the requests about sweeps. Field names are sent as JSON keys, and are fixed."""

import os
import re
import shlex

from msgspec import Struct

from xce.model.errors import XceError
from xce.model.items import check_size
from xce.model.job import State
from xce.model.spec import JobSpec, Program, Request, digest
from xce.model.sweep import MAX_PROGRAMS, MAX_RETRIES, Failure, Piece, Sweep

MAX_COMMAND_BYTES = 100_000
_MAX_NUMBER = 2**62
_PLAIN = re.compile(r"[\w@%+=:,./{}-]+")


class SweepSubmission(Struct, frozen=True, omit_defaults=True):
    """A sweep as a client submits it."""

    words: tuple[bytes, ...]  # the command or, with `programs`, their arguments
    directory: bytes
    environment: bytes  # NAME=value entries joined by NUL
    umask: int = 0o022
    programs: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # the hosts that it may use; empty: all
    requirements: tuple[str, ...] = ()
    queue: str = ""
    project: str = ""
    name: str = ""
    dependency: str | None = None
    retries: int = 0
    timeout: int | None = None  # for each item, in seconds
    mem_limit: int | None = None  # for each item, in bytes
    at_once: int | None = None
    placeholder: bytes = b""
    halt_after: int = 0
    halts_now: bool = False
    pieces: tuple[Piece, ...] = ()
    chunks: tuple[bytes, ...] = ()  # the blocks of items that were not uploaded beforehand
    application: str = ""

    def spec(self, user: str, host: str, *, is_on_one_machine: bool = False) -> JobSpec:
        """Check the sweep, and return its job's spec."""
        self._check()
        request = Request(
            user,
            self.queue,
            self.project,
            requirements=self.requirements,
            hosts=self.hosts,
            run_limit=self.timeout,
            mem_limit=self.mem_limit,
            application=self.application,
        )
        words = ["|".join(self.programs)] * bool(self.programs) + [os.fsdecode(word) for word in self.words]
        shown = " ".join(word if _PLAIN.fullmatch(word) else shlex.quote(word) for word in words)
        program = Program(
            os.fsencode(shown), self.directory, digest(self.environment), None, self.words, self.umask & 0o777
        )
        return JobSpec(
            request,
            program,
            self.name,
            array_limit=self.at_once,
            from_host=host,
            dependency=self.dependency,
            rerunnable=True,
            sweep=Sweep(
                self.pieces,
                tuple(dict.fromkeys(self.programs)),
                self.retries,
                self.placeholder,
                self.halt_after,
                self.halts_now,
                is_on_one_machine,
            ),
        )

    def _check(self) -> None:
        check_size(self.pieces)
        numbers = [n for piece in self.pieces for n in (piece.count - 1, piece.step - 1, piece.start)]
        numbers += [n - 1 for n in (self.timeout, self.mem_limit, self.at_once) if n is not None]
        numbers.append(self.halt_after)
        if not all(0 <= n < _MAX_NUMBER for n in numbers) or not all(0 <= piece.width < 20 for piece in self.pieces):
            raise XceError("A count or a limit is out of range")
        if not 0 <= self.retries <= MAX_RETRIES or len(self.programs) > MAX_PROGRAMS:
            raise XceError(f"A sweep may have 0 to {MAX_RETRIES} retries, and up to {MAX_PROGRAMS} programs")
        if not (all(self.programs) if self.programs else self.words and self.words[0]):
            raise XceError("A sweep needs a command, or a program that hosts advertise")
        if len(text := b"".join((*self.words, self.placeholder))) > MAX_COMMAND_BYTES or b"\0" in text:
            raise XceError(f"A sweep's command may have {MAX_COMMAND_BYTES:,} bytes, and no NUL")
        if not os.path.isabs(self.directory):
            raise XceError("A sweep's directory must be absolute")


class SweepStatus(Struct):
    """The progress of a sweep."""

    job: int
    state: State
    items: int
    done: int
    failed: int
    unreported: int = 0  # items that have run in chunks that have not been reported yet
    leases: int = 0  # running chunks
    hosts: int = 0
    seconds: float = 0  # since its first chunk started
    why: str = ""  # why it is pending, or was ended
    picks: list[str] = []  # why each host is rejected, if none is eligible
    exit_code: int | None = None  # once it has finished


class SweepUpdate(Struct):
    """The reply to `FollowSweep`: the status, and the results from the request's cursor on."""

    progress: SweepStatus
    cursor: int  # the next batch
    failures: list[Failure] = []
    output: list[bytes] = []  # as `xce.model.items.pack_output` makes it
    settled_below: int = 1  # no lower item will ever be in a later batch
    is_last: bool = False
    was_released: bool = False  # its output has been delivered before, and is gone
