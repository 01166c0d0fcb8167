"""Imports advance reservations from the output of brsvs, and the ResourceReservation sections of lsb.resources."""

import re
from datetime import datetime
from pathlib import Path

from xce.config.advance_reservations import ID, check_length
from xce.config.times import parse_windows
from xce.config.values import Table
from xce.import_lsf.files import ConfFolder
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import compress_hosts, new_name, valid_names, windows
from xce.model.errors import XceError
from xce.resreq.errors import quote

_KINDS = ("user", "group", "sys")
_HOST = re.compile(r"([^\s:]+):(?:[0-9]+|-)/([0-9]{1,7})")
_DATE = r"[0-9]{1,4}(?:/[0-9]{1,2}){3,4}"
_CLOCK = r"[0-9]{1,2}(?::[0-9]{1,2}){1,2}"
_TIMES = re.compile(rf"\s(?:({_DATE})-({_DATE})|((?:{_CLOCK}-{_CLOCK},?)+) ?\*?)$")
_DETAIL = re.compile(r"([A-Z][\w -]*): (.*)")
_LOST_DETAILS = ("Disabled", "Pre-", "Post-", "Queue", "Nosusp")


def read_policies(site: Site, records: list[Record]) -> None:
    """Import who may reserve. A policy that cannot be read is dropped whole, or it would allow too much."""
    for record in records:
        if (name := new_name(record, "NAME", site.advance_reservation_policies)) is None:
            continue
        policy: Table = {}
        if setting := record.take("USERS"):
            policy |= {"users": site.user_names(setting), **site.excluded_users(setting)}
        if setting := record.take("HOSTS"):
            policy["hosts"] = site.host_names(setting)
        if setting := record.take("TIME_WINDOW"):
            policy["windows"] = []
            with setting.reading():
                policy["windows"] = windows(setting)
        if empty := [key for key, value in policy.items() if value == []]:
            record.drop(f"none of its {empty[0]} is left, so the policy is left out")
        else:
            site.advance_reservation_policies[name] = {key: value for key, value in policy.items() if value}


def read_brsvs(site: Site, folder: ConfFolder, path: Path) -> None:
    """Import what `brsvs` printed, with or without -w and -l."""
    lines = [line._replace(text=line.text.strip()) for line in folder.output_lines(path) if line.text.strip()]
    if not any(line.text.startswith(("RSVID", "No reservation found")) for line in lines) and lines:
        raise XceError(f"{path} is not the output of brsvs -w: it has no header with RSVID")
    blocks: list[list[Setting]] = []
    for line in lines:
        words = line.text.split()
        if len(words) > 2 and words[1] in _KINDS and not words[0].endswith(":"):
            blocks.append([])
        if blocks and words[0] != "RSVID":
            blocks[-1].append(folder.setting(line, "Reservation", " ".join(words)))
    for first, *others in blocks:
        with first.reading():
            id = first.value.split()[0]
            if not ID.fullmatch(id) or id in site.advance_reservations:
                raise ValueError(f"{quote(id)} is repeated, or is not a name that XCE can use")
            site.advance_reservations[id] = _reservation(site, first, others)


def _reservation(site: Site, first: Setting, others: list[Setting]) -> Table:
    _, kind, *words = first.value.replace(" / ", "/").split()
    details = {match[1]: (match[2], line) for line in others if (match := _DETAIL.fullmatch(line.value))}
    for line in others:
        if not _DETAIL.fullmatch(line.value):
            words += line.value.replace(" / ", "/").split()
    slots: dict[str, int] = {}
    for match in filter(None, map(_HOST.fullmatch, words)):
        if hosts := [host for host in site.host_list(first, match[1]) if host in site.hosts]:
            slots[hosts[0]] = int(match[2])
    if not slots:
        raise ValueError("none of its hosts is left")
    table: Table = {"hosts": compress_hosts(slots), **_times(first)}
    if kind != "sys":
        written = [name for word in words if not re.search(r"[:/*]|^[0-9]+$", word) for name in word.split(",") if name]
        users = list(valid_names(first, (site.user_or_group(name, is_group=kind == "group") for name in written)))
        if not users:
            raise ValueError("none of its users is left")
        table["users"] = list(dict.fromkeys(users))
        if partial := {
            host: count for host, count in slots.items() if count and count != site.hosts[host].get("slots")
        }:
            table["slots"] = partial
        if details.get("Reservation Type", ("",))[0].upper() == "OPEN":
            table["open"] = True
    for label, (text, line) in details.items():
        if label == "Description":
            table["description"] = text.replace("\0", "")
        elif label.startswith(_LOST_DETAILS):
            line.drop("it is imported without this")
    return table


def _times(row: Setting) -> Table:
    match = _TIMES.search(row.value)
    if match is None:
        raise ValueError("it has no time window that XCE can read")
    if match[3]:
        check_length((), parse_windows([match[3]]))
        return {"windows": [match[3]]}
    begin, end = ([int(field) for field in text.split("/")] for text in (match[1], match[2]))
    if len(end) == 4:
        now = datetime.now()
        end.insert(0, now.year + (end < [now.month, now.day, now.hour, now.minute]))
        row.note_difference(f"no year is given, so it is taken to end in {end[0]}")
    if len(begin) == 4:
        begin.insert(0, end[0] - (begin > end[1:]))
    first, last = (datetime(year, month, day, hour, minute) for year, month, day, hour, minute in (begin, end))
    check_length([(first.timestamp(), last.timestamp())], ())
    return {"begin": first, "end": last}
