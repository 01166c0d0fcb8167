"""Every host's standing for a request: eligible with its explained score, or rejected with the reason.

Where a sweep stands, and every host's pick for its next lease.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from xce.core import Controller
from xce.core.scheduler.backfill.host_reservations import BackfillReservation
from xce.core.scheduler.diagnostics.host_reasons import has_only_first_host, typical_bucket, why_not
from xce.core.scheduler.placement.scoring import describe_choice
from xce.core.scheduler.request.compiled import CompiledTerm
from xce.core.scheduler.state import SchedulerState
from xce.explain import finished, sentences
from xce.explain.context import ExplainContext
from xce.explain.explanation import Cause, Explanation, Pick
from xce.model.job import FINISHED, WAITING, State
from xce.model.reasons import Code
from xce.util.text import counted, listed


def picks(
    scheduler_state: SchedulerState, part: CompiledTerm, reservation: BackfillReservation | None = None
) -> list[Pick]:
    """Best first, and rejected last. `reservation` is one that the request may not delay."""
    table, live, ranking, order = (
        scheduler_state.table,
        scheduler_state.ledgers.live,
        scheduler_state.ranking,
        part.ask.sections.order,
    )
    sizes, lead = np.broadcast_to(typical_bucket(part), table.size).tolist(), has_only_first_host(part)
    eligible, rejected = [], []
    for host in np.argsort(-ranking.scores(order, part.avoided), kind="stable").tolist():
        why = why_not(part, live, live, host, sizes[host], lead)
        if not why and reservation and why_not(part, reservation.ledger, live, host, sizes[host], lead):
            why = f"reserved for job {reservation.job.label}"
        if why:
            rejected.append(Pick(table.names[host], host, False, why, part.where))
        else:
            ranked_by = f"; ranked by {describe_choice(ranking.choice(order, host))}" if order else ""
            eligible.append(Pick(table.names[host], host, True, f"{ranking.score(host)}{ranked_by}", part.where))
    return eligible + sorted(rejected, key=lambda pick: pick.system)


def pick_lines(picks: Iterable[Pick]) -> Iterator[str]:
    """`n017  pick system 16 eligible 1.420 = perf 1.00 ...`, or `n018  pick system 17 rejected: ...`."""
    picks = list(picks)
    width = max((len(pick.host) for pick in picks), default=0)
    for pick in picks:
        verdict = "eligible" if pick.eligible else "rejected:"
        yield f"{pick.host:<{width}}  pick system {pick.system} {verdict} {pick.text}"


_NOW = {State.RUN: "is running", State.USUSP: "is stopped until bresume", State.DONE: "is done"}


def explain_sweep(controller: Controller, case: ExplainContext) -> Explanation:
    job, names = case.job, controller.scheduler.scheduler_state.table.names
    assert job.progress
    assert job.spec.sweep
    tally, course = job.progress, controller.sweeps.courses.get(job.id)
    counts = f"{tally.done:,} of {counted(job.spec.sweep.count, 'item')} done, {tally.failed:,} failed"
    told = Explanation(job=job.label, state=job.state, summary="", waits=finished.waits(job))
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
