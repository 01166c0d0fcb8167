"""Turning a job's text into the words that start it."""

import os
import re
import shlex
from collections.abc import Container

SHELL = b"/bin/sh"
WAIT_FOR_BACKGROUND = b'\n\nset -- "$?"; wait; exit "$1"\n'  # keeps the exit code of the text before it, as in LSF

_ONE_COMMAND = re.compile(
    rb"""
    [ \t]*+ ([\w./~][\w./+-]*+) (?=[ \t\n]|\Z)     # the program
    (?: [<>]& | [^\n;&|()`'"\\\#] | \\.            # words and redirections, but no lists, pipes or groups
      | '[^']*+'
      | " (?: (?!\$\() [^"`\\] | \\. )*+ "         # no substituted commands, whose quotes would nest
    )*+ \n*+
    """,
    re.DOTALL | re.VERBOSE,
)
_PART_OF_THE_SHELL = frozenset(
    b". alias bg break builtin case cd chdir command continue coproc declare do done echo elif else enable esac eval "
    b"exec exit export false fc fg fi for function getopts hash help if in jobs kill let local printf pwd read "
    b"readonly return select set shift shopt source test then time times trap true type typeset ulimit umask unalias "
    b"unset until wait while".split()
)
_DASH_ON_BASH = re.compile(
    r": \d+: (?:(?:source|\[\[|declare|typeset|let|shopt|pushd|function): not found"
    r"|Bad substitution|set: Illegal option -o pipefail|Syntax error: (?:\"\(\"|redirection) unexpected.*)$"
)


def bash_advice(complaint: str) -> str:
    """Scripts come from clusters whose /bin/sh is bash. On Debian and Ubuntu it is dash, which words errors its way."""
    if not _DASH_ON_BASH.search(complaint):
        return ""
    return "This host's /bin/sh is not bash: begin the script with #!/bin/bash, or submit bash -c 'COMMAND'."


def command_words(command: bytes, variables: Container[bytes] = (), *, wait: bool = False) -> list[bytes]:
    """A single program replaces its shell, as under bash.

    Dash would stay as its parent, and die of a signal that the program handles, which would end the job.
    """
    single = _ONE_COMMAND.fullmatch(command)
    if single and single[1] not in _PART_OF_THE_SHELL and b"BASH_FUNC_" + single[1] + b"%%" not in variables:
        command = b"exec " + command
    elif wait:
        command += WAIT_FOR_BACKGROUND
    return [SHELL, b"-c", command]


def interpreter_words(script: bytes) -> list[bytes]:
    """The `#!` line is read here, because the kernel would refuse a script in a folder that is mounted noexec."""
    line = script[2:4096].partition(b"\n")[0] if script.startswith(b"#!") else b""
    return line.strip().split(None, 1) or [SHELL]


def login_words(shell: bytes, words: list[bytes]) -> list[bytes]:
    """A leading dash makes a login shell of every family; csh refuses -l beside -c."""
    return [b"-" + os.path.basename(shell), b"-c", os.fsencode("exec " + shlex.join(map(os.fsdecode, words)))]
