"""Expands %J, %I and the other patterns in a job's file and directory names."""

import os
import re

from xce.model.job import Job
from xce.model.spec import Program

_IN_FILES = re.compile(rb"%([JI])")
_IN_DIRECTORIES = re.compile(rb"/?%(JG)|%(EJ|EI|[JIUPGH])")
_ATTRIBUTES = {b"P": "project", b"G": "group", b"JG": "job_group"}


def fill_file(job: Job, name: bytes) -> bytes:
    """The value of -i, -o or -e, with %J and %I filled in."""
    return _IN_FILES.sub(lambda found: _value(job, found[1]) or found[0], name)


def fill_directory(job: Job, name: bytes) -> bytes:
    """The value of -cwd or -outdir, with its patterns filled in. Those that are not known yet stay."""

    def fill(found: re.Match[bytes]) -> bytes:
        if found[1]:
            group = job.spec.job_group.strip("/").encode()
            return group and found[0].removesuffix(b"%JG") + group
        value = _value(job, found[2])
        return found[0] if value is None else value

    filled = _IN_DIRECTORIES.sub(fill, name)
    # An empty first pattern must not make a relative path absolute, nor the reverse.
    return b"/" + filled.lstrip(b"/") if name.startswith(b"/") else filled.lstrip(b"/")


def has_directory_pattern(name: bytes) -> bool:
    return _IN_DIRECTORIES.search(name) is not None


def attributes_in_directories(program: Program) -> set[str]:
    """The job attributes that bmod can change, and that the patterns of -cwd and -outdir stand for."""
    names = filter(None, (program.cwd, program.outdir))
    patterns = {found[1] or found[2] for name in names for found in _IN_DIRECTORIES.finditer(name)}
    return {_ATTRIBUTES[pattern] for pattern in patterns & _ATTRIBUTES.keys()}


def _value(job: Job, pattern: bytes) -> bytes | None:
    request = job.spec.request
    match pattern:
        case b"J" | b"EJ":
            return b"%d" % job.id
        case b"I" | b"EI":
            return b"%d" % job.index if job.count == 1 else None
        case b"H":
            return job.run.allocation.buckets[0].host.encode() if job.run else None
        case _:
            return os.fsencode({b"U": request.user, b"P": request.project, b"G": request.group}[pattern])
