"""Admission control: what a queue accepts, and the defaults that it fills in."""

from msgspec.structs import replace

from xce.config.schema import Config, Queue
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


class Admission:
    """Validates and completes submitted jobs. Equal requests come out as one shared object."""

    def __init__(self, scheduler: Scheduler, store: JobStore, cluster_state: ClusterState) -> None:
        self._scheduler, self._store, self._cluster_state = scheduler, store, cluster_state
        self.reconfigure()

    def reconfigure(self) -> None:
        """Take up the scheduler's current configuration, and drop what was derived from the last one."""
        self._config = self._scheduler.config
        self._admitted: dict[Request, Request] = {}
        self._interner = SpecInterner()
        self._pending_limits = PendingLimits(self._config)

    def admit(self, spec: JobSpec, now: float) -> JobSpec:
        if spec.request.user == "root" and not self._config.root_jobs:
            raise NotPermitted(
                "Root's jobs are refused. Submit as another user, or set root_jobs = true under [cluster] in xce.toml"
            )
        spec = self.completed(spec)
        self.check_open(spec.request.queue)
        if spec.deadline is not None:
            check_times(spec, now)
        self._interner.share(spec)
        return spec

    def check_size(self, spec: JobSpec) -> None:
        """Check a new job against the largest array size and the limits on pending jobs."""
        count, most = len(spec.array) if spec.array else 1, self._config.max_array_size
        if count > most:
            raise XceError(f"Job array index too large: an array may have {most:,} elements; this one has {count:,}")
        self.check_pending(spec.request.user, count)

    def check_pending(self, user: str, count: int) -> None:
        self._pending_limits.check(user, count, self._store.pending, self._store.pending_by_user)

    def check_open(self, queue: str) -> None:
        if not self._cluster_state.open_queues.get(queue, self._config.queues[queue].open):
            raise XceError(f"{queue}: Queue has been closed")

    def completed(self, spec: JobSpec) -> JobSpec:
        """The spec with its queue's defaults. Raises if the queue does not accept it."""
        if " " in spec.request.queue:
            return self._in_first_suitable_queue(spec)
        submitted, request, inherited = spec.request, self._request(spec), spec.inherited
        for limit in ("run_limit", "mem_limit"):
            if getattr(submitted, limit) is None and getattr(request, limit) is not None and limit not in inherited:
                inherited += (limit,)
        return replace(spec, request=request, inherited=inherited)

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

    def _request(self, spec: JobSpec) -> Request:
        request = self._admitted.get(spec.request)
        if request is None:
            request = self._filled_in(spec.request, spec.from_host)
            if not request.origin:
                if len(self._admitted) >= _CACHED_REQUESTS:
                    self._admitted.clear()
                self._admitted[spec.request] = request
        return request

    def _filled_in(self, request: Request, from_host: str) -> Request:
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
        run_limit = (queue.default_run_limit or queue.max_run_limit) if request.run_limit is None else request.run_limit
        if run_limit and queue.max_run_limit and run_limit > queue.max_run_limit:
            raise _over_limit("RUNLIMIT", queue, f"{queue.max_run_limit / 60:g} minutes")
        mem_limit = request.mem_limit or queue.default_mem_limit or queue.max_mem_limit
        if mem_limit and queue.max_mem_limit and mem_limit > queue.max_mem_limit:
            raise _over_limit("MEMLIMIT", queue, format_amount("mem", queue.max_mem_limit))
        tasks = request.tasks
        if tasks and queue.max_tasks and tasks[0] <= queue.max_tasks < tasks[1]:
            tasks = (tasks[0], queue.max_tasks)
        request = replace(
            request,
            queue=queue.name,
            project=request.project or DEFAULT_PROJECT,
            tasks=tasks,
            run_limit=run_limit,
            mem_limit=mem_limit,
            origin=from_host if "local" in " ".join((queue.requirement, *request.requirements)) else "",
        )
        try:
            compiled = self._scheduler.scheduler_state.compiler.compile(request)
        except PluginError:  # not the user's fault: the job waits, and says why
            return request
        _check_compiled(queue, compiled)
        return request


def check_times(spec: JobSpec, now: float) -> None:
    if spec.deadline is not None and spec.deadline <= max(now, spec.begin or now):
        raise XceError("The termination time must lie after the begin time, and in the future")


def _check_hosts(config: Config, queue: Queue, names: tuple[str, ...]) -> None:
    hosts = config.known_hosts(names)
    if queue.hosts and hosts.isdisjoint(config.expand_hosts(queue.hosts)):
        raise XceError(f"Host or host group is not used by the queue {queue.name}")


def _check_compiled(queue: Queue, compiled: CompiledRequest) -> None:
    if queue.max_tasks and any(alternative.min_tasks > queue.max_tasks for alternative in compiled.alternatives):
        raise XceError(f"Too many tasks requested: queue {queue.name} allows {queue.max_tasks:,}")
    if not queue.exclusive and (
        compiled.exclusive or any(term.ask.sections.cu and term.ask.sections.cu.exclusive for term in compiled.terms)
    ):
        raise XceError(f"Queue {queue.name} does not accept EXCLUSIVE jobs")


def _over_limit(limit: str, queue: Queue, most: str) -> XceError:
    return XceError(f"{limit}: Cannot exceed queue's hard limit(s): {queue.name} allows {most}")
