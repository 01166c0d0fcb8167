"""Where a sweep stands, and every host's pick for its next lease."""

from xce.control import Controller
from xce.explain import receipts, sentences
from xce.explain.case import ExplainContext
from xce.explain.explanation import Cause, Explanation, Pick
from xce.model.job import FINISHED, WAITING, State
from xce.model.reasons import Code
from xce.text import counted, listed

_NOW = {State.RUN: "is running", State.USUSP: "is stopped until bresume", State.DONE: "is done"}


def explain_sweep(controller: Controller, case: ExplainContext) -> Explanation:
    job, names = case.job, controller.scheduler.scheduler_state.table.names
    assert job.tally
    assert job.spec.sweep
    tally, course = job.tally, controller.sweeps.courses.get(job.id)
    counts = f"{tally.done:,} of {counted(job.spec.sweep.count, 'item')} done, {tally.failed:,} failed"
    told = Explanation(job=job.label, state=job.state, summary="", waits=receipts.waits(job))
    if job.state in WAITING:
        reasons = case.dependency_reasons or controller.reasons(job)
        told.reasons = [Cause(reason.code, reason.text, reason.hosts, reason.where) for reason in reasons]
        never = controller.never(job)
        told.never = bool(never) or any(reason.code is Code.DEPENDENCY_NEVER for reason in reasons)
        told.summary = sentences.pending(job.label, reasons, len(names))
        told.notes += [f"{never}."] if never else []
        told.notes.append(f"It is a sweep, with {counts}.")
    else:
        told.summary = f"Sweep {job.label} {_NOW.get(job.state, 'has ended')}: {counts}."
    if job.outcome and job.outcome.term:
        told.notes.append(job.outcome.detail if job.outcome.detail and case.is_privileged else "It was killed.")
    elif tally.halt:
        told.notes.append(tally.halt.why)
    if job.state in FINISHED:
        told.notes += [f"'xce map --rerun {job.id}' runs the rest."] * bool(tally.failed or tally.waiting)
        return told
    if course and (tasks := +course.tasks):
        hosts = [f"{count:,} on {host}" for host, count in tasks.most_common(10)]
        more = [f"more on {counted(len(tasks) - len(hosts), 'other host')}"] * (len(tasks) > len(hosts))
        told.notes.append(f"Its leases: {listed(hosts + more)}.")
    picks = controller.sweeps.picks(job)
    told.picks = [Pick(names[each.system], each.system, each.score is not None, each.text) for each in picks]
    if any(each.score and each.busy for each in picks):
        helps = any(each.busy and each.ways for each in picks)
        rule = "leases of one item, as no idle member" if helps else "no leases while an idle member"
        told.notes.append(f"Busy hosts get {rule} can do the work.")
    return told
