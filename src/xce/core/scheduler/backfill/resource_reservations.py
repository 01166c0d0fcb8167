"""Backfill reservations of caps (licences and room under limits), for the first job that lacks them.

They reserve no host, so other jobs can use the hosts while that job waits.
"""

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
from xce.core.scheduler.resources.ledger import POOLS, Cap, Charges, Ledger, LedgerKey, ResourceLedgers, cap_of
from xce.core.scheduler.resources.running import RunningJobs
from xce.model.job import Job

_BY_END = attrgetter("end", "number")


class ResourceReservation(Struct, eq=False, gc=False):
    """The caps that are reserved for one job, which will have enough of them at `moment`."""

    job: Job
    moment: float
    spare: dict[LedgerKey, int]  # what jobs that outlast the moment may still take
    caps: dict[Cap, str]

    def describe(self, among: Container[Cap] | None = None) -> str:
        return " and ".join(dict.fromkeys(name for cap, name in self.caps.items() if among is None or cap in among))


class ResourceReservations:
    """The reservations of caps in one session. Each cap is reserved for one job at most."""

    def __init__(self, ledgers: ResourceLedgers, running_jobs: RunningJobs, placer: Placer) -> None:
        self._ledgers, self._running_jobs, self._placer = ledgers, running_jobs, placer
        self.by_cap: dict[Cap, ResourceReservation] = {}
        self.not_yet_passed: list[ResourceReservation] = []  # no job has started since these were made

    def clear(self) -> None:
        self.by_cap, self.not_yet_passed = {}, []

    def against(self, caps: Iterable[Cap], end: float) -> list[ResourceReservation]:
        """The reservations that a job must respect if it uses these caps until `end`."""
        found = (self.by_cap[cap] for cap in caps if cap in self.by_cap)
        return [reservation for reservation in dict.fromkeys(found) if reservation.moment < end]

    def started(self, charges: Charges, end: float) -> None:
        """Account for a job that has started ahead of the reserved ones."""
        while self.not_yet_passed:
            passed = self.not_yet_passed.pop()
            self._running_jobs.overtaken[passed.job.key].lacked.update(passed.caps.values())
        for account, entry, amount in charges:
            reservation = self.by_cap.get(cap_of(account, entry))
            if reservation and reservation.moment < end and (account, entry) in reservation.spare:
                reservation.spare[account, entry] -= amount

    def lacking(self, compiled: CompiledRequest, open_alternatives: int, end: float, *, search: bool) -> Iterable[Cap]:
        """The caps that a job waits for, if more hosts would not help. Per-host limits need `search`."""
        short: list[Cap] = []
        for alternative in compiled.alternatives[:open_alternatives]:
            if not (
                pools := [pool for pool, amount in alternative.least_needs.items() if amount > self._free(pool, end)]
            ):
                break
            short += pools
        else:
            return short
        return (
            compiled.caps
            if search
            and not _needs_are_fixed(compiled)
            and self._caps_are_the_bottleneck(compiled, open_alternatives, end)
            else ()
        )

    def _caps_are_the_bottleneck(self, compiled: CompiledRequest, open_alternatives: int, end: float) -> bool:
        """Whether it is the caps, and not the hosts, that keep the request from fitting."""
        live, drained = self._ledgers.live, self._ledgers.drained
        allowed, per_host = live, {account for account, _ in compiled.caps} - {POOLS}
        for reservation in self.against(compiled.caps, end):
            allowed = allowed.with_ceilings(reservation.spare)

        def fits(hosts: Ledger, limits_per_host: Ledger) -> bool:
            ledger = hosts.with_accounts(limits_per_host, per_host).with_accounts(allowed, [POOLS])
            return isinstance(self._placer.on(ledger, compiled, open_alternatives), Placement)

        if fits(drained, allowed):
            return False
        # Full hosts use up their own limits too, and then it is hosts that the job waits for.
        return not per_host or fits(live, drained) or not fits(drained, drained)

    def _free(self, pool: LedgerKey, end: float) -> int:
        free, reservation = self._ledgers.live.free[POOLS][pool[1]], self.by_cap.get(pool)
        free += self._running_jobs.returning.get(pool[1], 0)  # worth keeping a host for
        return min(free, reservation.spare[pool]) if reservation and reservation.moment < end else free

    def reserve(
        self, job: Job, compiled: CompiledRequest, open_alternatives: int, now: float
    ) -> ResourceReservation | None:
        """Reserve the caps that a job lacks, and those that it lacked before: else two caps could starve it in turn."""
        needs = (
            compiled.alternatives[0].least_needs
            if _needs_are_fixed(compiled)
            else self._soonest(compiled, open_alternatives)
        )
        free = self._ledgers.live.free
        caps = {cap_of(*place) for place, amount in needs.items() if amount > free[place[0]][place[1]]}
        if earlier := self._running_jobs.overtaken.get(job.key):
            caps.update(cap for cap, name in compiled.caps.items() if name in earlier.lacked)
        wanted = {place: n for place, n in needs.items() if (cap := cap_of(*place)) in caps and cap not in self.by_cap}
        if not wanted:
            return None
        names = {cap_of(*place): compiled.caps[cap_of(*place)] for place in wanted}
        reservation = ResourceReservation(job, *self._when_free(wanted, now), names)
        self.by_cap |= dict.fromkeys(reservation.caps, reservation)
        self.not_yet_passed.append(reservation)
        return reservation

    def _when_free(self, wanted: dict[LedgerKey, int], now: float) -> tuple[float, dict[LedgerKey, int]]:
        """The first moment at which all of this is free, and what is spare then."""
        free, moment = self._ledgers.live.free, now
        spare = {place: free[place[0]][place[1]] - amount for place, amount in wanted.items()}
        for account, pool, amount in self._running_jobs.returning_charges():
            if (account, pool) in spare:
                spare[account, pool] += amount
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

    def _soonest(self, compiled: CompiledRequest, open_alternatives: int) -> dict[LedgerKey, int]:
        """What the job would take of its caps if it were placed on empty hosts as soon as the caps allow."""
        holders = self._holders(compiled.caps)
        first_to_end: list[RunningJob] = []

        @cache
        def placed_after(ends: int) -> Placement | None:
            ledger = self._ledgers.drained.with_accounts(self._ledgers.live, {account for account, _ in compiled.caps})
            ledger.give(
                c for running_job in first_to_end[:ends] for c in running_job.charges if cap_of(*c[:2]) in compiled.caps
            )
            found = self._placer.on(ledger, compiled, open_alternatives)
            return found if isinstance(found, Placement) else None

        too_few = 0
        while more := list(islice(holders, too_few or 1)):
            first_to_end += more
            if placed_after(len(first_to_end)):
                ends = bisect_left(range(len(first_to_end)), True, too_few + 1, key=lambda n: bool(placed_after(n)))
                placement, needs = placed_after(ends), Counter[LedgerKey]()
                for account, entry, amount in placement.charges if placement else ():
                    needs[account, entry] += amount
                return {place: amount for place, amount in needs.items() if cap_of(*place) in compiled.caps}
            too_few = len(first_to_end)
        return {}

    def _holders(self, caps: Iterable[Cap]) -> Iterator[RunningJob]:
        """The running jobs that use any of these caps, in the order of their ends."""
        every = merge(*(self._running_jobs.holders.get(cap, ()) for cap in caps), key=_BY_END)
        return (running_job for running_job, _ in groupby(every))


def _needs_are_fixed(compiled: CompiledRequest) -> bool:
    """Whether the least that a request takes of its caps is the same on any hosts."""
    return (
        len(compiled.alternatives) == 1
        and compiled.caps.keys() <= {(POOLS, need.pool) for term in compiled.terms for need in term.pools}
        and not any(need.rate.per_host and term.ask.min_tasks > 1 for term in compiled.terms for need in term.pools)
    )
