"""Advance reservations and the configuration: its tables, who may reserve, and which slots are left to reserve."""

import re
from collections import Counter
from collections.abc import Iterable

from xce.config import values as v
from xce.config.keys import Refs, table_reader
from xce.config.schema import Config, ReservationPolicy, ReservationTable
from xce.config.times import WEEK
from xce.model.advance_reservation import (
    MAX_RESERVATIONS,
    MIN_LENGTH,
    WHOLE_HOST,
    AdvanceReservation,
    Windows,
    joined,
    overlaps,
)
from xce.model.errors import NotPermitted

ID = re.compile(r"\w[\w.@+$#-]{0,254}")


def read_reservations(value: object, config: Config, refs: Refs) -> dict[str, ReservationTable]:
    """Read `[advance_reservations]`."""
    if len(v.table(value)) > MAX_RESERVATIONS:
        raise v.Invalid(f"a cluster may have {MAX_RESERVATIONS:,} advance reservations")
    read, tables = table_reader(ReservationTable, refs=refs), {}
    for name, keys in v.table(value).items():
        with v.under(name):
            if not ID.fullmatch(name):
                raise v.expected("a name of letters, digits, dots, dashes, underscores and #", name)
            tables[name] = ReservationTable(**_without_empty_lists(read(keys)))
            _check_table(tables[name], config)
    return tables


def read_policies(value: object, refs: Refs) -> dict[str, ReservationPolicy]:
    """Read `[advance_reservation_policies]`."""
    read = table_reader(ReservationPolicy, refs=refs)
    return v.named(lambda keys: ReservationPolicy(**_without_empty_lists(read(keys))), value)


def _without_empty_lists(given: v.Table) -> v.Table:
    """Reject an empty list where leaving the key out means something else."""
    for key in ("hosts", "users", "windows"):
        if given.get(key) == ():
            raise v.Invalid("the list is empty", key)
    return given


def _check_table(table: ReservationTable, config: Config) -> None:
    if (table.begin is None) != (table.end is None) or (table.begin is None) != bool(table.windows):
        raise v.Invalid("give either windows, or begin and end")
    check_length(table.windows or [(table.begin or 0, table.end or 0)], table.windows)
    if not table.users and (table.slots or table.open):
        raise v.Invalid("this needs users; maintenance takes whole hosts", "slots" if table.slots else "open")
    hosts = config.expand_hosts(table.hosts) if table.hosts else config.hosts
    if host := min(table.slots.keys() - hosts, default=None):
        raise v.unknown("host of this reservation", host, hosts, "slots", host)


def check_length(periods: Iterable[tuple[float, float]], windows: Windows) -> None:
    """Raise ValueError unless the windows, or without any the periods, are of a length that can be reserved."""
    if windows == ((0, WEEK),):
        raise ValueError("a recurring reservation must end at some time in the week")
    if any(end - begin < MIN_LENGTH for begin, end in joined(windows) or periods):
        raise ValueError(f"a reservation must end at least {MIN_LENGTH // 60} minutes after it begins")


def configured(config: Config, name: str) -> AdvanceReservation:
    """The reservation that one of the configuration's tables describes."""
    table = config.advance_reservations[name]
    hosts = config.expand_hosts(table.hosts) if table.hosts else config.hosts
    slots = {host: table.slots.get(host, WHOLE_HOST) for host in config.hosts if host in hosts}
    return AdvanceReservation(
        name, slots, table.users, table.begin or 0, table.end or 0, table.windows, table.open, table.description
    )


def is_for(config: Config, reservation: AdvanceReservation, user: str) -> bool:
    """Whether a user's jobs may use a reservation."""
    return "all" in reservation.users or config.is_among(user, reservation.users)


def policies_of(config: Config, user: str) -> list[ReservationPolicy]:
    """The policies under which a user may reserve. Administrators need none. Raises if the user may not reserve."""
    if user in config.admins:
        return [ReservationPolicy()]
    policies = [
        policy
        for policy in config.advance_reservation_policies.values()
        if (not policy.users or config.is_among(user, policy.users)) and not config.is_among(user, policy.except_users)
    ]
    if not policies:
        raise NotPermitted("User permission denied: no advance reservation policy lets you reserve")
    return policies


def check_policy(config: Config, user: str, wanted: AdvanceReservation, now: float, utc_offset: float) -> None:
    """Raise unless one policy allows the user all of the reservation's hosts and times."""
    policies = policies_of(config, user)
    if not wanted.users and user not in config.admins:
        raise NotPermitted("User permission denied: only an administrator may make a system reservation")
    policies = [each for each in policies if not each.hosts or wanted.hosts.keys() <= config.expand_hosts(each.hosts)]
    if not policies:
        raise NotPermitted("No advance reservation policy lets you reserve these hosts")
    if not any(_is_within(wanted, policy.windows, now, utc_offset) for policy in policies):
        raise NotPermitted("No advance reservation policy lets you reserve these hosts at this time")


def _is_within(wanted: AdvanceReservation, windows: Windows, now: float, utc_offset: float) -> bool:
    if windows in ((), ((0, WEEK),)):
        return True
    if wanted.windows:
        return all(any(first <= begin and end <= last for first, last in windows) for begin, end in wanted.windows)
    begin = max(now, wanted.begin)
    allowed = AdvanceReservation("", {}, windows=windows).occurrence(begin, utc_offset)
    return allowed is not None and allowed.begin <= begin and wanted.end <= allowed.end


def reserved_by_others(
    config: Config, wanted: AdvanceReservation, every: Iterable[AdvanceReservation], now: float, utc_offset: float
) -> dict[str, tuple[int, str]]:
    """For those of its hosts that others reserve at the same time: the most slots that they take, and the id of one.

    System reservations may overlap each other.
    """
    others = [
        other
        for other in every
        if other.id != wanted.id and (other.users or wanted.users) and not wanted.hosts.keys().isdisjoint(other.hosts)
    ]
    most: dict[str, tuple[int, str]] = {}
    for _, (first, *active) in overlaps([wanted, *others], now, utc_offset):
        taken = Counter[str]()
        for other in active if first is wanted else ():
            for host in other.hosts.keys() & wanted.hosts.keys():
                if host in config.hosts:
                    taken[host] += other.slots_on(host, config.hosts[host].slots)
                    most[host] = max(most.get(host, (0, "")), (taken[host], other.id))
    return most
