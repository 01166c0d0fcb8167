"""What an attempt would find for a demand with a first plan, as most have, without the attempt's search."""

import numpy as np

from xce.model.job import Allocation, Bucket
from xce.sched.books import ResourceLedgers
from xce.sched.demand import CompiledRequest, CompiledTerm, Placement, Seats, TermPlacement
from xce.sched.hosts import Floats, Mask
from xce.sched.ledger import POOLS, SLOTS, Ledger
from xce.sched.ranking import Ranking


def on_best_hosts(
    ledgers: ResourceLedgers, ranking: Ranking, demand: CompiledRequest, ledger: Ledger, seen: Ledger
) -> Placement | None:
    """Each bucket of the first plan on the best host that is left for it. None if that plan does not fit."""
    part = demand.parts[0]
    for need in part.pools:
        if need.rate.total(part.ask.max_tasks, len(demand.first_plan)) > ledger.free[POOLS][need.pool]:
            return None
    merits = ranking.merits(part.ask.sections.order, part.avoided)
    if (handicap := part.handicap) is not None:
        merits = merits + handicap
    seats: Seats = []
    for tasks in demand.first_plan:
        if seats:
            merits = merits.copy() if handicap is None else merits
            merits[seats[-1][0]] = -np.inf
        # The best of the hosts that could ever serve usually can now, and then no other needs a look.
        host = int(merits.argmax())
        if part.room(ledger, seen, host, not seats) < tasks or (seats and merits[host] == -np.inf):
            if (found := _survey(part, merits, ledger, seen, tasks, not seats)) is None:
                return None
            host = found
        seats.append((host, tasks))
    known = demand.known
    if known and not part.gpus:
        if known.pieces[0].seats == seats:
            return known
        if len(seats) == 1 and not demand.quotas:
            return _moved(known, seats, ledgers.table.names)
    piece = part.piece(seats, ledger, ledgers.table.names)
    allocation = Allocation(piece.buckets, piece.shared, demand.options[0].text)
    demand.known = Placement(allocation, [piece], ledgers.charges(allocation, demand.quotas))
    return demand.known


def _moved(placement: Placement, seats: Seats, names: list[str]) -> Placement:
    """The same amounts on another single host."""
    (host, tasks), before = seats[0], placement.allocation
    buckets = (Bucket(names[host], tasks, tasks, before.buckets[0].holds),)
    charges = [(account, entry if account == POOLS else host, amount) for account, entry, amount in placement.charges]
    piece = TermPlacement(placement.pieces[0].part, seats, buckets, before.shared)
    return Placement(Allocation(buckets, before.shared, before.requirement), [piece], tuple(charges))


def _survey(part: CompiledTerm, merits: Floats, ledger: Ledger, seen: Ledger, tasks: int, lead: bool) -> int | None:
    """Mostly it is slots that the best host lacks, and those are the quickest to look through."""
    host = _best_of(ledger.vector(SLOTS) >= tasks, merits)
    if host is None or part.room(ledger, seen, host, lead) >= tasks:
        return host
    return _best_of(part.rooms(ledger, seen, lead) >= tasks, merits)


def _best_of(able: Mask, merits: Floats) -> int | None:
    hosts = able.nonzero()[0]
    best = int(hosts[merits[hosts].argmax()]) if len(hosts) else None
    return None if best is None or merits[best] == -np.inf else best
