"""Decides whether a spooled script can run from the file that was submitted."""

import os
import re
import stat
import time

from xce.model.spec import Program

_JUST_WRITTEN = 60  # seconds
_SHELL_SCRIPT = re.compile(rb"(?!#!)|#!.*[/ ](?:ba|da|k|z|t?c)?sh\b")
_OWN_PATH = re.compile(rb"\$\{?0|BASH_SOURCE|BASH_ARGV0")
_SOURCES_FILE = re.compile(rb"(?<![^\s;&|(])(?:source|\.)[ \t]+\S")


def unchanged_script_path(program: Program, content: bytes) -> bytes | None:
    """The path to run, if the submitted file still has `content`. Call it as the job's user, in the job's directory."""
    if program.script_path is None:
        return None
    path = os.path.join(program.submit_dir, program.script_path)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size != len(content):
            return None
        if _is_generated(content, status):
            return None
        with open(path, "rb") as file:
            if file.read(len(content) + 1) != content:
                return None
        if not os.path.samefile(".", program.submit_dir):
            return path
    except OSError:
        return None
    # $0 is what the user typed. A bare name gets ./ so that no interpreter searches PATH for it.
    return program.script_path if b"/" in program.script_path else b"./" + program.script_path


def _is_generated(content: bytes, status: os.stat_result) -> bool:
    """Whether it is a shell script that was just written and does not use its own path.

    Tools such as dask remove or rewrite such a file right after bsub, perhaps after it has been checked here and
    before the shell has read it. Its copy does the same work, and cannot change. A file that it sources may use its
    path too; that is assumed only of an executable script, since LSF too would copy any other.
    """
    if status.st_mode & stat.S_IXUSR and _SOURCES_FILE.search(content):
        return False
    is_new = time.time() - status.st_mtime < _JUST_WRITTEN
    return is_new and bool(_SHELL_SCRIPT.match(content)) and not _OWN_PATH.search(content)
