"""People: lsb.users, administrators, and shares."""

import re

from xce.migrate.settings import Record, Setting
from xce.migrate.site import Site, items, members, new_name, number, valid_names, whole
from xce.model.configfile import values as v
from xce.model.configfile.values import Table
from xce.resreq.errors import quote

_SHARE = re.compile(r"\[\s*([^\s,\[\]]+)\s*,\s*([^\s,\[\]]+)\s*\]")
_THE_REST = ("default", "others")


def read_admins(site: Site, records: list[Record]) -> None:
    for record in records:
        if setting := record.take("ADMINISTRATORS", "MANAGER", "MANAGERS"):
            names = valid_names(setting, members(items(setting.text), site.users_called))
            site.cluster["admins"] = list(dict.fromkeys([*site.cluster.get("admins", ()), *names]))


def read_user_groups(site: Site, rows: list[Record]) -> None:
    for row in rows:
        name, listed = new_name(row, "GROUP_NAME", site.groups, site.everyone), row.take("GROUP_MEMBER")
        if name is None:
            continue
        if listed and listed.text == "!":
            listed.lose("XCE does not run egroup, so the group is empty; list its members under [groups]")
            listed = None
        if listed and site.user_names(listed) is None:
            site.everyone.add(name)
            but = ", with no exception" * bool(site.exceptions(listed))
            listed.lose(f"XCE has no group of everyone; where this one is named, all users are meant{but}")
        else:
            found = valid_names(listed, members(items(listed.text), site.users_called)) if listed else ()
            site.groups[name] = {"members": list(found)}
    for row in rows:
        if shares := row.take("USER_SHARES"):
            give_shares(site, shares)


def read_user_limits(site: Site, rows: list[Record]) -> None:
    own: list[str] = []  # those whose own limit stands in place of the default
    default: Table = {}
    for row in rows:
        name, most = row.take("USER_NAME"), row.take("MAX_JOBS")
        if name is None:
            row.lose("it has no USER_NAME")
        elif most:
            with most.reading() as text:
                who, slots = v.name(name.text.removesuffix("@")), whole(text)
                each = who == "default" or name.text.endswith("@")
                scope = {} if who == "default" or who in site.everyone else {"users": [who]}
                limit: Table = {"slots": slots, **scope, **({"per": ["user"]} if each else {})}
                site.add_limit(f"user_{who}", limit)
                if who == "default":
                    default = limit
                elif scope and (each or who not in site.groups):
                    own.append(who)
    if own:
        default["except_users"] = list(dict.fromkeys(own))


def give_shares(site: Site, setting: Setting) -> None:
    """XCE has one share for each user and group, and 1 for those that are not listed, so shares are scaled to that."""
    with setting.reading() as text:
        shares = {name: number(amount) for name, amount in _SHARE.findall(text)}
        if not shares or _SHARE.sub("", text).upper().removeprefix("USER_SHARES").strip("[]() \t,"):
            raise ValueError("expected shares such as [user1, 10] [default, 1]")
        unit = shares.get("default") or 1
        if "others" in shares:
            setting.differs('XCE has no joint share for "others"; each of them has 1')
        for name, amount in shares.items():
            if name not in _THE_REST:
                _give(site, setting, name, round(amount / unit, 6))


def _give(site: Site, setting: Setting, name: str, shares: float) -> None:
    each = name.endswith("@")
    if not 0 < shares <= v.MAX_NUMBER or name.removesuffix("@") in site.everyone:
        setting.differs(f"the share of {quote(name)} is left out: XCE gives shares above zero to listed names")
        return
    holders = site.groups if name in site.groups else site.users
    for holder in valid_names(setting, site.users_called(name[:-1]) if each else [name]):
        if holders.setdefault(holder, {}).setdefault("shares", shares) != shares:
            setting.differs(
                f"XCE has one share for {holder}, and an earlier setting gave {holders[holder]['shares']:g}"
            )


def read_partitions(site: Site, records: list[Record]) -> None:
    for record in records:
        record.accept("HPART_NAME")
        record.accept("HOSTS", "ALL")
        if shares := record.take("USER_SHARES"):
            site.cluster["picker"] = "fairshare"
            give_shares(site, shares)
