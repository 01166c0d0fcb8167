"""Every host's standing for a request: eligible with its explained score, or rejected with the reason."""

from collections.abc import Iterable, Iterator

import numpy as np

from xce.explain.explanation import Pick
from xce.sched.demand import CompiledTerm
from xce.sched.machinery import SchedulerState
from xce.sched.ranking import describe_choice
from xce.sched.reservations import BackfillReservation
from xce.sched.verdicts import always_leads, typical_bucket, why_not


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
    sizes, lead = np.broadcast_to(typical_bucket(part), table.size).tolist(), always_leads(part)
    eligible, rejected = [], []
    for host in np.argsort(-ranking.merits(order, part.avoided), kind="stable").tolist():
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
