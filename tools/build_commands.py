"""Builds the b* and ls* commands: C programs, or else Python scripts.

The wheel's build uses it (hatch_build.py). `python -m tools.build_commands FOLDER` makes commands for this Python.
XCE_FRONT_END chooses: c, python, or auto, which is c if that compiles. CC, CPPFLAGS, CFLAGS and LDFLAGS work as usual.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xce.client import handover
from xce.client.command import COMMANDS

SOURCE = Path(handover.__file__).with_name("front_end.c")
# The front end would hand these over every time.
ALWAYS_PYTHON = ("battach", "blaunch", "bpeek", "bwait")
# Without -Werror, which the Makefile adds for its checks: a newer compiler's new warning must not cost a user anything.
FLAGS = ("-std=c11", "-O2", "-fstack-protector-strong", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow")

_MAIN = """\
int run_command(const char *name, int argc, char **argv);
int main(int argc, char **argv) {{ return run_command("{name}", argc, argv); }}
"""


def build(folder: Path, python: str) -> bool:
    """Write every command into an empty folder, with `python` in the #! lines. Returns whether any is compiled."""
    choice = os.environ.get("XCE_FRONT_END") or "auto"
    if choice not in ("auto", "c", "python"):
        sys.exit(f"XCE_FRONT_END must be auto, c or python, not {choice!r}")
    compiled = [] if choice == "python" else [name for name in COMMANDS if name not in ALWAYS_PYTHON]
    try:
        if compiled:
            _compile(folder, compiled)
            _write_script(folder / handover.PROGRAM, python, "take_over")
    except (OSError, subprocess.CalledProcessError) as error:
        if choice == "c":
            sys.exit(f"XCE_FRONT_END is c, but the front end cannot be compiled: {error}")
        print(f"The commands will be Python scripts, since the front end cannot be compiled: {error}", file=sys.stderr)
        compiled = []
    for name in COMMANDS:
        if name not in compiled:
            _write_script(folder / name, python, "main", f'"{name}"')
    return bool(compiled)


def _write_script(path: Path, python: str, function: str, argument: str = "") -> None:
    """Write a script by hand, since pip's own wrappers import `re`, which takes longer than a whole command."""
    path.write_text(f"#!{python}\nfrom xce.client.command import {function}\n\n{function}({argument})\n")
    path.chmod(0o755)


def _compile(folder: Path, names: list[str]) -> None:
    compiler = [*(_words("CC") or ["cc"]), *FLAGS, *_words("CPPFLAGS"), *_words("CFLAGS")]
    with tempfile.TemporaryDirectory() as work:
        shared = f"{work}/front_end.o"
        subprocess.run([*compiler, "-c", "-o", shared, SOURCE.name], cwd=SOURCE.parent, check=True)

        def link(name: str) -> None:
            words = [*compiler, "-o", str(folder / name), shared, "-xc", "-", *_words("LDFLAGS")]
            subprocess.run(words, input=_MAIN.format(name=name), text=True, check=True)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(link, names))


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True)
    build(target, sys.executable)
