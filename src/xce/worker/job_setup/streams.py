"""Opens a job's working directory and its standard streams."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from xce.model.job import Job, Term
from xce.model.paths import has_directory_pattern
from xce.worker.job_setup.error_tail import error_tail
from xce.worker.job_setup.failures import CannotStart, HostFault, cannot
from xce.worker.os.accounts import Account
from xce.worker.os.linux import memory_file
from xce.worker.os.spawn import FileAction
from xce.worker.spool import TRAVERSABLE, job_directory, job_path, moved_to_tmp, output_path, working_directory

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
_PRIVATE = 0o700  # of the directories of -cwd and -outdir, as in LSF


class _TryingTo:
    """A context that turns an error on a path into CannotStart. A class costs each job less than a generator."""

    def __init__(
        self, action: str, path: bytes, term: Term | None = None, kind: type[CannotStart] = CannotStart
    ) -> None:
        self._action, self._path, self._term, self._kind = action, path, term, kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, (OSError, ValueError)):
            raise self._kind(cannot(self._action, self._path, error), self._term) from None


class Streams:
    """The job's stdin, stdout and stderr files, by stream number. A stream without an entry has no file of its own."""

    def __init__(self, home: Path, job: Job, *, strict: bool = False) -> None:
        self.fds: dict[int, int] = {}
        self.paths: dict[int, bytes] = {}
        self.directory = working_directory(job)
        self.notes: list[str] = []  # for the job's owner: the failures that strict_lsf tolerated
        self._error_start: int | None = None  # the size of the file for stderr before this run
        self._home = home
        self._job = job
        self._strict = strict

    def enter_directory(self, *, must_exist: bool) -> None:
        """Enter the working directory and create -outdir.

        If the directory cannot be entered under strict_lsf, the job runs in /tmp, or with `must_exist` exits with 2.
        """
        program = self._job.spec.program
        try:
            with _TryingTo("enter the working directory", self.directory, Term.CWD_NOTEXIST):
                if program.cwd is not None and has_directory_pattern(program.cwd):  # its name was not known in advance
                    _make_folders(self.directory, _PRIVATE)
                os.chdir(self.directory)
        except CannotStart as failure:
            if not self._strict:
                raise
            if must_exist:
                raise CannotStart(str(failure), failure.term, exit_code=2) from None
            self.notes.append(f"{failure} The job ran in /tmp.")
            self._job = moved_to_tmp(self._job)
            self.directory = b"/tmp"
            with _TryingTo("enter the working directory", self.directory, Term.CWD_NOTEXIST):
                os.chdir(self.directory)
        if program.outdir is not None:
            outdir = job_directory(self._job, program.outdir)
            try:
                with _TryingTo("create the output directory", outdir):
                    _make_folders(outdir, _PRIVATE)
            except CannotStart as failure:
                self._raise_or_note(failure, "The job ran without it.")

    def open_spool_output(self, account: Account) -> None:
        """Open the output file in the spool, for a job without -o."""
        if self._job.spec.program.stdout is None and (path := output_path(self._home, self._job, "stdout")):
            with _TryingTo("write the output file", path, kind=HostFault):
                self.fds[1], self.paths[1] = _open_spool_file(path, account), path
            self._touch_spool_output()

    def open(self) -> None:
        """Open the files of -o, -e and -i."""
        job, program = self._job, self._job.spec.program
        if 1 not in self.fds and (path := output_path(self._home, job, "stdout")) is not None:
            self._open_output(1, path, program.stdout or b"", program.overwrite_stdout)
        if (path := output_path(self._home, job, "stderr")) is not None:
            self._open_output(2, path, program.stderr or b"", program.overwrite_stderr)
        with suppress(OSError, KeyError):
            self._error_start = os.fstat(self.fds[2 if 2 in self.fds else 1]).st_size
        if program.input_copy is not None:
            with _TryingTo("provide the copy of the input file", program.stdin or b"", kind=HostFault):
                self.fds[0] = memory_file()
                os.pwrite(self.fds[0], program.input_copy, 0)
        elif program.stdin is not None:
            path = job_path(job, program.stdin)
            with _TryingTo("read the input file", path):
                self.fds[0] = os.open(path, os.O_RDONLY | os.O_NOCTTY)
                if stat.S_ISDIR(os.fstat(self.fds[0]).st_mode):
                    os.read(self.fds[0], 1)

    def is_file(self, stream: int) -> bool:
        return stream in self.fds and stat.S_ISREG(os.fstat(self.fds[stream]).st_mode)

    def write(self, content: bytes) -> None:
        """Append to the output file."""
        with _TryingTo("write the output file", self.paths[1]):
            while content:
                content = content[os.write(self.fds[1], content) :]

    def last_error_line(self) -> str:
        stream = 2 if 2 in self.fds else 1
        with suppress(OSError):
            if self.is_file(stream):
                with open(f"/proc/self/fd/{self.fds[stream]}", "rb") as file:
                    file.seek(max(0, file.seek(0, os.SEEK_END) - 500))
                    return file.read(500).strip().rpartition(b"\n")[2].decode(errors="backslashreplace")
        return ""

    def error_tail(self) -> bytes:
        """The end of what the job wrote to stderr, if that goes to a file. Call it as the job's user."""
        number = 2 if 2 in self.fds else 1
        with suppress(OSError):
            if self._error_start is not None and self.is_file(number):
                stream: Literal["stdout", "stderr"] = "stderr" if number == 2 else "stdout"
                return error_tail(self._home, self._job, stream, self.fds[number], self._error_start)
        return b""

    def close(self) -> None:
        self._touch_spool_output()
        while self.fds:
            with suppress(OSError):
                os.close(self.fds.popitem()[1])

    def _touch_spool_output(self) -> None:
        """Touch the spool's output file, so that `keep_output` counts from the job's end and not its last write."""
        if self._job.spec.program.stdout is None and 1 in self.paths and 1 in self.fds:
            with suppress(OSError):
                os.utime(self.fds[1])

    def _open_output(self, stream: int, path: bytes, name: bytes, overwrite: bool) -> None:
        """Open an output file for appending, so that two streams or two jobs can share it."""
        flags = _APPEND | os.O_TRUNC if overwrite else _APPEND
        action = "write the output file" if stream == 1 else "write the error file"
        try:
            try:
                self.fds[stream] = os.open(path, flags, 0o666)
            except FileNotFoundError:
                if self._strict and not name.endswith(b"/"):  # LSF makes only a folder that is named as one
                    raise
                _make_folders(os.path.dirname(path))
                self.fds[stream] = os.open(path, flags, 0o666)
        except (OSError, ValueError) as error:
            self._raise_or_note(CannotStart(cannot(action, path, error)), "What the job wrote there was not stored.")
            self.fds[stream] = os.open(os.devnull, os.O_WRONLY)
        self.paths[stream] = path

    def _raise_or_note(self, failure: CannotStart, consequence: str) -> None:
        """End the job for a failure, which under strict_lsf is only noted."""
        if not self._strict:
            raise failure from None
        self.notes.append(f"{failure} {consequence}")


def _make_folders(path: bytes, mode: int = 0o777) -> None:
    os.stat(b"/" + path.lstrip(b"/").partition(b"/")[0])  # a missing /scratch is a typo or a lost mount, even for root
    os.makedirs(path, mode, exist_ok=True)


def _open_spool_file(path: bytes, account: Account) -> int:
    """Open a spool file for `account`. Only the shepherd can write the folders, so no user can plant a link there."""
    try:
        fd = os.open(path, _APPEND, 0o600)
    except FileNotFoundError:
        folder = os.path.dirname(path)
        for each in (os.path.dirname(folder), folder):  # never recreate a deleted cluster's folder
            with suppress(FileExistsError):
                os.mkdir(each, TRAVERSABLE)
                os.chmod(each, TRAVERSABLE)
        fd = os.open(path, _APPEND, 0o600)
    if account.is_other and (status := os.fstat(fd)).st_uid != account.uid:
        if status.st_size or status.st_uid:  # after a restore, a job's id can be given again
            os.close(fd)
            os.unlink(path)
            fd = os.open(path, _APPEND, 0o600)
        account.chown(fd)
    return fd


_CHUNK = 2**16
_LAST_LINE_BYTES = 200


class BufferedOutput:
    """Buffers a pre-execution command's output in memory, until it is known whether the try will be repeated."""

    def __init__(self, streams: Mapping[int, int]) -> None:
        """`streams` has the job's descriptors by stream number. Without any, nothing is held."""
        self._streams = streams
        self._held = {stream: memory_file() for stream in (1, 2) if stream in streams}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for fd in self._held.values():
            os.close(fd)

    def actions(self) -> list[FileAction]:
        """The spawn actions that redirect to the buffers. Stderr joins stdout if it has no file of its own."""
        held = self._held
        return [(os.POSIX_SPAWN_DUP2, held.get(stream, held[1]), stream) for stream in (1, 2)] if held else []

    def last_line(self) -> str:
        """The last line of stderr, or else of stdout."""
        for fd in reversed(self._held.values()):
            if end := os.pread(fd, _LAST_LINE_BYTES, max(0, os.fstat(fd).st_size - _LAST_LINE_BYTES)).strip():
                return end.rpartition(b"\n")[2].decode(errors="backslashreplace")
        return ""

    def release(self) -> None:
        """Append the buffers to the job's files. A write error does not fail the job."""
        for stream, fd in self._held.items():
            offset, size = 0, os.fstat(fd).st_size
            with suppress(OSError):
                while offset < size and (data := os.pread(fd, _CHUNK, offset)):
                    offset += os.write(self._streams[stream], data)
