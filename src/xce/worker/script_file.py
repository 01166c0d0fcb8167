"""Decides whether a spooled script can run from the file that was submitted."""

import os
import stat

from xce.model.spec import Program


def unchanged_script_path(program: Program, content: bytes) -> bytes | None:
    """The path to run, if the submitted file still has `content`. Call it as the job's user, in the job's directory."""
    if program.script_path is None:
        return None
    path = os.path.join(program.submit_dir, program.script_path)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size != len(content):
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
