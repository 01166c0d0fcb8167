"""`bjobs -o`: chosen fields, as text or JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xce.lsf.command import Asked
from xce.lsf.fields import FIELDS, Field
from xce.lsf.words import clip
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.selection import JobRef
from xce.text import one_line, suggestion

MAX_COLUMNS = 256

_DELIMITER = re.compile(r"""(?i)(?<!\S)delimiter=(?:'([^']*)'|"([^"]*)"|(\S+))""")
_COLUMN = re.compile(r"([^:]+)(?:(:)(-?)([0-9]{0,4}))?")
_encode = json.JSONEncoder().encode


@dataclass(frozen=True, slots=True)
class Column:
    field: Field
    width: int = 0  # 0: as wide as each value
    right: bool = False

    def fit(self, value: str) -> str:
        value = value or "-"
        if not self.width:
            return value
        return value[: self.width].rjust(self.width) if self.right else value[: self.width].ljust(self.width)


class Format:
    def __init__(self, text: str) -> None:
        delimiter = _DELIMITER.search(text)
        self._delimiter = "".join(filter(None, delimiter.groups())) if delimiter else " "
        words = _DELIMITER.sub("", text).replace(",", " ").split()
        if words == ["all"]:
            words = [name for name, field in FIELDS.items() if name == field.name]
        if not 0 < len(words) <= MAX_COLUMNS:
            raise XceError(f"-o needs 1 to {MAX_COLUMNS} fields, such as -o 'jobid stat exec_host'")
        self._columns = [_column(word) for word in words]

    def header(self) -> str:
        return self._line([column.field.name.upper() for column in self._columns])

    def lines(self, jobs: Iterable[Job], asked: Asked) -> Iterator[str]:
        return map(self._line, self._rows(jobs, asked))

    def json(self, jobs: list[Job], missing: list[JobRef], asked: Asked) -> Iterator[str]:
        """The whole document. No job may change while it is read, since its count comes first."""
        count = sum(job.count for job in jobs) + len(missing)
        yield f'{{\n  "COMMAND":"bjobs",\n  "JOBS":{count},\n  "RECORDS":['
        keys = [column.field.name.upper() for column in self._columns]
        gap = ""
        for row in self._rows(jobs, asked):
            yield gap + _record(dict(zip(keys, row, strict=True)))
            gap = ","
        for ref in missing:
            yield gap + _record({"JOBID": str(ref), "ERROR": f"Job <{ref}> is not found"})
            gap = ","
        yield "\n  ]\n}\n"

    def _line(self, row: list[str]) -> str:
        return self._delimiter.join([column.fit(cell) for column, cell in zip(self._columns, row, strict=True)]) + "\n"

    def _rows(self, jobs: Iterable[Job], asked: Asked) -> Iterator[list[str]]:
        """One for each element. What a record's elements share is worked out once."""
        getters = [column.field.get for column in self._columns]
        varying = [(place, c.field.for_element) for place, c in enumerate(self._columns) if c.field.for_element]
        for job in jobs:
            shared = ["" if (value := get(job, asked)) is None else one_line(str(value)) for get in getters]
            if job.indices is None:
                yield shared
                continue
            for index in job.indices:
                row = shared.copy()
                for place, for_element in varying:
                    row[place] = for_element(shared[place], index)
                yield row


def _column(word: str) -> Column:
    match = _COLUMN.fullmatch(word)
    if not match:
        raise XceError(f"<{clip(word)}> in the format string is not valid: write FIELD, FIELD:WIDTH or FIELD:-WIDTH")
    field = FIELDS.get(match[1].lower())
    if field is None:
        advice = suggestion(match[1].lower(), FIELDS)
        raise XceError(f"<{clip(match[1])}> in the format string is not a valid field name{advice}")
    return Column(field, int(match[4] or field.width) if match[2] else 0, bool(match[3]))


def _record(values: dict[str, str]) -> str:
    pairs = ",\n".join([f'      "{key}":{_encode(value)}' for key, value in values.items()])
    return "\n    {\n" + pairs.replace("/", "\\/") + "\n    }"
