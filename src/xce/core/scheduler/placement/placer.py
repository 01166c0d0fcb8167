"""What an attempt would find for a demand with a first plan, as most have, without the attempt's search.

Attempts on the live ledger and on copies of it, and the cache of refusals.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from xce.core.scheduler.diagnostics.pending_reasons import diagnose
from xce.core.scheduler.diagnostics.trace import Recorder
from xce.core.scheduler.placement.runner import Attempt
from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.request.compiled import (
    CompiledRequest,
    CompiledTerm,
    Placement,
    Seats,
    TermPlacement,
    Unschedulable,
)
from xce.core.scheduler.resources.hosts import Floats, Mask
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, Charges, Ledger, ResourceLedgers
from xce.core.scheduler.resources.running import RunningJobs
from xce.model.job import Allocation, Bucket
from xce.model.reasons import Reason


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


Step = TypeVar("Step")

_GAINS_WORTH_CHECKING = 24  # beyond this many hosts, a fresh attempt is cheaper than asking each
_CHARGES_WORTH_CHECKING = 4 * _GAINS_WORTH_CHECKING


class Placer:
    def __init__(self, ledgers: ResourceLedgers, ranking: Ranking, running_jobs: RunningJobs) -> None:
        self._ledgers, self._ranking, self._running_jobs = ledgers, ranking, running_jobs
        self.caching = True
        self._reasons: dict[tuple[CompiledRequest, int], list[Reason]] = {}
        self._reasons_version = -1

    def on(
        self,
        ledger: Ledger,
        demand: CompiledRequest,
        open_options: int,
        seen: Ledger | None = None,
        trace: Recorder | None = None,
        cancelled: Callable[[], bool] | None = None,
    ) -> Placement | Unschedulable:
        seen = seen or ledger
        if demand.first_plan and open_options and self.caching and not trace and not cancelled:
            found = on_best_hosts(self._ledgers, self._ranking, demand, ledger, seen)
            if found:
                return found
        return Attempt(self._ledgers, self._ranking, demand, ledger, seen, trace, cancelled).run(open_options)

    def live(
        self, demand: CompiledRequest, open_options: int, trace: Recorder | None = None
    ) -> Placement | Unschedulable:
        """A fresh attempt, whose refusal is remembered."""
        result = self.on(self._ledgers.live, demand, open_options, None, trace)
        if isinstance(result, Placement):
            demand.refusal = None
        else:
            running_jobs = self._running_jobs
            result.open_options, result.version = open_options, running_jobs.version
            result.gains_seen, result.pool_gains_seen = running_jobs.gain_count, running_jobs.pool_gain_count
            result.summed_gains_seen = self._summed_gains(demand) if demand.summed_pools else 0
            demand.refusal = result
        return result

    def _summed_gains(self, demand: CompiledRequest) -> int:
        return sum([self._running_jobs.gains_by_pool[pool] for pool in demand.summed_pools])

    def still_refused(self, demand: CompiledRequest, open_options: int) -> Unschedulable | None:
        """The last refusal, unless something has happened since that could help."""
        refusal, running_jobs = demand.refusal, self._running_jobs
        if refusal is None or refusal.open_options != open_options or not self.caching:
            return None
        if refusal.version == running_jobs.version:
            return refusal
        if demand.uses_pools and not refusal.notes and demand.lacks_pools(self._ledgers.live, open_options):
            return refusal
        unseen = running_jobs.gain_count - refusal.gains_seen
        if demand.volatile or refusal.notes or unseen > _GAINS_WORTH_CHECKING:
            return None
        if demand.summed_pools and refusal.summed_gains_seen != self._summed_gains(demand):
            return None
        gain, live = 0, self._ledgers.live
        for host in running_jobs.gains[-unseen:] if unseen else ():
            gain += demand.gain_on(host, live, live)
        pools_gained = demand.uses_pools and refusal.pool_gains_seen != running_jobs.pool_gain_count
        if gain >= refusal.short and (gain or pools_gained):
            return None
        refusal.short -= gain
        refusal.version, refusal.gains_seen = running_jobs.version, running_jobs.gain_count
        refusal.pool_gains_seen = running_jobs.pool_gain_count
        return refusal

    def reasons(self, demand: CompiledRequest, refusal: Unschedulable, waited: float) -> list[Reason]:
        """The full reasons for a refusal on the live ledger. They are kept until anything changes their numbers."""
        if self._reasons_version != self._running_jobs.version or not self.caching:
            self._reasons, self._reasons_version = {}, self._running_jobs.version
        key = (demand, demand.open_options(waited))
        if key not in self._reasons:
            self._reasons[key] = diagnose(self._ledgers, self._ranking, demand, self._ledgers.live, refusal, waited)
        return self._reasons[key]

    def fits_drained(self, demand: CompiledRequest) -> bool:
        """Whether the job could start if every other job ended."""
        circumstances = self._running_jobs.circumstances
        if demand.fits_drained[0] != circumstances or not self.caching:
            fits = isinstance(self.on(self._ledgers.drained, demand, len(demand.options)), Placement)
            demand.fits_drained = (circumstances, fits)
        return demand.fits_drained[1]

    def worth_trying(
        self,
        demand: CompiledRequest,
        ledger: Ledger,
        steps: Iterable[tuple[Step, Charges | None]],
        last: list[Unschedulable],
    ) -> Iterator[Step]:
        """Follow a ledger as its caller frees more and more of it, and pass on only the steps that could help.

        Each step comes with the charges that it freed, or None if it must be tried. The caller keeps its latest
        refusal in `last`.
        """
        gain, pools_gained = 0, False
        for step, freed in steps:
            if ledger.free_slots < demand.min_tasks:
                last.clear()
                continue
            if last and freed is not None and len(freed) <= _CHARGES_WORTH_CHECKING and not demand.volatile:
                hosts = {entry for account, entry, _ in freed if account != POOLS}
                gain += sum(demand.gain_on(host, ledger, ledger) for host in hosts)
                pools_gained |= demand.uses_pools and any(account == POOLS for account, _, _ in freed)
                all_gained = demand.summed_pools and any(a == POOLS and e in demand.summed_pools for a, e, _ in freed)
                if not all_gained and (gain < last[0].short or not (gain or pools_gained)):
                    continue
            gain, pools_gained = 0, False
            yield step
