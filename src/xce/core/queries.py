"""The read-only interface of the core: questions about jobs, hosts, queues and sweeps."""

from collections.abc import Iterator, Mapping
from copy import copy, deepcopy
from typing import Protocol

from xce.config.resolver import Resolver
from xce.config.schema import Config
from xce.core import status
from xce.core.hosts.matching import matching_hosts
from xce.core.hosts.owner_policy import TAKEN_BACK
from xce.core.jobs.lifecycle import WINDOW_CLOSED, orders_for
from xce.core.jobs.waits import add_waits
from xce.core.right_sizing.advice import advise
from xce.core.scheduler.inspect import Inspector
from xce.core.scheduler.queue.request_classes import PackedJob, place_of
from xce.core.sweeps.host_selection import Pick
from xce.core.sweeps.progress import command_name
from xce.core.sweeps.state import SweepActivity
from xce.core.wiring import Parts
from xce.model.advance_reservation import AdvanceReservation
from xce.model.audit import AuditEvent
from xce.model.changes import History, Snapshot
from xce.model.dependency import Condition
from xce.model.job import FINISHED, WAITING, Job, State
from xce.model.licences import LicenceStatus, OtherHolder
from xce.model.orders import AttemptId, Order
from xce.model.prediction import Estimate, MemoryAdvice, Prediction
from xce.model.reasons import Code, Reason, never_notice
from xce.model.selection import JobRef, Selection
from xce.model.spec import JobSpec
from xce.model.sweep import Offer
from xce.protocol.cluster import HostStatus, JobGroupStatus, LimitUse, QueueStatus, ShareStatus, Truth
from xce.protocol.elastic import ElasticState
from xce.resreq import with_size_unit

__all__ = ["TAKEN_BACK", "WINDOW_CLOSED", "ClusterStateView", "Pick", "Queries", "SweepActivity", "command_name"]


class ClusterStateView(Protocol):
    """The fields of `ClusterState` that other packages may read."""

    @property
    def next_id(self) -> int: ...

    @property
    def quarantined_hosts(self) -> Mapping[str, str]: ...

    @property
    def busy_hosts(self) -> Mapping[str, str]: ...

    @property
    def claimed_hosts(self) -> Mapping[str, float]: ...

    @property
    def programs(self) -> Mapping[str, Mapping[str, Offer]]: ...


class Queries:
    """The read-only half of `Controller`. Code that only reads takes this type, and so cannot send events.

    The jobs that it returns are the core's own records, which callers must not change. `Cluster` documents the methods
    that have no docstring here.
    """

    def __init__(self, parts: Parts) -> None:
        self._cluster_state, self._timers, self._outbox = parts.cluster_state, parts.timers, parts.outbox
        self._store, self._scheduler, self._dependencies = parts.store, parts.scheduler, parts.dependencies
        self._eligibility, self._admission, self._group_limits = parts.eligibility, parts.admission, parts.group_limits
        self._lifecycles, self._sweeps = parts.lifecycles, parts.lifecycles.sweeps
        self._stored_reservations, self.elastic = parts.stored_reservations, parts.elastic
        self._unreachable: set[str] = set()  # hosts

    # The cluster

    @property
    def config(self) -> Config:
        return self._scheduler.config

    @property
    def elastic_state(self) -> ElasticState:
        return self.elastic.state

    def built_in_pickers(self) -> list[str]:
        return self._scheduler.scheduler_state.plugins.built_in_pickers

    @property
    def now(self) -> float:
        return self._timers.now

    @property
    def utc_offset(self) -> float:
        return self._scheduler.utc_offset

    @property
    def cluster_state(self) -> ClusterStateView:
        return self._cluster_state

    @property
    def history(self) -> History:
        return self._store.history

    @property
    def inspector(self) -> Inspector:
        """Answers questions about the scheduler's resources and decisions."""
        return Inspector(self._scheduler, self._timers, self._cluster_state)

    def snapshot(self) -> Snapshot:
        """A copy of the state, from which another controller can start."""
        jobs = [self.with_waits(job) for job in self._store]
        jobs += [copy(chunk.job) for chunk in self._sweeps.chunks.values()]
        past_use = self._scheduler.fair_share.everything()
        return Snapshot(
            deepcopy(self._cluster_state),
            jobs,
            past_use,
            self.config.unix_members,
            job_groups=self._group_limits.tree.stored(),
            advance_reservations=deepcopy(self._stored_reservations),
            predictions=self._scheduler.predictor.everything(),
        )

    def content(self, digest: bytes) -> bytes:
        found = self._outbox.changes.contents.get(digest)
        return self.history.content(digest) if found is None else found

    # Dry runs

    def check_config(self, config: Config) -> None:
        """Raise the error that `Controller.reconfigure` would."""
        self._scheduler.check_config(config)

    def admitted(self, spec: JobSpec) -> JobSpec:
        """The spec with its queue's defaults filled in. Raises if the queue would reject it."""
        return self._admission.admit(spec, self.now)

    def check(self, spec: JobSpec) -> None:
        """Raise what `Controller.submit` would, except about the dependency, which may name a job yet to come."""
        self._admission.check_size(self.admitted(spec))

    # Finding jobs

    def find(self, ref: JobRef) -> list[Job]:
        return self._store.find(ref)

    def unfinished(self, ref: JobRef) -> list[Job]:
        """Whole records, which may cover more elements than `ref` names. The history is not read."""
        return self._store.unfinished(ref)

    def any_record(self, ref: JobRef) -> Job | None:
        """One whole record that `ref` overlaps: an unfinished one, if there is one."""
        return self._store.any_record(ref)

    @property
    def needs_commit(self) -> bool:
        return self._store.needs_drain

    def parts(self, ref: JobRef, *, with_finished: bool) -> list[JobRef]:
        return self._store.parts(ref, with_finished=with_finished)

    def failed(self, ref: JobRef) -> Iterator[Job]:
        """The whole records in EXIT that `ref` overlaps. The cluster may change between two of them."""
        return self._store.failed(ref)

    def latest_named(self, user: str, name: str) -> int | None:
        """The id of the user's latest job of that name, in which `*` matches anything."""
        finished = self._store.latest_finished(Selection(frozenset({user}), name=name))
        return max([*self._store.unfinished_named(user, name), *([finished.id] if finished else [])], default=None)

    def submitted_as(self, key: str) -> int | None:
        """The job that the request with this key has submitted or rerun."""
        return self._outbox.changes.submissions.get(key) or self.history.submitted_as(key)

    def select(self, selection: Selection) -> Iterator[Job]:
        return self._store.select(selection)

    def newest(self, before: tuple[int, int]) -> Iterator[Job]:
        """The unfinished records with lower keys, highest first. The cluster may change between two of them."""
        return self._store.newest(before)

    def unpacked(self) -> Iterator[Job]:
        """The unfinished records, without most pending ones of a long queue. Interactive jobs are all among them."""
        return self._store.unpacked()

    def running(self, attempt: AttemptId) -> Job | None:
        """The job or chunk, if this attempt is the one under way."""
        job = self._store.holder(attempt.job, attempt.element) or self._sweeps.chunk(attempt.job, attempt.element)
        return job if job and job.run and job.attempt == attempt.attempt else None

    def started(self) -> list[Job]:
        """What the hosts run, earliest start first: ordinary jobs and sweeps' chunks."""
        return [running_job.job for running_job in self._scheduler.scheduler_state.running_jobs.by_key.values()]

    @property
    def started_count(self) -> int:
        return len(self._scheduler.scheduler_state.running_jobs.by_key)

    def started_on(self, host: str) -> list[Job]:
        """Those of `started` that have any part on this host, which may have been removed."""
        return [running_job.job for running_job in self._scheduler.scheduler_state.running_jobs.on_host(host)]

    def hosts_with_jobs(self) -> set[str]:
        """The hosts on which `started_on` finds any."""
        return self._scheduler.scheduler_state.running_jobs.host_names()

    def started_jobs(self) -> list[Job]:
        """The started jobs as listings show them: each sweep once, without its chunks."""
        sweeps = [sweep.job for sweep in self._sweeps.states.values() if sweep.job.run]
        return [job for job in self.started() if not job.chunk] + sweeps

    # Counting jobs

    @property
    def pending(self) -> int:
        """The number of waiting jobs and array elements."""
        return self._store.pending

    def waiting(self) -> Iterator[tuple[str, str, int]]:
        """The current cause, the queue and the size of groups of waiting jobs. The cluster may change between two."""
        for request_class in list(self._scheduler.pending.classes.values()):
            count = sum([e.count for e in request_class.entries if isinstance(e, PackedJob) or not e.job.chunk])
            yield request_class.cause, request_class.request.queue, count
        for request_class in self._group_limits.waiting_classes():
            count = sum([e.count for e in request_class.entries if isinstance(e, PackedJob) or not e.job.chunk])
            yield request_class.cause, request_class.request.queue, count
        for cause, job in self._eligibility.blocked():
            yield cause, job.spec.request.queue, job.count

    def state_counts(self) -> Iterator[tuple[State, int]]:
        """The state and the size of groups of unfinished jobs. The cluster may change between two."""
        packed, others = self._store.packed_counts.total(), self._store.unpacked()
        yield State.PEND, packed
        yield from ((job.state, job.count) for job in others if job.state not in FINISHED)

    def counts(self, job_id: int) -> Mapping[State, int]:
        return self._store.counts(job_id)

    # About one job

    def with_waits(self, job: Job) -> Job:
        """A copy of a record, whose `waits` include the wait that is under way."""
        result = copy(job)
        if job.state in WAITING and (record := self._store.holder(job.id, job.index)):
            add_waits(result, self._eligibility.waits(record))
        return result

    def reasons(self, job: Job) -> list[Reason]:
        record = self._store.holder(job.id, job.index)
        if record is None or record.run:
            return [Reason(Code.NEW, "it has just left the queue")]
        return self._eligibility.reasons(record, job.index) or self._lifecycles.of(record).pending_reasons(record)

    def place_in_queue(self, job: Job) -> tuple[int, ...]:
        return -self.config.project_priority(job.spec.request), -job.spec.request.priority, place_of(job)

    def is_unreachable(self, job: Job) -> bool:
        if job.run is None or job.outcome or not self._lifecycles.of(job).holds_resources:
            return False
        return job.run.allocation.buckets[0].host in self._unreachable

    def never(self, job: Job) -> str | None:
        reasons = self._scheduler.never(job.spec.request)
        return never_notice(reasons) if reasons else None

    def predicted_run_time(self, job: Job) -> Estimate | None:
        return self._scheduler.predictor.run_time(job)

    def prediction(self, job: Job) -> Prediction:
        return self._scheduler.predictor.predict(job)

    def memory_advice(self, job: Job) -> MemoryAdvice | None:
        """A smaller memory request for a job like this one, unless right-sizing is off or history justifies none."""
        return advise(self._scheduler, job)

    def requirement(self, job: Job) -> str:
        text = self.inspector.effective_requirement(job.spec.request)
        return text if self.config.unit_for_limits == "MB" else with_size_unit(text, "MB")

    def orders_for(self, job: Job) -> list[Order]:
        """The orders that bring a host up to date with a started job's record."""
        return orders_for(job)

    # Dependencies

    def resolve(self, by: str, dependency: str) -> Condition:
        return self._dependencies.resolve(by, dependency, self.now)

    def truth(self, condition: Condition) -> Truth:
        return self._dependencies.verdict(condition).truth

    def doomed(self, job: Job) -> tuple[JobRef, Reason] | None:
        return self._dependencies.doomed(job)

    # Sweeps

    def sweep_activity(self, job_id: int) -> SweepActivity | None:
        """The running chunks of a sweep. None once it has finished."""
        sweep = self._sweeps.states.get(job_id)
        return sweep.activity() if sweep else None

    def sweep_picks(self, job: Job) -> list[Pick]:
        """Each host's eligibility and score for an unfinished sweep's next chunk, best first."""
        return self._sweeps.picks(job)

    # Job groups

    def job_groups(self, path: str = "") -> Iterator[JobGroupStatus]:
        groups = self._group_limits.tree.groups
        chosen = groups[path].subtree() if path in groups else () if path else groups.values()
        return (JobGroupStatus(each.path, each.record.owner, each.record.limit, each.started) for each in list(chosen))

    def ahead_in_job_group(self, job: Job, path: str) -> int:
        """How many eligible jobs and elements of an existing group, with its subgroups, come before this record."""
        return self._group_limits.jobs_ahead(job, self._group_limits.tree.groups[path])

    # Hosts, queues and users

    def hosts(self) -> list[HostStatus]:
        return status.hosts(self._scheduler, self._cluster_state)

    def matching_hosts(self, requirement: str, origin: str, order: str = "") -> list[str]:
        if self.config.unit_for_limits != "MB":
            requirement = with_size_unit(requirement, self.config.unit_for_limits)
        return matching_hosts(self._scheduler.scheduler_state, requirement, origin, order)

    def attribute(self, host: str, resource: str) -> float:
        table = self._scheduler.scheduler_state.table
        return float(table.column(resource)[table.ids[host]])

    def queues(self, *, count_tasks: bool = True) -> list[QueueStatus]:
        """Highest priority first. Counting their tasks reads every unfinished job."""
        return status.queues(self._scheduler, self._cluster_state, self._store if count_tasks else None)

    def users(self) -> Mapping[str, Mapping[State, int]]:
        return status.tasks_by(lambda request: request.user, self._scheduler, self._store)

    def applications(self) -> Mapping[str, Mapping[State, int]]:
        return status.tasks_by(lambda request: request.application, self._scheduler, self._store)

    @property
    def resolver(self) -> Resolver:
        return self._scheduler.resolver

    def known_users(self) -> set[str]:
        """The users who have jobs or past use."""
        return {*self._store.pending_by_user, *(use.user for use in self._scheduler.fair_share.everything())}

    def shares(self, queue: str | None = None) -> list[ShareStatus]:
        tree = self.inspector.share_tree(queue)
        return [ShareStatus(n.path, n.shares, n.running, n.used, n.standing, n.level) for n in tree]

    def shared(self) -> Mapping[str, tuple[int, int]]:
        return status.shared(self._scheduler)

    @property
    def advance_reservations(self) -> Mapping[str, AdvanceReservation]:
        return self._scheduler.advance_reservations

    def advance_reservation_use(self, id: str) -> Mapping[str, int]:
        return self._scheduler.scheduler_state.calendar.used(id) if id in self.advance_reservations else {}

    def audit_log(self) -> Iterator[AuditEvent]:
        return self.history.audit_log()

    def shared_demand(self) -> Mapping[str, float]:
        return status.shared_demand(self._scheduler)

    def licences(self) -> list[LicenceStatus]:
        return [self._scheduler.licences.status(name) for name in self.config.licences()]

    def other_licence_holders(self, resource: str) -> list[OtherHolder]:
        """Who holds a licence's tokens besides running jobs, largest first."""
        return self._scheduler.licences.other_holders(resource)

    def licence_needs_poll(self, resource: str) -> bool:
        """Whether tokens are withheld that a poll could free: none has been made yet, or a job has ended since."""
        return self._scheduler.licences.needs_poll(resource)

    def limits(self) -> list[LimitUse]:
        return self._scheduler.scheduler_state.limits.in_use()
