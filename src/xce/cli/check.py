"""`xce check` and `xce resreq`: show how a job script or a requirement is parsed, without a daemon."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from xce.commands import values
from xce.commands.submit.script import Checked, check_script
from xce.config import read_config
from xce.config.schema import Config, Queue
from xce.config.source import MAX_BYTES as MAX_CONFIG_BYTES
from xce.model.dependency import dependency_text, parse_dependency
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.spec import MAX_SCRIPT_BYTES, JobSpec, Request
from xce.resreq import Kind, Requirement, ResreqError, canonical, effective, format_amount, parse, unhonoured
from xce.resreq.demand import primaries
from xce.resreq.errors import did_you_mean, quote
from xce.resreq.names import BUILT_IN, MB
from xce.resreq.outline import Accounting, Outline, Outliner, outline_lines
from xce.util.nss import group_members
from xce.util.system import user_name
from xce.util.text import columns, duration, one_line, to_label

Reading = dict[str, Any]


def report(
    inputs: Sequence[str],
    read: Callable[[str], Reading],
    lines: Callable[[Reading], Iterator[str]],
    *,
    json: bool,
    headed: bool = False,
) -> int:
    """Parse each input separately, print the results as text or JSON, and return the exit code."""
    readings = []
    for given in inputs:
        try:
            readings.append({"input": to_label(given), "ok": True, **read(given)})
        except (XceError, ResreqError) as error:
            readings.append({"input": to_label(given), "ok": False, "error": to_label(str(error))})
    if json:
        print(msgspec.json.encode(readings).decode())
    for place, reading in enumerate([] if json else readings):
        print("\n" * bool(place), end="", flush=True)
        if not reading["ok"]:
            print(f"{one_line(reading['input'])}: " * headed + reading["error"], file=sys.stderr)
        else:
            print("\n".join(map(one_line, lines(reading))))
    return int(not all(reading["ok"] for reading in readings))


@contextmanager
def error_prefix(place: str) -> Iterator[None]:
    try:
        yield
    except (XceError, ResreqError) as error:
        raise XceError(f"{place}: {error}") from None


def head(path: str | Path, limit: int) -> bytes:
    """Read up to one byte more than `limit`, so that the caller can tell that the file is too large."""
    try:
        with open(path, "rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise XceError(error.strerror) from None


def load_config(path: Path | None) -> Config | None:
    if path is None:
        return None
    from xce.worker.probes.hardware import probe_host  # slow to import

    with error_prefix(f"Cannot read the configuration {path}"):
        data = head(path, MAX_CONFIG_BYTES)
    return read_config(data, str(path), probe_host())


def outliner_for(cluster: Config | None) -> Outliner:
    if cluster is None:
        return Outliner()
    known = cluster.known_resources()
    return Outliner(lambda name: Accounting(known[name] is Kind.SHARED, cluster.default_scope(name)))


def requirement_reading(requirement: Requirement, tree: Outline, cluster: Config | None) -> Reading:
    notes = unhonoured(requirement)
    reserved = (usage.resource for part in primaries(requirement) for option in part.rusage for usage in option)
    if cluster is None and (own := [name for name in dict.fromkeys(reserved) if name not in BUILT_IN]):
        notes.append(f"Only --config can tell whether the cluster shares {', '.join(own)}; here each host has its own.")
    return {"canonical": canonical(requirement), "tree": tree, "notes": notes}


def check(
    script: list[str],
    /,
    *,
    config: Path | None = None,
    json: bool = False,
) -> int:
    """Show how bsub reads each job script, without submitting it. The exit code is 1 if any would be rejected.

    Parameters
    ----------
    script
        A file with #BSUB lines.
    config
        A cluster's configuration, to check names and limits against and to merge the queue's requirement.
    json
        Print a JSON list with an object for each script.
    """
    cluster = load_config(config)
    return report(script, lambda path: _read_script(path, cluster), _script_lines, json=json, headed=True)


def _read_script(path: str, cluster: Config | None) -> Reading:
    checked = check_script(head(path, MAX_SCRIPT_BYTES), user=user_name(os.geteuid()), now=time.time(), config=cluster)
    spec, request = checked.spec, checked.spec.request
    queue = _queue(checked, cluster) if cluster else None
    dependency = None
    if spec.dependency is not None:
        with error_prefix(_line_of(checked, "-w")):
            dependency = dependency_text(parse_dependency(spec.dependency))
    try:
        known = cluster.known_resources() if cluster else None
        profile = cluster.applications.get(request.application or cluster.default_application) if cluster else None
        of_queue, of_profile = (level.requirement if level else "" for level in (queue, profile))
        requirement = effective(request.requirements, request.gpu, of_queue, known, of_profile)
        tree = outliner_for(cluster).for_job(requirement, request.tasks, request.host_count)
    except ResreqError as error:
        raise XceError(f"{_error_line(checked, error)}{error}") from None

    reading = requirement_reading(requirement, tree, cluster)
    if cluster:
        request, obstacles = _admit(spec, cluster)
        reading["notes"] += obstacles
    ignored = [f"Line {d.line}: {d.option} is accepted and has no effect" for d in checked.directives if not d.honoured]
    return {
        "directives": checked.directives,
        "queue": queue.name if queue else request.queue or None,
        "array": spec.array and str(spec.array),
        "elements": len(spec.array) if spec.array else 1,
        "run_limit": request.run_limit,
        "mem_limit": request.mem_limit and request.mem_limit / MB,
        "dependency": dependency,
        **reading,
        "notes": [f"{note.rstrip('.')}." for note in (*checked.notes, *ignored, *reading["notes"])],
    }


def _admit(spec: JobSpec, cluster: Config) -> tuple[Request, list[str]]:
    """Return the request as an idle cluster would admit it, and the reason if it could never run there."""
    from xce.core import Controller  # it loads NumPy
    from xce.sim.history import MemoryHistory

    cluster = cluster.with_unix_members(group_members(dict.fromkeys(cluster.unix_groups(), ()), [spec.request.user]))
    controller = Controller(cluster, MemoryHistory(), time.time())
    spec = controller.admitted(spec)
    never = controller.never(Job(0, spec, controller.now))
    return spec.request, [never] if never else []


def _queue(checked: Checked, cluster: Config) -> Queue:
    name = checked.spec.request.queue or cluster.default_queue
    if name not in cluster.queues:
        raise XceError(f"{_line_of(checked, '-q')}: No such queue {quote(name)}.{did_you_mean(name, cluster.queues)}")
    return cluster.queues[name]


def _line_of(checked: Checked, option: str) -> str:
    return f"Line {max(directive.line for directive in checked.directives if directive.option == option)}"


def _error_line(checked: Checked, error: ResreqError) -> str:
    written = [d for d in checked.directives if d.option in ("-R", "-gpu")]
    matching = [d for d in written if to_label(values.ascii_punctuation(d.value)) == to_label(error.text)]
    lines = [d.line for d in matching or written]
    return f"Line {lines[0]}: " if matching or len(lines) == 1 else ""


def _script_lines(reading: Reading) -> Iterator[str]:
    yield f"{reading['input']}: OK"
    rows = [
        (f"Line {d.line}", one_line(f"{d.option} {d.value}".strip()) + "  (ignored)" * (not d.honoured))
        for d in reading["directives"]
    ]
    yield from columns(rows or [("No #BSUB lines",)])
    facts = {
        "Queue": reading["queue"],
        "Array": reading["array"] and f"{reading['elements']:,} elements: {reading['array']}",
        "Run limit": reading["run_limit"] and duration(reading["run_limit"], exact=True),
        "Memory limit": reading["mem_limit"] and format_amount("mem", round(reading["mem_limit"] * MB)) + " in all",
        "Waits for": reading["dependency"],
        "Requirement": reading["canonical"],
    }
    yield from columns([(f"{label}:", text) for label, text in facts.items() if text], indent="")
    yield from outline_lines(reading["tree"])
    yield from (f"Note: {note}" for note in reading["notes"])


def resreq(
    string: list[str],
    /,
    *,
    tasks: Annotated[str | None, Parameter(name="-n")] = None,
    config: Path | None = None,
    json: bool = False,
) -> int:
    """Show how each requirement string is read. The exit code is 1 if any is wrong.

    Parameters
    ----------
    string
        What you would give to bsub -R.
    tasks
        Show what this many tasks reserve: N or MIN,MAX.
    config
        A cluster's configuration, to check names against.
    json
        Print a JSON list with an object for each string.
    """
    with error_prefix(f"-n {tasks}"):
        task_range = None if tasks is None else values.tasks(tasks)
    cluster = load_config(config)

    def read(text: str) -> Reading:
        requirement = parse(values.ascii_punctuation(text), cluster.known_resources() if cluster else None)
        outliner = outliner_for(cluster)
        tree = outliner.for_job(requirement, task_range) if task_range else outliner.written(requirement)
        return requirement_reading(requirement, tree, cluster)

    return report(string, read, _requirement_lines, json=json)


def _requirement_lines(reading: Reading) -> Iterator[str]:
    yield reading["canonical"] or "(empty)"
    yield from outline_lines(reading["tree"])
    yield from (f"Note: {note}" for note in reading["notes"])
