"""The keys of execution hosts, and of the providers and templates of elastic hosts."""

from typing import Annotated, Literal

from msgspec import Struct

from xce.config import values as v
from xce.config.keys import Key, Ref, table_reader

BusyAction = Literal["run", "keep_off", "suspend", "evict"]
ProviderType = Literal["resource_connector", "slurm", "lsf"]

ALLOCATION_TYPES = ("slurm", "lsf")  # the providers whose machines are jobs of another cluster
MAX_SLOTS = 10_000_000
MAX_CPUS = 8192
MAX_GPUS = 62
MAX_TEMPLATE_HOSTS = 10_000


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
