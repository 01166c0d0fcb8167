"""The fields of bhosts, bqueues, lshosts and lsload, for `-o` and for their default tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xce.commands.command import CommandContext
from xce.commands.lsf.output.formats import Field, Listing, Size, nothing
from xce.config.schema import Config, Dimension, Host
from xce.model.job import STARTED, WAITING, State
from xce.protocol.cluster import HostStatus, QueueStatus
from xce.resreq.names import BUILT_IN, GPUS, SIZES, scale

_SUSPENDED = (State.SSUSP, State.USUSP)
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def amount(config: Config, resource: str, units: int) -> str:
    return Size(units).shown(config) if resource in SIZES else f"{units / scale(resource):.10g}"


def tasks_in(tasks: Mapping[State, int], *states: State) -> int:
    return sum(tasks.get(state, 0) for state in states)


def window_text(windows: tuple[tuple[int, int], ...]) -> str | None:
    return " ".join(f"{_week_time(start)}-{_week_time(end)}" for start, end in windows) or None


def _week_time(seconds: int) -> str:
    return f"{_DAYS[seconds // 86400 % 7]}:{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}"


def with_exceptions(names: tuple[str, ...], excepted: tuple[str, ...]) -> tuple[str, ...]:
    return (*(names or ("all",)), *(f"~{name}" for name in excepted)) if excepted else names


def slot_limit(config: Config, per: set[Dimension], *, queue: str = "", user: str = "") -> int | None:
    """Return the smallest slot limit that applies only to this queue or user and has exactly the `per` dimensions."""
    own = {"queue"} if queue else {"user"}
    allowed = []
    for limit in config.limits:
        mine, other = (limit.queues, limit.users) if queue else (limit.users, limit.queues)
        applies = (queue or user) in mine or (not mine and own <= set(limit.per))
        excepted = limit.except_users if queue else config.is_among(user, limit.except_users)
        alone = not (other or excepted or limit.groups or limit.projects or limit.except_projects or limit.hosts)
        if "slots" in limit.amounts and applies and alone and set(limit.per) - own == per:
            allowed.append(limit.amounts["slots"])
    return min(allowed, default=None)


def features(host: Host, *, with_values: bool = False) -> str:
    names = [
        name if value is True else f"{name}={value}"
        for name, value in host.resources.items()
        if value is True or (with_values and value is not False)
    ]
    return f"({' '.join(names)})"


def _tasks(name: str, *states: State) -> Field[Any]:
    return Field(name, 8, lambda status, _: tasks_in(status.tasks, *states))


def _gpus_in_use(status: HostStatus, _: CommandContext) -> int:
    return len(status.host.gpus) - status.free.get(GPUS, 0)


HOSTS: Listing[HostStatus] = Listing(
    "bhosts",
    "HOSTS",
    "LSB_BHOSTS_FORMAT",
    "host_name status max run",
    (
        Field("host_name", 20, lambda status, _: status.host.name, ("hname",)),
        Field("status", 15, lambda status, _: status.status, ("stat",)),
        Field("cpuf", 10, lambda status, _: f"{status.host.cpuf:.2f}"),
        nothing("jl_u", "jlu"),
        Field("max", 8, lambda status, _: status.host.slots),
        _tasks("njobs", *STARTED),
        _tasks("run", State.RUN),
        _tasks("ssusp", State.SSUSP),
        _tasks("ususp", State.USUSP),
        Field("rsv", 8, lambda status, _: status.reserved_slots),
        Field("dispatch_window", 50, lambda status, _: window_text(status.host.dispatch_windows), ("dispwin",)),
        Field("ngpus", 8, lambda status, _: len(status.host.gpus)),
        Field("ngpus_alloc", 12, _gpus_in_use),
        Field("ngpus_excl_alloc", 17, _gpus_in_use),
        Field("ngpus_excl_avail", 17, lambda status, _: status.free.get(GPUS, 0)),
        *map(nothing, ("ngpus_shared_alloc", "ngpus_shared_jexcl_alloc", "ngpus_shared_avail")),
        Field("comments", 40, lambda status, _: status.comment),
        Field("available_mem", 15, lambda status, _: Size(status.free["mem"], "M")),
        Field("reserved_mem", 15, lambda status, _: Size(status.reserved.get("mem", 0), "M")),
        Field("total_mem", 15, lambda status, _: Size(status.free["mem"] + status.reserved.get("mem", 0), "M")),
    ),
)


def _queue_state(status: QueueStatus, _: CommandContext) -> str:
    return f"{'Open' if status.open else 'Closed'}:{'Active' if status.active else 'Inact'}"


def _queue_slots(name: str, aliases: tuple[str, ...], *per: Dimension) -> Field[QueueStatus]:
    return Field(name, 10, lambda s, context: slot_limit(context.cluster.config, set(per), queue=s.queue.name), aliases)


def _run_limit(seconds: int | None) -> str | None:
    return None if seconds is None else f"{seconds / 60:.1f} min"


def _mem_limit(size: int | None) -> Size | None:
    return None if size is None else Size(size, gap=" ")


QUEUES: Listing[QueueStatus] = Listing(
    "bqueues",
    "QUEUES",
    "LSB_BQUEUES_FORMAT",
    "queue_name status pend run",
    (
        Field("queue_name", 15, lambda status, _: status.queue.name, ("qname",)),
        Field("description", 50, lambda status, _: status.queue.description, ("desc",)),
        Field("priority", 10, lambda status, _: status.queue.priority, ("prio",)),
        Field("status", 12, _queue_state, ("stat",)),
        _queue_slots("max", ()),
        _queue_slots("jl_u", ("jlu",), "user"),
        nothing("jl_p", "jlp"),
        _queue_slots("jl_h", ("jlh",), "host"),
        _tasks("njobs", *WAITING, *STARTED),
        _tasks("pend", *WAITING),
        _tasks("run", State.RUN),
        _tasks("susp", *_SUSPENDED),
        _tasks("rsv"),
        _tasks("ususp", State.USUSP),
        _tasks("ssusp", State.SSUSP),
        nothing("nice"),
        Field("max_runlimit", 12, lambda status, _: _run_limit(status.queue.max_run_limit), ("runlimit",)),
        Field("default_runlimit", 16, lambda status, _: _run_limit(status.queue.default_run_limit), ("def_runlimit",)),
        Field("max_memlimit", 12, lambda status, _: _mem_limit(status.queue.max_mem_limit), ("memlimit",)),
        Field("default_memlimit", 16, lambda status, _: _mem_limit(status.queue.default_mem_limit), ("def_memlimit",)),
        Field("max_tasklimit", 13, lambda status, _: status.queue.max_tasks, ("tasklimit",)),
        Field("max_cpulimit", 12, lambda status, _: _run_limit(status.queue.max_cpu_limit), ("cpulimit",)),
        Field("default_cpulimit", 16, lambda status, _: _run_limit(status.queue.default_cpu_limit), ("def_cpulimit",)),
        Field("max_stacklimit", 14, lambda status, _: _mem_limit(status.queue.max_stack_limit), ("stacklimit",)),
        Field("max_corelimit", 13, lambda status, _: _mem_limit(status.queue.max_core_limit), ("corelimit",)),
        Field("res_req", 20, lambda status, _: status.queue.requirement),
        Field("hosts", 50, lambda status, _: " ".join(status.queue.hosts) or "all"),
    ),
)


def _as_written(name: str) -> str:
    return name


def _static(name: str) -> Field[HostStatus]:
    """A field with a static resource's value, as `select[]` evaluates it."""
    return Field(name, 8, lambda status, context: int(context.cluster.attribute(status.host.name, name)))


def _installed(size: int) -> Size | None:
    return Size(size, "M") if size else None


MACHINES: Listing[HostStatus] = Listing(
    "lshosts",
    "HOSTS",
    "LSF_LSHOSTS_FORMAT",
    "HOST_NAME ncpus maxmem",
    (
        Field("HOST_NAME", 20, lambda status, _: status.host.name, ("hname",)),
        Field("type", 10, lambda status, _: status.host.type),
        Field("model", 10, lambda status, _: status.host.model),
        Field("cpuf", 10, lambda status, _: f"{status.host.cpuf:.1f}"),
        _static("ncpus"),
        Field("maxmem", 10, lambda status, _: _installed(status.host.mem)),
        Field("maxswp", 10, lambda status, _: _installed(status.host.swap)),
        Field("server", 10, lambda *_: "Yes"),
        Field("RESOURCES", 20, lambda status, _: features(status.host), ("res",)),
        Field("maxtmp", 10, lambda status, _: _installed(status.host.tmp)),
        *map(_static, ("nprocs", "ncores", "nthreads")),
        *map(nothing, ("ndisks", "rexpri")),
        nothing("RUN_WINDOWS", "runwin"),
    ),
    _as_written,
)


def _load_state(status: HostStatus, _: CommandContext) -> str:
    return {"closed_Excl": "lockU", "unavail": "unavail"}.get(status.status, "ok")


def _load(name: str, form: str) -> Field[HostStatus]:
    return Field(name, 6, lambda s, _: None if s.status == "unavail" else format(s.load.get(name, 0.0), form))


def _free(name: str) -> Field[HostStatus]:
    return Field(name, 10, lambda s, _: None if s.status == "unavail" else Size(s.free.get(name, 0), "M"))


def _site_resource(name: str) -> Field[HostStatus]:
    def value(status: HostStatus, context: CommandContext) -> object:
        if name in status.load and context.cluster.config.resources[name].elim:
            return f"{status.load[name]:.1f}"
        configured = status.host.resources.get(name)
        is_counted = configured is not None and name in status.free
        return amount(context.cluster.config, name, status.free[name]) if is_counted else configured

    return Field(name, 10, value)


LOADS: Listing[HostStatus] = Listing(
    "lsload",
    "HOSTS",
    "LSF_LSLOAD_FORMAT",
    "HOST_NAME r1m mem",
    (
        Field("HOST_NAME", 20, lambda status, _: status.host.name, ("hname",)),
        Field("status", 15, _load_state, ("stat",)),
        *(_load(name, ".1f") for name in ("r15s", "r1m", "r15m")),
        _load("ut", ".0%"),
        _load("pg", ".1f"),
        *(_load(name, ".0f") for name in ("ls", "it", "io")),
        *map(_free, ("tmp", "swp", "mem")),
    ),
    _as_written,
)


def loads(config: Config) -> Listing[HostStatus]:
    """Return lsload's fields, with the site's numeric and string resources: LSF's external load indices."""
    own = [
        _site_resource(name)
        for name, resource in config.resources.items()
        if resource.type != "boolean" and resource.shared is None and name not in BUILT_IN
    ]
    return replace(LOADS, fields=(*LOADS.fields, *own))
