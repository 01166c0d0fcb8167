"""Parses a command line in LSF's style: `-n 16`, `-n16`, `-noheader`, `-aJ NAME`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from xce.model.errors import XceError
from xce.util.text import suggestion

# Typographic dashes from word processors, in UTF-8 and as undecoded Windows-1252 bytes.
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212\udc96\udc97"

# Other schedulers' option names, which would otherwise parse as a short option with an attached value.
_FOREIGN = {
    **dict.fromkeys(("mem", "memory"), "-M"),
    **dict.fromkeys(("time", "walltime"), "-W"),
    **dict.fromkeys(("queue", "partition"), "-q"),
    **dict.fromkeys(("name", "job-name"), "-J"),
    **dict.fromkeys(("cpus", "ntasks", "np"), "-n"),
    **dict.fromkeys(("user", "mail"), "-u"),
    "output": "-o",
    "error": "-e",
    "project": "-P",
    "Project": "-P",
    "Group": "-G",
}
_NAME_LIKE = re.compile(r"[A-Za-z_-]+(?:=.*)?")


@dataclass(frozen=True, slots=True)
class Option:
    """The declaration of one command-line option."""

    name: str
    value: str  # what the help calls its value; empty for a flag
    help: str
    takes_names: bool = False  # whether attached letters, as in `-qshort`, are a value rather than a typo
    is_supported: bool = field(default=True, kw_only=True)  # false: only LSF has it


class ParsedOption(NamedTuple):
    """One option and its value, as read from a command line or a #BSUB line."""

    name: str
    value: str = ""
    line: int = 0  # in a script; 0 on the command line


def is_option(word: str) -> bool:
    return len(word) > 1 and (word[0] == "-" or word[0] in DASHES)


def supported(table: Mapping[str, Option]) -> list[str]:
    return [name for name, option in table.items() if option.is_supported]


def parse_argv(argv: list[str], table: Mapping[str, Option], *, mixed: bool) -> tuple[list[ParsedOption], list[str]]:
    """Split `argv` into options and operands. Unless `mixed`, the first operand ends the options."""
    options: list[ParsedOption] = []
    operands: list[str] = []
    index = 0
    while index < len(argv) and argv[index] != "--":
        if is_option(argv[index]):
            found, index = parse_option(argv, index, table)
            options += found
        elif mixed:
            operands.append(argv[index])
            index += 1
        else:
            return options, argv[index:]
    return options, operands + argv[index + 1 :]


def parse_option(argv: list[str], index: int, table: Mapping[str, Option]) -> tuple[list[ParsedOption], int]:
    """Parse the options in `argv[index]`. Return them and the index of the next unread argument."""
    word = "-" + argv[index][1:]
    parts = _split("-h" if word == "--help" else word, table)
    if parts is None:
        raise XceError(f"{clip(word)}: Illegal option{_advice(word, table)}")
    for part in parts:
        if not table[part.name].is_supported:
            raise XceError(f"{part.name}: LSF has this option, but XCE does not support it. See -h")
    option, value = table[parts[-1].name], parts[-1].value
    if value or not option.value:
        return parts, index + 1
    if index + 1 == len(argv) or ((following := table.get(argv[index + 1])) and following.is_supported):
        raise XceError(f"{option.name} needs a value: {option.name} {option.value}")
    return [*parts[:-1], ParsedOption(option.name, argv[index + 1])], index + 2


def _split(word: str, table: Mapping[str, Option]) -> list[ParsedOption] | None:
    flags: list[ParsedOption] = []
    if word not in table and word[1:].partition("=")[0] in _FOREIGN:
        return None
    while word not in table:
        for size in range(min(len(word), 16) - 1, 1, -1):
            option, value = table.get(word[:size]), word[size:]
            if option and option.value and value.strip() and (option.takes_names or not _NAME_LIKE.fullmatch(value)):
                return [*flags, ParsedOption(option.name, value.lstrip())]
        flag = table.get(word[:2])
        if flag is None or flag.value or flag.name in ("-h", "-V") or len(flags) == len(table):
            return None
        flags.append(ParsedOption(flag.name))
        word = "-" + word[2:]
    return [*flags, ParsedOption(word)]


def _advice(word: str, table: Mapping[str, Option]) -> str:
    bare = word.lstrip("-").partition("=")[0]
    if _FOREIGN.get(bare) in supported(table):
        return f"; did you mean {_FOREIGN[bare]}?"
    return suggestion("-" + bare, supported(table))


def clip(text: str, size: int = 60) -> str:
    """Shorten a user's text for an error message."""
    return text if len(text) <= size else text[: size - 3] + "..."
