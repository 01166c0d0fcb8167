"""Reads the end of what a failed job wrote to its stderr, for `xce why`. Other jobs may append to the same file."""

import os
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from xce.model.indices import Indices
from xce.model.job import Job
from xce.worker.spool import output_path

MAX_BYTES = 1024
MAX_LINES = 10

_REPORT = (b"\nSender: XCE <", b"The output (if any) is above this job summary.")  # its beginning and its end


def error_tail(home: Path, job: Job, stream: Literal["stdout", "stderr"], fd: int, start: int) -> bytes:
    """The last lines that this run wrote through `fd`, a regular file that had `start` bytes when the run began.

    Call it as the job's user. A descriptor's offset is the end of its own last write, whatever others have appended
    since. So where they may have written in between, the line before that offset is still the job's own.
    """
    path, size = output_path(home, job, stream), os.fstat(fd).st_size
    is_of_any_job = path == output_path(home, replace(job, id=job.id + 1), stream)
    is_of_any_element = bool(job.indices) and (
        path == output_path(home, replace(job, indices=Indices.one(job.index + 1)), stream)
    )
    is_shared = is_of_any_job or is_of_any_element
    end = min(size, os.lseek(fd, 0, os.SEEK_CUR)) if is_shared else size
    start = start if start <= size else 0  # the file has been truncated
    begin = max(start, end - MAX_BYTES)
    if end <= begin:
        return b""
    with open(f"/proc/self/fd/{fd}", "rb", buffering=0) as file:
        data = os.pread(file.fileno(), end - begin, begin)
    lines = data.rstrip().split(b"\n")
    if begin > start and len(lines) > 1:
        del lines[0]  # only its end was read
    has_others = end < size or (is_of_any_element and job.spec.array_limit != 1) or any(map(data.__contains__, _REPORT))
    return b"\n".join(lines[-1 if is_shared and has_others else -MAX_LINES :])
