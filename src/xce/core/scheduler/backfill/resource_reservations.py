"""Licences and the headroom of limits, kept for the first job that lacks them. An embargo keeps no host idle."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from functools import cache
from heapq import merge
from itertools import groupby, islice
from operator import attrgetter

from msgspec import Struct

from xce.core.scheduler.placement.placer import Placer
from xce.core.scheduler.request.compiled import CompiledRequest, Placement
from xce.core.scheduler.resources.end_times import RunningJob
from xce.core.scheduler.resources.ledger import POOLS, Cap, Charges, Ledger, Place, ResourceLedgers, cap_of
from xce.core.scheduler.resources.running import RunningJobs
from xce.model.job import Job

_BY_END = attrgetter("end", "number")


class ResourceReservation(Struct, eq=False, gc=False):
    job: Job
    moment: float
    spare: dict[Place, int]  # what jobs that outlast the moment may still take
    caps: dict[Cap, str]

    def describe(self, among: Container[Cap] | None = None) -> str:
        return " and ".join(dict.fromkeys(name for cap, name in self.caps.items() if among is None or cap in among))


class ResourceReservations:
    """Those of one session."""

    def __init__(self, ledgers: ResourceLedgers, running_jobs: RunningJobs, placer: Placer) -> None:
        self._ledgers, self._running_jobs, self._placer = ledgers, running_jobs, placer
        self.on: dict[Cap, ResourceReservation] = {}
        self._not_yet_passed: list[ResourceReservation] = []

    def clear(self) -> None:
        self.on, self._not_yet_passed = {}, []

    def against(self, caps: Iterable[Cap], end: float) -> list[ResourceReservation]:
        """Those that a job must respect if it draws on these caps until `end`."""
        found = (self.on[cap] for cap in caps if cap in self.on)
        return [embargo for embargo in dict.fromkeys(found) if embargo.moment < end]

    def started(self, charges: Charges, end: float) -> None:
        while self._not_yet_passed:
            passed = self._not_yet_passed.pop()
            self._running_jobs.overtaken[passed.job.key].lacked.update(passed.caps.values())
        for account, entry, amount in charges:
            embargo = self.on.get(cap_of(account, entry))
            if embargo and embargo.moment < end and (account, entry) in embargo.spare:
                embargo.spare[account, entry] -= amount

    def lacking(self, demand: CompiledRequest, open_options: int, end: float, *, search: bool) -> Iterable[Cap]:
        """The caps that the job waits for, if more hosts would not help it. Limits on hosts take a search to tell."""
        short: list[Cap] = []
        for option in demand.options[:open_options]:
            if not (pools := [pool for pool, amount in option.least_needs.items() if amount > self._free(pool, end)]):
                break
            short += pools
        else:
            return short
        return demand.caps if search and not _needs_are_fixed(demand) and self._bind(demand, open_options, end) else ()

    def _bind(self, demand: CompiledRequest, open_options: int, end: float) -> bool:
        live, drained = self._ledgers.live, self._ledgers.drained
        allowed, per_host = live, {account for account, _ in demand.caps} - {POOLS}
        for embargo in self.against(demand.caps, end):
            allowed = allowed.with_ceilings(embargo.spare)

        def fits(hosts: Ledger, limits_per_host: Ledger) -> bool:
            ledger = hosts.with_accounts(limits_per_host, per_host).with_accounts(allowed, [POOLS])
            return isinstance(self._placer.on(ledger, demand, open_options), Placement)

        if fits(drained, allowed):
            return False
        # Full hosts use up their own limits too, and then it is hosts that the job waits for.
        return not per_host or fits(live, drained) or not fits(drained, drained)

    def _free(self, pool: Place, end: float) -> int:
        free, embargo = self._ledgers.live.free[POOLS][pool[1]], self.on.get(pool)
        return min(free, embargo.spare[pool]) if embargo and embargo.moment < end else free

    def impose(self, job: Job, demand: CompiledRequest, open_options: int, now: float) -> ResourceReservation | None:
        """Keep what the job lacks, and what it lacked before, or else two caps could starve it by turns."""
        needs = demand.options[0].least_needs if _needs_are_fixed(demand) else self._soonest(demand, open_options)
        free = self._ledgers.live.free
        caps = {cap_of(*place) for place, amount in needs.items() if amount > free[place[0]][place[1]]}
        if earlier := self._running_jobs.overtaken.get(job.key):
            caps.update(cap for cap, name in demand.caps.items() if name in earlier.lacked)
        wanted = {place: n for place, n in needs.items() if (cap := cap_of(*place)) in caps and cap not in self.on}
        if not wanted:
            return None
        names = {cap_of(*place): demand.caps[cap_of(*place)] for place in wanted}
        embargo = ResourceReservation(job, *self._when_free(wanted, now), names)
        self.on |= dict.fromkeys(embargo.caps, embargo)
        self._not_yet_passed.append(embargo)
        return embargo

    def _when_free(self, wanted: dict[Place, int], now: float) -> tuple[float, dict[Place, int]]:
        """The first moment at which all of this is free, and what is spare then."""
        free, moment = self._ledgers.live.free, now
        spare = {place: free[place[0]][place[1]] - amount for place, amount in wanted.items()}
        short = {place for place, left in spare.items() if left < 0}
        binding = set(spare)  # where less is spare than is free today
        for running_job in self._holders({cap_of(*place) for place in wanted}):
            if not short and (running_job.end > moment or not binding):
                break
            moment = max(moment, running_job.end)
            for account, entry, amount in running_job.charges:
                if (place := (account, entry)) in spare:
                    spare[place] += amount
                    if spare[place] >= 0:
                        short.discard(place)
                    if spare[place] >= free[account][entry]:
                        binding.discard(place)
        return moment, spare

    def _soonest(self, demand: CompiledRequest, open_options: int) -> dict[Place, int]:
        """What the job would draw on its caps, placed on empty hosts as soon as the caps allow."""
        holders = self._holders(demand.caps)
        first_to_end: list[RunningJob] = []

        @cache
        def placed_after(ends: int) -> Placement | None:
            ledger = self._ledgers.drained.with_accounts(self._ledgers.live, {account for account, _ in demand.caps})
            ledger.give(
                c for running_job in first_to_end[:ends] for c in running_job.charges if cap_of(*c[:2]) in demand.caps
            )
            found = self._placer.on(ledger, demand, open_options)
            return found if isinstance(found, Placement) else None

        too_few = 0
        while more := list(islice(holders, too_few or 1)):
            first_to_end += more
            if placed_after(len(first_to_end)):
                ends = bisect_left(range(len(first_to_end)), True, too_few + 1, key=lambda n: bool(placed_after(n)))
                placement, needs = placed_after(ends), Counter[Place]()
                for account, entry, amount in placement.charges if placement else ():
                    needs[account, entry] += amount
                return {place: amount for place, amount in needs.items() if cap_of(*place) in demand.caps}
            too_few = len(first_to_end)
        return {}

    def _holders(self, caps: Iterable[Cap]) -> Iterator[RunningJob]:
        """The tenants that draw on any of these, in the order of their ends."""
        every = merge(*(self._running_jobs.holders.get(cap, ()) for cap in caps), key=_BY_END)
        return (running_job for running_job, _ in groupby(every))


def _needs_are_fixed(demand: CompiledRequest) -> bool:
    """Whether the least that it draws on its caps is the same wherever it goes."""
    return (
        len(demand.options) == 1
        and demand.caps.keys() <= {(POOLS, need.pool) for part in demand.parts for need in part.pools}
        and not any(need.rate.per_host and part.ask.min_tasks > 1 for part in demand.parts for need in part.pools)
    )
