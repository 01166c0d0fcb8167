"""Builds the argv that runs a job's command or script, with a shell where one is needed."""

import os
import re
import shlex
import stat
import time
from collections.abc import Container, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from xce.model.spec import Program

SHELL = b"/bin/sh"
# It keeps the exit code of the text before it, as in LSF. In bash a bare `wait` would never return after
# `exec > >(tee log)`, so there it names the jobs, and a process that is no child in case there are none.
WAIT_FOR_BACKGROUND = b"""

set -- "$?"; unset IFS; wait ${BASH_VERSION:+$(jobs -p) $$} 2>/dev/null || :; exit "$1"
"""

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
_BUILTINS = frozenset(
    b". alias bg break builtin case cd chdir command continue coproc declare do done echo elif else enable esac eval "
    b"exec exit export false fc fg fi for function getopts hash help if in jobs kill let local printf pwd read "
    b"readonly return select set shift shopt source test then time times trap true type typeset ulimit umask unalias "
    b"unset until wait while bind caller compgen complete compopt dirs disown history logout mapfile popd pushd "
    b"readarray suspend".split()
)
_NUMBER = rb"\$(?:LSB_JOBI(?:D|NDEX)\b|\{LSB_JOBI(?:D|NDEX)\})"  # these hold only digits, which no shell splits
_PLAIN_PART = rb"""[\w./+,:=@%%-]++|'[^'\0]*+'|%s|"%s\"""" % (_NUMBER, _NUMBER)
_PLAIN_WORD = re.compile(rb"(?:%s)++" % _PLAIN_PART)
_PLAIN_WORDS = re.compile(rb"[\w./][\w./+-]*+(?: ++%s(?![<>]))*+" % _PLAIN_WORD.pattern)
_REDIRECTION = re.compile(rb" ++(?:([12]?)(>&(?=[12](?: |\Z))|>>?)|(<)) *+(%s)" % _PLAIN_WORD.pattern)
_KNOWN_SHELLS = ("sh", "ash", "bash", "dash")  # whose built-in commands are all listed above
_SOURCED_NAME = re.compile(rb"""(?<![^\s;&|(])(?:source|\.)[ \t]++["']?([\w.+-]++)(?![^\s;&|)"'])""")
_SOURCE_OFF_PATH = re.compile(r": line \d+: (?:source|\.): ([^/:]+): file not found$")
_DASH_ON_BASH = re.compile(
    r": \d+: (?:(?:source|\[\[|declare|typeset|let|shopt|pushd|function): not found"
    r"|Bad substitution|set: Illegal option -o pipefail|Syntax error: (?:\"\(\"|redirection) unexpected.*)$"
)


class Redirection(NamedTuple):
    """One redirection in a command, such as `2>> log`."""

    stream: int
    operator: bytes  # <, >, >> or >&
    target: bytes


def explain_shell_exit(code: int, last_error_line: str) -> str:
    """Explain a shell's exit code of 1, 2, 126 or 127, quoting its error message if that is the last line."""
    if advice := bash_advice(last_error_line):
        return f"{last_error_line}. {advice}"
    if code in (1, 2):
        return ""
    cause = "A command was not found" if code == 127 else "A command could not be executed"
    signs = ("not found", "No such file", "Permission denied", "Is a directory", "format error")
    is_from_shell = any(sign in last_error_line for sign in signs)
    return f"{cause}: {last_error_line}" if is_from_shell else f"{cause} (exit code {code})."


def bash_advice(message: str) -> str:
    """Advice for a shell error that is caused by dash or by bash's sh mode. Empty for any other error."""
    if found := _SOURCE_OFF_PATH.search(message):
        return f"In its sh mode bash looks only on PATH: write ./{found[1]}, or make #!/bin/bash the first line."
    if not _DASH_ON_BASH.search(message):
        return ""
    return "The job's shell is not bash: begin the script with #!/bin/bash, or submit bash -c 'COMMAND'."


def sources_local_file(text: bytes) -> bool:
    """Whether shell text has `source NAME`, without a slash, for a file of the job's directory. Call it there."""
    return any(map(os.path.isfile, set(_SOURCED_NAME.findall(text))))


@cache
def shell_argv(job_shell: str | None = None, *, sh_mode: bool = True) -> tuple[bytes, ...]:
    """The argv of the shell for commands and for scripts without #!. It prefers bash, which LSF jobs expect.

    Bash looks for a sourced file in the current directory only outside its `sh_mode`.
    """
    if job_shell is not None:
        return (os.fsencode(job_shell),)
    bash = next((path for path in (b"/bin/bash", b"/usr/bin/bash") if os.access(path, os.X_OK)), None)
    # Called as sh, bash would not read ~/.bashrc either when it finds SSH_CLIENT set.
    if bash is None:
        return (SHELL,)
    return (bash, b"--norc", b"--posix") if sh_mode else (bash, b"--norc", b"-O", b"expand_aliases")


def direct_command(
    command: bytes, variables: Mapping[bytes, bytes], job_shell: str | None = None
) -> tuple[list[bytes], list[Redirection]] | None:
    """The argv and redirections of a command that needs no shell, because it expands at most the job's id and index.

    None for any other. This saves the shell's start-up, which is much of a short job's cost.
    """
    if job_shell is not None or (parsed := _split_plain(command)) is None:
        return None
    words, redirections = parsed
    if _is_function(words[0], variables) or (redirections and b"SHELLOPTS" in variables):  # which may say noclobber
        return None
    argv = [_expanded(word, variables) for word in words]
    return argv, [Redirection(stream, operator, _expanded(word, variables)) for stream, operator, word in redirections]


@lru_cache(maxsize=1)
def _split_plain(command: bytes) -> tuple[list[bytes], list[Redirection]] | None:
    """Split a command that needs no shell into its words and the redirections after them, all as written."""
    if not (found := _PLAIN_WORDS.match(command)):
        return None
    words, redirections = _PLAIN_WORD.findall(found[0]), []
    while found.end() < len(command):
        if not (found := _REDIRECTION.match(command, found.end())):
            return None
        stream, output, is_input, target = found.groups()
        redirections.append(Redirection(0, b"<", target) if is_input else Redirection(int(stream or 1), output, target))
    return None if words[0] in _BUILTINS and command not in (b"true", b"false") else (words, redirections)


def _expanded(word: bytes, variables: Mapping[bytes, bytes]) -> bytes:
    """A plain word without its quotes, and with its variables' values."""
    if b"$" not in word:
        return word.replace(b"'", b"")
    parts = re.findall(_PLAIN_PART, word)
    return b"".join(variables[part.strip(b'"${}')] if part[0] in b'$"' else part.strip(b"'") for part in parts)


def _is_function(name: bytes, variables: Container[bytes]) -> bool:
    return b"BASH_FUNC_" + name + b"%%" in variables or b"BASH_FUNC_" + name + b"()" in variables


def find_program(name: bytes, search_path: bytes) -> bytes | None:
    """Find the file that a shell would run for `name`. Call it as the job's user, in the job's directory."""
    for path in _candidate_paths(name, search_path):
        if os.access(path, os.X_OK, effective_ids=True) and os.path.isfile(path):
            return path
    return None


@lru_cache(maxsize=1)
def _candidate_paths(name: bytes, search_path: bytes) -> list[bytes]:
    return [name] if b"/" in name else [os.path.join(folder, name) for folder in search_path.split(b":")]


def command_argv(
    command: bytes,
    variables: Container[bytes] = (),
    job_shell: str | None = None,
    *,
    wait: bool = False,
    sh_mode: bool = True,
) -> list[bytes]:
    """The argv that runs `command` in a shell. A single program gets `exec` in front, so that it replaces the shell.

    Otherwise dash would stay as its parent, and die of a signal that the program handles, which would end the job.
    """
    is_known = job_shell is None or os.path.basename(job_shell) in _KNOWN_SHELLS
    single = _ONE_COMMAND.fullmatch(command) if is_known else None
    if single and single[1] not in _BUILTINS and not _is_function(single[1], variables):
        command = b"exec " + command
    elif wait:
        command += WAIT_FOR_BACKGROUND
    return [*shell_argv(job_shell, sh_mode=sh_mode), b"-c", command]


def interpreter_argv(script: bytes, job_shell: str | None = None, *, sh_mode: bool = True) -> list[bytes]:
    """The argv of a script's interpreter. `#!` is parsed here, since the kernel refuses scripts on a noexec mount."""
    line = script[2:4096].partition(b"\n")[0] if script.startswith(b"#!") else b""
    return line.strip().split(None, 1) or list(shell_argv(job_shell, sh_mode=sh_mode))


def login_argv(shell: bytes, words: list[bytes]) -> list[bytes]:
    """Wrap an argv in a login shell. A leading dash works for every shell, whereas csh refuses -l with -c."""
    return [b"-" + os.path.basename(shell), b"-c", os.fsencode("exec " + shlex.join(map(os.fsdecode, words)))]


_JUST_WRITTEN = 60  # seconds
_SHELL_SCRIPT = re.compile(rb"(?!#!)|#!.*[/ ](?:ba|da|k|z|t?c)?sh\b")
_OWN_PATH = re.compile(rb"\$\{?0|BASH_SOURCE|BASH_ARGV0")
_SOURCES_FILE = re.compile(rb"(?<![^\s;&|(])(?:source|\.)[ \t]+\S")


def unchanged_script_path(program: Program, content: bytes) -> bytes | None:
    """The submitted script's own path if it still has `content`, so that it can run in place of the spooled copy.

    Call it as the job's user, in the job's directory.
    """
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
