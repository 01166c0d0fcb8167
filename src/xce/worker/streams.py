"""A job's directory and its three standard streams."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xce.model.job import Job, Term
from xce.worker.spool import has_placeholder, job_path, output_path, working_directory

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY


class CannotStart(Exception):
    """The message is a sentence for the job's owner."""

    def __init__(self, message: str, term: Term | None = None, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.term = term
        self.exit_code = exit_code


class HostFault(CannotStart):
    """Nothing that the job's owner gave is the cause."""


def cannot(action: str, path: bytes, error: Exception) -> str:
    cause = error.strerror if isinstance(error, OSError) else error
    return f"Cannot {action} {path.decode(errors='backslashreplace')}: {cause}."


@contextmanager
def _trying_to(
    action: str, path: bytes, term: Term | None = None, kind: type[CannotStart] = CannotStart
) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise kind(cannot(action, path, error), term) from None


def enter_directory(job: Job) -> None:
    program = job.spec.program
    directory = working_directory(job)
    with _trying_to("enter the working directory", directory, Term.CWD_NOTEXIST):
        if program.cwd is not None and has_placeholder(program.cwd):  # nobody could have made it beforehand
            _make_folders(directory)
        os.chdir(directory)
    if program.outdir is not None:
        outdir = job_path(job, program.outdir)
        with _trying_to("create the output directory", outdir):
            _make_folders(outdir)


class Streams:
    """The files that the job's streams go to, by stream number. A stream without an entry has no file of its own."""

    def __init__(self, home: Path, job: Job) -> None:
        self.fds: dict[int, int] = {}
        self.paths: dict[int, bytes] = {}
        self._home = home
        self._job = job

    def open(self) -> None:
        job, program = self._job, self._job.spec.program
        if (path := output_path(self._home, job, "stdout")) is not None:
            self._open_output(1, path, program.overwrite_stdout)
        if (path := output_path(self._home, job, "stderr")) is not None:
            self._open_output(2, path, program.overwrite_stderr)
        if program.stdin is not None:
            path = job_path(job, program.stdin)
            with _trying_to("read the input file", path):
                self.fds[0] = os.open(path, os.O_RDONLY | os.O_NOCTTY)
                if stat.S_ISDIR(os.fstat(self.fds[0]).st_mode):
                    os.read(self.fds[0], 1)

    def is_file(self, stream: int) -> bool:
        return stream in self.fds and stat.S_ISREG(os.fstat(self.fds[stream]).st_mode)

    def write(self, content: bytes) -> None:
        """Add to the output file."""
        with _trying_to("write the output file", self.paths[1]):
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

    def close(self) -> None:
        while self.fds:
            with suppress(OSError):
                os.close(self.fds.popitem()[1])

    def _open_output(self, stream: int, path: bytes, overwrite: bool) -> None:
        """Always for appending, so that two streams or two jobs can share a file."""
        flags = _APPEND | os.O_TRUNC if overwrite else _APPEND
        kept = stream == 1 and self._job.spec.program.stdout is None
        action = "write the output file" if stream == 1 else "write the error file"
        with _trying_to(action, path, kind=HostFault if kept else CannotStart):
            try:
                self.fds[stream] = os.open(path, flags, 0o600 if kept else 0o666)
            except FileNotFoundError:
                if kept:
                    _make_spool(os.path.dirname(path))
                else:
                    _make_folders(os.path.dirname(path))
                self.fds[stream] = os.open(path, flags, 0o600 if kept else 0o666)
        self.paths[stream] = path


def _make_folders(path: bytes) -> None:
    os.stat(b"/" + path.lstrip(b"/").partition(b"/")[0])  # a missing /scratch is a typo or a lost mount, even for root
    os.makedirs(path, exist_ok=True)


def _make_spool(folder: bytes) -> None:
    """Whatever the job's umask, and without bringing a deleted cluster's folder back."""
    umask = os.umask(0o077)
    try:
        for path in (os.path.dirname(folder), folder):
            with suppress(FileExistsError):
                os.mkdir(path)
    finally:
        os.umask(umask)
