"""Formats the decision trace for `xce trace`: its settings, and each record as a tree."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from xce.core.scheduler.inspect import TraceEntry, TraceRecord, TraceSettings
from xce.explain.text import page
from xce.model.indices import Indices
from xce.model.reasons import Reason
from xce.model.selection import JobRef
from xce.protocol.cluster import LimitUse
from xce.resreq import format_amount
from xce.util.text import counted, duration

_REPEATS_SHOWN = 3
_OUTCOMES = {
    "pend": "pend",
    "pend_without_reason": "pend, without a reason",
    "job_not_found": "job not found",
    "nothing_to_schedule": "nothing to schedule",
}
_LABELS = {
    "plan": "plan: ",
    "bucket": "  bucket of ",
    "host_passed": "    passed ",
    "host_rejected": "    rejected ",
    "shared": "shared resource: ",
    "limit": "",
    "cache_hit": "cache hit: ",
    "reservation": "reservation: ",
    "preemption": "preemption: ",
    "commit": "commit: ",
    "rollback": "roll back: ",
}


def about(records: Iterable[TraceRecord], refs: Sequence[JobRef]) -> list[TraceRecord]:
    """The records that concern any of these jobs; with none named, all."""
    return [record for record in records if not refs or any(_concerns(record, ref) for ref in refs)]


def _concerns(record: TraceRecord, ref: JobRef) -> bool:
    job_id, _, elements = record.job.removesuffix("]").partition("[")
    if int(job_id) != ref.id or ref.indices is None:
        return int(job_id) == ref.id
    return bool(elements and Indices.parse(elements.replace("..", "-")).split(ref.indices)[0])


def settings_text(settings: TraceSettings | None) -> str:
    if settings is None:
        return "Tracing is off."
    jobs = (
        "all jobs"
        if settings.jobs is None
        else f"job{'s' * (len(settings.jobs) > 1)} {' '.join(map(str, settings.jobs))}"
    )
    detail = f"in full, up to {counted(settings.lines, 'line')} each" if settings.level == "full" else "in summary"
    return f"Tracing is on for {jobs}, {detail}."


def records_text(records: Iterable[TraceRecord]) -> str:
    pages = []
    for _, alike in groupby(records, _decision):
        first, *rest = alike
        if len(rest) > _REPEATS_SHOWN:
            pages.append(page([*_lines(first), f"  and the same for {rest[0].job} to {rest[-1].job}"]))
        else:
            pages += [page(_lines(record)) for record in (first, *rest)]
    return "\n".join(pages)


def _decision(record: TraceRecord) -> tuple[str, TraceRecord]:
    """Equal for the elements of an array that were decided together."""
    return record.job.partition("[")[0], replace(record, job="", position=0) if record.reasons else record


def _lines(record: TraceRecord) -> Iterator[str]:
    yield f"job {record.job}, session {record.session}, position {record.position}"
    if chosen := record.selection:
        queue = f"queue {chosen.queue} (priority {chosen.queue_priority})"
        yield f"  picked by {chosen.picker} from {queue}, queued {duration(chosen.queued)}; {chosen.standing}"
    if record.limits is not None:
        yield from [f"  {_limit(use)}" for use in record.limits] or ["  no cluster-wide limit applies"]
    yield from map(_entry, record.entries)
    if record.omitted:
        yield f"  {counted(record.omitted, 'line')} omitted"
    if record.outcome == "dispatch":
        hosts = [f"{tasks}*{host}" if tasks > 1 else host for host, tasks in record.hosts.items()]
        yield f"  outcome: dispatch to {':'.join(hosts)}"
    elif record.outcome == "internal_error":
        yield f"  outcome: internal error: {record.error}"
    else:
        yield f"  outcome: {_OUTCOMES[record.outcome]}"
        yield from (f"    {_reason(reason)}" for reason in record.reasons)


def _limit(use: LimitUse) -> str:
    whose = "".join(f", {dimension} {name}" for dimension, name in use.consumer.items())
    used, allowed = (format_amount(use.resource, amount) for amount in (use.used, use.allowed))
    return f"limit {use.limit}{whose}: {used} of {allowed} {use.resource} in use"


def _entry(entry: TraceEntry) -> str:
    indent = "  " * len(entry.path)
    if entry.kind in ("begin", "end"):
        return f"{indent}{entry.kind} {' > '.join(entry.path)}" + f": {entry.text}" * bool(entry.text)
    return f"{indent}  {_LABELS[entry.kind]}{entry.text}"


def _reason(reason: Reason) -> str:
    where = f"{reason.where}: " if reason.where else ""
    return where + reason.text + (f" ({counted(reason.hosts, 'host')})" if reason.hosts else "")
