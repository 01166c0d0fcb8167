"""`xce check`: how a job script is read. No daemon is asked."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from xce.cli.readings import Reading, blaming, head, load_config, outliner_for, report, requirement_reading
from xce.lsf import values
from xce.lsf.script import Checked, check_script
from xce.model.changes import ClusterState
from xce.model.config import Config, Queue
from xce.model.dependency_syntax import dependency_text, parse_dependency
from xce.model.errors import XceError
from xce.model.reasons import never_notice
from xce.model.spec import MAX_SCRIPT_BYTES, JobSpec, Request
from xce.nss import group_members
from xce.resreq import ResreqError, effective, format_amount
from xce.resreq.errors import did_you_mean, quote
from xce.resreq.names import MB
from xce.resreq.outline_text import duration_text, outline_lines
from xce.system import user_name
from xce.text import columns, one_line, to_label


def check(
    script: list[str],
    /,
    *,
    config: Path | None = None,
    json: bool = False,
) -> int:
    """Show how bsub reads each job script, without submitting it. The exit code is 1 if any would be refused.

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
        with blaming(_line_of(checked, "-w")):
            dependency = dependency_text(parse_dependency(spec.dependency))
    try:
        known = cluster.known_resources() if cluster else None
        requirement = effective(request.requirements, request.gpu, queue.requirement if queue else "", known)
        tree = outliner_for(cluster).for_job(requirement, request.tasks, request.host_count)
    except ResreqError as error:
        raise XceError(f"{_line_at_fault(checked, error)}{error}") from None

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
    """The request as the idle cluster would take it, and why it could never run there."""
    from xce.control.admission import Admission  # these load NumPy
    from xce.sched.scheduler import Scheduler
    from xce.sched.timers import Timers

    now, standing = time.time(), ClusterState()
    cluster = cluster.with_unix_members(group_members(dict.fromkeys(cluster.unix_groups(), ()), [spec.request.user]))
    scheduler = Scheduler(cluster, Timers(now), standing, (), {})
    request = Admission(scheduler, standing).admit(spec, now).request
    reasons = scheduler.never(request)
    return request, [never_notice(reasons)] if reasons else []


def _queue(checked: Checked, cluster: Config) -> Queue:
    name = checked.spec.request.queue or cluster.default_queue
    if name not in cluster.queues:
        raise XceError(f"{_line_of(checked, '-q')}: No such queue {quote(name)}.{did_you_mean(name, cluster.queues)}")
    return cluster.queues[name]


def _line_of(checked: Checked, option: str) -> str:
    return f"Line {max(directive.line for directive in checked.directives if directive.option == option)}"


def _line_at_fault(checked: Checked, error: ResreqError) -> str:
    written = [d for d in checked.directives if d.option in ("-R", "-gpu")]
    at_fault = [d for d in written if to_label(values.plain(d.value)) == to_label(error.text)]
    lines = [d.line for d in at_fault or written]
    return f"Line {lines[0]}: " if at_fault or len(lines) == 1 else ""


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
        "Run limit": reading["run_limit"] and duration_text(reading["run_limit"]),
        "Memory limit": reading["mem_limit"] and format_amount("mem", round(reading["mem_limit"] * MB)) + " in all",
        "Waits for": reading["dependency"],
        "Requirement": reading["canonical"],
    }
    yield from columns([(f"{label}:", text) for label, text in facts.items() if text], indent="")
    yield from outline_lines(reading["tree"])
    yield from (f"Note: {note}" for note in reading["notes"])
