"""Imports share assignments: FAIRSHARE in lsb.queues, USER_SHARES in lsb.users, and HostPartition in lsb.hosts."""

import re
from collections.abc import Mapping

from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import is_name, list_items, number
from xce.resreq.errors import quote

_SHARE = re.compile(r"\[\s*([^\s,\[\]]+)\s*,\s*([^\s,\[\]]+)\s*\]")


def assignments(site: Site, setting: Setting) -> dict[str, float]:
    """Parse share assignments. If they cannot be used, write a note and return none."""
    shares: dict[str, float] = {}
    with setting.reading() as text:
        written = {name: number(amount) for name, amount in _SHARE.findall(text)}
        if not written or _SHARE.sub("", text).upper().removeprefix("USER_SHARES").strip("[]() \t,"):
            raise ValueError("expected shares such as [user1, 10] [default, 1]")
        if len(written) == 1 and (below := site.shares_of_everyone.get(next(iter(written)))):
            return below
        for name, amount in written.items():
            key = _key(site, setting, name)
            if amount <= 0 or not is_name(key):
                setting.note_difference(
                    f"the share of {quote(name)} is left out: XCE gives shares above zero to valid names"
                )
            elif key in ("default", "others") and shares.keys() & {"default", "others"}:
                setting.note_difference(
                    f"the share of {quote(name)} is left out: an earlier one covers the remaining users"
                )
            else:
                shares[key] = amount
    return shares


def _key(site: Site, setting: Setting, written: str) -> str:
    if written in ("default", "others"):
        return written
    each = written.endswith("@")
    name = site.user_or_group(written.removesuffix("@"), is_group=each)
    if name not in site.everyone:
        return f"{name}@" if each and name in site.groups else name
    if not each and name in site.shares_of_everyone:
        setting.note_difference(f"{quote(name)} holds all users, who share its part in first-come order")
    return "default" if each else "others"


def read_queue_shares(site: Site, records: Mapping[str, Record]) -> None:
    """Import FAIRSHARE and FAIRSHARE_QUEUES. `records` has each imported queue."""
    for name, record in records.items():
        if not (setting := record.take("FAIRSHARE")):
            continue
        shares, queues = assignments(site, setting), [name]
        if others := record.take("FAIRSHARE_QUEUES"):
            queues += [other for other in list_items(others.text) if other in records]
            for other in list_items(others.text):
                if other not in records:
                    others.note_difference(f"{quote(other)} is left out: lsb.queues has no such queue")
        for queue in queues:
            site.queues[queue] |= {"picker": "fairshare"} | ({"shares": shares} if shares else {})
        site.cluster["share_levels"] = ["user"]
        if shares and records.keys() - queues:
            setting.note_difference("XCE counts a user's past use in all queues, and LSF only that in this one")


def read_partitions(site: Site, records: list[Record]) -> None:
    for record in records:
        record.accept("HPART_NAME")
        record.accept("HOSTS", "ALL")
        if setting := record.take("USER_SHARES"):
            site.cluster |= {"picker": "fairshare", "share_levels": ["user"]}
            if (shares := assignments(site, setting)) and site.cluster.setdefault("shares", shares) != shares:
                setting.drop("XCE has one set of shares for all hosts, and an earlier partition gave it")
