"""Builds the requests that submit jobs and sweeps for the Python API."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from xce.api import sweeps
from xce.api.connection import Connection, error_from
from xce.api.keywords import JobArguments
from xce.api.options import (
    PathLike,
    SweepOptions,
    check_names,
    condition,
    encode_keywords,
    extra_args,
    limit_seconds,
    size,
)
from xce.client.command import submission_key
from xce.client.wire import pack_text
from xce.commands import values
from xce.model.errors import XceError
from xce.model.items import Items, parse_ranges
from xce.model.spec import MAX_SCRIPT_BYTES
from xce.protocol.sweeps import SweepSubmission
from xce.resreq import with_memory

_KNOWN = JobArguments.__optional_keys__
_STATUS_START = 512  # bytes; the umask is on the second line


def submit(connection: Connection, jobs: Iterable[Mapping[str, Any]]) -> list[int]:
    """Submit the jobs in one request, which carries each distinct script and set of variables once."""
    scripts: dict[str, int] = {}
    variables: dict[tuple[tuple[str, str], ...], int] = {}
    rows = []
    for job in jobs:
        check_names(job, _KNOWN)
        keywords, options = encode_keywords(job), extra_args(job)
        command, script, added = job.get("command"), job.get("script"), job.get("env")
        command = [command] if isinstance(command, os.PathLike) else command
        command = os.fsdecode(command) if isinstance(command, bytes) else command
        words = [] if command is None else [command] if isinstance(command, str) else list(map(_word, command))
        if script is not None:
            script = os.fspath(script)
            if isinstance(command, str):
                raise TypeError("With a script, the command is a list of its arguments")
            words = [script, *words]
        elif len(words) == 1 and not isinstance(command, str):
            words = [shlex.quote(words[0])]  # to bsub, a single word is shell text
        pairs = tuple((name, _word(value)) for name, value in added.items()) if added else None
        script_index = None if script is None else scripts.setdefault(script, len(scripts))
        variables_index = pairs and variables.setdefault(pairs, len(variables))
        rows.append(
            (list(map(pack_text, options)), list(map(pack_text, words)), script_index, variables_index, keywords)
        )
    reply = connection.ask(
        "submit_jobs",
        key=submission_key(),
        jobs=rows,
        scripts=[_read(path) for path in scripts],
        variables=[_packed(pairs) for pairs in variables],
        environment=_packed(os.environ.items()),
        cwd=pack_text(_cwd()),
        umask=_umask(),
    )
    ids: list[int] = reply["ids"]
    if "refusal" in reply:
        error = error_from(reply["refusal"])
        error.submitted = tuple(ids)
        if len(rows) > 1:
            error.add_note(f"The job at index {reply['place']} was refused; {len(ids):,} were submitted.")
        raise error
    return ids


def submit_sweep(
    connection: Connection, command: Sequence[PathLike], items: Iterable[object], options: SweepOptions
) -> int:
    if isinstance(command, str) or isinstance(items, str):
        raise TypeError("A sweep takes a list of words and a list of items, as in (['gzip', '{}'], files)")
    check_names(options, SweepOptions.__optional_keys__)
    run_limit, requirement, mem_limit = options.get("run_limit"), options.get("requirement"), options.get("mem_limit")
    requirements: tuple[str, ...] = (requirement,) if requirement else ()
    if (mem := options.get("mem")) is not None:
        requirements = with_memory(list(map(values.requirement, requirements)), values.memory(size(mem), "mem"))
    sweep = SweepSubmission(
        tuple(map(_bytes, command)),
        os.fsencode(_cwd()),
        b"\0".join(map(b"=".join, os.environb.items())),
        _umask(),
        requirements=requirements,
        queue=options.get("queue") or "",
        project=options.get("project") or "",
        application=options.get("application") or "",
        name=options.get("name") or "",
        dependency=condition(options.get("after") or "") or None,
        retries=options.get("retries") or 0,
        timeout=None if run_limit is None else limit_seconds(run_limit),
        mem_limit=None if mem_limit is None else values.memory(size(mem_limit)),
        at_once=options.get("at_once"),
    )
    if isinstance(items, range) and items and items.start >= 0 and items.step > 0:
        return sweeps.submit(connection, sweep, parse_ranges(f"{items.start}-{items[-1]}:{items.step}"))
    return sweeps.submit(connection, sweep, Items.of(map(_bytes, items)))


def _packed(variables: Iterable[tuple[str, str]]) -> dict[str, str]:
    given = dict(variables)
    if all(map(str.isascii, chain(given, given.values()))):
        return given
    return {pack_text(name): pack_text(value) for name, value in given.items()}


def _bytes(value: object) -> bytes:
    return os.fsencode(_word(value))


def _word(value: object) -> str:
    if value is None:
        raise TypeError("None cannot be an argument, an item or a variable's value")
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_SCRIPT_BYTES + 1).decode("latin-1")
    except OSError as error:
        raise XceError(f"{path}: {error.strerror}") from None


def _cwd() -> str:
    try:
        return os.getcwd()
    except OSError:
        return os.environ.get("PWD", "/")


def _umask() -> int:
    """Read the umask from /proc, because `os.umask` would briefly change it for every thread."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        mask = file.read(_STATUS_START).partition(b"\nUmask:")[2].partition(b"\n")[0]
    return int(mask, 8) if mask else 0o022
