"""-hostfile: a file of hosts and slot counts, turned into a compound requirement."""

from collections.abc import Generator
from itertools import groupby
from typing import Any

from xce.commands import values
from xce.commands.effects import Effect
from xce.commands.parsing import clip
from xce.commands.submit.script import read_text_file
from xce.commands.submit.spec_builder import SpecBuilder
from xce.config.schema import Config
from xce.model.errors import XceError
from xce.model.spec import MAX_TASKS
from xce.resreq.parsing.parser import MAX_PARTS
from xce.util.text import suggestion

MAX_BYTES = 2**20

_CONFLICTS = ("-n", "-nnodes", "-m", "-R")


def apply_host_file(builder: SpecBuilder, config: Config) -> Generator[Effect, Any, None]:
    """Have the client read the file of -hostfile, if there is one, and set the job's tasks and hosts from it."""
    path = builder.settings.pop("host_file", None)
    if path is None:
        return
    if conflict := next(filter(builder.has, _CONFLICTS), None):
        raise XceError(f"-hostfile cannot be used with {conflict}")
    text = yield from read_text_file(path, MAX_BYTES)
    try:
        groups = _read_groups(text, config)
    except XceError as error:
        raise XceError(f"{clip(path)}: {error}") from None
    tasks = sum(slots for _, slots in groups)
    requirement = " + ".join(f"{slots}*{{select[hname=='{host}'] span[hosts=1]}}" for host, slots in groups)
    hosts = tuple(dict.fromkeys(host for host, _ in groups))
    builder.settings |= {"tasks": (tasks, tasks), "hosts": hosts, "host_count": None, "requirements": (requirement,)}


def _read_groups(text: str, config: Config) -> list[tuple[str, int]]:
    """Each host and its slots, in the file's order. Consecutive lines for one host are added up."""
    entries = []
    for number, line in enumerate(text.split("\n"), 1):
        if words := line.partition("#")[0].split():
            try:
                entries.append(_read_entry(words, config))
            except XceError as error:
                raise XceError(f"Line {number}: {error}") from None
    groups = [(host, sum(slots for _, slots in same)) for host, same in groupby(entries, lambda entry: entry[0])]
    if not groups:
        raise XceError("The file names no host")
    if len(groups) > MAX_PARTS:
        raise XceError(f"A host file may have {MAX_PARTS} entries, counting consecutive lines for one host as one")
    if sum(slots for _, slots in groups) > MAX_TASKS:
        raise XceError(f"A job may have {MAX_TASKS:,} tasks")
    return groups


def _read_entry(words: list[str], config: Config) -> tuple[str, int]:
    if len(words) > 2:
        raise XceError("Expected a host's name, and optionally its number of slots")
    if words[0] not in config.hosts:
        raise XceError(f"{clip(words[0])}: No such host{suggestion(words[0], config.hosts)}")
    return words[0], values.integer(words[1], MAX_TASKS) if words[1:] else 1
