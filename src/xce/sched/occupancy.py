"""What started jobs hold on the live ledger, when they are expected to end, and where room has been gained."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count
from operator import attrgetter

from msgspec import Struct

from xce.model.job import Allocation, Bucket, Job, State
from xce.resreq.names import scale
from xce.sched.books import Books
from xce.sched.fairshare import FairShare
from xce.sched.ledger import POOLS, SLOTS, Cap, Charge, Charges
from xce.sched.limits import Limits
from xce.sched.pickers import expected_length
from xce.sched.ranking import Ranking
from xce.sched.timetable import Tenant, Timetable
from xce.sched.victims import Victims

# A job of unknown length is taken to end beyond any known time, and the older of two such jobs first. A wide job
# therefore waits only for jobs that were already running, and newer ones cannot starve it.
FAR = 1e15
_REMEMBERED_GAINS = 64
_SLOTS_OF = attrgetter("slots")
_RUN = State.RUN


class Overtaken(Struct):
    """What a waiting job remembers of the later jobs that started ahead of it."""

    borrowers: list[tuple[int, int]] = []  # those that drew on its caps while it had a reservation
    lacked: set[str] = set()  # the names of the caps that were kept for it at the time


class Occupancy:
    def __init__(self, books: Books, limits: Limits, ranking: Ranking, fair_share: FairShare) -> None:
        self._books, self._limits, self._ranking, self._fair_share = books, limits, ranking, fair_share
        self.tenants: dict[tuple[int, int], Tenant] = {}
        self.by_end = Timetable()
        self.victims = Victims(books.table.config)
        self.holders: defaultdict[Cap, Timetable] = defaultdict(Timetable)
        self.suspended: dict[tuple[int, int], Tenant] = {}  # by preemption
        self.overtaken: defaultdict[tuple[int, int], Overtaken] = defaultdict(Overtaken)
        self._has_limits = bool(books.table.config.limits)
        self._numbers = count()
        self._foreign: dict[tuple[int, int], int] = {}
        self._used_mem = [0] * books.table.size
        self.version = 0  # rises with every change to the live ledger or the hosts
        self.circumstances = 0  # rises with every change that no job made
        self.gains: list[int] = []  # the latest hosts to gain room
        self.gain_count = 0  # all such gains so far
        self.pool_gain_count = 0
        self.gains_by_pool: defaultdict[int, int] = defaultdict(int)

    def enter(self, job: Job, now: float, charges: Charges | None = None, *, restored: bool = False) -> None:
        """A job that starts now may come with the charges of its placement."""
        assert job.run
        tenant = self.tenants[job.key] = Tenant(job, next(self._numbers))
        self._settle(tenant, charges or self._holdings(tenant, now), None if restored else now)

    def update(self, job: Job, now: float) -> None:
        """Follow a change in a started job's state, limits or use, or the passing of time."""
        tenant = self.tenants[job.key]
        before = tenant.charges
        self._withdraw(tenant, now)
        self._settle(tenant, self._holdings(tenant, now), now)
        if tenant.charges != before:
            self._gained(before)

    def leave(self, job: Job, now: float) -> None:
        tenant = self.tenants.pop(job.key)
        self._withdraw(tenant, now)
        self._gained(tenant.charges)

    def given_up(self, job: Job) -> Charges:
        """What a job that gave way must get back before it runs again."""
        assert job.run
        slots = Allocation(tuple(Bucket(each.host, each.tasks, each.slots) for each in job.run.allocation.buckets))
        quotas = [quota for quota in self._limits.quotas(job.spec.request) if quota.resource == "slots"]
        return self._books.charges(slots, quotas)

    def hand_over(self, now: float) -> list[Job]:
        """Stop paying for the tenants, oldest first, so that another set of books can take them."""
        for tenant in self.tenants.values():
            self._withdraw(tenant, now)
        return [tenant.job for tenant in self.tenants.values()]

    def _holdings(self, tenant: Tenant, now: float) -> Charges:
        job = tenant.job
        assert job.run
        quotas = self._limits.quotas(job.spec.request)
        charges = self._books.charges(job.run.allocation, quotas, now - job.run.started, with_slots=not job.gave_way)
        if job.usage and job.usage.mem:
            return (*charges, *self._excess_memory(tenant, job.usage.mem, charges))
        return charges

    def _settle(self, tenant: Tenant, charges: Charges, paying_from: float | None) -> None:
        job = tenant.job
        assert job.run
        tenant.charges = charges
        self._books.live.take(charges)
        self._changed(charges)
        request, is_running = job.spec.request, job.state is _RUN
        if job.ending:
            tenant.end = 0.0
        elif is_running and (length := expected_length(request)) is not None:
            tenant.end = job.run.started + job.paused + length
        else:
            tenant.end = FAR + tenant.number
        self.by_end.add(tenant)
        if self.victims.queues:
            self.victims.add(tenant)
        if self._has_limits or job.run.allocation.shared:
            tenant.caps = tuple(self._books.caps(charges))
            for cap in tenant.caps:
                self.holders[cap].add(tenant)
        if is_running or not job.gave_way:
            tenant.account = self._fair_share.account(request)
            tenant.slots = sum(map(_SLOTS_OF, job.run.allocation.buckets))
            self._fair_share.run(tenant.account, tenant.slots, paying_from)
        else:
            self.suspended[job.key] = tenant

    def _withdraw(self, tenant: Tenant, now: float) -> None:
        self._books.live.give(tenant.charges)
        self._changed(tenant.charges)
        self.by_end.remove(tenant)
        if self.victims.queues:
            self.victims.discard(tenant)
        for cap in tenant.caps:
            self.holders[cap].remove(tenant)
        if tenant.account:
            self._fair_share.run(tenant.account, -tenant.slots, now)
            tenant.account = None
        else:
            del self.suspended[tenant.job.key]
        if tenant.used_mem:
            self._used_mem[tenant.charges[-1][1]] -= tenant.used_mem
            tenant.used_mem = 0

    def _excess_memory(self, tenant: Tenant, used: int, charges: Charges) -> Charges:
        """Memory that a job uses beyond its reservation is not there for others either. This charge comes last."""
        assert tenant.job.run
        host = self._books.table.ids.get(tenant.job.run.allocation.buckets[0].host)
        if host is None:
            return ()
        mem = self._books.accounts["mem"]
        reserved = sum(amount for account, entry, amount in charges if account == mem and entry == host)
        tenant.used_mem = used
        self._used_mem[host] += used
        return [(mem, host, max(0, used - reserved))]

    def report_load(self, host: int, load: Mapping[str, float]) -> None:
        books = self._books
        for name, value in load.items():
            if name in books.table.load:
                books.table.load[name][host] = value
            elif name in books.table.hosts[host].measured:
                account = books.accounts[name]
                by_jobs = self._used_mem[host] if name == "mem" else 0
                foreign = max(0, books.idle.free[account][host] - int(value) - by_jobs)
                change = [(account, host, foreign - self._foreign.get((account, host), 0))]
                self._foreign[account, host] = foreign
                books.live.take(change)
                books.drained.take(change)
            elif name in books.pools:
                self._report_free(POOLS, books.pools[name], round(value * scale(name)))
            elif name in books.table.config.resources and name in books.accounts:
                self._report_free(books.accounts[name], host, round(value * scale(name)))
        self.host_changed(host)

    def _report_free(self, account: int, entry: int, free: int) -> None:
        """Of a site's own resource, whatever is neither free nor reserved is in use outside XCE."""
        books, before = self._books, self._foreign.get((account, entry), 0)
        self._foreign[account, entry] = foreign = max(0, books.live.free[account][entry] + before - free)
        change = [(account, entry, foreign - before)]
        books.live.take(change)
        books.drained.take(change)
        self._gained(change)

    def host_changed(self, host: int) -> None:
        self.circumstances += 1
        self._changed([(SLOTS, host, 0)])
        self._gained([(SLOTS, host, 0)])

    def _changed(self, charges: Iterable[Charge]) -> None:
        self.version += 1
        stale = self._ranking.stale
        for account, entry, _ in charges:
            if account != POOLS:
                stale.add(entry)

    def _gained(self, charges: Iterable[Charge]) -> None:
        gains, last = self.gains, -1
        for account, entry, _ in charges:
            if account == POOLS:
                self.pool_gain_count += 1
                self.gains_by_pool[entry] += 1
            elif entry != last:
                gains.append(last := entry)
                self.gain_count += 1
        if len(gains) > 2 * _REMEMBERED_GAINS:
            del gains[:-_REMEMBERED_GAINS]
