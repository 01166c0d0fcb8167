"""Explains a sweep: its progress, its running chunks, and each host's eligibility for the next one."""

from xce.core import Queries
from xce.explain import finished, sentences
from xce.explain.context import ExplainContext
from xce.explain.explanation import Cause, Explanation, Pick
from xce.model.job import FINISHED, WAITING, State
from xce.model.reasons import Code
from xce.util.text import counted, listed

_NOW = {State.RUN: "is running", State.USUSP: "is stopped until bresume", State.DONE: "is done"}


def explain_sweep(queries: Queries, context: ExplainContext) -> Explanation:
    job, names = context.job, queries.inspector.host_names
    assert job.progress
    assert job.spec.sweep
    progress, activity = job.progress, queries.sweep_activity(job.id)
    counts = f"{progress.done:,} of {counted(job.spec.sweep.count, 'item')} done, {progress.failed:,} failed"
    explanation = Explanation(job=job.label, state=job.state, summary="", waits=finished.waits(job))
    if job.state in WAITING:
        reasons = context.dependency_reasons or queries.reasons(job)
        explanation.reasons = [Cause(reason.code, reason.text, reason.hosts, reason.where) for reason in reasons]
        never = queries.never(job)
        explanation.never = bool(never) or any(reason.code is Code.DEPENDENCY_NEVER for reason in reasons)
        explanation.summary = sentences.pending(job.label, reasons, len(names))
        explanation.notes += [f"{never}."] if never else []
        explanation.notes.append(f"It is a sweep, with {counts}.")
    else:
        explanation.summary = f"Sweep {job.label} {_NOW.get(job.state, 'has ended')}: {counts}."
    if job.outcome and job.outcome.term:
        explanation.notes.append(
            job.outcome.detail if job.outcome.detail and context.is_privileged else "It was killed."
        )
    elif progress.halt:
        explanation.notes.append(progress.halt.why)
    if job.state in FINISHED:
        return explanation
    if activity and (tasks := activity.tasks):
        hosts = [f"{count:,} on {host}" for host, count in tasks.most_common(10)]
        more = [f"more on {counted(len(tasks) - len(hosts), 'other host')}"] * (len(tasks) > len(hosts))
        explanation.notes.append(f"Its chunks: {listed(hosts + more)}.")
    picks = queries.sweep_picks(job)
    explanation.picks = [Pick(names[each.system], each.system, each.score is not None, each.text) for each in picks]
    if any(each.score and each.busy for each in picks):
        helps = any(each.busy and each.ways for each in picks)
        rule = "chunks of one item, as no idle member" if helps else "no chunks while an idle member"
        explanation.notes.append(f"Busy hosts get {rule} can do the work.")
    return explanation
