"""Imports users, user groups, administrators, and the limits on what users may submit."""

from xce.config import values as v
from xce.config.values import Table
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.shares import assignments
from xce.import_lsf.site import Site
from xce.import_lsf.values import expand_list, list_items, new_name, valid_names, whole
from xce.model.indices import MAX_ELEMENTS
from xce.resreq.errors import quote

_UNLIMITED = 2**31 - 1


def read_admins(site: Site, records: list[Record]) -> None:
    for record in records:
        if setting := record.take("ADMINISTRATORS", "MANAGER", "MANAGERS"):
            for key, names in zip(("admins", "admin_groups"), _users_and_unix_groups(site, setting), strict=True):
                if names:
                    site.cluster[key] = list(dict.fromkeys([*site.cluster.get(key, ()), *names]))


def _users_and_unix_groups(site: Site, setting: Setting) -> tuple[list[str], list[str]]:
    written = list_items(setting.text)
    names = list(valid_names(setting, expand_list(written, site.resolve_users)))
    unix_groups = [name for name in names if name in site.unix_groups]
    if any(word.startswith("~") for word in written) and site.names_unix_group(written):
        setting.note_difference("here XCE cannot except anybody from a UNIX group, or except a UNIX group's members")
    return [name for name in names if name not in site.unix_groups], unix_groups


def read_user_groups(site: Site, rows: list[Record]) -> None:
    declared = {setting.text for row in rows if (setting := row.settings.get("GROUP_NAME"))}
    site.lsf_groups = declared
    for row in rows:
        name, listed = new_name(row, "GROUP_NAME", site.groups, site.everyone), row.take("GROUP_MEMBER")
        if name is None:
            continue
        if listed and listed.text == "!":
            listed.drop("XCE does not run egroup, so the group is empty; give it members or unix_groups")
            listed = None
        shares = assignments(site, setting) if (setting := row.take("USER_SHARES")) else {}
        for key in list(shares):
            if setting and key != f"{name}@" and key.removesuffix("@") in declared - site.groups.keys():
                setting.note_difference(
                    f"the share of {quote(key)} is left out: that group is not declared above this one"
                )
                del shares[key]
        if listed and site.user_names(listed) is None:
            site.everyone.add(name)
            site.shares_of_everyone |= {name: shares} if shares else {}
            but = ", with no exception" * bool(site.excluded_users(listed))
            listed.drop(f"XCE has no group of everyone; where this one is named, all users are meant{but}")
        else:
            users, unix_groups = _users_and_unix_groups(site, listed) if listed else ([], [])
            optional = {"unix_groups": unix_groups, "member_shares": shares}
            site.groups[name] = {"members": users} | {key: value for key, value in optional.items() if value}


def read_user_limits(site: Site, rows: list[Record]) -> None:
    own: list[str] = []  # those whose own limit stands in place of the default
    default: Table = {}
    for row in rows:
        name, most, pending = row.take("USER_NAME"), row.take("MAX_JOBS"), row.take("MAX_PEND_JOBS")
        if name is None:
            row.drop("it has no USER_NAME")
            continue
        each, who = name.text.endswith("@") or name.text == "default", name.text.removesuffix("@")
        who = who if who == "default" else site.user_or_group(who, is_group=each)
        if pending:
            _read_pending_limit(site, pending, who, each)
        if most:
            with most.reading() as text:
                who, slots = v.name(who), whole(text)
                scope = {} if who == "default" or who in site.everyone else {"users": [who]}
                limit: Table = {"slots": slots, **scope, **({"per": ["user"]} if each else {})}
                site.add_limit(f"user_{who}", limit)
                if who == "default":
                    default = limit
                elif scope and (each or who not in site.groups):
                    own.append(who)
    if own:
        default["except_users"] = list(dict.fromkeys(own))


def _read_pending_limit(site: Site, setting: Setting, who: str, each: bool) -> None:
    """Import MAX_PEND_JOBS. A user's own row overrides a group's `@` row; of two limits on all, the lower holds."""
    with setting.reading() as text:
        who, most = v.name(who), min(whole(text, 0, _UNLIMITED), v.MAX_WHOLE)
        if who == "default" or who in site.everyone:
            key = "max_pending_jobs_per_user" if each else "max_pending_jobs"
            if most < site.cluster.get(key, v.MAX_WHOLE):
                site.cluster[key] = most
        elif not each or who not in site.groups:
            (site.groups[who] if who in site.groups else site.users.setdefault(who, {}))["max_pending_jobs"] = most
        else:
            for user in site.groups[who].get("members", ()):
                site.users.setdefault(user, {}).setdefault("max_pending_jobs", most)
            if "unix_groups" in site.groups[who]:
                setting.drop("XCE cannot give each member of a UNIX group a limit on pending jobs")


def read_submission_limits(site: Site, params: Record) -> None:
    if setting := params.take("MAX_PEND_JOBS"):
        _read_pending_limit(site, setting, "all", each=False)
    if setting := params.take("MAX_JOB_ARRAY_SIZE"):
        with setting.reading() as text:
            most = whole(text, 1, _UNLIMITED)
            site.cluster["max_array_size"] = min(most, MAX_ELEMENTS)
            if most > MAX_ELEMENTS:
                setting.note_difference(f"an array may have {MAX_ELEMENTS:,} elements in XCE")
