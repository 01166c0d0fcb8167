"""Fills the key tables of the configuration page from the declarations in `xce.config.schema`.

The page's prose is written by hand. Each table stands between `<!-- keys: CLASS ... -->` and `<!-- end -->`.
"""

import ast
import inspect
import json
import re
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

from msgspec import Struct
from msgspec.structs import fields

from xce.config import schema, times, values
from xce.config.keys import Key, Ref, keys_of

PAGE = "docs/reference/configuration.md"

_TABLE = re.compile(r"(<!-- keys: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_KINDS_BY_READER = {
    values.duration: "duration",
    values.retention_period: "duration",
    values.whole_seconds: "duration",
    values.size: "size",
    values.windows: "windows",
    values.date_time: "date and time",
    Ref.HOSTS: "hosts",
}
_KINDS_BY_TYPE = {bool: "boolean", int: "integer", float: "number", str: "text", tuple: "list"}
_DURATION_UNITS = {"d": times.DAY, "h": times.HOUR, "m": 60, "s": 1}


def render() -> str:
    page = (Path(__file__).parents[2] / PAGE).read_text()
    return _TABLE.sub(lambda match: f"{match[1]}\n{_table(match[2].split())}\n{match[3]}", page)


def _table(class_names: list[str]) -> str:
    rows = [row for name in class_names for row in _rows(getattr(schema, name))]
    rows.sort(key=lambda row: row.split("`")[1])
    return "| Key | Type | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows)


def _rows(struct: type[Struct]) -> list[str]:
    meanings, hints = _docstrings(struct), get_type_hints(struct)
    rows = []
    for field in fields(struct):
        if field.name in struct.__annotations__ and (key := keys_of(struct).get(field.name)):  # not a base class's
            if field.name not in meanings:
                raise ValueError(f"The key {struct.__name__}.{field.name} needs a docstring, on the line below it")
            kind = _kind(key, hints[field.name])
            default = key.default or _default(field.default if field.default_factory is not dict else {}, kind)
            rows.append(f"| `{key.name or field.name}` | {kind} | {default} | {meanings[field.name]} |\n")
    return rows


def _docstrings(struct: type[Struct]) -> dict[str, str]:
    """The docstring below each field, as one line without its last full stop."""
    return {
        ast.unparse(field.target): " ".join(below.value.value.split()).removesuffix(".")
        for field, below in pairwise(ast.parse(inspect.getsource(struct)).body[0].body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _kind(key: Key, hint: object) -> str:
    """How a value is written, in the words of the page's table of values."""
    if kind := _KINDS_BY_READER.get(inspect.unwrap(key.reader)):
        return kind
    if get_origin(hint) in (Union, UnionType):
        (hint,) = set(get_args(hint)) - {NoneType}
    if get_origin(hint) is Literal:
        return _choices(hint)
    if get_origin(hint) is tuple and get_origin(get_args(hint)[0]) is Literal:
        return f"list of {_choices(get_args(hint)[0])}"
    return _KINDS_BY_TYPE.get(get_origin(hint) or hint, "table")


def _choices(literal: object) -> str:
    return ", ".join(f'`"{choice}"`' for choice in get_args(literal))


def _default(value: object, kind: str) -> str:
    if value in (None, "", (), {}):
        return ""
    if kind == "duration" and value:
        value = next(f"{value // size}{unit}" for unit, size in _DURATION_UNITS.items() if value % size == 0)
    return f"`{json.dumps(value)}`"
