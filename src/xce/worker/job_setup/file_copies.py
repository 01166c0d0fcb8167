"""bsub -f: copy files before and after a job. Both paths are opened on the execution host, as the job's user."""

import os
import shutil
from typing import NamedTuple

from xce.model.job import Job
from xce.model.paths import fill_file
from xce.worker.job_setup.failures import CannotStart, cannot
from xce.worker.spool import job_directory


class Copy(NamedTuple):
    """One file transfer of -f."""

    source: bytes
    target: bytes
    append: bool = False

    def run(self) -> None:
        """Copy the file, or raise CannotStart. A new file gets the source's mode, so a program stays executable."""
        try:
            os.stat(self.source)
            is_new = not os.path.exists(self.target)
            if not is_new and os.path.samefile(self.source, self.target):  # as on a shared file system
                return
            with open(self.source, "rb") as source, open(self.target, "ab" if self.append else "wb") as target:
                if is_new:
                    os.fchmod(target.fileno(), os.fstat(source.fileno()).st_mode & 0o777)
                shutil.copyfileobj(source, target)
        except OSError as error:
            failure = cannot("copy", self.source + b" to " + self.target, error)
            if isinstance(error, FileNotFoundError):
                failure += " Both paths of -f must be reachable from the execution host."
            raise CannotStart(failure) from None


def copies_before(job: Job, directory: bytes) -> list[Copy]:
    """The copies to make before the job starts. `directory` is its working directory."""
    program = job.spec.program
    return [
        Copy(_path(job, program.submit_dir, local), _path(job, directory, remote))
        for local, operator, remote in program.file_copies
        if ">" in operator
    ]


def copies_after(job: Job, directory: bytes) -> list[Copy]:
    """The copies to make after the job. As in LSF, they go to -outdir, or else to the submission directory."""
    program = job.spec.program
    destination = program.submit_dir if program.outdir is None else job_directory(job, program.outdir)
    return [
        Copy(_path(job, directory, remote), _path(job, destination, local), append=operator == "<<")
        for local, operator, remote in program.file_copies
        if "<" in operator
    ]


def _path(job: Job, directory: bytes, name: bytes) -> bytes:
    return os.path.join(directory, fill_file(job, name))
