"""`why`, `trace` and `shares`, for the daemon and the simulator's shell alike.

Each takes the real controller, reads or sets the little that it must, and returns the work for a copy to do.
"""

from collections.abc import Sequence
from functools import partial

import msgspec

from xce.control import Controller
from xce.explain import traces
from xce.explain.case import open_case
from xce.explain.forking import Stopwatch, Work, in_copy
from xce.explain.future import detach
from xce.explain.printing import explanation_text
from xce.explain.shares import shares as share_tree
from xce.explain.shares import shares_text
from xce.explain.why import explain
from xce.explain.words import Clock
from xce.model.errors import NoSuchJob, NotPermitted, XceError
from xce.model.selection import JobRef
from xce.sched.trace import DEFAULT_LINES, MAX_LINES, Level, TraceRecord, TraceSettings
from xce.sim.history import MemoryHistory

MAX_TRACED = 1000  # jobs named at once


def why(
    controller: Controller, user: str, job: str, *, hosts: bool = False, json: bool = False, problem: str = ""
) -> Work:
    """`problem` is what keeps the daemon from holding sessions."""
    case, clock = open_case(controller, user, JobRef.parse(job)), Clock(controller.now, controller.utc_offset)

    case.problem = problem

    def work() -> str:
        told = explain(controller, case, in_copy, Stopwatch(), with_picks=hosts)
        return _json(told) if json else explanation_text(told, clock)

    return work


def shares(controller: Controller, *, json: bool = False) -> Work:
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
    tracer, action = controller.scheduler.tracer, words[0] if words and words[0] in ("on", "off") else ""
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
        tracer.settings = settings if action == "on" else None
        return partial(_show, tracer.settings, [], json, traces.settings_text(tracer.settings))
    records = traces.about(tracer.records, refs)
    if records and level is None and lines is None:
        return partial(_show, tracer.settings, records, json)
    if not refs:
        hint = "" if tracer.settings else " 'xce trace on [JOB...]' begins; 'xce trace JOB' shows one decision now."
        note = f"{traces.settings_text(tracer.settings)} No decision has been recorded.{hint}"
        return partial(_show, tracer.settings, records, json, "" if records else note)
    for ref in refs:
        if not controller.unfinished(ref) and not controller.counts(ref.id):
            raise NoSuchJob(f"Job <{ref}> is not found")
    return partial(_rehearse, controller, settings, json)


def _rehearse(controller: Controller, settings: TraceSettings, json: bool) -> str:
    tracer = controller.scheduler.tracer
    real = tracer.settings
    detach(controller, MemoryHistory())
    tracer.settings = settings
    tracer.records.clear()
    controller.scheduler.scheduler_state.placer.caching = False  # the attempt tells more than its remembered result
    controller.schedule()
    if tracer.records:
        note = "This is what a session would decide now, tried on a copy of the cluster."
    else:
        note = "No decision has been recorded, and a session would make none now. 'xce why JOB' says why."
    return _show(real, list(tracer.records), json, note, on_copy=True)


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
