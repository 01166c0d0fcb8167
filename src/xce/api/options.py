"""The types of the Python API's arguments, and their conversion to the values that a request carries."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from math import ceil, inf
from typing import Any, TypedDict

from xce.client.wire import pack_text
from xce.model.attributes import Argument
from xce.model.errors import XceError
from xce.model.indices import Indices
from xce.model.spec import KEYWORDS
from xce.protocol import views
from xce.util.text import nearest

PathLike = str | os.PathLike[str]
Command = PathLike | Sequence[PathLike]  # shell text, a program, or a program and its arguments
JobLike = int | str | views.Job  # 7, "7[3]" or "7[3-9]"
Jobs = JobLike | Iterable[JobLike]
Seconds = float | timedelta


class SweepOptions(TypedDict, total=False):
    """The keywords of `Client.submit_sweep`."""

    name: str | None
    queue: str | None
    project: str | None
    application: str | None
    requirement: str | None
    mem: str | None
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
    """A time limit in whole seconds. It is rounded up, since a limit of 0 would end the job as it starts."""
    if not 0 < (seconds := seconds_in(limit)) < inf:
        raise ValueError(f"run_limit must be more than 0 and finite, or None; not {limit!r}")
    return ceil(seconds)


def _text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"A name or a requirement is one text, not {text!r}")
    return text


def size(text: str) -> str:
    if not isinstance(text, str):  # a number is MB to bsub, and bytes in a Job
        raise TypeError(f"mem and mem_limit take a size such as '4GB', not {text!r}")
    return text


def condition(after: Jobs) -> str:
    """The dependency condition for `after`: one as for bsub -w, or jobs that must all succeed first."""
    return after if isinstance(after, str) else " && ".join(f"done({label})" for label in labels_of(after))


def _indices(array: int | range | str) -> str:
    """An array's indices as text. A number n stands for 1 to n."""
    if not isinstance(array, int | range | str):
        raise TypeError(f"array takes a count, a range or text such as '1-9,20', not a {type(array).__name__}")
    if not isinstance(array, range):
        return array if isinstance(array, str) else f"1-{array}"
    if not array:
        raise XceError("An array needs at least one index")
    return str(Indices(((min(array[0], array[-1]), max(array[0], array[-1]), abs(array.step)),)))


def _integer(number: object) -> int | str:
    """Anything but an int is sent as text, for the daemon to check: `tasks="2,4"` is valid."""
    return number if type(number) is int and abs(number) < 2**63 else str(number)


# Each returns the value to send, or "" to send none.
_ENCODERS: dict[Argument, Callable[[Any], str | int | bool]] = {
    Argument.FLAG: lambda is_set: bool(is_set) or "",
    Argument.TEXT: _text,
    Argument.INTEGER: _integer,
    Argument.SECONDS: lambda limit: _integer(limit_seconds(limit)),
    Argument.SIZE: size,
    Argument.PATH: os.fspath,
    Argument.GPU_COUNT: lambda count: _integer(count) if count else "",
    Argument.INDICES: lambda array: _indices(array) or " ",  # empty text is an error, not the absence of an array
    Argument.JOB_NAME: lambda name: str(name or ""),
    Argument.JOBS: condition,
}
_KEYWORD_ENCODERS = {name: _ENCODERS[each.keyword.type] for name, each in KEYWORDS.items() if each.keyword}
_KEYWORD_ENCODERS["mem"] = lambda text: size(text) or " "  # empty text is an error


def check_names(given: Mapping[str, Any], known: frozenset[str]) -> None:
    if not given.keys() <= known:
        wrong = min(given.keys() - known)
        close = nearest(wrong, known)
        raise TypeError(f"There is no option {wrong!r}" + (f"; did you mean {close!r}?" if close else ""))


def encode_keywords(given: Mapping[str, Any]) -> dict[str, str | int | bool]:
    """The job attributes among a call's keyword arguments, as a request carries them."""
    keywords = {}
    for name, value in given.items():
        if value is not None and name in _KEYWORD_ENCODERS and (encoded := _KEYWORD_ENCODERS[name](value)) != "":
            keywords[name] = pack_text(encoded) if isinstance(encoded, str) else encoded
    return keywords


def extra_args(given: Mapping[str, Any]) -> list[str]:
    """The bsub options among a call's keyword arguments, which the daemon parses."""
    words = given.get("extra_args") or ()
    if isinstance(words, str):
        raise TypeError(f"extra_args takes a list of words, such as {words.split()!r}")
    return list(map(str, words))


def label_of(job: JobLike) -> str:
    """A job's id as text, with any array indices."""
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
    """A job's id. An element has its array's."""
    return int(label_of(job).partition("[")[0])
