"""A copy of a live cluster: as a workload to replay, or as a state to go on from."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from statistics import median

from msgspec import Struct, msgpack
from msgspec.structs import replace

from xce.config.membership import Membership
from xce.config.schema import Config, Host
from xce.model.changes import Changes, ClusterState, PastUse, Snapshot
from xce.model.indices import Indices
from xce.model.job import FINISHED, EventKind, Job, State
from xce.sim.configs import config_bytes, load_config
from xce.sim.history import MemoryHistory
from xce.sim.virtual import VirtualCluster
from xce.sim.worker import sleep_length
from xce.sim.workload import NOT_STARTED, Arrival, Element, Workload

USUAL_LENGTH = 3600  # of a job about which nothing at all is known


class LiveState(Struct):
    """All that a copy needs besides the jobs."""

    config: Config
    machine: Host  # the daemon's, with which a configuration file is read
    slots: int | None
    membership: Membership | None  # with which it is read instead, in a cluster of many machines
    now: float
    utc_offset: float
    standing: ClusterState
    past_use: list[PastUse]
    loads: dict[str, dict[str, float]]
    user: str  # who asked


def pack(value: LiveState | list[Job]) -> str:
    return b64encode(zlib.compress(msgpack.encode(value), 1)).decode()


class LiveCopy:
    def __init__(self, packed: list[str]) -> None:
        """`packed` has the circumstances, and then batches of jobs."""
        first, *batches = (zlib.decompress(b64decode(text)) for text in packed)
        self.circumstances = msgpack.decode(first, type=LiveState)
        jobs = chain.from_iterable(msgpack.decode(batch, type=list[Job]) for batch in batches)
        self.jobs = sorted(jobs, key=lambda job: job.key)

    def read_config(self, path: Path | str | None) -> Config:
        """A file as the daemon would read it; with no path, the configuration in use."""
        facts = self.circumstances
        if not path:
            return facts.config
        if facts.membership:
            config = facts.membership.read_config(config_bytes(path), str(path))
        else:
            config = load_config(path, facts.machine, facts.slots)
        return config.with_unix_members(config.unix_members | facts.config.unix_members)

    def fork(self) -> VirtualCluster:
        """As in any shell, a job runs until it is finished by hand, reaches its limit or has slept enough."""
        facts, history = self.circumstances, MemoryHistory()
        history.commit(Changes(jobs=self.jobs))
        snapshot = Snapshot(facts.standing, [job for job in self.jobs if job.state not in FINISHED], facts.past_use)
        cluster = VirtualCluster(
            facts.config, now=facts.now, utc_offset=facts.utc_offset, snapshot=snapshot, history=history
        )
        for host, load in facts.loads.items():
            cluster.controller.report_load(host, load)
        return cluster

    def workload(self) -> Workload:
        """Every job from its submission on, the unfinished ones with a guess at their length."""
        facts = self.circumstances
        workload = Workload(f"cluster {facts.config.name}", utc_offset=facts.utc_offset, dated=True, is_live=True)
        workload.arrivals.extend(self._arrivals(workload))
        if not len(workload.arrivals):
            workload.notes.append("The cluster has no recent or waiting job to replay")
        if guessed := sum(job.count for job in self.jobs if job.state not in FINISHED):
            workload.notes.append(
                f"Unfinished jobs ({guessed:,}) are taken to run for their estimate or limit, or for the usual time"
            )
        return workload

    def _arrivals(self, workload: Workload) -> Iterator[Arrival]:
        usual = _usual_length(self.jobs, USUAL_LENGTH)
        submit = 0.0
        for job_id, group in groupby((job for job in self.jobs if not job.chunk), lambda job: job.id):
            records = list(group)
            kept = [job for job in records if job.run or job.state not in FINISHED]
            if left_out := sum(job.count for job in records) - sum(job.count for job in kept):
                workload.dropped[NOT_STARTED] += left_out
            if not kept:
                continue
            last, request = kept[-1], kept[-1].spec.request
            length = sleep_length(last) or request.run_estimate or _usual_length(kept, request.run_limit or usual)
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
    """A sweep is replayed as elements that hold as many slots for as long. Also returns the length of each."""
    assert sweep.progress
    assert sweep.spec.sweep
    tally, width = sweep.progress, sweep.run.allocation.tasks if sweep.run else 1
    share = 1 if sweep.outcome else (tally.done + tally.failed) / max(1, sweep.spec.sweep.count)
    indices = Indices(((1, width, 1),))
    spec = replace(sweep.spec, sweep=None, request=replace(sweep.spec.request, run_limit=None))
    if share:
        guess = tally.slot_seconds / width / share
    elif each := sleep_length(sweep):
        guess = each * sweep.spec.sweep.count / width
    return Job(sweep.id, spec, sweep.submitted, indices), guess


def _usual_length(jobs: Iterable[Job], otherwise: float) -> float:
    return median([job.run_time(job.outcome.ended) for job in jobs if job.run and job.outcome] or [otherwise])
