"""The text of `-h` and the man pages, both generated from a command's option table."""

import re
from collections.abc import Iterable, Iterator

from xce.commands.command import FAILURE, Command
from xce.commands.parsing import Option

EXAMPLES = {
    "bsub": (
        ("bsub -o out.%J ./work.sh", "run a program; its output goes to out.ID"),
        ("bsub -n 4 -M 8GB -W 2:00 ./work.sh", "with 4 slots, at most 8 GB and at most 2 hours"),
        ("bsub -R 'rusage[mem=8GB]' ./work.sh", "reserve 8 GB for it"),
        ("bsub < job.lsf", "run a script with #BSUB lines"),
        ("bsub -J 'a[1-9]' './work $LSB_JOBINDEX'", "run an array of nine jobs"),
        ("bsub -w 'done(a)' ./report.sh", "start when the job named a is done"),
        ("bsub -Is bash", "get a shell on an execution host"),
    ),
    "bjobs": (
        ("bjobs -a", "your jobs, with those that ended recently"),
        ("bjobs -p", "why your pending jobs wait"),
        ("bjobs -o 'jobid stat max_mem' -json 1", "chosen fields of job 1, for a program"),
    ),
    "bkill": (
        ("bkill 1", "end job 1"),
        ("bkill 0", "end all of your jobs"),
        ("bkill -s USR1 1", "send job 1 a signal"),
    ),
    "bmod": (
        ("bmod -W 4:00 1", "give job 1 a run limit of 4 hours"),
        ("bmod -wn 1", "remove its dependency"),
    ),
}

# Listed first, where a command has too many options to read through.
_COMMON = dict.fromkeys(("bsub", "bmod"), ("-J", "-q", "-n", "-R", "-M", "-W", "-gpu", "-o", "-e", "-w", "-K", "-Is"))
_IGNORED = "ignored: "


def help_text(command: Command) -> str:
    sections = dict(_sections(command))
    width = max(len(_synopsis(option)) for options in sections.values() for option in options)
    text = f"Usage: {_usage(command)}\n{command.summary}\n"
    if examples := EXAMPLES.get(command.name):
        text += "\nExamples:\n" + _two_columns(examples, max(len(line) for line, _ in examples))
    for title, options in sections.items():
        text += f"\n{title}:\n" + _two_columns([(_synopsis(option), _meaning(option)) for option in options], width)
    return text


def man_page(command: Command, version: str, related: Iterable[str]) -> str:
    """The page in man(7) markup. `related` are the commands to name under SEE ALSO."""
    first_clause = re.split(r"[.:]\s|\.$", " ".join(command.summary.split()))[0]
    lines = [
        f'.TH {command.name.upper()} 1 "" "XCE {version}" "XCE Manual"',
        ".nh",
        ".ad l",
        ".SH NAME",
        f"{command.name} \\- {_roff(first_clause[0].lower() + first_clause[1:])}",
        ".SH SYNOPSIS",
        _roff(_usage(command)),
        ".SH DESCRIPTION",
        _roff(command.summary),
    ]
    if examples := EXAMPLES.get(command.name):
        lines += [".SH EXAMPLES", *_tagged_paragraphs(examples)]
    for title, options in _sections(command):
        lines += [f".SH {title.upper()}", *_tagged_paragraphs((_synopsis(o), _meaning(o)) for o in options)]
    lines += [
        ".SH EXIT STATUS",
        f"On an error, the command prints the cause on standard error and exits with {FAILURE}.",
        ".SH SEE ALSO",
        ", ".join(f"\\fB{name}\\fR(1)" for name in related if name != command.name),
    ]
    return "\n".join(lines) + "\n"


def _usage(command: Command) -> str:
    return f"{command.name} [options] {command.operands}".rstrip()


def _sections(command: Command) -> Iterator[tuple[str, list[Option]]]:
    documented = {name: option for name, option in command.table.items() if option.help}
    common = [documented.pop(name) for name in _COMMON.get(command.name, ()) if name in documented]
    ignored = [documented.pop(name) for name, option in list(documented.items()) if option.help.startswith(_IGNORED)]
    if common:
        yield "Common options", common
    yield "Other options" if common else "Options", list(documented.values())
    if ignored:
        yield "Accepted and ignored", ignored


def _synopsis(option: Option) -> str:
    return f"{option.name} {option.value}".rstrip()


def _meaning(option: Option) -> str:
    return option.help.removeprefix(_IGNORED)


def _two_columns(rows: Iterable[tuple[str, str]], width: int) -> str:
    return "".join(f"  {left:<{width}}  {right}\n" for left, right in rows)


def _tagged_paragraphs(rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    for tag, text in rows:
        yield from (".TP", f"\\fB{_roff(tag)}\\fR", _roff(text))


_ROFF_ESCAPES = str.maketrans({"\\": "\\e", "-": "\\-", "'": "\\(aq", "`": "\\(ga", "~": "\\(ti", "^": "\\(ha"})


def _roff(text: str) -> str:
    """Escape one line, so that roff prints it literally and it can be pasted into a shell."""
    return "\\&" + " ".join(text.split()).translate(_ROFF_ESCAPES)
