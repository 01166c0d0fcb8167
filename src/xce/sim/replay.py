"""Replays a workload: submits its jobs to a virtual cluster at their times, and reports each one's result."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from math import inf
from signal import SIGKILL

from msgspec import Struct
from msgspec.structs import replace

from xce.config.schema import Config
from xce.config.times import WEEK
from xce.model.changes import Changes, ClusterState, Snapshot
from xce.model.errors import XceError
from xce.model.job import FINISHED, STARTED, WAITING, Job
from xce.model.selection import Selection
from xce.model.spec import JobSpec, Program, Request
from xce.sim.configs import with_unlimited_memory
from xce.sim.elastic import VirtualProviders
from xce.sim.history import MemoryHistory, NoHistory
from xce.sim.memory import MemoryUse, memory_use, only_memory
from xce.sim.virtual import VirtualCluster
from xce.sim.workload import Arrival, Element, Progress, Workload

TIMEOUT = 2 * WEEK  # idle virtual time to wait for a run window or a delay to let a job start
_RECORD_EVERY = 128  # jobs: changes are taken in batches, as a busy daemon commits them
_PROGRESS_EVERY = 64  # starts
_PROGRAM = Program(b"-")  # logs have no commands


class Result(Struct, array_like=True, gc=False):
    """The result of one replayed job or array element."""

    turn: int  # its position in arrival order
    index: int
    id: str
    user: str
    queue: str
    tasks: int
    submit: float
    start: float = 0  # of its last attempt
    end: float = 0
    run: float = 0
    wait: float = 0  # before its last attempt, and suspended in it
    ending: str = ""  # DONE, EXIT or a TERM_ name; empty if it never ran
    causes: tuple[tuple[str, float], ...] = ()
    why_not: str = ""
    memory: MemoryUse | None = None


@dataclass
class Setup:
    """The cluster on which a workload is replayed."""

    config: Config
    is_pool: bool = False  # one host that has only slots, so requirements are ignored
    queues: Container[str] = ()  # unconfigured queues whose jobs are rejected, not sent to the default queue
    notes: list[str] = field(default_factory=list)
    applications: Container[str] = ()  # as `queues`, for profiles

    @property
    def slots(self) -> int:
        return sum(host.slots for host in self.config.hosts.values())


class Replay:
    """One replay of a workload. At each instant, jobs end in start order, then jobs arrive, then one session runs."""

    def __init__(
        self, workload: Workload, setup: Setup, on_result: Callable[[Result], None], *, learns: bool = True
    ) -> None:
        self.too_wide = 0  # jobs that were left out because the pool is smaller than they are
        self.unknown_queues: set[str] = set()
        self.unknown_applications: set[str] = set()
        self._workload = workload
        self._setup = setup
        self._on_result = on_result
        self._progress: Progress | None = None
        self._starts, self._all_starts = 0, len(workload.arrivals)
        if workload.is_live:
            self._all_starts = sum(len((each.spec and each.spec.array) or (0,)) for each in workload.arrivals)
        self._unfinished: dict[int, tuple[int, Arrival]] = {}  # by job id, with the turn
        self._last_begin = -inf
        # On a pool only slots count. Jobs reserve memory there only to be right-sized, and it never runs out.
        self._pool_has_memory = setup.is_pool and not workload.is_live and setup.config.lowers_reservations
        self._cluster = VirtualCluster(
            with_unlimited_memory(setup.config) if self._pool_has_memory else setup.config,
            self._length,
            result_of=self._result if workload.has_outcomes else None,
            now=next((arrival.submit for arrival in workload.arrivals), 0),
            utc_offset=workload.utc_offset,
            snapshot=Snapshot(ClusterState(), (), predictions=workload.predictions),
            history=MemoryHistory() if workload.is_live else NoHistory(),
        )
        self._cluster.controller.stop_recording()
        if not learns:
            self._cluster.controller.stop_learning()
        self._cluster.on_commit = self._collect

    def run(self, progress: Progress | None) -> None:
        cluster, self._progress = self._cluster, progress
        widest = self._setup.slots if self._setup.is_pool else inf
        now = cluster.now
        for turn, arrival in enumerate(self._workload.arrivals):
            if arrival.tasks > widest:
                self.too_wide += 1
                continue
            if arrival.submit > now:
                now = arrival.submit
                cluster.run_until(now)
            self._submit(turn, arrival)
            if not turn % _RECORD_EVERY:
                cluster.record()
        cluster.catch_up()
        busy_until = max(now, self._last_begin)
        while self._unfinished and cluster.step(inf if (busy := cluster.next_end() < inf) else busy_until + TIMEOUT):
            if busy:
                busy_until = max(busy_until, cluster.now)
        while cluster.providers and cluster.providers.has_machines and cluster.step(busy_until + 2 * TIMEOUT):
            pass  # idle hosts are paid for until they are returned
        self._report_unfinished()

    @property
    def providers(self) -> VirtualProviders | None:
        return self._cluster.providers

    def _submit(self, turn: int, arrival: Arrival) -> None:
        try:
            job = self._submit_original(arrival, arrival.spec) if arrival.spec else self._submit_logged(arrival)
        except XceError as error:
            why = "refused: " + str(error).partition("\n")[0]
            for index in (arrival.spec and arrival.spec.array) or (0,):
                self._on_result(_not_run(turn, index, arrival, why))
        else:
            self._unfinished[job.id] = (turn, arrival)

    def _submit_logged(self, arrival: Arrival) -> Job:
        setup, queue = self._setup, arrival.queue
        if queue and queue not in setup.config.queues and queue not in setup.queues:
            self.unknown_queues.add(queue)
            queue = ""
        application = arrival.application
        if application and application not in setup.config.applications and application not in setup.applications:
            self.unknown_applications.add(application)
            application = ""
        requirements: tuple[str, ...] = ()
        if arrival.requirement and not setup.is_pool:
            requirements = (arrival.requirement,)
        elif self._pool_has_memory:
            requirements = only_memory(arrival.requirement)
        request = Request(
            arrival.user,
            queue or setup.config.default_queue,
            arrival.project,
            tasks=(arrival.tasks, arrival.tasks),
            requirements=requirements,
            run_limit=arrival.run_limit,
            application=application,
        )
        program = Program(arrival.command.encode(errors="replace")) if arrival.command else _PROGRAM
        return self._cluster.controller.submit(JobSpec(request, program, arrival.name, job_group=arrival.job_group), {})

    def _submit_original(self, arrival: Arrival, spec: JobSpec) -> Job:
        controller = self._cluster.controller
        controller.reserve_ids(int(arrival.id) - 1)
        self._last_begin = max(self._last_begin, spec.begin or -inf)
        if spec.request.advance_reservation not in ("", *controller.advance_reservations):
            spec = spec.with_values(advance_reservation="")  # a replay has only those of the configuration
        try:
            return controller.submit(spec, {})
        except XceError:
            if spec.dependency is None:
                raise
        return controller.submit(replace(spec, dependency=None), {})  # it names a job from before the replay

    def _recorded_run(self, job: Job) -> Arrival | Element:
        arrival = self._unfinished[job.id][1]
        return arrival.elements.get(job.index, arrival) if arrival.elements else arrival

    def _length(self, job: Job) -> float:
        self._starts += 1
        if self._progress and not self._starts % _PROGRESS_EVERY:
            self._progress(min(1, self._starts / self._all_starts))
        return self._recorded_run(job).length

    def _result(self, job: Job) -> tuple[int, int]:
        ran = self._recorded_run(job)
        has_ending = isinstance(ran, Arrival) and ran.ending  # then no exit code requeues it
        return -SIGKILL if has_ending else ran.exit_code, ran.peak_mem

    def _collect(self, changes: Changes) -> None:
        arrays, config, is_pool = set(), self._setup.config, self._setup.is_pool
        for job in changes.jobs:
            outcome, run = job.outcome, job.run
            if outcome is None or job.state not in FINISHED:
                continue
            if job.indices is None:
                turn, arrival = self._unfinished.pop(job.id)
                index, label = 0, arrival.id
            else:
                turn, arrival = self._unfinished[job.id]
                index, label = job.index, job.label
                arrays.add(job.id)
            if run is None:
                self._report_not_run(job, turn, arrival, outcome.detail or str(outcome.term))
                continue
            length, wait = outcome.ended - run.started - job.paused, run.started - arrival.submit + job.paused
            self._on_result(
                Result(
                    turn,
                    index,
                    label,
                    arrival.user,
                    arrival.queue,
                    run.allocation.tasks if arrival.spec else arrival.tasks,
                    arrival.submit,
                    run.started,
                    outcome.ended,
                    length,
                    wait,
                    outcome.term or arrival.ending or job.state,
                    job.waits,
                    "",
                    memory_use(job, config, arrival.requirement if is_pool else ""),
                )
            )
        for job_id in arrays:
            if not any(n for state, n in self._cluster.controller.counts(job_id).items() if state not in FINISHED):
                del self._unfinished[job_id]

    def _report_unfinished(self) -> None:
        controller = self._cluster.controller
        for job in controller.select(Selection(states=WAITING | STARTED)):
            why = "was never resumed"
            if job.state in WAITING:
                why = controller.never(job) or controller.reasons(job)[0].text
            self._report_not_run(job, *self._unfinished[job.id], why)

    def _report_not_run(self, job: Job, turn: int, arrival: Arrival, why: str) -> None:
        for index in job.indices or (0,):
            self._on_result(_not_run(turn, index, arrival, why))


def _not_run(turn: int, index: int, arrival: Arrival, why: str) -> Result:
    label = f"{arrival.id}[{index}]" if index else arrival.id
    return Result(turn, index, label, arrival.user, arrival.queue, arrival.tasks, arrival.submit, why_not=why)
