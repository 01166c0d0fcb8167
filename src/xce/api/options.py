"""Keyword arguments as the words of bsub and bmod, which the daemon then reads."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from math import ceil, inf
from typing import Any, TypedDict

from xce.model.errors import XceError
from xce.model.indices import Indices
from xce.protocol import views
from xce.util.text import nearest

PathLike = str | os.PathLike[str]
Command = PathLike | Sequence[PathLike]  # shell text, a program, or a program and its arguments
JobLike = int | str | views.Job  # 7, "7[3]" or "7[3-9]"
Jobs = JobLike | Iterable[JobLike]
Seconds = float | timedelta


class Changes(TypedDict, total=False):
    """None leaves a setting at its default, or as it is."""

    name: str | None
    queue: str | None
    project: str | None
    tasks: int | None
    requirement: str | None
    gpus: int | None
    mem_limit: str | None  # "4GB"
    run_limit: Seconds | None
    after: Jobs | None  # jobs that must succeed first, or a condition as for -w
    cwd: PathLike | None
    stdout: PathLike | None
    stderr: PathLike | None
    extra_args: Sequence[str] | None  # any other words of bsub


class Options(Changes, total=False):
    array: int | range | str | None  # 100 is 1 to 100
    hold: bool | None
    env: Mapping[str, str] | None  # added to the caller's


class Submission(Options, total=False):
    command: Command | None
    script: PathLike | None


class SweepOptions(TypedDict, total=False):
    name: str | None
    queue: str | None
    project: str | None
    requirement: str | None
    after: Jobs | None
    at_once: int | None
    # For each item:
    retries: int | None
    run_limit: Seconds | None
    mem_limit: str | None


def seconds_in(length: Seconds) -> float:
    if not isinstance(length, int | float | timedelta):
        raise TypeError(f"A length of time is seconds or a timedelta, not {length!r}")
    return length.total_seconds() if isinstance(length, timedelta) else length


def limit_seconds(limit: Seconds) -> int:
    """Rounded up, since a limit of 0 would end the job as it starts."""
    if not 0 < (seconds := seconds_in(limit)) < inf:
        raise ValueError(f"run_limit must be more than 0 and finite, or None; not {limit!r}")
    return ceil(seconds)


def _text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"A name or a requirement is one text, not {text!r}")
    return text


def size(text: str) -> str:
    if not isinstance(text, str):  # a number is MB to bsub, and bytes in a Job
        raise TypeError(f"mem_limit takes a size such as '4GB', not {text!r}")
    return text


def condition(after: Jobs) -> str:
    return after if isinstance(after, str) else " && ".join(f"done({label})" for label in labels_of(after))


def _indices(array: int | range | str) -> str:
    if not isinstance(array, int | range | str):
        raise TypeError(f"array takes a count, a range or text such as '1-9,20', not a {type(array).__name__}")
    if not isinstance(array, range):
        return array if isinstance(array, str) else f"1-{array}"
    if not array:
        raise XceError("An array needs at least one index")
    return str(Indices(((min(array[0], array[-1]), max(array[0], array[-1]), abs(array.step)),)))


_WORDS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "queue": ("-q", _text),
    "project": ("-P", _text),
    "tasks": ("-n", str),
    "requirement": ("-R", _text),
    "gpus": ("-gpu", lambda count: f"num={count}" if count else ""),
    "mem_limit": ("-M", size),
    "run_limit": ("-W", lambda limit: f"{limit_seconds(limit) / 60:f}"),
    "after": ("-w", condition),
    "cwd": ("-cwd", os.fspath),
    "stdout": ("-o", os.fspath),
    "stderr": ("-e", os.fspath),
}


def check_names(given: Mapping[str, Any], known: frozenset[str]) -> None:
    if not given.keys() <= known:
        wrong = min(given.keys() - known)
        close = nearest(wrong, known)
        raise TypeError(f"There is no option {wrong!r}" + (f"; did you mean {close!r}?" if close else ""))


def words_of(given: Mapping[str, Any], known: frozenset[str]) -> list[str]:
    check_names(given, known)
    words: list[str] = []
    for name, value in given.items():
        if value is not None and name in _WORDS:
            option, write = _WORDS[name]
            if text := write(value):
                words += option, text
    name, array, others = given.get("name") or "", given.get("array"), given.get("extra_args") or ()
    if array is not None:
        words += "-J", f"{name}[{_indices(array)}]"
    elif name:
        words += "-J", str(name)
    if given.get("hold"):
        words.append("-H")
    if isinstance(others, str):
        raise TypeError(f"extra_args takes a list of words, such as {others.split()!r}")
    return [*words, *map(str, others)]


def label_of(job: JobLike) -> str:
    label = job.label if isinstance(job, views.Job) else str(job)
    # To bkill, 0 is every job of the user, and a leading dash begins an option.
    if not re.match(r"0*[1-9][0-9]{0,17}(\[|$)", label):
        raise XceError(f"{label[:60]}: Illegal job ID")
    return label


def is_one(jobs: Jobs) -> bool:
    return isinstance(jobs, str) or not isinstance(jobs, Iterable)


def labels_of(jobs: Any) -> list[str]:
    return [label_of(job) for job in ([jobs] if is_one(jobs) else jobs)]


def id_of(job: JobLike) -> int:
    """Of an element, its array's."""
    return int(label_of(job).partition("[")[0])
