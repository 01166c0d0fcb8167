"""The `-o` option of the listing commands: user-selected fields, as text or JSON."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from xce.commands.command import CommandContext, stream
from xce.commands.effects import Steps
from xce.commands.lsf.output import text
from xce.commands.parsing import Option, clip
from xce.commands.unsupported import lsf_fields
from xce.config.schema import Config
from xce.model.errors import XceError
from xce.util.text import one_line, suggestion

T = TypeVar("T")

MAX_COLUMNS = 256
JSON = Option("-json", "", "with -o, print JSON")
NO_HEADER = Option("-noheader", "", "leave out the header")

_DELIMITER = re.compile(r"""(?i)(?<!\S)delimiter=(?:'([^']*)'|"([^"]*)"|(\S+))""")
_COLUMN = re.compile(r"(?i)([^:]+)(?:(:)(-?)([0-9]{0,4})(?::(?:([KMGT])B?|(S))?)?)?")
_encode = json.JSONEncoder().encode


class Size(NamedTuple):
    """A field's value in bytes, whose unit the format may choose."""

    amount: float
    unit: str = "S"  # scaled to fit
    gap: str = ""
    suffix: str = ""  # `bytes` for what a job has used

    def shown(self, config: Config, unit: str = "") -> str:
        """Format the size. Limits and host resources use `unit_for_limits` in place of MB; measured usage does not."""
        site = "M" if self.suffix else config.unit_for_limits[0]
        unit = unit or (site if self.unit == "M" else self.unit)
        return text.size(self.amount, self.suffix, self.gap, unit, smallest=site)


@dataclass(frozen=True, slots=True)
class Field(Generic[T]):
    """One field that `-o` can select, and the function that gets its value."""

    name: str
    width: int  # for `name:` without a number
    get: Callable[[T, CommandContext], object]  # None or "" where it has no value
    aliases: tuple[str, ...] = ()
    for_element: Callable[[str, int], str] | None = None  # from an array's value and one of its indices
    keeps_end: bool = False  # truncate at the start instead of the end


def nothing(name: str, *aliases: str) -> Field[T]:
    """Declare an always-empty field for a feature that XCE lacks, so that LSF formats which name it still work."""
    return Field(name, 10, lambda *_: None, aliases)


@dataclass(frozen=True)
class Listing(Generic[T]):
    """The table of one command's fields."""

    command: str
    counted: str  # the JSON key of the number of records
    variable: str  # the environment variable with a default format
    example: str
    fields: Sequence[Field[T]]
    title: Callable[[str], str] = str.upper  # of a field's column and JSON key

    @cached_property
    def by_name(self) -> dict[str, Field[T]]:
        return {name.lower(): field for field in self.fields for name in (field.name, *field.aliases)}

    def cells(self, names: str, subject: T, context: CommandContext) -> list[str | None]:
        """Return the named fields for the command's default table, with sizes scaled."""
        return [
            cell or None for cell in _cells([(self.by_name[name].get, "S") for name in names.split()], subject, context)
        ]

    @property
    def options(self) -> tuple[Option, ...]:
        return Option("-o", "FORMAT", f'chosen fields: "{self.example}", or all', True), JSON, NO_HEADER

    def format(self, context: CommandContext, *other_layouts: str) -> "Format[T] | None":
        """Return the format from -o, or else from the environment variable unless another layout option is given."""
        default = None if context.has(*other_layouts) else context.call.environment.get(self.variable) or None
        written = context.values.get("-o", default)
        if written is None and context.has("-json"):
            raise XceError(f'-json needs -o, such as -o "{self.example}"')
        return None if written is None else Format(written, self)


@dataclass(frozen=True, slots=True)
class Column(Generic[T]):
    """One field of a format string, with its width, alignment and unit."""

    field: Field[T]
    width: int = 0  # 0: as wide as each value
    right: bool = False
    unit: str = ""  # of a size, in place of the field's own

    def fit(self, value: str) -> str:
        value = value or "-"
        if not self.width:
            return value
        value = text.tail(value, self.width) if self.field.keeps_end else value[: self.width]
        return value.rjust(self.width) if self.right else value.ljust(self.width)


class Format(Generic[T]):
    """A parsed `-o` format string, which prints rows as text or JSON."""

    def __init__(self, written: str, listing: Listing[T]) -> None:
        delimiter = _DELIMITER.search(written)
        self._delimiter = "".join(filter(None, delimiter.groups())) if delimiter else " "
        words = _DELIMITER.sub("", written).replace(",", " ").split()
        if len(words) == 1 and (every := words[0].partition(":")[0]).lower() in ("all", "*"):
            words = [field.name + words[0][len(every) :] for field in listing.fields]
        if not 0 < len(words) <= MAX_COLUMNS:
            raise XceError(f'-o needs 1 to {MAX_COLUMNS} fields, such as -o "{listing.example}"')
        self._listing = listing
        self.columns = [_column(word, listing) for word in words]
        self._getters = [(column.field.get, column.unit) for column in self.columns]
        self._titles = [listing.title(column.field.name) for column in self.columns]

    def row(self, subject: T, context: CommandContext) -> list[str]:
        return _cells(self._getters, subject, context)

    def header(self) -> str:
        return self.line([title[: c.width or None] for title, c in zip(self._titles, self.columns, strict=True)])

    def line(self, row: list[str]) -> str:
        return self._delimiter.join([column.fit(cell) for column, cell in zip(self.columns, row, strict=True)]) + "\n"

    def json(self, rows: Iterable[list[str]], count: int, errors: Sequence[Mapping[str, str]] = ()) -> Iterator[str]:
        """The whole document, with `count` rows and then the records of the `errors`."""
        listing = self._listing
        yield f'{{\n  "COMMAND":"{listing.command}",\n  "{listing.counted}":{count + len(errors)},\n  "RECORDS":['
        gap = ""
        for record in chain((dict(zip(self._titles, row, strict=True)) for row in rows), errors):
            yield gap + _record(record)
            gap = ","
        yield "\n  ]\n}\n"

    def show(self, subjects: Sequence[T], context: CommandContext) -> Steps:
        rows = (self.row(subject, context) for subject in subjects)
        if context.has("-json"):
            yield from stream(self.json(rows, len(subjects)))
        else:
            yield from stream(map(self.line, rows), "" if context.has("-noheader") else self.header())
        return 0


def _cells(
    getters: Iterable[tuple[Callable[[T, CommandContext], object], str]], subject: T, context: CommandContext
) -> list[str]:
    """Get and format one row's values. Each getter comes with the unit to use for a size."""
    cells = []
    for get, unit in getters:
        value = get(subject, context)
        if type(value) is Size:
            value = value.shown(context.cluster.config, unit)
        cells.append("" if value is None else one_line(str(value)))
    return cells


def _column(word: str, listing: Listing[T]) -> Column[T]:
    match = _COLUMN.fullmatch(word)
    if not match:
        forms = "FIELD, FIELD:WIDTH, FIELD:-WIDTH or FIELD:WIDTH:UNIT, where UNIT is K, M, G, T or S"
        raise XceError(f"<{clip(word)}> in the format string is not valid: write {forms}")
    name, colon, right, width, unit, scaled = match.groups("")
    field = listing.by_name.get(name.lower())
    if field is None:
        see_all = f"; '{listing.command} -o all' shows them all"
        if name.lower() in lsf_fields(listing.command):
            raise XceError(f"<{name}> in the format string is a field of LSF's, but not of XCE's{see_all}")
        advice = suggestion(name.lower(), listing.by_name) or see_all
        raise XceError(f"<{clip(name)}> in the format string is not a valid field name{advice}")
    has_width = width or (colon and not unit and not scaled)
    return Column(field, int(width or field.width) if has_width else 0, bool(right), (unit or scaled).upper())


def _record(values: Mapping[str, str]) -> str:
    pairs = ",\n".join([f'      "{key}":{_encode(value)}' for key, value in values.items()])
    return "\n    {\n" + pairs.replace("/", "\\/") + "\n    }"
