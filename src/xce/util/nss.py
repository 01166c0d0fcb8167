"""Finds the members of UNIX and LDAP groups through NSS.

The daemon runs this as a child process, with JSON on stdin and stdout. A thread would not do: `os.getgrouplist` holds
the interpreter's lock while it waits, and a call that hangs cannot be ended.
"""

import grp
import json
import os
import pwd
import sys
from collections.abc import Iterable, Mapping
from functools import cache


def group_members(candidates: Mapping[str, Iterable[str]], users: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """The members of each group in `candidates` that exists.

    A group's entry leaves out those whose primary group it is, and some directories leave out everybody. So `users`
    and the group's own candidates are also looked up one by one.
    """
    group_ids, found = cache(_group_ids), {}
    for name, own in candidates.items():
        try:
            entry = grp.getgrnam(name)
        except KeyError:
            continue
        listed = set(entry.gr_mem)
        unlisted = (user for user in {*users, *own} - listed if entry.gr_gid in group_ids(user))
        found[name] = tuple(sorted({*listed, *unlisted}))
    return found


def is_only_a_group(name: str) -> bool:
    """Whether a group has this name, and no user."""
    return name in group_members({name: ()}, ()) and not _group_ids(name)


def _group_ids(user: str) -> list[int]:
    try:
        return os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    except KeyError:
        return []


if __name__ == "__main__":
    json.dump(group_members(*json.load(sys.stdin)), sys.stdout)
