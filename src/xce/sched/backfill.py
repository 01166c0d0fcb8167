"""Which of a session's blocked jobs get something held back for them.

The work is put off until a later job might start. The live ledger cannot change in between, so the result is the
same, and most sessions on a busy cluster never pay for it.
"""

import logging
from collections.abc import Callable

from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.sched.compiler import Ignore, PluginError
from xce.sched.constraints import PoolNeed
from xce.sched.demand import Demand, Option, Refusal
from xce.sched.ledger import POOLS
from xce.sched.lines import Entry
from xce.sched.machinery import Machinery
from xce.sched.reservations import Embargo, Reservation, Reservations

log = logging.getLogger(__name__)


class Backfill:
    def __init__(self, machinery: Machinery, now: float, is_ready: Callable[[Job], bool]) -> None:
        config = machinery.config
        self._machinery, self._now, self._is_ready = machinery, now, is_ready
        self._greedy, self.strict = config.backfill == "greedy", config.backfill == "none"
        self.depth = self._left = config.reservation_depth if config.backfill == "easy" else int(self.strict)
        self.reservations = Reservations(machinery.books, machinery.occupancy, machinery.placer, now)
        self.blocked: list[tuple[Demand, Entry]] = []  # not yet settled
        self.barrier: Reason | None = None  # in strict order, what holds back every later job

    def begin(self, now: float) -> None:
        """Start another session."""
        self._now, self._left, self.barrier = now, self.depth, None
        self.blocked.clear()
        self.reservations.begin(now)

    def settle(self) -> Reservation | Embargo | None:
        """Give the blocked jobs their due. Returns what the last of them got."""
        held = None
        for demand, entry in () if self._greedy else self.blocked:
            held = None
            if self._left or demand.uses_pools:
                try:
                    held = self._hold_for(entry[3], demand, demand.open_options(self._now - entry[4]))
                except PluginError as error:
                    log.warning("No reservation for job %s: %s", entry[3].label, error)
        self.blocked.clear()
        return held

    def _hold_for(self, job: Job, demand: Demand, open_options: int) -> Reservation | Embargo | None:
        if not self._is_ready(job) or not self._machinery.placer.fits_drained(demand):
            return None
        keeps_hosts = self._left and (demand.uses_pools or demand.quotas) and self.reservations.has_lent(job)
        if demand.uses_pools and not keeps_hosts:
            shortages = [self._shortages(option) for option in demand.options[:open_options]]
            if all(shortages):
                # It could not use hosts that were kept for it. Licences are worth keeping; a limit is its own affair.
                licences = next((short for short in shortages if not any(need.quota for need, _ in short)), None)
                return self.reservations.embargo(job, {need.pool: n for need, n in licences}) if licences else None
        if not self._left:
            return None
        if demand.quotas and not keeps_hosts and self._only_host_limits_block(job, demand, open_options):
            return None
        if self.strict:
            text = f"job {job.label} is ahead of it, and jobs start in strict order"
            self.barrier, self._left = Reason(Code.ORDER, text, subject=job.label), 0
            return None
        reservation = self.reservations.reserve(job, demand, open_options)
        self._left -= reservation is not None
        return reservation

    def _shortages(self, option: Option) -> list[tuple[PoolNeed, int]]:
        wanted: dict[int, tuple[PoolNeed, int]] = {}
        for part in option.parts:
            for need in part.pools:
                before = wanted[need.pool][1] if need.pool in wanted else 0
                wanted[need.pool] = (need, before + need.rate.total(part.ask.min_tasks))
        free = self._machinery.books.live.free[POOLS]
        return [(need, amount) for need, amount in wanted.values() if amount > free[need.pool]]

    def _only_host_limits_block(self, job: Job, demand: Demand, open_options: int) -> bool:
        if all(quota.account == POOLS and quota.hosts is None for quota in demand.quotas):
            return False
        placer, live = self._machinery.placer, self._machinery.books.live
        unlimited = self._machinery.compiler.demand(job.spec.request, Ignore.LIMITS)
        refused = [isinstance(placer.on(live, each, open_options), Refusal) for each in (demand, unlimited)]
        return refused == [True, False]

    def reason(self, demand: Demand, end: float) -> Reason:
        """Why a job that would end then may not take what is free."""
        held = self.reservations.held
        holder: Reservation | Embargo | None = held[0] if held and held[0].moment < end else None
        if demand.uses_pools or holder is None:
            pools = {need.pool for part in demand.parts for need in part.pools}
            embargoes = (e for e in self.reservations.embargoes if e.moment < end and not pools.isdisjoint(e.spare))
            holder = next(embargoes, holder) or self.reservations.embargoes[0]
        if holder.reason is None:
            label = holder.job.label
            text = f"what it needs is free, but reserved for job {label}, which it would delay"
            holder.reason = Reason(Code.RESERVED, text, 0, label)
        return holder.reason
