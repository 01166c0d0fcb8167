"""A cluster's configuration, and the declaration of every key of its file. Times are seconds and sizes are bytes.

A field with a `Key` is a key of the file, and the docstring below it is its row in the manual: see `xce.config.keys`.
These structures are sent between processes, and plugins see `Queue`, so a field keeps its name and its place.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import replace

from xce.config import values as v
from xce.config.keys import Key, Ref, table_reader
from xce.config.times import WEEK
from xce.model.changes import UnixMembers
from xce.model.container import Container
from xce.model.errors import NoSuchQueue, XceError
from xce.model.indices import MAX_ELEMENTS
from xce.model.spec import DEFAULT_PROJECT, Request
from xce.resreq.names import BUILT_IN, Kind
from xce.resreq.tree import Scope
from xce.util.text import suggestion

Backfill = Literal["none", "greedy", "easy"]
FairShareOrder = Literal["fcfs", "predicted"]
BusyAction = Literal["run", "keep_off", "suspend", "evict"]
Dimension = Literal["user", "group", "queue", "project", "host", "application"]
PreemptAction = Literal["suspend", "requeue"]
TerminateCause = Literal["preempt", "window"]
ProviderType = Literal["resource_connector", "slurm", "lsf"]
ResourceType = Literal["number", "boolean", "string"]
RightSize = Literal["off", "advise", "apply"]
ShareLevel = Literal["project", "group", "user"]
SizeUnit = Literal["KB", "MB", "GB", "TB", "PB", "EB"]

ALLOCATION_TYPES = ("slurm", "lsf")  # the providers whose machines are jobs of another cluster
MAX_SLOTS = 10_000_000
MAX_CPUS = 8192
MAX_GPUS = 62
MAX_TEMPLATE_HOSTS = 10_000
_HOSTS_TO_SUGGEST = 2000


class Gpu(Struct, frozen=True):
    """One GPU of a host."""

    id: Annotated[str, Key(v.name_or_number, "the probed one, or its place")]
    """As `CUDA_VISIBLE_DEVICES` names it."""
    model: Annotated[str, Key(v.text, "`gpu_model`")] = ""
    """Its model."""
    memory: Annotated[int, Key(v.size, "`gpu_mem`", name="mem")] = 0
    """Its memory."""


class Cpu(Struct, frozen=True):
    """A hardware thread. Core, socket and NUMA numbers are unique within the host."""

    id: int
    core: int
    socket: int = 0
    numa: int = 0


class OwnerPolicy(Struct, frozen=True):
    """When a borrowed workstation counts as busy, and what then happens to ordinary jobs on it."""

    users: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Who may run `xce owner busy` for it, besides the administrators."""
    idle: Annotated[float | None, Key(v.or_false(v.duration))] = 600
    """Busy until its terminals and its desktop (by logind's idle hint) have been idle this long. `false`: never."""
    load: Annotated[float | None, Key(v.or_false(v.cpu_share))] = 0.5
    """Busy once programs that are not XCE's have used this share of its CPU for 15 s. `false`: never."""
    battery: Annotated[bool, Key(v.flag)] = True
    """Busy while on battery."""
    hours: Annotated[tuple[tuple[int, int], ...], Key(v.windows)] = ()
    """Busy in these windows, by the controller's clock."""
    calm: Annotated[float, Key(v.duration)] = 120
    """It stays busy this long after the last sign of activity, load or battery, so that it does not flap."""
    jobs: Annotated[BusyAction, Key(v.choice("action", BusyAction))] = "run"
    """What happens to ordinary jobs while it is busy. With `keep_off` none starts, and `evict` requeues them."""


_GPU_TABLE, _OWNER_TABLE = table_reader(Gpu), table_reader(OwnerPolicy)


def _read_gpus(value: object) -> list[v.Table]:
    """Read a count or a list of GPUs as tables, each of which amends a probed GPU."""
    if not isinstance(value, list):
        return [{}] * v.whole(0, MAX_GPUS)(value)
    if len(value) > MAX_GPUS:
        raise v.Invalid(f"a host may have {MAX_GPUS} GPUs")
    return list(map(_GPU_TABLE, value))


def _read_owner(value: object) -> OwnerPolicy:
    return OwnerPolicy(**_OWNER_TABLE(value))


class Host(Struct, frozen=True):
    """An execution host: `[hosts.NAME]`, over what was probed."""

    name: str
    slots: Annotated[int, Key(v.whole(0, MAX_SLOTS), "probed")]
    """Tasks that may run at once. `xce up --slots` overrides it for this machine."""
    mem: Annotated[int, Key(v.size, "probed")]
    """Memory. Where it is probed, other programs' use counts against it; where it is given, only reservations do."""
    swap: Annotated[int, Key(v.size, "probed")] = 0
    """Swap space, counted as `mem` is."""
    tmp: Annotated[int, Key(v.size, "probed")] = 0
    """Temporary disk space, counted as `mem` is."""
    type: Annotated[str, Key(v.text, "probed")] = "X86_64"
    """The host type, for `select` and `same`."""
    model: Annotated[str, Key(v.text, "probed")] = "generic"
    """The host model, for `select` and `same`."""
    cpuf: Annotated[float, Key(v.positive(v.real))] = 1.0
    """Relative speed: LSF's CPU factor."""
    gpus: Annotated[tuple[Gpu, ...], Key(_read_gpus, "probed")] = ()
    """A count, or a list of [GPU tables](#hostsnamegpus) such as `[{ id = "0", model = "A100", mem = "80G" }]`."""
    cpus: tuple[Cpu, ...] = ()  # empty: one socket with a core for each slot
    resources: Annotated[dict[str, bool | float | str], Key(Ref.HOST_RESOURCES)] = {}
    """Values of the site's resources: `{ bigmem = true, scratch = 500 }`."""
    closed: Annotated[bool, Key(v.flag)] = False
    """True: no job starts here."""
    measured: frozenset[str] = frozenset()  # of mem, swp and tmp: those that were probed
    owner: Annotated[OwnerPolicy | None, Key(_read_owner)] = None
    """The [table](#hostsnameowner) that says when a borrowed workstation is busy."""
    dispatch_windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows, "always")] = ()
    """When jobs start here. Outside them the host is `closed_Wind`, and its jobs run on."""
    hostname: str = ""  # what the machine calls itself, and so tells a licence server
    ends_at: float | None = None  # when its allocation expires, in seconds since 1970. No job may run past it

    template: str = ""  # of an elastic host
    is_outdated: bool = False  # it runs XCE 0.1.0: see `xce.config.old_hosts`


class HostHardware(Struct, frozen=True):
    """The keys of `[hosts.NAME]` from which `Host.cpus` and `Host.gpus` are built."""

    sockets: Annotated[int, Key(v.whole(1, MAX_CPUS))] = 1
    """CPU sockets, for `affinity`."""
    numa: Annotated[int | None, Key(v.whole(1, MAX_CPUS), "one for each socket")] = None
    """NUMA nodes."""
    cores: Annotated[int | None, Key(v.whole(1, MAX_CPUS), "enough for the slots")] = None
    """Cores in a socket."""
    threads: Annotated[int, Key(v.whole(1, MAX_CPUS))] = 1
    """Hardware threads in a core."""
    gpu_model: Annotated[str | None, Key(v.text, "probed")] = None
    """The model of each GPU that does not give its own."""
    gpu_mem: Annotated[int | None, Key(v.size, "probed")] = None
    """The memory of each GPU that does not give its own."""


class Provider(Struct, frozen=True):
    """A source of [elastic hosts](../admin/elastic-hosts.md): `[providers.NAME]`."""

    name: str
    type: Annotated[ProviderType, Key(v.choice("type", ProviderType), "required")]
    """How machines are asked for."""
    max_hosts: Annotated[int | None, Key(v.whole(), "no limit")] = None
    """The most machines of all its templates together."""
    interval: Annotated[float, Key(v.positive(v.duration))] = 10
    """The time between two checks of the waiting jobs and of its machines."""
    call_timeout: Annotated[float, Key(v.positive(v.duration))] = 120
    """How long one call to it may take."""
    environment: Annotated[dict[str, str], Key(lambda value: v.named(v.text, value))] = {}
    """Variables for its commands: `{ AWS_PROFILE = "batch" }`."""
    host_names: Annotated[tuple[str, ...], Key(v.many(v.word))] = ("*",)
    """The names or patterns that each request's join token admits. An allocation's admits only its request's hosts."""
    script_path: Annotated[str | None, Key(v.absolute_path, "required for `resource_connector`")] = None
    """The plugin's folder, which holds `scripts/`: `scriptPath` in `hostProviders.json`."""
    conf_path: Annotated[str | None, Key(v.absolute_path, "`script_path`")] = None
    """The folder that holds the plugin's `conf/`: `confPath` in `hostProviders.json`."""
    data_path: Annotated[str | None, Key(v.absolute_path, "`providers/NAME` in the leader's folder")] = None
    """Where the plugin and XCE keep their files about requests. Several controllers must share it."""
    command_path: Annotated[str | None, Key(v.absolute_path, "found on the leader's `PATH`")] = None
    """For [allocations](../user/allocations.md): the folder of the other cluster's `sbatch` or `bsub`."""


class Template(Struct, frozen=True):
    """A kind of elastic host: `[templates.NAME]`. `host` holds the keys that it shares with `[hosts.NAME]`."""

    name: str
    host: Host
    provider: Annotated[str, Key(v.name, "required")]
    """The provider of its machines."""
    max_hosts: Annotated[int, Key(v.whole(0, MAX_TEMPLATE_HOSTS), "required")]
    """The most machines, with those that are starting or being returned."""
    id: Annotated[str, Key(v.text, "the template's name")]
    """Its name at the provider: the resource connector's `templateId`."""
    priority: Annotated[int, Key(v.priority)] = 0
    """Higher templates are tried first, and equal ones in the file's order."""
    idle_time: Annotated[float, Key(v.duration)] = 600
    """A host that has had no job for this long is returned."""
    boot_timeout: Annotated[float, Key(v.positive(v.duration), "15 minutes; for allocations, a day")] = 900
    """A machine that has not joined this long after its request is returned."""
    boot_time: Annotated[float, Key(v.duration)] = 120
    """How long a machine takes to join in simulations."""
    lifetime: Annotated[int | None, Key(v.whole_seconds, "no limit; required for allocations")] = None
    """How long a machine is kept. No job starts on it that would run past that."""
    account: Annotated[str, Key(v.name)] = "default"
    """The resource connector's `rc_account`, with which plugins tag machines."""
    queue: Annotated[str | None, Key(v.text, "the other cluster's default")] = None
    """For [allocations](../user/allocations.md): the other cluster's partition or queue."""
    arguments: Annotated[tuple[str, ...], Key(v.arguments)] = ()
    """For allocations: more arguments for `sbatch` or `bsub`, as a list or as a shell would split them."""
    setup: Annotated[str | None, Key(v.command)] = None
    """For allocations: bash commands that run before the node starts, such as `module load python`."""


class Flexlm(Struct, frozen=True):
    """The FlexLM feature that a shared resource follows: `[resources.NAME.flexlm]`."""

    command: Annotated[str, Key(v.text, "required")]
    """A shell command that prints what `lmstat -a` does. Resources with the same command share its runs."""
    feature: Annotated[str, Key(v.word, "the resource's name")]
    """The feature's name at the licence server."""
    interval: Annotated[float, Key(v.positive(v.duration))] = 60
    """The time between two runs. A run may take as long, or 10 s if that is more."""

    @property
    def time_limit(self) -> float:
        return max(self.interval, 10)


class Resource(Struct, frozen=True):
    """A resource that the site defines: `[resources.NAME]`."""

    type: Annotated[ResourceType, Key(v.choice("type", ResourceType), "required without `shared` or `flexlm`")]
    """Jobs can reserve a number."""
    shared: Annotated[float | None, Key(v.amount)] = None
    """The amount that the whole cluster shares, such as licences; implies `"number"`. Without it, each host has its
    own."""
    per: Annotated[Scope | None, Key(v.choice("scope", Scope), "job if shared, else host")] = None
    """What `rusage` means without a suffix."""
    description: Annotated[str, Key(v.text)] = ""
    """Shown by `lsinfo`."""
    flexlm: Annotated[Flexlm | None, Key(table_reader(Flexlm))] = None
    """The [table](#resourcesnameflexlm) that makes it follow a licence server. `shared` is then only its total in
    simulations."""
    elim: Annotated[bool, Key(v.flag)] = False
    """An [elim](../admin/site-hooks.md#elim) reports its value. A configured amount then serves only the simulator."""
    elim_hosts: Annotated[tuple[str, ...], Key(v.names, "the leader if shared, else all")] = ()
    """The hosts and host groups whose elims report it. If it is shared, only the first that answers does."""
    increasing: Annotated[bool, Key(v.flag)] = False
    """An elim's number grows as a host gets busier, like `r1m`: `order` prefers the lowest, and `rusage` adds to it."""


class JobSettings(Struct, frozen=True, kw_only=True):
    """The keys that queues and application profiles share. `xce.config.resolver` merges them into a job."""

    job_starter: Annotated[str | None, Key(v.command)] = None
    """A shell command that starts each job. The job's command replaces `%USRCMD` in it, or else is appended."""
    pre_exec: Annotated[str | None, Key(v.command)] = None
    """A shell command that runs before each job. If it fails, the job waits and tries again."""
    post_exec: Annotated[str | None, Key(v.command)] = None
    """A shell command that runs after each job, however it ended."""
    suspend_control: Annotated[str | None, Key(v.signal_or_command, '`"SIGSTOP"`')] = None
    """The signal or shell command that suspends a job."""
    resume_control: Annotated[str | None, Key(v.signal_or_command, '`"SIGCONT"`')] = None
    """The signal or shell command that resumes a job."""
    terminate_control: Annotated[str | None, Key(v.signal_or_command, '`"SIGINT"`')] = None
    """The signal or shell command that ends a job. TERM and KILL follow while processes remain."""
    hook_time_limit: Annotated[int | None, Key(v.whole_seconds, '`"1h"`; for a control `"1m"`')] = None
    """How long this table's `pre_exec`, `post_exec` and control commands may each run."""
    rerunnable: Annotated[bool | None, Key(v.flag, "`false`")] = None
    """For batch jobs without `-r` or `-rn`: whether they run again if their host fails."""
    default_cpu_limit: Annotated[int | None, Key(v.whole_seconds, "the maximum")] = None
    """For jobs without `-c`."""
    max_cpu_limit: Annotated[int | None, Key(v.whole_seconds)] = None
    """A larger `-c` is refused."""
    default_stack_limit: Annotated[int | None, Key(v.positive(v.size), "the maximum")] = None
    """For jobs without `-S`."""
    max_stack_limit: Annotated[int | None, Key(v.positive(v.size))] = None
    """A larger `-S` is refused."""
    default_core_limit: Annotated[int | None, Key(v.size, "the maximum")] = None
    """For jobs without `-C`."""
    max_core_limit: Annotated[int | None, Key(v.size)] = None
    """A larger `-C` is refused."""
    min_tasks: Annotated[int | None, Key(v.whole(1))] = None
    """A smaller `-n` is refused; a range is cut to it."""
    default_tasks: Annotated[int | None, Key(v.whole(1), "the minimum, or 1")] = None
    """For jobs without `-n`."""
    container: Annotated[Container | None, Key(v.container)] = None
    """The [container](../admin/applications.md#containers) of its jobs, perhaps with `options`:
    `{ runtime = "apptainer", image = "/images/sim.sif" }`."""


class Queue(JobSettings, frozen=True):
    """A queue: `[queues.NAME]`. Windows are [start, end) in seconds since Monday 00:00, local time."""

    name: str
    priority: Annotated[int, Key(v.priority)] = 30
    """Higher queues are served first."""
    description: Annotated[str, Key(v.text)] = ""
    """Shown by `bqueues -l`."""
    open: Annotated[bool, Key(v.flag)] = True
    """Takes submissions."""
    active: Annotated[bool, Key(v.flag)] = True
    """Starts jobs."""
    requirement: Annotated[str, Key(Ref.REQUIREMENT)] = ""
    """[Merged](requirements.md#merging) into each job's. Its `rusage` is a default, not a ceiling."""
    picker: Annotated[str | None, Key(v.name, "the cluster's")] = None
    """The sort order of its jobs."""
    accept_interval: Annotated[float, Key(v.duration)] = 0
    """The least time between two of its starts on one host."""
    scheduling_delay: Annotated[float, Key(v.duration)] = 0
    """How long a new job waits before it is considered."""
    users: Annotated[tuple[str, ...], Key(v.names, "all")] = ()
    """Users and groups who may submit."""
    except_users: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users and groups among `users` who may not submit."""
    hosts: Annotated[tuple[str, ...], Key(Ref.HOSTS, "all")] = ()
    """Where its jobs may run."""
    run_windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows, "always")] = ()
    """When jobs run. Running jobs are suspended while all are closed, unless they have `bsub -s`."""
    exclusive: Annotated[bool, Key(v.flag)] = True
    """Whether jobs may use `-x` and `cu[excl]`."""
    default_run_limit: Annotated[int | None, Key(v.whole_seconds, "the maximum")] = None
    """For jobs without `-W`."""
    max_run_limit: Annotated[int | None, Key(v.whole_seconds)] = None
    """A larger `-W` is refused."""
    default_mem_limit: Annotated[int | None, Key(v.positive(v.size), "the maximum")] = None
    """For jobs without `-M`."""
    max_mem_limit: Annotated[int | None, Key(v.positive(v.size))] = None
    """A larger `-M` is refused."""
    max_tasks: Annotated[int | None, Key(v.whole(1))] = None
    """A larger `-n` is refused; a range is cut to it."""
    preempts: Annotated[tuple[str, ...], Key(Ref.QUEUES)] = ()
    """Queues of lower priority whose jobs this one's may preempt."""
    when_preempted: Annotated[PreemptAction, Key(v.choice("action", PreemptAction))] = "suspend"
    """What happens to this queue's jobs when they are preempted."""
    requeue_exit_codes: Annotated[tuple[int, ...], Key(v.exit_codes)] = ()
    """Exit codes after which a job runs again."""
    max_requeues: Annotated[int, Key(v.whole())] = 5
    """Automatic reruns of one job. Under `strict_lsf` there is no default limit, and a job that reaches one is held."""
    memory_retry: Annotated[float | None, Key(v.real)] = None
    """After a memory kill, run again with this many times the memory, up to `max_mem_limit`."""
    shares: Annotated[dict[str, float], Key(Ref.SHARE_ASSIGNMENTS, "the cluster's")] = {}
    """[Share assignments](../admin/fair-share.md#share-assignments) for this queue. They imply `picker =
    "fairshare"`."""
    dispatch_windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows, "always")] = ()
    """When jobs start. Running jobs go on while all are closed."""
    exclusive_requeue_codes: Annotated[tuple[int, ...], Key(v.exit_codes)] = ()
    """Exit codes after which a job runs again on another host, as LSF's `EXCLUDE()`. A parallel job may get the same
    hosts."""
    admins: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users and groups who may open, close, activate and inactivate it, and control every job in it."""
    terminate_when: Annotated[tuple[TerminateCause, ...], Key(v.many(v.choice("cause", TerminateCause)))] = ()
    """End its jobs, instead of suspending or requeuing them, when they are preempted or its run window closes."""
    right_size: Annotated[RightSize | None, Key(v.choice("mode", RightSize), "the cluster's")] = None
    """Whether its jobs' memory is [right-sized](../admin/prediction.md#right-sizing-memory)."""

    templates: Annotated[tuple[str, ...], Key(v.names)] = ()
    """The templates of the [elastic hosts](../admin/elastic-hosts.md) that its jobs may ask for and use, whatever
    `hosts` says. Like LSF's `RC_HOSTS`."""


class Application(JobSettings, frozen=True):
    """An application profile: `[applications.NAME]`. Its keys override its jobs' queues', but not their maxima."""

    name: str
    description: Annotated[str, Key(v.text)] = ""
    """Shown by `bapp -l`."""
    requirement: Annotated[str, Key(Ref.REQUIREMENT)] = ""
    """[Merged](requirements.md#merging) into each job's, before the queue's."""
    run_estimate: Annotated[int | None, Key(v.whole_seconds)] = None
    """For jobs without `-We`."""
    default_run_limit: Annotated[int | None, Key(v.whole_seconds, "the queue's")] = None
    """For jobs without `-W`."""
    max_run_limit: Annotated[int | None, Key(v.whole_seconds)] = None
    """A larger `-W` is refused."""
    default_mem_limit: Annotated[int | None, Key(v.positive(v.size), "the queue's")] = None
    """For jobs without `-M`."""
    max_mem_limit: Annotated[int | None, Key(v.positive(v.size))] = None
    """A larger `-M` is refused."""
    max_tasks: Annotated[int | None, Key(v.whole(1))] = None
    """A larger `-n` is refused; a range is cut to it."""
    requeue_exit_codes: Annotated[tuple[int, ...], Key(v.exit_codes, "the queue's")] = ()
    """Exit codes after which a job runs again. This list and the next replace both of the queue's."""
    exclusive_requeue_codes: Annotated[tuple[int, ...], Key(v.exit_codes, "the queue's")] = ()
    """Exit codes after which a job runs again on another host."""
    max_requeues: Annotated[int | None, Key(v.whole(), "the queue's")] = None
    """Automatic reruns of one job."""


class QueueRole(Struct, frozen=True):
    """The key of `[queues.NAME]` that sets `Config.default_queue`."""

    default: Annotated[bool, Key(v.flag)] = False
    """True for the queue of jobs without `-q`. Otherwise that is `normal`, or the first."""


def queue_exit_values(queue: Queue | Application) -> str:
    """A queue's or a profile's requeue exit codes, written as LSF's REQUEUE_EXIT_VALUES."""
    words = [str(code) for code in queue.requeue_exit_codes if code not in queue.exclusive_requeue_codes]
    if queue.exclusive_requeue_codes:
        words.append(f"EXCLUDE({' '.join(map(str, queue.exclusive_requeue_codes))})")
    return " ".join(words)


class Limit(Struct, frozen=True):
    """A resource allocation limit: `[limits.NAME]`. It applies to the jobs that match every non-empty list."""

    name: str
    amounts: dict[str, int]  # `slots`, `jobs` or a resource, in the units of `resreq.names.scale`
    users: Annotated[tuple[str, ...], Key(v.names, "all")] = ()
    """Users and groups whose jobs count."""
    groups: Annotated[tuple[str, ...], Key(Ref.GROUPS, "all")] = ()
    """Groups whose jobs count."""
    queues: Annotated[tuple[str, ...], Key(Ref.QUEUES, "all")] = ()
    """Queues whose jobs count."""
    projects: Annotated[tuple[str, ...], Key(v.names, "all")] = ()
    """Projects whose jobs count."""
    hosts: Annotated[tuple[str, ...], Key(Ref.HOSTS, "all")] = ()
    """Hosts on which jobs count."""
    per: Annotated[tuple[Dimension, ...], Key(v.many(v.choice("dimension", Dimension)))] = ()
    """Each user, group and so on gets the whole amount. Once the file declares a project, those that it neither
    declares nor lists in the limit count as `default`."""
    except_users: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users and groups whose jobs do not count."""
    except_projects: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Projects whose jobs do not count."""
    applications: Annotated[tuple[str, ...], Key(Ref.APPLICATIONS, "all")] = ()
    """Application profiles whose jobs count. With this or `per = "application"`, jobs without a profile do not."""


class Group(Struct, frozen=True):
    """A user group: `[groups.NAME]`. `members` holds those of the file, and then `from_unix`."""

    members: Annotated[tuple[str, ...], Key(v.names)] = ()
    """User names. Without `-G`, a user's share is in the first group that lists them."""
    shares: Annotated[float, Key(v.shares)] = 1.0
    """Its weight in fair share."""
    member_shares: Annotated[dict[str, float], Key(Ref.SHARE_ASSIGNMENTS)] = {}
    """[Share assignments](../admin/fair-share.md#share-assignments) within the group."""
    max_pending_jobs: Annotated[int | None, Key(v.whole(), "no limit")] = None
    """The most pending jobs of all members together."""
    unix_groups: Annotated[tuple[str, ...], Key(v.many(v.unix_group))] = ()
    """[UNIX or LDAP groups](../admin/fair-share.md#unix-and-ldap-groups) whose users are members too."""
    from_unix: tuple[str, ...] = ()  # the members that only `unix_groups` brought in

    def admits(self, user: str) -> bool:
        """Whether the user may name it with -G. Anybody may name a group without members."""
        return user in self.members or not (self.members or self.unix_groups)

    def with_unix_members(self, found: UnixMembers) -> "Group":
        listed = dict.fromkeys(self.members[: len(self.members) - len(self.from_unix)])
        added = dict.fromkeys(user for name in self.unix_groups for user in found.get(name, ()) if user not in listed)
        return replace(self, members=(*listed, *added), from_unix=tuple(added))


class Project(Struct, frozen=True):
    """A project, as `bsub -P` names it: `[projects.NAME]`."""

    priority: Annotated[int, Key(v.priority)] = 0
    """Within a queue, `fcfs` serves higher projects first."""
    shares: Annotated[float, Key(v.shares)] = 1.0
    """Its weight in fair share."""
    members: Annotated[tuple[str, ...] | None, Key(v.names, "all")] = None
    """Users and groups who may name it with `-P`."""


class DeclaredJobGroup(Struct, frozen=True):
    """A job group, as `bsub -g` names it: `[job_groups."/PATH"]`."""

    limit: Annotated[int | None, Key(v.whole(), "no limit")] = None
    """The most running and suspended jobs, with those of its subgroups."""
    owner: Annotated[str, Key(v.name, "the administrators")] = ""
    """The user who may change and delete it and its subgroups."""


class User(Struct, frozen=True):
    """The keys of `[users.NAME]`, which go into `Config.user_shares` and `Config.user_max_pending_jobs`."""

    shares: Annotated[float | None, Key(v.shares, "`1.0`")] = None
    """The user's weight in fair share."""
    max_pending_jobs: Annotated[int | None, Key(v.whole(), "`max_pending_jobs_per_user`")] = None
    """The most pending jobs of this user."""


class ReservationTable(Struct, frozen=True, omit_defaults=True):
    """An advance reservation that the configuration declares: `[advance_reservations.NAME]`."""

    hosts: Annotated[tuple[str, ...], Key(Ref.HOSTS, "all")] = ()
    """The reserved hosts."""
    users: Annotated[tuple[str, ...], Key(v.names, "nobody")] = ()
    """Users and groups who may name it with `bsub -U`. Without any, it is for maintenance."""
    slots: Annotated[dict[str, int], Key(lambda value: v.named(v.whole(1, MAX_SLOTS), value), "all")] = {}
    """The reserved slots on hosts that are reserved only in part: `{ n1 = 4 }`."""
    windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows)] = ()
    """When it recurs."""
    begin: Annotated[float | None, Key(v.date_time)] = None
    """When a one-time reservation begins, such as `2030-01-31 18:00:00`."""
    end: Annotated[float | None, Key(v.date_time)] = None
    """When it ends."""
    open: Annotated[bool, Key(v.flag)] = False
    """True: its jobs run on as ordinary jobs when it ends, instead of being killed."""
    description: Annotated[str, Key(v.text)] = ""
    """Shown by `brsvs -l`."""


class ReservationPolicy(Struct, frozen=True):
    """Lets users who are not administrators run `brsvadd`: `[advance_reservation_policies.NAME]`."""

    users: Annotated[tuple[str, ...], Key(v.names, "all")] = ()
    """Users and groups who may reserve."""
    except_users: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users and groups among `users` who may not."""
    hosts: Annotated[tuple[str, ...], Key(Ref.HOSTS, "all")] = ()
    """The hosts that they may reserve."""
    windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows, "always")] = ()
    """Their reservations must lie within these."""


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
