"""bhosts: the status of hosts, and the tasks and reservations on them."""

from collections.abc import Iterable, Iterator

from xce.commands.command import Command, CommandContext
from xce.commands.effects import Steps
from xce.commands.lsf.output import text
from xce.commands.lsf.output.cluster_fields import (
    HOSTS,
    LOADS,
    amount,
)
from xce.commands.lsf.output.tables import WIDE, admin_comment, print_table, reject_format_with
from xce.commands.parsing import Option
from xce.commands.selectors import named_hosts
from xce.model.advance_reservation import AdvanceReservation
from xce.model.errors import XceError
from xce.protocol.cluster import HostStatus
from xce.resreq.names import FIXED_POINT, scale
from xce.util.text import counted

SELECTING = Option("-R", "REQUIREMENT", "hosts that match its select[], sorted by its order[]", True)
_HOST_COUNTS = "jl_u max njobs run ssusp ususp rsv"
_LOAD_INDICES = ("r15s", "r1m", "r15m", "ut", "pg", "io", "ls", "it")
_NO_LOAD = ("0.0", "0.0", "0.0", "0%", "0.0", "0", "0", "0")
_SPACE = ("tmp", "swp", "mem")


def chosen_hosts(context: CommandContext, order: str = "") -> list[HostStatus]:
    """Return the hosts that the operands and -R select. `order` is the sort order unless -R gives one."""
    cluster, requirement = context.cluster, context.values.get("-R", "")
    named = named_hosts(cluster.config, context.operands) if context.operands else cluster.config.hosts
    statuses = {status.host.name: status for status in cluster.hosts()}
    hosts = [statuses[name] for name in cluster.matching_hosts(requirement, context.call.host, order) if name in named]
    if requirement and not hosts and not context.has("-json"):
        raise XceError("Not enough host(s) currently eligible")
    return hosts


def _bhosts(context: CommandContext) -> Steps:
    reject_format_with(context, "-s", "-l", "-gpu")
    if chosen := HOSTS.format(context, "-s", "-l", "-gpu", "-w"):
        return chosen.show(chosen_hosts(context), context)
    if context.has("-s"):
        config, shared = context.cluster.config, context.cluster.shared().items()
        # What a licence lacks may also be held by outsiders, or unknown.
        held = {
            each.resource: round((each.in_use + each.reserved) * FIXED_POINT) for each in context.cluster.licences()
        }
        rows: Iterable[tuple[object, ...]] = (
            (name, amount(config, name, free), amount(config, name, held.get(name, total - free)), "ALL")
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
    if reservations := [
        each for each in context.cluster.advance_reservations.values() if status.host.name in each.hosts
    ]:
        lines += ["\n ADVANCE RESERVATIONS:\n", *(_reservation_line(each, status, context) for each in reservations)]
    lines += ["\n CURRENT LOAD USED FOR SCHEDULING:\n", *_load_tables(status, context)]
    lines += [f" LOAD THRESHOLD USED FOR SCHEDULING:\n{text.LOAD_THRESHOLDS}", admin_comment(status.comment)]
    return "".join(lines) + "\n"


def _reservation_line(reservation: AdvanceReservation, status: HostStatus, context: CommandContext) -> str:
    cluster, slots = context.cluster, reservation.slots_on(status.host.name, status.host.slots)
    state = "active" if reservation.is_active(cluster.now, cluster.utc_offset) else "inactive"
    whom, when = " ".join(reservation.users) or "maintenance", reservation.time_window(cluster.utc_offset)
    return f" {reservation.id}: {counted(slots, 'slot')} for {whom}, {when} ({state})\n"


def _load_tables(status: HostStatus, context: CommandContext) -> Iterator[str]:
    """Yield the tables of LSF's load indices and of other resources. Total is what jobs can still reserve."""
    config = context.cluster.config

    def total_and_reserved(name: str) -> tuple[str | None, str | None]:
        return amount(config, name, status.free.get(name, 0)), amount(config, name, status.reserved.get(name, 0))

    loads = zip(LOADS.cells(" ".join(_LOAD_INDICES), status, context), _NO_LOAD, strict=True)
    own: dict[str, tuple[str | None, str | None]] = dict(zip(_LOAD_INDICES, loads, strict=True))
    own |= {name: total_and_reserved(name) for name in _SPACE} | {"slots": (str(status.free["slots"]), None)}
    others = {name: total_and_reserved(name) for name in status.free if name not in own}
    for name in (name for name, each in config.resources.items() if each.increasing and name in status.load):
        reserved = status.reserved.get(name, 0)
        total = round(status.load[name] * scale(name)) + reserved
        others[name] = amount(config, name, total), amount(config, name, reserved)
    for columns in filter(None, (own, others)):
        layout = " {:<12}" + "".join(f" {{:>{max(len(name), 5)}}}" for name in columns)
        rows = zip(("Total", "Reserved"), *columns.values(), strict=True)
        yield from text.table(layout.format("", *columns), layout, rows)
        yield "\n"


BHOSTS = Command(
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
)
