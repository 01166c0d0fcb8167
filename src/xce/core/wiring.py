"""Builds the parts of the core, connects them, and gives them the jobs of a snapshot."""

from collections.abc import Callable
from operator import attrgetter

from xce.config.schema import Config
from xce.core.dependencies.tracker import Dependencies
from xce.core.elastic.feasibility import TemplateFeasibility
from xce.core.elastic.policy import ElasticPolicy
from xce.core.hosts.administration import Administration
from xce.core.hosts.advance_reservations import AdvanceReservations, Audit
from xce.core.hosts.owner_policy import OwnerPolicies
from xce.core.hosts.quarantine import Quarantine
from xce.core.job_groups.administration import GroupAdministration
from xce.core.job_groups.limits import GroupLimits
from xce.core.job_groups.tree import GroupTree
from xce.core.job_kinds import Lifecycles
from xce.core.jobs.actions import JobActions
from xce.core.jobs.admission import Admission
from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.modification import JobModifier
from xce.core.jobs.packing import Packer
from xce.core.jobs.reruns import Reruns
from xce.core.jobs.store import JobStore
from xce.core.outbox import Outbox
from xce.core.prediction.predictor import Predictor
from xce.core.right_sizing.running import GrowingReservations
from xce.core.scheduler.plugins import Factories
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.changes import History, Snapshot
from xce.model.job import Job


class Parts:
    """The objects that hold the cluster's state. `Controller` sends them events, and `Queries` reads them."""

    def __init__(
        self,
        config: Config,
        history: History,
        now: float,
        snapshot: Snapshot,
        utc_offset: float,
        plugins: Factories,
        *,
        chunks_expire: bool,
        review_limit: float,
        polls_licences: bool,
        has_elims: bool,
        has_providers: bool,
        audit: Audit,
        evict: Callable[[str, str], None],
    ) -> None:
        """`Controller` documents the options. `audit` and `evict` are its methods, which no constructor may call."""
        config = config.with_unix_members(snapshot.unix_members or config.unix_members)
        self.cluster_state = state = snapshot.cluster_state
        self.timers = timers = Timers(now)
        self.outbox = outbox = Outbox()
        self.store = store = JobStore(history)

        # Scheduling
        predictor = Predictor(snapshot.predictions)
        self.scheduler = scheduler = Scheduler(
            config, timers, state, snapshot.past_use, plugins, polls_licences, has_elims, predictor
        )
        scheduler.utc_offset, scheduler.tracer.settings = utc_offset, state.tracing

        # A job's way from its submission to its end
        self.dependencies = dependencies = Dependencies(store)
        groups = GroupTree(snapshot.job_groups, scheduler, timers, outbox)
        self.group_limits = group_limits = GroupLimits(groups, scheduler, timers)
        store.count_in_group, scheduler.count_in_group = groups.count_unfinished, group_limits.count_started
        self.eligibility = eligibility = Eligibility(store, dependencies, scheduler, timers, group_limits)
        quarantine = Quarantine(scheduler, state, outbox)
        self.lifecycles = lifecycles = Lifecycles(store, eligibility, scheduler, timers, state, outbox, quarantine)
        lifecycles.sweeps.chunks_expire, lifecycles.review_limit = chunks_expire, review_limit
        self.admission = admission = Admission(scheduler, store, state)
        self.packer = Packer(store, scheduler)

        # Users' requests about jobs
        self.actions = JobActions(store, eligibility, lifecycles, admission, scheduler, timers)
        self.modifier = JobModifier(store, dependencies, eligibility, lifecycles, admission, scheduler, timers)
        self.reruns = Reruns(store, eligibility, lifecycles, admission, self.actions, scheduler, timers)

        # Hosts, queues, job groups and reservations
        self.administration = Administration(scheduler, state, outbox, quarantine)
        self.owners = OwnerPolicies(scheduler, timers, state, lifecycles, outbox)
        self.job_groups = GroupAdministration(groups, scheduler, outbox)
        self.job_groups.follow_config()
        self.stored_reservations = snapshot.advance_reservations
        self.advance_reservations = AdvanceReservations(
            self.stored_reservations, scheduler, store, eligibility, lifecycles, timers, outbox, audit
        )
        self.growing = GrowingReservations(scheduler, store, lifecycles, eligibility.reservations)

        # Elastic hosts
        self.elastic = ElasticPolicy(scheduler, timers, evict)
        self.feasibility = TemplateFeasibility(scheduler, timers, plugins) if has_providers else None
        if self.feasibility:
            scheduler.could_run_on_new_hosts = self.feasibility.could_run

    def restore(self, snapshot: Snapshot) -> None:
        """Take over a snapshot's unfinished jobs. Started ones get their resources before waiting ones are queued."""
        lifecycle_of, admit, now = self.lifecycles.of, self.eligibility.admit, self.timers.now
        resolver = self.scheduler.resolver
        jobs = [*snapshot.jobs, *self.packer.load(snapshot.blocks, now)]
        for job in jobs:
            if job.run is None and (job.spec.inherited or resolver.request_defaults):
                job.spec = resolver.waiting(job.spec)
            lifecycle_of(job).restore(job)
        started = sorted([job for job in jobs if job.run], key=attrgetter("key"))
        started.sort(key=attrgetter("run.started"))  # sorting by both at once holds the interpreter lock for too long
        for job in started:
            if lifecycle_of(job).holds_resources:
                self.scheduler.enter(job, restored=True)
        for job in jobs:
            if job.run is None:
                since = _waits_recorded_until(job) if job.waits or job.events else job.submitted
                admit(job, since if since < now else now)
        self.packer.enqueue_loaded()
        self.growing.restore(jobs)
        self.owners.review_all()
        self.advance_reservations.review()
        self.lifecycles.propagate()


def _waits_recorded_until(job: Job) -> float:
    """The time up to which a waiting job's `waits` and events cover its wait."""
    recorded = job.submitted + sum([seconds for _, seconds in job.waits])
    return max(recorded, job.events[-1].time) if job.events else recorded
