"""The format of an esub's files: `NAME=value` lines, which a shell can source and a program can read line by line."""

import re
from collections.abc import Iterable, Iterator, Mapping

from xce.commands.parsing import clip
from xce.model.errors import XceError

Value = str | int | bool | None  # True is written as Y, and None as SUB_RESET

MAX_ASSIGNMENTS = 2000

_RESET = "SUB_RESET"
_NEWLINE = "${IFS#??}"  # a shell expands it to a newline. A literal one would let a value pass for further lines
_SPECIAL = re.compile(r'["\\$`\n]')
_ESCAPED = re.compile(r'\\(["\\$`])|' + re.escape(_NEWLINE))
_SKIPPED = re.compile(r"(?:\s++|#[^\n]*+)*+")
_NAME = re.compile(r"(?:export[ \t]+)?([A-Za-z_][A-Za-z0-9_]*+)[ \t]*=[ \t]*")
# Scripts seldom escape the quotes inside a value, so only one at the end of a line closes it.
_QUOTED = re.compile(r'"((?:[^"\\]++|\\.|"(?![ \t\r]*+(?:\n|$)))*+)"', re.DOTALL)


def as_text(value: Value) -> str:
    """The value that a shell has after it has sourced the file."""
    return _RESET if value is None else "Y" if value is True else str(value)


def write_assignments(values: Mapping[str, Value]) -> str:
    return "".join(
        f'{name}="{_escape(value)}"\n' if isinstance(value, str) else f"{name}={as_text(value)}\n"
        for name, value in values.items()
    )


def read_assignments(text: str, given: Mapping[str, Value]) -> dict[str, str | None]:
    """Read a file that an esub has written. The last assignment to a name wins, and None stands for SUB_RESET.

    `given` is what the esub was given. Scripts copy those values with or without their escapes, as in
    `echo "LSB_SUB_COMMAND_LINE=\\"nice $LSB_SUB_COMMAND_LINE\\""`, and either way they are read back unchanged.
    """
    if "\0" in text:
        raise XceError("It holds a NUL character")
    special = {name: value for name, value in given.items() if isinstance(value, str) and _SPECIAL.search(value)}
    forms = {name: ((_escape(value), value), (value, value)) for name, value in special.items()}
    all_forms = sorted((form for pair in forms.values() for form in pair), key=lambda form: -len(form[0]))
    return dict(_assignments(text.removeprefix("\ufeff") + "\n", forms, all_forms))


_Forms = Iterable[tuple[str, str]]  # each a way in which a given value may be written, and that value


def _assignments(text: str, forms: Mapping[str, _Forms], all_forms: _Forms) -> Iterator[tuple[str, str | None]]:
    end = 0
    for _ in range(MAX_ASSIGNMENTS + 1):
        skipped = _SKIPPED.match(text, end)
        assert skipped
        if (start := skipped.end()) == len(text):
            return
        name, value = _NAME.match(text, start), None
        if name and not text.startswith('"', name.end()):
            value, end = _unquoted(text, name.end(), forms.get(name[1], ()))
        elif name and (found := _quoted(text, name.end(), all_forms)):
            value, end = found
        else:
            expected = "The quote is not closed" if name else "Expected NAME=value"
            line = text[start : text.index("\n", start)].rstrip()
            raise XceError(f"Line {text.count(chr(10), 0, start) + 1}: {expected}: {clip(line)}")
        yield name[1], None if value == _RESET else value
    raise XceError(f"It may have {MAX_ASSIGNMENTS:,} assignments")


def _quoted(text: str, start: int, forms: _Forms) -> tuple[str, int] | None:
    """The value whose opening quote is at `start`, and where it ends."""
    line_end = text.index("\n", start)
    for written, value in forms:
        if (place := text.find(written, start + 1, line_end + len(written))) >= 0:
            after = place + len(written)
            end = text.find("\n", after)
            if (rest := text[after:end].rstrip()).endswith('"'):
                return _unescape(text[start + 1 : place]) + value + _unescape(rest[:-1]), end
    match = _QUOTED.match(text, start)
    return (_unescape(match[1]), match.end()) if match else None


def _unquoted(text: str, start: int, forms: _Forms) -> tuple[str, int]:
    """The value that is the rest of the line, and where it ends."""
    copied = next((value for _, value in forms if text.startswith(value + "\n", start)), None)
    if copied is not None:
        return copied, start + len(copied)
    end = text.index("\n", start)
    value = text[start:end].rstrip()
    return value[1:-1] if re.fullmatch(r"'[^']*'", value) else value, end


def _escape(value: str) -> str:
    return _SPECIAL.sub(lambda match: _NEWLINE if match[0] == "\n" else "\\" + match[0], value)


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: match[1] or "\n", text)
