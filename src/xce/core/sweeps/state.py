"""The in-memory state of one unfinished sweep, and the chunk records that are made from it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from xce.core.sweeps.chunk_size import MAX_CHUNK_SECONDS, MIN_CHUNK_ITEMS, Runner, Speeds
from xce.core.sweeps.host_selection import Pick, Way, chunk_request
from xce.core.sweeps.progress import next_span, take_items
from xce.model.indices import Indices
from xce.model.job import Allocation, Bucket, Job, Run, State, Usage
from xce.model.spec import JobSpec, Request
from xce.model.sweep import Chunk, Sweep, SweepProgress, block_key

_FIRST_CHUNK = 1000  # lower indices are those of the chunk requests


@dataclass(slots=True, eq=False)
class RunningChunk:
    """A chunk that has been dispatched to a host."""

    job: Job  # the record by which the scheduler and the host know it
    ran: int = 0  # items, as last reported
    missed_checks: int = 0  # expiry checks since then
    is_recalled: bool = False

    @property
    def chunk(self) -> Chunk:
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
        return self.host, self.chunk.program


@dataclass(slots=True, eq=False)
class ChunkRequest:
    """A pending record that asks the scheduler for chunks, on the hosts that run a program with the same needs."""

    job: Job
    request: Request  # of its chunks
    ways: dict[str, Way]  # by host
    is_queued: bool = False


class SweepActivity(NamedTuple):
    """What an unfinished sweep is running now."""

    chunks: list[Job]
    items_run: int  # in those chunks, as last reported
    tasks: Counter[str]  # by host
    first_open_item: int  # the lowest number that has no final result


@dataclass(slots=True, eq=False)
class SweepState:
    """One unfinished sweep: its record, its chunk requests, its running chunks and its hosts' speeds."""

    job: Job
    chunks: dict[int, RunningChunk] = field(default_factory=dict)  # by index; not the revoked ones
    requests: dict[int, ChunkRequest] = field(default_factory=dict)
    request_inputs: object = None  # what `requests` was computed from
    speeds: Speeds = field(default_factory=Speeds)
    unfit: dict[Runner, str] = field(default_factory=dict)  # why a host cannot run a program
    unfit_backoff: float = 0  # seconds until those are tried again
    stragglers: frozenset[Runner] = frozenset()
    wake_at: float = 0
    tasks: Counter[str] = field(default_factory=Counter)  # by host
    most_tasks: dict[str, int] = field(default_factory=dict)
    _firsts: list[int] = field(default_factory=list)  # the number of each piece's first item, and one past the last

    def __post_init__(self) -> None:
        self._firsts = list(accumulate((piece.count for piece in self.spec.pieces), initial=1))

    @property
    def spec(self) -> Sweep:
        assert self.job.spec.sweep
        return self.job.spec.sweep

    @property
    def progress(self) -> SweepProgress:
        assert self.job.progress
        return self.job.progress

    @property
    def left(self) -> int:
        return sum([span.count for span in self.progress.waiting])

    @property
    def wants_chunks(self) -> bool:
        limit = self.job.spec.array_limit
        return bool(self.progress.waiting) and not self.is_ending and not (limit and len(self.chunks) >= limit)

    @property
    def is_ending(self) -> bool:
        return bool(self.job.ending or self.progress.halt)

    def activity(self) -> SweepActivity:
        chunks = self.chunks.values()
        spans = (*self.progress.waiting[:1], *(running.chunk.items for running in chunks))
        first = min((span.first for span in spans if span), default=1)
        return SweepActivity([each.job for each in chunks], sum([each.ran for each in chunks]), +self.tasks, first)

    def make_requests(self, picks: Sequence[Pick], names: list[str]) -> None:
        job, request = self.job, self.job.spec.request
        groups: dict[tuple[str, ...] | None, dict[str, Way]] = {}
        order = ["", *self.spec.programs]
        usable = [(order.index(way.program), pick.system, way) for pick in picks for way in pick.ways]
        for _, system, way in sorted(usable, key=lambda each: each[:2]):
            groups.setdefault(way.needs, {}).setdefault(names[system], way)
        if request.run_limit is not None:  # it is each item's, and the last may start when the chunk is nearly over
            request = replace(request, run_limit=request.run_limit + int(MAX_CHUNK_SECONDS))
        self.requests = {}
        for index, (needs, ways) in zip(range(_FIRST_CHUNK), groups.items(), strict=False):
            own = chunk_request(request, needs)
            hosts = () if len(ways) == len(picks) else tuple(ways)
            spec = JobSpec(replace(own, hosts=hosts), job.spec.program, job_group=job.spec.job_group)
            record = Job(job.id, spec, job.submitted, Indices.one(index), rank=job.rank, chunk=Chunk())
            self.requests[index] = ChunkRequest(record, own, ways)
        runners = {(host, way.program) for each in self.requests.values() for host, way in each.ways.items()}
        self.speeds.keep_only(runners.__contains__)

    def cut_chunk(self, request: ChunkRequest, run: Run, *, is_busy: bool) -> RunningChunk:
        """Make a chunk of the next waiting items, all from one piece."""
        job, progress, spec, host = self.job, self.progress, self.job.spec, run.allocation.buckets[0].host
        way, span = request.ways[host], next_span(progress, host)
        runner, at = (host, way.program), bisect_right(self._firsts, span.first) - 1
        size = MIN_CHUNK_ITEMS if is_busy else self.speeds.size(runner, self.left)
        job.progress, items = take_items(progress, span, min(size, self._firsts[at + 1] - span.first))
        piece = self.spec.pieces[at]
        chunk = Chunk(
            items,
            piece,
            items.first - self._firsts[at],
            way.program,
            self.speeds.timeout(runner, items.count),
            spec.request.run_limit,
            last_try=items.failures >= self.spec.retries,
            placeholder=self.spec.placeholder,
            ends_at_failure=bool(self.spec.halt_after),
        )
        program = replace(
            spec.program,
            arguments=way.words + spec.program.arguments,
            script=piece.block and block_key(spec.request.user, piece.block),
            stdout=b"/dev/null",
        )
        own = JobSpec(
            request.request, program, spec.name, from_host=spec.from_host, rerunnable=True, job_group=spec.job_group
        )
        index = Indices.one(_FIRST_CHUNK + progress.chunks)
        return RunningChunk(Job(job.id, own, job.submitted, index, State.RUN, attempt=1, run=run, chunk=chunk))

    def add(self, running: RunningChunk) -> None:
        assert running.chunk.items
        self.chunks[running.job.index] = running
        self.speeds.started(running.runner, running.chunk.items.count, running.run.started)
        for host, tasks in running.run.allocation.tasks_by_host().items():
            self.tasks[host] += tasks
            self.most_tasks[host] = max(self.tasks[host], self.most_tasks.get(host, 0))

    def remove(self, running: RunningChunk, ran: int = 0, failed: int = 0, seconds: float = 0) -> None:
        del self.chunks[running.job.index]
        self.speeds.ended(running.runner, ran, failed, seconds)
        self.tasks.subtract(running.run.allocation.tasks_by_host())

    def charge(self, running: RunningChunk, usage: Usage, now: float) -> None:
        """Add a chunk's reserved and used resources to the sweep's totals."""
        progress, seconds, buckets = self.progress, running.job.run_time(now), running.run.allocation.buckets
        mem = sum([hold.amount for bucket in buckets for hold in bucket.holds if hold.resource == "mem"])
        self.job.progress = replace(
            progress,
            slot_seconds=progress.slot_seconds + seconds * sum([bucket.slots for bucket in buckets]),
            gpu_seconds=progress.gpu_seconds + seconds * sum([len(bucket.gpus) for bucket in buckets]),
            mem_seconds=progress.mem_seconds + seconds * mem,
        )
        before = self.job.usage or Usage()
        self.job.usage = Usage(before.cpu_time + usage.cpu_time, peak_mem=max(before.peak_mem, usage.peak_mem))

    def update_listed_hosts(self) -> None:
        """Set the hosts that listings show for the sweep: those of its chunks or, with none, the most it has used."""
        if self.job.run and (tasks := +self.tasks or self.most_tasks):
            buckets = tuple(Bucket(host, count, count) for host, count in tasks.items())
            self.job.run = Run(self.job.run.started, Allocation(buckets))
