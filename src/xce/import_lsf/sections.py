"""Parses LSF's `Begin NAME` ... `End NAME` sections, in both their forms: `KEY = value` lines, and tables."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xce.import_lsf.files import ConfFolder, Line
from xce.import_lsf.settings import Record, Setting, words

_BORDER = re.compile(r"(begin|end)\s+(\w+)", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"([\w/]+)\s*=\s*(.*)")
_OPEN_ENDED = ("LOCATION", "DESCRIPTION", "SERVERS", "RESOURCES")  # last columns that need no parentheses


@dataclass
class Section:
    """One section of a file. A table has a record for each row."""

    heading: Setting  # its Begin line
    name: str  # in lower case
    records: list[Record] = field(default_factory=list)


def read_sections(folder: ConfFolder, lines: Iterable[Line]) -> list[Section]:
    bodies: list[tuple[Section, list[Line]]] = []
    inside = False
    for line in lines:
        if border := _BORDER.fullmatch(line.text):
            if inside := border[1].lower() == "begin":
                bodies.append((Section(folder.setting(line, f"Begin {border[2]}"), border[2].lower()), []))
        elif inside:
            bodies[-1][1].append(line)
        else:
            folder.setting(line, "Text", line.text).drop("it stands outside every Begin and End")
    for section, body in bodies:
        if any(_ASSIGNMENT.fullmatch(line.text) for line in body):
            section.records = [read_assignments(folder, section.heading, body)]
        elif body:
            section.records = list(read_table(folder, body))
    return [section for section, _ in bodies]


def read_assignments(folder: ConfFolder, heading: Setting, lines: Iterable[Line]) -> Record:
    record = Record(heading)
    for line in lines:
        if not (match := _ASSIGNMENT.fullmatch(line.text)):
            folder.setting(line, "Text", line.text).drop("expected KEY = value")
            continue
        if earlier := record.settings.get(match[1].upper()):
            earlier.drop(f"line {line.number} sets it again")
        record.settings[match[1].upper()] = folder.setting(line, match[1], match[2])
    return record


def read_table(folder: ConfFolder, lines: list[Line]) -> Iterator[Record]:
    header, *rows = lines
    columns = header.text.split()
    for name, count in Counter(column.upper() for column in columns).items():
        if count > 1:
            folder.setting(header, name).drop("the table has several columns of this name, and only the last is read")
    for line in rows:
        heading, cells = folder.setting(line, "Row", line.text), words(line.text)
        if len(cells) > len(columns) and columns[-1].upper() in _OPEN_ENDED:
            cells[len(columns) - 1 :] = [" ".join(cells[len(columns) - 1 :])]
        mismatch = f"it has {len(cells)} values for the {len(columns)} columns of line {header.number}"
        if len(cells) > len(columns):
            heading.drop(mismatch)
            continue
        if len(cells) < len(columns):
            heading.note_difference(f"{mismatch}; they are read from the left")
        pairs = zip(columns, cells, strict=False)
        yield Record(heading, {key.upper(): folder.setting(line, key, cell) for key, cell in pairs}, is_row=True)
