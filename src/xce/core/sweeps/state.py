"""What is kept in memory of one unfinished sweep, and the records that are made from it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec.structs import replace

from xce.core.sweeps import progress
from xce.core.sweeps.chunk_size import FLOOR, LONGEST_LEASE, Runner, Speeds
from xce.core.sweeps.host_selection import Pick, Way, lease_request
from xce.model.indices import Indices
from xce.model.job import Allocation, Bucket, Job, Run, State, Usage
from xce.model.spec import JobSpec, Request
from xce.model.sweep import Chunk, Sweep, SweepProgress, chunk_key

_FIRST_LEASE = 1000  # lower indices are the bids'


@dataclass(slots=True, eq=False)
class HeldChunk:
    """A lease that a host has."""

    job: Job  # the record by which the scheduler and the host know it
    ran: int = 0  # as last reported
    silence: int = 0  # checks since then
    is_recalled: bool = False

    @property
    def terms(self) -> Chunk:
        assert self.job.chunk
        return self.job.chunk

    @property
    def run(self) -> Run:
        assert self.job.run
        return self.job.run

    @property
    def host(self) -> str:
        return self.run.allocation.buckets[0].host

    @property
    def runner(self) -> Runner:
        return self.host, self.terms.program


@dataclass(slots=True, eq=False)
class ChunkRequest:
    """A waiting record that asks the scheduler for leases, on the hosts that run one program with the same needs."""

    job: Job
    request: Request  # of its leases
    ways: dict[str, Way]  # by host
    is_queued: bool = False


@dataclass(slots=True, eq=False)
class SweepState:
    job: Job
    leases: dict[int, HeldChunk] = field(default_factory=dict)  # by index; not the revoked ones
    bids: dict[int, ChunkRequest] = field(default_factory=dict)
    basis: object = None  # all that the bids were made from
    speeds: Speeds = field(default_factory=Speeds)
    unfit: dict[Runner, str] = field(default_factory=dict)
    unfit_for: float = 0
    laggards: frozenset[Runner] = frozenset()
    wake_at: float = 0
    tasks: Counter[str] = field(default_factory=Counter)  # by host
    most_tasks: dict[str, int] = field(default_factory=dict)
    _firsts: list[int] = field(default_factory=list)  # the number of each piece's first item, and one past the last

    def __post_init__(self) -> None:
        self._firsts = list(accumulate((piece.count for piece in self.sweep.pieces), initial=1))

    @property
    def sweep(self) -> Sweep:
        assert self.job.spec.sweep
        return self.job.spec.sweep

    @property
    def tally(self) -> SweepProgress:
        assert self.job.progress
        return self.job.progress

    @property
    def left(self) -> int:
        return sum([span.count for span in self.tally.waiting])

    @property
    def wants_leases(self) -> bool:
        limit = self.job.spec.array_limit
        return bool(self.tally.waiting) and not self.is_ending and not (limit and len(self.leases) >= limit)

    @property
    def is_ending(self) -> bool:
        return bool(self.job.ending or self.tally.halt)

    def make_bids(self, picks: Iterable[Pick], names: list[str]) -> None:
        job, request = self.job, self.job.spec.request
        groups: dict[tuple[str, ...] | None, dict[str, Way]] = {}
        order = ["", *self.sweep.programs]
        usable = [(order.index(way.program), pick.system, way) for pick in picks for way in pick.ways]
        for _, system, way in sorted(usable, key=lambda each: each[:2]):
            groups.setdefault(way.needs, {}).setdefault(names[system], way)
        if request.run_limit is not None:  # it is each item's, and the last may start when the lease is nearly over
            request = replace(request, run_limit=request.run_limit + int(LONGEST_LEASE))
        self.bids = {}
        for index, (needs, ways) in zip(range(_FIRST_LEASE), groups.items(), strict=False):
            own = lease_request(request, needs)
            spec = JobSpec(replace(own, hosts=() if len(ways) == len(names) else tuple(ways)), job.spec.program)
            record = Job(job.id, spec, job.submitted, Indices.one(index), rank=job.rank, chunk=Chunk())
            self.bids[index] = ChunkRequest(record, own, ways)
        runners = {(host, way.program) for bid in self.bids.values() for host, way in bid.ways.items()}
        self.speeds.keep_only(runners.__contains__)

    def grant(self, bid: ChunkRequest, run: Run, *, is_busy: bool) -> HeldChunk:
        """Take the next items out of the tally, all from one piece."""
        job, tally, spec, host = self.job, self.tally, self.job.spec, run.allocation.buckets[0].host
        way, span = bid.ways[host], progress.next_span(tally, host)
        runner, at = (host, way.program), bisect_right(self._firsts, span.first) - 1
        size = FLOOR if is_busy else self.speeds.size(runner, self.left)
        job.progress, items = progress.take(tally, span, min(size, self._firsts[at + 1] - span.first))
        piece = self.sweep.pieces[at]
        lease = Chunk(
            items,
            piece,
            items.first - self._firsts[at],
            way.program,
            self.speeds.timeout(runner, items.count),
            spec.request.run_limit,
            last_try=items.failures >= self.sweep.retries,
            placeholder=self.sweep.placeholder,
            ends_at_failure=bool(self.sweep.halt_after),
        )
        program = replace(
            spec.program,
            arguments=way.words + spec.program.arguments,
            script=piece.chunk and chunk_key(spec.request.user, piece.chunk),
            stdout=b"/dev/null",
        )
        own = JobSpec(bid.request, program, spec.name, from_host=spec.from_host, rerunnable=True)
        index = Indices.one(_FIRST_LEASE + tally.leases)
        return HeldChunk(Job(job.id, own, job.submitted, index, State.RUN, attempt=1, run=run, chunk=lease))

    def add(self, held: HeldChunk) -> None:
        assert held.terms.items
        self.leases[held.job.index] = held
        self.speeds.granted(held.runner, held.terms.items.count, held.run.started)
        for host, tasks in held.run.allocation.tasks_by_host().items():
            self.tasks[host] += tasks
            self.most_tasks[host] = max(self.tasks[host], self.most_tasks.get(host, 0))

    def remove(self, held: HeldChunk, ran: int = 0, failed: int = 0, seconds: float = 0) -> None:
        del self.leases[held.job.index]
        self.speeds.ended(held.runner, ran, failed, seconds)
        self.tasks.subtract(held.run.allocation.tasks_by_host())

    def charge(self, held: HeldChunk, usage: Usage, now: float) -> None:
        """Add what a lease has held and used to the sweep's own account."""
        tally, seconds, buckets = self.tally, held.job.run_time(now), held.run.allocation.buckets
        mem = sum([hold.amount for bucket in buckets for hold in bucket.holds if hold.resource == "mem"])
        self.job.progress = replace(
            tally,
            slot_seconds=tally.slot_seconds + seconds * sum([bucket.slots for bucket in buckets]),
            gpu_seconds=tally.gpu_seconds + seconds * sum([len(bucket.gpus) for bucket in buckets]),
            mem_seconds=tally.mem_seconds + seconds * mem,
        )
        before = self.job.usage or Usage()
        self.job.usage = Usage(before.cpu_time + usage.cpu_time, peak_mem=max(before.peak_mem, usage.peak_mem))

    def show_hosts(self) -> None:
        """In the sweep's own record, for those who list jobs: its leases or, with none, the most that it has had."""
        if self.job.run and (tasks := +self.tasks or self.most_tasks):
            buckets = tuple(Bucket(host, count, count) for host, count in tasks.items())
            self.job.run = Run(self.job.run.started, Allocation(buckets))
