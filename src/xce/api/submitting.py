"""Many jobs as one request."""

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from xce.api.link import Link, error_from
from xce.api.options import Submission, words_of
from xce.client.command import submission_key
from xce.model.errors import XceError
from xce.model.spec import MAX_SCRIPT_BYTES

_KNOWN = Submission.__optional_keys__


def submit(link: Link, jobs: Iterable[Mapping[str, Any]]) -> list[int]:
    scripts: dict[str, int] = {}
    variables: dict[tuple[tuple[str, str], ...], int] = {}
    rows = []
    for job in jobs:
        options, command, script, added = words_of(job, _KNOWN), job.get("command"), job.get("script"), job.get("env")
        words = [] if command is None else [command] if isinstance(command, str) else list(map(_word, command))
        if script is not None:
            script = os.fspath(script)
            if isinstance(command, str):
                raise TypeError("With a script, the command is a list of its arguments")
            words = [script, *words]
        elif len(words) == 1 and not isinstance(command, str):
            words = [shlex.quote(words[0])]  # to bsub, a single word is shell text
        pairs = tuple((name, _word(value)) for name, value in added.items()) if added else None
        script_place = None if script is None else scripts.setdefault(script, len(scripts))
        rows.append((options, words, script_place, pairs and variables.setdefault(pairs, len(variables))))
    reply = link.ask(
        "submit",
        key=submission_key(),
        jobs=rows,
        scripts=[_read(path) for path in scripts],
        variables=[dict(pairs) for pairs in variables],
        environment=dict(os.environ),
        cwd=_cwd(),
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


def _word(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_SCRIPT_BYTES + 1).decode(errors="surrogateescape")
    except OSError as error:
        raise XceError(f"{path}: {error.strerror}") from None


def _cwd() -> str:
    try:
        return os.getcwd()
    except OSError:
        return os.environ.get("PWD", "/")


def _umask() -> int:
    """`os.umask` would change it for a moment, for every thread."""
    with open("/proc/self/status", "rb") as file:
        return next((int(line.split()[1], 8) for line in file if line.startswith(b"Umask:")), 0o022)
