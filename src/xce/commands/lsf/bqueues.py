"""bqueues: the status, limits and policies of queues."""

from collections.abc import Callable, Container, Iterable
from functools import cache

from xce.commands.command import Command, CommandContext
from xce.commands.effects import Steps
from xce.commands.lsf.output import text
from xce.commands.lsf.output.cluster_fields import (
    QUEUES,
    window_text,
    with_exceptions,
)
from xce.commands.lsf.output.job_settings import hook_settings, limit_blocks
from xce.commands.lsf.output.share_info import format_assignments, share_info
from xce.commands.lsf.output.tables import WIDE, admin_comment, print_table, reject_format_with
from xce.commands.parsing import Option
from xce.commands.selectors import named_hosts, users
from xce.config.schema import queue_exit_values
from xce.protocol.cluster import QueueStatus, ShareStatus

_QUEUE_COUNTS = "priority status max jl_u jl_p jl_h njobs pend run"


def _bqueues(context: CommandContext) -> Steps:
    config = context.cluster.config
    names = {config.known_queue(name).name for name in context.operands}
    queues = [status for status in context.cluster.queues() if not names or status.queue.name in names]
    if context.has("-u") and (wanted := users(config, context.values["-u"])):
        queues = [s for s in queues if any(config.may_use(user, s.queue) for user in wanted - config.groups.keys())]
    if context.has("-m"):
        hosts = named_hosts(config, context.values["-m"].split())
        queues = [s for s in queues if not s.queue.hosts or hosts & config.expand_hosts(s.queue.hosts)]
    reject_format_with(context, "-l", "-r")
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
    lines += limit_blocks(queue, config)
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
        "ADMINISTRATORS": queue.admins and _with_group_marks(queue.admins, config.groups),
        "RES_REQ": queue.requirement,
        "RUN_WINDOW": window_text(queue.run_windows),
        "DISPATCH_WINDOW": window_text(queue.dispatch_windows),
        "PREEMPTION": queue.preempts and f"PREEMPTIVE[{' '.join(queue.preempts)}]",
        "REQUEUE_EXIT_VALUES": queue_exit_values(queue),
        **hook_settings(queue),
    }
    lines += ["\n", *(f"{name}:  {value}\n" for name, value in settings.items() if value)]
    return "".join(lines) + admin_comment(status.comment)


def _with_group_marks(names: Iterable[str], groups: Container[str]) -> str:
    """Append a slash to each group's name, as LSF does, so that tools expand it with bugroup or bmgroup."""
    return " ".join(name + "/" * (name.removeprefix("~") in groups) for name in names) or "all"


BQUEUES = Command(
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
)
