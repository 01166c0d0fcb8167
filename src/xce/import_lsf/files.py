"""Finds an LSF cluster's configuration files, and reads their lines."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from xce.config.source import text_lines
from xce.import_lsf.settings import Note, Setting
from xce.model.errors import XceError
from xce.resreq.errors import either, quote

MAX_BYTES = 16 * 2**20  # of all files together
MAX_INCLUDE_DEPTH = 8
MAX_FILES = 10_000

CLUSTER_FILE = "lsf.cluster"
BATCH_FILES = ("lsb.params", "lsb.hosts", "lsb.users", "lsb.queues", "lsb.resources")

_OPTIONAL_FILES = ("lsb.applications",)
_UNSUPPORTED_FILES = (
    "lsb.serviceclasses",
    "lsb.globalpolicies",
    "lsb.modules",
)  # only to report their sections
_UNREAD_FILES = ("lsf.task", "lsf.usermapping", "lsf.datamanager", "lsb.reasons")
_COMMENT = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\\#|(#.*)")
_INCLUDE = re.compile(r"""\s*#(?:INCLUDE\s+|(?i:include)\s*(?=["']))["']?([^"'\0]+)["']?\s*(?:#.*)?""")
_BRANCH = re.compile(r"\s*#(?:(if|elif)\s+\(?\s*time\b|(else|endif)\s*(?:$|#))", re.IGNORECASE)
_BACKUP = re.compile(r"~$|\.(?:bak\w*|old|orig|save?|tmpl|template|in|rpm\w+|sw[po]|[0-9][0-9_.-]*)$", re.IGNORECASE)


class Line(NamedTuple):
    """A line of a file, with its position."""

    file: str
    number: int
    text: str


class ConfFolder:
    """The folder to import: LSF's installation folder, its conf folder, or one with copies of the files."""

    def __init__(self, root: Path, cluster: str | None, notes: list[Note]) -> None:
        if not root.is_dir():
            raise XceError(f"{root} is not a folder; name the one that holds lsf.shared or lsb.queues")
        self._root, self._notes = root, notes
        self._bytes_left, self._files_left = MAX_BYTES, MAX_FILES
        conf = root / "conf" if (root / "conf").is_dir() and not any(root.glob("lsb.*")) else root
        self.conf = conf
        self.cluster = _choose_cluster(conf, cluster)
        self.paths: dict[str, Path] = {}  # by LSF's name for the file
        self.unread: list[str] = []  # other files with settings for users or jobs
        for folder in (conf / "lsbatch" / (self.cluster or "") / "configdir", conf / "configdir", conf):
            for name in (*BATCH_FILES, *_OPTIONAL_FILES, *_UNSUPPORTED_FILES):
                if os.path.lexists(folder / name):
                    self.paths.setdefault(name, folder / name)
            others = (folder / (name + end) for name in _UNREAD_FILES for end in ("", f".{self.cluster}"))
            self.unread += [self._label(path) for path in others if os.path.lexists(path)]
        own = {name: conf / name for name in ("lsf.conf", "lsf.shared", "lsf.licensescheduler")}
        own[CLUSTER_FILE] = conf / f"{CLUSTER_FILE}.{self.cluster}"
        self.paths |= {name: path for name, path in own.items() if os.path.lexists(path)}
        if not self.paths.keys() & {*BATCH_FILES, CLUSTER_FILE, "lsf.shared"}:
            raise XceError(f"{root} has no {either(['lsf.shared', 'lsf.cluster.NAME', *BATCH_FILES])}")

    def setting(self, line: Line, key: str, value: str = "") -> Setting:
        return Setting(line.file, line.number, key, value, self._notes)

    def lines(self, path: Path) -> Iterator[Line]:
        """Read a file without its comments, with continued lines joined and included files in place."""
        return _joined(self._without_time_branches(self._included(path, ())))

    def output_lines(self, path: Path) -> Iterator[Line]:
        """Read a command's saved output, in which # starts no comment."""
        return (Line(self._label(path), number, text) for number, text in enumerate(self._read(path), 1))

    def _label(self, path: Path) -> str:
        return str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)

    def _read(self, path: Path) -> list[str]:
        try:
            if path.exists() and not path.is_file():
                raise XceError(f"Cannot read {path}: it is not a regular file")
            with path.open("rb") as file:
                data = file.read(self._bytes_left + 1)
        except OSError as error:
            raise XceError(f"Cannot read {path}: {error.strerror}") from None
        self._bytes_left, self._files_left = self._bytes_left - len(data), self._files_left - 1
        if self._bytes_left < 0 or self._files_left < 0:
            raise XceError(f"{path}: an import may read {MAX_FILES:,} files of {MAX_BYTES >> 20} MB in all")
        return text_lines(data)

    def _included(self, path: Path, within: tuple[Path, ...]) -> Iterator[Line]:
        label, within = self._label(path), (*within, path)
        for number, text in enumerate(self._read(path), 1):
            line = Line(label, number, text)
            if not (match := _INCLUDE.fullmatch(text)):
                yield line
                continue
            name = Path(match[1].strip())
            # In a copy of a site's files, the paths that they name are often not there.
            places = (path.parent / name, path.parent / name.name, self._root / name.name)
            found = next(filter(os.path.isfile, places), None)
            if found is None:
                self.setting(line, "#INCLUDE", str(name)).drop("there is no such file; put a copy beside this one")
            elif len(within) > MAX_INCLUDE_DEPTH or any(map(found.samefile, within)):
                raise XceError(
                    f"{label}:{number}: #INCLUDE may nest {MAX_INCLUDE_DEPTH} deep, and a file may not include itself"
                )
            else:
                yield from self._included(found, within)

    def _without_time_branches(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Keep only the `#else` branch of each `#if time(...)`, and report the others as dropped."""
        timed: list[bool] = []  # for each open #if, whether its present branch has a condition
        for line in lines:
            word = (match[1] or match[2]).lower() if (match := _BRANCH.match(line.text)) else None
            if word == "if":
                timed.append(True)
            elif word and timed:
                timed[-1:] = [] if word == "endif" else [word == "elif"]
            elif not any(timed):
                yield line
            elif text := _uncommented(line.text):
                self.setting(line, "#if time", text).drop("XCE's settings do not change with the time of day")


def _choose_cluster(conf: Path, wanted: str | None) -> str | None:
    names = {path.parent.name for path in conf.glob("lsbatch/*/configdir")}
    names |= {path.name.removeprefix(f"{CLUSTER_FILE}.") for path in conf.glob(f"{CLUSTER_FILE}.?*")}
    if wanted is not None:
        if wanted not in names:
            raise XceError(f"{conf} has no cluster {quote(wanted)}; it has {either(sorted(names) or ['none'])}")
        return wanted
    names = {name for name in names if not _BACKUP.search(name)} or names
    names = {name for name in names if name.partition(".")[0] not in names - {name}}  # NAME.copy
    if len(names) > 1:
        raise XceError(f"{conf} has several clusters. Choose one with --cluster: {either(sorted(names))}")
    return next(iter(names), None)


def _uncommented(text: str) -> str:
    return _COMMENT.sub(lambda match: "" if match[1] else match[0], text).replace("\\#", "#").strip()


def _joined(lines: Iterator[Line]) -> Iterator[Line]:
    pieces: list[Line] = []
    for line in lines:
        if line.text.lstrip().startswith("#"):
            continue
        text = _uncommented(line.text)
        pieces.append(line._replace(text=text.removesuffix("\\").strip()))
        if not text.endswith("\\"):
            yield from _join(pieces)
            pieces = []
    yield from _join(pieces)


def _join(pieces: list[Line]) -> Iterator[Line]:
    if text := " ".join(piece.text for piece in pieces if piece.text):
        yield pieces[0]._replace(text=text)
