"""busers and blimits: each user's tasks, and the usage of resource limits."""

from collections import Counter

from xce.commands.command import Command, CommandContext
from xce.commands.effects import Err, Steps
from xce.commands.lsf.output import text
from xce.commands.lsf.output.cluster_fields import (
    amount,
    slot_limit,
    tasks_in,
    with_exceptions,
)
from xce.commands.lsf.output.formats import NO_HEADER
from xce.commands.lsf.output.tables import WIDE, print_table
from xce.commands.parsing import Option
from xce.commands.selectors import users
from xce.model.job import WAITING, State
from xce.protocol.cluster import LimitUse
from xce.util.text import one_line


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
            for dimension, names in (lists | {"project": limit.projects, "application": limit.applications}).items()
        }
        wanted = {"-n": (use.limit,), "-u": scope["user"], "-q": scope["queue"], "-m": scope["host"]}
        is_excepted = "-u" in context.values and config.is_among(context.values["-u"], limit.except_users)
        is_excepted = is_excepted or context.values.get("-P") in limit.except_projects
        if not is_excepted and all(
            not names or flag not in context.values or set(names) & set(context.values[flag].split())
            for flag, names in (wanted | {"-P": scope["project"], "-app": scope["application"]}).items()
        ):
            if "user" not in use.consumer:
                scope["user"] = with_exceptions(limit.users, limit.except_users)
            if "project" not in use.consumer:
                scope["project"] = with_exceptions(limit.projects, limit.except_projects)
            if not config.applications:
                del scope["application"]
            share = f"{amount(config, use.resource, use.used)}/{amount(config, use.resource, use.allowed)}"
            rows.append((use.limit, *(",".join(names) or None for names in scope.values()), use.resource, share))
    if not rows:
        yield Err("No resource usage found.\n")
        return 0
    columns = ["USERS", "GROUPS", "QUEUES", "HOSTS", "PROJECTS", *["APPS"] * bool(config.applications), "RESOURCE"]
    layout = "{:<14}" + " {:<10}" * len(columns) + " {}"
    header = layout.format("NAME", *columns, "USED/LIMIT")
    return (yield from print_table(context, text.table(header, layout, rows)))


BUSERS = Command(
    "busers",
    "[USER | GROUP | all]...",
    "Count users' tasks: yours by default.",
    _busers,
    (Option("-w", "", "with the limit on pending jobs"), NO_HEADER),
)
BLIMITS = Command(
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
        Option("-app", "PROFILE", "limits on this application profile", True),
        WIDE,
        NO_HEADER,
    ),
)
