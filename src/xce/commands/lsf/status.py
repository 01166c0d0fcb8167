"""bhosts, bqueues, busers and blimits: the status of hosts, queues, users and limits."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache

from xce.commands.command import Command, CommandContext, stream
from xce.commands.effects import Err, Steps
from xce.commands.lsf.output import text
from xce.commands.lsf.output.cluster_fields import (
    HOSTS,
    LOADS,
    QUEUES,
    amount,
    slot_limit,
    tasks_in,
    window_text,
    with_exceptions,
)
from xce.commands.lsf.output.formats import NO_HEADER
from xce.commands.lsf.output.share_info import format_assignments, share_info
from xce.commands.parsing import Option
from xce.commands.selectors import named_hosts, users
from xce.config.schema import queue_exit_values
from xce.model.errors import XceError
from xce.model.job import WAITING, State
from xce.protocol.cluster import HostStatus, LimitUse, QueueStatus, ShareStatus
from xce.util.text import one_line

WIDE = Option("-w", "", "do not truncate names")
SELECTING = Option("-R", "REQUIREMENT", "hosts that match its select[], sorted by its order[]", True)

_HOST_COUNTS = "jl_u max njobs run ssusp ususp rsv"
_QUEUE_COUNTS = "priority status max jl_u jl_p jl_h njobs pend run"
_LOAD_INDICES = ("r15s", "r1m", "r15m", "ut", "pg", "io", "ls", "it")
_NO_LOAD = ("0.0", "0.0", "0.0", "0%", "0.0", "0", "0", "0")
_SPACE = ("tmp", "swp", "mem")


def print_table(context: CommandContext, lines: Iterator[str]) -> Steps:
    if context.has("-noheader"):
        next(lines)
    yield from stream(lines)
    return 0


def chosen_hosts(context: CommandContext, order: str = "") -> list[HostStatus]:
    """Return the hosts that the operands and -R select. `order` is the sort order unless -R gives one."""
    cluster, requirement = context.cluster, context.values.get("-R", "")
    named = named_hosts(cluster.config, context.operands) if context.operands else cluster.config.hosts
    statuses = {status.host.name: status for status in cluster.hosts()}
    hosts = [statuses[name] for name in cluster.matching_hosts(requirement, context.call.host, order) if name in named]
    if requirement and not hosts and not context.has("-json"):
        raise XceError("Not enough host(s) currently eligible")
    return hosts


def refuse_format_with(context: CommandContext, *layouts: str) -> None:
    if context.has("-o") and (other := next(filter(context.has, layouts), None)):
        raise XceError(f"-o does not go with {other}")


def _bhosts(context: CommandContext) -> Steps:
    refuse_format_with(context, "-s", "-l", "-gpu")
    if chosen := HOSTS.format(context, "-s", "-l", "-gpu", "-w"):
        return chosen.show(chosen_hosts(context), context)
    if context.has("-s"):
        config, shared = context.cluster.config, context.cluster.shared().items()
        rows: Iterable[tuple[object, ...]] = (
            (name, amount(config, name, free), amount(config, name, total - free), "ALL")
            for name, (free, total) in shared
            if not context.operands or name in context.operands
        )
        header = "RESOURCE                 TOTAL       RESERVED       LOCATION"
        return print_table(context, text.table(header, "{:<20} {:>9} {:>14}       {}", rows))
    hosts = chosen_hosts(context)
    if context.has("-l"):
        return print_table(context, (_host_in_full(status, context) for status in hosts))
    if context.has("-gpu"):
        rows = (
            (status.host.name, gpu.id, gpu.model or None, text.size(gpu.memory) if gpu.memory else None)
            for status in hosts
            for gpu in status.host.gpus
        )
        header = "HOST_NAME          ID   MODEL                      MTOTAL"
        return print_table(context, text.table(header, "{:<18} {:<4} {:<24} {:>8}", rows))
    rows = (_host_row(status, context) for status in hosts)
    header = "HOST_NAME          STATUS       JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV"
    return print_table(context, text.table(header, "{:<18} {:<12} {:>4}" + " {:>6}" * 6, rows))


def _host_row(status: HostStatus, context: CommandContext) -> tuple[object, ...]:
    name, state = status.host.name, status.status
    names = (name, state) if context.has("-w") else (name[:18], state.partition("_")[0])
    return *names, *HOSTS.cells(_HOST_COUNTS, status, context)


def _host_in_full(status: HostStatus, context: CommandContext) -> str:
    header = "STATUS           CPUF  JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV DISPATCH_WINDOW"
    row = (status.status, status.host.cpuf, *HOSTS.cells(f"{_HOST_COUNTS} dispatch_window", status, context))
    lines = [f"HOST  {status.host.name}\n", *text.table(header, "{:<14} {:>6.2f} {:>5}" + " {:>6}" * 7, [row])]
    if status.trouble:
        lines.append(f"\n REASON: {status.trouble}\n")
    lines += ["\n CURRENT LOAD USED FOR SCHEDULING:\n", *_load_tables(status, context)]
    lines += [f" LOAD THRESHOLD USED FOR SCHEDULING:\n{text.LOAD_THRESHOLDS}", _admin_comment(status.comment)]
    return "".join(lines) + "\n"


def _admin_comment(comment: str) -> str:
    return f'\nADMIN ACTION COMMENT: "{comment}"\n' if comment else ""


def _load_tables(status: HostStatus, context: CommandContext) -> Iterator[str]:
    """Yield the tables of LSF's load indices and of other resources. Total is what jobs can still reserve."""
    config = context.cluster.config

    def total_and_reserved(name: str) -> tuple[str | None, str | None]:
        return amount(config, name, status.free.get(name, 0)), amount(config, name, status.reserved.get(name, 0))

    loads = zip(LOADS.cells(" ".join(_LOAD_INDICES), status, context), _NO_LOAD, strict=True)
    own: dict[str, tuple[str | None, str | None]] = dict(zip(_LOAD_INDICES, loads, strict=True))
    own |= {name: total_and_reserved(name) for name in _SPACE} | {"slots": (str(status.free["slots"]), None)}
    others = {name: total_and_reserved(name) for name in status.free if name not in own}
    for columns in filter(None, (own, others)):
        layout = " {:<12}" + "".join(f" {{:>{max(len(name), 5)}}}" for name in columns)
        rows = zip(("Total", "Reserved"), *columns.values(), strict=True)
        yield from text.table(layout.format("", *columns), layout, rows)
        yield "\n"


def _bqueues(context: CommandContext) -> Steps:
    config = context.cluster.config
    names = {config.known_queue(name).name for name in context.operands}
    queues = [status for status in context.cluster.queues() if not names or status.queue.name in names]
    if context.has("-u") and (wanted := users(config, context.values["-u"])):
        queues = [s for s in queues if any(config.may_use(user, s.queue) for user in wanted - config.groups.keys())]
    if context.has("-m"):
        hosts = named_hosts(config, context.values["-m"].split())
        queues = [s for s in queues if not s.queue.hosts or hosts & config.expand_hosts(s.queue.hosts)]
    refuse_format_with(context, "-l", "-r")
    if chosen := QUEUES.format(context, "-l", "-r", "-w"):
        return chosen.show(queues, context)
    if context.has("-l", "-r"):
        tree_of = cache(context.cluster.shares)
        return print_table(context, (_queue_in_full(status, context, tree_of) for status in queues))
    header = "QUEUE_NAME      PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN  SUSP"
    layout = "{:<15} {:>3}  {:<14}" + " {:>4}" * 4 + " {:>5}" * 4
    if wide := context.has("-w"):
        header, layout = header + "   RSV PJOBS", layout + " {:>5}" * 2
    counts = f"{_QUEUE_COUNTS} susp rsv pend"
    rows = ((s.queue.name if wide else s.queue.name[:15], *QUEUES.cells(counts, s, context)) for s in queues)
    return print_table(context, text.table(header, layout, rows))


def _queue_in_full(
    status: QueueStatus, context: CommandContext, tree_of: Callable[[str | None], list[ShareStatus]]
) -> str:
    queue, config = status.queue, context.cluster.config
    default = "  This is the default queue." if queue.name == config.default_queue else ""
    lines = [f"\nQUEUE: {queue.name}\n  -- {queue.description or 'No description provided.'}{default}\n"]
    lines.append("\nPARAMETERS/STATISTICS\n")
    header = "PRIO NICE STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN SSUSP USUSP  RSV PJOBS"
    priority, *counts = QUEUES.cells(f"{_QUEUE_COUNTS} ssusp ususp rsv pend", status, context)
    layout = "{:>3} {:>4}  {:<14}" + " {:>4}" * 4 + " {:>5}" * 5 + " {:>4} {:>5}"
    lines += text.table(header, layout, [(priority, 0, *counts)])
    lines.append(f"Interval for a host to accept two jobs is {queue.accept_interval:g} seconds\n")
    for title, names in (
        ("DEFAULT", "default_runlimit default_memlimit"),
        ("MAXIMUM", "max_runlimit max_memlimit max_tasklimit"),
    ):
        limits = zip(names.split(), QUEUES.cells(names, status, context), strict=True)
        blocks = [f" {name.partition('_')[2].upper()}\n {value}\n" for name, value in limits if value]
        lines += [f"\n{title} LIMITS:\n", *blocks] if blocks else []
    picker = queue.picker or config.picker
    lines.append(f"\nSCHEDULING PARAMETERS\n{text.LOAD_THRESHOLDS}")
    lines.append(f"\nSCHEDULING POLICIES:  {picker.upper()}{' EXCLUSIVE' * queue.exclusive}\n")
    if picker == "fairshare":
        if assignments := queue.shares or config.shares:
            lines.append(f"USER_SHARES:  {format_assignments(assignments)}\n")
        lines += share_info(queue.name, tree_of(queue.name if queue.shares else None), recursive=context.has("-r"))
    settings = {
        "USERS": _with_group_marks(with_exceptions(queue.users, queue.except_users), config.groups),
        "HOSTS": _with_group_marks(queue.hosts, config.host_groups),
        "RES_REQ": queue.requirement,
        "RUN_WINDOW": window_text(queue.run_windows),
        "DISPATCH_WINDOW": window_text(queue.dispatch_windows),
        "PREEMPTION": queue.preempts and f"PREEMPTIVE[{' '.join(queue.preempts)}]",
        "REQUEUE_EXIT_VALUES": queue_exit_values(queue),
    }
    lines += ["\n", *(f"{name}:  {value}\n" for name, value in settings.items() if value)]
    return "".join(lines) + _admin_comment(status.comment)


def _with_group_marks(names: Iterable[str], groups: Container[str]) -> str:
    """Append a slash to each group's name, as LSF does, so that tools expand it with bugroup or bmgroup."""
    return " ".join(name + "/" * (name.removeprefix("~") in groups) for name in names) or "all"


def _busers(context: CommandContext) -> Steps:
    config, active = context.cluster.config, context.cluster.users()
    names = context.operands or [context.call.user]
    rows = []
    for name in sorted({*active, *config.groups, context.call.user}) if "all" in names else names:
        tasks = Counter[State]()
        for member in users(config, name) or ():
            tasks.update(active.get(member, {}))
        limit = slot_limit(config, set(), user=name)
        started = (tasks[State.RUN], tasks[State.SSUSP], tasks[State.USUSP])
        pending = config.groups[name].max_pending_jobs if name in config.groups else config.pending_limit(name)
        rows.append((one_line(name), None, limit, tasks.total(), tasks_in(tasks, *WAITING), *started, 0, pending))
    header = "USER/GROUP          JL/P    MAX  NJOBS   PEND    RUN  SSUSP  USUSP    RSV"
    wide = context.has("-w")
    return print_table(context, text.table(header + "  MPEND" * wide, "{:<17}" + " {:>6}" * (8 + wide), rows))


def _blimits(context: CommandContext) -> Steps:
    config = context.cluster.config
    limits = {limit.name: limit for limit in config.limits}
    uses = context.cluster.limits()
    if context.has("-a", "-c"):
        used = {(use.limit, use.resource) for use in uses}
        every = (LimitUse(name, {}, r, 0, most) for name, limit in limits.items() for r, most in limit.amounts.items())
        uses = [*uses, *(use for use in every if (use.limit, use.resource) not in used)]
    rows = []
    for use in uses:
        limit = limits[use.limit]
        lists = {"user": limit.users, "group": limit.groups, "queue": limit.queues, "host": limit.hosts}
        scope = {
            dimension: (use.consumer[dimension],) if dimension in use.consumer else names
            for dimension, names in (lists | {"project": limit.projects}).items()
        }
        wanted = {"-n": (use.limit,), "-u": scope["user"], "-q": scope["queue"], "-m": scope["host"]}
        is_excepted = "-u" in context.values and config.is_among(context.values["-u"], limit.except_users)
        is_excepted = is_excepted or context.values.get("-P") in limit.except_projects
        if not is_excepted and all(
            not names or flag not in context.values or set(names) & set(context.values[flag].split())
            for flag, names in (wanted | {"-P": scope["project"]}).items()
        ):
            if "user" not in use.consumer:
                scope["user"] = with_exceptions(limit.users, limit.except_users)
            if "project" not in use.consumer:
                scope["project"] = with_exceptions(limit.projects, limit.except_projects)
            share = f"{amount(config, use.resource, use.used)}/{amount(config, use.resource, use.allowed)}"
            rows.append((use.limit, *(",".join(names) or None for names in scope.values()), use.resource, share))
    if not rows:
        yield Err("No resource usage found.\n")
        return 0
    layout = "{:<14}" + " {:<10}" * 6 + " {}"
    header = layout.format("NAME", "USERS", "GROUPS", "QUEUES", "HOSTS", "PROJECTS", "RESOURCE", "USED/LIMIT")
    return (yield from print_table(context, text.table(header, layout, rows)))


STATUS = (
    Command(
        "bhosts",
        "[HOST | HOST_GROUP]...",
        "List hosts and the tasks on them.",
        _bhosts,
        (
            WIDE,
            Option("-l", "", "with the load, and free and reserved amounts"),
            Option("-X", "", "accepted: host groups are never condensed"),
            Option("-s", "", "list shared resources instead"),
            Option("-gpu", "", "list GPUs instead"),
            SELECTING,
            *HOSTS.options,
        ),
    ),
    Command(
        "bqueues",
        "[QUEUE]...",
        "List queues and the tasks in them.",
        _bqueues,
        (
            WIDE,
            Option("-l", "", "with limits and policies"),
            Option("-r", "", "as -l, with every level of the fair share tree"),
            Option("-u", "USER", "queues that this user may use", True),
            Option("-m", "HOSTS", "queues that use these hosts", True),
            *QUEUES.options,
        ),
    ),
    Command(
        "busers",
        "[USER | GROUP | all]...",
        "Count users' tasks: yours by default.",
        _busers,
        (Option("-w", "", "with the limit on pending jobs"), NO_HEADER),
    ),
    Command(
        "blimits",
        "",
        "List the limits that are in use.",
        _blimits,
        (
            Option("-a", "", "unused limits too"),
            Option("-c", "", "as -a"),
            Option("-n", "NAME", "limits of this name", True),
            Option("-u", "USER", "limits on this user", True),
            Option("-q", "QUEUE", "limits on this queue", True),
            Option("-m", "HOST", "limits on this host", True),
            Option("-P", "PROJECT", "limits on this project", True),
            WIDE,
            NO_HEADER,
        ),
    ),
)
