"""The static types of the Python API's keywords. Type checkers need them spelled out, so they are generated too."""

from xce.model.attributes import Argument
from xce.model.spec import FIXED_FIELDS, KEYWORDS

PAGE = "src/xce/api/keywords.py"

_TYPES = {
    Argument.FLAG: "bool",
    Argument.TEXT: "str",
    Argument.INTEGER: "int",
    Argument.SECONDS: "Seconds",
    Argument.SIZE: "str",
    Argument.PATH: "PathLike",
    Argument.GPU_COUNT: "int",
    Argument.INDICES: "int | range | str",
    Argument.JOB_NAME: "str",
    Argument.JOBS: "Jobs",
}

_TEMPLATE = '''\
"""The keyword arguments of `Client.submit` and `Client.modify`, for type checkers.

Generated from `xce.model.spec` by `python -m tools.reference`. Do not edit.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from xce.api.options import Command, Jobs, PathLike, Seconds


class Changes(TypedDict, total=False):
    """The keywords of `Client.modify`. None leaves a setting at its default, or as it is."""

{changeable}
    mem: str | None  # the memory to reserve, in place of any that the requirement names
    extra_args: Sequence[str] | None  # any other options of bsub


class Options(Changes, total=False):
    """The keywords of `Client.submit`."""

{fixed}
    env: Mapping[str, str] | None  # added to the caller's environment


class JobArguments(Options, total=False):
    """One job of `Client.submit_many`."""

    command: Command | None
    script: PathLike | None
'''


def render() -> str:
    return _TEMPLATE.format(changeable=_annotations(fixed=False), fixed=_annotations(fixed=True))


def _annotations(*, fixed: bool) -> str:
    return "\n".join(
        f"    {name}: {_TYPES[each.keyword.type]} | None"
        for name, each in KEYWORDS.items()
        if (each.name in FIXED_FIELDS) == fixed
    )
