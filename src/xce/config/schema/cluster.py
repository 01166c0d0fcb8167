"""The keys of `[cluster]` and `[score]`, and `Config`, which holds every table."""

from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import replace

from xce.config import values as v
from xce.config.keys import Key, Ref
from xce.config.schema.advance_reservations import ReservationPolicy, ReservationTable
from xce.config.schema.hosts import Host, Provider, Template
from xce.config.schema.queues import Application, Queue, RightSize
from xce.config.schema.resources import Flexlm, Resource
from xce.config.schema.users import DeclaredJobGroup, Group, Limit, Project
from xce.config.times import WEEK
from xce.model.changes import UnixMembers
from xce.model.errors import NoSuchQueue, XceError
from xce.model.indices import MAX_ELEMENTS
from xce.model.spec import DEFAULT_PROJECT, Request
from xce.resreq.names import BUILT_IN, Kind
from xce.resreq.tree import Scope
from xce.util.text import suggestion

Backfill = Literal["none", "greedy", "easy"]
FairShareOrder = Literal["fcfs", "predicted"]
ShareLevel = Literal["project", "group", "user"]
SizeUnit = Literal["KB", "MB", "GB", "TB", "PB", "EB"]

_HOSTS_TO_SUGGEST = 2000


class Weights(Struct, frozen=True):
    """The weights of the terms in a host's score: `[score]`."""

    perf: Annotated[float, Key(v.real)] = 1.0
    """`cpuf`, over the fastest host's."""
    load: Annotated[float, Key(v.real)] = 0.3
    """The share of the CPU that is idle with one more task on it."""
    mem: Annotated[float, Key(v.real)] = 0.2
    """The share of the memory that is free."""
    spread: Annotated[float, Key(v.real)] = 0.0
    """Free slots, over the largest host's slots. A negative weight packs jobs."""


class Config(Struct, frozen=True):
    """The whole configuration. Its own keys are those of `[cluster]`; its other fields hold the other tables."""

    hosts: dict[str, Host]  # a host's place here is its id
    queues: dict[str, Queue]
    default_queue: str
    name: Annotated[str, Key(v.name, '`"xce"`, or as given to `xce cluster init`')] = "xce"
    """The cluster's name."""
    resources: dict[str, Resource] = {}  # the site's own
    scopes: dict[str, Scope] = {}  # what rusage means without a suffix, for built-in resources
    limits: tuple[Limit, ...] = ()
    host_groups: dict[str, tuple[str, ...]] = {}
    groups: dict[str, Group] = {}
    projects: dict[str, Project] = {}
    user_shares: dict[str, float] = {}
    admins: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users who may act on everyone's jobs, hosts and queues. Whoever starts the daemon is one."""
    root_jobs: Annotated[bool, Key(v.flag, "`false` on a cluster, `true` on one machine")] = True
    """Whether root may submit jobs: see [security](../admin/security.md)."""
    weights: Weights = Weights()
    picker: Annotated[str, Key(v.name)] = "fcfs"
    """The sort order of jobs within a queue: `"fcfs"`, `"fairshare"`, `"smallest"`, `"predicted"` or a plugin's
    name."""
    allocators: Annotated[tuple[str, ...], Key(v.names)] = ("serial", "parallel")
    """The first that accepts a request places it."""
    observers: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Plugins that are told of events."""
    backfill: Annotated[Backfill, Key(v.choice("kind of backfill", Backfill))] = "easy"
    """Behind a job that must wait: `"none"` starts nothing, `"greedy"` whatever fits, `"easy"` whatever does not delay
    it."""
    reservation_depth: Annotated[int, Key(v.whole(1))] = 1
    """How many waiting jobs hold a reservation under `"easy"`."""
    search_limit: Annotated[int, Key(v.whole(1))] = 20_000
    """Steps of backtracking in one attempt to place a job."""
    half_life: Annotated[float, Key(v.positive(v.duration))] = WEEK
    """How fast fair share forgets past use."""
    fairshare_order: Annotated[FairShareOrder, Key(v.choice("order", FairShareOrder))] = "fcfs"
    """The order of one user's jobs under fair share: that of the picker `"fcfs"` or `"predicted"`."""
    starvation_age: Annotated[float, Key(v.duration)] = 24 * 3600
    """After this wait, `smallest` lets a job go first. `predicted` scales it by the job's width."""
    compute_unit: Annotated[str, Key(Ref.STRING_RESOURCE)] = "rack"
    """The string resource that `cu[]` means without a type."""
    kill_grace: Annotated[float, Key(v.duration)] = 10
    """The time between the signals that end a job."""
    job_report: Annotated[bool, Key(v.flag)] = True
    """Whether LSF's job report is added to the `-o` file."""
    strict_lsf: Annotated[bool, Key(v.flag)] = False
    """True gives [LSF's behaviour](../user/lsf.md#differences-from-lsf) wherever XCE's default is gentler."""
    confine_jobs: Annotated[bool, Key(v.flag, "`false`; `xce cluster init` writes `true`")] = False
    """[Confine each job](../user/execution.md#confinement) to its CPU share and its GPUs."""
    job_shell: Annotated[str | None, Key(v.absolute_path, "bash in its `sh` mode, else `/bin/sh`")] = None
    """The absolute path of the shell that runs command text and scripts without `#!`."""
    unit_for_limits: Annotated[SizeUnit, Key(v.choice("unit", SizeUnit))] = "MB"
    """The unit of a bare size in `-M` and in a job's requirements."""
    clean_period: Annotated[float | None, Key(v.positive(v.duration), "unset; an hour with `strict_lsf`")] = None
    """How long `bjobs` and the job control commands know a finished job. `bhist` and `bacct` still know it
    afterwards."""
    notify_command: Annotated[str | None, Key(v.text)] = None
    """A shell command that delivers the notices of `bsub -B` and `-N`. It gets the message on stdin, and `XCE_TO`,
    `XCE_SUBJECT`, `XCE_EVENT`, `XCE_JOB`, `XCE_JOB_NAME`, `XCE_STATE` and `XCE_EXIT_CODE`."""
    report_script: Annotated[str | None, Key(v.text)] = None
    """In a private cluster, a shell command that prints site resources as `NAME VALUE` lines, like LSF's ELIM. It runs
    every 5 s in `XCE_HOME`. A shared cluster has this key in each host's `node.toml` instead."""
    keep_history: Annotated[float | None, Key(v.retention_period, "for good")] = None
    """How long a finished job is remembered: see [retention](#retention)."""
    keep_output: Annotated[float | None, Key(v.retention_period, "as the history")] = None
    """How long XCE keeps the output of jobs without `-o`, and of sweeps."""
    controllers: tuple[str, ...] | None = None  # the nodes that can lead a shared cluster
    share_levels: Annotated[tuple[ShareLevel, ...], Key(v.many(v.choice("level", ShareLevel)))] = (
        "project",
        "group",
        "user",
    )
    """The levels of the [share tree](../admin/fair-share.md), from the top. Any of them, in any order."""
    shares: Annotated[dict[str, float], Key(Ref.SHARE_ASSIGNMENTS)] = {}
    """[Share assignments](../admin/fair-share.md#share-assignments) for the fair share queues that have none."""
    max_array_size: Annotated[int, Key(v.whole(1, MAX_ELEMENTS))] = MAX_ELEMENTS
    """The most elements in one array. A sweep's items are not limited by it."""
    max_pending_jobs: Annotated[int | None, Key(v.whole(), "no limit")] = None
    """The most [pending jobs](../admin/fair-share.md#limits-on-pending-jobs) of all users together."""
    max_pending_jobs_per_user: Annotated[int | None, Key(v.whole(), "no limit")] = None
    """The most pending jobs of each user."""
    user_max_pending_jobs: dict[str, int] = {}  # in place of `max_pending_jobs_per_user`
    admin_groups: Annotated[tuple[str, ...], Key(Ref.GROUPS)] = ()
    """Groups whose members are administrators too."""
    admins_from_groups: tuple[str, ...] = ()  # those of `admins` that only `admin_groups` brought in
    unix_members: UnixMembers = {}  # as last looked up
    server_dir: Annotated[str | None, Key(v.text)] = None
    """The folder of the [site's hooks](../admin/site-hooks.md), as LSF's `LSF_SERVERDIR`. A relative path starts from
    this file's folder. A shared cluster needs an absolute one, the same on every node."""
    elim_restarts: Annotated[int | None, Key(v.whole(), "no limit")] = None
    """How often an elim that ends is restarted, like `LSF_ELIM_RESTARTS`."""
    elim_block_time: Annotated[float, Key(v.duration)] = 4
    """How long an elim may take over one report before it is restarted, like `LSF_ELIM_BLOCKTIME`."""
    esub_method: Annotated[tuple[str, ...], Key(v.names)] = ()
    """The `esub.NAME` and `epsub.NAME` that run for every job, as LSF's `LSB_ESUB_METHOD`."""
    esub_timeout: Annotated[float, Key(v.positive(v.duration))] = 60
    """How long one esub or epsub may run."""
    applications: dict[str, Application] = {}
    default_application: Annotated[str, Key(Ref.APPLICATION, "none")] = ""
    """The [application profile](../admin/applications.md) of jobs without `-app`."""
    job_groups: dict[str, DeclaredJobGroup] = {}  # by path
    default_job_group: Annotated[str | None, Key(v.job_group)] = None
    """The [job group](../user/lsf.md#job-groups) of jobs that name none. `%u` is the user and `%p` the project."""
    advance_reservations: dict[str, ReservationTable] = {}
    advance_reservation_policies: dict[str, ReservationPolicy] = {}
    assumed_run_time: Annotated[int, Key(v.whole_seconds)] = 3600
    """How long a job without `-W` or `-We` is taken to run, to keep it clear of
    [advance reservations](../admin/reservations.md) and of hosts' end times."""
    right_size: Annotated[RightSize, Key(v.choice("mode", RightSize))] = "advise"
    """[Right-sizing](../admin/prediction.md#right-sizing-memory): `"advise"` shows a better memory request, `"apply"`
    also reserves only that much, and `"off"` does neither."""
    providers: dict[str, Provider] = {}
    templates: dict[str, Template] = {}  # highest priority first

    def right_size_of(self, queue: str) -> RightSize:
        return (queue in self.queues and self.queues[queue].right_size) or self.right_size

    @property
    def lowers_reservations(self) -> bool:
        """Whether any queue has `right_size = "apply"`."""
        return any(self.right_size_of(queue) == "apply" for queue in self.queues)

    @property
    def predicted_queues(self) -> frozenset[str]:
        """The queues whose jobs are ordered by their predicted run times."""
        pickers = ("predicted", "fairshare") if self.fairshare_order == "predicted" else ("predicted",)
        return frozenset(name for name, queue in self.queues.items() if (queue.picker or self.picker) in pickers)

    @property
    def management_hosts(self) -> tuple[str, ...]:
        """The hosts that have the resource `mg`, unless the site declares its own of that name."""
        return tuple(self.hosts)[:1] if self.controllers is None else self.controllers

    @property
    def output_period(self) -> float | None:
        """How long output is kept, which is never longer than its job's history."""
        return min(filter(None, (self.keep_history, self.keep_output)), default=None)

    def known_resources(self) -> dict[str, Kind]:
        kinds = {"boolean": Kind.BOOLEAN, "string": Kind.STRING, "number": Kind.CONSUMABLE}
        own = {name: kinds[r.type] if r.shared is None else Kind.SHARED for name, r in self.resources.items()}
        own |= {name: Kind.LOAD for name, resource in self.resources.items() if resource.increasing}
        return {**BUILT_IN, "mg": Kind.BOOLEAN, **own}

    def licences(self) -> dict[str, Flexlm]:
        """The resources that follow a licence server."""
        return {name: resource.flexlm for name, resource in self.resources.items() if resource.flexlm}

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

    def known_application(self, name: str) -> Application:
        if name not in self.applications:
            raise XceError(f"{name[:100]}: No such application profile{suggestion(name, self.applications)}")
        return self.applications[name]

    def site_requirements(self, request: Request) -> tuple[str, str]:
        """The requirements of the request's queue and of its profile. One that is not there is empty."""
        queue, application = self.queues.get(request.queue), self.applications.get(request.application)
        return queue.requirement if queue else "", application.requirement if application else ""

    def administers(self, user: str, queue: str) -> bool:
        """Whether the user is an administrator of the cluster, or of this queue."""
        return user in self.admins or (queue in self.queues and self.is_among(user, self.queues[queue].admins))

    def known_hosts(self, names: tuple[str, ...]) -> set[str]:
        """Expand host and host group names that a user gave, and reject unknown ones."""
        for name in names:
            if name not in self.hosts and name not in self.host_groups and not self.is_cluster_name(name):
                advice = suggestion(name, [*self.host_groups, *self.hosts][:_HOSTS_TO_SUGGEST])
                raise XceError(f"{name[:100]}: Bad host name, host group name or cluster name{advice}")
        return self.expand_hosts(names)

    def expand_hosts(self, names: tuple[str, ...]) -> set[str]:
        if any(map(self.is_cluster_name, names)):
            return set(self.hosts)
        return {host for name in names for host in self.host_groups.get(name, (name,))}

    def queue_may_use(self, queue: Queue, host: Host, listed: Collection[str]) -> bool:
        """Whether a queue's jobs may run on a host. `listed` is the queue's `hosts`, expanded."""
        return host.template in queue.templates if host.template else not queue.hosts or host.name in listed

    def with_host(self, host: Host, groups: Collection[str] = ()) -> "Config":
        """Return a copy with this host, in place of any of its name. It also becomes a member of `groups`."""
        members = {group: self.host_groups.get(group, ()) for group in groups}
        joined = {group: (*names, host.name) for group, names in members.items() if host.name not in names}
        return replace(self, hosts=self.hosts | {host.name: host}, host_groups=self.host_groups | joined)

    def without_host(self, name: str) -> "Config":
        """Return a copy without this host, which also leaves its host groups."""
        hosts, groups = self.hosts.copy(), self.host_groups.copy()
        del hosts[name]
        for group, names in self.host_groups.items():
            with suppress(ValueError):
                at = names.index(name)
                groups[group] = names[:at] + names[at + 1 :]
        return replace(self, hosts=hosts, host_groups=groups)

    def is_host_among(self, host: str, names: tuple[str, ...]) -> bool:
        """Whether a list of hosts and host groups holds the host."""
        groups = self.host_groups
        return host in names or any(host in groups.get(name, ()) or self.is_cluster_name(name) for name in names)

    def is_cluster_name(self, name: str) -> bool:
        """Among hosts, the cluster's name stands for all of them, unless a host or a host group has it too."""
        return name == self.name and name not in self.hosts and name not in self.host_groups

    def is_among(self, user: str, names: tuple[str, ...]) -> bool:
        """Whether a list of users and groups holds the user."""
        return user in names or any(user in self.groups[name].members for name in names if name in self.groups)

    def may_use(self, user: str, queue: Queue) -> bool:
        if queue.except_users and self.is_among(user, queue.except_users):
            return False
        return not queue.users or self.is_among(user, queue.users)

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
        """Return a copy whose `groups` and `admins` have these members of UNIX groups in place of the earlier ones."""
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
