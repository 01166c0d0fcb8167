"""Checks the site's `server_dir` on this machine."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

_KINDS = ("esub", "epsub", "elim")

Problem = tuple[str, str]  # what is wrong, and how to fix it


def hook_names(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.partition(".")[0] in _KINDS)


def failures(folder: Path, methods: Sequence[str]) -> Iterator[Problem]:
    """What makes every submission from this machine fail."""
    try:
        names = hook_names(folder)
    except OSError as error:
        yield f"Cannot read {folder}: {error.strerror}", "Create it here, or correct server_dir"
        return
    for name in methods:
        if f"esub.{name}" not in names and f"epsub.{name}" not in names:
            yield f"{folder}/esub.{name} is missing", f"Install it, or take {name} out of esub_method"
    for name in names:
        if _is_mandatory(name, methods):
            yield from _cannot_run(folder / name)


def warnings(folder: Path, methods: Sequence[str], *, is_shared: bool) -> Iterator[Problem]:
    """What is wrong with the other hooks of a folder that can be read, and with everyone's permissions."""
    names = hook_names(folder)
    for name in names:
        if not _is_mandatory(name, methods):
            yield from _cannot_run(folder / name)
    for path in filter(Path.exists, (folder, *(folder / name for name in names))):
        mode = path.stat().st_mode
        if mode & stat.S_IWOTH:
            yield f"Any user can change {path}, and so act as the others", f"chmod o-w {path}"
        if is_shared and not path.name.startswith("elim") and mode & 0o005 != 0o005:
            yield f"Not every user can read and execute {path}", f"chmod a+rx {path}"
    if (folder / "eexec").exists():
        yield f"XCE does not run {folder}/eexec", "Move its work to a queue's pre_exec or job_starter"


def _is_mandatory(name: str, methods: Sequence[str]) -> bool:
    return name == "esub" or (name.startswith("esub.") and name.removeprefix("esub.") in methods)


def _cannot_run(path: Path) -> Iterator[Problem]:
    if not path.is_file():
        yield f"{path} is not a file", "Replace it or remove it"
    elif not os.access(path, os.X_OK):
        yield f"{path} is not executable", f"chmod a+rx {path}"
    elif os.access(path, os.R_OK):
        with path.open("rb") as file:
            line = file.readline(256)
        if line.startswith(b"\xef\xbb\xbf") or (line.startswith(b"#!") and line.endswith(b"\r\n")):
            yield f"{path} has a byte order mark or Windows line ends", f"dos2unix {path}"
        elif line.startswith(b"#!") and (words := line[2:].split()) and not os.path.exists(words[0]):
            yield f"{path} needs {os.fsdecode(words[0])}, which is missing", "Install that, or correct the #! line"
