"""The tables of the configuration file, and the references between them."""

from collections.abc import Mapping
from math import ceil
from typing import Any, get_args

from msgspec.structs import replace

from xce.config import users
from xce.config import values as v
from xce.config.hosts import LOCAL, MAX_SLOTS, HostNames, read_hosts, read_members
from xce.config.schema import (
    Backfill,
    Config,
    Dimension,
    Host,
    Limit,
    Project,
    Queue,
    Resource,
    ShareLevel,
    SizeUnit,
    Weights,
)
from xce.config.source import Source
from xce.config.times import parse_windows
from xce.config.values import Invalid, Table, under
from xce.model.errors import ConfigError
from xce.model.indices import MAX_ELEMENTS
from xce.resreq import Kind, Known, Scope, parse
from xce.resreq.names import ALIASES, BUILT_IN, COUNTS, GPUS, RISING, SIZES, scale
from xce.resreq.parsing.settings import NAME

DEFAULT_QUEUE = "normal"

_TABLES = ("cluster", "resources", "hosts", "host_groups", "queues", "limits", "groups", "projects", "users", "score")
_FILTERS = ("users", "except_users", "groups", "queues", "projects", "except_projects", "hosts")
# Words that mean something else where a resource may stand: in rusage, and in a limit.
_RESERVED = ("duration", "decay", "gmodel", "gmem", "jobs", "gpus", "per", *_FILTERS)

_NAMES = v.many(v.name)
_PRIORITY = v.whole(-v.MAX_WHOLE)
_SCOPE = v.one_of("scope", get_args(Scope))


def _period(value: object) -> float:
    """A client needs a moment to fetch a result, or to repeat a submission whose reply it lost."""
    if v.duration(value) < 60:
        raise v.expected('a duration of a minute or more, such as "30d"', value)
    return v.duration(value)


def _absolute_path(value: object) -> str:
    if not v.text(value).startswith("/"):
        raise v.expected('an absolute path, such as "/bin/bash"', value)
    return v.text(value)


_CLUSTER = v.record(
    {
        **dict.fromkeys(("name", "picker", "compute_unit"), v.name),
        **dict.fromkeys(("allocators", "observers", "admins", "admin_groups"), _NAMES),
        "backfill": v.one_of("kind of backfill", get_args(Backfill)),
        "reservation_depth": v.whole(1),
        "search_limit": v.whole(1),
        "half_life": v.positive(v.duration),
        **dict.fromkeys(("starvation_age", "kill_grace"), v.duration),
        **dict.fromkeys(("job_report", "root_jobs", "strict_lsf"), v.flag),
        "confine_jobs": v.flag,
        "job_shell": _absolute_path,
        "unit_for_limits": v.one_of("unit", get_args(SizeUnit)),
        "clean_period": v.positive(v.duration),
        "notify_command": v.text,
        **dict.fromkeys(("keep_history", "keep_output"), _period),
        "share_levels": v.many(v.one_of("level", get_args(ShareLevel))),
        "shares": lambda value: value,  # read once the groups are known
        "max_array_size": v.whole(1, MAX_ELEMENTS),
        **dict.fromkeys(("max_pending_jobs", "max_pending_jobs_per_user"), v.whole()),
    }
)
_RESOURCE = v.record(
    {
        "type": v.one_of("type", ("number", "boolean", "string")),
        "shared": v.amount,
        "per": _SCOPE,
        "description": v.text,
    }
)
_SCORE = v.record(dict.fromkeys(Weights.__struct_fields__, v.real))


def read_config(data: bytes, source: str, machine: Host | None = None, slots: int | None = None) -> Config:
    """Check a whole file. `source` names it in errors, `machine` is the local host, and `slots` overrides its slots."""
    if slots is not None and not 1 <= slots <= MAX_SLOTS:
        raise ConfigError(f"The number of slots must be from 1 to {MAX_SLOTS:,}, not {slots}")
    file = Source(data, source)
    try:
        return _read(file.tables(), machine, slots)
    except Invalid as invalid:
        raise file.error(invalid) from None


def read_cluster_config(data: bytes, source: str, members: Mapping[str, Host], name: str = "xce") -> Config:
    """Check the file of a cluster of many machines, whose `members` are hosts whether it names them or not."""
    file = Source(data, source)
    try:
        tables = file.tables()
        config = _read(tables, None, None, members)
        return config if "name" in tables.get("cluster", {}) else replace(config, name=name)
    except Invalid as invalid:
        raise file.error(invalid) from None


def _read(
    document: Table, machine: Host | None, slots: int | None, members: Mapping[str, Host] | None = None
) -> Config:
    tables = v.record(dict.fromkeys(_TABLES, v.table))(document)

    def section(key: str, reader: v.Reader[v.T]) -> v.T:
        with under(key):
            return reader(tables.get(key, {}))

    def each(key: str, reader: v.Reader[Table]) -> dict[str, Table]:
        return section(key, lambda value: v.named(reader, value))

    resources, scopes = section("resources", _resources)
    if members is None:
        hosts = section("hosts", lambda value: read_hosts(value, resources, machine, slots))
    else:
        hosts = section("hosts", lambda value: read_members(value, resources, members))
    host_names = section("host_groups", lambda value: HostNames(hosts, machine.name if machine else LOCAL, value))
    groups, user_tables = section("groups", users.read_groups), each("users", users.USER)
    config = Config(
        hosts=hosts,
        queues={},
        default_queue="",
        resources=resources,
        scopes=scopes,
        host_groups=host_names.groups,
        groups=groups,
        projects={name: Project(**given) for name, given in each("projects", users.PROJECT).items()},
        user_shares={name: given["shares"] for name, given in user_tables.items() if "shares" in given},
        user_max_pending_jobs={
            name: given["max_pending_jobs"] for name, given in user_tables.items() if "max_pending_jobs" in given
        },
        weights=Weights(**section("score", _SCORE)),
        **{"root_jobs": members is None, **section("cluster", _CLUSTER)},
    )
    known = config.known_resources()
    if "compute_unit" in tables.get("cluster", {}):
        with under("cluster", "compute_unit"):
            v.one_of("string resource", [name for name in known if known[name] is Kind.STRING])(config.compute_unit)
    if not config.allocators:
        raise Invalid("without an allocator no job could start", "cluster", "allocators")
    if not config.share_levels:
        raise Invalid("fair share needs a level: project, group or user", "cluster", "share_levels")
    with under("cluster", "admin_groups"):
        v.many(v.one_of("group", groups))(list(config.admin_groups))
    read_shares = users.assignments(groups)
    with under("cluster", "shares"):
        config = replace(config, shares=read_shares(config.shares))

    queues, default = section("queues", lambda value: _queues(value, known, host_names, read_shares))
    if config.strict_lsf:  # LSF requeues without end unless the queue sets a limit
        limited = {name for name, keys in tables.get("queues", {}).items() if "max_requeues" in keys}
        queues = {n: q if n in limited else replace(q, max_requeues=v.MAX_WHOLE) for n, q in queues.items()}
    config = replace(config, queues=queues, default_queue=default)
    limits = each("limits", _limit_reader(config, host_names))
    return replace(config, limits=tuple(Limit(name, **given) for name, given in limits.items()))


def _resources(value: object) -> tuple[dict[str, Resource], dict[str, Scope]]:
    resources: dict[str, Resource] = {}
    scopes: dict[str, Scope] = {}
    for written, table in v.table(value).items():
        with under(written):
            name = GPUS if written == "gpus" else ALIASES.get(written, written)
            if name in BUILT_IN:
                scopes[name] = built_in_scope(name, _RESOURCE(table))
            else:
                resources[name] = own_resource(name, _RESOURCE(table))
    return resources, scopes


def built_in_scope(name: str, given: Table) -> Any:
    if name == "slots" or not (BUILT_IN[name] is Kind.CONSUMABLE or name in RISING):
        raise Invalid(f"{name} is built in; choose another name")
    if list(given) != ["per"]:
        raise Invalid(f"{name} is built in; only per can be set for it")
    if name == GPUS and given["per"] == "job":
        raise Invalid("GPUs are counted per task or per host", "per")
    return given["per"]


def own_resource(name: str, given: Table) -> Resource:
    if not NAME.fullmatch(name):
        raise Invalid("a resource's name has letters, digits and underscores, and does not start with a digit")
    if name in _RESERVED:
        raise Invalid(f"{name} is a reserved word; choose another name")
    if "type" not in given and "shared" not in given:
        raise Invalid('type is missing: "number", "boolean" or "string"')
    resource = Resource(**{"type": "number", **given})
    for key in ("shared", "per"):
        if key in given and resource.type != "number":
            raise Invalid(f"{key} is only for a resource whose type is number", key)
    return resource


def _queues(
    value: object, known: Known, host_names: HostNames, read_shares: v.Reader[Table]
) -> tuple[dict[str, Queue], str]:
    tables = v.table(value) or {DEFAULT_QUEUE: {}}

    def requirement(value: object) -> str:
        parse(v.text(value), known)
        return v.text(value)

    read = v.record(
        {
            "priority": _PRIORITY,
            **dict.fromkeys(("default", "open", "active", "exclusive"), v.flag),
            "description": v.text,
            "requirement": requirement,
            "picker": v.name,
            "shares": read_shares,
            **dict.fromkeys(("accept_interval", "scheduling_delay"), v.duration),
            **dict.fromkeys(("users", "except_users"), _NAMES),
            "hosts": host_names.read,
            **dict.fromkeys(("run_windows", "dispatch_windows"), lambda value: parse_windows(v.many(v.text)(value))),
            **dict.fromkeys(("default_run_limit", "max_run_limit"), v.whole_seconds),
            **dict.fromkeys(("default_mem_limit", "max_mem_limit"), v.positive(v.size)),
            "max_tasks": v.whole(1),
            "preempts": v.many(v.one_of("queue", tables)),
            "when_preempted": v.one_of("action", ("suspend", "requeue")),
            **dict.fromkeys(("requeue_exit_codes", "exclusive_requeue_codes"), v.many(v.whole(1, 255))),
            "max_requeues": v.whole(),
            "memory_retry": v.real,
        }
    )
    given = v.named(read, tables)
    defaults = [name for name, keys in given.items() if keys.pop("default", False)]
    if len(defaults) > 1:
        raise Invalid(f"{defaults[0]} is the default queue already", defaults[1], "default")
    for name, keys in given.items():
        if keys.get("shares") and keys.setdefault("picker", "fairshare") != "fairshare":
            raise Invalid('shares are only for the picker "fairshare"', name, "shares")
    queues = {name: Queue(name, **keys) for name, keys in given.items()}
    for queue in queues.values():
        with under(queue.name):
            _check_queue(queue, queues)
            if given[queue.name].get("hosts") == ():
                raise Invalid("the list is empty; leave hosts out to use every host", "hosts")
    return queues, defaults[0] if defaults else DEFAULT_QUEUE if DEFAULT_QUEUE in queues else next(iter(queues))


def _check_queue(queue: Queue, queues: Mapping[str, Queue]) -> None:
    for limit in ("run_limit", "mem_limit"):
        default, most = getattr(queue, f"default_{limit}"), getattr(queue, f"max_{limit}")
        if default and most and default > most:
            raise Invalid(f"this is more than max_{limit}", f"default_{limit}")
    for name in queue.preempts:
        if queues[name].priority >= queue.priority:
            message = f"{name} has priority {queues[name].priority}; only a queue below {queue.priority} can give way"
            raise Invalid(message, "preempts")
    if queue.memory_retry is not None and queue.memory_retry <= 1:
        raise Invalid("this multiplies a job's memory, so it must be more than 1", "memory_retry")


def _limit_reader(config: Config, host_names: HostNames) -> v.Reader[Table]:
    known = config.known_resources()
    resources = {name: name for name in ("jobs", *known) if known.get(name) in (None, Kind.CONSUMABLE, Kind.SHARED)}
    resources |= {"gpus": GPUS, "swap": "swp"}
    read_keys = v.record(
        {
            **{key: _units_reader(resource) for key, resource in resources.items()},
            **dict.fromkeys(("users", "except_users"), _NAMES),
            "groups": v.many(v.one_of("group", config.groups)),
            "queues": v.many(v.one_of("queue", config.queues)),
            **dict.fromkeys(("projects", "except_projects"), _NAMES),
            "hosts": host_names.read,
            "per": v.many(v.one_of("dimension", get_args(Dimension))),
        }
    )

    def read(value: object) -> Table:
        given = read_keys(value)
        amounts = {resources[key]: given.pop(key) for key in list(given) if key in resources}
        if not amounts:
            raise Invalid("nothing is limited; give slots, jobs or a resource")
        return given | {"amounts": amounts}

    return read


def _units_reader(resource: str) -> v.Reader[int]:
    if resource in SIZES:
        return v.size
    if resource in COUNTS:
        return v.whole()
    return lambda value: ceil(round(v.amount(value) * scale(resource), 6))
