"""lsid, lsclusters, lshosts, lsload and lsinfo: information about hosts and their resources."""

from collections.abc import Iterator
from functools import cache
from itertools import chain

from msgspec.structs import replace

from xce.commands import values
from xce.commands.command import Command, CommandContext
from xce.commands.effects import Err, Out, Steps
from xce.commands.lsf.bhosts import SELECTING, chosen_hosts
from xce.commands.lsf.output import text
from xce.commands.lsf.output.cluster_fields import LOADS, MACHINES, features, loads
from xce.commands.lsf.output.tables import WIDE, print_table, reject_format_with
from xce.commands.parsing import Option, clip
from xce.config.schema import Host
from xce.model.errors import XceError
from xce.protocol.cluster import HostStatus
from xce.resreq.names import ALIASES, Kind, is_rising
from xce.util.text import suggestion
from xce.util.version import __version__

_ALL_LOADS = ("r15s", "r1m", "r15m", "ut", "pg", "io", "ls", "it", "tmp", "swp", "mem")  # in LSF's order
_LOAD_WIDTHS = {"ut": 4, "ls": 3}
_BUILT_IN = {
    "r15s": "15-second run queue length",
    "r1m": "1-minute run queue length",
    "r15m": "15-minute run queue length",
    "ut": "CPU utilisation, from 0 to 1",
    "pg": "Paging rate",
    "io": "Disk I/O rate",
    "ls": "Login sessions",
    "it": "Idle time in minutes",
    "slots": "Free job slots",
    "mem": "Free memory (MB)",
    "swp": "Free swap space (MB)",
    "tmp": "Free temporary space (MB)",
    "ngpus_physical": "Free GPUs",
    "ngpus": "Number of GPUs",
    "ncpus": "Number of CPUs",
    "nprocs": "Number of sockets",
    "ncores": "Cores in a socket",
    "nthreads": "Threads in a core",
    "cpuf": "CPU speed factor",
    "maxmem": "Total memory (MB)",
    "maxswp": "Total swap space (MB)",
    "maxtmp": "Total temporary space (MB)",
    "maxslots": "Total job slots",
    "type": "Host type",
    "model": "Host model",
    "hname": "Host name",
    "status": "Host status",
    "mg": "Management host",
}


@cache
def product() -> str:
    return f"XCE {__version__}"


def _master(context: CommandContext) -> str | None:
    return context.call.leader or next(iter(context.cluster.config.hosts), None)


def _lsid(context: CommandContext) -> Steps:
    """Print the version and the cluster's name.

    lsfMonitor needs the word LSF, lsf_exporter a four-part version, and IBM's exporter six lines.
    """
    yield Out(
        f"{product()}\nIts commands are compatible with LSF 10.1.0.0, as its manual describes.\n"
        "XCE is not an IBM product.\n\n"
        f"My cluster name is {context.cluster.config.name}\nMy master name is {_master(context) or '-'}\n"
    )
    return 0


def _lsclusters(context: CommandContext) -> Steps:
    config = context.cluster.config
    row = (config.name, "ok", _master(context), next(iter(config.admins), None), len(config.hosts), len(config.hosts))
    header = "CLUSTER_NAME   STATUS   MASTER_HOST               ADMIN    HOSTS  SERVERS"
    return print_table(context, text.table(header, "{:<14} {:<8} {:<18} {:>12} {:>8} {:>8}", [row]))


def _lshosts(context: CommandContext) -> Steps:
    reject_format_with(context, "-l", "-gpu", "-s")
    if context.has("-s"):
        return _shared_resources(context, dynamic=False)
    if chosen := MACHINES.format(context, "-l", "-gpu", "-w"):
        return chosen.show(chosen_hosts(context), context)
    if context.has("-gpu"):
        header = "HOST_NAME   gpu_id       gpu_model   gpu_driver   gpu_factor      numa_id"
        layout = ("{:<11} {:>6} {:>15}" if context.has("-w", "-l") else "{:<11.11} {:>6} {:>15.15}") + " {:>12}" * 3
        gpus = (row for status in chosen_hosts(context) for row in _gpu_rows(status.host))
        return print_table(context, text.table(header, layout, gpus))
    header = "HOST_NAME      type    model  cpuf ncpus maxmem maxswp server RESOURCES"
    names = "{:<11} {:>7} {:>8}" if context.has("-w", "-l") else "{:<11.11} {:>7.7} {:>8.8}"
    rows = (_host_row(status, context) for status in chosen_hosts(context))
    return print_table(context, text.table(header, names + " {:>5} {:>5} {:>6} {:>6} {:>6} {}", rows))


def _shared_resources(context: CommandContext, *, dynamic: bool) -> Steps:
    """List the shared resources that elims report, or the others. Reservations are not subtracted."""
    resources = context.cluster.config.resources
    names = [name for name, each in resources.items() if each.shared is not None and each.elim == dynamic]
    sort = "dynamic" if dynamic else "static"
    for name in context.operands:
        if name not in names:
            raise XceError(f"{clip(name)}: No such {sort} shared resource{suggestion(name, names)}")
    if not names:
        yield Err(f"No {sort} shared resource is defined\n")
        return 0
    load = next((status.load for status in context.cluster.hosts()), {})
    amounts = {name: load.get(name) if dynamic else resources[name].shared for name in context.operands or names}
    rows = ((name, None if amount is None else f"{amount:.15g}", "ALL") for name, amount in amounts.items())
    header = "RESOURCE                                VALUE       LOCATION"
    return (yield from print_table(context, text.table(header, "{:<25} {:>19}       {}", rows)))


def _gpu_rows(host: Host) -> Iterator[tuple[object, ...]]:
    """Yield a row for each GPU, with the host's name only in the first, as LSF does.

    The driver, compute capability and NUMA node are unknown.
    """
    for place, gpu in enumerate(host.gpus):
        yield "" if place else host.name, gpu.id, "".join(gpu.model.split()) or None, None, None, None


def _host_row(status: HostStatus, context: CommandContext) -> tuple[object, ...]:
    host, cells = status.host, MACHINES.cells("cpuf ncpus maxmem maxswp server", status, context)
    return host.name, host.type, host.model, *cells, features(host, with_values=context.has("-l"))


def _lsload(context: CommandContext) -> Steps:
    reject_format_with(context, "-l", "-I", "-s")
    if context.has("-s"):
        return _shared_resources(context, dynamic=True)
    try:
        most = values.integer(context.values["-n"], 10**9) if context.has("-n") else None
    except XceError as error:
        raise XceError(f"-n: {error}") from None
    hosts = chosen_hosts(context, order="r15s:pg")[:most]
    if context.has("-E", "-N"):
        hosts = [_with_scaled_run_queues(status, context) for status in hosts]
    listing = loads(context.cluster.config)
    if chosen := listing.format(context, "-l", "-w", "-I"):
        return chosen.show(hosts, context)
    indices = _load_indices(context, [field.name for field in listing.fields[2:]])
    name = "{:<15}" if context.has("-w", "-l") else "{:<15.15}"
    layout = name + " {:>6}" + "".join(f" {{:>{_LOAD_WIDTHS.get(index, max(5, len(index)))}}}" for index in indices)
    fields = " ".join(("host_name", "status", *indices)).lower()
    rows = (listing.cells(fields, status, context) for status in hosts)
    return print_table(context, text.table(layout.format("HOST_NAME", "status", *indices), layout, rows))


def _load_indices(context: CommandContext, known: list[str]) -> list[str]:
    """The columns of lsload after the status. `known` has the built-in indices, then the site's."""
    if not context.has("-I"):
        return list(dict.fromkeys([*_ALL_LOADS, *known])) if context.has("-l") else [n for n in _ALL_LOADS if n != "io"]
    indices = [ALIASES.get(name, name) for name in context.values["-I"].split(":")]
    for name in indices:
        if name not in known:
            advice = suggestion(name, known) or f"; expected one of: {', '.join(known)}"
            raise XceError(f"-I: <{clip(name)}> is not a load index{advice}")
    return list(dict.fromkeys(indices))


def _with_scaled_run_queues(status: HostStatus, context: CommandContext) -> HostStatus:
    """-E divides run queue lengths by the number of CPUs, and -N by the CPU factor too."""
    host = status.host
    divisor = context.cluster.attribute(host.name, "ncpus") * (host.cpuf if context.has("-N") else 1) or 1
    scaled = {name: status.load.get(name, 0) / divisor for name in ("r15s", "r1m", "r15m")}
    return replace(status, load={**status.load, **scaled})


def _lsinfo(context: CommandContext) -> Steps:
    config = context.cluster.config
    known = config.known_resources()
    for name in context.operands:
        if name not in known:
            raise XceError(f"{clip(name)}: No such resource{suggestion(name, known)}")
    rows = []
    for name in context.operands or known:
        kind = {Kind.BOOLEAN: "Boolean", Kind.STRING: "String"}.get(known[name], "Numeric")
        order = "N/A" if kind != "Numeric" else "Inc" if is_rising(name, known) else "Dec"
        description = config.resources[name].description if name in config.resources else _BUILT_IN.get(name, "")
        rows.append((name, kind, order, description))
    models = {host.model: host.cpuf for host in config.hosts.values()}
    types = [[name] for name in dict.fromkeys(host.type for host in config.hosts.values())]
    tables = {
        "-r": text.table("RESOURCE_NAME   TYPE   ORDER  DESCRIPTION", "{:<13} {:>7}   {:>3}   {}", rows),
        "-t": text.table("TYPE_NAME", "{}", types),
        "-m": text.table("MODEL_NAME      CPU_FACTOR", "{:<15} {:>10.2f}", models.items()),
    }
    chosen = [flag for flag in tables if context.has(flag)] or (["-r"] if context.operands else list(tables))
    return print_table(context, chain.from_iterable(chain("\n" * (n > 0), tables[f]) for n, f in enumerate(chosen)))


_HOSTS = "[HOST | HOST_GROUP]..."

LS_COMMANDS = (
    Command("lsid", "", "Print XCE's version and the cluster's name.", _lsid),
    Command("lsclusters", "", "Describe the cluster.", _lsclusters, (WIDE,)),
    Command(
        "lshosts",
        _HOSTS,
        "List hosts and their static resources.",
        _lshosts,
        (
            WIDE,
            Option("-l", "", "with every resource's value"),
            Option("-gpu", "", "list GPUs instead"),
            Option("-s", "", "list static shared resources instead, or those that are named"),
            SELECTING,
            *MACHINES.options,
        ),
    ),
    Command(
        "lsload",
        _HOSTS,
        "List hosts' load and free memory, the least loaded first.",
        _lsload,
        (
            WIDE,
            Option("-l", "", "as -w, with io and the site's own indices"),
            Option("-s", "", "list what elims report of shared resources instead, or of those that are named"),
            Option("-I", "INDEX[:INDEX]...", "only these load indices", True),
            Option("-E", "", "run queue lengths for each CPU"),
            Option("-N", "", "as -E, divided by the CPU factor"),
            SELECTING,
            Option("-n", "N", "only the first N hosts"),
            *LOADS.options,
        ),
    ),
    Command(
        "lsinfo",
        "[RESOURCE]...",
        "List the names that a requirement may use.",
        _lsinfo,
        (Option("-r", "", "resources"), Option("-t", "", "host types"), Option("-m", "", "host models"), WIDE),
    ),
)
