"""`why`, `trace` and `shares`, for the daemon and the simulator's shell.

Each takes the real controller, reads or sets the little that it must, and returns the work for a forked copy to do.
"""

from collections.abc import Sequence
from functools import partial

import msgspec

from xce.core import Controller, Queries
from xce.core.scheduler.inspect import DEFAULT_LINES, MAX_LINES, Level, TraceRecord, TraceSettings
from xce.explain import finished, sentences, traces
from xce.explain.context import find_job, load_context, record_to_explain
from xce.explain.failures.causes import run_to_end
from xce.explain.failures.next_step import FailureReport, report_failures
from xce.explain.forking import Stopwatch, Work, in_copy
from xce.explain.printing import explanation_text
from xce.explain.shares import shares as share_tree
from xce.explain.shares import shares_text
from xce.explain.text import Clock
from xce.explain.why import explain
from xce.model.errors import NoSuchJob, NotPermitted, XceError
from xce.model.job import WAITING
from xce.model.selection import JobRef
from xce.sim.history import MemoryHistory

MAX_TRACED = 1000  # jobs named at once


def why(
    controller: Controller,
    user: str,
    job: str,
    *,
    hosts: bool = False,
    json: bool = False,
    problem: str = "",
    report: FailureReport | None = None,
) -> Work:
    """Explain a job. `problem` is why the daemon cannot dispatch, if it cannot. The daemon reads `report` in slices."""
    ref = find_job(controller, user, job)
    failed = report or run_to_end(report_failures(controller, user, ref))
    context, clock = load_context(controller, user, ref), Clock(controller.now, controller.utc_offset)

    context.problem = problem

    def work() -> str:
        explanation = explain(controller, context, in_copy, Stopwatch(), with_picks=hosts)
        explanation.failures = failed.failures.groups() if failed.failures else []
        explanation.next_step = failed.next_step
        explanation.notes += failed.notes
        return _json(explanation) if json else explanation_text(explanation, clock)

    return work


def why_unfinished(queries: Queries, job: str, *, problem: str = "") -> str:
    """One sentence on why a job has not finished, or "" if it has. It needs no copy, and reads no history."""
    ref = JobRef.parse(job)
    if not queries.unfinished(ref):
        return ""
    record, hosts = record_to_explain(queries, ref), len(queries.config.hosts)
    if record.state not in WAITING:
        if record.progress and record.spec.sweep:
            return f"Sweep {record.label} has done {record.progress.done:,} of {record.spec.sweep.count:,} items."
        return finished.summary(record, Clock(queries.now, queries.utc_offset))
    if problem:
        return f"Job {record.label} waits because XCE can start no job at present: {problem}"
    if never := queries.inspector.never(record.spec.request):
        return sentences.never(record.label, never, hosts)
    return sentences.pending(record.label, queries.reasons(record), hosts)


def shares(controller: Queries, *, json: bool = False) -> Work:
    return lambda: (_json if json else shares_text)(share_tree(controller))


def trace(
    controller: Controller,
    user: str,
    words: Sequence[str],
    *,
    level: Level | None = None,
    lines: int | None = None,
    json: bool = False,
) -> Work:
    """`on [JOB...]`, `off`, or `[JOB...]` to show records."""
    inspector, action = controller.inspector, words[0] if words and words[0] in ("on", "off") else ""
    names = words[1:] if action else words
    if len(names) > MAX_TRACED:
        raise XceError(f"At most {MAX_TRACED:,} jobs can be named; name none for all")
    if lines is not None and not 0 <= lines <= MAX_LINES:
        raise XceError(f"--lines must be from 0 to {MAX_LINES:,}")
    refs = () if list(names) == ["all"] else tuple(dict.fromkeys(map(JobRef.parse, names)))
    settings = TraceSettings(refs or None, level or "full", DEFAULT_LINES if lines is None else lines)
    if action:
        if user not in controller.config.admins:
            raise NotPermitted("Only an administrator may turn tracing on or off. 'xce trace JOB' works for everyone")
        if action == "off" and refs:
            raise XceError("'trace off' ends all tracing, and takes no job")
        controller.set_tracing(settings if action == "on" else None)
        return partial(_show, inspector.trace_settings, [], json, traces.settings_text(inspector.trace_settings))
    records = traces.about(inspector.trace_records, refs)
    if records and level is None and lines is None:
        return partial(_show, inspector.trace_settings, records, json)
    if not refs:
        hint = (
            ""
            if inspector.trace_settings
            else " 'xce trace on [JOB...]' begins; 'xce trace JOB' shows one decision now."
        )
        note = f"{traces.settings_text(inspector.trace_settings)} No decision has been recorded.{hint}"
        return partial(_show, inspector.trace_settings, records, json, "" if records else note)
    for ref in refs:
        if not controller.unfinished(ref) and not controller.counts(ref.id):
            raise NoSuchJob(f"Job <{ref}> is not found")
    return partial(_trace_what_if, controller, settings, json)


def _trace_what_if(controller: Controller, settings: TraceSettings, json: bool) -> str:
    real = controller.inspector.trace_settings
    records = controller.start_what_if(MemoryHistory()).trace_session(settings)
    if records:
        note = "This is what a session would decide now, tried on a copy of the cluster."
    else:
        note = "No decision has been recorded, and a session would make none now. 'xce why JOB' says why."
    return _show(real, records, json, note, on_copy=True)


def _show(
    settings: TraceSettings | None, records: list[TraceRecord], json: bool, note: str = "", on_copy: bool = False
) -> str:
    if json:
        jobs = settings and settings.jobs and [str(ref) for ref in settings.jobs]
        chosen = settings and {"jobs": jobs, "level": settings.level, "lines": settings.lines}
        return _json({"settings": chosen, "on_copy": on_copy, "records": records})
    return "\n".join(filter(None, [note and f"{note}\n", traces.records_text(records)]))


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode() + "\n"
