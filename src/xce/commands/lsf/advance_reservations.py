"""brsvadd, brsvmod, brsvdel and brsvs: add, change, delete and list advance reservations."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from xce.commands import values
from xce.commands.command import FAILURE, Command, CommandContext, collect, stream
from xce.commands.effects import Err, Out, Steps
from xce.commands.parsing import Option, clip
from xce.config import values as v
from xce.config.advance_reservations import policies_of, reserved_by_others
from xce.config.schema import MAX_SLOTS
from xce.config.times import parse_windows
from xce.model.advance_reservation import WHOLE_HOST, AdvanceReservation, Windows
from xce.model.errors import XceError
from xce.model.job import STARTED, WAITING, Job, State
from xce.model.selection import Selection
from xce.util.text import counted, one_line, suggestion

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,38}")
_DATE = re.compile(r"(?:(?:([0-9]{4}):)?([0-9]{1,2}):)?([0-9]{1,2})")
_FURTHEST = 5 * 366 * 86400  # seconds ahead that a time may lie
_CLOCK_CHANGE = 3600  # daylight saving time may move an occurrence by this much
_MAX_DISABLED, _MAX_USERS = 100, 1000

# The options that brsvmod takes with each subcommand, and with none.
_SUBCOMMANDS = {
    "": {"-o", "-on", "-d", "-u", "-g", "-b", "-e", "-t", "-f"},
    "addhost": {"-n", "-m", "-R", "-unit", "-f"},
    "rmhost": {"-n", "-m", "-unit"},
    "adduser": {"-u", "-g"},
    "rmuser": {"-u", "-g"},
    "disable": {"-td", "-tn", "-f"},
}


# Options' values


def _users(context: CommandContext) -> tuple[str, ...]:
    names = dict.fromkeys(f"{context.values.get('-u', '')} {context.values.get('-g', '')}".replace(",", " ").split())
    if not 0 < len(names) <= _MAX_USERS:
        raise XceError(f"-u must name from 1 to {_MAX_USERS:,} users or user groups")
    try:
        return tuple(map(v.name, names))
    except v.Invalid as error:
        raise XceError(f"Bad user name: {error}") from None


def _windows(text: str) -> Windows:
    try:
        return parse_windows([text])
    except ValueError as error:
        raise XceError(f"Bad time specification: {error}") from None


def _time(context: CommandContext, option: str, after: float, was: float | None = None) -> float:
    """The first time from `after` on that fits the option's value. `+MINUTES` and `-MINUTES` move `was`."""
    text = context.values[option]
    try:
        is_relative = was is not None and re.fullmatch(r"[+-]?[0-9]{1,7}", text)
        moment = (was or 0) + 60 * int(text) if is_relative else values.next_time(text, after)
    except XceError as error:
        raise XceError(f"{option} {clip(text)}: Bad time specification. {error}") from None
    if moment <= context.cluster.now - 60 and moment != was:
        raise XceError(f"{option} {text}: Bad time specification. That time has passed")
    if moment > context.cluster.now + _FURTHEST:
        raise XceError(f"{option} {text}: Bad time specification. A reservation may lie five years ahead at most")
    return moment


def _named_hosts(context: CommandContext) -> list[str]:
    """The hosts of -m, in its order. Without -m, or with `all`, every host."""
    config = context.cluster.config
    names = values.hosts(context.values["-m"]) if context.has("-m") else ()
    config.known_hosts(names)
    groups = (config.hosts if config.is_cluster_name(name) else config.host_groups.get(name, [name]) for name in names)
    return list(dict.fromkeys(host for group in groups for host in group) or config.hosts)


def _counts_hosts(context: CommandContext, reservation: AdvanceReservation) -> bool:
    """Whether -n counts whole hosts. That is the default once a reservation has only such."""
    unit = context.values.get("-unit")
    if unit not in (None, "slot", "host"):
        raise XceError(f"-unit {clip(unit or '')}: Expected slot or host")
    return unit == "host" if unit else bool(reservation.hosts) and not any(reservation.hosts.values())


def _count(context: CommandContext) -> int | None:
    try:
        return values.integer(context.values["-n"], MAX_SLOTS) if context.has("-n") else None
    except XceError as error:
        raise XceError(f"-n {clip(context.values['-n'])}: {error}") from None


def _with_hosts(context: CommandContext, reservation: AdvanceReservation) -> AdvanceReservation:
    """Add -n slots or hosts from those of -m and -R, in order. Without -n, add all that no other reservation has."""
    cluster, count, names = context.cluster, _count(context), _named_hosts(context)
    if not context.has("-m", "-R"):
        raise XceError("-m or -R must say which hosts to reserve")
    if context.has("-R"):
        matching = set(cluster.matching_hosts(values.requirement(context.values["-R"]), context.call.host))
        names = [name for name in names if name in matching]
    if not names:
        raise XceError("No qualified host is found")
    if not reservation.users:
        if count:
            raise XceError("A system reservation takes whole hosts, so -n does not go with it")
        return replace(reservation, hosts=reservation.hosts | dict.fromkeys(names, WHOLE_HOST))
    every, by_host = cluster.advance_reservations.values(), _counts_hosts(context, reservation)
    widest = replace(reservation, hosts=dict.fromkeys(names, WHOLE_HOST))
    by_others = reserved_by_others(cluster.config, widest, every, cluster.now, cluster.utc_offset)
    hosts, added = dict(reservation.hosts), 0
    for name in names:
        capacity = cluster.config.hosts[name].slots
        own = reservation.slots_on(name, capacity)
        free = capacity - own - by_others.get(name, (0, ""))[0]
        if free > 0 and added != count and (not by_host or free == capacity):
            taken = 1 if by_host else min(free, count - added) if count else free
            hosts[name], added = WHOLE_HOST if by_host else own + taken, added + taken
    if added < (count or 1):
        unit, others = "host" if by_host else "slot", sorted({id for _, id in by_others.values()})
        why = f"; reservation {others[0]} is in the way at that time" if others else ""
        left = f"only {counted(added, unit)}" if added else "none"
        raise XceError(f"Not enough {unit}s: {left} can be reserved{why}")
    return replace(reservation, hosts=hosts)


# brsvadd


def _brsvadd(context: CommandContext) -> Steps:
    cluster, given = context.cluster, context.values
    policies_of(cluster.config, context.call.user)
    if context.has("-s") == context.has("-u", "-g"):
        raise XceError("Give either -u with the users, or -s for a system reservation")
    if context.has("-s") and context.has("-o"):
        raise XceError("A system reservation has no jobs, so -o does not go with it")
    if not context.has("-s", "-n"):
        raise XceError("-n must say how many slots or hosts to reserve")
    if given.keys() & {"-b", "-e", "-t"} not in ({"-b", "-e"}, {"-t"}):
        raise XceError("Give either -b and -e for a one-time reservation, or -t for a recurring one")
    if context.has("-N") and not _NAME.fullmatch(given["-N"]):
        raise XceError("A reservation's name has up to 39 letters, digits, dashes and underscores, a letter first")
    wanted = AdvanceReservation(
        given.get("-N", ""),
        {},
        () if context.has("-s") else _users(context),
        is_open=context.has("-o"),
        description=values.label(given.get("-d", "")),
    )
    if context.has("-t"):
        wanted = replace(wanted, windows=_windows(given["-t"]))
    else:
        begin = _time(context, "-b", cluster.now)
        wanted = replace(wanted, begin=begin, end=_time(context, "-e", begin))
    wanted = _with_hosts(context, wanted)
    id = cluster.add_advance_reservation(context.call.user, wanted, may_overlap=context.has("-f"))
    yield Out(f'Reservation "{id}" is created\n')
    return 0


# brsvmod


def _brsvmod(context: CommandContext) -> Steps:
    operands, given = ["disable"] * context.has("-disable") + context.operands, context.values.keys() - {"-disable"}
    if not 0 < len(operands) <= 2:
        raise XceError("Expected one reservation ID, after any subcommand")
    subcommand, id = ["", *operands][-2:]
    if subcommand not in _SUBCOMMANDS:
        raise XceError(f"{clip(subcommand)}: No such subcommand{suggestion(subcommand, _SUBCOMMANDS)}")
    if not given - {"-f"}:
        raise XceError("No option says what to change")
    if wrong := min(given - _SUBCOMMANDS[subcommand], default=None):
        others = " or ".join(name or "no subcommand" for name, options in _SUBCOMMANDS.items() if wrong in options)
        raise XceError(f"{wrong} goes with {others}")
    changes = {"addhost": _with_hosts, "rmhost": _without_hosts, "disable": _disabled, "": _with_new_values}
    change = partial(changes.get(subcommand) or partial(_with_users_changed, subcommand), context)
    context.cluster.modify_advance_reservation(context.call.user, id, change, may_overlap=context.has("-f"))
    yield Out(f'Reservation "{id}" is modified\n')
    return 0


def _with_new_values(context: CommandContext, old: AdvanceReservation) -> AdvanceReservation:
    now, new = context.cluster.now, old
    if context.has("-o", "-on"):
        if not old.users or context.values.keys() >= {"-o", "-on"}:
            raise XceError("Give -o or -on, and neither for a system reservation")
        new = replace(new, is_open=context.has("-o"))
    if context.has("-d"):
        new = replace(new, description=values.label(context.values["-d"]))
    if context.has("-u", "-g"):
        new = replace(new, users=_users(context))
    if context.has(*(("-b", "-e") if old.windows else ("-t",))):
        raise XceError("-b and -e change a one-time reservation, and -t a recurring one")
    if context.has("-t"):
        new = replace(new, windows=_windows(context.values["-t"]))
    if context.has("-b"):
        new = replace(new, begin=_time(context, "-b", now, old.begin))
    if context.has("-e"):
        new = replace(new, end=_time(context, "-e", max(now, new.begin), old.end))
    return new


def _with_users_changed(subcommand: str, context: CommandContext, old: AdvanceReservation) -> AdvanceReservation:
    named = _users(context)
    if subcommand == "adduser":
        if len(users := tuple(dict.fromkeys((*old.users, *named)))) > _MAX_USERS:
            raise XceError(f"A reservation may have {_MAX_USERS:,} users or user groups")
        return replace(old, users=users)
    if missing := [name for name in named if name not in old.users]:
        raise XceError(f"{missing[0]}: Not a user or user group of the reservation")
    return replace(old, users=tuple(name for name in old.users if name not in named))


def _without_hosts(context: CommandContext, old: AdvanceReservation) -> AdvanceReservation:
    """Take -n slots or hosts away from those of -m, in order. Without -n, take all of them."""
    config, count, by_host = context.cluster.config, _count(context), _counts_hosts(context, old)
    if not context.has("-m", "-n"):
        raise XceError("-m or -n must say what to remove")
    if count and not old.users:
        raise XceError("A system reservation takes whole hosts, so -n does not go with it")
    hosts, removed = dict(old.hosts), 0
    for name in filter(old.hosts.__contains__, _named_hosts(context)):
        if removed != count:
            own = old.slots_on(name, config.hosts[name].slots)
            taken = own if by_host or not count else min(own, count - removed)
            hosts[name], removed = own - taken, removed + (1 if by_host else taken)
            if not hosts[name]:
                del hosts[name]
    if removed < (count or 1):
        raise XceError(f"The reservation has only {counted(removed, 'host' if by_host else 'slot')} there")
    if hosts.keys().isdisjoint(config.hosts):
        raise XceError("That would leave it no host; delete it with brsvdel")
    return replace(old, hosts=hosts)


def _disabled(context: CommandContext, old: AdvanceReservation) -> AdvanceReservation:
    now = context.cluster.now
    occurrence = old.occurrence(now, context.cluster.utc_offset)
    if not (old.windows and occurrence):
        raise XceError("Only a recurring reservation can be disabled")
    periods = [_days(context.values["-td"], now)] if context.has("-td") else []
    periods += [(occurrence.begin - _CLOCK_CHANGE, occurrence.end)] * context.has("-tn")
    kept = [period for period in old.disabled if period[1] > now - 7 * 86400]
    if len(kept) >= _MAX_DISABLED:
        raise XceError(f"A reservation may be disabled in {_MAX_DISABLED} periods")
    return replace(old, disabled=tuple(sorted({*kept, *periods})))


def _days(text: str, now: float) -> tuple[float, float]:
    """From the first midnight to the last of `DATE-DATE`, each as `[[year:]month:]day`."""
    today, dates = datetime.fromtimestamp(now), [_DATE.fullmatch(date) for date in text.split("-")]
    try:
        days = [
            datetime(int(each[1] or today.year), int(each[2] or today.month), int(each[3])) for each in dates if each
        ]
        first, last = days[0].timestamp(), (days[-1] + timedelta(1)).timestamp()
        if len(days) == len(dates) <= 2 and max(first, now) < last < now + _FURTHEST:
            return first, last
    except (ValueError, OverflowError, IndexError):
        pass
    raise XceError(f"-td {clip(text)}: Expected DATE-DATE, each as [[year:]month:]day, within the next five years")


# brsvdel


def _brsvdel(context: CommandContext) -> Steps:
    if not context.operands:
        raise XceError("Expected the ID of a reservation")
    code = 0
    for id in dict.fromkeys(context.operands):
        try:
            context.cluster.delete_advance_reservation(context.call.user, id, keep_jobs=context.has("-f"))
        except XceError as error:
            code = FAILURE
            yield Err(f"{one_line(str(error))}\n", error)
        else:
            yield Out(f"Reservation {id} is being deleted\n")
    return code


# brsvs

_HEADER = "RSVID        TYPE      USER       NCPUS          RSV_HOSTS     TIME_WINDOW\n"
_ROW = "{:<11} {:>5} {:>9} {:>11}    {:<17} {}"
_JOB_LISTS = {"PEND": WAITING, "RUN": {State.RUN}, "SUSP": STARTED - {State.RUN}}


def _brsvs(context: CommandContext) -> Steps:
    cluster, every = context.cluster, dict(context.cluster.advance_reservations)
    ids = dict.fromkeys(context.operands or every)
    jobs: dict[str, list[Job]] = {}
    if context.has("-l") and any(each.users for each in every.values()):
        for job in (yield from collect(cluster.select(Selection(states=WAITING | STARTED)))):
            jobs.setdefault(job.spec.request.advance_reservation, []).append(job)
    known = [every[id] for id in ids if id in every]
    if context.has("-l"):
        yield from stream(line for each in known for line in _in_full(context, each, jobs.get(each.id, ())))
    else:
        yield from stream((row for each in known for row in _rows(context, each)), _HEADER)
    if missing := [id for id in ids if id not in every]:
        yield Err("".join(f"{one_line(clip(id))}: Invalid reservation ID\n" for id in missing))
    elif not known:
        yield Err("No reservation found\n")
    return FAILURE if missing else 0


def _rows(context: CommandContext, reservation: AdvanceReservation) -> Iterator[str]:
    """A row for each host. As in LSF, -w puts blanks around each slash between two counts, and shows the year."""
    cluster, config, is_wide = context.cluster, context.cluster.config, context.has("-w")
    used, slash = cluster.advance_reservation_use(reservation.id), " / " if is_wide else "/"
    slots = {
        name: reservation.slots_on(name, config.hosts[name].slots) for name in reservation.hosts if name in config.hosts
    }
    hosts = [f"{name}:{used.get(name, 0)}{slash}{count}" for name, count in slots.items()] or ["-"]
    users, total = reservation.users, sum(slots.values())
    kind = "sys" if not users else "group" if all(name in config.groups for name in users) else "user"
    cpus = f"{sum(used.values())}{slash}{total}" if users else total
    when = reservation.time_window(cluster.utc_offset, year=is_wide)
    yield _ROW.format(reservation.id, kind, ",".join(users) or "system", cpus, hosts[0], when) + "\n"
    for host in hosts[1:]:
        yield _ROW.format("", "", "", "", host, "").rstrip() + "\n"


def _in_full(context: CommandContext, reservation: AdvanceReservation, jobs: Iterable[Job]) -> Iterator[str]:
    cluster = context.cluster
    yield _HEADER
    yield from _rows(context, reservation)
    days = (
        (datetime.fromtimestamp(a), datetime.fromtimestamp(b - 1)) for a, b in reservation.disabled if b > cluster.now
    )
    lines = {
        "Reservation Status": "Active" if reservation.is_active(cluster.now, cluster.utc_offset) else "Inactive",
        "Description": one_line(reservation.description),
        "Creator": reservation.creator or "xce.toml",
        "Reservation Type": "OPEN" if reservation.is_open else "CLOSED",
        "Resource Unit": "Slot" if any(reservation.hosts.values()) else "Host",
        "Disabled": " ".join(f"{first:%Y/%m/%d}-{last:%Y/%m/%d}" for first, last in days),
        **{
            f"{name} Jobs": " ".join(job.label for job in jobs if job.state in states)
            for name, states in _JOB_LISTS.items()
        },
    }
    yield "".join(f"{label}: {text}\n" for label, text in lines.items() if text) + "\n"


_TIME = "[[[year:]month:]day:]hour:minute"
_SHARED = (
    Option("-o", "", "make it open: its jobs run on when it ends"),
    Option("-d", "TEXT", "describe it"),
    Option("-u", "USERS", "the users and user groups who may use it", True),
    Option("-g", "GROUPS", "as -u", True),
    Option("-n", "COUNT", "the number of slots, or of hosts"),
    Option("-unit", "slot|host", "what -n counts"),
    Option("-m", "HOSTS", "from these hosts or host groups, in this order", True),
    Option("-R", "REQUIREMENT", "from the hosts that match its select[]", True),
    Option("-t", "WINDOW", "when it recurs, such as 8:00-18:00 or 5:18:0-5:20:0"),
    Option("-f", "", "let a system reservation overlap users' reservations"),
)

ADVANCE_RESERVATIONS = (
    Command(
        "brsvadd",
        "",
        "Reserve slots or hosts in advance, for some users or for maintenance.",
        _brsvadd,
        (
            Option("-s", "", "a system reservation, for maintenance: no job starts on its hosts"),
            Option("-N", "NAME", "its ID, instead of one such as ann#0", True),
            Option("-b", "TIME", f"when a one-time reservation begins: {_TIME}"),
            Option("-e", "TIME", "when it ends"),
            *_SHARED,
        ),
    ),
    Command(
        "brsvmod",
        "[addhost | rmhost | adduser | rmuser | disable] ID",
        "Change an advance reservation.",
        _brsvmod,
        (
            Option("-b", "TIME", f"when it begins: {_TIME}, +MINUTES or -MINUTES"),
            Option("-e", "TIME", "when it ends, in the same forms"),
            Option("-on", "", "make it closed: its jobs are killed when it ends"),
            *_SHARED,
            Option("-td", "DATE-DATE", "with disable: leave out these days, each as [[year:]month:]day"),
            Option("-tn", "", "with disable: leave out the active occurrence, or else the next"),
            Option("-disable", "", ""),
        ),
    ),
    Command(
        "brsvdel",
        "ID...",
        "Delete advance reservations. The running jobs of a closed one are killed.",
        _brsvdel,
        (Option("-f", "", "let its running jobs go on as ordinary jobs"),),
    ),
    Command(
        "brsvs",
        "[ID]...",
        "List advance reservations.",
        _brsvs,
        (Option("-l", "", "with the status, creator and jobs of each"), Option("-w", "", "wide format, with years")),
    ),
)
