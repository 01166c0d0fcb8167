"""Copies a running cluster into the simulator, as a workload to replay or as a state to continue from."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from statistics import median

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from xce.config.membership import Membership
from xce.config.schema import Config, DeclaredJobGroup, Host
from xce.model.advance_reservation import StoredReservations
from xce.model.changes import Changes, ClusterState, PastUse, Snapshot
from xce.model.indices import Indices
from xce.model.job import FINISHED, EventKind, Job, State
from xce.model.job_groups import DECLARED, JobGroup
from xce.model.prediction import StoredGroup
from xce.sim.configs import config_bytes, load_config
from xce.sim.history import MemoryHistory
from xce.sim.virtual import VirtualCluster
from xce.sim.worker import sleep_length
from xce.sim.workload import NOT_STARTED, Arrival, Element, Workload

DEFAULT_RUN_TIME = 3600  # seconds, for a job with no estimate, limit or history


class LiveState(Struct):
    """The state of a running cluster, apart from its jobs."""

    config: Config
    machine: Host  # the daemon's, with which a configuration file is read
    slots: int | None
    membership: Membership | None  # used instead of `machine` in a shared cluster
    now: float
    utc_offset: float
    standing: ClusterState
    past_use: list[PastUse]
    loads: dict[str, dict[str, float]]
    user: str  # who requested the copy
    job_groups: dict[str, JobGroup] = {}
    advance_reservations: StoredReservations = field(default_factory=StoredReservations)
    predictions: list[StoredGroup] = []


def pack(value: LiveState | list[Job]) -> str:
    return b64encode(zlib.compress(msgpack.encode(value), 1)).decode()


class LiveCopy:
    """A copy of a running cluster, decoded from the daemon's export."""

    def __init__(self, packed: list[str]) -> None:
        """`packed` has the `LiveState`, followed by batches of jobs."""
        first, *batches = (zlib.decompress(b64decode(text)) for text in packed)
        self.circumstances = msgpack.decode(first, type=LiveState)
        jobs = chain.from_iterable(msgpack.decode(batch, type=list[Job]) for batch in batches)
        self.jobs = sorted(jobs, key=lambda job: job.key)

    def read_config(self, path: Path | str | None) -> Config:
        """Read a file as the daemon would. Without a path, return the configuration in use."""
        state = self.circumstances
        if not path:
            return state.config
        if state.membership:
            config = state.membership.read_config(config_bytes(path), str(path))
        else:
            config = load_config(path, state.machine, state.slots)
        totals = {
            name: replace(config.resources[name], shared=state.config.resources[name].shared)
            for name in config.licences().keys() & state.config.licences().keys()
            if not config.resources[name].shared
        }
        config = replace(config, resources=config.resources | totals)
        return config.with_unix_members(config.unix_members | state.config.unix_members)

    def config_to_replay(self, path: Path | str | None) -> Config:
        """As `read_config`, with elims' values, and the limits of bgadd and bgmod that the file does not change."""
        state, config = self.circumstances, self.read_config(path)
        live = {
            name: DeclaredJobGroup(group.limit, group.owner)
            for name, group in state.job_groups.items()
            if not (name.startswith(DECLARED) or group.is_implicit)
            and config.job_groups.get(name) == state.config.job_groups.get(name)
        }
        return replace(self._with_elim_values(config), job_groups=config.job_groups | live)

    def _with_elim_values(self, config: Config) -> Config:
        """Give each dynamic resource its last reported value, wherever the configuration has none."""
        state, hosts, resources = self.circumstances, dict(config.hosts), dict(config.resources)
        dynamic = {name for name, resource in resources.items() if resource.elim}
        for host in hosts.keys() & state.config.hosts.keys() if dynamic else ():
            reported = {**state.config.hosts[host].resources, **state.loads.get(host, {})}
            own = {name: reported[name] for name in dynamic & reported.keys() if resources[name].shared is None}
            hosts[host] = replace(hosts[host], resources={**own, **hosts[host].resources})
            for name in dynamic & reported.keys():
                if resources[name].shared == 0:
                    resources[name] = replace(resources[name], shared=reported[name])
        return replace(config, hosts=hosts, resources=resources)

    def fork(self) -> VirtualCluster:
        """Create a virtual cluster in this state. Its jobs run until `finish`, a limit or the end of their `sleep`."""
        state, history = self.circumstances, MemoryHistory()
        history.commit(Changes(jobs=self.jobs))
        snapshot = Snapshot(
            state.standing,
            [job for job in self.jobs if job.state not in FINISHED],
            state.past_use,
            job_groups=state.job_groups,
            advance_reservations=state.advance_reservations,
            predictions=state.predictions,
        )
        cluster = VirtualCluster(
            state.config, now=state.now, utc_offset=state.utc_offset, snapshot=snapshot, history=history
        )
        dynamic = {name: each for name, each in state.config.resources.items() if each.elim}
        for host, load in state.loads.items():
            cluster.controller.report_load(host, {name: load[name] for name in load.keys() - dynamic})
            for name in load.keys() & dynamic:
                cluster.controller.report_elim(host if dynamic[name].shared is None else None, {name: load[name]}, {})
        return cluster

    def workload(self) -> Workload:
        """Return the jobs as a workload. The run times of unfinished jobs are estimated."""
        state = self.circumstances
        workload = Workload(f"cluster {state.config.name}", utc_offset=state.utc_offset, dated=True, is_live=True)
        workload.predictions = state.predictions
        workload.arrivals.extend(self._arrivals(workload))
        if not len(workload.arrivals):
            workload.notes.append("The cluster has no recent or waiting job to replay")
        if guessed := sum(job.count for job in self.jobs if job.state not in FINISHED):
            workload.notes.append(
                f"Unfinished jobs ({guessed:,}) are assumed to run for their estimate, their limit or the median time"
            )
        return workload

    def _arrivals(self, workload: Workload) -> Iterator[Arrival]:
        usual = _median_run_time(self.jobs, DEFAULT_RUN_TIME)
        submit = 0.0
        for job_id, group in groupby((job for job in self.jobs if not job.chunk), lambda job: job.id):
            records = list(group)
            kept = [job for job in records if job.run or job.state not in FINISHED]
            if left_out := sum(job.count for job in records) - sum(job.count for job in kept):
                workload.dropped[NOT_STARTED] += left_out
            if not kept:
                continue
            last, request = kept[-1], kept[-1].spec.request
            length = sleep_length(last) or request.run_estimate or _median_run_time(kept, request.run_limit or usual)
            if last.progress:
                last, length = _as_array(last, length)
                kept = [last]
            submit = max(submit, last.submitted)  # ids must rise, even if the clock was once set back
            releases = [event.time for event in last.events if event.what is EventKind.RELEASED]
            spec = replace(
                last.spec.as_submitted(),
                array=last.indices and Indices.of(sorted(chain.from_iterable(job.indices or () for job in kept))),
                hold=False,
                begin=max(filter(None, [last.spec.begin, *releases]), default=None),
                program=replace(last.spec.program, script=None, environment=None),
            )
            yield Arrival(
                id=str(job_id),
                submit=submit,
                length=length,
                tasks=request.tasks[0] if request.tasks else 1,
                run_limit=request.run_limit,
                user=request.user,
                queue=request.queue,
                spec=spec,
                elements={job.index: self._element(job, length) for job in kept if job.run},
            )

    def _element(self, job: Job, guess: float) -> Element:
        ran, peak = job.run_time(self.circumstances.now), job.usage.peak_mem if job.usage else 0
        if job.outcome is None:
            return Element(max(ran, guess), 0, peak)
        return Element(ran, 0 if job.state is State.DONE else job.outcome.exit_code or 1, peak)


def _as_array(sweep: Job, guess: float) -> tuple[Job, float]:
    """Convert a sweep to an array that uses the same slot time. Also return each element's run time."""
    assert sweep.progress
    assert sweep.spec.sweep
    progress, width = sweep.progress, sweep.run.allocation.tasks if sweep.run else 1
    share = 1 if sweep.outcome else (progress.done + progress.failed) / max(1, sweep.spec.sweep.count)
    indices = Indices(((1, width, 1),))
    spec = replace(sweep.spec, sweep=None, request=replace(sweep.spec.request, run_limit=None))
    if share:
        guess = progress.slot_seconds / width / share
    elif each := sleep_length(sweep):
        guess = each * sweep.spec.sweep.count / width
    return Job(sweep.id, spec, sweep.submitted, indices), guess


def _median_run_time(jobs: Iterable[Job], otherwise: float) -> float:
    return median([job.run_time(job.outcome.ended) for job in jobs if job.run and job.outcome] or [otherwise])
