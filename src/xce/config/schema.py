"""A cluster's configuration, after it has been read and checked. Times are seconds and sizes are bytes."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from xce.model.changes import UnixMembers
from xce.model.errors import NoSuchQueue, XceError
from xce.model.indices import MAX_ELEMENTS
from xce.model.spec import DEFAULT_PROJECT, Request
from xce.resreq.names import BUILT_IN, Kind
from xce.resreq.tree import Scope
from xce.util.text import suggestion

Backfill = Literal["none", "greedy", "easy"]
Dimension = Literal["user", "group", "queue", "project", "host"]
ShareLevel = Literal["project", "group", "user"]
SizeUnit = Literal["KB", "MB", "GB", "TB", "PB", "EB"]

WEEK = 7 * 24 * 3600
MAX_GPUS = 62
_HOSTS_TO_SUGGEST = 2000


class Gpu(Struct, frozen=True):
    id: str  # as CUDA_VISIBLE_DEVICES names it
    model: str = ""
    memory: int = 0


class Cpu(Struct, frozen=True):
    """A hardware thread. Core, socket and NUMA numbers are unique within the host."""

    id: int
    core: int
    socket: int = 0
    numa: int = 0


class OwnerPolicy(Struct, frozen=True):
    """When a borrowed host is busy, and what then becomes of ordinary jobs."""

    users: tuple[str, ...] = ()  # who may say so themselves
    idle: float | None = 600  # since the last key press
    load: float | None = 0.5  # the share of its CPU that other programs may use
    battery: bool = True
    hours: tuple[tuple[int, int], ...] = ()  # as a queue's run windows
    calm: float = 120  # from the last sign of its owner until it is idle again
    jobs: Literal["run", "keep_off", "suspend", "evict"] = "run"


class Host(Struct, frozen=True):
    name: str
    slots: int
    mem: int
    swap: int = 0
    tmp: int = 0
    type: str = "X86_64"
    model: str = "generic"
    cpuf: float = 1.0
    gpus: tuple[Gpu, ...] = ()
    cpus: tuple[Cpu, ...] = ()  # empty: one socket with a core for each slot
    resources: dict[str, bool | float | str] = {}
    closed: bool = False
    measured: frozenset[str] = frozenset()  # of mem, swp and tmp: those probed, so that other programs' use counts
    owner: OwnerPolicy | None = None
    dispatch_windows: tuple[tuple[int, int], ...] = ()  # as a queue's


class Resource(Struct, frozen=True):
    type: Literal["number", "boolean", "string"]
    shared: float | None = None  # the cluster-wide amount; None: each host has its own
    per: Scope | None = None  # what rusage means without a suffix; None: job if shared, else host
    description: str = ""


class Queue(Struct, frozen=True):
    name: str
    priority: int = 30
    description: str = ""
    open: bool = True  # takes submissions
    active: bool = True  # starts jobs
    requirement: str = ""
    picker: str | None = None  # None: the cluster's
    accept_interval: float = 0  # between two of this queue's starts on one host
    scheduling_delay: float = 0  # between a submission and its first session
    users: tuple[str, ...] = ()  # users or groups; empty: all
    except_users: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # hosts or host groups; empty: all
    run_windows: tuple[tuple[int, int], ...] = ()  # [start, end) in seconds since Monday 00:00, local time
    exclusive: bool = True  # whether jobs may ask for whole hosts, sockets or compute units
    default_run_limit: int | None = None
    max_run_limit: int | None = None
    default_mem_limit: int | None = None
    max_mem_limit: int | None = None
    max_tasks: int | None = None
    preempts: tuple[str, ...] = ()  # queues of lower priority whose jobs give way to this one's
    when_preempted: Literal["suspend", "requeue"] = "suspend"
    requeue_exit_codes: tuple[int, ...] = ()
    max_requeues: int = 5  # automatic ones, for each job
    memory_retry: float | None = None  # after a memory kill, run again with this many times the memory
    shares: dict[str, float] = {}  # share assignments: by user, `group`, `group@`, `default` or `others`
    dispatch_windows: tuple[tuple[int, int], ...] = ()  # as `run_windows`, but they only keep jobs from starting
    exclusive_requeue_codes: tuple[int, ...] = ()  # exit codes after which a job runs again on another host


def queue_exit_values(queue: Queue) -> str:
    """A queue's requeue exit codes, written as LSF's REQUEUE_EXIT_VALUES."""
    words = [str(code) for code in queue.requeue_exit_codes if code not in queue.exclusive_requeue_codes]
    if queue.exclusive_requeue_codes:
        words.append(f"EXCLUDE({' '.join(map(str, queue.exclusive_requeue_codes))})")
    return " ".join(words)


class Limit(Struct, frozen=True):
    """A ceiling on the jobs that match every non-empty list: on their sum, or on each value of the `per` dimensions."""

    name: str
    amounts: dict[str, int]  # `slots`, `jobs` or a resource, in the units of `resreq.names.scale`
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()
    projects: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # hosts or host groups
    per: tuple[Dimension, ...] = ()
    except_users: tuple[str, ...] = ()  # users or groups
    except_projects: tuple[str, ...] = ()


class Group(Struct, frozen=True):
    members: tuple[str, ...] = ()  # those in the file, and then `from_unix`
    shares: float = 1.0
    member_shares: dict[str, float] = {}  # share assignments that divide what an assignment gives this group
    max_pending_jobs: int | None = None  # of all members together
    unix_groups: tuple[str, ...] = ()
    from_unix: tuple[str, ...] = ()  # the members that only `unix_groups` brought in

    def admits(self, user: str) -> bool:
        """Whether the user may name it with -G. Anybody may name a group without members."""
        return user in self.members or not (self.members or self.unix_groups)

    def with_unix_members(self, found: UnixMembers) -> "Group":
        listed = dict.fromkeys(self.members[: len(self.members) - len(self.from_unix)])
        added = dict.fromkeys(user for name in self.unix_groups for user in found.get(name, ()) if user not in listed)
        return replace(self, members=(*listed, *added), from_unix=tuple(added))


class Project(Struct, frozen=True):
    priority: int = 0
    shares: float = 1.0
    members: tuple[str, ...] | None = None  # users or groups; None: all


class Weights(Struct, frozen=True):
    """Of the terms in a host's score."""

    perf: float = 1.0
    load: float = 0.3
    mem: float = 0.2
    spread: float = 0.0


class Config(Struct, frozen=True):
    hosts: dict[str, Host]  # a host's place here is its id
    queues: dict[str, Queue]
    default_queue: str
    name: str = "xce"
    resources: dict[str, Resource] = {}  # the site's own
    scopes: dict[str, Scope] = {}  # what rusage means without a suffix, for built-in resources
    limits: tuple[Limit, ...] = ()
    host_groups: dict[str, tuple[str, ...]] = {}
    groups: dict[str, Group] = {}
    projects: dict[str, Project] = {}
    user_shares: dict[str, float] = {}
    admins: tuple[str, ...] = ()
    root_jobs: bool = True  # in a cluster of many machines, false unless the file says otherwise
    weights: Weights = Weights()
    picker: str = "fcfs"
    allocators: tuple[str, ...] = ("serial", "parallel")  # the first that accepts a request places it
    observers: tuple[str, ...] = ()
    backfill: Backfill = "easy"
    reservation_depth: int = 1
    search_limit: int = 20_000  # steps of backtracking in one attempt
    half_life: float = WEEK  # of past use, in fair share
    starvation_age: float = 24 * 3600  # past it, `smallest` lets a job go first
    compute_unit: str = "rack"  # the string resource that `cu` means without a type
    kill_grace: float = 10  # between the signals that end a job
    job_report: bool = True
    strict_lsf: bool = False  # LSF's behaviour wherever XCE's default is gentler
    confine_jobs: bool = False  # to their CPU share and their GPUs, by cgroups
    job_shell: str | None = None  # runs shell text and scripts without #!; None: bash in its sh mode, else /bin/sh
    unit_for_limits: SizeUnit = "MB"  # of a bare size in a job's limits and requirements
    clean_period: float | None = None  # how long bjobs knows a finished job; None: as long as its history is kept
    notify_command: str | None = None
    keep_history: float | None = None  # after a job's end; None: for good
    keep_output: float | None = None
    controllers: tuple[str, ...] | None = None  # the machines that can lead a cluster of many; not a key of the file
    share_levels: tuple[ShareLevel, ...] = ("project", "group", "user")
    shares: dict[str, float] = {}  # share assignments, for the queues that have none
    max_array_size: int = MAX_ELEMENTS
    max_pending_jobs: int | None = None  # of all users together
    max_pending_jobs_per_user: int | None = None
    user_max_pending_jobs: dict[str, int] = {}  # in place of `max_pending_jobs_per_user`
    admin_groups: tuple[str, ...] = ()
    admins_from_groups: tuple[str, ...] = ()  # those of `admins` that only `admin_groups` brought in
    unix_members: UnixMembers = {}  # as last looked up; not a key of the file

    @property
    def management_hosts(self) -> tuple[str, ...]:
        """The hosts that have the resource `mg`, unless the site declares its own of that name."""
        return tuple(self.hosts)[:1] if self.controllers is None else self.controllers

    @property
    def output_period(self) -> float | None:
        """Nobody can ask for the output of a job that has been forgotten."""
        return min(filter(None, (self.keep_history, self.keep_output)), default=None)

    def known_resources(self) -> dict[str, Kind]:
        kinds = {"boolean": Kind.BOOLEAN, "string": Kind.STRING, "number": Kind.CONSUMABLE}
        own = {name: kinds[r.type] if r.shared is None else Kind.SHARED for name, r in self.resources.items()}
        return {**BUILT_IN, "mg": Kind.BOOLEAN, **own}

    def default_scope(self, resource: str) -> Scope:
        own = self.resources.get(resource)
        if own is None:
            return self.scopes.get(resource, "host")
        return own.per or ("host" if own.shared is None else "job")

    def known_queue(self, name: str) -> Queue:
        if name not in self.queues:
            error = NoSuchQueue(f"{name[:100]}: No such queue{suggestion(name, self.queues)}")
            error.name = name
            raise error
        return self.queues[name]

    def known_hosts(self, names: tuple[str, ...]) -> set[str]:
        """As `expand_hosts`, for names that a user gave."""
        for name in names:
            if name not in self.hosts and name not in self.host_groups and not self.is_cluster_name(name):
                advice = suggestion(name, [*self.host_groups, *self.hosts][:_HOSTS_TO_SUGGEST])
                raise XceError(f"{name[:100]}: Bad host name, host group name or cluster name{advice}")
        return self.expand_hosts(names)

    def expand_hosts(self, names: tuple[str, ...]) -> set[str]:
        if any(map(self.is_cluster_name, names)):
            return set(self.hosts)
        return {host for name in names for host in self.host_groups.get(name, (name,))}

    def is_cluster_name(self, name: str) -> bool:
        """Among hosts, the cluster's name stands for all of them, unless a host or a host group has it too."""
        return name == self.name and name not in self.hosts and name not in self.host_groups

    def is_among(self, user: str, names: tuple[str, ...]) -> bool:
        """Whether a list of users and groups holds the user."""
        return user in names or any(user in self.groups[name].members for name in names if name in self.groups)

    def may_use(self, user: str, queue: Queue) -> bool:
        return (not queue.users or self.is_among(user, queue.users)) and not self.is_among(user, queue.except_users)

    def groups_of(self, user: str) -> list[str]:
        return [name for name, group in self.groups.items() if user in group.members]

    def may_charge(self, user: str, project: str) -> bool:
        """Whether the project is declared, and open to the user."""
        declared = self.projects.get(project)
        return declared is not None and (declared.members is None or self.is_among(user, declared.members))

    def charged_project(self, request: Request) -> str:
        """The project whose shares and priority a job gets."""
        return request.project if self.may_charge(request.user, request.project) else DEFAULT_PROJECT

    def project_priority(self, request: Request) -> int:
        project = self.projects.get(self.charged_project(request)) if self.projects else None
        return project.priority if project else 0

    def named_group(self, request: Request) -> str:
        """The group of -G, if it is declared and open to the user. Any other name is only a label."""
        group = self.groups.get(request.group)
        return request.group if group and group.admits(request.user) else ""

    def pending_limit(self, user: str) -> int | None:
        return self.user_max_pending_jobs.get(user, self.max_pending_jobs_per_user)

    def unix_groups(self) -> set[str]:
        return {name for group in self.groups.values() for name in group.unix_groups}

    def with_unix_members(self, found: UnixMembers) -> "Config":
        """With these members of UNIX groups in place of the earlier ones, in `groups` and in `admins`."""
        groups = {name: group.with_unix_members(found) for name, group in self.groups.items()}
        listed = [user for user in self.admins if user not in self.admins_from_groups]
        added = dict.fromkeys(user for name in self.admin_groups for user in groups[name].members if user not in listed)
        return replace(
            self,
            groups=groups,
            admins=(*listed, *added),
            admins_from_groups=tuple(added),
            unix_members={name: found[name] for name in sorted(self.unix_groups()) if name in found},
        )
