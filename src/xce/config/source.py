"""Parses a configuration file's TOML, and finds the line of a key for error messages."""

import json
import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterator

from xce.config.values import Invalid, Table
from xce.model.errors import ConfigError
from xce.resreq.errors import point_at
from xce.util.encoding import decode

MAX_BYTES = 16 * 2**20

_PLACE = re.compile(r"(.*) \(at line (\d+), column (\d+)\)", re.DOTALL)
_CLOSERS = ("", "]", "]}", '"""', "'''")
_MAY_CLOSE = re.compile(r"""\]|\"\"\"|'''""")


class Source:
    """The text of a configuration file, and its name in error messages."""

    def __init__(self, data: bytes, name: str) -> None:
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{name}: a configuration may have {MAX_BYTES >> 20} MB; this one is larger")
        self._name = name
        self._lines = text_lines(data)

    def tables(self) -> Table:
        try:
            return tomllib.loads("\n".join([*self._lines, ""]))
        except RecursionError:
            raise ConfigError(f"{self._name}: lists or tables nest too deeply") from None
        except ValueError as error:
            place = _PLACE.fullmatch(str(error))
            if not place:
                raise ConfigError(f"{self._name}: not valid TOML: {error}") from None
            line, column = int(place[2]), int(place[3])
            hint = _hint(self._lines[line - 1], column - 1)
            caret = point_at(self._lines[line - 1], column - 1)
            raise ConfigError(f"{self._name}:{line}: not valid TOML: {place[1][:200]}{hint}\n{caret}") from None

    def error(self, invalid: Invalid) -> ConfigError:
        # tomllib keeps no positions, but a key's line is the first by which the file has that key.
        line = 1 + bisect_left(range(len(self._lines)), True, key=lambda last: self._has(invalid.path, last))
        keys = (key if re.fullmatch(r"[\w-]{1,80}", key) else json.dumps(key[:80]) for key in invalid.path)
        return ConfigError(f"{self._name}:{line}: {'.'.join(keys)}: {invalid}")

    def _has(self, path: tuple[str, ...], last: int) -> bool:
        """Whether the statements that begin on lines up to `last` define `path`."""
        for text in self._completions(last):
            try:
                value = tomllib.loads(text)
            except ValueError:
                continue
            for key in path:
                if not isinstance(value, dict):
                    break
                if key not in value:
                    return False
                value = value[key]
            return True
        return True

    def _completions(self, last: int) -> Iterator[str]:
        """The lines up to `last`, with what may end their last statement. Guessing spares a parse for each line."""
        start = "\n".join([*self._lines[: last + 1], ""])
        yield from (start + closer for closer in _CLOSERS)
        for end in range(last + 1, len(self._lines)):
            if _MAY_CLOSE.search(self._lines[end]):
                yield "\n".join(self._lines[: end + 1])


def text_lines(data: bytes) -> list[str]:
    """The lines of a file, however an editor saved it."""
    return re.split(r"\r*\n|\r", decode(data))


def _hint(line: str, place: int) -> str:
    if line[place : place + 1] in ("\xa0", "\u200b", "\u202f", "\u3000", "\ufeff"):
        return f"; this is the invisible character U+{ord(line[place]):04X}, not a plain space"
    if re.match(r"\s*\[\w+\.[\w.-]+\[", line):
        return '; a name with a range goes in quotes, as in [hosts."n[01-16]"]'
    if re.search(r"""=\s*(?!true\b|false\b)(?:[^\s\d"'\[{+-]|[\d.]+[A-Za-z])""", line):
        return "; text, sizes and durations go in straight quotes"
    return ""
