"""Admission control: what a queue and an application profile accept, and the defaults that they fill in."""

from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from xce.config.advance_reservations import is_for
from xce.config.old_hosts import new_option
from xce.config.resolver import JobPolicy
from xce.config.schema import Config, Host, Queue
from xce.core.jobs.pending_limits import PendingLimits
from xce.core.jobs.store import JobStore
from xce.core.scheduler.request.compiled import CompiledRequest
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.scheduler import Scheduler
from xce.model.changes import ClusterState
from xce.model.errors import NotPermitted, XceError
from xce.model.spec import DEFAULT_PROJECT, JobSpec, Request, SpecInterner
from xce.resreq import format_amount

_CACHED_REQUESTS = 16_384


class _Admitted(NamedTuple):
    request: Request
    inherited: tuple[str, ...]
    policy: JobPolicy


class Admission:
    """Validates and completes submitted jobs. Equal requests come out as one shared object."""

    def __init__(self, scheduler: Scheduler, store: JobStore, cluster_state: ClusterState) -> None:
        self._scheduler, self._store, self._cluster_state = scheduler, store, cluster_state
        self.reconfigure()

    def reconfigure(self) -> None:
        """Take up the scheduler's current configuration, and drop what was derived from the last one."""
        self._config = self._scheduler.config
        self._admitted: dict[Request, _Admitted] = {}
        self._interner = SpecInterner()
        self._pending_limits = PendingLimits(self._config)

    def follow_host(self, name: str) -> None:
        """Take up a configuration that differs only in this host. Requests that name a removed one become invalid."""
        self._config = self._scheduler.config
        if name not in self._config.hosts:
            self._admitted = {}

    def admit(self, spec: JobSpec, now: float) -> JobSpec:
        if spec.request.user == "root" and not self._config.root_jobs:
            raise NotPermitted(
                "Root's jobs are refused. Submit as another user, or set root_jobs = true under [cluster] in xce.toml"
            )
        if spec.request.application or self._config.default_application:
            spec = self.with_application(spec)
        if spec.request.advance_reservation:
            spec = self.with_advance_reservation(spec)
        spec = self.completed(spec)
        self.check_open(spec.request.queue)
        if spec.deadline is not None:
            check_times(spec, now)
        self._interner.share(spec)
        return spec

    def readmit(self, spec: JobSpec, now: float) -> JobSpec:
        """Admit a finished job as it was submitted. If its advance reservation is gone, it becomes an ordinary job."""
        spec = spec.as_submitted()
        request = replace(spec.request, avoided_hosts=(), excluded_hosts=())
        if request.advance_reservation not in self._scheduler.advance_reservations:
            request = replace(request, advance_reservation="")
        return self.admit(replace(spec, request=request), now)

    def with_application(self, spec: JobSpec) -> JobSpec:
        """The spec with the default profile if it names none. While the cluster has no profile, -app is ignored."""
        name = spec.request.application
        if name and not self._config.applications:
            return spec.with_values(application="", ignored=tuple(dict.fromkeys((*spec.ignored, f"-app {name}"[:200]))))
        return spec if name else spec.with_values(application=self._config.default_application)

    def with_advance_reservation(self, spec: JobSpec) -> JobSpec:
        """Check that a job may use the reservation that it names. While the cluster has none, -U is ignored."""
        request, id = spec.request, spec.request.advance_reservation
        if not self._scheduler.advance_reservations:
            ignored = tuple(dict.fromkeys((*spec.ignored, f"-U {id}"[:200])))
            return spec.with_values(advance_reservation="", ignored=ignored)
        reservation = self._scheduler.known_advance_reservation(id)
        if not reservation.users:
            raise NotPermitted(f"{id}: No job may use a system reservation")
        if not is_for(self._config, reservation, request.user):
            raise NotPermitted(f"{id}: User {request.user} cannot use the reservation")
        if request.hosts and self._config.known_hosts(request.hosts).isdisjoint(reservation.hosts):
            raise XceError(f"{id}: The specified hosts are not in the reservation")
        return spec

    def check_size(self, spec: JobSpec) -> None:
        """Check a new job against the largest array size and the limits on pending jobs."""
        count, most = len(spec.array) if spec.array else 1, self._config.max_array_size
        if count > most:
            raise XceError(f"Job array index too large: an array may have {most:,} elements; this one has {count:,}")
        if self._pending_limits.exist:
            self.check_pending(spec.request.user, count)

    def check_pending(self, user: str, count: int) -> None:
        self._pending_limits.check(user, count, self._store.pending, self._store.pending_by_user)

    def check_open(self, queue: str) -> None:
        if not self._cluster_state.open_queues.get(queue, self._config.queues[queue].open):
            raise XceError(f"{queue}: Queue has been closed")

    def completed(self, spec: JobSpec) -> JobSpec:
        """The spec with its profile's and its queue's defaults. Raises if either does not accept it."""
        if " " in spec.request.queue:
            return self._in_first_suitable_queue(spec)
        if (option := new_option(spec.program)) != spec.request.new_option:
            spec = spec.with_values(new_option=option)
        request, inherited, policy = self._admitted.get(spec.request) or self._admit_request(spec)
        for name in policy.program_maxima:
            _check_maximum(policy, name, getattr(spec.program, name))
        if policy.container and spec.program.container is None:
            try:
                policy.container.value.with_users_image(spec.program.chosen_image)
            except XceError as error:
                raise XceError(f"{error} (for {policy.container.source})") from None
        return replace(spec, request=request, inherited=spec.inherited + inherited)

    def _in_first_suitable_queue(self, spec: JobSpec) -> JobSpec:
        """Use the first of several queues that accepts the job. If none does, raise the first one's error."""
        errors = []
        for queue in dict.fromkeys(spec.request.queue.split() or [""]):
            try:
                completed = self.completed(replace(spec, request=replace(spec.request, queue=queue)))
                self.check_open(completed.request.queue)
                return completed
            except XceError as error:
                errors.append(error)
        raise errors[0]

    def _admit_request(self, spec: JobSpec) -> _Admitted:
        admitted = self._filled_in(spec.request, spec.from_host)
        if not admitted.request.origin:
            if len(self._admitted) >= _CACHED_REQUESTS:
                self._admitted.clear()
            self._admitted[spec.request] = admitted
        return admitted

    def _filled_in(self, request: Request, from_host: str) -> _Admitted:
        config = self._config
        queue = config.known_queue(request.queue or config.default_queue)
        if not config.may_use(request.user, queue):
            raise NotPermitted(f"User {request.user} cannot use the queue {queue.name}")
        group = config.groups.get(request.group)
        if group and not group.admits(request.user):
            raise NotPermitted(f"{request.group}: User not in the specified user group")
        project = request.project if request.project in config.projects else DEFAULT_PROJECT
        if project in config.projects and not config.may_charge(request.user, project):
            raise NotPermitted(f"User {request.user} is not a member of the project {project}")
        if config.strict_lsf and (queue.picker or config.picker) == "fairshare":
            leaf = self._scheduler.fair_share.path(replace(request, queue=queue.name))[-1]
            if not leaf.shares:
                raise NotPermitted(f"User {request.user} cannot use the queue {queue.name}, and has no shares in it")
        if request.hosts:
            _check_hosts(config, queue, request.hosts)
        if request.application:
            config.known_application(request.application)
        if request.queue != queue.name or not request.project:
            request = replace(request, queue=queue.name, project=request.project or DEFAULT_PROJECT)
        policy = self._scheduler.resolver.policy(request)
        assert policy
        request, inherited = policy.filled_in(request)
        for name in ("run_limit", "mem_limit") if policy.maxima else ():
            _check_maximum(policy, name, getattr(request, name))
        is_local = "local" in " ".join((*config.site_requirements(request), *request.requirements))
        tasks, origin = _cut_tasks(policy, request.tasks), from_host if is_local else ""
        if tasks != request.tasks or origin != request.origin:
            request = replace(request, tasks=tasks, origin=origin)
        with suppress(PluginError):  # not the user's fault: the job waits, and says why
            _check_compiled(queue, policy, self._scheduler.pending.compile_similar(request))
        return _Admitted(request, inherited, policy)


def check_times(spec: JobSpec, now: float) -> None:
    if spec.deadline is not None and spec.deadline <= max(now, spec.begin or now):
        raise XceError("The termination time must lie after the begin time, and in the future")


def _check_hosts(config: Config, queue: Queue, names: tuple[str, ...]) -> None:
    hosts = config.known_hosts(names)
    listed = config.expand_hosts(queue.hosts)
    is_limited = queue.hosts or any(config.hosts[name].template for name in hosts if name in config.hosts)
    if is_limited and not any(
        config.queue_may_use(queue, config.hosts.get(name) or Host(name, 0, 0), listed) for name in hosts
    ):
        raise XceError(f"Host or host group is not used by the queue {queue.name}")


def _cut_tasks(policy: JobPolicy, tasks: tuple[int, int] | None) -> tuple[int, int] | None:
    """The part of a range of tasks that the policy allows, or all of it if there is no such part."""
    if tasks is None or not (policy.min_tasks or policy.maxima):
        return tasks
    least = max(tasks[0], policy.min_tasks.value) if policy.min_tasks else tasks[0]
    most = min(tasks[1], policy.maxima["tasks"].value) if "tasks" in policy.maxima else tasks[1]
    return (least, most) if least <= most else tasks


def _check_compiled(queue: Queue, policy: JobPolicy, compiled: CompiledRequest) -> None:
    most, least = policy.maxima.get("tasks"), policy.min_tasks
    if most and any(alternative.min_tasks > most.value for alternative in compiled.alternatives):
        raise XceError(f"Too many tasks requested: {most.source} allows {most.value:,}")
    if least and compiled.min_tasks < least.value:
        raise XceError(f"Too few tasks requested: {least.source} needs {least.value:,}")
    if not queue.exclusive and (
        compiled.exclusive or any(term.ask.sections.cu and term.ask.sections.cu.exclusive for term in compiled.terms)
    ):
        raise XceError(f"Queue {queue.name} does not accept EXCLUSIVE jobs")


def _check_maximum(policy: JobPolicy, name: str, value: int | None) -> None:
    most = policy.maxima.get(name)
    if most and value is not None and value > most.value:
        kind, _, owner = most.source.rpartition(" ")
        is_time, label = name in ("run_limit", "cpu_limit"), name.replace("_", "").upper()
        allowed = f"{most.value / 60:g} minutes" if is_time else format_amount("mem", most.value)
        raise XceError(f"{label}: Cannot exceed {kind}'s hard limit(s): {owner} allows {allowed}")
