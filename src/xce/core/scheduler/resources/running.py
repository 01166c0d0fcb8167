"""Accounting for running jobs: what they hold on the live ledger, when they should end, and what has been freed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from operator import attrgetter

from msgspec import Struct

from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.preemption.victims import VictimIndex
from xce.core.scheduler.queue.fairshare import FairShare
from xce.core.scheduler.request.compiled import expected_length
from xce.core.scheduler.resources.end_times import EndTimeIndex, HostJobs, RunningJob
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, Cap, Charge, Charges, Ledger, ResourceLedgers
from xce.core.scheduler.resources.limits import Limits
from xce.model.job import Allocation, Bucket, Job, State
from xce.resreq.names import scale

# A job of unknown length is taken to end beyond any known time, and the older of two such jobs first. A wide job
# therefore waits only for jobs that were already running, and newer ones cannot starve it.
UNKNOWN_END = 1e15
_UNBOUNDED = 2**52  # the capacity of a dynamic resource, since any amount may be reported next
_REMEMBERED_GAINS = 64
_RUN = State.RUN


class Overtaken(Struct):
    """Records, for a pending job, the later jobs that started ahead of it."""

    overtakers: list[tuple[int, int]] = []  # those that took some of its caps while it had a reservation
    lacked: set[str] = set()  # the names of the caps that were reserved for it at the time


class RunningJobs:
    """The started jobs. Every change to the live ledger goes through here.

    It also counts gains: hosts and pools on which something was freed. The placer's cache of failures relies on them.
    """

    def __init__(self, ledgers: ResourceLedgers, limits: Limits, ranking: Ranking, fair_share: FairShare) -> None:
        self._ledgers, self._limits, self._ranking, self._fair_share = ledgers, limits, ranking, fair_share
        self.by_key: dict[tuple[int, int], RunningJob] = {}
        self._by_host_name: defaultdict[str, set[RunningJob]] = defaultdict(set)  # with the hosts that are gone
        self.by_end = EndTimeIndex()
        self.victims = VictimIndex(ledgers.table.config, ledgers.live)
        self.holders: defaultdict[Cap, EndTimeIndex] = defaultdict(EndTimeIndex)
        self.suspended: dict[tuple[int, int], RunningJob] = {}  # by preemption, a run window or a host owner
        self.overtaken: defaultdict[tuple[int, int], Overtaken] = defaultdict(Overtaken)
        # For licences that follow a server, by pool:
        self.checked_out: defaultdict[tuple[int, int], dict[int, int]] = defaultdict(dict)  # by each job
        self.returning: dict[int, int] = {}  # what ended jobs held, and the next poll should find free
        self.by_host: dict[int, HostJobs] = {}  # only for the hosts of users' advance reservations
        self.shared_version = 0  # rises with every change to the jobs of those that are reserved only in part
        self._closing: Mapping[str, float] = {}  # when each active, closed advance reservation ends its jobs
        self._has_limits = bool(ledgers.table.config.limits)
        self._numbers = count()
        self._external_use: dict[tuple[int, int], int] = {}
        self._used_mem = [0] * ledgers.table.size
        self.version = 0  # rises with every change to the live ledger or the hosts
        self.host_version = 0  # rises with every change that no job made
        self.gains: list[int] = []  # the latest hosts to gain room
        self.gain_count = 0  # all such gains so far
        self.pool_gain_count = 0
        self.gains_by_pool: defaultdict[int, int] = defaultdict(int)

    def enter(self, job: Job, now: float, charges: Charges | None = None, *, restored: bool = False) -> None:
        """Charge a started job to the live ledger. `charges`, if given, are those of its placement."""
        assert job.run
        running_job = self.by_key[job.key] = RunningJob(job, next(self._numbers), job.run.allocation.buckets)
        for bucket in running_job.buckets:
            running_job.slots += bucket.slots
            self._by_host_name[bucket.host].add(running_job)
        self._charge(running_job, charges or self._holdings(running_job, now), None if restored else now)

    def update(self, job: Job, now: float) -> None:
        """Follow a change in a started job's state, limits or use, or the passing of time."""
        running_job = self.by_key[job.key]
        before = running_job.charges
        self._release(running_job, now)
        self._charge(running_job, self._holdings(running_job, now), now)
        if running_job.charges != before:
            self._gained(before)

    def follow_memory(self, running_job: RunningJob, used: int) -> None:
        """Follow a change in the memory use of a job that has one bucket, without phases. It is a quicker `update`."""
        mem, before, host = self._ledgers.accounts["mem"], running_job.used_mem, running_job.followed_on
        if host is None:
            host = running_job.followed_on = self._ledgers.table.ids.get(running_job.buckets[0].host)
            if host is None:
                return
            running_job.reserved_mem = _charged(running_job.charges[:-1] if before else running_job.charges, mem, host)
        reserved, running_job.used_mem = running_job.reserved_mem, used
        self._used_mem[host] += used - before
        if 0 < used <= reserved and 0 < before <= reserved:
            return
        held = running_job.charges[:-1] if before else running_job.charges
        excess = used - reserved if used > reserved else 0
        running_job.charges = (*held, (mem, host, excess)) if used else held
        if growth := excess - (before - reserved if before > reserved else 0):
            change = [(mem, host, growth)]
            self._ledgers.live.free[mem][host] -= growth
            self._changed(change)
            self._gained(change)
            if self.victims.queues:
                self.victims.follow_memory(running_job, change)

    def leave(self, job: Job, now: float) -> None:
        running_job = self.by_key.pop(job.key)
        for bucket in running_job.buckets:
            on_host = self._by_host_name[bucket.host]
            on_host.discard(running_job)
            if not on_host and bucket.host not in self._ledgers.table.ids:
                del self._by_host_name[bucket.host]
        self._release(running_job, now)
        self._gained(running_job.charges)

    def released_by_suspension(self, job: Job) -> Charges:
        """What a suspended job must get back before it runs again."""
        assert job.run
        slots = Allocation(tuple(Bucket(each.host, each.tasks, each.slots) for each in job.run.allocation.buckets))
        quotas = [quota for quota in self._limits.quotas(job.spec.request) if quota.resource == "slots"]
        return self._ledgers.charges(slots, quotas)

    def take_over(self, earlier: "RunningJobs", now: float) -> None:
        """Charge the jobs of an earlier configuration under this one. `earlier` is of no use afterwards."""
        self.by_key, self._by_host_name, self._numbers = earlier.by_key, earlier._by_host_name, earlier._numbers
        for running_job in self.by_key.values():
            running_job.caps, running_job.account, running_job.used_mem, running_job.followed_on = (), None, 0, None
            self._charge(running_job, self._holdings(running_job, now), now)

    def host_names(self) -> set[str]:
        """The hosts that have jobs, with those that have been removed."""
        return {name for name, jobs in self._by_host_name.items() if jobs}

    def on_host(self, name: str) -> list[RunningJob]:
        """The jobs that have any part on a host, earliest start first. The host may have been removed."""
        return sorted(self._by_host_name.get(name, ()), key=attrgetter("number"))

    @contextmanager
    def released_from(self, name: str, now: float) -> Iterator[None]:
        """Take a host's jobs off the ledger while the host is added, changed or removed, and then charge them again."""
        running = self.on_host(name)
        for running_job in running:
            self._release(running_job, now)
        yield
        for running_job in running:
            before = running_job.charges
            self._charge(running_job, self._holdings(running_job, now), now)
            self._gained([charge for charge in before if charge[0] == POOLS])
        if not running:
            self._by_host_name.pop(name, None)

    def reset_host(self, host: int) -> None:
        """Follow `HostTable.set_host`: forget what the host has reported, and what was reserved on it."""
        size = self._ledgers.table.size
        self._used_mem[size:] = []
        self._used_mem += [0] * (size - len(self._used_mem))
        for account in self._ledgers.accounts.values():
            self._external_use.pop((account, host), None)
        self.by_host.pop(host, None)
        self.version, self.host_version = self.version + 1, self.host_version + 1

    def follow_advance_reservations(self, hosts: Mapping[int, bool], closing: Mapping[str, float], now: float) -> None:
        """Keep `by_host` for these hosts, and expect no job to outlast the time in `closing` of its reservation.

        `hosts` says of each whether it is reserved only in part.
        """
        self.version += 1
        if hosts != {host: on_host.is_shared for host, on_host in self.by_host.items()}:
            self.by_host = {host: HostJobs(is_shared) for host, is_shared in hosts.items()}
            for running_job in self.by_key.values() if hosts else ():
                self._note_hosts(running_job, is_running=True)
        for on_host in self.by_host.values():
            on_host.totals.clear()
        changed, self._closing = {id for id, _ in closing.items() ^ self._closing.items()}, closing
        for running_job in self.by_key.values() if changed else ():
            if running_job.job.spec.request.advance_reservation in changed:
                self.update(running_job.job, now)

    def _note_hosts(self, running_job: RunningJob, *, is_running: bool) -> None:
        for account, host, amount in running_job.charges:
            if account == SLOTS and (on_host := self.by_host.get(host)):
                on_host.totals.clear()
                self.shared_version += on_host.is_shared
                before = on_host.slots.pop(running_job, 0)
                if is_running:
                    on_host.slots[running_job] = before + amount

    def ledger_at(self, moment: float) -> Ledger:
        """The live ledger without the jobs that are due by this time, worked out from the smaller side."""
        ends = self.by_end.ends
        if ends and ends[len(ends) // 2] > moment:
            ledger = self._ledgers.live.copy()
            ledger.give(c for each in takewhile(lambda each: each.end <= moment, self.by_end) for c in each.charges)
        else:
            ledger = self._ledgers.drained.copy()
            ledger.take(self.returning_charges())
            ledger.take(c for _, ending in self.by_end.after(moment) for each in ending for c in each.charges)
        return ledger

    def _holdings(self, running_job: RunningJob, now: float) -> Charges:
        job = running_job.job
        assert job.run
        quotas = self._limits.quotas(job.spec.request)
        charges = self._ledgers.charges(job.run.allocation, quotas, now - job.run.started, with_slots=not job.preempted)
        if self.checked_out and job.key in self.checked_out:
            charges = (*charges, *_unreserved_checkouts(self.checked_out[job.key], charges))
        if job.usage and job.usage.mem:
            return (*charges, *self._excess_memory(running_job, job.usage.mem, charges))
        return charges

    def _charge(self, running_job: RunningJob, charges: Charges, charged_from: float | None) -> None:
        job = running_job.job
        assert job.run
        running_job.charges = charges
        self._ledgers.live.take(charges)
        self._changed(charges)
        request, is_running = job.spec.request, job.state is _RUN
        if job.ending:
            running_job.end = 0.0
        elif is_running and (length := expected_length(request)) is not None:
            running_job.end = job.run.started + job.paused + length
        else:
            running_job.end = UNKNOWN_END + running_job.number
        if self.by_host:
            running_job.end = min(running_job.end, self._closing.get(request.advance_reservation, running_job.end))
            self._note_hosts(running_job, is_running=True)
        self.by_end.add(running_job)
        if self.victims.queues:
            self.victims.add(running_job)
        if self._has_limits or job.run.allocation.shared or (self.checked_out and job.key in self.checked_out):
            running_job.caps = tuple(self._ledgers.caps(charges))
            for cap in running_job.caps:
                self.holders[cap].add(running_job)
        if is_running or not job.preempted:
            running_job.account = self._fair_share.account(request)
            self._fair_share.run(running_job.account, running_job.slots, charged_from)
        else:
            self.suspended[job.key] = running_job

    def _release(self, running_job: RunningJob, now: float) -> None:
        self._ledgers.live.give(running_job.charges)
        self._changed(running_job.charges)
        self.by_end.remove(running_job)
        if self.by_host:
            self._note_hosts(running_job, is_running=False)
        if self.victims.queues:
            self.victims.discard(running_job)
        for cap in running_job.caps:
            self.holders[cap].remove(running_job)
        if running_job.account:
            self._fair_share.run(running_job.account, -running_job.slots, now)
            running_job.account = None
        else:
            del self.suspended[running_job.job.key]
        running_job.followed_on = None
        if running_job.used_mem:
            self._used_mem[running_job.charges[-1][1]] -= running_job.used_mem
            running_job.used_mem = 0

    def _excess_memory(self, running_job: RunningJob, used: int, charges: Charges) -> Charges:
        """The charge for memory that a job uses beyond its reservation. It must be the job's last charge."""
        assert running_job.job.run
        host = self._ledgers.table.ids.get(running_job.job.run.allocation.buckets[0].host)
        if host is None:
            return ()
        mem = self._ledgers.accounts["mem"]
        reserved = _charged(charges, mem, host)
        if len((allocation := running_job.job.run.allocation).buckets) > 1:
            # `used` is the sum over all of its hosts. The first one's part is taken to be as its reservation or tasks.
            if total := allocation.memory:
                used = used * reserved // total
            else:
                used = used * allocation.tasks_by_host().get(allocation.buckets[0].host, 0) // allocation.tasks
        running_job.used_mem = used
        self._used_mem[host] += used
        return [(mem, host, max(0, used - reserved))]

    def report_load(self, host: int, load: Mapping[str, float]) -> None:
        ledgers = self._ledgers
        columns, measured = ledgers.table.load, ledgers.table.hosts[host].measured
        for name, value in load.items():
            if name in columns:
                columns[name][host] = value
            elif name in measured:
                account = ledgers.accounts[name]
                by_jobs = self._used_mem[host] if name == "mem" else 0
                external_use = max(0, ledgers.idle.free[account][host] - int(value) - by_jobs)
                if change := external_use - self._external_use.get((account, host), 0):
                    self._external_use[account, host] = external_use
                    ledgers.live.free[account][host] -= change
                    ledgers.drained.free[account][host] -= change
            elif name in ledgers.pools and not ledgers.table.config.resources[name].flexlm:
                self._report_free(POOLS, ledgers.pools[name], round(value * scale(name)))
            elif name in ledgers.table.config.resources and name in ledgers.accounts:
                self._report_free(ledgers.accounts[name], host, round(value * scale(name)))
        self.host_changed(host)

    def _report_free(self, account: int, entry: int, free: int) -> None:
        """Record the free amount of a site's own resource. What is neither free nor reserved is in use outside XCE."""
        ledgers, before = self._ledgers, self._external_use.get((account, entry), 0)
        self._external_use[account, entry] = external_use = max(0, ledgers.live.free[account][entry] + before - free)
        change = [(account, entry, external_use - before)]
        ledgers.live.take(change)
        ledgers.drained.take(change)
        self._gained(change)

    def set_pool(self, pool: int, total: int, outside: int, returning: int) -> None:
        """Set a licence's total, what is held of it outside XCE, and what ended jobs have yet to return."""
        ledgers = self._ledgers
        idle, drained, live = (ledger.free[POOLS] for ledger in (ledgers.idle, ledgers.drained, ledgers.live))
        usable_gain = total - outside - drained[pool]
        gain = usable_gain - returning + self.returning.pop(pool, 0)
        if returning:
            self.returning[pool] = returning
        idle[pool], drained[pool], live[pool] = total, total - outside, live[pool] + gain
        self.host_version += bool(usable_gain)
        self._changed(())
        if gain > 0:
            self._gained([(POOLS, pool, gain)])

    def returning_charges(self) -> Charges:
        """The licences that ended jobs have yet to return. Backfill and preemption count on them."""
        return [(POOLS, pool, amount) for pool, amount in self.returning.items()]

    def report_dynamic(self, name: str, host: int | None, value: float | None) -> None:
        """Set what an elim reports of a host's resource, or of a shared one. Reservations count on top of that."""
        ledgers, amount = self._ledgers, round((value or 0) * scale(name))
        ledgers.table.has_value[name][slice(None) if host is None else host] = value is not None
        if host is not None and name in ledgers.table.load:
            self.report_load(host, {name: value or 0})
            return
        account, entry = (POOLS, ledgers.pools[name]) if host is None else (ledgers.accounts[name], host)
        ledgers.idle.free[account][entry] = _UNBOUNDED
        change = [(account, entry, ledgers.drained.free[account][entry] - amount)]
        ledgers.live.take(change)
        ledgers.drained.take(change)
        self.host_version += 1
        self._changed(change)
        self._gained(change)

    def host_changed(self, host: int) -> None:
        self.host_version += 1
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


def _charged(charges: Charges, account: int, entry: int) -> int:
    total = 0
    for each_account, each_entry, amount in charges:
        if each_account == account and each_entry == entry:
            total += amount
    return total


def _unreserved_checkouts(checked_out: Mapping[int, int], charges: Charges) -> Iterator[Charge]:
    """The charges for tokens that a job has checked out beyond its reservation."""
    for pool, amount in checked_out.items():
        reserved = _charged(charges, POOLS, pool)
        if amount > reserved:
            yield POOLS, pool, amount - reserved
