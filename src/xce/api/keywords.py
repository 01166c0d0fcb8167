"""The keyword arguments of `Client.submit` and `Client.modify`, for type checkers.

Generated from `xce.model.spec` by `python -m tools.reference`. Do not edit.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from xce.api.options import Command, Jobs, PathLike, Seconds


class Changes(TypedDict, total=False):
    """The keywords of `Client.modify`. None leaves a setting at its default, or as it is."""

    queue: str | None
    project: str | None
    tasks: int | None
    requirement: str | None
    gpus: int | None
    run_limit: Seconds | None
    mem_limit: str | None
    application: str | None
    reservation: str | None
    cwd: PathLike | None
    stdout: PathLike | None
    stderr: PathLike | None
    name: str | None
    after: Jobs | None
    keep_mem: bool | None
    mem: str | None  # the memory to reserve, in place of any that the requirement names
    extra_args: Sequence[str] | None  # any other options of bsub


class Options(Changes, total=False):
    """The keywords of `Client.submit`."""

    array: int | range | str | None
    hold: bool | None
    env: Mapping[str, str] | None  # added to the caller's environment


class JobArguments(Options, total=False):
    """One job of `Client.submit_many`."""

    command: Command | None
    script: PathLike | None
