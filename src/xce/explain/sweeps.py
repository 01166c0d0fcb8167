"""Explains a sweep: its progress, its running chunks, and each host's eligibility for the next one."""

from xce.core import Queries
from xce.explain import finished, sentences
from xce.explain.context import ExplainContext
from xce.explain.explanation import Cause, Explanation, Pick
from xce.model.job import FINISHED, WAITING, State
from xce.model.reasons import Code
from xce.util.text import counted, listed

_NOW = {State.RUN: "is running", State.USUSP: "is stopped until bresume", State.DONE: "is done"}


def explain_sweep(queries: Queries, case: ExplainContext) -> Explanation:
    job, names = case.job, list(queries.config.hosts)
    assert job.progress
    assert job.spec.sweep
    progress, activity = job.progress, queries.sweep_activity(job.id)
    counts = f"{progress.done:,} of {counted(job.spec.sweep.count, 'item')} done, {progress.failed:,} failed"
    told = Explanation(job=job.label, state=job.state, summary="", waits=finished.waits(job))
    if job.state in WAITING:
        reasons = case.dependency_reasons or queries.reasons(job)
        told.reasons = [Cause(reason.code, reason.text, reason.hosts, reason.where) for reason in reasons]
        never = queries.never(job)
        told.never = bool(never) or any(reason.code is Code.DEPENDENCY_NEVER for reason in reasons)
        told.summary = sentences.pending(job.label, reasons, len(names))
        told.notes += [f"{never}."] if never else []
        told.notes.append(f"It is a sweep, with {counts}.")
    else:
        told.summary = f"Sweep {job.label} {_NOW.get(job.state, 'has ended')}: {counts}."
    if job.outcome and job.outcome.term:
        told.notes.append(job.outcome.detail if job.outcome.detail and case.is_privileged else "It was killed.")
    elif progress.halt:
        told.notes.append(progress.halt.why)
    if job.state in FINISHED:
        told.notes += [f"'xce map --rerun {job.id}' runs the rest."] * bool(progress.failed or progress.waiting)
        return told
    if activity and (tasks := activity.tasks):
        hosts = [f"{count:,} on {host}" for host, count in tasks.most_common(10)]
        more = [f"more on {counted(len(tasks) - len(hosts), 'other host')}"] * (len(tasks) > len(hosts))
        told.notes.append(f"Its chunks: {listed(hosts + more)}.")
    picks = queries.sweep_picks(job)
    told.picks = [Pick(names[each.system], each.system, each.score is not None, each.text) for each in picks]
    if any(each.score and each.busy for each in picks):
        helps = any(each.busy and each.ways for each in picks)
        rule = "chunks of one item, as no idle member" if helps else "no chunks while an idle member"
        told.notes.append(f"Busy hosts get {rule} can do the work.")
    return told
