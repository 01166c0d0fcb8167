"""Loads a configuration file: reads each table by its declared keys, and checks the references between tables."""

import os
from collections.abc import Collection, Mapping
from math import ceil
from typing import Any

from msgspec.structs import replace

from xce.config import users
from xce.config import values as v
from xce.config.advance_reservations import read_policies, read_reservations
from xce.config.elastic import read_providers, read_templates
from xce.config.hosts import LOCAL, HostNames, read_hosts, read_members
from xce.config.keys import Ref, Refs, keys_of, readers_of, table_reader
from xce.config.resolver import LIMITS
from xce.config.schema import (
    MAX_SLOTS,
    Application,
    Config,
    DeclaredJobGroup,
    Flexlm,
    Host,
    Limit,
    Project,
    Queue,
    QueueRole,
    Resource,
    User,
    Weights,
)
from xce.config.source import Source
from xce.config.values import Invalid, Table, under
from xce.model.errors import ConfigError
from xce.resreq import Kind, Known, Scope, parse
from xce.resreq.names import ALIASES, BUILT_IN, COUNTS, GPUS, SIZES, is_rising, scale
from xce.resreq.parsing.settings import NAME

DEFAULT_QUEUE = "normal"

_TABLES = (
    "cluster",
    "resources",
    "hosts",
    "host_groups",
    "queues",
    "applications",
    "limits",
    "groups",
    "projects",
    "users",
    "score",
    "job_groups",
    "advance_reservations",
    "advance_reservation_policies",
    "providers",
    "templates",
)
# Words that mean something else where a resource may stand: in rusage, and in a limit.
_RESERVED = ("duration", "decay", "gmodel", "gmem", "jobs", "gpus", *keys_of(Limit))


def read_config(data: bytes, source: str, machine: Host | None = None, slots: int | None = None) -> Config:
    """Load a private or simulated cluster's file.

    `source` names it in errors, `machine` is the local host, and `slots` overrides its slots.
    """
    if slots is not None and not 1 <= slots <= MAX_SLOTS:
        raise ConfigError(f"The number of slots must be from 1 to {MAX_SLOTS:,}, not {slots}")
    file = Source(data, source)
    try:
        return _with_server_dir(_read(file.tables(), machine, slots), os.path.dirname(source))
    except Invalid as invalid:
        raise file.error(invalid) from None


def read_cluster_config(data: bytes, source: str, members: Mapping[str, Host], name: str = "xce") -> Config:
    """Load a shared cluster's file. Its `members` are hosts whether it names them or not."""
    file = Source(data, source)
    try:
        tables = file.tables()
        config = _with_server_dir(_read(tables, None, None, members), None)
        return config if "name" in tables.get("cluster", {}) else replace(config, name=name)
    except Invalid as invalid:
        raise file.error(invalid) from None


def _with_server_dir(config: Config, folder: str | None) -> Config:
    """Make `server_dir` absolute. `folder` is the file's, or None in a shared cluster, where few nodes have it."""
    if not config.server_dir:
        if config.esub_method:
            raise Invalid("server_dir is missing: it names the folder of these programs", "cluster", "esub_method")
        return replace(config, server_dir=None)
    if folder is None and not os.path.isabs(config.server_dir):
        raise Invalid("a shared cluster needs an absolute path, the same on every node", "cluster", "server_dir")
    return replace(config, server_dir=os.path.abspath(os.path.join(folder or "", config.server_dir)))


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
    groups, user_tables = section("groups", users.read_groups), each("users", table_reader(User))
    config = Config(
        hosts=hosts,
        queues={},
        default_queue="",
        resources=resources,
        scopes=scopes,
        host_groups=host_names.groups,
        groups=groups,
        projects={name: Project(**given) for name, given in each("projects", table_reader(Project)).items()},
        user_shares={name: given["shares"] for name, given in user_tables.items() if "shares" in given},
        user_max_pending_jobs={
            name: given["max_pending_jobs"] for name, given in user_tables.items() if "max_pending_jobs" in given
        },
        weights=Weights(**section("score", table_reader(Weights))),
        root_jobs=members is None,
        job_groups=section("job_groups", _job_groups),
    )
    known = config.known_resources()
    refs = _references(known, groups, host_names, tables.get("applications", {}))
    config = replace(config, applications=section("applications", lambda value: _applications(value, refs)))
    config = replace(config, **section("cluster", table_reader(Config, refs=refs)))
    if not config.allocators:
        raise Invalid("without an allocator no job could start", "cluster", "allocators")
    if not config.share_levels:
        raise Invalid("fair share needs a level: project, group or user", "cluster", "share_levels")

    queues, default = section("queues", lambda value: _queues(value, refs))
    if config.strict_lsf:  # LSF requeues without end unless the queue sets a limit
        limited = {name for name, keys in tables.get("queues", {}).items() if "max_requeues" in keys}
        queues = {n: q if n in limited else replace(q, max_requeues=v.MAX_WHOLE) for n, q in queues.items()}
    config = replace(config, queues=queues, default_queue=default)
    reservations = section("advance_reservations", lambda value: read_reservations(value, config, refs))
    policies = section("advance_reservation_policies", lambda value: read_policies(value, refs))
    config = replace(config, advance_reservations=reservations, advance_reservation_policies=policies)
    providers = section("providers", read_providers)
    templates = section("templates", lambda value: read_templates(value, providers, resources))
    for queue in queues.values():
        with under("queues", queue.name, "templates"):
            v.many(v.one_of("template", templates))(list(queue.templates))
    config = replace(config, providers=providers, templates=templates)
    limits = each("limits", _limit_reader(known, {**refs, Ref.QUEUES: v.many(v.one_of("queue", queues))}))
    return replace(config, limits=tuple(Limit(name, **given) for name, given in limits.items()))


def _references(known: Known, groups: Collection[str], host_names: HostNames, applications: Collection[str]) -> Refs:
    """The readers of the keys that refer to resources, groups, hosts and application profiles."""

    def requirement(value: object) -> str:
        parse(v.text(value), known)
        return v.text(value)

    string_resource = v.one_of("string resource", [name for name in known if known[name] is Kind.STRING])
    return {
        Ref.APPLICATION: v.one_of("application profile", applications),
        Ref.APPLICATIONS: v.many(v.one_of("application profile", applications)),
        Ref.GROUPS: v.many(v.one_of("group", groups)),
        Ref.HOSTS: host_names.read,
        Ref.REQUIREMENT: requirement,
        Ref.SHARE_ASSIGNMENTS: users.assignments(groups),
        Ref.STRING_RESOURCE: lambda value: string_resource(v.name(value)),
    }


def _resources(value: object) -> tuple[dict[str, Resource], dict[str, Scope]]:
    resources: dict[str, Resource] = {}
    scopes: dict[str, Scope] = {}
    for written, table in v.table(value).items():
        with under(written):
            name = GPUS if written == "gpus" else ALIASES.get(written, written)
            if name in BUILT_IN:
                scopes[name] = built_in_scope(name, table_reader(Resource)(table))
            else:
                resources[name] = own_resource(name, table_reader(Resource)(table))
    return resources, scopes


def built_in_scope(name: str, given: Table) -> Any:
    """Check the table of a built-in resource, and return its `per`."""
    if name == "slots" or not (BUILT_IN[name] is Kind.CONSUMABLE or is_rising(name, BUILT_IN)):
        raise Invalid(f"{name} is built in; choose another name")
    if list(given) != ["per"]:
        raise Invalid(f"{name} is built in; only per can be set for it")
    if name == GPUS and given["per"] == "job":
        raise Invalid("GPUs are counted per task or per host", "per")
    return given["per"]


def own_resource(name: str, given: Table) -> Resource:
    """Check the table of a resource that the site defines."""
    if not NAME.fullmatch(name):
        raise Invalid("a resource's name has letters, digits and underscores, and does not start with a digit")
    if name in _RESERVED:
        raise Invalid(f"{name} is a reserved word; choose another name")
    if "flexlm" in given:
        if not given["flexlm"].get("command", "").strip():
            raise Invalid('command is missing, such as "lmutil lmstat -a -c 27000@lic"', "flexlm")
        given = {"shared": 0.0, **given, "flexlm": Flexlm(**{"feature": name, **given["flexlm"]})}
    if "type" not in given and "shared" not in given:
        raise Invalid('type is missing: "number", "boolean" or "string"')
    resource = Resource(**{"type": "number", **given})
    for key in ("flexlm", "shared", "per", "increasing"):
        if key in given and resource.type != "number":
            raise Invalid(f"{key} is only for a resource whose type is number", key)
    if resource.elim and resource.flexlm:
        raise Invalid("a resource follows an elim or a licence server, not both", "elim")
    for key in ("elim_hosts", "increasing"):
        if given.get(key) and not resource.elim:
            raise Invalid(f"{key} needs elim = true", key)
    if resource.increasing and resource.shared is not None:
        raise Invalid("a shared resource cannot be increasing", "increasing")
    return resource


def _job_groups(value: object) -> dict[str, DeclaredJobGroup]:
    groups, read = {}, table_reader(DeclaredJobGroup)
    for path, table in v.table(value).items():
        with under(path):
            groups[v.job_group(path)] = DeclaredJobGroup(**read(table))
    return groups


def _queues(value: object, refs: Refs) -> tuple[dict[str, Queue], str]:
    """Return the queues, and the name of the default one."""
    tables = v.table(value) or {DEFAULT_QUEUE: {}}
    read = table_reader(Queue, QueueRole, refs={**refs, Ref.QUEUES: v.many(v.one_of("queue", tables))})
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


def _applications(value: object, refs: Refs) -> dict[str, Application]:
    profiles = {
        name: Application(name, **keys) for name, keys in v.named(table_reader(Application, refs=refs), value).items()
    }
    for profile in profiles.values():
        with under(profile.name):
            _check_limits(profile)
    return profiles


def _check_limits(level: Queue | Application) -> None:
    pairs = [(f"default_{name}", f"max_{name}") for name in (*LIMITS, "tasks")]
    for smaller, larger in (*pairs, ("min_tasks", "default_tasks"), ("min_tasks", "max_tasks")):
        low, high = getattr(level, smaller), getattr(level, larger)
        if low is not None and high is not None and low > high:
            raise Invalid(f"this is more than {larger}", smaller)


def _check_queue(queue: Queue, queues: Mapping[str, Queue]) -> None:
    _check_limits(queue)
    for name in queue.preempts:
        if queues[name].priority >= queue.priority:
            message = (
                f"{name} has priority {queues[name].priority}; only a queue below {queue.priority} can be preempted"
            )
            raise Invalid(message, "preempts")
    if queue.memory_retry is not None and queue.memory_retry <= 1:
        raise Invalid("this multiplies a job's memory, so it must be more than 1", "memory_retry")


def _limit_reader(known: Known, refs: Refs) -> v.Reader[Table]:
    resources = {name: name for name in ("jobs", *known) if known.get(name) in (None, Kind.CONSUMABLE, Kind.SHARED)}
    resources |= {"gpus": GPUS, "swap": "swp"}
    amount_readers = {key: _units_reader(resource) for key, resource in resources.items()}
    read_keys = v.record(amount_readers | readers_of(Limit, refs=refs))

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
