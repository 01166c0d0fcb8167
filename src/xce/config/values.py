"""Readers of TOML values. Each takes what was written and returns what it means, or raises `Invalid`."""

import math
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import wraps
from typing import Any, TypeVar, get_args

from xce.config.times import parse_duration, parse_windows
from xce.model.container import IMAGE_VARIABLE, RUNTIMES, Container
from xce.model.errors import XceError
from xce.model.hooks import signal_named
from xce.model.job_groups import checked_path
from xce.resreq import ResreqError, parse_size
from xce.resreq.errors import did_you_mean, either, quote
from xce.resreq.names import FIXED_POINT, MB
from xce.resreq.units import MAX_AMOUNT

T = TypeVar("T")
Reader = Callable[[object], T]
Table = dict[str, Any]

MAX_WHOLE = 10**9
MAX_NUMBER = MAX_AMOUNT // FIXED_POINT

_NAME = re.compile(r"\w[\w.@+$-]{0,254}")


class Invalid(Exception):
    """A wrong key or value. `path` grows as the error passes out through the tables that hold it."""

    def __init__(self, message: str, *path: str) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def under(*path: str) -> Iterator[None]:
    """Report any error in the block as one of the key at `path`."""
    try:
        yield
    except Invalid as error:
        error.path = path + error.path
        raise
    except (ValueError, ResreqError) as error:
        raise Invalid(str(error), *path) from None


def unknown(what: str, word: str, valid: Collection[str], *path: str) -> Invalid:
    listed = f" Expected {either(valid)}." if 0 < len(valid) <= 24 else ""
    return Invalid(f"unknown {what} {quote(word)}.{did_you_mean(word, valid) or listed}", *path)


def expected(wanted: str, value: object) -> Invalid:
    kinds = {dict: "a table", list: "a list", bool: str(value is True).lower()}
    found = quote(value) if isinstance(value, str) else kinds.get(type(value)) or str(value)[:60]
    return Invalid(f"expected {wanted}, not {found}")


def table(value: object) -> Table:
    if not isinstance(value, dict):
        raise expected("a table", value)
    return value


def record(fields: Mapping[str, Reader[Any]]) -> Reader[Table]:
    """A table with fixed keys, all optional."""

    def read(value: object) -> Table:
        result = {}
        for key, item in table(value).items():
            if key not in fields:
                raise unknown("key", key, fields, key)
            with under(key):
                result[key] = fields[key](item)
        return result

    return read


def named(reader: Reader[T], value: object) -> dict[str, T]:
    """A table whose keys are names of the site's choosing."""
    result = {}
    for key, item in table(value).items():
        with under(key):
            result[name(key)] = reader(item)
    return result


def many(reader: Reader[T]) -> Reader[tuple[T, ...]]:
    """A list, or one value that stands for a list of one."""
    return lambda value: tuple(dict.fromkeys(map(reader, value if isinstance(value, list) else [value])))


def one_of(what: str, valid: Collection[str]) -> Reader[str]:
    def read(value: object) -> str:
        if text(value) not in valid:
            raise unknown(what, text(value), valid)
        return text(value)

    return read


def choice(what: str, literal: object) -> Reader[str]:
    """One of the values of a `Literal` type."""
    return one_of(what, get_args(literal))


def or_false(reader: Reader[T]) -> Reader[T | None]:
    """A value, or `false` to turn the setting off."""

    @wraps(reader)
    def read(value: object) -> T | None:
        return None if value is False else reader(value)

    return read


def whole(least: int = 0, most: int = MAX_WHOLE) -> Reader[int]:
    def read(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            quoted = isinstance(value, str) and value.isdigit()
            raise expected("a number without quotes" if quoted else f"a whole number from {least:,} to {most:,}", value)
        return value

    return read


def job_group(value: object) -> str:
    try:
        return checked_path(text(value))
    except XceError as error:
        raise Invalid(str(error).rpartition(": ")[2].replace("one is", "a job group is")) from None


def real(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= MAX_NUMBER:
        raise expected(f"a number of at most {MAX_NUMBER:.0e}", value)
    return float(value)


def positive(reader: Reader[float]) -> Reader[float]:
    @wraps(reader)
    def read(value: object) -> float:
        if reader(value) <= 0:
            raise expected("more than zero", value)
        return reader(value)

    return read


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise expected("true or false", value)
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise expected("text in quotes", value)
    return value


def name(value: object) -> str:
    if not _NAME.fullmatch(text(value)):
        raise expected("a name of letters, digits, dots, dashes and underscores", value)
    return text(value)


def word(value: object) -> str:
    if len(text(value).split()) != 1:
        raise expected("one word", value)
    return text(value).strip()


def name_or_number(value: object) -> str:
    return name(str(value) if type(value) is int else value)


def unix_group(value: object) -> str:
    """Any text, since directory services have names such as `domain users`."""
    if not text(value):
        raise expected("the name of a UNIX group", value)
    return text(value)


def absolute_path(value: object) -> str:
    if not text(value).startswith("/"):
        raise expected('an absolute path, such as "/bin/bash"', value)
    return text(value)


def command(value: object) -> str:
    if not text(value).strip():
        raise expected("a shell command", value)
    return text(value).strip()


def arguments(value: object) -> tuple[str, ...]:
    """A command's arguments: a list, or text that is split as a shell would."""
    try:
        return tuple(map(text, value) if isinstance(value, list) else shlex.split(text(value)))
    except ValueError:
        raise expected("arguments with every quotation mark closed", value) from None


def signal_or_command(value: object) -> str:
    written = command(value)
    if re.fullmatch(r"SIG[A-Z0-9]+|[0-9]+|CHKPNT", written) and signal_named(written) is None:
        raise expected('the name of a signal, such as "SIGTSTP", or a shell command', value)
    return written


def container(value: object) -> Container:
    given = record({"runtime": _runtime, "image": _image, "options": _runtime_options})(value)
    if missing := [key for key in ("runtime", "image") if key not in given]:
        raise Invalid(f"a container needs {missing[0]!r}")
    return Container(**given)


def _runtime(value: object) -> str:
    written = text(value)
    one_of("container runtime", RUNTIMES)(os.path.basename(written) if os.path.isabs(written) else written)
    return written


def _image(value: object) -> str:
    if not text(value).strip() or text(value).startswith("-"):
        raise expected("the name or the path of an image", value)
    if "$" in Container("", text(value)).with_users_image("image").image:
        raise Invalid(f"the only variable that an image may hold is ${IMAGE_VARIABLE}")
    return text(value)


def _runtime_options(value: object) -> tuple[str, ...]:
    options = arguments(value)
    if relative := [option for option in options if option.startswith("@") and not os.path.isabs(option[1:])]:
        raise expected("@ and the absolute path of a script", relative[0])
    return options


def cpu_share(value: object) -> float:
    if not 0 < real(value) <= 1:
        raise expected("a share of the CPU, above 0 and at most 1, or false", value)
    return real(value)


def size(value: object) -> int:
    return parse_size(_written(value, 'a size such as "16G"'))


def amount(value: object) -> float:
    """An amount of a site's resource. A size counts MB, as it does in a requirement."""
    if isinstance(value, str):
        return size(value) / MB
    if real(value) < 0:
        raise expected("zero or more", value)
    return real(value)


def duration(value: object) -> float:
    return parse_duration(_written(value, 'a duration such as "10m"'))


def whole_seconds(value: object) -> int:
    return math.ceil(positive(duration)(value))


def retention_period(value: object) -> float:
    """At least a minute: a client needs time to fetch a result, or to repeat a submission whose reply it lost."""
    if duration(value) < 60:
        raise expected('a duration of a minute or more, such as "30d"', value)
    return duration(value)


def windows(value: object) -> tuple[tuple[int, int], ...]:
    return parse_windows(many(text)(value))


def date_time(value: object) -> float:
    """Seconds since the epoch, from TOML's date and time, with or without quotes. Without a zone it is local time."""
    try:
        return (value if isinstance(value, datetime) else datetime.fromisoformat(text(value))).timestamp()
    except (Invalid, ValueError, OverflowError):
        raise expected("a date and time such as 2030-01-31 18:00:00", value) from None


def _written(value: object, wanted: str) -> str:
    if type(value) not in (str, int, float):
        raise expected(wanted, value)
    return str(value)


names = many(name)
priority = whole(-MAX_WHOLE)
shares = positive(real)
exit_codes = many(whole(1, 255))
