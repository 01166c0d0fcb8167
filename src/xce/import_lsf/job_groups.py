"""Imports job groups, which LSF keeps in its event log, and DEFAULT_JOBGROUP."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from xce.config import values as v
from xce.config.values import Table
from xce.import_lsf.files import ConfFolder, Line
from xce.import_lsf.settings import Record
from xce.import_lsf.site import Site
from xce.import_lsf.values import YES, is_name
from xce.model.job_groups import parent_path
from xce.util.encoding import text_reader

EVENTS = "lsb.events"

_RECORD = re.compile(r'\s*"?J?GRP_(ADD|MOD|CTRL|DEL)"\s+"[0-9.]+"\s')
_SHARE_DIR = re.compile(r"""(?:export\s+)?LSB_SHAREDIR\s*=\s*["']?([^"'\0]+)""")
_NUMBER = re.compile(r"-?[0-9]{1,10}")
_IMPLICIT = "2"  # the last field of an ADD record


def read_job_groups(site: Site, folder: ConfFolder, params: Record) -> None:
    if default := params.take("DEFAULT_JOBGROUP"):
        with default.reading() as text:
            site.cluster["default_job_group"] = v.job_group(text)
    params.accept("JOB_GROUP_CLEAN", *YES)
    if path := next((path for path in _places(folder) if path.is_file()), None):
        try:
            with path.open("rb") as file:
                _replay(site, folder, (Line(EVENTS, *numbered) for numbered in enumerate(text_reader(file), 1)))
        except OSError as error:
            folder.setting(Line(EVENTS, 1, ""), "File", str(path)).drop(f"no job group is imported: {error.strerror}")


def _places(folder: ConfFolder) -> Iterator[Path]:
    """Beside the other files, in the installation's work folder, or where lsf.conf says."""
    in_share_dir = Path(folder.cluster or "", "logdir", EVENTS)
    yield from (path.parent / EVENTS for path in folder.paths.values())
    for conf in (path.absolute().parent for name, path in folder.paths.items() if not name.startswith("lsb.")):
        yield from (conf / "work" / in_share_dir, conf.parent / "work" / in_share_dir)
    for line in folder.lines(folder.paths["lsf.conf"]) if "lsf.conf" in folder.paths else ():
        if match := _SHARE_DIR.match(line.text):
            yield match[1].strip() / in_share_dir


def _replay(site: Site, folder: ConfFolder, lines: Iterator[Line]) -> None:
    groups: dict[str, Table] = {}
    implicit: set[str] = set()
    parents: set[str] = set()
    for line in lines:
        if not (match := _RECORD.match(line.text)):
            continue
        setting = folder.setting(line, f"GRP_{match[1]}")
        with setting.reading():
            fields = _fields(line.text[match.end() :])
            setting.value = next((field for field in fields if field.startswith("/")), "")
            path = v.job_group(setting.value)
            if match[1] in ("CTRL", "DEL"):  # bgdel is the only command that controls a group
                groups.pop(path, None)
                if path in parents:
                    groups = {other: group for other, group in groups.items() if not other.startswith(f"{path}/")}
                continue
            service_class, limit, kind = _tail(fields)
            if match[1] == "ADD":
                owner = next((field for field in fields if is_name(field) and not _NUMBER.fullmatch(field)), None)
                groups[path] = {"owner": owner} if owner else {}
                parents.update(_ancestors(path))
            (implicit.add if match[1] == "ADD" and kind == _IMPLICIT else implicit.discard)(path)
            groups.setdefault(path, {}).pop("limit", None)
            if 0 <= limit <= v.MAX_WHOLE:
                groups[path]["limit"] = limit
            if service_class:
                setting.note_difference(f"XCE has no service classes, so the group is not attached to {service_class}")
    kept = {path for path, group in groups.items() if path not in implicit or "limit" in group}
    kept.update([parent for path in kept for parent in _ancestors(path) if parent in groups])
    site.job_groups = {path: groups[path] for path in sorted(kept)}


def _fields(text: str) -> list[str]:
    try:
        return next(csv.reader([" ".join(text.split())], delimiter=" "))
    except csv.Error as error:
        raise ValueError(str(error)) from None


def _tail(fields: list[str]) -> tuple[str, int, str]:
    """The service class, the limit and the kind of group.

    They are found from the end, since IBM's manuals give the earlier fields in two orders: the class is the last text
    that has a number on both sides.
    """
    numbers = [bool(_NUMBER.fullmatch(field)) for field in fields]
    for at, (before, after) in reversed(list(enumerate(zip(numbers, numbers[2:], strict=False), 1))):
        if before and after and not numbers[at] and not fields[at].startswith("/"):
            return fields[at], int(fields[at + 1]), "".join(fields[at + 2 : at + 3])
    raise ValueError("the record has no limit where LSF writes it")


def _ancestors(path: str) -> Iterator[str]:
    while path := parent_path(path):
        yield path
