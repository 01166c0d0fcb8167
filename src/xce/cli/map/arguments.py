"""Parses the command line of `xce map`, with advice for the options of xargs and GNU parallel that it lacks."""

import os
import re
import shlex
from collections import deque
from collections.abc import Sequence

from xce.model.errors import XceError
from xce.worker.shepherd.placeholders import Template

_FLAGS = ("-0", "--null", "-k", "--keep-order", "--tag", "--dry-run", "--detach", "--json", "-h", "--help", "--version")
_IF_NOT_EMPTY = ("-r", "--no-run-if-empty")
_ITEMS_PER_RUN = ("-n", "-N", "-L", "--max-args")
_CONCURRENCY = ("-j", "-P", "--jobs")

_GROUPS_ADVICE = (
    "Each run takes one item, and costs little. For groups, run 'split -l 100 LIST part.' and then: "
    "xce map xargs -a {} COMMAND ::: part.*"
)
_COLUMNS_ADVICE = (
    'An item is one word. A script can split it: sh -c \'set -f; IFS=,; set -- $XCE_ITEM; COMMAND "$1" "$2"\''
)
_ADVICE = {
    "-i --replace": "Write {} for the item, or name another placeholder with -I",
    "-l --max-lines -s --max-chars -x -X --xargs": _GROUPS_ADVICE,
    "-d --delimiter": "Lines separate the items, or NULs with -0. For a comma: tr , '\\0' | xce map -0 COMMAND",
    "-C --colsep --csv --header --link --xapply": _COLUMNS_ADVICE,
    "-t -v -p --verbose --interactive --dryrun": "--dry-run prints the commands, and --tag names the item on each line",
    "--tagstring --tag-string": "--tag begins each line with its item",
    "--max-procs": "Write -j or -P",
    "--halt-on-error": "Write --halt now or --halt soon",
    "--bar --eta --progress": "Leave it out: a terminal always shows progress, rate and time left",
    "--will-cite --no-notice --group --quote --env --plain": "Leave it out: it is not needed",
    "-u --ungroup --lb --line-buffer": "Each item's output comes in one piece. Items that run long can write to files",
    "--joblog": "--json lists the failures, and --rerun ID runs what failed or never ran",
    "--resume --resume-failed --retry-failed": "--rerun ID runs what failed or never ran",
    "--results --files": "Have each item write a file: sh -c 'COMMAND {} > {#}.out'",
    "--pipe --pipepart --pipe-part --block": "Split the input first, and then: xce map sh -c 'COMMAND < {}' ::: part.*",
    "-S --sshlogin --sshloginfile --slf": "-m names the cluster's hosts that take part",
    "--memfree --load": "-R says what each item needs, as in -R 'rusage[mem=2G]' or -R 'select[ut<0.8]'",
    "--wd --workdir": "Items run in your directory. For another: env -C DIRECTORY COMMAND",
    "--nice": "Write nice before the command",
    "--shuf": "Shuffle the list first: shuf LIST | xce map COMMAND",
    "--delay": "-j limits how many items run at once",
    "--bg": "--detach leaves a sweep running",
}
_EQUIVALENTS = {option: advice for options, advice in _ADVICE.items() for option in options.split()}
_COLUMN = re.compile(r"(?<![^\s=/])\{[1-9](?:|\.|/|//|/\.)\}")  # after anything else, it may count in a pattern
_SLOT = re.compile(r"\{%\}|\{=.*=\}")


def normalize_argv(argv: Sequence[str]) -> list[str]:
    """Rewrite the arguments as separate options, then `--` and the command.

    The command begins at the first non-option.
    """
    options, rest = list[str](), deque(argv)
    while rest and rest[0].startswith("-") and rest[0] != "-" and (word := rest.popleft()) != "--":
        is_long = word.startswith("--")
        option, attached = word.partition("=")[::2] if is_long else (word[:2], word[2:])
        if option in _EQUIVALENTS:
            raise XceError(f"xce map has no {option}. {_EQUIVALENTS[option]}")
        if option in _FLAGS or option in _IF_NOT_EMPTY:
            options += [word if is_long else option] * (option in _FLAGS)
            rest.extendleft([f"-{attached}"] * bool(attached and not is_long))
        elif option == word and not rest:
            options.append(option)
        else:
            options += _with_value(option, rest.popleft() if option == word else attached)
    return [*options, "--", *rest] if rest else options


def _with_value(option: str, value: str) -> list[str]:
    if option in _ITEMS_PER_RUN:
        if value != "1":
            raise XceError("With -I {}, a command without {} gets no item" if value == "0" else _GROUPS_ADVICE)
        return []
    if option in _CONCURRENCY and value in ("+0", "100%"):
        return []
    if option in _CONCURRENCY and not value.isdecimal():
        raise XceError(f"{option} takes a number of items, not {value[:40]!r}. Without it, every free slot is used")
    return [f"{option}={value}"] if option.startswith("--") and value.startswith("-") else [option, value]


def split_items(argv: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
    """The command, and the items after ::: if that is there."""
    if "::::" in argv:
        raise XceError("xce map has no ::::. Write -a FILE before the command")
    if argv.count(":::") > 1 or ":::+" in argv or "::::+" in argv:
        raise XceError(
            f"A sweep has one list, so join the lists first, as with {{a,b}},{{1,2}} in bash. {_COLUMNS_ADVICE}"
        )
    at = argv.index(":::") if ":::" in argv else None
    return (argv, None) if at is None else (argv[:at], argv[at + 1 :])


def check_command(argv: tuple[str, ...], placeholder: str | None, *, has_programs: bool) -> None:
    if placeholder == "":
        raise XceError("-I needs a placeholder, as in -I %")
    if not argv and has_programs:
        return
    if not argv:
        raise XceError(
            "No command is given. Example: xce map --items 1-10 echo {}. To run each line as a command: sh -c 'eval {}'"
        )
    template = Template(list(map(os.fsencode, argv)), os.fsencode(placeholder or ""))
    if not has_programs and " " in argv[0].strip() and not os.path.exists(argv[0]):
        script = shlex.quote(" ".join([*argv, *["{}"] * template.appends_item]))
        raise XceError(f"No shell reads the command. Give its words one by one, or write: sh -c {script}")
    for word in () if placeholder else argv:
        if found := _SLOT.search(word):
            advice = "Work it out in sh -c '...'"
            if found[0] == "{%}":
                advice = "{#} is the item's number, and -R 'rusage[ngpus_physical=1]' gives it a GPU of its own"
            raise XceError(f"xce map has no {found[0][:40]}. {advice}. With -I {{}}, it is left as it is")
        if template.appends_item and (found := _COLUMN.search(word)):
            raise XceError(f"xce map has no {found[0]}; write {{}}. {_COLUMNS_ADVICE}")
