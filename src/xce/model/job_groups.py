"""Job groups: their stored form, and the rules for their paths."""

import re

from msgspec import Struct

from xce.model.errors import XceError

MAX_DEPTH = 16
MAX_PATH_LENGTH = 512

# Before a path, in the key of the group as the configuration last declared it.
DECLARED = "declared:"


class JobGroup(Struct, frozen=True, omit_defaults=True, gc=False):
    """A job group as the journal stores it, under its path."""

    owner: str = ""  # empty: the administrators
    limit: int | None = None  # on running and suspended jobs, with those of its subgroups
    is_implicit: bool = False  # it is removed some time after its last job


def group_path(label: str) -> str:
    """The group that a job's -g puts it in; empty for none. Levels beyond the limits on a path are only a label."""
    path = ""
    for name in [name for name in label.split("/") if name][:MAX_DEPTH]:
        if len(path) + len(name) >= MAX_PATH_LENGTH:
            break
        path += f"/{name}"
    return path


def checked_path(text: str) -> str:
    """A group's path as a user or a file gave it, without a final slash."""
    path = text.removesuffix("/")
    if not path or group_path(path) != path:
        rule = f"one is /NAME[/NAME]..., with up to {MAX_DEPTH} levels and {MAX_PATH_LENGTH} characters"
        raise XceError(f"{text[:60]}: Bad/empty job group name: {rule}")
    return path


def parent_path(path: str) -> str:
    return path.rpartition("/")[0]


def default_group(pattern: str, user: str, project: str) -> str:
    """Expand the %u and %p of a default job group."""
    return pattern.replace("%u", user).replace("%p", project)


def default_group_owner(pattern: str, path: str) -> str | None:
    """Whom a level of the default job group belongs to: the user that its %u names, or else "" for the administrators.

    None for any other path, and if the pattern's first level is not a fixed name, since any group could then match.
    """
    levels = pattern.split("/")[: path.count("/") + 1]
    if len(levels) < 2 or "%" in levels[1]:
        return None
    expression = re.escape("/".join(levels)).replace("%u", "([^/]+)").replace("%p", "[^/]+")
    match = re.fullmatch(expression, path)
    return match and next(iter(match.groups()), "")
